//! Gathers what Slurm, the records and this host's slurmd know of a job.

use std::cell::LazyCell;
use std::collections::HashSet;
use std::time::Duration;

use anyhow::ensure;
use jiff::Timestamp;

use super::job::{self, Job, time_of};
use super::{Caveats, JobName, Receipt, sum};
use crate::pricing::Pricing;
use crate::rates::Rates;
use crate::records::{LiveJob, OneJob, RecordDir, RecordedRun, RunRecords, TakenGpus};
use crate::slurm::queries;
use crate::slurm::sacct::{Run, RunStep};

type LiveJobs<'a> = LazyCell<Vec<LiveJob>, Box<dyn FnOnce() -> Vec<LiveJob> + 'a>>;
type AskSstat = fn(&[u32]) -> anyhow::Result<Vec<(String, RunStep)>>;

/// Runs with their records, and what was noticed on the way.
#[derive(Default)]
struct Found {
    runs: Vec<(Run, RecordedRun)>,
    caveats: Caveats,
}

/// All that receipts are made from, except Slurm's commands.
pub struct Sources<'a> {
    dir: Option<&'a RecordDir>,
    rates: &'a Rates,
    live: LiveJobs<'a>,
}

impl<'a> Sources<'a> {
    /// `live` gives the jobs that run on this host. It is called only if a job is running.
    pub fn new(
        dir: Option<&'a RecordDir>,
        rates: &'a Rates,
        live: impl FnOnce() -> Vec<LiveJob> + 'a,
    ) -> Self {
        Self { dir, rates, live: LazyCell::new(Box::new(live)) }
    }

    /// The receipt of the sum of the latest jobs of these `names` that were submitted before `before`. A run that is
    /// named twice counts once. It may have 0 J.
    pub fn receipt(&self, names: &[JobName], before: Option<Timestamp>) -> anyhow::Result<Receipt> {
        let (now, mut all) = (Timestamp::now(), Found::default());
        let began_here =
            |job| self.live.iter().find(|live| live.entry.job == job).map(|live| live.entry.start);
        for name in names {
            let own_run = job::own_job()
                .filter(|own| *own == name.of_job())
                .and_then(|_| job::own_run(began_here, now));
            let job = Job::ask(name, before, own_run, now)?;
            let first = all.runs.len();
            self.find(job, queries::running_steps, &mut all);
            if let Some(step) = &name.step {
                let steps = steps_of(all.runs.drain(first..), step);
                ensure!(
                    !steps.is_empty(),
                    "sacct knows no step {name}; `sjoule job {}` lists the steps",
                    name.of_job()
                );
                all.runs.extend(steps);
            }
        }
        Ok(self.sum(&Vec::from_iter(names.iter().map(JobName::to_string)).join(","), all))
    }

    #[cfg(test)]
    pub(crate) fn receipt_of(&self, id: &str, job: Job) -> Receipt {
        let mut found = Found::default();
        self.find(job, |_| Ok(Vec::new()), &mut found);
        self.sum(id, found)
    }

    /// Adds the runs of `job` to `found`, with their records. `ask_sstat` is called only if some still run.
    fn find(&self, job: Job, ask_sstat: AskSstat, found: &mut Found) {
        let Job { mut runs, is_waiting, earlier_job } = job;
        let is_running = runs.iter().any(|run| run.is_running == Some(true));
        // These are read before the records, so that a line that is written meanwhile leaves no gap.
        let live = if is_running { &self.live[..] } else { &[] };
        let (mut records, record_problems) = self.records_of(&runs);
        live.iter().for_each(|live| self.add_live(live.clone(), &runs, &mut records));
        let sstat_error = add_running_steps(&mut runs, &records, ask_sstat).err();

        let (caveats, mut taken) = (&mut found.caveats, TakenGpus::new());
        for (run, recorded) in runs.iter().zip(&mut records) {
            caveats.gpu_choice =
                caveats.gpu_choice.max(recorded.keep_own_gpus(run.first_row().gpus, &mut taken));
        }
        caveats.is_waiting |= is_waiting;
        caveats.earlier_job = caveats.earlier_job.max(earlier_job);
        caveats.sstat_error = caveats.sstat_error.take().or(sstat_error);
        caveats.record_problems.extend(record_problems);
        found.runs.extend(runs.into_iter().zip(records));
    }

