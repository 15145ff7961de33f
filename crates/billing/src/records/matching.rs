//! Decides which of a job's stays belong to one of its runs.
//!
//! A requeued job keeps its number, and numbers come round again, so the times must decide. A bill sees only
//! the runs of its period. To agree with a receipt, each run is matched without looking at the job's other runs.
//! The first run to match a stay gets it.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use jiff::Timestamp;

use super::stay::Stay;

/// How far a node's clock may be from slurmctld's. MUNGE refuses more.
pub const CLOCK_SKEW: Duration = Duration::from_secs(300);
/// sacct cuts its times to whole seconds.
const SECOND_MS: i64 = 1000;

/// A range of time in Unix milliseconds.
#[derive(Clone, Copy)]
struct MillisRange {
    start: i64,
    length: i64,
}

impl MillisRange {
    /// Includes the last second, in which the run ended.
    fn of_run(run: &Range<Timestamp>) -> Self {
        let start = run.start.as_millisecond();
        Self { start, length: run.end.as_millisecond() + SECOND_MS - start }
    }

    /// The time of `stays`, by the wall clock at their start, and by the wall clock at their end. The two
    /// differ if the clock was set meanwhile.
    fn of_stays(stays: &[Stay]) -> [Self; 2] {
        let (first, last) = (&stays[0], &stays[stays.len() - 1]);
        let length = last.uptime_ms.end.saturating_sub(first.uptime_ms.start).min(1 << 50) as i64;
        [first.span.start.as_millisecond(), last.span.end.as_millisecond() - length]
            .map(|start| Self { start, length })
    }

    fn middle(self) -> i64 {
        self.start + self.length / 2
    }

    fn has_middle_of(self, other: Self) -> bool {
        (self.start..self.start + self.length).contains(&other.middle())
    }
}

/// Whether `stay` is near enough to `run` to be considered at all.
pub fn is_near(stay: &Stay, run: &Range<Timestamp>) -> bool {
    let (run, skew) = (MillisRange::of_run(run), CLOCK_SKEW.as_millis() as i64);
    MillisRange::of_stays(std::slice::from_ref(stay))
        .iter()
        .any(|stay| stay.start < run.start + run.length + skew && run.start - skew < stay.start + stay.length)
}

/// Which of a job's `stays` belong to `run`, as a flag for each. They are sorted by node, boot and uptime.
///
/// `nodes` are the run's nodes, if they are known. With `has_aliases`, some of them may have another name here.
/// If the run `was_interrupted`, only overlapping stays count, because a nearby one may belong to the next run.
pub fn choose(
    stays: &[Stay],
    run: &Range<Timestamp>,
    nodes: &BTreeSet<String>,
    has_aliases: bool,
    was_interrupted: bool,
) -> Vec<bool> {
    let on_each_node = |allows_skew: bool| {
        let flags = stays.chunk_by(|one, next| one.node == next.node).flat_map(|stays| {
            match nodes.contains(stays[0].node.as_str()) {
                true => choose_on_node(stays, run, !was_interrupted),
                false if nodes.is_empty() || has_aliases => choose_on_node(stays, run, allows_skew),
                false => vec![false; stays.len()],
            }
        });
        Vec::from_iter(flags)
    };
    // A stay on another node that only lies near the run is usually the job's next run.
    let flags = on_each_node(false);
    if nodes.is_empty() && !flags.contains(&true) { on_each_node(!was_interrupted) } else { flags }
}

/// Chooses the stays that overlap the run. If there is none and `allows_skew` is set, it chooses the nearest
/// stay of about the run's length.
fn choose_on_node(stays: &[Stay], run: &Range<Timestamp>, allows_skew: bool) -> Vec<bool> {
    let run = MillisRange::of_run(run);
    // A stay that was cut at midnight counts as one.
    let joined = || stays.chunk_by(|stay, next| stay.goes_on_at(&next.boot, next.uptime_ms.start));
    let overlaps = |stays: &[Stay]| MillisRange::of_stays(stays).into_iter().any(|stay| overlap(stay, run));
    let nearest = joined()
        .enumerate()
        .filter_map(|(index, stays)| Some((skew(stays, run)?, index)))
        .min()
        .filter(|_| allows_skew && !joined().any(overlaps));
    let flags = joined().enumerate().flat_map(|(index, stays)| {
        std::iter::repeat_n(
            nearest.map_or_else(|| overlaps(stays), |(_, nearest)| nearest == index),
            stays.len(),
        )
    });
    flags.collect()
}

/// Whether at least half of the shorter lies in the other. The runs of a requeued job may touch.
fn overlap(stay: MillisRange, run: MillisRange) -> bool {
    // For a run of a second or less, the second test could match the next run's stay, so skip it.
    run.has_middle_of(stay) || (run.length > 2 * SECOND_MS && stay.has_middle_of(run))
}

/// By how many milliseconds the node's clock is wrong if `stays` are `run`. `None` if they cannot be.
fn skew(stays: &[Stay], run: MillisRange) -> Option<u64> {
    let has_its_length =
        |stay: &MillisRange| stay.length <= 2 * run.length && run.length <= 2 * (stay.length + SECOND_MS);
    let skews = MillisRange::of_stays(stays).into_iter().filter(has_its_length);
    skews
        .map(|stay| stay.middle().abs_diff(run.middle()))
        .min()
        .filter(|&skew| skew <= CLOCK_SKEW.as_millis() as u64)
}
