//! Where energy went without a result. No joule is in two kinds.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::bill::{BillRow, BilledRun, By, Largest, Sum};
use crate::pricing::PricedEnergy;
use crate::records::RecordedPeriod;

/// The states of runs that failed, timed out, ran out of memory or lost a node. Fixed columns cut some short.
const FAILED: [(&str, Failure); 6] = [
    ("FAILED", Failure::Failed),
    ("TIMEOUT", Failure::Timeout),
    ("DEADLINE", Failure::Timeout),
    ("OUT_OF_M", Failure::OutOfMemory),
    ("NODE_FAIL", Failure::NodeFail),
    ("BOOT_FAIL", Failure::NodeFail),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// Energy that no job was charged.
    IdleNodes,
    /// What GPUs used while they did no work, in jobs that did not fail.
    IdleGpus,
    FailedJobs,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Failure {
    Failed,
    Timeout,
    OutOfMemory,
    NodeFail,
}

pub struct Saving {
    pub kind: Kind,
    /// The sum of its cases, which are nodes or runs.
    pub sum: Sum,
    pub largest: Largest,
}

/// The parts of [`Kind::FailedJobs`].
pub type Failures = BTreeMap<Failure, Sum>;

pub struct Savings {
    all: [Saving; 3],
    failures: Failures,
    busy_gpus: Largest,
}

pub struct Ranked {
    /// The largest first.
    pub savings: Vec<Saving>,
    pub failures: Failures,
    /// The runs whose GPUs used the most for their work, with the labels of [`Kind::IdleGpus`]. That is no waste, but
    /// a power limit may lower it.
    pub busy_gpus: Largest,
}

impl Kind {
    /// The labels of a case that is a run.
    const OF_JOB: [By; 5] = [By::Job, By::Name, By::User, By::Account, By::State];

    /// The names of a case's labels.
    pub fn labels(self) -> Vec<&'static str> {
        if self == Self::IdleNodes { vec!["node"] } else { Self::OF_JOB.map(By::name).into() }
    }

    pub fn name(self) -> &'static str {
        ["idle-nodes", "idle-gpus", "failed-jobs"][self as usize]
    }
}

impl Saving {
    fn add(&mut self, labels: &[&str], amounts: PricedEnergy) {
        let sum = Sum::of_run(None, amounts);
        self.sum += sum;
        self.largest.offer(&BillRow { labels, above: &[], sum: &sum });
    }
}

impl Savings {
    /// It keeps the `cases` largest of each kind.
    pub fn new(cases: usize) -> Self {
        let saving = |kind| Saving { kind, sum: Sum::default(), largest: Largest::new(cases, false) };
        Self {
            all: [Kind::IdleNodes, Kind::IdleGpus, Kind::FailedJobs].map(saving),
            failures: BTreeMap::new(),
            busy_gpus: Largest::new(cases, false),
        }
    }

    pub fn add(&mut self, billed: &BilledRun) {
        let (run, whole) = (billed.run, billed.whole.amounts);
        let failure =
            FAILED.iter().find(|(state, _)| run.state.starts_with(state)).map(|&(_, failure)| failure);
        let work = whole.breakdown.map_or(0.0, |parts| parts.gpu_joules - parts.idle_gpu_joules);
        if failure.is_none() && work >= 1.0 {
            let (labels, sum) = (&Kind::OF_JOB.map(|by| by.text(run)), &Sum::of_run(None, whole.part(work)));
            self.busy_gpus.offer(&BillRow { labels, above: &[], sum });
        }
        let Some(wasted) =
            failure.map(|_| whole).or_else(|| billed.idle_gpus()).filter(|wasted| wasted.joules > 0)
        else {
            return;
        };
        // Jobs that each paid for all of a shared node have the same joules, which can be saved only once.
        let excess = whole.breakdown.map_or(0.0, |parts| parts.excess_joules) / whole.joules as f64;
        let wasted = wasted.part(wasted.joules as f64 * (1.0 - excess).max(0.0));
        let kind = failure.map_or(Kind::IdleGpus, |_| Kind::FailedJobs);
        self.all[kind as usize].add(&Kind::OF_JOB.map(|by| by.text(run)), wasted);
        if let Some(failure) = failure {
            *self.failures.entry(failure).or_default() += Sum::of_run(None, wasted);
        }
    }

    pub fn add_idle_nodes(&mut self, records: &RecordedPeriod) {
        for (name, node) in records.nodes.iter().filter(|(_, node)| node.sums.unallocated_joules >= 1.0) {
            let (joules, charge) =
                (node.sums.unallocated_joules.round() as u64, node.sums.unallocated_charge);
            self.all[Kind::IdleNodes as usize].add(&[name], PricedEnergy { joules, charge, breakdown: None });
        }
    }

    pub fn ranked(mut self) -> Ranked {
        self.busy_gpus.trim();
        self.all.iter_mut().for_each(|saving| saving.largest.trim());
        self.all.sort_by_key(|saving| (Reverse(saving.sum.amounts.joules), saving.kind));
        Ranked { savings: self.all.into(), failures: self.failures, busy_gpus: self.busy_gpus }
    }
}
