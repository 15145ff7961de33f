//! Each node's figures and status. The names of the fields are those of `sjoule nodes --json`.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;
use sjoule_node::records::{Covers, MeterStatus, unix_seconds};

use crate::rates::JOULES_PER_KWH;
use crate::records::RecordedNode;
use crate::slurm::queries;
use crate::time::TimeRange;

/// A node writes a line every quarter of an hour. It counts as silent when a line is five minutes late.
pub const SILENT_AFTER: Duration = Duration::from_secs(20 * 60);
/// A node that estimated or missed more than this part of the period needs attention.
const NOTABLE: f64 = 0.01;

#[derive(Serialize)]
pub struct Overview {
    #[serde(with = "unix_seconds")]
    pub since: Timestamp,
    #[serde(with = "unix_seconds")]
    pub until: Timestamp,
    /// Those that need attention come first.
    pub nodes: Vec<NodeOverview>,
    pub total: Total,
}

/// The worst comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeStatus {
    Failing,
    Silent,
    Partial,
    Ok,
}

/// The joules are `None` if nothing is known of the period.
#[derive(Serialize)]
pub struct NodeOverview {
    pub name: String,
    pub meter: Option<String>,
    pub status: NodeStatus,
    pub joules: Option<u64>,
    pub estimated_joules: Option<u64>,
    pub unallocated_joules: Option<u64>,
    pub mean_watts: Option<u64>,
    /// The time for which lines are due and absent, or in which the node had no meter.
    pub missing_seconds: u64,
    #[serde(serialize_with = "unix_seconds::serialize_option")]
    pub last_seen: Option<Timestamp>,
    #[serde(skip)]
    is_notable: bool,
}

#[derive(Serialize)]
pub struct Total {
    pub joules: u64,
    pub kwh: f64,
    pub estimated_joules: u64,
    pub unallocated_joules: u64,
    pub missing_seconds: u64,
    /// False if time is missing, a meter is partial, or a line could not be read.
    pub complete: bool,
}

impl NodeOverview {
    fn new(name: String, totals: &RecordedNode, period: &Range<Timestamp>, now: Timestamp) -> Self {
        let newest = totals.newest.as_ref();
        let status = match newest.filter(|line| (line.end..period.end.min(now)).length() <= SILENT_AFTER) {
            None => NodeStatus::Silent,
            Some(line) if line.status == MeterStatus::Failing => NodeStatus::Failing,
            Some(line) if line.covers == Some(Covers::Part) => NodeStatus::Partial,
            Some(_) => NodeStatus::Ok,
        };
        let metered = period.length() - totals.missing(period.clone());
        let joules = |joules: f64| (!metered.is_zero()).then_some(joules.round() as u64);
        let missing = totals.missing(period.within(&(Timestamp::UNIX_EPOCH..now - SILENT_AFTER)));
        Self {
            name,
            meter: newest.and_then(|line| line.meter.clone()),
            status,
            joules: joules(totals.joules),
            estimated_joules: joules(totals.estimated_joules),
            unallocated_joules: joules(totals.unallocated_joules),
            mean_watts: joules(totals.joules / metered.as_secs_f64()),
            missing_seconds: missing.as_secs(),
            last_seen: newest.map(|line| line.end),
            is_notable: totals.estimated_joules > NOTABLE * totals.joules
                || missing > period.length().mul_f64(NOTABLE),
        }
    }

    pub fn needs_attention(&self) -> bool {
        self.status != NodeStatus::Ok || self.is_notable
    }
}

impl Overview {
    /// `has_problems` is whether some of the records could not be read.
    pub fn new(
        totals: BTreeMap<String, RecordedNode>,
        period: &Range<Timestamp>,
        now: Timestamp,
        has_problems: bool,
    ) -> Self {
        let mut nodes = Vec::from_iter(
            totals.into_iter().map(|(name, totals)| NodeOverview::new(name, &totals, period, now)),
        );
        nodes.sort_by_cached_key(|node| (node.status, Reverse(node.is_notable), natural_order(&node.name)));
        let sum = |figure: fn(&NodeOverview) -> Option<u64>| {
            nodes.iter().filter_map(figure).fold(0, u64::saturating_add)
        };
        let (joules, missing_seconds) = (sum(|node| node.joules), sum(|node| Some(node.missing_seconds)));
        let is_whole = |node: &NodeOverview| node.joules.is_some() && node.status != NodeStatus::Partial;
        let total = Total {
            joules,
            kwh: joules as f64 / JOULES_PER_KWH,
            estimated_joules: sum(|node| node.estimated_joules),
            unallocated_joules: sum(|node| node.unallocated_joules),
            missing_seconds,
            complete: !has_problems && missing_seconds == 0 && nodes.iter().all(is_whole),
        };
        Self { since: period.start, until: period.end, nodes, total }
    }
}

/// Keeps only the nodes called `names`, and adds those of them that have no records.
pub fn keep_only(totals: &mut BTreeMap<String, RecordedNode>, names: BTreeSet<&String>) {
    totals.retain(|name, _| names.contains(name));
    names.into_iter().for_each(|name| _ = totals.entry(name.clone()).or_default());
}

/// A node on which the folder is not mounted has no file, and only Slurm knows that it exists.
pub fn add_nodes_that_never_wrote(totals: &mut BTreeMap<String, RecordedNode>) {
    for [name, host] in queries::powered_nodes() {
        if !totals.contains_key(&host) {
            totals.entry(name).or_default();
        }
    }
}

/// A key by which `n9` comes before `n10`.
fn natural_order(name: &str) -> Vec<(usize, Vec<u8>)> {
    let parts = name.as_bytes().chunk_by(|one, next| one.is_ascii_digit() == next.is_ascii_digit());
    parts.map(|part| (if part[0].is_ascii_digit() { part.len() } else { 0 }, part.into())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_in_names_are_sorted_as_numbers() {
        let mut names = ["r10n1", "r2n10", "gpu7", "r2n9"];
        names.sort_by_key(|name| natural_order(name));
        assert_eq!(names, ["gpu7", "r2n9", "r2n10", "r10n1"]);
    }
}
