//! The jobs that run on this host, as its slurmd has them now.

use std::path::Path;

use jiff::Timestamp;
use sjoule_billing::records::LiveJob;
use sjoule_energy::{JobPeriod, Summary};
use sjoule_node::os;
use sjoule_node::records::{BootTime, JobEntry};
use sjoule_node::state::StateDir;

use crate::setup;
use crate::watch::Watch;

/// Each slurmd on this host is asked for a fresh reading.
pub fn jobs(state_dir: &Path) -> Vec<LiveJob> {
    let folders = setup::state_folders(state_dir);
    let jobs = folders.filter(StateDir::has_sampler).filter_map(|folder| {
        let node = setup::node_name(&folder);
        Some(of(&node, &Watch::Published(folder).fresh_summary().ok()?))
    });
    jobs.flatten().collect()
}

fn of(node: &str, summary: &Summary) -> Vec<LiveJob> {
    let boot_time = BootTime::of(os::now(), Timestamp::now());
    let metered = summary.jobs.iter().filter(|job| summary.active.is_some() || job.usage.energy.whole() > 0);
    let jobs = metered.map(|job| {
        let entry = |from, to| {
            JobEntry::of(
                &JobPeriod { id: job.id, from, to, ended: false, usage: job.usage.clone() },
                boot_time,
            )
        };
        let recent = job.usage.timeline.first().zip(job.usage.timeline.last());
        LiveJob {
            node: node.into(),
            meter: summary.active.clone(),
            is_partial: summary.partial,
            entry: entry(job.began, summary.at),
            recent: recent.map(|(first, last)| entry(first.from, last.to)).unwrap_or_default(),
        }
    });
    jobs.collect()
}
