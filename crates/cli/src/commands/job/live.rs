//! The jobs that run on this host, as its slurmd has them now.

use std::path::Path;

use jiff::Timestamp;
use sjoule_billing::records::LiveJob;
use sjoule_energy::{Attribution, JobPeriod, JobSummary, Summary};
use sjoule_node::os;
use sjoule_node::records::{BootTime, JobEntry};
use sjoule_node::state::StateDir;
use sjoule_node::state::job_messages::JobRequest;

use crate::setup;
use crate::watch::Watch;

/// Each slurmd on this host is asked for a fresh reading, and for the phases of the job that this process runs in.
pub fn jobs(state_dir: &Path) -> Vec<LiveJob> {
    let folders = setup::state_folders(state_dir);
    let jobs = folders.filter(StateDir::has_sampler).filter_map(|folder| {
        let mut summary = Watch::Published(folder.clone()).fresh_summary().ok()?;
        let own = summary.jobs.iter().any(hides_phases).then(|| folder.ask_as_job(&JobRequest::Job));
        if let Some(own) = own.and_then(|answer| answer.ok()?.value::<JobSummary>().ok()) {
            summary.jobs.iter_mut().filter(|job| job.id == own.id).for_each(|job| job.clone_from(&own));
            summary.at = os::now();
        }
        Some(of(&setup::node_name(&folder), &summary))
    });
    jobs.flatten().collect()
}

fn hides_phases(job: &JobSummary) -> bool {
    job.has_marks && job.usage.phases.is_empty()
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
            hides_phases: hides_phases(job),
            entry: entry(job.began, summary.at),
            recent: recent.map(|(first, last)| entry(first.from, last.to)).unwrap_or_default(),
        }
    });
    jobs.collect()
}
