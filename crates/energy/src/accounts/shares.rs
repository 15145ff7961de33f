//! What the jobs of a shared node hold and do, from one survey of them to the next.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use super::JobId;
use super::job::JobAccount;
use super::split::{JobActivity, JobInterval};
use crate::{Fraction, GpuDevice, Moment};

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
    /// The GPUs that Slurm gave it.
    pub confined_to: Vec<GpuDevice>,
    /// Whether those are known.
    pub is_confined: bool,
    /// The GPUs on which it was the last to have a process.
    pub using: Vec<GpuDevice>,
}

/// Takes in a survey, and returns what each job had and did since the last. Without one, each keeps its recent part.
pub fn survey(
    jobs: &mut BTreeMap<JobId, JobAccount>,
    uses: Option<&[JobUse]>,
) -> BTreeMap<JobId, JobInterval> {
    let Some(uses) = uses else { return assume(jobs) };
    let in_use: Vec<_> = uses.iter().flat_map(|usage| &usage.gpus).collect();
    let running = jobs.values().filter(|job| job.is_running());
    let given = Vec::from_iter(running.flat_map(|job| job.share.confined_to.iter().copied()));
    let uses: BTreeMap<_, _> = uses.iter().map(|usage| (usage.job, usage)).collect();
    let job_intervals = jobs.iter_mut().map(|(&id, job)| {
        let (state, usage) = (&mut job.share, uses.get(&id));
        state.using.retain(|gpu| !in_use.contains(&gpu));
        state.using.extend(usage.iter().flat_map(|usage| &usage.gpus));
        // A GPU that Slurm gave to a job is that job's, whoever has a process on it.
        state.using.retain(|gpu| !given.contains(gpu));
        state.cpus = usage.and_then(|usage| usage.cpus).or(state.cpus);
        // A job that the survey missed has only just begun, or has ended.
        let cpu_time = usage.map_or(Some(Duration::ZERO), |usage| usage.cpu_time);
        (id, JobInterval { activity: state.activity(cpu_time), assumed: None })
    });
    job_intervals.collect()
}

/// The part of each job that runs, if all get the same.
pub fn equal_part(jobs: &BTreeMap<JobId, JobAccount>) -> Fraction {
    Fraction::new(1, jobs.values().filter(|job| job.is_running()).count().max(1) as u64)
}

/// What each job is assumed to have had in a time that no survey covers.
pub fn assume(jobs: &BTreeMap<JobId, JobAccount>) -> BTreeMap<JobId, JobInterval> {
    let equal = equal_part(jobs);
    let job_interval = |state: &ShareState| JobInterval {
        activity: state.activity(None),
        assumed: state.recent.or(Some(equal)),
    };
    jobs.iter().map(|(&id, job)| (id, job_interval(&job.share))).collect()
}

/// The job's CPUs, CPU time and GPUs for splitting `interval`. `surveyed` is its entry in that interval's survey.
pub fn to_split_by(job: &JobAccount, interval: Range<Moment>, surveyed: Option<&JobInterval>) -> JobInterval {
    let unsurveyed = || JobInterval { activity: job.share.activity(Some(Duration::ZERO)), assumed: None };
    let JobInterval { mut activity, assumed } = surveyed.cloned().unwrap_or_else(unsurveyed);
    activity.gpus.sort_unstable();
    activity.gpus.dedup();
    // A job's first surveys can come before Slurm has given its cgroup the CPUs.
    activity.cpus = activity.cpus.or(job.share.cpus);
    // A job that ran for only a part of the interval used all its CPU time in that part.
    let length = interval.end.since(interval.start);
    let ran = job.ended.unwrap_or(interval.end).min(interval.end).since(job.began.max(interval.start));
    if let Some(time) = activity.cpu_time.as_mut().filter(|_| ran < length) {
        let seconds = time.as_secs_f64() * length.div_duration_f64(ran);
        *time = Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
    }
    JobInterval { activity, assumed }
}

impl ShareState {
    fn activity(&self, cpu_time: Option<Duration>) -> JobActivity {
        JobActivity { cpus: self.cpus, cpu_time, gpus: [&self.confined_to[..], &self.using[..]].concat() }
    }
}

#[cfg(test)]
mod tests {
    use super::{JobAccount, survey};
    use crate::testing::{at, default_rules, joules, watts};
    use crate::*;

    #[test]
    fn a_process_takes_no_gpu_that_slurm_gave_to_another_job() {
        let job = |gpus: Option<&[u8]>| {
            let (mut job, gpus) =
                (JobAccount::new(at(0.0)), gpus.map(|gpus| gpus.iter().copied().map(GpuDevice).collect()));
            (job.share.is_confined, job.share.confined_to) = (gpus.is_some(), gpus.unwrap_or_default());
            job
        };
        let mut jobs = [(1, job(Some(&[0]))), (2, job(Some(&[]))), (3, job(None))].into();
        let uses = [2, 3].map(|job| JobUse {
            job,
            cpus: None,
            cpu_time: None,
            gpus: vec![GpuDevice(0), GpuDevice(1)],
        });
        let held = survey(&mut jobs, Some(&uses))
            .into_values()
            .map(|job| Vec::from_iter(job.activity.gpus.iter().map(|gpu| gpu.0)));
        assert_eq!(Vec::from_iter(held), [vec![0], vec![1], vec![1]]);
    }

    #[test]
    fn a_job_pays_for_its_own_cpus_also_in_the_time_before_the_kernel_showed_them() {
        let rules = Rules { attribution: Attribution::Share, idle: Some(watts(100)), ..default_rules() };
        let (mut ledger, step) = (Ledger::new(rules), StepId { pid: 1, began: at(0.0) });
        ledger.open_account(&StepInfo::new(step, "1.0".into(), Some(1)), step.began);
        for second in 0..=10_u32 {
            let now = at(second.into());
            let reading = Reading::whole_node(Value::counter(joules(5000 + 100 * u64::from(second))));
            ledger.record("xcc", &reading, now, now);
            let cpus = (second > 2).then_some(Fraction::new(1, 2));
            ledger.cut(
                now,
                Some(&[JobUse { job: 1, cpus, cpu_time: Some(Default::default()), gpus: Vec::new() }]),
            );
        }
        assert_eq!(ledger.statement(step, at(10.0)).unwrap().energy.whole(), 500);
    }
}
