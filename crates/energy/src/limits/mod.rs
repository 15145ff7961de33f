//! Jobs' limits on the power of their GPUs, and how each limit is put back.
//!
//! The [`Limiter`] is told what Slurm and the GPUs say. It answers with what to store, and which calls to make. It
//! lowers a limit only once the old value is stored, and makes one call at a time for each GPU. It relies on one
//! property of the drivers: a GPU answers no call while an earlier one is stuck.

mod gpus;
mod jobs;
mod notices;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

pub use self::gpus::{Answer, Call, Change, Saved, Seen, Watts, Write};
use self::gpus::{Demand, Gpu};
pub use self::jobs::Grant;
use self::jobs::{Job, Presence};
pub use self::notices::{Notice, Outcome, Range};
use crate::{GpuDevice, JobId, Moment, Power};

/// The limit of a GPU whose limit is switched off.
pub const NO_LIMIT: Power = Power(i64::MAX);

/// The longest that a job waits for its limit to be set, or restored.
pub const LONGEST_WAIT: Duration = Duration::from_secs(5);
/// A limit is taken back if its job's first step has not come in this time. It is set again when a step comes.
const TIME_TO_START: Duration = Duration::from_secs(60);
/// Every running step is known this long after the sampler's start.
const TIME_TO_RECONNECT: Duration = Duration::from_secs(3);
/// For this long after a reconfigure, Slurm may name no GPU to the prolog of a job that has some.
const TIME_TO_RECOVER: Duration = Duration::from_secs(10);
/// A job whose epilog was lost is forgotten after this long without a step.
const TIME_TO_FORGET: Duration = Duration::from_secs(24 * 3600);
/// A job may begin one trial in this time.
pub const TRIAL_PERIOD: Duration = Duration::from_secs(1);
const SAVE_RETRY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Policy {
    /// `EnergyGPULimits`.
    pub is_on: bool,
    /// `EnergyGPUDefaultLimit`.
    pub default: Option<Power>,
    /// Whether the sampler has Slurm's list of GPUs, without which no prolog can be understood.
    pub knows_gpus: bool,
    /// Whether Slurm can give one GPU to several jobs.
    pub shares_gpus: bool,
}

/// All that outlives the sampler.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StoredLimits {
    pub grants: BTreeMap<JobId, Grant>,
    /// The GPUs whose limit may be one of ours.
    pub saved: BTreeMap<GpuDevice, Saved>,
    /// That of the policy, for `sjoule doctor`.
    pub knows_gpus: bool,
}

#[derive(Debug, Default)]
pub struct Limiter {
    policy: Policy,
    began: Moment,
    /// Whether another sampler has served prologs before this one, since the boot.
    is_successor: bool,
    stored: StoredLimits,
    file: File,
    /// Each job that has a grant or a step.
    jobs: BTreeMap<JobId, Job>,
    /// Each GPU that has a saved value, is to be limited, or has a call running.
    gpus: BTreeMap<GpuDevice, Gpu>,
    changes: Vec<Change>,
    /// So that a GPU which refuses every job is logged once.
    logged_failures: BTreeMap<GpuDevice, Change>,
}

#[derive(Debug, Default)]
struct File {
    content: StoredLimits,
    /// Whether it may hold something else than `content`.
    is_in_doubt: bool,
    writing: Option<StoredLimits>,
    /// Why the last write failed, and when to try again.
    failure: Option<(String, Moment)>,
}

impl Limiter {
    /// Goes on from what the file holds. After a reboot that is nothing, since a reboot resets the GPUs.
    pub fn resume(stored: StoredLimits, policy: Policy, now: Moment) -> Self {
        let jobs = stored.grants.keys().map(|&id| (id, Job::new(Presence::Inherited, now))).collect();
        let gpus = stored.saved.iter().map(|(&gpu, saved)| (gpu, Gpu::inherited(saved, now))).collect();
        let file = File { content: stored.clone(), ..File::default() };
        let is_successor = stored.knows_gpus;
        let stored = StoredLimits { knows_gpus: policy.knows_gpus, ..stored };
        Self { policy, began: now, is_successor, stored, file, jobs, gpus, ..Self::default() }
    }

