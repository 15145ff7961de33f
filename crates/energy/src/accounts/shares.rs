//! What the jobs of a shared node hold and do, from one survey of them to the next.

use std::collections::BTreeMap;
use std::time::Duration;

use super::JobId;
use super::job::JobAccount;
use super::split::{Amounts, Share, Tenant, split};
use crate::energy::{Energy, Fraction, GpuDevice, Moment};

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

/// What a job's account keeps for shares.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ShareState {
    /// Its part of the node in the last few seconds. It stands in for times that no survey covers.
    pub recent: Option<Fraction>,
    pub cpus: Option<Fraction>,
    /// The GPUs to which Slurm confines it.
    pub confined_to: Vec<GpuDevice>,
    /// The GPUs on which it was the last to have a process.
    pub using: Vec<GpuDevice>,
}

/// A job in one interval of a shared node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tenancy {
    pub tenant: Tenant,
    /// Its part of the node, where no survey covers the interval.
    pub assumed: Option<Fraction>,
}

/// Takes in a survey, and returns each job's tenancy since the last. Without one, each keeps its recent part.
pub fn survey(jobs: &mut BTreeMap<JobId, JobAccount>, uses: Option<&[JobUse]>) -> BTreeMap<JobId, Tenancy> {
    let Some(uses) = uses else { return assume(jobs) };
    let in_use: Vec<_> = uses.iter().flat_map(|usage| &usage.gpus).collect();
    let uses: BTreeMap<_, _> = uses.iter().map(|usage| (usage.job, usage)).collect();
    let tenancies = jobs.iter_mut().map(|(&id, job)| {
        let (state, usage) = (&mut job.share, uses.get(&id));
        state.using.retain(|gpu| !in_use.contains(&gpu));
        state.using.extend(usage.iter().flat_map(|usage| &usage.gpus));
        state.cpus = usage.and_then(|usage| usage.cpus).or(state.cpus);
        // A job that the survey missed has only just begun, or has ended.
        (
            id,
            Tenancy {
                tenant: state.tenant(usage.map_or(Some(Duration::ZERO), |usage| usage.cpu_time)),
                assumed: None,
            },
        )
    });
    tenancies.collect()
}

/// Each job's tenancy in a time that no survey covers.
pub fn assume(jobs: &BTreeMap<JobId, JobAccount>) -> BTreeMap<JobId, Tenancy> {
    let equal = Fraction::new(1, jobs.values().filter(|job| job.is_running()).count().max(1) as u64);
    let tenancy =
        |state: &ShareState| Tenancy { tenant: state.tenant(None), assumed: state.recent.or(Some(equal)) };
    jobs.iter().map(|(&id, job)| (id, tenancy(&job.share))).collect()
}

/// The share of each of the `running` jobs in `from..to`, which is a part of `interval`.
pub fn divide(
    amounts: &Amounts,
    (from, to): (Moment, Moment),
    interval: (Moment, Moment),
    running: &[(Option<&Tenancy>, &JobAccount)],
) -> Vec<Share> {
    let tenants = running.iter().map(|(tenancy, job)| {
        let mut tenant =
            tenancy.map_or_else(|| job.share.tenant(Some(Duration::ZERO)), |tenancy| tenancy.tenant.clone());
        let ran = job.ended.unwrap_or(interval.1).min(interval.1).since(job.began.max(interval.0));
        let part = Fraction::of_time(to.since(from), ran);
        tenant.cpu_time = tenant.cpu_time.map(|time| time.mul_f64(part.billionths() as f64 / 1e9));
        tenant
    });
    let mut shares = split(amounts, &tenants.collect::<Vec<_>>());
    let assumed = || running.iter().map(|(tenancy, _)| tenancy.and_then(|tenancy| tenancy.assumed));
    if assumed().any(|part| part.is_some()) {
        let weights =
            assumed().map(|part| part.unwrap_or(Fraction::new(1, running.len() as u64)).billionths());
        let whole = weights.clone().sum::<u64>().max(Fraction::ONE.billionths());
        for (share, weight) in shares.iter_mut().zip(weights) {
            share.energy = amounts.node.max(Energy::ZERO) * Fraction::new(weight, whole);
        }
    }
    shares
}

impl ShareState {
    fn tenant(&self, cpu_time: Option<Duration>) -> Tenant {
        Tenant { cpus: self.cpus, cpu_time, gpus: [&self.confined_to[..], &self.using[..]].concat() }
    }
}
