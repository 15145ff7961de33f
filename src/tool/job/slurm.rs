//! What Slurm knows of a job: its runs from sacct, and the energy of its running steps from sstat.

use std::collections::BTreeMap;
use std::env;
use std::time::Duration;

use anyhow::Context;

use crate::records::{Run, Span, Time};
use crate::tool::{hostlist, slurm_command};

const FIELDS: &str =
    "JobID,JobIDRaw,JobName,User,State,Submit,Start,End,ElapsedRaw,NodeList,ConsumedEnergyRaw";
/// The states after which a job may run again.
const INTERRUPTED: [&str; 4] = ["REQUEUED", "NODE_FAIL", "PREEMPTED", "RESIZING"];
/// A job that has ended can be requeued for this long, by the default of `MinJobAge`.
const REQUEUE_AFTER_END: Duration = Duration::from_secs(300);
/// No job's number comes round again within this time, unless slurmctld has lost its state.
const SAME_JOB: Duration = Duration::from_secs(86_400);
/// Slurm's marks for "no value" are above this, and no true figure is.
const MOST_JOULES: u64 = 1 << 60;

/// A row of sacct: one run of a job, of an array's task, or of a heterogeneous job's component.
#[derive(Clone, Debug)]
pub struct SlurmRun {
    /// Such as `17`, `17_3` or `17+1`.
    pub id: String,
    pub name: String,
    pub user: String,
    pub state: String,
    pub submitted: Time,
    /// It has no nodes if it never started.
    pub run: Run,
    pub is_running: bool,
    /// Without the time in which it was suspended.
    pub elapsed: Duration,
    own_joules: Option<u64>,
    /// By the part of the step's ID after the dot.
    step_joules: BTreeMap<String, u64>,
}

/// The runs of the job that was asked for, and those of other jobs that had its number.
#[derive(Debug, Default)]
pub struct Found {
    pub runs: Vec<SlurmRun>,
    pub others: Vec<SlurmRun>,
}

impl SlurmRun {
    /// Slurm's figure: the run's own, else its extern step's, else the least that its other steps prove.
    pub fn joules(&self) -> Option<u64> {
        let step = |name| self.step_joules.get(name).copied();
        let numbered = self
            .step_joules
            .iter()
            .filter(|(name, _)| name.starts_with(|first: char| first.is_ascii_digit()));
        let numbered = numbered.map(|(_, &joules)| joules).reduce(u64::saturating_add);
        self.own_joules.or(step("extern")).or(step("batch").max(numbered))
    }

    /// Whether Slurm's figure is that of the whole run.
    pub fn has_final_joules(&self) -> bool {
        let is_final = self.own_joules.is_some() || self.step_joules.contains_key("extern");
        is_final && self.state != "NODE_FAIL"
    }

    pub fn has_started(&self) -> bool {
        !self.run.nodes.is_empty()
    }

    fn is_run_again_as(&self, later: &Self) -> bool {
        let pause = later.submitted.since(self.run.span.end);
        let was_interrupted = INTERRUPTED.contains(&self.state.as_str()) && pause <= SAME_JOB;
        self.user == later.user
            && (was_interrupted || (self.name == later.name && pause <= REQUEUE_AFTER_END))
    }
}

/// The ID of the job that this command runs in, as sacct takes it.
pub fn own_id() -> Option<String> {
    // One task of an array has the array's number, which would name all of them.
    match ["SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID"].map(env::var) {
        [Ok(array), Ok(task)] => Some(format!("{array}_{task}")),
        _ => env::var("SLURM_JOB_ID").ok(),
    }
}

/// The job that this command runs in, for when sacct has not yet heard of it. `began_here` tells when a
/// job began on this node.
pub fn own_run(began_here: impl Fn(u32) -> Option<Time>, now: Time) -> Option<SlurmRun> {
    let text = |name| env::var(name).unwrap_or_default();
    let job = text("SLURM_JOB_ID").parse().ok()?;
    let start =
        text("SLURM_JOB_START_TIME").parse().ok().map(Time::from_seconds).or_else(|| began_here(job))?;
    let span = Span { start: start.min(now), end: now };
    Some(SlurmRun {
        id: own_id()?,
        name: text("SLURM_JOB_NAME"),
        user: text("SLURM_JOB_USER"),
        state: "RUNNING".into(),
        submitted: span.start,
        run: Run { job, span, nodes: hostlist::expand(&text("SLURM_JOB_NODELIST"))? },
        is_running: true,
        elapsed: span.length(),
        own_joules: None,
        step_joules: BTreeMap::new(),
    })
}

