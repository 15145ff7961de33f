//! The fast meters' load in the last few minutes, and what the node was charged for that time.

use std::time::Duration;

use crate::model::Parts;
use crate::{Energy, FRESH, Moment};

/// Enough for the longest window that can be learned, plus the longest delay and refresh.
const KEPT: Duration = Duration::from_secs(550);
/// Beyond this many points, as under a flood of steps, every second one is dropped.
const MOST_POINTS: usize = 2048;
/// The time constant with which fans follow the load. The fans of a real node took 25 s to slow down.
const FAN_LAG: Duration = Duration::from_secs(25);

/// The load before the history is extrapolated from the history's first span. Counters tick, readings come late and
/// loads flicker, so that load is as uncertain as if the span's length were off by this many seconds.
const FIRST_SPAN_ERROR: f64 = 0.025;
/// The first span is at most this long. It ends earlier if its mean load changes by the fraction `SAME_LOAD`.
const LONGEST_FIRST_SPAN: Duration = Duration::from_millis(1100);
const SAME_LOAD: f64 = 0.01;

/// The model's inputs in watts: `[cpu, gpus, heat]`. The heat is the sum of the other two, smoothed with `FAN_LAG`. The
/// fans follow it.
pub type Terms = [f64; 3];

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct LoadPoint {
    at: Moment,
    /// The joules of each term since the first point, and the energy that was charged since then.
    totals: Terms,
    charged: Energy,
    heat: f64,
}

impl LoadPoint {
    /// The fast meters' mean watts from this point to a later one.
    fn watts_to(&self, to: &Self) -> f64 {
        (load_of(to.totals).sum() - load_of(self.totals).sum()) / to.at.since(self.at).as_secs_f64()
    }
}

/// The time between two points.
pub struct Stretch {
    pub from: Moment,
    pub to: Moment,
    pub terms: Terms,
    pub charged: Energy,
}

/// A history always has at least one point, and no two points have the same time.
#[derive(Clone, Debug, PartialEq)]
pub struct LoadHistory {
    points: Vec<LoadPoint>,
    /// The window that the meter states. The history reaches back that much further.
    pub window: Duration,
}

pub(crate) fn load_of([cpu, gpus, _]: Terms) -> Parts {
    Parts { cpu, gpus }
}

impl LoadHistory {
    pub fn new(at: Moment) -> Self {
        Self { points: vec![LoadPoint { at, ..LoadPoint::default() }], window: Duration::ZERO }
    }

    pub fn start(&self) -> Moment {
        self.points[0].at
    }

    pub fn end(&self) -> Moment {
        self.last().at
    }

    /// The heat at the end, unless the history is empty.
    pub(crate) fn heat(&self) -> Option<f64> {
        (self.points.len() > 1).then(|| self.last().heat)
    }

    fn last(&self) -> LoadPoint {
        self.points[self.points.len() - 1]
    }

    /// Drops the points that are too old, and those after `settled`, which later readings may have changed.
    pub fn keep_settled(&mut self, settled: Moment) {
        self.points.truncate(self.points.partition_point(|point| point.at <= settled).max(1));
        let old = self.points.partition_point(|point| point.at + KEPT + self.window < settled);
        self.points.drain(..old.saturating_sub(1));
        if self.points.len() > MOST_POINTS {
            self.points = self.points.iter().copied().rev().step_by(2).rev().collect();
        }
    }

    /// Adds the time up to `to`, which must be after the end.
    pub fn push(&mut self, to: Moment, load: Parts, charged: Energy) {
        let (last, power) = (self.last(), load.sum());
        let (seconds, lag) = (to.since(last.at).as_secs_f64(), FAN_LAG.as_secs_f64());
        let before = self.heat().unwrap_or(power);
        let heat = power + (before - power) * (-seconds / lag).exp();
        let terms = [load.cpu, load.gpus, power + (before - heat) * lag / seconds];
        let totals = std::array::from_fn(|term| last.totals[term] + terms[term] * seconds);
        self.points.push(LoadPoint { at: to, totals, charged: last.charged + charged, heat });
    }

