//! What the node, each step and each job have used in the time that is settled.

pub mod job;
pub mod phases;
pub mod piece;
pub mod shares;
pub mod span;
pub mod split;
pub mod usage;

use std::collections::BTreeMap;
use std::time::Duration;

use self::job::JobAccount;
pub use self::job::Pause;
pub use self::shares::JobUse;
use self::span::Span;
use super::{Energy, FRESH, Fraction, GpuDevice, Moment, Power};

/// Learned idle power is the mean over about this much time of an empty node.
const IDLE_MEMORY: Duration = Duration::from_secs(600);

/// Slurm's number for a job.
pub type JobId = u32;

/// A step is the process that runs it, and its start tells it from a later one with the same id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct StepId {
    pub pid: u32,
    pub began: Moment,
}

/// What a step says of itself. It is enough to open its account anew if the ledger is lost.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StepInfo {
    pub id: StepId,
    pub name: String,
    /// `None` for a command outside Slurm, which is charged the whole node and takes no job's share.
    pub job: Option<JobId>,
    /// The GPUs that Slurm gave its job, as `ConstrainDevices` or the prolog shows.
    pub gpus: Vec<GpuDevice>,
    /// Whether those are known.
    pub is_confined: bool,
    /// The last charge that it was told, and for when.
    pub known: (Energy, Moment),
    /// Its latest suspension.
    pub pause: Option<Pause>,
}

impl StepInfo {
    pub fn new(id: StepId, name: String, job: Option<JobId>) -> Self {
        Self { id, name, job, known: (Energy::ZERO, id.began), ..Self::default() }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct StepAccount {
    pub name: String,
    pub job: Option<JobId>,
    /// It is charged from this moment on.
    pub since: Moment,
    pub energy: Energy,
    /// When Slurm last asked for its energy. Its tasks' end is such a moment.
    pub asked: Moment,
    pub suspended: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct NodeTotals {
    pub energy: Energy,
    pub estimated: Energy,
    /// The energy that was charged to no job.
    pub unallocated: Energy,
}

/// The mean power of the empty node without its GPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct IdlePower {
    pub power: Option<Power>,
    pub evidence: Duration,
}

/// Energy that was missing from the charges since `since`; negative if they were too high. It goes only to the
/// accounts that have run since then, so none pays for a time before it began. The remainder is unallocated.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Correction {
    pub since: Moment,
    /// The end of the time that was charged wrongly.
    pub until: Moment,
    pub energy: Energy,
    /// How much of that time's charge is no longer an estimate.
    pub estimated: Energy,
}

impl Correction {
    pub fn new(since: Moment, until: Moment, energy: Energy) -> Self {
        Self { since, until, energy, estimated: Energy::ZERO }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Accounts {
    pub node: NodeTotals,
    pub steps: BTreeMap<StepId, StepAccount>,
    pub jobs: BTreeMap<JobId, JobAccount>,
    pub idle: IdlePower,
}

impl Accounts {
    pub fn book(&mut self, span: &Span) {
        self.node.energy += span.energy;
        self.node.estimated += span.estimated;
        self.node.unallocated += span.unallocated();
        let mut is_empty = span.segment.split.is_empty();
        for step in self.steps.values_mut().filter(|step| step.since <= span.from) {
            step.energy += span.charge(step.job);
            is_empty = false;
        }
        for running in span.running() {
            self.jobs.entry(running.job).and_modify(|job| job.book(span, span.job_charge(running)));
        }
        if is_empty && span.estimated == Energy::ZERO {
            self.idle.learn(span.energy - span.gpus.iter().map(|gpu| gpu.energy).sum(), span.duration());
        }
    }

    /// `parts` says which jobs pay for the correction, and what part of it.
    pub fn correct(&mut self, correction: Correction, parts: &BTreeMap<JobId, Fraction>, is_shared: bool) {
        let energy = correction.energy;
        let charged = if is_shared || parts.is_empty() {
            parts.values().map(|&part| energy * part).sum()
        } else {
            energy
        };
        self.node.energy += energy;
        self.node.estimated = (self.node.estimated - correction.estimated).max(Energy::ZERO);
        self.node.unallocated = (self.node.unallocated + energy - charged).max(Energy::ZERO);
        self.charge_parts(correction, parts, Fraction::ONE);
    }

    /// Removes a job that has ended. If Slurm was given a higher figure for it than later readings show, the jobs that
    /// ran beside it pay that much less, so that the shares do not exceed the node.
    pub fn remove_job(&mut self, id: JobId) {
        let Some(job) = self.jobs.remove(&id) else { return };
        let excess = job.told.map_or(Energy::ZERO, |told| told - job.usage.energy);
        let parts =
            if excess > Energy::ZERO { self.parts_since(job.began, true, true) } else { BTreeMap::new() };
        self.node.unallocated -= excess - parts.values().map(|&part| excess * part).sum();
        let correction = Correction::new(job.began, job.ended.unwrap_or(job.began), Energy::ZERO - excess);
        self.charge_parts(correction, &parts, Fraction::default());
    }

    /// Each job that has run since `since`, with its recent part of the node. With `fill`, they add up to one.
    pub fn parts_since(&self, since: Moment, is_shared: bool, fill: bool) -> BTreeMap<JobId, Fraction> {
        let jobs = self.jobs.iter().filter(|(_, job)| job.is_running() && job.running_since <= since + FRESH);
        let equal = Fraction::new(1, self.jobs.len() as u64);
        let weight = |job: &JobAccount| job.share.recent.unwrap_or(equal).billionths();
        let sum: u64 = jobs.clone().map(|(_, job)| weight(job)).sum();
        let whole = if fill { sum } else { sum.max(Fraction::ONE.billionths()) };
        jobs.map(|(&id, job)| (id, if is_shared { Fraction::new(weight(job), whole) } else { Fraction::ONE }))
            .collect()
    }

    /// `outside` is the part that a command outside Slurm pays.
    fn charge_parts(&mut self, correction: Correction, parts: &BTreeMap<JobId, Fraction>, outside: Fraction) {
        let Correction { since, until, energy: change, estimated: estimate } = correction;
        for step in self.steps.values_mut().filter(|step| step.since <= since + FRESH) {
            step.energy +=
                change * step.job.map_or(outside, |id| parts.get(&id).copied().unwrap_or_default());
        }
        for (id, &part) in parts {
            self.jobs
                .entry(*id)
                .and_modify(|job| job.correct(&(since..until), change * part, estimate * part));
        }
    }
}

impl IdlePower {
    fn learn(&mut self, energy: Energy, time: Duration) {
        if energy > Energy::ZERO {
            self.evidence = self.evidence.saturating_add(time).min(IDLE_MEMORY);
            let old = self.power.unwrap_or_default();
            self.power = Some(old + (energy.per(time) - old) * Fraction::of_time(time, self.evidence));
        }
    }
}
