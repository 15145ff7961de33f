//! Notices, from sacct alone, that jobs ran on one node at the same time.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

use super::sacct::Record;
use crate::tool::hostlist;

/// sacct lists jobs nearly in the order of their starts, so the last few on a node show most sharing.
const REMEMBERED: usize = 8;
/// A job that shares a node is seldom a large one.
const MOST_NODES: u64 = 16;
/// The times of jobs that follow each other may overlap by this many seconds.
const ROUNDING: i64 = 2;

#[derive(Default)]
pub struct Sharing {
    hasher: RandomState,
    /// By a hash of the cluster's and the node's names.
    by_node: HashMap<u64, Vec<Seen>>,
}

struct Seen {
    seconds: Range<i64>,
    /// The id of a billed job that is not yet known to share, if it runs on this node alone.
    uncounted: Option<String>,
}

impl Sharing {
    /// Notes `job`, and returns the ids of the billed jobs that are now known to have shared a node.
    pub fn add(&mut self, job: &Record, is_billed: bool) -> Vec<String> {
        let Some(span) = job.span().filter(|_| !job.node_list.is_empty() && job.nodes <= Some(MOST_NODES))
        else {
            return Vec::new();
        };
        let seconds = span.start.as_second()..span.end.as_second();
        // While a job is suspended, another has its node.
        if job.held_seconds() > job.seconds.map(|elapsed| elapsed.saturating_add(ROUNDING as u64)) {
            return Vec::new();
        }
        let several =
            job.node_list.contains(['[', ',']).then(|| hostlist::expand(&job.node_list).unwrap_or_default());
        let only = several.is_none().then_some(&*job.node_list);
        let (mut found, mut shares) = (Vec::new(), false);
        for node in only.into_iter().chain(several.iter().flatten().map(String::as_str)) {
            let seen = self.by_node.entry(self.hasher.hash_one((&job.cluster, node))).or_default();
            for other in seen.iter_mut() {
                if other.seconds.end.min(seconds.end) - other.seconds.start.max(seconds.start) > ROUNDING {
                    shares = true;
                    found.extend(other.uncounted.take());
                }
            }
            if seen.len() == REMEMBERED {
                let oldest = (0..REMEMBERED).min_by_key(|&index| seen[index].seconds.end);
                seen.swap_remove(oldest.unwrap_or(0));
            }
            let uncounted = (is_billed && only.is_some() && !shares).then(|| job.id.to_string());
            seen.push(Seen { seconds: seconds.clone(), uncounted });
        }
        found.extend((is_billed && shares).then(|| job.id.to_string()));
        found
    }
}
