//! NVIDIA GPUs, through NVML. Its process ends when the last of these meters is dropped.

use std::sync::Arc;
use std::time::Duration;

use sjoule_energy::{
    Attribution, Coverage, Energy, Fault, Fraction, GpuDevice, Part, Power, Reading, Sample, Value,
};

use super::{Gpus, Hardware, Meter};
use crate::gpu::nvml::{self, Figure, MOST_GPUS, Measurement, Nvml, Options};
use crate::sysfs;

struct NvidiaGpu {
    nvml: Arc<Nvml>,
    /// The generation of the NVML process that last answered.
    generation: u64,
    index: u32,
    name: String,
    options: Options,
    timeout: Duration,
}

pub fn find(hardware: &Hardware) -> Result<Gpus, Fault> {
    if !nvml::has_device_files(&hardware.root.join("dev")) {
        return Err(Fault::absent("there is no /dev/nvidia*"));
    }
    let nvml = hardware.nvml.get();
    let count = nvml.driver(nvml::START_TIMEOUT)?.gpus;
    if count == 0 {
        return Err(Fault::absent("the NVIDIA driver has no GPU"));
    }
    let options = Options {
        list_processes: hardware.settings.attribution == Attribution::Share,
        on_modules: has_module_meter(hardware),
    };
    let (generation, timeout) = (nvml.generation(), hardware.settings.timeout);
    let gpus = (0..count.min(MOST_GPUS)).map(|index| {
        let name = nvml::meter_name(index);
        let gpu = NvidiaGpu { nvml: nvml.clone(), generation, index, name: name.clone(), options, timeout };
        (name, Box::new(gpu) as Box<dyn Meter>)
    });
    Ok(gpus.collect())
}

/// Only a Grace that shares its module with a GPU has this meter.
fn has_module_meter(hardware: &Hardware) -> bool {
    let meters = sysfs::hwmon_chips(&hardware.root, "power_meter");
    let mut labels = meters.iter().filter_map(|meter| sysfs::text(meter.join("power1_oem_info")));
    labels.any(|label| label.starts_with("Module Power"))
}

impl Meter for NvidiaGpu {
    fn read(&mut self) -> Result<Reading, Fault> {
        let Measurement { uuid, minor, figure, busy_percent, limit_milliwatts, pids } =
            self.nvml.measure(self.index, self.options, self.timeout)?;
        // NVML had to start first, so the figure may have been taken seconds after the time that it would get.
        if std::mem::replace(&mut self.generation, self.nvml.generation()) != self.generation {
            return Err(Fault::failing("the NVML process had ended, and was started again"));
        }
        let value = match figure {
            Figure::Millijoules(count) => Value::counter(Energy::from_milli(count)),
            Figure::Milliwatts(count) => Value::watts(Power::from_milli(count.into())),
            Figure::Unsupported => {
                return Err(Fault::absent("the GPU reports neither energy nor power (NVML status 3)"));
            }
        };
        let device = minor.and_then(|minor| minor.try_into().ok()).map(GpuDevice);
        let sample = Sample::counted(uuid, Part::Gpu(self.name.clone()), Ok(value));
        let busy = busy_percent.map(|percent| Fraction::new(percent.into(), 100));
        let limit = limit_milliwatts.filter(|&count| count > 0).map(|count| Power::from_milli(count.into()));
        let mut reading = Reading { busy, limit, ..Reading::new(Coverage::Gpu(device), vec![sample]) };
        match pids.map_err(Fault::from) {
            Ok(pids) => reading.pids = pids,
            Err(fault) => reading.warning = Some(format!("cannot list its processes for shares: {fault}")),
        }
        Ok(reading)
    }
}
