//! What NVML knows of each GPU.
//!
//! A call on a sick GPU may never return. So each GPU is asked from a thread of its own, which is
//! left behind when its time is up.

use std::path::Path;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use nvml_wrapper::enum_wrappers::device::{
    Clock, ComputeMode, EccCounter, MemoryError, P2pCapabilitiesIndex, P2pStatus,
};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::device::PciInfo;
use nvml_wrapper::{Device, Nvml, cuda_driver_version_major, cuda_driver_version_minor};
use serde::Serialize;

use super::nvml;

/// The driver numbers its devices from 0 to 254, so a larger count is a wrong one.
const MOST_GPUS: u32 = 255;

/// The driver and its GPUs. The names of the fields are those of `sjoule gpus --json`.
#[derive(Debug, Default, Serialize)]
pub struct Inventory {
    pub driver_version: Option<String>,
    pub cuda_version: Option<String>,
    pub gpus: Vec<Gpu>,
}

/// One physical GPU. What it does not report is `None`.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Gpu {
    pub index: u32,
    /// Why the GPU is failing. The other fields then hold what it told before that.
    pub error: Option<String>,
    /// The N of /dev/nvidiaN, which need not be the index.
    pub minor: Option<u32>,
    pub uuid: Option<String>,
    pub name: Option<String>,
    pub pci_address: Option<String>,
    pub memory_bytes: Option<u64>,
    pub memory_used_bytes: Option<u64>,
    pub compute_capability: Option<String>,
    pub cores: Option<u32>,
    pub clock_mhz: Option<u32>,
    pub max_clock_mhz: Option<u32>,
    pub memory_clock_mhz: Option<u32>,
    pub max_memory_clock_mhz: Option<u32>,
    pub ecc_enabled: Option<bool>,
    /// Since the driver was loaded.
    pub ecc_uncorrected_errors: Option<u64>,
    pub compute_mode: Option<&'static str>,
    pub mig_enabled: Option<bool>,
    pub power_watts: Option<f64>,
    pub power_limit_watts: Option<f64>,
    /// Since the driver was loaded.
    pub energy_joules: Option<u64>,
    pub pids: Option<Vec<u32>>,
    /// The indices of the GPUs whose memory this one can read directly.
    pub peers: Option<Vec<u32>>,
}

/// Why there is no list of GPUs at all.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}", nvml::explain(.0))]
    Nvml(NvmlError),
    #[error("the NVIDIA driver gave no answer in {0:?}; look for Xid lines in `dmesg`")]
    Stuck(Duration),
    #[error("the NVIDIA driver claims {0} GPUs, which is impossible; reload it")]
    Count(u32),
}

impl Inventory {
    /// Asks the driver, then every GPU, then every pair of healthy GPUs, each within `patience`.
    /// Gives `None`, and does not load NVML, if `dev` holds no NVIDIA device files.
    pub fn take(dev: &Path, patience: Duration) -> Result<Option<Self>, Error> {
        if !nvml::has_device_files(dev) {
            return Ok(None);
        }
        let (sender, receiver) = mpsc::channel();
        thread::spawn(move || sender.send(ask_driver()));
        let (library, mut inventory) =
            receiver.recv_timeout(patience).map_err(|_| Error::Stuck(patience))??;

        let gpus = &mut inventory.gpus;
        for index in ask_each(gpus, patience, move |gpu, tell| describe(library, gpu, tell)) {
            gpus[index].error =
                Some(format!("the GPU gave no answer in {patience:?}; look for Xid lines in `dmesg`"));
        }
        // A question about a pair is not held against either GPU: it is unknown which one failed.
        let healthy: Vec<u32> = gpus.iter().filter(|gpu| gpu.error.is_none()).map(|gpu| gpu.index).collect();
        ask_each(gpus, patience, move |gpu, _| {
            gpu.peers = peers(library, gpu.index, &healthy).ok();
            Ok(())
        });
        Ok(Some(inventory))
    }
}

fn ask_driver() -> Result<(&'static Nvml, Inventory), Error> {
    // Never shut down: that would wait for any call that is stuck.
    let library: &'static Nvml = Box::leak(Box::new(nvml::load().map_err(Error::Nvml)?));
    let count = library.device_count().map_err(Error::Nvml)?;
    if count > MOST_GPUS {
        return Err(Error::Count(count));
    }
    let inventory = Inventory {
        driver_version: library.sys_driver_version().ok(),
        cuda_version: library.sys_cuda_driver_version().ok().map(|version| {
            format!("{}.{}", cuda_driver_version_major(version), cuda_driver_version_minor(version))
        }),
        gpus: (0..count).map(|index| Gpu { index, ..Gpu::default() }).collect(),
    };
    Ok((library, inventory))
}

/// Runs `ask` on all healthy GPUs at once, and returns the indices of those that did not finish in time.
/// Of them, what `ask` last passed to its second argument is kept.
fn ask_each<F>(gpus: &mut [Gpu], patience: Duration, ask: F) -> Vec<usize>
where
    F: Fn(&mut Gpu, &dyn Fn(&Gpu)) -> Result<(), NvmlError> + Send + Sync + 'static,
{
    let deadline = Instant::now() + patience;
    let ask = Arc::new(ask);
    let (sender, receiver) = mpsc::channel();
    let mut waiting: Vec<usize> = (0..gpus.len()).filter(|&index| gpus[index].error.is_none()).collect();
    for &index in &waiting {
        let (mut gpu, ask, sender) = (gpus[index].clone(), Arc::clone(&ask), sender.clone());
        thread::spawn(move || {
            // A send fails only after the deadline, when the answer is no longer wanted.
            let tell = |gpu: &Gpu, finished| drop(sender.send((index, gpu.clone(), finished)));
            gpu.error = ask(&mut gpu, &|gpu| tell(gpu, false)).err().as_ref().map(nvml::explain);
            tell(&gpu, true);
        });
    }
    drop(sender);
    while let Ok((index, gpu, finished)) =
        receiver.recv_timeout(deadline.saturating_duration_since(Instant::now()))
    {
        gpus[index] = gpu;
        waiting.retain(|&other| !finished || other != index);
    }
    waiting
}

