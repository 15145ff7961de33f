//! Each node's figures and status. The names of the fields are those of `sjoule nodes --json`.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;
use sjoule_node::records::{Covers, MeterStatus, unix_seconds};

use crate::rates::JOULES_PER_KWH;
use crate::records::{PowerPoint, RecordDir, RecordedNode, RecordedNodes};
use crate::slurm::queries;
use crate::time::TimeRange;

/// A node writes a line every quarter of an hour. It counts as silent when a line is five minutes late.
pub const SILENT_AFTER: Duration = Duration::from_secs(20 * 60);
/// A node that estimated or missed more than this part of the period needs attention.
const NOTABLE: f64 = 0.01;
/// How many jobs are named for each time above the limit.
const NAMED_JOBS: usize = 5;

#[derive(Serialize)]
pub struct Overview {
    #[serde(with = "unix_seconds")]
    pub since: Timestamp,
    #[serde(with = "unix_seconds")]
    pub until: Timestamp,
    /// Those that need attention come first.
    pub nodes: Vec<NodeOverview>,
    pub total: Total,
    pub power: Power,
}

/// The summed power of the nodes, as a mean for each quarter of an hour.
#[derive(Serialize)]
pub struct Power {
    pub peak_watts: Option<f64>,
    #[serde(serialize_with = "unix_seconds::serialize_option")]
    pub peak_at: Option<Timestamp>,
    pub limit_watts: Option<f64>,
    /// `None` without a limit.
    pub seconds_over_limit: Option<f64>,
    /// In the order of time.
    pub over_limit: Vec<OverLimit>,
    pub timeline: Vec<PowerPoint>,
}

/// An unbroken time above the limit.
#[derive(Serialize)]
pub struct OverLimit {
    #[serde(with = "unix_seconds")]
    pub start: Timestamp,
    #[serde(with = "unix_seconds")]
    pub end: Timestamp,
    pub peak_watts: f64,
    /// Those that used the most in that time, the largest first.
    pub jobs: Vec<JobPower>,
}

#[derive(Serialize)]
pub struct JobPower {
    /// sacct's `JobIDRaw`.
    pub job: u32,
    pub joules: u64,
    /// The mean over all of the time above the limit.
    pub watts: f64,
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
            meter: newest.and_then(|line| line.meter.as_deref().map(String::from)),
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

    /// Healthy `nodes` as one, called `name`. It has a meter if they all have the same.
    pub fn summed(name: String, nodes: &[&Self]) -> Self {
        let sum = |figure: fn(&Self) -> Option<u64>| {
            nodes.iter().filter_map(|node| figure(node)).reduce(u64::saturating_add)
        };
        Self {
            name,
            meter: nodes
                .iter()
                .map(|node| &node.meter)
                .reduce(|one, next| if one == next { one } else { &None })
                .cloned()
                .flatten(),
            status: NodeStatus::Ok,
            joules: sum(|node| node.joules),
            estimated_joules: sum(|node| node.estimated_joules),
            unallocated_joules: sum(|node| node.unallocated_joules),
            mean_watts: sum(|node| node.mean_watts),
            missing_seconds: sum(|node| Some(node.missing_seconds)).unwrap_or(0),
            last_seen: None,
            is_notable: false,
        }
    }

    pub fn needs_attention(&self) -> bool {
        self.status != NodeStatus::Ok || self.is_notable
    }
}

impl Overview {
    pub fn new(recorded: RecordedNodes, period: &Range<Timestamp>, now: Timestamp) -> Self {
        let RecordedNodes { nodes: totals, power: timeline, problems } = recorded;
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
            complete: !problems.spoil_sums() && missing_seconds == 0 && nodes.iter().all(is_whole),
        };
        let peak = timeline.iter().reduce(|peak, point| if point.watts > peak.watts { point } else { peak });
        let (peak_watts, peak_at) = peak.map(|peak| (peak.watts, peak.time)).unzip();
        let power = Power {
            peak_watts,
            peak_at,
            limit_watts: None,
            seconds_over_limit: None,
            over_limit: Vec::new(),
            timeline,
        };
        Self { since: period.start, until: period.end, nodes, total, power }
    }
}

impl Power {
    /// Finds the times above `watts`. For their jobs, it reads those days again: see [`RecordDir::largest_jobs`].
    pub fn set_limit(
        &mut self,
        watts: f64,
        dir: &RecordDir,
        only: &BTreeSet<String>,
        progress: &(dyn Fn(usize, usize) + Sync),
    ) {
        for point in self.timeline.iter().filter(|point| point.watts > watts) {
            let Range { start, end } = point.span();
            match self.over_limit.last_mut().filter(|last| last.end == start) {
                Some(last) => (last.end, last.peak_watts) = (end, last.peak_watts.max(point.watts)),
                None => {
                    self.over_limit.push(OverLimit { start, end, peak_watts: point.watts, jobs: Vec::new() })
                }
            }
        }
        let spans = Vec::from_iter(self.over_limit.iter().map(|over| over.start..over.end));
        for (over, jobs) in
            self.over_limit.iter_mut().zip(dir.largest_jobs(&spans, only, NAMED_JOBS, progress))
        {
            let seconds = (over.start..over.end).length().as_secs_f64();
            over.jobs.extend(jobs.into_iter().map(|(job, joules)| JobPower {
                job,
                joules,
                watts: (joules as f64 / seconds).round(),
            }));
        }
        self.limit_watts = Some(watts);
        self.seconds_over_limit = Some(spans.iter().map(TimeRange::length).sum::<Duration>().as_secs_f64());
    }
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
