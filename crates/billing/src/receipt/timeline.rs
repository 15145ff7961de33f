//! A job's power over time, in which each node counts once.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::records::{JobTotals, PowerPoint, RecordedRun};
use crate::time::TimeRange;

/// A job leaves a node up to a second after Slurm has given it to the next.
const HANDOVER: Duration = Duration::from_secs(1);

/// The timeline of runs with these `records`, and whether several of them were charged one whole node at one time.
pub fn of(records: &[RecordedRun], resolution: Duration) -> (Vec<PowerPoint>, bool) {
    let (mut sum, mut has_overlap) = (JobTotals::new(resolution), false);
    let mut whole_nodes = BTreeMap::<&str, Vec<&JobTotals>>::new();
    for (name, node) in records.iter().flat_map(|recorded| &recorded.nodes) {
        for (_, stay) in node.stays() {
            if stay.is_shared {
                sum.merge_timeline(stay)
            } else {
                whole_nodes.entry(name).or_default().push(stay)
            }
        }
    }
    for stays in whole_nodes.into_values() {
        let mut times = Vec::from_iter(stays.iter().filter_map(|stay| stay.time.extent()));
        times.sort_by_key(|time| time.start);
        let overlaps = times.iter().scan(None, |reached, time| {
            let earlier = std::mem::replace(reached, Some(time.end).max(*reached));
            Some((time.start..time.end.min(earlier.unwrap_or(time.start))).length())
        });
        let longest = overlaps.max().unwrap_or_default();
        has_overlap |= longest > HANDOVER;
        if longest.is_zero() {
            stays.iter().for_each(|stay| sum.merge_timeline(stay));
        } else {
            sum.merge_timeline_once(&stays);
        }
    }
    let points = sum.timeline().map(|(span, watts)| PowerPoint {
        time: span.start,
        seconds: span.length().as_secs_f64(),
        watts: watts.round(),
    });
    (points.collect(), has_overlap)
}