fn describe(library: &Nvml, gpu: &mut Gpu, tell: &dyn Fn(&Gpu)) -> Result<(), NvmlError> {
    let device = library.device_by_index(gpu.index)?;
    gpu.uuid = Some(device.uuid()?);
    gpu.minor = reported(device.minor_number())?;
    gpu.pci_address = reported(device.pci_info())?.as_ref().map(pci_address);
    gpu.name = reported(device.name())?;
    // Whoever replaces a GPU that sticks in a later call needs to know which one it is.
    tell(gpu);
    describe_hardware(&device, gpu)?;
    describe_use(&device, gpu)
}

fn describe_hardware(device: &Device, gpu: &mut Gpu) -> Result<(), NvmlError> {
    let memory = reported(device.memory_info())?;
    gpu.memory_bytes = memory.as_ref().map(|memory| memory.total);
    gpu.memory_used_bytes = memory.map(|memory| memory.used);
    gpu.compute_capability =
        reported(device.cuda_compute_capability())?.map(|level| format!("{}.{}", level.major, level.minor));
    gpu.cores = reported(device.num_cores())?;
    gpu.max_clock_mhz = reported(device.max_clock_info(Clock::SM))?;
    gpu.max_memory_clock_mhz = reported(device.max_clock_info(Clock::Memory))?;
    gpu.ecc_enabled = reported(device.is_ecc_enabled())?.map(|mode| mode.currently_enabled);
    gpu.mig_enabled = reported(device.mig_mode())?.map(|mode| mode.current != 0);
    gpu.compute_mode = reported(device.compute_mode())?.map(|mode| match mode {
        ComputeMode::Default => "default",
        ComputeMode::ExclusiveThread => "exclusive-thread",
        ComputeMode::ExclusiveProcess => "exclusive-process",
        ComputeMode::Prohibited => "prohibited",
    });
    Ok(())
}

fn describe_use(device: &Device, gpu: &mut Gpu) -> Result<(), NvmlError> {
    let watts = |milliwatts| f64::from(milliwatts) / 1000.0;
    gpu.clock_mhz = reported(device.clock_info(Clock::SM))?;
    gpu.memory_clock_mhz = reported(device.clock_info(Clock::Memory))?;
    gpu.ecc_uncorrected_errors =
        reported(device.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile))?;
    // No GPU runs on nothing: the driver says 0 when it was asked too soon after someone else.
    gpu.power_watts = reported(device.power_usage())?.filter(|&milliwatts| milliwatts > 0).map(watts);
    gpu.power_limit_watts = reported(device.enforced_power_limit())?.map(watts);
    gpu.energy_joules = reported(device.total_energy_consumption())?.map(|millijoules| millijoules / 1000);
    gpu.pids = reported(nvml::pids(device))?;
    Ok(())
}

fn peers(library: &Nvml, index: u32, healthy: &[u32]) -> Result<Vec<u32>, NvmlError> {
    let device = library.device_by_index(index)?;
    let mut peers = Vec::new();
    for &other in healthy.iter().filter(|&&other| other != index) {
        if device.p2p_status(&library.device_by_index(other)?, P2pCapabilitiesIndex::Read)? == P2pStatus::Ok {
            peers.push(other);
        }
    }
    Ok(peers)
}

/// Tells a figure that this GPU, driver or user cannot have from a GPU that is failing.
fn reported<T>(answer: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    match answer {
        Ok(value) => Ok(Some(value)),
        Err(
            NvmlError::NotSupported
            | NvmlError::NoPermission
            | NvmlError::NoData
            | NvmlError::NotFound
            | NvmlError::InvalidArg
            | NvmlError::InsufficientSize(_)
            | NvmlError::UnexpectedVariant(_)
            | NvmlError::Utf8Error(_)
            | NvmlError::FunctionNotFound
            | NvmlError::FailedToLoadSymbol(_),
        ) => Ok(None),
        Err(error) => Err(error),
    }
}

/// The address as under /sys/bus/pci/devices. NVML writes it in capitals, with a longer domain.
fn pci_address(pci: &PciInfo) -> String {
    let function = pci.bus_id.rsplit_once('.').map_or("0", |(_, function)| function);
    format!("{:04x}:{:02x}:{:02x}.{function}", pci.domain, pci.bus, pci.device)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pci_addresses_are_written_as_the_kernel_writes_them() {
        let address = |domain, bus, bus_id: &str| {
            let bus_id = bus_id.to_owned();
            pci_address(&PciInfo {
                domain,
                bus,
                device: 0,
                bus_id,
                pci_device_id: 0,
                pci_sub_system_id: None,
            })
        };
        assert_eq!(address(0, 0xCB, "00000000:CB:00.0"), "0000:cb:00.0");
        assert_eq!(address(0x1000A, 1, "0001000A:01:00.4"), "1000a:01:00.4");
    }
}
