//! NVIDIA GPUs, through NVML.

use std::sync::Arc;

use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use super::{Gpus, Hardware, Meter};
use crate::energy::{Attribution, Coverage, Energy, Fault, GpuDevice, Part, Power, Reading, Sample, Value};
use crate::gpu::nvml;

/// More than any node holds: a count beyond it is a driver's mistake, and each GPU gets a thread.
const MOST_GPUS: u32 = 64;

/// A counter that has worked and then says "unsupported" gets this many tries before power takes over.
/// NVML says so when it is polled too fast.
const COUNTER_TRIES: u8 = 2;

struct NvidiaGpu {
    nvml: Arc<Nvml>,
    index: u32,
    name: String,
    /// The device number that goes with a UUID.
    device: Option<(String, GpuDevice)>,
    counter_tries_left: u8,
    list_processes: bool,
}

/// Touches no GPU: one that is stuck must not keep the others from being found.
pub fn find(hardware: &Hardware) -> Result<Gpus, Fault> {
    if !nvml::has_device_files(&hardware.root.join("dev")) {
        return Err(Fault::absent("there is no /dev/nvidia*"));
    }
    let nvml = Arc::new(nvml::load().map_err(fault)?);
    let count = nvml.device_count().map_err(fault)?;
    if count == 0 {
        return Err(Fault::absent("the NVIDIA driver has no GPU"));
    }
    let gpus = (0..count.min(MOST_GPUS)).map(|index| {
        let name = format!("gpu{index}");
        let list_processes = hardware.settings.attribution == Attribution::Share;
        let gpu = NvidiaGpu {
            nvml: nvml.clone(),
            index,
            name: name.clone(),
            device: None,
            counter_tries_left: 0,
            list_processes,
        };
        (name, Box::new(gpu) as Box<dyn Meter>)
    });
    Ok(gpus.collect())
}

fn fault(error: NvmlError) -> Fault {
    match error {
        NvmlError::NotSupported => Fault::absent("the GPU reports neither energy nor power (NVML status 3)"),
        _ => Fault::failing(nvml::explain(&error)),
    }
}

fn value(gpu: &Device<'_>, counter_tries_left: &mut u8) -> Result<Value, Fault> {
    match gpu.total_energy_consumption() {
        Ok(millijoules) if millijoules > 0 => {
            *counter_tries_left = COUNTER_TRIES;
            Ok(Value::counter(Energy::from_milli(millijoules)))
        }
        Ok(_) | Err(NvmlError::NotSupported | NvmlError::FailedToLoadSymbol(_))
            if *counter_tries_left > 0 =>
        {
            *counter_tries_left -= 1;
            Err(Fault::failing("NVML gave no energy this time"))
        }
        Ok(_) | Err(NvmlError::NotSupported | NvmlError::FailedToLoadSymbol(_)) => {
            match gpu.power_usage().map_err(fault)? {
                0 => Err(Fault::failing("NVML reads 0 W, so it measures nothing")),
                milliwatts => Ok(Value::watts(Power::from_milli(milliwatts.into()))),
            }
        }
        Err(error) => Err(fault(error)),
    }
}

impl Meter for NvidiaGpu {
    /// The UUID is read each time, because an index can pass to another GPU. Looking a GPU up by its UUID
    /// would touch the others.
    fn read(&mut self) -> Result<Reading, Fault> {
        let gpu = self.nvml.device_by_index(self.index).map_err(fault)?;
        let uuid = gpu.uuid().map_err(fault)?;
        let value = value(&gpu, &mut self.counter_tries_left)?;
        if self.device.as_ref().is_none_or(|(known, _)| *known != uuid) {
            let minor = gpu.minor_number().ok().and_then(|minor| minor.try_into().ok());
            self.device = minor.map(|minor| (uuid.clone(), GpuDevice(minor)));
        }
        let coverage = Coverage::Gpu(self.device.as_ref().map(|&(_, device)| device));
        let mut reading =
            Reading::new(coverage, vec![Sample::counted(uuid, Part::Gpu(self.name.clone()), Ok(value))]);
        match self.list_processes.then(|| nvml::pids(&gpu)) {
            Some(Ok(pids)) => reading.pids = pids,
            Some(Err(error)) => {
                reading.warning =
                    Some(format!("cannot list its processes for shares: {}", nvml::explain(&error)))
            }
            None => {}
        }
        Ok(reading)
    }
}