    /// The joules of each term at `second`. Outside the history, the load is extrapolated from the nearer end. An empty
    /// history has no load.
    pub(crate) fn totals_at(&self, second: f64) -> Terms {
        let moment = Moment::from_seconds(second);
        let next = self.points.partition_point(|point| point.at < moment).min(self.points.len() - 1);
        let ends =
            if next == 0 { self.first_span() } else { Some([self.points[next - 1], self.points[next]]) };
        let Some([from, to]) = ends else { return Terms::default() };
        // Subtract the moments as integers. As floating-point seconds, two points that are microseconds apart can be
        // equal.
        let fraction = (second - from.at.seconds()) / to.at.since(from.at).as_secs_f64();
        std::array::from_fn(|term| from.totals[term] + fraction * (to.totals[term] - from.totals[term]))
    }

    /// By how many watts the mean load in the `seconds` before `at` can be off, because a part of that time lies before
    /// the history.
    pub(crate) fn extrapolation_error(&self, at: Moment, seconds: f64) -> f64 {
        let Some([from, to]) = self.first_span() else { return 0.0 };
        let (span, before) = (to.at.since(from.at).as_secs_f64(), seconds - at.since(from.at).as_secs_f64());
        from.watts_to(&to) * FIRST_SPAN_ERROR / span * before.max(0.0) / seconds
    }

    /// The first point, and the last point up to which the mean load stays what it was in the first `FRESH`.
    fn first_span(&self) -> Option<[LoadPoint; 2]> {
        let (first, later) = self.points.split_first()?;
        let mut ends = later.iter().skip_while(|point| point.at < first.at + FRESH);
        let shortest = ends.next().or(later.last())?;
        let is_same = |to: &&LoadPoint| {
            to.at <= first.at + LONGEST_FIRST_SPAN
                && (first.watts_to(to) / first.watts_to(shortest) - 1.0).abs() < SAME_LOAD
        };
        Some([*first, *ends.take_while(is_same).last().unwrap_or(shortest)])
    }

    /// The mean load in the `seconds` before `at`.
    pub(crate) fn mean_load(&self, at: Moment, seconds: f64) -> Parts {
        load_of(self.mean_terms(at.seconds(), seconds))
    }

    /// The mean of each term in the `seconds` before the second `end`.
    pub(crate) fn mean_terms(&self, end: f64, seconds: f64) -> Terms {
        let [start, end] = [end - seconds, end].map(|second| self.totals_at(second));
        std::array::from_fn(|term| (end[term] - start[term]) / seconds)
    }

    /// Calls `revise` with each stretch that ends between `after` and `until`, and adds its result to that stretch's charge.
    pub fn revise(&mut self, after: Moment, until: Moment, mut revise: impl FnMut(Stretch) -> Energy) {
        let first = self.points.partition_point(|point| point.at <= after).max(1);
        let (mut from, mut added) = (self.points[first - 1], Energy::ZERO);
        for point in &mut self.points[first..] {
            if point.at <= until {
                let seconds = point.at.since(from.at).as_secs_f64();
                let terms = std::array::from_fn(|term| (point.totals[term] - from.totals[term]) / seconds);
                added += revise(Stretch {
                    from: from.at,
                    to: point.at,
                    terms,
                    charged: point.charged - from.charged,
                });
            }
            from = *point;
            point.charged += added;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn points_a_microsecond_apart_give_their_load_however_late_the_clock_is() {
        let start = Moment::BOOT + Duration::from_secs(1 << 36);
        let (mut history, load) = (LoadHistory::new(start), Parts { cpu: 100.0, gpus: 0.0 });
        history.push(start + Duration::from_micros(1), load, Energy::ZERO);
        let mean = history.mean_load(start + Duration::from_secs(1), 1.0);
        assert!((mean.cpu - load.cpu).abs() < 0.01, "{mean:?}");
    }
}
