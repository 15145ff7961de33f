//! Finds the runs that came before, as they do where two saved files overlap.

use std::collections::{HashMap, HashSet};
use std::hash::BuildHasher;

use foldhash::quality::RandomState;

use crate::slurm::sacct::Run;

/// It keeps a hash of 64 bits for each run. With a million runs, two hashes collide once in 40 million bills.
#[derive(Default)]
pub struct Repeats {
    hasher: RandomState,
    /// By the day of the start. sacct lists runs nearly in order, so the sets in use fit the CPU's cache.
    by_day: HashMap<Option<i64>, HashSet<u64, RandomState>, RandomState>,
}

impl Repeats {
    /// A run that came with no energy counts as new if it comes again with energy.
    pub fn is_new(&mut self, run: &Run, has_energy: bool) -> bool {
        if !run.has_id() {
            return true;
        }
        let (seen, key) = self.find(run);
        if has_energy { seen.insert(key) } else { !seen.contains(&key) && seen.insert(!key) }
    }

    /// Notes that `run` has been billed, although it came with no energy.
    pub fn note_energy(&mut self, run: &Run) {
        let (seen, key) = self.find(run);
        seen.insert(key);
    }

    /// Whether `run` came before, with or without energy.
    pub fn has_seen(&mut self, run: &Run) -> bool {
        let (seen, key) = self.find(run);
        run.has_id() && (seen.contains(&key) || seen.contains(&!key))
    }

    /// The set for `run`, and its hash. A run without energy is stored with the bits of its hash inverted.
    fn find(&mut self, run: &Run) -> (&mut HashSet<u64, RandomState>, u64) {
        // A requeued job has one id for several runs. Their starts tell them apart, or else their figures.
        let start = run.start.map(|start| start.as_second());
        let figures = start.is_none().then_some((&run.unread_start, run.seconds, run.joules));
        let key = self.hasher.hash_one((&run.cluster, &run.id, &run.user, start, figures));
        (self.by_day.entry(start.map(|start| start / 86_400)).or_default(), key)
    }
}
