//! The time that records cover.

use std::time::Duration;

use crate::records::Span;

/// A shorter gap between two lines is the error of the wall clock, or a restart of slurmd.
const JOINED: Duration = Duration::from_secs(2);

/// Spans in order, with gaps between them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SpanSet(Vec<Span>);

impl SpanSet {
    pub fn insert(&mut self, span: Span) {
        let first = self.0.partition_point(|known| known.end + JOINED < span.start);
        let last = self.0.partition_point(|known| known.start <= span.end + JOINED).max(first);
        let joined = self.0[first..last]
            .iter()
            .fold(span, |all, known| Span { start: all.start.min(known.start), end: all.end.max(known.end) });
        self.0.splice(first..last, [joined]);
    }

    pub fn iter(&self) -> impl Iterator<Item = Span> {
        self.0.iter().copied()
    }

    /// The covered parts of `span`.
    pub fn within(&self, span: Span) -> impl Iterator<Item = Span> {
        let later = &self.0[self.0.partition_point(|known| known.end <= span.start)..];
        later.iter().take_while(move |known| known.start < span.end).map(move |known| known.within(span))
    }

    /// How much of `span` is not covered.
    pub fn missing_from(&self, span: Span) -> Duration {
        span.length().saturating_sub(self.within(span).map(Span::length).sum())
    }

    /// From the first start to the last end.
    pub fn extent(&self) -> Option<Span> {
        Some(Span { start: self.0.first()?.start, end: self.0.last()?.end })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::records::Time;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn the_missing_time_is_what_no_span_covers(spans in prop::collection::vec((0..50_i64, 1..9_i64), 0..12)) {
            let minutes = |start, end| Span { start: Time::from_seconds(60 * start), end: Time::from_seconds(60 * end) };
            let mut set = SpanSet::default();
            spans.iter().for_each(|&(start, length)| set.insert(minutes(start, start + length)));
            let is_covered = |minute: &i64| spans.iter().any(|&(start, length)| (start..start + length).contains(minute));
            let missing = (5..55).filter(|minute| !is_covered(minute)).count() as u64;
            prop_assert_eq!(set.missing_from(minutes(5, 55)), Duration::from_secs(60 * missing));
        }
    }
}
