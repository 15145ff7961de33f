//! The kernel's hwmon class: the ACPI power meter, NVIDIA Grace's meters, and amd_energy.

use super::sysfs::{self, Attribute};
use super::{Hardware, Meter, Opened, not_zero};
use crate::energy::{Coverage, Energy, Fault, Part, Power, Reading, Sample, Value};

struct Hwmon {
    coverage: Coverage,
    inputs: Vec<Input>,
}

struct Input {
    label: String,
    part: Part,
    counted: bool,
    is_counter: bool,
    file: Attribute,
}

pub fn open(hardware: &Hardware) -> Opened {
    let absent =
        || Fault::absent("hwmon has no ACPI power meter (`modprobe acpi_power_meter`) and no amd_energy");
    Ok(Box::new(acpi(hardware).or_else(|| amd_energy(hardware)).ok_or_else(absent)?))
}

/// Grace labels its meters by what they cover. Each lies within the one before: module, Grace, CPU.
fn acpi(hardware: &Hardware) -> Option<Hwmon> {
    let chips = sysfs::hwmon_chips(&hardware.root, "power_meter")
        .into_iter()
        .filter(|chip| chip.join("power1_average").exists());
    let chips: Vec<_> =
        chips.map(|chip| (sysfs::text(chip.join("power1_oem_info")).unwrap_or_default(), chip)).collect();
    let inputs = |kind: &'static str, part: Part, counted: bool| {
        chips.iter().filter(move |(label, _)| label.starts_with(kind)).map(move |(label, chip)| Input {
            label: if kind.is_empty() { "node".into() } else { label.clone() },
            part: part.clone(),
            counted,
            is_counter: false,
            file: Attribute::new(chip.join("power1_average")),
        })
    };
    for (kind, coverage) in [("Module Power", Coverage::WholeNode), ("Grace Power", Coverage::Processors)] {
        if inputs(kind, Part::Whole, true).next().is_some() {
            return Some(Hwmon {
                coverage,
                inputs: inputs(kind, Part::Whole, true)
                    .chain(inputs("CPU Power", Part::Cpu, false))
                    .collect(),
            });
        }
    }
    // Nothing says whether several plain meters overlap, so only the first is used.
    let plain =
        inputs("", Part::Whole, true).zip(&chips).find(|(_, (label, _))| !label.contains("Power Socket"));
    plain.map(|(input, _)| Hwmon { coverage: Coverage::WholeNode, inputs: vec![input] })
}

/// The cores lie within the sockets.
fn amd_energy(hardware: &Hardware) -> Option<Hwmon> {
    let chip = sysfs::hwmon_chips(&hardware.root, "amd_energy").into_iter().next()?;
    let sockets = sysfs::names(&chip).into_iter().filter_map(|file| {
        let input = chip.join(format!("{}_input", file.strip_suffix("_label")?));
        let label = sysfs::text(chip.join(file)).filter(|label| label.starts_with("Esocket"))?;
        Some(Input { label, part: Part::Cpu, counted: true, is_counter: true, file: Attribute::new(input) })
    });
    Some(Hwmon { coverage: Coverage::Processors, inputs: sockets.collect() })
        .filter(|meter| !meter.inputs.is_empty())
}

impl Meter for Hwmon {
    fn read(&mut self) -> Result<Reading, Fault> {
        let samples = self.inputs.iter_mut().map(|input| {
            let value = input.file.number().and_then(|micro| match input.is_counter {
                true => Ok(Value::counter(Energy::from_micro(micro))),
                false => not_zero(Power::from_micro(micro)).map(Value::watts),
            });
            Sample { key: input.label.clone(), part: input.part.clone(), counted: input.counted, value }
        });
        Ok(Reading::new(self.coverage, samples.collect()))
    }
}
