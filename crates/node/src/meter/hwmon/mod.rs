//! The meters in the kernel's hwmon class. The source `hwmon` is the ACPI meter, or else amd_energy.

mod acpi;
mod amd_energy;
pub mod ampere;
pub mod hsmp;
pub mod powernv;

use std::path::{Path, PathBuf};
use std::time::Duration;

use sjoule_energy::{Coverage, Energy, Fault, Part, Power, Reading, Sample, Value};

use super::{Hardware, Meter, Opened, not_zero, rapl};
use crate::sysfs::{self, Attribute};

pub fn open(hardware: &Hardware) -> Opened {
    let meter = acpi::find(&hardware.root).or_else(|| amd_energy::find(&hardware.root)).ok_or_else(|| {
        Fault::absent("hwmon has no ACPI power meter (`modprobe acpi_power_meter`) and no amd_energy")
    })?;
    meter.unless_rapl_is_better(hardware)
}

struct Hwmon {
    coverage: Coverage,
    inputs: Vec<Input>,
    /// The file with the averaging time in milliseconds. An administrator can change it.
    interval: Option<Attribute>,
}

/// A file of microwatts, or of microjoules if its name starts with `energy`.
struct Input {
    key: String,
    part: Part,
    counted: bool,
    is_counter: bool,
    file: Attribute,
}

impl Input {
    fn new(key: impl Into<String>, part: Part, file: PathBuf) -> Self {
        let is_counter = file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"energy"));
        Self { key: key.into(), part, counted: true, is_counter, file: Attribute::new(file) }
    }

    /// Marks an input that is a part of another, and so is shown but not added.
    fn detail(self) -> Self {
        Self { counted: false, ..self }
    }
}

/// The label and the file of each of a chip's inputs of one `kind`, such as `power`.
fn labelled(chip: &Path, kind: &str) -> Vec<(String, PathBuf)> {
    let inputs = sysfs::names(chip).into_iter().filter(|name| name.starts_with(kind)).filter_map(|name| {
        let label = sysfs::text(chip.join(format!("{}_label", name.strip_suffix("_input")?)));
        Some((label.unwrap_or_default(), chip.join(name)))
    });
    inputs.collect()
}

impl Hwmon {
    fn new(coverage: Coverage, inputs: Vec<Input>) -> Option<Self> {
        inputs.iter().any(|input| input.counted).then_some(Self { coverage, inputs, interval: None })
    }

    /// RAPL has counters for the same processors, and for their memory too.
    fn unless_rapl_is_better(self, hardware: &Hardware) -> Opened {
        let is_automatic = !hardware.settings.names_meters();
        if self.coverage == Coverage::Processors && is_automatic && rapl::open(hardware).is_ok() {
            return Err(Fault::unsupported("it covers only the processors, which rapl measures better"));
        }
        Ok(Box::new(self))
    }
}

impl Meter for Hwmon {
    fn read(&mut self) -> Result<Reading, Fault> {
        let samples = self.inputs.iter_mut().map(|input| {
            let value = input.file.number().and_then(|micro| match input.is_counter {
                true => Ok(Value::counter(Energy::from_micro(micro))),
                false => not_zero(Power::from_micro(micro)).map(Value::watts),
            });
            Sample { key: input.key.clone(), part: input.part.clone(), counted: input.counted, value }
        });
        let reading = Reading::new(self.coverage, samples.collect());
        // Firmware gives 0 or all ones for an interval that it does not know.
        let millis = self.interval.as_mut().and_then(|file| file.number().ok());
        let window = millis.filter(|millis| (1..=86_400_000).contains(millis)).map(Duration::from_millis);
        Ok(Reading { window, ..reading })
    }
}
