//! The jobs that run on this host, as its slurmd has them now.

use std::path::Path;

use jiff::Timestamp;
use sjoule_billing::records::LiveJob;
use sjoule_energy::{Attribution, JobPeriod, Summary};
use sjoule_node::os;
use sjoule_node::records::{BootTime, JobEntry};
use sjoule_node::state::StateDir;

use crate::setup;
use crate::watch::Watch;

/// Each slurmd on this host is asked for a fresh reading, and for the phases that this process may see.
pub fn jobs(state_dir: &Path) -> Vec<LiveJob> {
    let folders = setup::state_folders(state_dir);
    let jobs = folders.filter(StateDir::has_sampler).filter_map(|folder| {
        let mut summary = Watch::Published(folder.clone()).fresh_summary().ok()?;
        if summary.jobs.iter().any(|job| job.has_marks) {
            for seen in folder.jobs_with_phases() {
                summary.jobs.iter_mut().filter(|job| job.id == seen.id).for_each(|job| job.clone_from(&seen));
                summary.at = os::now();
            }
        }
        Some(of(&setup::node_name(&folder), &summary))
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
            is_shared: summary.attribution == Attribution::Share,
            jobs: summary.jobs.len(),
            hides_phases: job.has_marks && job.usage.phases.is_empty(),
            entry: entry(job.began, summary.at),
            recent: recent.map(|(first, last)| entry(first.from, last.to)).unwrap_or_default(),
        }
    });
    jobs.collect()
}
