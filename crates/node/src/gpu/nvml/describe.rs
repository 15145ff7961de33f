//! The NVML calls behind `sjoule gpus`. They run in the child.

use nvml_wrapper::enum_wrappers::device::{
    Clock, ComputeMode, EccCounter, MemoryError, P2pCapabilitiesIndex, P2pStatus,
};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::device::PciInfo;
use nvml_wrapper::{Device, Nvml, cuda_driver_version_major, cuda_driver_version_minor};
use sjoule_energy::Fault;

use super::processes;
use super::protocol::{Driver, Failure};
use crate::gpu::Description;

/// Touches no GPU.
pub fn driver(library: &Nvml) -> Result<Driver, NvmlError> {
    Ok(Driver {
        gpus: library.device_count()?,
        version: library.sys_driver_version().ok(),
        cuda_version: library.sys_cuda_driver_version().ok().map(|version| {
            format!("{}.{}", cuda_driver_version_major(version), cuda_driver_version_minor(version))
        }),
    })
}

/// Only the GPU's name, UUID and addresses.
pub fn identity(library: &Nvml, index: u32) -> Result<Description, NvmlError> {
    let device = library.device_by_index(index)?;
    Ok(Description {
        index,
        meter: super::meter_name(index),
        uuid: Some(device.uuid()?),
        minor: reported(device.minor_number())?,
        pci_address: reported(device.pci_info())?.as_ref().map(pci_address),
        name: reported(device.name())?,
        ..Description::default()
    })
}

/// All but the peers. If a call fails, the description holds its error and what came before it.
pub fn in_full(library: &Nvml, index: u32) -> Result<Description, NvmlError> {
    let (mut gpu, device) = (identity(library, index)?, library.device_by_index(index)?);
    let described = describe_hardware(&device, &mut gpu).and_then(|()| describe_use(&device, &mut gpu));
    gpu.error = described.err().map(|error| Fault::from(Failure::from(error)).to_string());
    Ok(gpu)
}

fn describe_hardware(device: &Device, gpu: &mut Description) -> Result<(), NvmlError> {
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
    gpu.compute_mode = reported(device.compute_mode())?.map(|mode| {
        String::from(match mode {
            ComputeMode::Default => "default",
            ComputeMode::ExclusiveThread => "exclusive-thread",
            ComputeMode::ExclusiveProcess => "exclusive-process",
            ComputeMode::Prohibited => "prohibited",
        })
    });
    Ok(())
}

fn describe_use(device: &Device, gpu: &mut Description) -> Result<(), NvmlError> {
    let watts = |milliwatts| f64::from(milliwatts) / 1000.0;
    gpu.clock_mhz = reported(device.clock_info(Clock::SM))?;
    gpu.memory_clock_mhz = reported(device.clock_info(Clock::Memory))?;
    gpu.ecc_uncorrected_errors =
        reported(device.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile))?;
    // The driver gives 0 W when it is asked too soon after another program has asked.
    gpu.power_watts = reported(device.power_usage())?.filter(|&milliwatts| milliwatts > 0).map(watts);
    gpu.power_limit_watts = reported(device.enforced_power_limit())?.map(watts);
    gpu.energy_joules = reported(device.total_energy_consumption())?.map(|millijoules| millijoules / 1000);
    gpu.pids = reported(processes::on(device))?;
    Ok(())
}

/// The GPUs among `others` whose memory this one can read directly.
pub fn peers(library: &Nvml, index: u32, others: &[u32]) -> Result<Vec<u32>, NvmlError> {
    let device = library.device_by_index(index)?;
    let mut peers = Vec::new();
    for &other in others.iter().filter(|&&other| other != index) {
        if device.p2p_status(&library.device_by_index(other)?, P2pCapabilitiesIndex::Read)? == P2pStatus::Ok {
            peers.push(other);
        }
    }
    Ok(peers)
}

/// `None` for a figure that this GPU, driver or user cannot have. An error means that the GPU is failing.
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
