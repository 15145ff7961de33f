//! Prorates a resized job from saved files.
//!
//! Slurm has the whole job's energy in its last row, and a later period's file may have only that row. That bill
//! takes it for the whole job. So that the periods add up, every bill spreads the job over its last row.
//!
//! The records cannot reliably tell such a row from a job that kept its size: a slow clock looks like an earlier
//! start, and a gap hides one.

use std::ops::Range;

use jiff::Timestamp;

use super::Bill;
use crate::pricing::{PricedRun, UsageParts};
use crate::run_energy::run_energy;
use crate::slurm::sacct::Run;

/// What a bill prorates if it has only the last row of a resized job.
pub(super) struct LastRow {
    span: Range<Timestamp>,
    joules: u64,
    parts: UsageParts,
}

impl Bill<'_> {
    pub(super) fn is_billed_in_last_row(&self, run: &Run) -> bool {
        self.terms.prorate && self.terms.input.is_saved() && !run.resized_rows.is_empty()
    }

    /// `Some` if `run` has ended, and is billed in its last row. Call it before the run's records are taken.
    pub(super) fn last_row_alone(&mut self, run: &Run) -> Option<LastRow> {
        let row = run
            .resized_rows
            .last()
            .filter(|_| self.is_billed_in_last_row(run) && run.is_running != Some(true))?;
        let recorded = self.records_for(row).map(|records| records.peek(row)).unwrap_or_default();
        let energy = run_energy(row, &recorded, self.terms.max_watts);
        let (joules, parts) = energy.map(|energy| (energy.joules, recorded.parts())).unwrap_or_default();
        Some(LastRow { span: row.span()?, joules, parts })
    }

    /// Prices a run's `joules`. Those that `row` alone does not show are billed at its start.
    pub(super) fn price_in_last_row(&self, joules: u64, row: &LastRow) -> PricedRun {
        let found = row.joules.min(joules);
        let mut priced = self.pricing.price(joules - found, &(row.span.start..row.span.start), &[]);
        let spread = self.pricing.price(found, &row.span, &row.parts);
        priced.portions.extend(spread.portions);
        PricedRun { gap_in_rates: priced.gap_in_rates.or(spread.gap_in_rates), ..priced }
    }

    /// Whether an earlier period may have billed `run` from the records, while it still had its first size.
    pub(super) fn may_be_billed_before(&self, run: &Run) -> bool {
        let began_before = run.first_row().start < self.pricing.calendar.period.since;
        self.is_billed_in_last_row(run) && self.records.is_some() && began_before
    }
}
