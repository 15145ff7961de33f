//! What a job's own processes may ask of the ledger: to start a phase, to measure a command, and to see their job.
//!
//! None of it changes a charge, adds an edge or cuts an interval. All answers are in whole joules.

use std::collections::BTreeMap;

use super::Ledger;
use crate::accounts::job::{JobAccount, Measurement};
use crate::accounts::phases::{MOST_NAMES, Marked};
use crate::{Component, FRESH, JobId, JobPeriod, JobSummary, Measured, Moment, StepId};

/// A job may have so many names, as many marks in three seconds, and as many measurements. On a crowded node the
/// jobs divide `NODE_ALLOWANCE`, which bounds the ledger and the work of settling it.
const JOB_ALLOWANCE: [usize; 2] = [8, MOST_NAMES];
const NODE_ALLOWANCE: usize = 2048;

/// What a job is told of itself.
pub struct JobView {
    pub job: JobSummary,
    /// Its measurements that have ended, by their processes.
    pub measured: BTreeMap<u32, Measured>,
}

impl Ledger {
    fn running_job(&mut self, id: JobId) -> Option<(&mut JobAccount, usize)> {
        let allowance = NODE_ALLOWANCE / self.accounts.jobs.len().max(1);
        let job = self.accounts.jobs.get_mut(&id).filter(|job| job.ended.is_none())?;
        Some((job, allowance.clamp(JOB_ALLOWANCE[0], JOB_ALLOWANCE[1])))
    }

    /// Bounds the phases of the entries that wait, to which `entry` is about to be added. A job without an extern step
    /// makes one for each of its steps. It may take only a part of the node's room, so that it leaves other jobs theirs.
    pub(super) fn make_room_for(&mut self, entry: &mut JobPeriod) {
        let entries = || self.waiting.iter().map(|waiting| &waiting.entry);
        let names = |entry: &JobPeriod| entry.usage.phases.own_names().saturating_sub(JOB_ALLOWANCE[0]);
        let own: usize = entries().filter(|earlier| earlier.id == entry.id).map(names).sum();
        if own > NODE_ALLOWANCE / 4 || entries().map(names).sum::<usize>() > 2 * NODE_ALLOWANCE {
            entry.usage.phases.keep_names(JOB_ALLOWANCE[0]);
        }
        // Only a job's last total is used again.
        let earlier = self.waiting.iter_mut().filter(|waiting| waiting.entry.id == entry.id);
        earlier.for_each(|waiting| waiting.total.usage.phases = Default::default());
    }

    /// Starts the phase `name` of a job, and ends the one before. `None` if the job does not run here.
    pub fn mark(&mut self, id: JobId, name: &str, now: Moment) -> Option<Marked> {
        let settled = self.settled;
        self.running_job(id).map(|(job, allowance)| job.mark(name, now, settled, allowance))
    }

    /// Starts to measure what a job uses, for its process `pid`. False if the job has too many measurements.
    pub fn begin_measurement(&mut self, id: JobId, pid: u32, now: Moment) -> bool {
        self.drop_measurement(id, pid);
        let measurement =
            Measurement { id: StepId { pid, began: now.max(self.settled) }, ..Default::default() };
        let job = self.running_job(id).filter(|(job, allowance)| job.measurements.len() < *allowance);
        job.map(|(job, _)| job.measurements.push(measurement)).is_some()
    }

    /// False if the process has no measurement.
    pub fn end_measurement(&mut self, id: JobId, pid: u32, now: Moment) -> bool {
        let mut all = self.running_job(id).into_iter().flat_map(|(job, _)| &mut job.measurements);
        all.find(|measured| measured.id.pid == pid)
            .map(|measured| measured.ended.get_or_insert(now))
            .is_some()
    }

    pub fn drop_measurement(&mut self, id: JobId, pid: u32) {
        self.accounts
            .jobs
            .entry(id)
            .and_modify(|job| job.measurements.retain(|measured| measured.id.pid != pid));
    }

    /// The processes that have a measurement in a job, each with its start.
    pub fn measurements(&self, id: JobId) -> impl Iterator<Item = StepId> {
        self.accounts.jobs.get(&id).into_iter().flat_map(|job| &job.measurements).map(|measured| measured.id)
    }

    /// Whether the jobs' charges up to `at` rest on readings and on a survey, and are no longer carried forward.
    pub fn knows_charges(&self, at: Moment) -> bool {
        self.reach().is_none_or(|read| read + FRESH >= at) && (!self.needs_cut() || self.last_cut() >= at)
    }

    /// The figures of some jobs at `now`.
    pub fn job_views(&self, ids: impl Iterator<Item = JobId>, now: Moment) -> BTreeMap<JobId, JobView> {
        let view = |(id, job): (JobId, JobAccount)| {
            let ended = job.measurements.iter().filter(|measurement| measurement.ended.is_some());
            let measured =
                ended.map(|measurement| (measurement.id.pid, measured(&job, measurement))).collect();
            (id, JobView { measured, job: job.summary(id, None).rounded() })
        };
        self.projected_jobs(ids, now).into_iter().map(view).collect()
    }
}

fn measured(job: &JobAccount, Measurement { usage, .. }: &Measurement) -> Measured {
    let parts =
        [job.usage.cpu.map(|_| ("cpu", usage.cpu)), job.usage.memory.map(|_| ("memory", usage.memory))];
    let gpus = job.usage.gpus.iter().zip(&usage.gpus).map(|(gpu, piece)| (gpu.name.as_str(), piece.energy));
    let components = parts.into_iter().flatten().chain(gpus);
    let components = components.map(|(name, energy)| Component {
        name: name.into(),
        energy: energy.rounded(),
        power: None,
    });
    let (energy, estimated) = (usage.energy.rounded(), usage.estimated.rounded());
    Measured { time: usage.time, energy, estimated: estimated.min(energy), components: components.collect() }
}

#[cfg(test)]
mod tests;