/// Every run that sacct has for `id`, of whichever job had that number.
pub fn sacct(id: &str, now: Time) -> anyhow::Result<Vec<SlurmRun>> {
    let delimiter = slurm_command::secret_delimiter();
    let [jobs, format, delimit] =
        [format!("--jobs={id}"), format!("--format={FIELDS}"), format!("--delimiter={delimiter}")];
    let arguments = [&jobs, &format, &delimit, "--duplicates", "--noconvert", "--noheader", "--parsable"];
    parse(&slurm_command::output("sacct", &arguments)?, &delimiter, now)
}

/// Each field ends in `delimiter`, and a name may hold line breaks.
fn parse(text: &str, delimiter: &str, now: Time) -> anyhow::Result<Vec<SlurmRun>> {
    let mut runs: Vec<SlurmRun> = Vec::new();
    let fields: Vec<_> = text.split(delimiter).collect();
    let rows = fields.chunks_exact(FIELDS.split(',').count());
    anyhow::ensure!(
        rows.remainder().concat().trim().is_empty(),
        "sacct's output is cut short, or is not what was asked for"
    );
    for row in rows {
        let &[id, raw, name, user, state, submit, start, end, elapsed, nodes, energy] = row else { continue };
        if let Some((job, step)) = raw.split_once('.') {
            // A run's steps follow it.
            let run = runs.last_mut().filter(|run| job.parse() == Ok(run.run.job));
            run.zip(joules(energy)).map(|(run, joules)| run.step_joules.insert(step.into(), joules));
            continue;
        }
        let id = id.trim();
        let time = |text: &str| text.parse().ok().map(Time::from_seconds);
        let submitted = time(submit).with_context(|| format!("sacct gives job {id} the time {submit:?}"))?;
        let start = time(start).filter(|_| state != "PENDING" && !nodes.starts_with("None"));
        let nodes = start.map_or(Some(Vec::new()), |_| hostlist::expand(nodes));
        let span = Span { start: start.unwrap_or(submitted), end: time(end).unwrap_or(now) };
        runs.push(SlurmRun {
            id: id.into(),
            name: name.into(),
            user: user.into(),
            // Such as "CANCELLED by 1000".
            state: state.split(' ').next().unwrap_or_default().into(),
            submitted,
            run: Run {
                job: raw.parse().with_context(|| format!("sacct gives job {id} the number {raw:?}"))?,
                span: Span { end: span.end.max(span.start), ..span },
                nodes: nodes
                    .with_context(|| format!("sacct's list of the nodes of job {id} is malformed"))?,
            },
            is_running: start.is_some() && time(end).is_none(),
            elapsed: Duration::from_secs(elapsed.parse::<u32>().unwrap_or(0).into()),
            own_joules: joules(energy),
            step_joules: BTreeMap::new(),
        });
    }
    Ok(runs)
}

/// Slurm also has 0 where it knows nothing.
fn joules(text: &str) -> Option<u64> {
    text.trim().parse().ok().filter(|joules| (1..MOST_JOULES).contains(joules))
}

/// Keeps the latest job that was submitted before `before` apart from the others that had its number.
pub fn latest_job(mut runs: Vec<SlurmRun>, before: Time) -> Found {
    // A requeued job gets a new time of submission for each run.
    runs.sort_by_key(|run| (run.run.job, run.submitted, run.run.span.end));
    let mut chains: Vec<&[SlurmRun]> =
        runs.chunk_by(|run, next| run.run.job == next.run.job && run.is_run_again_as(next)).collect();
    chains.sort_by_key(|chain| std::cmp::Reverse(chain[0].submitted));
    let Some(latest) = chains.iter().map(|chain| &chain[0]).find(|first| first.submitted < before) else {
        return Found { runs: Vec::new(), others: runs };
    };
    let kind = |run: &SlurmRun| run.id.chars().find(|letter| !letter.is_ascii_digit());
    let (mut found, mut ids) = (Found::default(), std::collections::HashSet::new());
    for chain in chains {
        let (first, last) = (&chain[0], &chain[chain.len() - 1]);
        let is_part = first.submitted < before
            && (kind(first), &first.user) == (kind(latest), &latest.user)
            && latest.submitted.since(last.run.span.end) <= SAME_JOB
            && ids.insert(&first.id);
        if is_part { &mut found.runs } else { &mut found.others }.extend_from_slice(chain);
    }
    found.runs.sort_by_key(|run| (run.run.span.start, run.run.job));
    found
}

