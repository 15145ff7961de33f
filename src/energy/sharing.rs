//! Keeps the running jobs, and cuts the node's time into the intervals that they split.

use std::collections::BTreeMap;
use std::time::Duration;

use borsh::{BorshDeserialize, BorshSerialize};

use super::split::{Interval, Tenant, split};
use super::{Energy, Fraction, GpuDevice, Moment, POWER_WINDOW, Power};

/// A shorter spell of an empty node says more about the counter's ticks than about idle power.
const SHORTEST_IDLE: Duration = Duration::from_millis(500);
/// Learned idle power is the mean over about this much empty time.
const IDLE_MEMORY: Duration = Duration::from_secs(600);

/// Slurm's number for a job.
pub type JobId = u32;

/// What the kernel shows of a job.
#[derive(Clone, Debug, PartialEq)]
pub struct JobUse {
    pub job: JobId,
    pub cpus: Option<Fraction>,
    /// CPU time since the survey before; `None` if it cannot be read.
    pub cpu_time: Option<Duration>,
    /// The GPUs on which it has a process.
    pub gpus: Vec<GpuDevice>,
}

#[derive(Clone, Debug, Default, PartialEq, BorshSerialize, BorshDeserialize)]
pub struct Job {
    began: Moment,
    pub ended: Option<Moment>,
    pub energy: Energy,
    /// Its part of the last interval.
    pub last: Option<Fraction>,
    /// Its part of the last few seconds, which stands in wherever an interval cannot be split.
    recent: Option<Fraction>,
    cpus: Option<Fraction>,
    /// Microseconds of CPU time that no interval has taken yet.
    unspent: u64,
    unreadable: bool,
    /// The GPUs to which Slurm confines it.
    confined_to: Vec<GpuDevice>,
    /// The GPUs on which it was the last to have a process.
    using: Vec<GpuDevice>,
}

/// The node's running totals at one moment.
#[derive(Clone, Debug, PartialEq, BorshSerialize, BorshDeserialize)]
pub struct Totals {
    pub at: Moment,
    pub node: Energy,
    /// By each GPU's key.
    pub gpus: Vec<(String, Option<GpuDevice>, Energy)>,
    /// Whether a fresh reading backs these figures, and no command outside a job is being measured.
    pub reliable: bool,
}

#[derive(Clone, Debug, Default, PartialEq, BorshSerialize, BorshDeserialize)]
pub struct Sharing {
    pub jobs: BTreeMap<JobId, Job>,
    last_cut: Option<Totals>,
    surveyed: Moment,
    /// Whether the jobs' use since the last cut is unknown, because no sampler ran.
    unobserved: bool,
    pub learned_idle: Option<Power>,
    /// Microseconds of empty time behind `learned_idle`.
    idle_evidence: u64,
    unattributed: Energy,
    /// The highest that `unattributed` has been.
    pub unattributed_peak: Energy,
}

impl Sharing {
    /// A fresh start that keeps only what was learned of the hardware.
    pub fn after_reboot(&self) -> Self {
        Self { learned_idle: self.learned_idle, idle_evidence: self.idle_evidence, ..Self::default() }
    }

    pub fn after_restart(&mut self) {
        self.unobserved = true;
    }

    pub fn join(&mut self, id: JobId, at: Moment, confined_to: &[GpuDevice]) {
        let job = self.jobs.entry(id).or_insert_with(|| Job { began: at, ..Job::default() });
        job.ended = None;
        job.confined_to.extend(confined_to);
        job.confined_to.sort_unstable();
        job.confined_to.dedup();
    }

    pub fn leave(&mut self, id: JobId, at: Moment) {
        self.jobs.entry(id).and_modify(|job| job.ended = Some(at));
    }

    pub fn observe(&mut self, at: Moment, uses: &[JobUse]) {
        self.surveyed = at;
        let mut in_use: Vec<_> = uses.iter().flat_map(|usage| &usage.gpus).collect();
        in_use.sort_unstable();
        in_use.dedup();
        for job in self.jobs.values_mut() {
            job.using.retain(|gpu| !in_use.contains(&gpu));
        }
        for usage in uses {
            let Some(job) = self.jobs.get_mut(&usage.job) else { continue };
            job.cpus = usage.cpus.or(job.cpus);
            job.unreadable = usage.cpu_time.is_none();
            job.unspent = job.unspent.saturating_add(usage.cpu_time.unwrap_or_default().as_micros() as u64);
            job.using.extend(&usage.gpus);
        }
    }

