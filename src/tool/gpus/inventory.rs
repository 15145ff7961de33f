//! The GPUs of this node. All are asked at the same time, so one that is stuck hides no other.

use std::path::Path;
use std::thread;
use std::time::Duration;

use serde::Serialize;

use crate::energy::Fault;
use crate::gpu::Description;
use crate::gpu::nvml::{self, Nvml};

/// NVIDIA's driver numbers its devices from 0 to 254, so a larger count is a wrong one.
const MOST_GPUS: u32 = 255;

/// The names of the fields are those of `sjoule gpus --json`.
#[derive(Debug, Default, Serialize)]
pub struct Inventory {
    pub driver_version: Option<String>,
    pub cuda_version: Option<String>,
    pub gpus: Vec<Description>,
}

impl Inventory {
    /// Asks the driver, then every GPU, then every pair of healthy GPUs. Each answer may take `timeout`.
    /// Gives `None`, and does not load NVML, if `dev` holds no NVIDIA device files.
    pub fn take(dev: &Path, timeout: Duration) -> Result<Option<Self>, Fault> {
        if !nvml::has_device_files(dev) {
            return Ok(None);
        }
        let nvml = Nvml::default();
        let driver = nvml.driver(timeout)?;
        if driver.gpus > MOST_GPUS {
            let cause = format!("the NVIDIA driver claims {} GPUs, which is impossible", driver.gpus);
            return Err(Fault::failing(cause).with_remedy("reload it"));
        }
        let mut gpus: Vec<_> =
            (0..driver.gpus).map(|index| Description { index, ..Description::default() }).collect();
        // Whoever replaces a GPU that sticks in a later call needs to know which one it is.
        ask_healthy(&mut gpus, |gpu| nvml.identify(gpu.index, timeout).map(|identity| *gpu = identity));
        ask_healthy(&mut gpus, |gpu| nvml.describe(gpu.index, timeout).map(|described| *gpu = described));
        // A question about a pair is not held against either GPU: it is unknown which one failed.
        let healthy: Vec<_> = gpus.iter().filter(|gpu| gpu.error.is_none()).map(|gpu| gpu.index).collect();
        ask_healthy(&mut gpus, |gpu| {
            gpu.peers = nvml.peers(gpu.index, &healthy, timeout).ok();
            Ok(())
        });
        Ok(Some(Self { driver_version: driver.version, cuda_version: driver.cuda_version, gpus }))
    }
}

/// Runs `ask` on all healthy GPUs at once. A GPU on which it fails is no longer healthy.
fn ask_healthy(gpus: &mut [Description], ask: impl Fn(&mut Description) -> Result<(), Fault> + Sync) {
    thread::scope(|scope| {
        for gpu in gpus.iter_mut().filter(|gpu| gpu.error.is_none()) {
            scope.spawn(|| ask(gpu).unwrap_or_else(|fault| gpu.error = Some(fault.to_string())));
        }
    });
}
