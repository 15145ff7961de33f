//! Decides which GPUs of its nodes were a run's own. Receipts and bills both use it.
//!
//! With shares or with `ConstrainDevices`, the records say so. Otherwise they list all of the node's, and sacct says
//! only how many the run was given. Then it gets those that it used, and beyond them those that wasted the least. So no
//! job is blamed for a GPU that another left idle.

use std::cmp::Reverse;
use std::collections::HashMap;

use compact_str::CompactString;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sjoule_node::records::JobEntry;
use smallvec::SmallVec;

use super::RecordedRun;
use super::runs::ROUNDING;
use super::stay::Stay;
use crate::pricing::{Breakdown, idle_joules};
use crate::time::TimeRange;

/// A GPU's utilisation still shows the job before for about a second. More seconds of work are this job's.
const LEAST_WORK: f64 = 1.5;
/// A monitoring program can keep it busy for less than this part of the time.
const LEAST_BUSY: f64 = 0.01;

/// A GPU of the node that may or may not be the job's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Candidate {
    pub work: Work,
    pub joules: u64,
    pub idle_joules: u64,
}

/// The most that a GPU did in any entry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Work {
    #[default]
    None,
    /// Less than [`LEAST_BUSY`]. That only decides among GPUs of which the job was given some.
    Little,
    Real,
}

/// In the order of an entry's GPUs.
pub type Candidates = SmallVec<[Candidate; 4]>;

/// How a run's GPUs were found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum GpuChoice {
    #[default]
    Certain,
    /// It used GPUs, and sacct shows none. The site's accounts may not count them.
    Unlisted,
    /// It was given fewer than its nodes have, and its work does not show which.
    Guessed,
    /// sacct's output does not say how many it was given, so all count.
    All,
}

/// The GPUs that a job's earlier runs were taken to have, by node and place, each with the end of that run.
pub type TakenGpus = HashMap<(CompactString, usize), Timestamp>;

impl Stay {
    /// Notes the GPUs of an entry that does not say which were its job's.
    pub(super) fn add_candidates(&mut self, entry: &JobEntry, is_shared: bool) {
        if is_shared || entry.gpus.iter().all(|gpu| gpu.held.is_some()) {
            return;
        }
        let seconds = entry.span().length().as_secs_f64();
        self.candidates.resize(self.candidates.len().max(entry.gpus.len()), Candidate::default());
        for (candidate, gpu) in self.candidates.iter_mut().zip(&entry.gpus) {
            let idle = idle_joules(entry, gpu);
            // Time in which the job was suspended, or the GPU unread, is not idle either. But it has no energy.
            let has_work_energy = (gpu.joules as f64 - idle) * gpu.idle_seconds >= LEAST_WORK * idle;
            candidate.work = candidate.work.max(match seconds - gpu.idle_seconds {
                busy if busy <= LEAST_WORK || !has_work_energy => Work::None,
                busy if busy <= LEAST_BUSY * seconds => Work::Little,
                _ => Work::Real,
            });
            candidate.joules = candidate.joules.saturating_add(gpu.joules);
            candidate.idle_joules = candidate.idle_joules.saturating_add(idle as u64);
        }
    }

    /// Leaves out the candidates whose place is not in `own`.
    fn keep_gpus(&mut self, own: &[usize]) {
        let others = self.candidates.iter().enumerate().filter(|(place, _)| !own.contains(place));
        let mut drop_others = |of_gpu: fn(&Candidate) -> u64, of_part: fn(&mut Breakdown) -> &mut f64| {
            let dropped: f64 = others.clone().map(|(_, gpu)| of_gpu(gpu) as f64).sum();
            let all: f64 = self.parts.iter_mut().map(|part| *of_part(&mut part.usage.breakdown)).sum();
            let kept = if own.is_empty() { 0.0 } else { 1.0 - (dropped / all).min(1.0) };
            self.parts.iter_mut().for_each(|part| *of_part(&mut part.usage.breakdown) *= kept);
        };
        drop_others(|gpu| gpu.joules, |parts| &mut parts.gpu_joules);
        drop_others(|gpu| gpu.idle_joules, |parts| &mut parts.idle_gpu_joules);
        for (place, _) in others {
            self.totals
                .iter_mut()
                .flat_map(|totals| totals.gpus.get_mut(place))
                .for_each(|gpu| gpu.held = Some(false));
        }
    }
}

impl RecordedRun {
    /// Leaves the GPUs that were not its own out of the idle GPUs and the lists. It was `given` so many in all.
    /// It avoids those that are `taken`, and adds its own to them.
    pub fn keep_own_gpus(&mut self, given: Option<u64>, taken: &mut TakenGpus) -> GpuChoice {
        let of_node = |stays: &[Stay]| stays.iter().map(|stay| stay.candidates.len()).max().unwrap_or(0);
        let count: usize = self.nodes.values().map(|node| of_node(&node.stays)).sum();
        let Some(given) = given else { return if count > 0 { GpuChoice::All } else { GpuChoice::Certain } };
        let with_records = self.nodes.values().filter(|node| !node.stays.is_empty()).count() as u64;
        let given = (given.saturating_mul(with_records)
            / (self.nodes.len() + self.absent.len()).max(1) as u64) as usize;
        if given >= count {
            return GpuChoice::Certain;
        }
        // Slurm gives each node the same number as a rule, so each node's first choice comes before any second.
        let mut ranked = Vec::with_capacity(count);
        for (index, (name, node)) in self.nodes.iter().enumerate() {
            let start = node.stays.first().map(|stay| stay.span.start + ROUNDING);
            let is_alone = !node.has_company();
            let mut gpus = Vec::from_iter((0..of_node(&node.stays)).map(|place| {
                let seen = || node.stays.iter().filter_map(|stay| stay.candidates.get(place));
                let idle = seen().map(|gpu| gpu.idle_joules).fold(0, u64::saturating_add);
                let is_taken = taken.get(&(name.clone(), place)).copied() > start;
                (is_taken, Reverse(seen().map(|gpu| gpu.work).max()), idle, place)
            }));
            gpus.sort_unstable();
            let rank = |(rank, (_, Reverse(work), _, place))| {
                (work < Some(Work::Real) || !is_alone, rank, index, place)
            };
            ranked.extend(gpus.into_iter().enumerate().map(rank));
        }
        ranked.sort_unstable();
        let used = ranked.partition_point(|&(is_doubtful, ..)| !is_doubtful);
        let mut own = vec![Vec::new(); self.nodes.len()];
        ranked[..given.max(used)].iter().for_each(|&(.., index, place)| own[index].push(place));
        for ((name, node), own) in self.nodes.iter_mut().zip(own) {
            let end = node.stays.last().map(|stay| stay.span.end).unwrap_or_default();
            taken.extend(own.iter().map(|&place| ((name.clone(), place), end)));
            node.stays
                .iter_mut()
                .filter(|stay| !stay.candidates.is_empty())
                .for_each(|stay| stay.keep_gpus(&own));
        }
        match (given, used) {
            (0, 1..) => GpuChoice::Unlisted,
            _ if given > used => GpuChoice::Guessed,
            _ => GpuChoice::Certain,
        }
    }
}
