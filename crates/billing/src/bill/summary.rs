//! What a bill knows of its input and its period as a whole.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::{Context, bail};
use jiff::Timestamp;
use serde::Serialize;

use super::{Bill, Examples};
use crate::pricing::Overhead;
use crate::records::{NodeSums, Problems, RecordedPeriod};
use crate::slurm::config::Visible;

/// If more than this part of the jobs' energy is not in sacct's list, jobs have been hidden.
const NOTABLE_UNLISTED: f64 = 0.01;

#[derive(Default)]
pub struct BillSummary {
    /// `None` if the cluster keeps no records.
    pub records: Option<RecordedPeriod>,
    pub record_problems: Problems,
    /// Whether the folder of records, or some of what is in it, could not be read.
    pub has_unread_records: bool,
    pub reconciliation: Option<Reconciliation>,
    /// Set if the terms ask for it.
    pub overhead: Option<Overhead>,
    /// How many runs came more than once.
    pub repeats: u64,
    /// The jobs that shared a node, as sacct alone shows.
    pub sharing: Examples,
    pub hidden: Option<Hidden>,
    /// The accounts that were asked for and have no job of their own.
    pub idle_accounts: Vec<String>,
    /// The nodes of billed runs that the file of embodied emissions lacks.
    pub nodes_without_row: BTreeSet<String>,
    /// The earliest end of any run in the input.
    pub first_end: Option<Timestamp>,
}

impl BillSummary {
    /// Whether jobs or records are there, and could not be read.
    pub fn lacks_input(&self) -> bool {
        self.hidden.is_some() || self.has_unread_records
    }

    /// Whether a node has no records for some time.
    pub fn has_gaps(&self) -> bool {
        self.records.as_ref().is_some_and(|records| !records.gaps.is_empty())
    }
}

/// How it is known that sacct hid jobs from this user.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hidden {
    /// `PrivateData` has `jobs`.
    BySetting,
    /// The records have jobs that sacct did not list.
    ByRecords,
}

impl Bill<'_> {
    pub(super) fn summarise(mut self) -> anyhow::Result<BillSummary> {
        let (period, extent) = (self.pricing.calendar.period, self.extent.as_ref());
        let span = period
            .since
            .or(extent.map(|extent| extent.start))
            .zip(period.until.or(extent.map(|extent| extent.end)));
        let recorded = self
            .records
            .as_mut()
            .zip(span)
            .map(|(records, (since, until))| records.period(&(since..until.max(since))));
        let measured = recorded.as_ref().filter(|recorded| recorded.sums.joules > 0.0);
        let has_overhead = self.terms.has_overhead;
        let unlisted = measured
            .filter(|_| has_overhead || self.cluster.visible == Visible::ProbablyAll)
            .zip(self.records.as_mut())
            .map_or(0.0, |(of, records)| records.unlisted_joules(of, has_overhead));
        let overhead = match has_overhead.then(|| self.overhead(measured, unlisted)).transpose() {
            Err(error) if self.is_strict => return Err(error),
            overhead => overhead.ok().flatten(),
        };
        let has_unlisted = measured.is_some_and(|of| unlisted > NOTABLE_UNLISTED * of.sums.job_joules);
        let has_jobs = |name: &&String| {
            self.terms.tree.is_some()
                || self.billed_accounts.keys().any(|seen| seen.eq_ignore_ascii_case(name))
        };
        if measured.is_some_and(|of| of.sums.shared_joules == of.sums.joules) {
            self.summary.sharing = Examples::default();
        }
        let record_problems =
            self.records.map(|records| records.problems.without_missing_days()).unwrap_or_default();
        Ok(BillSummary {
            has_unread_records: self.cluster.has_unread_records || record_problems.spoil_sums(),
            reconciliation: measured.map(|of| {
                Reconciliation::new(
                    of.span.clone(),
                    &of.sums,
                    self.billed_joules,
                    self.outside_joules,
                    self.claimed_joules,
                )
            }),
            overhead,
            hidden: match self.cluster.visible {
                Visible::Own => Some(Hidden::BySetting),
                Visible::ProbablyAll if has_unlisted => Some(Hidden::ByRecords),
                Visible::ProbablyAll | Visible::All => None,
            },
            idle_accounts: self.terms.accounts.iter().filter(|name| !has_jobs(name)).cloned().collect(),
            record_problems,
            records: recorded,
            ..self.summary
        })
    }

    /// Jobs that the input lacks bear their part too, so that a job's overhead does not depend on who asks.
    fn overhead(&self, measured: Option<&RecordedPeriod>, unlisted_joules: f64) -> anyhow::Result<Overhead> {
        let RecordedPeriod { sums, span, .. } = measured
            .context("--overhead needs the nodes' records, and they have no energy in this period")?;
        if let Some(gap) =
            self.terms.rates.gaps(span).filter(|_| self.is_strict && !sums.unallocated_charge.is_known())
        {
            bail!("the overhead: {gap}");
        }
        let all = self.all_joules + unlisted_joules;
        let per_joule = if all > 0.0 { 1.0 / all } else { 0.0 };
        Ok(Overhead {
            joules: sums.unallocated_joules * per_joule,
            charge: sums.unallocated_charge.scaled(per_joule),
            unbilled_joules: sums.unallocated_joules * (1.0 - self.all_joules * per_joule),
        })
    }
}

/// Explains the difference between the bill's total and the nodes' total. The other joules add up to `nodes_joules`.
#[derive(Serialize)]
pub struct Reconciliation {
    #[serde(skip)]
    pub span: Range<Timestamp>,
    pub jobs_joules: i64,
    /// What the billed jobs used before the period, as a negative number.
    pub before_period_joules: i64,
    pub other_jobs_joules: i64,
    /// What the nodes' records have for the billed jobs, less what those are billed.
    pub difference_joules: i64,
    pub unallocated_joules: i64,
    pub nodes_joules: i64,
}

impl Reconciliation {
    /// `billed` is the bill's total, and `outside` is the part of it that was used before the period. `claimed` is
    /// what the records have for the billed jobs in the period.
    fn new(span: Range<Timestamp>, nodes: &NodeSums, billed: u64, outside: u64, claimed: f64) -> Self {
        let whole = |joules: f64| joules.round().min(1e18) as i64;
        let parts = [
            billed as f64,
            outside as f64,
            nodes.job_joules - claimed,
            nodes.unallocated_joules,
            nodes.joules,
        ];
        let [jobs_joules, outside, other_jobs_joules, unallocated_joules, nodes_joules] = parts.map(whole);
        Self {
            span,
            jobs_joules,
            before_period_joules: -outside,
            other_jobs_joules,
            difference_joules: nodes_joules
                - unallocated_joules
                - other_jobs_joules
                - (jobs_joules - outside),
            unallocated_joules,
            nodes_joules,
        }
    }
}
