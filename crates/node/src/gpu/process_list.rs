//! The processes on each of a maker's GPUs. One scan serves all of them, and its cost is bounded.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use nix::time::ClockId;
use parking_lot::Mutex;
use sjoule_energy::{GpuDevice, Moment};

use crate::os;

/// The pause after a scan is this many times its CPU time, so scans take about 0.05% of a core.
const PAUSE_FACTOR: u32 = 2000;
const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
/// Beyond this, too much of a GPU's energy would go to the wrong job.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

pub type Pids = BTreeMap<GpuDevice, BTreeSet<u32>>;

type Scan = Box<dyn FnMut() -> Pids + Send>;

pub struct ProcessList {
    /// The scan, and the time of its next run. It is locked while it runs.
    scan: Mutex<(Scan, Moment)>,
    latest: Mutex<Pids>,
}

impl ProcessList {
    pub(super) fn new(scan: impl FnMut() -> Pids + Send + 'static) -> Self {
        Self { scan: Mutex::new((Box::new(scan), Moment::BOOT)), latest: Mutex::default() }
    }

    /// Scans first if that is due. It never waits for another thread's scan, which may be stuck on a GPU.
    pub fn on(&self, gpu: Option<GpuDevice>) -> Vec<u32> {
        if let Some((scan, due)) = self.scan.try_lock().as_deref_mut().filter(|(_, due)| *due <= os::now()) {
            let cpu_time = || ClockId::CLOCK_THREAD_CPUTIME_ID.now().map_or(Duration::ZERO, Duration::from);
            let (before, found) = (cpu_time(), scan());
            let cost = cpu_time().saturating_sub(before);
            *due = os::now() + (cost * PAUSE_FACTOR).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
            *self.latest.lock() = found;
        }
        gpu.and_then(|gpu| Some(self.latest.lock().get(&gpu)?.iter().copied().collect())).unwrap_or_default()
    }
}
