//! Values over time, and their mean over any span.

use std::ops::Range;

use jiff::Timestamp;

/// A value, and the time for which it holds.
#[derive(Clone, Debug, PartialEq)]
pub struct Interval {
    pub span: Range<Timestamp>,
    pub value: f64,
}

/// A mean takes two searches, however many intervals its span has.
#[derive(Debug)]
pub struct Series {
    /// In Unix seconds. They have their own list so that a search stays in the CPU cache.
    starts: Vec<i64>,
    entries: Vec<Entry>,
}

#[derive(Debug)]
struct Entry {
    end: i64,
    value: f64,
    /// The sum of value times seconds over the earlier intervals.
    area_before: f64,
    /// The last interval that follows this one without a gap.
    run_end: usize,
}

impl Series {
    /// `intervals` are in order, last at least a second each, and do not overlap.
    pub fn new(intervals: &[Interval]) -> Self {
        let starts: Vec<i64> = intervals.iter().map(|interval| interval.span.start.as_second()).collect();
        let mut entries = Vec::with_capacity(intervals.len());
        let mut area_before = 0.0;
        for (index, Interval { span, value }) in intervals.iter().enumerate() {
            let end = span.end.as_second();
            entries.push(Entry { end, value: *value, area_before, run_end: index });
            area_before += value * (end - starts[index]) as f64;
        }
        for index in (1..entries.len()).rev() {
            if entries[index - 1].end == starts[index] {
                entries[index - 1].run_end = entries[index].run_end;
            }
        }
        Self { starts, entries }
    }

    /// The mean over `span`, weighted by time, or the first part of it that has no value.
    pub fn mean(&self, span: &Range<Timestamp>) -> Result<f64, Range<Timestamp>> {
        let (start, end) = (span.start.as_second(), span.end.as_second());
        let gap = |from: i64, next: usize| {
            let until = self.starts.get(next).map_or(end, |&next| next.min(end));
            instant(from)..instant(until.max(from))
        };
        let after = self.started_by(start);
        // A span of no length may lie at the very end of an interval.
        let covers = |&index: &usize| self.entries[index].end >= end.min(start + 1);
        let first = after.checked_sub(1).filter(covers).ok_or_else(|| gap(start, after))?;
        let head = &self.entries[first];
        if end <= head.end {
            return Ok(head.value);
        }
        if self.entries[head.run_end].end < end {
            return Err(gap(self.entries[head.run_end].end, head.run_end + 1));
        }
        let last = self.started_by(end - 1) - 1;
        let tail = &self.entries[last];
        let area = head.value * (head.end - start) as f64
            + (tail.area_before - self.entries[first + 1].area_before)
            + tail.value * (end - self.starts[last]) as f64;
        Ok(area / (end - start) as f64)
    }

    /// Whether `span` lies within one interval.
    pub fn is_steady(&self, span: &Range<Timestamp>) -> bool {
        let first = self.started_by(span.start.as_second()).checked_sub(1);
        first.is_some_and(|first| span.end.as_second() <= self.entries[first].end)
    }

    /// How many intervals start at `time` or before. Most files have even steps, which need no binary search.
    fn started_by(&self, time: i64) -> usize {
        if let [first, second, ..] = self.starts[..] {
            let guess = ((time - first).max(0) / (second - first)) as usize;
            if self.starts.get(guess..guess + 2).is_some_and(|pair| pair[0] <= time && time < pair[1]) {
                return guess + 1;
            }
        }
        self.starts.partition_point(|&start| start <= time)
    }

    /// The median size of the values that are not 0, or 0 if all are.
    pub fn typical(&self) -> f64 {
        let mut sizes =
            Vec::from_iter(self.entries.iter().map(|entry| entry.value.abs()).filter(|&size| size > 0.0));
        sizes.sort_by(f64::total_cmp);
        sizes.get(sizes.len() / 2).copied().unwrap_or(0.0)
    }

    /// From the start of the first interval to the end of the last.
    pub fn extent(&self) -> Range<Timestamp> {
        instant(self.starts.first().map_or(0, |&start| start))
            ..instant(self.entries.last().map_or(0, |entry| entry.end))
    }
}

/// This cannot fail, because all seconds here came from a `Timestamp`.
fn instant(seconds: i64) -> Timestamp {
    Timestamp::from_second(seconds).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(sjoule_energy::testing::seeded())]

        #[test]
        fn a_mean_is_that_of_its_seconds_or_names_the_first_without_a_value(
            rows in prop::collection::vec((1..6_i64, prop::option::weighted(0.9, -50.0..500.0)), 1..20),
            start in 0..60_i64,
            length in 1..40_i64,
        ) {
            let (mut seconds, mut intervals) = (vec![None], Vec::new());
            for (length, value) in rows {
                let from = seconds.len() as i64;
                intervals.extend(value.map(|value| Interval { span: instant(from)..instant(from + length), value }));
                seconds.extend((0..length).map(|_| value));
            }
            let each = (start..start + length).map(|at| seconds.get(at as usize).copied().flatten().ok_or(at));
            match (Series::new(&intervals).mean(&(instant(start)..instant(start + length))), each.sum::<Result<f64, _>>()) {
                (Ok(mean), Ok(sum)) => prop_assert!((mean - sum / length as f64).abs() < 1e-9),
                (Err(gap), Err(at)) => prop_assert_eq!(gap.start, instant(at)),
                other => prop_assert!(false, "{other:?}"),
            }
        }
    }
}
