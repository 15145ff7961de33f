//! A job's power over time, in which each node counts once.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::records::{JobTotals, PowerPoint, RecordedRun};
use crate::slurm::sacct::Run;
use crate::time::TimeRange;

/// A job leaves a node up to a second after Slurm has given it to the next.
const HANDOVER: Duration = Duration::from_secs(1);

/// The timeline of `runs` with these `records`, and whether several of them were charged for the same energy: for a
/// whole node, or as steps for one job's share of it.
pub fn of(runs: &[Run], records: &[RecordedRun], resolution: Duration) -> (Vec<PowerPoint>, bool) {
    let (mut sum, mut has_overlap) = (JobTotals::new(resolution), false);
    let mut charged_alike = BTreeMap::<_, Vec<&JobTotals>>::new();
    for (run, recorded) in runs.iter().zip(records) {
        for (name, node) in &recorded.nodes {
            for (_, stay) in node.stays() {
                let job = run.id.split('.').next().filter(|_| stay.is_shared);
                charged_alike.entry((name, job)).or_default().push(stay);
            }
        }
    }
    for stays in charged_alike.into_values() {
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
