//! A run as it is billed, and the total of such runs with what is to be said about them.

use std::fmt::Display;

use smallvec::SmallVec;

use super::Sum;
use crate::pricing::{Portion, PricedEnergy};
use crate::run_energy::NoEnergy;
use crate::slurm::sacct::Run;

pub struct BilledRun<'a> {
    pub run: &'a Run,
    /// The sum of its portions.
    pub whole: Sum,
    pub(crate) lacks: Option<NoEnergy>,
    pub(crate) portions: &'a [Portion],
    pub(crate) remarks: Remarks,
}

pub(crate) type Remarks = SmallVec<[Remark; 8]>;

/// What a bill must say about a run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Remark {
    /// Slurm's figure is impossible, and nothing replaces it.
    Impossible,
    /// Its figure is from the records.
    FromRecords,
    /// Its figure is from its steps.
    FromSteps,
    /// Neither Slurm nor the records have all that it has used.
    Incomplete,
    /// It still runs, and has no records.
    Unfinished,
    /// It changed its size, and the input lacks its last row.
    Resizing,
    /// It changed its size and is prorated from a file, so an earlier bill may have some of the same energy.
    MayBeBilledBefore,
    /// The input lacks the columns that are needed to find its records.
    Unmatched,
    /// The input has no IDs.
    WithoutId,
    /// The records show that it was charged all of a shared node.
    Overcharged,
    /// Neither the input nor the records say which GPUs it was given, so all of its nodes' count as its own.
    UnknownGpus,
    /// It used GPUs that the input does not show, so one that it was given and never used would be missed.
    UnlistedGpus,
    /// Its embodied emissions were asked for, and are unknown.
    NoEmbodied,
}

impl BilledRun<'_> {
    /// Whether it has used more than it is billed.
    pub(crate) fn is_too_low(&self) -> bool {
        let is_partial = self.whole.amounts.breakdown.is_some_and(|parts| parts.partial_joules > 0.0);
        is_partial
            || self.lacks.is_some()
            || self.remarks.iter().any(|remark| matches!(remark, Remark::FromSteps | Remark::Incomplete))
    }

    /// What its GPUs used while they did no work, if that is anything.
    pub(crate) fn idle_gpus(&self) -> Option<PricedEnergy> {
        let amounts = self.whole.amounts;
        amounts
            .breakdown
            .map(|parts| parts.idle_gpu_joules)
            .filter(|&joules| joules >= 1.0)
            .map(|joules| amounts.part(joules))
    }
}

#[derive(Default)]
pub struct Totals {
    pub sum: Sum,
    /// Whether these runs have used more than their sum.
    pub is_too_low: bool,
    remarks: [Examples; Remark::NoEmbodied as usize + 1],
}

impl Totals {
    pub fn add(&mut self, billed: &BilledRun) {
        self.sum += billed.whole;
        self.is_too_low |= billed.is_too_low();
        billed.remarks.iter().for_each(|&remark| self.remarks[remark as usize].add(&billed.run.id));
    }

    pub fn jobs(&self, remark: Remark) -> &Examples {
        &self.remarks[remark as usize]
    }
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
