//! Gathers what Slurm, the records and this host's slurmd know of a job.

use std::cell::LazyCell;
use std::time::Duration;

use jiff::Timestamp;

use super::job::{self, Job, time_of};
use super::{Caveats, Receipt, sum};
use crate::pricing::Pricing;
use crate::rates::Rates;
use crate::records::{LiveJob, OneJob, RecordDir, RecordedRun, RunRecords};
use crate::slurm::queries;
use crate::slurm::sacct::Run;

type LiveJobs<'a> = LazyCell<Vec<LiveJob>, Box<dyn FnOnce() -> Vec<LiveJob> + 'a>>;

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

    /// The receipt of the latest job `id` that was submitted before `before`. It may have 0 J.
    pub fn receipt(&self, id: &str, before: Option<Timestamp>) -> anyhow::Result<Receipt> {
        let now = Timestamp::now();
        let began_here =
            |job| self.live.iter().find(|live| live.entry.job == job).map(|live| live.entry.start);
        let own_run = job::own_id().filter(|own| own == id).and_then(|_| job::own_run(began_here, now));
        Ok(self.receipt_of(id, Job::ask(id, before, own_run, now)?, queries::add_running_steps))
    }

    /// `add_steps` is called for the running runs that the records do not hold completely.
    pub(crate) fn receipt_of(
        &self,
        id: &str,
        job: Job,
        add_steps: fn(&mut [&mut Run]) -> anyhow::Result<()>,
    ) -> Receipt {
        let Job { mut runs, is_waiting, earlier_job } = job;
        let is_running = runs.iter().any(|run| run.is_running == Some(true));
        // These are read before the records, so that a line that is written meanwhile leaves no gap.
        let live = if is_running { &self.live[..] } else { &[] };
        let (mut records, record_problems) = self.records_of(&runs);
        live.iter().for_each(|live| self.add_live(live.clone(), &runs, &mut records));

        let unrecorded = runs
            .iter_mut()
            .zip(&records)
            .filter(|(run, recorded)| run.is_running == Some(true) && !recorded.is_complete());
        let mut unrecorded = Vec::from_iter(unrecorded.map(|(run, _)| run));
        let sstat_error = if unrecorded.is_empty() { None } else { add_steps(&mut unrecorded).err() };

        let receipt = sum::receipt(id, &runs, &records, &Pricing::of_whole_runs(self.rates));
        let is_recorded = records.iter().all(RecordedRun::is_complete);
        let caveats = Caveats {
            is_waiting,
            is_running,
            earlier_job,
            is_recorded,
            sstat_error,
            record_problems,
            ..receipt.caveats
        };
        Receipt { caveats, ..receipt }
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