    fn sum(&self, id: &str, Found { mut runs, caveats }: Found) -> Receipt {
        let jobs = HashSet::<_>::from_iter(runs.iter().map(|(run, _)| run.id.clone()));
        let mut seen = HashSet::new();
        runs.retain(|(run, _)| {
            let is_in_named_job = run.id.split_once('.').is_some_and(|(job, _)| jobs.contains(job));
            !is_in_named_job && seen.insert((run.id.clone(), run.submitted, run.span(), run.state.clone()))
        });
        runs.sort_by_key(|(run, _)| time_of(run).start);
        let (runs, records): (Vec<_>, Vec<_>) = runs.into_iter().unzip();
        let mut receipt = sum::receipt(id, &runs, &records, &Pricing::of_whole_runs(self.rates));
        let Caveats { is_waiting, earlier_job, gpu_choice, sstat_error, record_problems, .. } = caveats;
        receipt.caveats = Caveats {
            is_waiting,
            is_running: runs.iter().any(|run| run.is_running == Some(true)),
            earlier_job,
            is_recorded: records.iter().all(RecordedRun::is_complete),
            gpu_choice,
            sstat_error,
            record_problems,
            ..receipt.caveats
        };
        receipt
    }

    /// The records of each run, and what was wrong with the files.
    fn records_of(&self, runs: &[Run]) -> (Vec<RecordedRun>, Vec<String>) {
        let Some(dir) = self.dir else {
            let unrecorded = |run: &Run| RecordedRun { absent: run.node_names(), ..RecordedRun::default() };
            return (runs.iter().map(unrecorded).collect(), Vec::new());
        };
        let job = OneJob::of(runs, sum::resolution(runs));
        let mut records = RunRecords::new(dir, Pricing::of_whole_runs(self.rates), Some(job));
        let recorded = runs.iter().map(|run| records.take(run).unwrap_or_default()).collect();
        (recorded, records.problems.messages())
    }

    /// Adds what `live` has beyond the records to its job's present run.
    fn add_live(&self, mut live: LiveJob, runs: &[Run], records: &mut [RecordedRun]) {
        let number = Some(live.entry.job);
        let Some(present) = runs.iter().rposition(|run| run.number == number && run.is_running == Some(true))
        else {
            return;
        };
        for (run, recorded) in runs.iter().zip(&*records).filter(|(run, _)| run.number == number) {
            let is_in_live_figures =
                run.is_running != Some(true) && time_of(run).end > live.entry.start + Duration::from_secs(1);
            if is_in_live_figures && !recorded.is_complete() {
                // The live figures include an earlier run, and it is not known how much of them that is.
                return;
            }
            recorded.deduct_from(&mut live);
        }
        records[present].add_live(
            live,
            &time_of(&runs[present]),
            &Pricing::of_whole_runs(self.rates),
            sum::resolution(runs),
        );
    }
}

/// The rows of the steps called `name`, each as a run of its own.
fn steps_of(runs: impl Iterator<Item = (Run, RecordedRun)>, name: &str) -> Vec<(Run, RecordedRun)> {
    let mut steps = Vec::new();
    for (run, recorded) in runs {
        for row in run.step_rows.iter().filter(|row| row.step_name() == Some(name) && row.span().is_some()) {
            let step = Run { user: run.user.clone(), gpu_models: run.gpu_models.clone(), ..row.clone() };
            steps.push((step, recorded.of_step(row)));
        }
    }
    steps
}

/// Gives the running steps what they have used so far, and with that the runs that their `records` do not hold
/// completely. It is an error only if such a run needs it: other users may not ask.
fn add_running_steps(runs: &mut [Run], records: &[RecordedRun], ask_sstat: AskSstat) -> anyhow::Result<()> {
    let is_running = |run: &Run| run.is_running == Some(true);
    let is_alone = runs.iter().filter(|run| is_running(run)).count() == 1;
    let running = runs.iter_mut().zip(records).filter(|(run, _)| is_running(run));
    let mut asked = Vec::from_iter(running.map(|(run, recorded)| (run, !recorded.is_complete())));
    asked.retain(|(run, is_needed)| *is_needed || (is_alone && run.step_rows.iter().any(is_running)));
    let numbers = Vec::from_iter(asked.iter().filter_map(|(run, _)| run.number));
    let steps = match (!numbers.is_empty()).then(|| ask_sstat(&numbers)) {
        Some(Err(error)) if asked.iter().any(|(_, is_needed)| *is_needed) => return Err(error),
        answer => answer.and_then(Result::ok).unwrap_or_default(),
    };
    for (job, step) in steps {
        let number = job.parse().ok();
        let Some((run, is_needed)) = asked.iter_mut().find(|(run, _)| run.id == job || run.number == number)
        else {
            continue;
        };
        let rows =
            run.step_rows.iter_mut().filter(|row| is_running(row) && row.step_name() == Some(&step.name));
        rows.for_each(|row| row.joules = Some(step.joules));
        if *is_needed && step.name == "extern" {
            run.joules = Some(step.joules);
        } else if *is_needed {
            run.steps.retain(|known| known.name != step.name);
            run.steps.push(step);
        }
    }
    Ok(())
}
