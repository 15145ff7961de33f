//! The processes on an NVIDIA GPU. These calls run in the child.

use nvml_wrapper::Device;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::struct_wrappers::device::ProcessInfo;

/// One MPS server takes at most 60 clients on a GPU, and each of its 7 MIG slices can have a server.
const MOST_MPS_CLIENTS: usize = 512;

type Pids = Result<Vec<u32>, NvmlError>;

/// The processes that compute or draw on a GPU, also through MPS. They are sorted, with no duplicates.
///
/// Drivers 535.43 to 535.86 overrun the caller's buffer in the `_v3` calls. Every driver that has
/// both forms lists the same processes in each, so `_v3` is used only where `_v2` is missing.
pub fn on(gpu: &Device) -> Pids {
    let mut all = or_else(pids(gpu.running_compute_processes_v2()), || gpu.running_compute_processes())?;
    let drawing = or_else(pids(gpu.running_graphics_processes_v2()), || gpu.running_graphics_processes());
    for more in [drawing, or_else(mps_clients_v2(gpu), || gpu.mps_running_compute_processes())] {
        match more {
            Ok(more) => all.extend(more),
            Err(error) if is_unsupported(&error) => {}
            Err(error) => return Err(error),
        }
    }
    all.sort_unstable();
    all.dedup();
    Ok(all)
}

/// nvml-wrapper has only the `_v3` form of this call.
#[allow(unsafe_code)]
fn mps_clients_v2(gpu: &Device) -> Pids {
    /// `nvmlProcessInfo_v2_t`.
    #[derive(Clone, Copy, Default)]
    #[repr(C)]
    struct Client {
        pid: u32,
        memory: u64,
        instances: [u32; 2],
    }
    let list = nvml_sym(gpu.nvml().lib().nvmlDeviceGetMPSComputeRunningProcesses_v2.as_ref())?;
    let (mut clients, mut count) = (vec![Client::default(); MOST_MPS_CLIENTS], MOST_MPS_CLIENTS as u32);
    // SAFETY: the handle is that of a live `Device`, and the buffer holds `count` records of NVML's layout.
    nvml_try(unsafe { list(gpu.handle(), &mut count, clients.as_mut_ptr().cast()) })?;
    Ok(clients.iter().take(count as usize).map(|client| client.pid).collect())
}

fn pids(processes: Result<Vec<ProcessInfo>, NvmlError>) -> Pids {
    Ok(processes?.iter().map(|process| process.pid).collect())
}

fn or_else(v2: Pids, v3: impl FnOnce() -> Result<Vec<ProcessInfo>, NvmlError>) -> Pids {
    v2.or_else(|error| if is_missing(&error) { pids(v3()) } else { Err(error) })
}

fn is_missing(error: &NvmlError) -> bool {
    matches!(error, NvmlError::FailedToLoadSymbol(_) | NvmlError::FunctionNotFound)
}

/// Whether this GPU or this driver lacks the call.
pub fn is_unsupported(error: &NvmlError) -> bool {
    is_missing(error) || matches!(error, NvmlError::NotSupported)
}
