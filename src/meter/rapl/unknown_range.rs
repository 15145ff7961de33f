//! Estimates where a counter wraps, for a zone that does not say.
//!
//! What the counter gained after a wrap is known. What it gained just before is estimated from its recent power.

use std::time::Duration;

use crate::energy::{Energy, Moment, Power};

/// Over a shorter time, the delay between a reading and its timestamp would distort the power.
const SHORTEST_SPAN: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct UnknownRange {
    last: Option<(Energy, Moment)>,
    /// The reading from which the next power is measured.
    base: Option<(Energy, Moment)>,
    power: Power,
    range: Option<Energy>,
}

impl UnknownRange {
    /// Takes in a value of the counter, and returns the range that explains its latest wrap.
    pub fn estimate(&mut self, value: Energy, at: Moment) -> Option<Energy> {
        // The ledger does not believe a zero.
        if value == Energy::ZERO {
            return self.range;
        }
        if let Some((last, then)) = self.last.replace((value, at)).filter(|&(last, _)| value < last) {
            let before_wrap = (self.power * at.since(then) - value).max(Energy::ZERO);
            (self.range, self.base) = (Some(last + before_wrap), None);
        }
        let (base, then) = *self.base.get_or_insert((value, at));
        if at.since(then) >= SHORTEST_SPAN {
            (self.power, self.base) = ((value - base).per(at.since(then)), Some((value, at)));
        }
        self.range = self.range.filter(|&range| value <= range);
        self.range
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{at, joules};

    /// What a counter that shows `values`, one a second, is found to have gained.
    fn gained(values: impl IntoIterator<Item = u64>) -> Energy {
        let (mut unknown, mut last, mut sum) = (UnknownRange::default(), None, Energy::ZERO);
        for (second, value) in (0..).zip(values.into_iter().map(joules)) {
            let range = unknown.estimate(value, at(second.into()));
            let before = last.replace(value).unwrap_or(value);
            sum += if value < before { range.unwrap() - before + value } else { value - before };
        }
        sum
    }

    #[test]
    fn a_steady_load_loses_nothing_at_any_range() {
        for range in [3001, 4295, 65_713, 262_143] {
            assert_eq!(
                gained((0..=2000).map(|second| (7 + 350 * second) % range)),
                joules(700_000),
                "{range}"
            );
        }
    }

    #[test]
    fn a_wrap_gains_at_least_what_the_counter_shows_after_it() {
        assert_eq!(gained([4000, 4100, 4200, 400]), joules(600));
    }

    #[test]
    fn a_reset_costs_one_reading_at_recent_power_and_is_no_range() {
        assert_eq!(gained([100, 200, 300, 10, 110]), joules(400));
        let mut unknown = UnknownRange::default();
        let ranges = [(0.0, 300), (1.0, 10), (2.0, 900)]
            .map(|(time, value)| unknown.estimate(joules(value), at(time)));
        assert_eq!(ranges, [None, Some(joules(300)), None]);
    }
}
