//! The jobs that run on this host, as its slurmd has them now.

use std::path::Path;

use crate::energy::{JobPeriod, Summary};
use crate::os;
use crate::records::{BootTime, JobEntry, Time};
use crate::state::StateDir;
use crate::tool::setup;
use crate::tool::watch::Watch;

pub struct LiveJob {
    pub node: String,
    pub meter: Option<String>,
    pub is_partial: bool,
    /// All that the job has used on this node.
    pub entry: JobEntry,
    /// Only its timeline counts. That goes back to the node's last record.
    pub recent: JobEntry,
}

/// Each slurmd on this host is asked for a fresh reading.
pub fn jobs(state_dir: &Path) -> Vec<LiveJob> {
    let folders =
        state_dir.read_dir().into_iter().flatten().flatten().map(|entry| StateDir::new(entry.path()));
    let jobs = folders.filter(StateDir::has_sampler).filter_map(|folder| {
        let node = setup::node_name(&folder);
        Some(of(&node, &Watch::Published(folder).fresh_summary().ok()?))
    });
    jobs.flatten().collect()
}

fn of(node: &str, summary: &Summary) -> Vec<LiveJob> {
    let boot_time = BootTime::of(os::now(), Time::now());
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
