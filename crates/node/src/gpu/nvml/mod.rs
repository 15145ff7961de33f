//! NVIDIA's management library, called in a child process.
//!
//! A thread that is stuck in the driver cannot be killed, and keeps its whole process from exiting. And
//! no GPU can be reset while any process has NVML open. A child can be left behind, or ended at once.

mod cgroup;
mod children;
mod describe;
mod limit;
mod measure;
mod orphans;
mod processes;
mod protocol;
mod server;
mod sockets;
mod spawn;

use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use borsh::BorshDeserialize;
pub use children::end_all as end_children;
pub use orphans::reap_inherited as reap_inherited_children;
use parking_lot::Mutex;
use protocol::{Driver, Request, Subject};
pub use protocol::{Figure, Limit, LimitCall, Measurement, Options, START_TIMEOUT};
use sjoule_energy::Fault;

use super::Description;

/// More than any node has. It limits the work that a wrong count from the driver can cause.
pub const MOST_GPUS: u32 = 64;

/// Whether the folder `dev` holds any of the driver's device files. Without them, NVML is not to be loaded.
pub fn has_device_files(dev: &Path) -> bool {
    dev.read_dir().is_ok_and(|entries| {
        entries.flatten().any(|entry| entry.file_name().as_encoded_bytes().starts_with(b"nvidia"))
    })
}

/// The name of the meter of the GPU with this index.
pub fn meter_name(index: u32) -> String {
    format!("gpu{index}")
}

/// NVML. The first call starts the child, and so does the first after a crash. Dropping this ends it.
///
/// Calls about different GPUs run at the same time. Each gives up after its `timeout`, and its GPU
/// gets no other call until that one has returned.
#[derive(Default)]
pub struct Nvml(children::Handle);

/// Gives the meters and the power limits the same child, which ends when neither has it.
#[derive(Default)]
pub struct SharedNvml(Mutex<Weak<Nvml>>);

impl SharedNvml {
    pub fn get(&self) -> Arc<Nvml> {
        let mut shared = self.0.lock();
        let nvml = shared.upgrade().unwrap_or_default();
        *shared = Arc::downgrade(&nvml);
        nvml
    }
}

impl Nvml {
    /// Changes whenever the child is started.
    pub fn generation(&self) -> u64 {
        self.0.generation()
    }

    /// Touches no GPU: one that is stuck must not keep the others from being found.
    pub fn driver(&self, timeout: Duration) -> Result<Driver, Fault> {
        self.call(None, Request::Driver, timeout)
    }

    pub fn measure(&self, gpu: u32, options: Options, timeout: Duration) -> Result<Measurement, Fault> {
        self.call(Some(gpu), Request::Measure(options), timeout)
    }

    /// Only the GPU's name, UUID and addresses.
    pub fn identify(&self, gpu: u32, timeout: Duration) -> Result<Description, Fault> {
        self.call(Some(gpu), Request::Identify, timeout)
    }

    /// The whole description, except for the GPU's peers.
    pub fn describe(&self, gpu: u32, timeout: Duration) -> Result<Description, Fault> {
        self.call(Some(gpu), Request::Describe, timeout)
    }

    /// The GPUs among `others` whose memory `gpu` can read directly.
    pub fn peers(&self, gpu: u32, others: &[u32], timeout: Duration) -> Result<Vec<u32>, Fault> {
        self.call(Some(gpu), Request::Peers(others.into()), timeout)
    }

    /// `None` if this is another GPU than `call` means.
    pub fn limit(&self, gpu: u32, call: LimitCall, timeout: Duration) -> Result<Option<Limit>, Fault> {
        self.call(Some(gpu), Request::Limit(call), timeout)
    }

    fn call<T: BorshDeserialize>(
        &self,
        subject: Subject,
        request: Request,
        timeout: Duration,
    ) -> Result<T, Fault> {
        // The search reads /proc, so it is made only before a child first touches the GPU.
        if let Some(pid) = (!self.0.has_asked(subject)).then(|| orphans::stuck_on(subject)).flatten() {
            let cause = format!("an earlier call is still stuck in the NVIDIA driver, in process {pid}");
            return Err(Fault::failing(cause).with_remedy(protocol::SEE_DMESG));
        }
        borsh::from_slice(&self.0.call(subject, &request, timeout)?)
            .map_err(|error| Fault::failing(format!("the NVML process gave a damaged answer: {error}")))
    }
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
