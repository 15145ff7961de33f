//! What a bill has besides its rows.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::Range;

use jiff::Timestamp;
use jiff::civil::Date;
use serde::Serialize;

use super::{Largest, Sum};
use crate::pricing::PricedEnergy;
use crate::records::NodeSums;

#[derive(Default)]
pub struct BillSummary {
    pub total: Sum,
    pub reconciliation: Option<Reconciliation>,
    /// By user or account, the largest first.
    pub idle_gpus: Vec<(String, PricedEnergy)>,
    /// Set if [`BillTerms::has_details`](super::BillTerms::has_details) is.
    pub details: Option<Details>,
    /// How many runs came more than once.
    pub repeats: u64,
    pub impossible: Examples,
    /// Their figure is from the records.
    pub from_records: Examples,
    /// Their figure is from their steps.
    pub from_steps: Examples,
    /// They still run, and have no records.
    pub unfinished: Examples,
    /// The input lacks the columns that are needed to find their records.
    pub unmatched: Examples,
    /// The records show that they were each charged all of a shared node.
    pub overcharged: Examples,
    /// sacct shows that they shared a node.
    pub sharing: Examples,
    /// The accounts that were asked for and have no job of their own.
    pub idle_accounts: Vec<String>,
    pub record_problems: Vec<String>,
}

/// What only a statement shows.
pub struct Details {
    pub days: BTreeMap<Date, PricedEnergy>,
    /// Their labels are those of a bill by job.
    pub largest_jobs: Largest,
}

/// A number of jobs, and the ids of the first few.
#[derive(Default)]
pub struct Examples {
    pub count: u64,
    pub ids: Vec<String>,
}

impl Examples {
    const MOST: usize = 5;

    pub(super) fn add(&mut self, id: impl Display) {
        self.count += 1;
        if self.ids.len() < Self::MOST {
            self.ids.push(id.to_string());
        }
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
    pub(super) fn new(
        span: Range<Timestamp>,
        nodes: &NodeSums,
        billed: u64,
        outside: u64,
        claimed: f64,
    ) -> Self {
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
