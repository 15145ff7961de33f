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

/// The GPUs on which the total depends, and which are not being read, as on an empty node.
pub fn unread_gpus(summary: &Summary) -> impl Iterator<Item = &String> {
    let is_unread =
        |name: &str| summary.components.iter().any(|part| part.name == name && part.power.is_none());
    let gpus = summary.meters.iter().filter(|meter| matches!(meter.coverage, Some(Coverage::Gpu(_))));
    let is_late =
        summary.meters.iter().any(|meter| meter.watts_only && Some(&meter.name) == summary.active.as_ref());
    let unread = gpus.filter(move |gpu| gpu.status == Status::Present && is_unread(&gpu.name));
    unread.filter(move |_| summary.gpus_added || is_late).map(|gpu| &gpu.name)
}
