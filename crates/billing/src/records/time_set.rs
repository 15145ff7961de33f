//! A set of ranges of time.

use std::ops::Range;
use std::time::Duration;

use jiff::Timestamp;

use crate::time::TimeRange;

/// A gap of up to this length is closed. It comes from the wall clock's error, or from a restart of slurmd.
const CLOSED_GAP: Duration = Duration::from_secs(2);

/// Ranges in order, with gaps between them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TimeSet(Vec<Range<Timestamp>>);

impl TimeSet {
    pub fn insert(&mut self, span: Range<Timestamp>) {
        // Most ranges go on where the last one ends.
        if let Some(last) = self.0.last_mut().filter(|last| (last.start..=last.end).contains(&span.start)) {
            last.end = last.end.max(span.end);
            return;
        }
        let first = self.0.partition_point(|known| (known.end..span.start).length() > CLOSED_GAP);
        let last = self.0.partition_point(|known| (span.end..known.start).length() <= CLOSED_GAP).max(first);
        let joined = self.0[first..last]
            .iter()
            .fold(span, |all, known| all.start.min(known.start)..all.end.max(known.end));
        self.0.splice(first..last, [joined]);
    }

    pub fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|span| self.insert(span.clone()));
    }

    pub fn length(&self) -> Duration {
        self.0.iter().map(TimeRange::length).sum()
    }

    /// The parts of `span` that are in the set.
    pub fn within(&self, span: Range<Timestamp>) -> impl Iterator<Item = Range<Timestamp>> {
        let later = &self.0[self.0.partition_point(|known| known.end <= span.start)..];
        later.iter().take_while(move |known| known.start < span.end).map(move |known| known.within(&span))
    }

    pub fn start(&self) -> Option<Timestamp> {
        self.0.first().map(|first| first.start)
    }

    /// From its first moment to its last.
    pub fn extent(&self) -> Option<Range<Timestamp>> {
        Some(self.start()?..self.0.last()?.end)
    }

    /// The parts of `span` that are not in the set.
    pub fn gaps(&self, span: Range<Timestamp>) -> impl Iterator<Item = Range<Timestamp>> {
        let known = self.within(span.clone()).chain(std::iter::once(span.end..span.end));
        known
            .scan(span.start, |covered, known| Some(std::mem::replace(covered, known.end)..known.start))
            .filter(|gap| !gap.is_empty())
    }

    /// How much of `span` is not in the set.
    pub fn missing_from(&self, span: Range<Timestamp>) -> Duration {
        self.gaps(span).map(|gap| gap.length()).sum()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use sjoule_energy::testing::seeded;

    use super::*;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn the_missing_time_is_what_no_span_covers(spans in prop::collection::vec((0..50_i64, 1..9_i64), 0..12)) {
            let minutes = |start, end| Timestamp::constant(60 * start, 0)..Timestamp::constant(60 * end, 0);
            let mut set = TimeSet::default();
            spans.iter().for_each(|&(start, length)| set.insert(minutes(start, start + length)));
            let is_covered = |minute: &i64| spans.iter().any(|&(start, length)| (start..start + length).contains(minute));
            let missing = (5..55).filter(|minute| !is_covered(minute)).count() as u64;
            prop_assert_eq!(set.missing_from(minutes(5, 55)), Duration::from_secs(60 * missing));
        }
    }
}
