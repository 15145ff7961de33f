//! What `run`, `top` and `metrics` have in common when they look at a node's figures.

use std::io;
use std::thread;
use std::time::{Duration, Instant};

use super::process;
use crate::energy::{Coverage, POWER_WINDOW, Status, Summary};
use crate::tool::watch::Watch;

/// The figures, once they have a power. A sampler that has just started needs two readings of a counter.
pub fn with_power(watch: &Watch) -> io::Result<Summary> {
    let deadline = Instant::now() + 2 * POWER_WINDOW;
    loop {
        let summary = watch.summary()?;
        if summary.power.is_some() || summary.active.is_none() || Instant::now() > deadline {
            return Ok(summary);
        }
        thread::sleep(Duration::from_millis(50));
    }
}

/// Each failing meter's name and reason.
pub fn faults(summary: &Summary) -> impl Iterator<Item = String> {
    let failing = summary.meters.iter().filter(|meter| meter.status == Status::Failing);
    failing.map(|meter| {
        format!("{}: {}", meter.name, meter.fault.as_ref().map_or("failing".into(), ToString::to_string))
    })
}

/// Why the node has no figures, if it has none.
pub fn why_unmetered(watch: &Watch, summary: &Summary) -> Option<String> {
    if summary.active.is_some() {
        return None;
    }
    let (whose, hint) = match watch {
        Watch::Published(_) => ("slurmd has no working meter", ""),
        Watch::Own(_) => ("no slurmd publishes figures here, and no meter can be read", process::root_hint()),
    };
    Some(match faults(summary).next() {
        Some(fault) => format!("{whose}: {fault}"),
        None => format!("{whose}; `sjoule probe` says why{hint}"),
    })
}

/// Whether a working GPU has had no reading in the last `time`, as on an empty node.
pub fn has_unread_gpus(summary: &Summary, time: Duration) -> bool {
    let mut gpus = summary.meters.iter().filter(|meter| matches!(meter.coverage, Some(Coverage::Gpu(_))));
    gpus.any(|gpu| gpu.status == Status::Present && gpu.read_at < Some(summary.at - time - POWER_WINDOW))
}