/// Adds what the running steps of `runs` have used so far. Only their owner and root may ask.
pub fn add_running_steps(runs: &mut [&mut SlurmRun]) -> anyhow::Result<()> {
    let jobs = format!("--jobs={}", Vec::from_iter(runs.iter().map(|run| run.run.job.to_string())).join(","));
    let arguments =
        [&jobs, "--allsteps", "--noconvert", "--noheader", "--parsable2", "--format=JobID,ConsumedEnergyRaw"];
    for line in slurm_command::output("sstat", &arguments)?.lines() {
        let Some(((job, step), energy)) =
            line.split_once('|').and_then(|(id, energy)| Some((id.split_once('.')?, energy)))
        else {
            continue;
        };
        let run = runs.iter_mut().find(|run| job == run.id || job.parse() == Ok(run.run.job));
        run.zip(joules(energy)).map(|(run, joules)| run.step_joules.insert(step.into(), joules));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: i64 = 86_400;

    /// A row of a job that ran for 100 s from `start`, when it was also submitted.
    fn row(id: &str, raw: u32, name: &str, state: &str, start: i64) -> String {
        format!("{id}|{raw}|{name}|ann|{state}|{start}|{start}|{}|100|n1||\n", start + 100)
    }

    fn starts(rows: &[String], before: Time) -> Vec<i64> {
        let found = latest_job(parse(&rows.concat(), "|", Time::LAST).unwrap(), before);
        assert_eq!(found.runs.len() + found.others.len(), rows.len());
        found.runs.iter().map(|run| run.run.span.start.millis() / 1000).collect()
    }

    #[test]
    fn a_requeued_job_is_one_job_and_a_number_that_came_round_is_another() {
        let rows = [
            row("17", 17, "old", "NODE_FAIL", 0),
            row("17", 17, "new", "REQUEUED", 90 * DAY),
            row("17", 17, "new", "COMPLETED", 90 * DAY + 100),
            row("17", 17, "new", "COMPLETED", 90 * DAY + 300),
        ];
        assert_eq!(starts(&rows, Time::LAST), [90 * DAY, 90 * DAY + 100, 90 * DAY + 300]);
        assert_eq!(starts(&rows, Time::from_seconds(DAY)), [0]);
        assert_eq!(
            starts(
                &[row("17", 17, "one", "COMPLETED", 0), row("17", 17, "two", "COMPLETED", 110)],
                Time::LAST
            ),
            [110]
        );
    }

    #[test]
    fn an_array_has_none_of_the_tasks_of_an_earlier_one() {
        let tasks =
            [("17_9", 25, 0), ("17", 17, 89 * DAY + 9000), ("17_0", 18, 90 * DAY), ("17_1", 17, 90 * DAY)];
        assert_eq!(
            starts(&tasks.map(|(id, raw, start)| row(id, raw, "a", "COMPLETED", start)), Time::LAST),
            [90 * DAY; 2]
        );
    }

    #[test]
    fn a_runs_energy_is_its_own_then_its_extern_steps_then_its_other_steps() {
        let energy = |own: &str, steps: &[(&str, &str)]| {
            let steps = steps
                .iter()
                .map(|(step, joules)| format!("7.{step}|7.{step}|s||RUNNING|1|1|Unknown|1|n1|{joules}|\n"));
            let text =
                format!("7|7|two\nlines|ann|RUNNING|1|1|Unknown|1|n1|{own}|\n{}", String::from_iter(steps));
            parse(&text, "|", Time::LAST).unwrap()[0].joules()
        };
        assert_eq!(energy("90", &[("extern", "80")]), Some(90));
        assert_eq!(energy("0", &[("batch", "85"), ("extern", "80")]), Some(80));
        assert_eq!(energy("", &[("batch", "50"), ("0", "40"), ("1", "30")]), Some(70));
        assert_eq!(energy("18446744073709551614", &[("batch", "0")]), None);
    }

    #[test]
    fn output_that_is_not_saccts_is_an_error() {
        assert!(parse("17|17|cut", "|", Time::LAST).is_err());
        assert!(parse(&row("17", 17, "a", "FAILED", 0).replace("n1", "n[1"), "|", Time::LAST).is_err());
    }
}
