//! Finds the runs of the job that a receipt is for.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::HashSet;
use std::env;
use std::ops::Range;
use std::time::Duration;

use anyhow::{anyhow, bail};
use jiff::Timestamp;
use nix::unistd::getuid;
use sjoule_node::records::from_unix_millis;

use super::JobName;
use crate::slurm::sacct::{self, Resizes, Run};
use crate::time::TimeRange;

/// A job that has ended can be requeued for this long, by the default of `MinJobAge`.
const REQUEUE_AFTER_END: Duration = Duration::from_secs(300);
/// No job's number comes round again within this time, unless slurmctld has lost its state.
const SAME_JOB: Duration = Duration::from_secs(86_400);
/// A user's last job is looked for in so many days. A short search is much quicker for slurmdbd.
const LAST_JOB_DAYS: [u64; 3] = [1, 30, 366];
const MOST_RUNS_WITH_STEPS: usize = 1000;

pub struct Job {
    /// Those that have started, in the order of their starts. There is at least one. One that still runs ends now.
    pub runs: Vec<Run>,
    /// Whether a run or a task is still pending.
    pub is_waiting: bool,
    /// When the last job before this one with the same number was submitted.
    pub earlier_job: Option<Timestamp>,
}

/// The time of one of [`Job::runs`]. sacct's reader has made sure that it is known.
pub fn time_of(run: &Run) -> Range<Timestamp> {
    run.whole_span().unwrap_or_default()
}

fn submitted(run: &Run) -> Timestamp {
    run.first_row().submitted.or(run.start).unwrap_or_default()
}

/// The time from the end of `run` to the submission of `later`.
fn pause(run: &Run, later: &Run) -> Duration {
    run.end.map_or(Duration::ZERO, |end| (end..submitted(later)).length())
}

/// The job or the array that this user submitted last, of those that have started.
pub fn last_job(now: Timestamp) -> anyhow::Result<JobName> {
    let last_since = |since| {
        let mut last = None;
        sacct::of_user(getuid().as_raw(), since, &mut |run| {
            let job = run.id.split(['_', '+']).next().and_then(|job| job.parse::<u32>().ok());
            last = last.max(job.filter(|_| !run.never_started).map(|job| (submitted(run), job)));
            Ok(())
        })?;
        anyhow::Ok(last)
    };
    for since in LAST_JOB_DAYS.map(|days| now - Duration::from_secs(days * 86_400)) {
        let Some(mut last) = last_since(since)? else { continue };
        // A job that was submitted after this one may have ended before `since`.
        if last.0 < since {
            last = last_since(last.0)?.unwrap_or(last);
        }
        return Ok(JobName::of_number(last.1));
    }
    bail!("sacct knows no job of yours that has run in the last year")
}

/// The job that this process runs in.
pub fn own_job() -> Option<JobName> {
    JobName::parse(&own_id()?)
}

fn own_id() -> Option<String> {
    // One task of an array has the array's number, which would name all of them.
    match ["SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID"].map(env::var) {
        [Ok(array), Ok(task)] => Some(format!("{array}_{task}")),
        _ => env::var("SLURM_JOB_ID").ok(),
    }
}

/// The run that this process is in, from its environment. `began_here` gives the time at which a job began on
/// this node.
pub fn own_run(began_here: impl Fn(u32) -> Option<Timestamp>, now: Timestamp) -> Option<Run> {
    let text = |name| env::var(name).unwrap_or_default();
    let count = |name| text(name).parse::<u64>().unwrap_or(0);
    let number = text("SLURM_JOB_ID").parse().ok()?;
    let start = text("SLURM_JOB_START_TIME")
        .parse::<u32>()
        .map(|seconds| from_unix_millis(1000 * i64::from(seconds)));
    let start = start.ok().or_else(|| began_here(number))?.min(now);
    Some(Run {
        id: own_id()?.into(),
        number: Some(number),
        name: text("SLURM_JOB_NAME").into(),
        user: text("SLURM_JOB_USER").into(),
        node_list: text("SLURM_JOB_NODELIST").into(),
        state: "RUNNING".into(),
        start: Some(start),
        end: Some(now),
        is_running: Some(true),
        seconds: Some((start..now).length().as_secs()),
        gpus: Some(count("SLURM_GPUS_ON_NODE").saturating_mul(count("SLURM_JOB_NUM_NODES").max(1))),
        ..Run::default()
    })
}

impl Job {
    /// Asks sacct for the latest job `name` that was submitted before `before`. `own` is the run that this process
    /// is in, if it is of that job.
    pub fn ask(
        name: &JobName,
        before: Option<Timestamp>,
        own: Option<Run>,
        now: Timestamp,
    ) -> anyhow::Result<Self> {
        let (mut known, mut resizes) = (Vec::new(), Resizes::default());
        // The steps of a large array would fill the memory, so only one that is asked for is kept.
        let drop_other_steps = |run: &mut Run| {
            run.step_rows.retain(|step| step.step_name() == name.step.as_deref());
            run.step_rows.shrink_to_fit();
        };
        let asked = sacct::of_job(&name.job, &mut |run| {
            known.extend(resizes.join(run).filter(|run| name.includes(run)).map(Cow::into_owned));
            known.iter_mut().skip(MOST_RUNS_WITH_STEPS).next_back().into_iter().for_each(drop_other_steps);
            Ok(())
        });
        if own.is_none() {
            asked?;
        }
        if known.len() > MOST_RUNS_WITH_STEPS {
            known.iter_mut().for_each(drop_other_steps);
        }
        Self::among(&name.of_job().to_string(), known, before, own, now)
    }