    pub fn last_cut(&self) -> Option<Moment> {
        self.last_cut.as_ref().map(|totals| totals.at)
    }

    /// The starts and ends of jobs since the last cut and up to `until`, in order.
    pub fn edges(&self, until: Moment) -> Vec<Moment> {
        let all = self.jobs.values().flat_map(|job| [Some(job.began), job.ended]).flatten();
        let mut edges: Vec<_> = all.filter(|&edge| Some(edge) > self.last_cut() && edge <= until).collect();
        edges.sort_unstable();
        edges.dedup();
        edges
    }

    /// The part of the node's energy that `id` is likely to be charged next.
    pub fn likely_part(&self, id: JobId) -> Fraction {
        let known = self.jobs.get(&id).and_then(|job| job.recent);
        known.unwrap_or_else(|| Fraction::new(1, self.jobs.len().max(1) as u64))
    }

    /// Splits the interval from the last cut to `now`, and leaves each job's part of it in [`Job::last`].
    pub fn cut(&mut self, now: Totals, idle: Option<Power>) {
        let Some(then) = self.last_cut.replace(now.clone()) else { return };
        self.jobs.retain(|_, job| job.ended.is_none_or(|ended| ended > then.at));
        let span = now.at.since(then.at);
        let gpus = now.gpus.iter().filter_map(|(key, device, total)| {
            let (_, _, total_then) = then.gpus.iter().find(|(other, ..)| other == key)?;
            Some((*device, *total - *total_then))
        });
        let idle = idle.or(self.learned_idle).unwrap_or_default() * span;
        let interval = Interval { node: now.node - then.node, idle, gpus: gpus.collect() };

        // CPU time that was surveyed after this cut is partly the next interval's.
        let spent = Fraction::of_time(span, self.surveyed.max(now.at).since(then.at));
        let mut running: Vec<_> = self.jobs.values_mut().filter(|job| job.began <= then.at).collect();
        let tenants: Vec<_> = running.iter_mut().map(|job| job.tenancy(spent)).collect();
        let splittable = interval.node > Energy::ZERO && !std::mem::take(&mut self.unobserved);
        let equal = Fraction::new(1, running.len() as u64);
        let known: u64 = running.iter().map(|job| job.recent.unwrap_or(equal).billionths()).sum();
        self.unattributed += interval.node;
        for (job, share) in running.iter_mut().zip(split(&interval, &tenants)) {
            let as_before = Fraction::new(
                job.recent.unwrap_or(equal).billionths(),
                known.max(Fraction::ONE.billionths()),
            );
            let part = if splittable { share.of(interval.node) } else { as_before };
            job.last = Some(part);
            job.recent = Some(
                job.recent
                    .unwrap_or(part)
                    .toward(part, Fraction::of_time(span, POWER_WINDOW.min(now.at.since(job.began)))),
            );
            job.energy += interval.node * part;
            self.unattributed -= interval.node * part;
        }
        self.unattributed_peak = self.unattributed_peak.max(self.unattributed);
        if running.is_empty()
            && splittable
            && then.reliable
            && now.reliable
            && then.gpus.len() == now.gpus.len()
        {
            self.learn_idle(&interval, span);
        }
    }

    fn learn_idle(&mut self, interval: &Interval, span: Duration) {
        let without_gpus = interval.node - interval.gpus.iter().map(|&(_, energy)| energy).sum();
        if span < SHORTEST_IDLE || without_gpus <= Energy::ZERO {
            return;
        }
        let evidence = Duration::from_micros(self.idle_evidence).saturating_add(span).min(IDLE_MEMORY);
        let learned = self.learned_idle.unwrap_or_default();
        self.learned_idle =
            Some(learned + (without_gpus.per(span) - learned) * Fraction::of_time(span, evidence));
        self.idle_evidence = evidence.as_micros() as u64;
    }
}

impl Job {
    /// The job as the split sees it, with the part `spent` of its CPU time, which is taken from it.
    fn tenancy(&mut self, spent: Fraction) -> Tenant {
        let micros = (u128::from(self.unspent) * u128::from(spent.billionths()) / 1_000_000_000) as u64;
        self.unspent -= micros;
        Tenant {
            cpus: self.cpus,
            cpu_time: (!self.unreadable).then(|| Duration::from_micros(micros)),
            gpus: [&self.confined_to[..], &self.using[..]].concat(),
        }
    }
}
