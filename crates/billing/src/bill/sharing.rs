//! Notices, from sacct alone, that jobs ran on one node at the same time.

use std::collections::HashMap;
use std::fmt::Display;
use std::hash::BuildHasher;
use std::num::NonZeroU32;

use foldhash::quality::RandomState;

use crate::slurm::hostlist;
use crate::slurm::sacct::Run;

/// sacct lists jobs nearly in the order of their starts, so the last few on a node show most sharing.
const REMEMBERED: usize = 8;
/// A job that shares a node is seldom a large one.
const MOST_NODES: u64 = 16;
/// The times of jobs that follow each other may overlap by this many seconds.
const ROUNDING: u32 = 2;

#[derive(Default)]
pub struct Sharing {
    hasher: RandomState,
    /// By a hash of the cluster's and the node's names.
    by_node: HashMap<u64, [Seen; REMEMBERED], RandomState>,
}

/// A run on a node. It is small, so that the table fits the CPU's cache.
#[derive(Clone, Copy, Default)]
struct Seen {
    /// In Unix seconds.
    start: u32,
    end: u32,
    /// The job's number, if it is billed, has only this node, and has not yet been found to share it.
    uncounted: Option<NonZeroU32>,
}

impl Sharing {
    /// Remembers `job`, and calls `found` for each billed job that is now known to have shared a node.
    pub fn add(&mut self, job: &Run, is_billed: bool, mut found: impl FnMut(&dyn Display)) {
        let seconds = [job.start, job.end].map(|time| u32::try_from(time?.as_second()).ok());
        let [Some(start), Some(end)] = seconds else { return };
        // While a job is suspended, another has its node.
        let was_suspended = job
            .seconds
            .is_some_and(|elapsed| u64::from(end.saturating_sub(start).saturating_sub(ROUNDING)) > elapsed);
        if was_suspended || job.node_list.is_empty() || job.nodes > Some(MOST_NODES) {
            return;
        }
        let several =
            job.node_list.contains(['[', ',']).then(|| hostlist::expand(&job.node_list).unwrap_or_default());
        let only = several.is_none().then_some(&*job.node_list);
        let mut shares = false;
        for node in only.into_iter().chain(several.iter().flatten().map(String::as_str)) {
            let seen = self.by_node.entry(self.hasher.hash_one((&job.cluster, node))).or_default();
            for other in seen
                .iter_mut()
                .filter(|other| other.end.min(end).saturating_sub(other.start.max(start)) > ROUNDING)
            {
                shares = true;
                other.uncounted.take().iter().for_each(|number| found(number));
            }
            if let Some(oldest) = seen.iter_mut().min_by_key(|other| other.end) {
                let number = job.number.and_then(NonZeroU32::new);
                *oldest =
                    Seen { start, end, uncounted: number.filter(|_| is_billed && only.is_some() && !shares) };
            }
        }
        if is_billed && shares {
            found(&job.id);
        }
    }
}