    /// The calls to make now. Each must get one [`answer`](Self::answer), however late.
    pub fn calls(&mut self, now: Moment) -> Vec<Call> {
        let wanted = self.stored.grants.values().flat_map(|grant| &grant.may_limit);
        let devices = BTreeSet::from_iter(wanted.chain(self.gpus.keys()).copied());
        devices.into_iter().filter_map(|gpu| self.next_call(gpu, self.demand(gpu, now), now)).collect()
    }

    /// When [`calls`](Self::calls), [`begin_save`](Self::begin_save) or an outcome can change with no other cause.
    pub fn next_change(&self, now: Moment) -> Option<Moment> {
        let has_grants = !self.stored.grants.is_empty();
        let of_jobs = self.stored.grants.keys().filter_map(|id| self.jobs.get(id)).flat_map(Job::deadlines);
        let others = self.gpus.values().filter_map(Gpu::deadline);
        let times = of_jobs.chain(others).chain(self.file.failure.as_ref().map(|&(_, retry)| retry));
        times.chain(has_grants.then_some(self.began + TIME_TO_RECONNECT)).filter(|&at| at > now).min()
    }

    /// Whether it has no job and no GPU to look after.
    pub fn is_idle(&self) -> bool {
        self.jobs.is_empty()
            && self.gpus.is_empty()
            && self.changes.is_empty()
            && self.file.content == self.stored
    }

    /// Whether the GPU's driver must stay open.
    pub fn needs(&self, gpu: GpuDevice) -> bool {
        self.gpus.contains_key(&gpu)
    }

    /// What has happened since the last call, for the log.
    pub fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }

    pub fn stored(&self) -> &StoredLimits {
        &self.stored
    }

    pub fn needs_save(&self, now: Moment) -> bool {
        let File { content, is_in_doubt, writing, failure } = &self.file;
        (*is_in_doubt || *content != self.stored)
            && writing.is_none()
            && failure.as_ref().is_none_or(|&(_, retry)| retry <= now)
    }

    /// What to write to the file, if anything. [`end_save`](Self::end_save) must follow.
    pub fn begin_save(&mut self, now: Moment) -> Option<StoredLimits> {
        self.needs_save(now).then(|| self.file.writing.insert(self.stored.clone()).clone())
    }

    pub fn end_save(&mut self, result: Result<(), String>, now: Moment) {
        let Some(content) = self.file.writing.take() else { return };
        let is_new_failure = self.file.failure.is_none();
        self.changes.extend(result.clone().err().filter(|_| is_new_failure).map(Change::CannotSave));
        let failure = result.err().map(|cause| (cause, now + SAVE_RETRY));
        self.file = File { content, is_in_doubt: failure.is_some(), writing: None, failure };
    }

    /// Notes that the file may have been removed or damaged.
    pub fn doubt_file(&mut self) {
        self.file.is_in_doubt |= self.file.content != StoredLimits::default();
    }

    /// Whether the file has the GPU's saved value as it stands, whatever becomes of a write that is running.
    fn is_durable(&self, gpu: GpuDevice) -> bool {
        let has_it = |content: &StoredLimits| content.saved.get(&gpu) == self.stored.saved.get(&gpu);
        !self.file.is_in_doubt && has_it(&self.file.content) && self.file.writing.iter().all(has_it)
    }

    fn demand(&self, gpu: GpuDevice, now: Moment) -> Demand {
        if !self.policy.is_on {
            return Demand::Restore;
        }
        let is_early = now < self.began + TIME_TO_RECONNECT;
        let is_inherited = |(&id, job): (&JobId, &Job)| job.is_inherited() && self.runs_under(id, gpu);
        let has_inherited = is_early && self.jobs.iter().any(is_inherited);
        let saved_for = self.stored.saved.get(&gpu).and_then(|saved| saved.job);
        match self.users(gpu, now)[..] {
            [] if has_inherited && saved_for.is_some_and(|id| self.wish(id, gpu).is_some()) => Demand::Keep,
            [id] => match self.wish(id, gpu) {
                // Another job that uses it may not have reconnected yet.
                Some(_) if has_inherited || (is_early && self.policy.shares_gpus) => {
                    if saved_for == Some(id) { Demand::Keep } else { Demand::Restore }
                }
                Some(wish) => Demand::Limit(id, wish),
                None => Demand::Restore,
            },
            _ => Demand::Restore,
        }
    }
}

#[cfg(test)]
mod tests;
