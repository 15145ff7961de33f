//! The summed power of many nodes by the quarter hour, and the jobs that drew the most at some times.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use foldhash::fast::RandomState;
use jiff::Timestamp;
use serde::Serialize;
use sjoule_node::records::{Line, day_of, from_unix_millis, unix_seconds};

use super::RecordDir;
use super::dir::{Nodes, ONE_DAY, start_of};
use crate::time::TimeRange;

const QUARTER_MS: i64 = 900_000;
/// How many quarters a node gathers before it takes the cluster's lock.
const BATCH: usize = 128;

/// The mean power from `time` on.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct PowerPoint {
    #[serde(with = "unix_seconds")]
    pub time: Timestamp,
    pub seconds: f64,
    pub watts: f64,
}

impl PowerPoint {
    pub fn span(&self) -> Range<Timestamp> {
        self.time..from_unix_millis(self.time.as_millisecond() + (self.seconds * 1000.0).round() as i64)
    }
}

/// The mean watts in each of `count` equal parts of `span`. `None` where they are unknown.
pub fn mean_watts(points: &[PowerPoint], span: &Range<Timestamp>, count: usize) -> Vec<Option<f64>> {
    let mean = |column: Range<Timestamp>| {
        let shared =
            points.iter().map(|point| (point.watts, point.span().within(&column).length().as_secs_f64()));
        let (joules, seconds) =
            shared.fold((0.0, 0.0), |sums, (watts, seconds)| (sums.0 + watts * seconds, sums.1 + seconds));
        (seconds > 0.0).then(|| joules / seconds)
    };
    span.columns(count).map(mean).collect()
}

/// The energy in a quarter of an hour, and the Unix milliseconds from its first record to its last.
#[derive(Clone)]
struct Quarter {
    /// Whole, so that the order of the sum does not matter.
    millijoules: u64,
    covered: Range<i64>,
}

impl Quarter {
    fn number(&self) -> i64 {
        self.covered.start / QUARTER_MS
    }

    fn add(&mut self, more: &Self) {
        self.millijoules = self.millijoules.saturating_add(more.millijoules);
        self.covered = self.covered.start.min(more.covered.start)..self.covered.end.max(more.covered.end);
    }
}

/// By the number of the quarter since the epoch.
#[derive(Default)]
pub(super) struct ClusterPower(Mutex<BTreeMap<i64, Quarter>>);

/// The quarters of one node that are not yet in the cluster's sum.
#[derive(Default)]
pub(super) struct NodePower(Vec<Quarter>);

impl NodePower {
    /// A line's energy is spread evenly over its time.
    pub fn add(&mut self, line: &Line, period: &Range<Timestamp>, cluster: &ClusterPower) {
        let [start, end] = [line.start, line.end].map(Timestamp::as_millisecond);
        let (mut from, to) = (start.max(period.start.as_millisecond()), end.min(period.end.as_millisecond()));
        while from < to && line.is_metered() {
            let covered = from..to.min((from / QUARTER_MS + 1) * QUARTER_MS);
            let millijoules = (1000.0 * line.joules as f64 * (covered.end - from) as f64
                / (end - start) as f64)
                .round() as u64;
            from = covered.end;
            let quarter = Quarter { millijoules, covered };
            match self.0.last_mut().filter(|last| last.number() == quarter.number()) {
                Some(last) => last.add(&quarter),
                None => self.0.push(quarter),
            }
            if self.0.len() == BATCH {
                self.pass_on(cluster);
            }
        }
    }

    pub fn pass_on(&mut self, cluster: &ClusterPower) {
        let mut quarters = cluster.0.lock().unwrap_or_else(PoisonError::into_inner);
        for quarter in self.0.drain(..) {
            quarters.entry(quarter.number()).and_modify(|sum| sum.add(&quarter)).or_insert(quarter);
        }
    }
}

impl ClusterPower {
    pub fn timeline(self) -> Vec<PowerPoint> {
        let quarters = self.0.into_inner().unwrap_or_else(PoisonError::into_inner);
        let point = |Quarter { millijoules, covered }| {
            let millis = (covered.end - covered.start) as f64;
            PowerPoint {
                time: from_unix_millis(covered.start),
                seconds: millis / 1000.0,
                watts: (millijoules as f64 / millis).round(),
            }
        };
        quarters.into_values().map(point).collect()
    }
}

impl RecordDir {
    /// For each of `spans`, which are in order and apart, the `most` jobs that used the most in it, each with its
    /// joules. It reads all nodes, or `only` those if there are any. `progress` gets the days done, and their number.
    pub fn largest_jobs(
        &self,
        spans: &[Range<Timestamp>],
        only: &BTreeSet<String>,
        most: usize,
        progress: &(dyn Fn(usize, usize) + Sync),
    ) -> Vec<Vec<(u32, u64)>> {
        let days_of = |span: &Range<Timestamp>| {
            let (first, end) = (start_of(day_of(span.start)), span.end);
            std::iter::successors(Some(first), move |&day| Some(day + ONE_DAY).filter(|&next| next < end))
        };
        let (days, names) =
            (BTreeSet::from_iter(spans.iter().flat_map(days_of)), Vec::from_iter(only.iter().cloned()));
        let add = |used: &mut Vec<(usize, u32, f64)>, line: &Line| {
            for entry in &line.jobs {
                let first = spans.partition_point(|span| span.end <= entry.start);
                for (place, span) in
                    (first..).zip(&spans[first..]).take_while(|(_, span)| span.start < entry.end)
                {
                    let joules = entry.joules as f64 * entry.span().fraction_within(span);
                    match used.last_mut().filter(|last| (last.0, last.1) == (place, entry.job)) {
                        Some(last) => last.2 += joules,
                        None => used.push((place, entry.job, joules)),
                    }
                }
            }
        };
        let mut sums = vec![HashMap::<u32, f64, RandomState>::default(); spans.len()];
        let mut largest = Vec::with_capacity(spans.len());
        for (done, &day) in days.iter().enumerate() {
            let nodes = if names.is_empty() { Nodes::Except(&[]) } else { Nodes::Named(&names) };
            let (files, _) = self.scan(&(day..day + ONE_DAY), nodes, &|_, _| (), Vec::new, add);
            for (place, job, joules) in files.into_values().flatten() {
                *sums[place].entry(job).or_default() += joules;
            }
            while spans.get(largest.len()).is_some_and(|span| span.end <= day + ONE_DAY) {
                let jobs = std::mem::take(&mut sums[largest.len()]).into_iter();
                let mut jobs = Vec::from_iter(jobs.map(|(job, joules)| (job, joules.round() as u64)));
                jobs.sort_unstable_by_key(|&(job, joules)| (Reverse(joules), job));
                largest.push(jobs[..jobs.len().min(most)].to_vec());
            }
            progress(done + 1, days.len());
        }
        largest
    }
}
