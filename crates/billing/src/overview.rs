//! Each node's figures and status. The names of the fields are those of `sjoule nodes --json`.

use std::cmp::Reverse;
use std::time::Duration;

use serde::Serialize;

use crate::records::{Covers, MeterStatus, NodeTotals, Span, Time};
use crate::tool::rates::JOULES_PER_KWH;

/// A node writes a line every quarter of an hour. It is silent once one is five minutes late.
pub const SILENT_AFTER: Duration = Duration::from_secs(20 * 60);
/// A node that estimated or missed more than this part of the period needs attention.
const NOTABLE: f64 = 0.01;

#[derive(Serialize)]
pub struct Overview {
    pub since: Time,
    pub until: Time,
    /// Those that need attention come first.
    pub nodes: Vec<Node>,
    pub total: Total,
}

/// The worst comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Failing,
    Silent,
    Partial,
    Ok,
}

/// The joules are `None` if nothing is known of the period.
#[derive(Serialize)]
pub struct Node {
    pub name: String,
    pub meter: Option<String>,
    pub status: Status,
    pub joules: Option<u64>,
    pub estimated_joules: Option<u64>,
    pub unallocated_joules: Option<u64>,
    pub mean_watts: Option<u64>,
    /// The time for which lines are due and absent, or in which the node had no meter.
    pub missing_seconds: u64,
    pub last_seen: Option<Time>,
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

impl Node {
    pub fn new(name: String, totals: &NodeTotals, period: Span, now: Time) -> Self {
        let newest = totals.newest.as_ref();
        let status = match newest.filter(|line| period.end.min(now).since(line.end) <= SILENT_AFTER) {
            None => Status::Silent,
            Some(line) if line.status == MeterStatus::Failing => Status::Failing,
            Some(line) if line.covers == Some(Covers::Part) => Status::Partial,
            Some(_) => Status::Ok,
        };
        let metered = period.length() - totals.missing(period);
        let joules = |joules: f64| (!metered.is_zero()).then_some(joules.round() as u64);
        let missing = totals.missing(period.within(Span { start: Time::EPOCH, end: now - SILENT_AFTER }));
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
        self.status != Status::Ok || self.is_notable
    }
}

impl Overview {
    /// `is_spoilt` is whether some of the records could not be read.
    pub fn new(mut nodes: Vec<Node>, period: Span, is_spoilt: bool) -> Self {
        nodes.sort_by_cached_key(|node| (node.status, Reverse(node.is_notable), natural_order(&node.name)));
        let sum =
            |figure: fn(&Node) -> Option<u64>| nodes.iter().filter_map(figure).fold(0, u64::saturating_add);
        let (joules, missing_seconds) = (sum(|node| node.joules), sum(|node| Some(node.missing_seconds)));
        let is_whole = |node: &Node| node.joules.is_some() && node.status != Status::Partial;
        let total = Total {
            joules,
            kwh: joules as f64 / JOULES_PER_KWH,
            estimated_joules: sum(|node| node.estimated_joules),
            unallocated_joules: sum(|node| node.unallocated_joules),
            missing_seconds,
            complete: !is_spoilt && missing_seconds == 0 && nodes.iter().all(is_whole),
        };
        Self { since: period.start, until: period.end, nodes, total }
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
