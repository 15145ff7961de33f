//! Feeds a bill with its runs, and shows how far it has come.

use std::path::PathBuf;

use jiff::Timestamp;
use sjoule_billing::bill::{self, Bill, BillSummary, BillTerms, By, Cluster, TakeRun};
use sjoule_billing::slurm::sacct::Run;
use sjoule_billing::time::BillingPeriod;

use crate::ui::output;
use crate::ui::progress::{self, Progress};

pub struct Source<'a> {
    /// Without any, sacct is asked.
    pub files: &'a [PathBuf],
    /// What sacct is asked for. It includes the bill's period.
    pub period: BillingPeriod,
    /// The columns that the input must have.
    pub by: &'a [By],
    /// Set if sacct is asked.
    pub now: Option<Timestamp>,
    pub shows_progress: bool,
}

impl Source<'_> {
    /// Shows each of sacct's rows to `inspect`, and gives each billed run to `take`. It tells the user what is
    /// doubtful about the input.
    pub fn bill(
        &self,
        terms: &BillTerms,
        cluster: &Cluster,
        mut inspect: impl FnMut(&Run) -> anyhow::Result<()>,
        take: TakeRun,
    ) -> anyhow::Result<BillSummary> {
        let progress = if self.shows_progress { progress::counter("jobs") } else { Progress::hidden() };
        let mut bill = Bill::new(terms, cluster);
        let notes =
            bill::read_runs(self.files, self.period, terms.prorate, &terms.needs(self.by), &mut |run| {
                progress.inc(1);
                inspect(run)?;
                bill.add(run, take)
            })?;
        progress.suspend(|| notes.iter().for_each(output::note));
        bill.finish(self.now, take)
    }
}
