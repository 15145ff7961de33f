//! What the sampler and the tool both need of NVIDIA's management library.

use std::path::Path;

use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::device::ProcessInfo;
use nvml_wrapper::{Device, Nvml};

/// Whether the folder `dev` holds any of the driver's device files. Without them, NVML is not to be loaded.
pub fn has_device_files(dev: &Path) -> bool {
    dev.read_dir().is_ok_and(|entries| {
        entries.flatten().any(|entry| entry.file_name().as_encoded_bytes().starts_with(b"nvidia"))
    })
}

/// Loads and starts `libnvidia-ml.so.1`. On a sick GPU this may never return.
pub fn load() -> Result<Nvml, NvmlError> {
    Nvml::init()
}

/// The cause of an error and, where there is one, its remedy.
pub fn explain(error: &NvmlError) -> String {
    let known = match error {
        NvmlError::LibloadingError(cause) => {
            return format!("cannot load NVML ({cause}); install the libraries of the NVIDIA driver");
        }
        NvmlError::FailedToLoadSymbol(_) | NvmlError::FunctionNotFound => {
            "this NVML lacks a function that is needed; update the NVIDIA driver"
        }
        NvmlError::DriverNotLoaded => "the NVIDIA driver is not loaded; load it with `modprobe nvidia`",
        NvmlError::LibRmVersionMismatch => {
            "the NVIDIA driver and its library are of different versions; reload the driver or reboot"
        }
        NvmlError::GpuLost => "the GPU has fallen off the bus; look for Xid lines in `dmesg`, and reboot",
        NvmlError::ResetRequired => "the GPU needs a reset; drain it and run `nvidia-smi --gpu-reset`",
        NvmlError::NoPermission | NvmlError::OperatingSystem => {
            "access to the GPU is denied; run as root, outside any job or container that confines devices"
        }
        NvmlError::InsufficientPower => "the GPU lacks power; check its power cables",
        NvmlError::IrqIssue => "the GPU's interrupts do not work; look for NVRM lines in `dmesg`",
        NvmlError::CorruptedInfoROM => "the GPU's infoROM is corrupt; ask its vendor to repair it",
        NvmlError::NotSupported => "the GPU does not report this",
        other => return format!("NVML failed: {other}; look for Xid lines in `dmesg`"),
    };
    known.to_owned()
}

/// The processes that compute or draw on a GPU, in order, each once.
///
/// Drivers 535.43 to 535.86 overrun the caller's buffer in the `_v3` calls. Every driver that has
/// both forms lists the same processes in each, so `_v3` is used only where `_v2` is missing.
pub fn pids(device: &Device) -> Result<Vec<u32>, NvmlError> {
    let mut processes =
        or_if_missing(device.running_compute_processes_v2(), || device.running_compute_processes())?;
    match or_if_missing(device.running_graphics_processes_v2(), || device.running_graphics_processes()) {
        Ok(drawing) => processes.extend(drawing),
        Err(error) if is_missing(&error) || matches!(error, NvmlError::NotSupported) => {}
        Err(error) => return Err(error),
    }
    let mut pids: Vec<u32> = processes.iter().map(|process| process.pid).collect();
    pids.sort_unstable();
    pids.dedup();
    Ok(pids)
}

type Processes = Result<Vec<ProcessInfo>, NvmlError>;

fn or_if_missing(first: Processes, second: impl FnOnce() -> Processes) -> Processes {
    first.or_else(|error| if is_missing(&error) { second() } else { Err(error) })
}

fn is_missing(error: &NvmlError) -> bool {
    matches!(error, NvmlError::FailedToLoadSymbol(_) | NvmlError::FunctionNotFound)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_drivers_files_count_as_device_files() {
        let dev = tempfile::tempdir().unwrap();
        assert!(!has_device_files(&dev.path().join("missing")));
        std::fs::write(dev.path().join("nvme0"), "").unwrap();
        assert!(!has_device_files(dev.path()));
        std::fs::write(dev.path().join("nvidia3"), "").unwrap();
        assert!(has_device_files(dev.path()));
    }
}
