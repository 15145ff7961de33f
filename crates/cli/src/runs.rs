//! Feeds a bill with its runs, and shows how far it has come.

use sjoule_billing::bill::{self, Bill, BillSummary, BillTerms, By, Cluster, TakeRun};
use sjoule_billing::slurm::sacct::Run;
use sjoule_billing::time::BillingPeriod;

use crate::ui::output;
use crate::ui::progress::{self, Progress};

pub struct Source<'a> {
    pub terms: &'a BillTerms,
    pub cluster: &'a Cluster,
    /// The columns that the input must have.
    pub by: &'a [By],
    /// What sacct is asked for. It includes the bill's period.
    pub period: BillingPeriod,
    pub shows_progress: bool,
}

impl<'a> Source<'a> {
    pub fn new(terms: &'a BillTerms, cluster: &'a Cluster, by: &'a [By]) -> Self {
        Self { terms, cluster, by, period: terms.period, shows_progress: true }
    }

    /// Shows each of sacct's rows to `inspect`, and gives each billed run to `take`. It tells the user what is
    /// doubtful about the input.
    pub fn bill(
        &self,
        mut inspect: impl FnMut(&Run) -> anyhow::Result<()>,
        take: TakeRun,
    ) -> anyhow::Result<BillSummary> {
        let progress = if self.shows_progress { progress::counter("jobs") } else { Progress::hidden() };
        let mut bill = Bill::new(self.terms, self.cluster);
        let notes = bill::read_runs(self.terms, self.period, self.by, &mut |run| {
            progress.inc(1);
            inspect(run)?;
            bill.add(run, take)
        })?;
        progress.suspend(|| notes.iter().for_each(output::note));
        bill.finish(take)
    }
}