    pub fn among(
        id: &str,
        mut known: Vec<Run>,
        before: Option<Timestamp>,
        own: Option<Run>,
        now: Timestamp,
    ) -> anyhow::Result<Self> {
        let end_now = |run: &mut Run| {
            if run.is_running == Some(true) {
                run.end = run.start.max(Some(now));
            }
        };
        for run in &mut known {
            end_now(run);
            run.step_rows.iter_mut().for_each(end_now);
        }
        let (mut runs, others) = latest_job(known, before.unwrap_or(Timestamp::MAX));
        // slurmdbd learns of a start some seconds late.
        let is_known = |own: &Run| {
            runs.iter()
                .any(|run| run.number == own.number && run.is_running == Some(true) && !run.never_started)
        };
        if let Some(own) = own.filter(|own| !is_known(own)) {
            runs.retain(|run| {
                run.name == own.name.trim() && !(run.never_started && run.number == own.number)
            });
            runs.push(own);
        }
        let state = runs.last().map(|run| run.state.clone()).ok_or_else(|| match others.is_empty() {
            true => anyhow!("sacct knows no job {id}; check the ID, and that you may see that job"),
            false => anyhow!("sacct knows no job {id} that was submitted before that date"),
        })?;
        let is_waiting = runs.iter().any(|run| run.state == "PENDING");
        runs.retain(|run| !run.never_started);
        let Some(first) = runs.first() else { bail!("job {id} has not run; it is {state}") };
        let earlier_job = others.iter().map(submitted).filter(|&time| time < submitted(first)).max();
        Ok(Self { runs, is_waiting, earlier_job })
    }
}

fn is_run_again_as(run: &Run, later: &Run) -> bool {
    let pause = pause(run, later);
    let was_interrupted = run.was_interrupted() && pause <= SAME_JOB;
    (run.number, &run.user) == (later.number, &later.user)
        && (was_interrupted || (run.name == later.name && pause <= REQUEUE_AFTER_END))
}

/// Splits `runs` into those of the latest job that was submitted before `before`, and those of other jobs.
fn latest_job(mut runs: Vec<Run>, before: Timestamp) -> (Vec<Run>, Vec<Run>) {
    // A requeued job gets a new time of submission for each run.
    runs.sort_by_key(|run| (run.number, submitted(run), run.end.is_none(), run.end));
    let mut chains: Vec<&[Run]> = runs.chunk_by(is_run_again_as).collect();
    chains.sort_by_key(|chain| Reverse(submitted(&chain[0])));
    let Some(latest) = chains.iter().map(|chain| &chain[0]).find(|first| submitted(first) < before) else {
        return (Vec::new(), runs);
    };
    // `_` for an array, and `+` for a heterogeneous job.
    let kind = |run: &Run| run.id.chars().find(|letter| !letter.is_ascii_digit());
    let (mut own, mut others, mut ids) = (Vec::new(), Vec::new(), HashSet::new());
    for chain in chains {
        let (first, last) = (&chain[0], &chain[chain.len() - 1]);
        let is_part = submitted(first) < before
            && (kind(first), &first.user) == (kind(latest), &latest.user)
            && pause(last, latest) <= SAME_JOB
            && ids.insert(&first.id);
        if is_part { &mut own } else { &mut others }.extend_from_slice(chain);
    }
    own.sort_by_key(|run| (run.first_row().start.unwrap_or(submitted(run)), run.number));
    (own, others)
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: i64 = 86_400;

    /// A run of 100 s from `start`, when it was also submitted.
    fn run(id: &str, number: u32, name: &str, state: &str, start: i64) -> Run {
        let [start, end] = [start, start + 100].map(|second| Timestamp::from_second(second).ok());
        Run {
            id: id.into(),
            number: Some(number),
            name: name.into(),
            state: state.into(),
            start,
            end,
            ..Run::default()
        }
    }

    fn starts(runs: &[Run], before: Timestamp) -> Vec<i64> {
        let (own, others) = latest_job(runs.to_vec(), before);
        assert_eq!(own.len() + others.len(), runs.len());
        own.iter().map(|run| time_of(run).start.as_second()).collect()
    }

    #[test]
    fn a_requeued_job_is_one_job_and_a_number_that_came_round_is_another() {
        let runs = [
            run("17", 17, "old", "NODE_FAIL", 0),
            run("17", 17, "new", "REQUEUED", 90 * DAY),
            run("17", 17, "new", "COMPLETED", 90 * DAY + 100),
            run("17", 17, "new", "COMPLETED", 90 * DAY + 300),
        ];
        assert_eq!(starts(&runs, Timestamp::MAX), [90 * DAY, 90 * DAY + 100, 90 * DAY + 300]);
        assert_eq!(starts(&runs, Timestamp::constant(DAY, 0)), [0]);
        assert_eq!(
            starts(
                &[run("17", 17, "one", "COMPLETED", 0), run("17", 17, "two", "COMPLETED", 110)],
                Timestamp::MAX
            ),
            [110]
        );
    }

    #[test]
    fn an_array_has_none_of_the_tasks_of_an_earlier_one() {
        let tasks =
            [("17_9", 25, 0), ("17", 17, 89 * DAY + 9000), ("17_0", 18, 90 * DAY), ("17_1", 17, 90 * DAY)];
        assert_eq!(
            starts(&tasks.map(|(id, raw, start)| run(id, raw, "a", "COMPLETED", start)), Timestamp::MAX),
            [90 * DAY; 2]
        );
    }
}
