//! Turns the readings of the node's meter into observations of the node's power, and measures the meter's refresh.

use std::time::Duration;

use super::SLOWEST_REFRESH;
use super::learned::Response;
use crate::{Energy, FRESH, Moment, POWER_WINDOW, Power};

/// Most meters refresh their watts at least this often. Until the refresh is measured, it is assumed to be this or the
/// window, whichever is longer.
pub const USUAL_REFRESH: Duration = Duration::from_secs(10);
/// The refresh is the lower quartile of this many intervals between changes. A refresh that gives the same watts again
/// is not seen, so some intervals are too long.
const KEPT_INTERVALS: usize = 32;
const ENOUGH_INTERVALS: usize = 4;
/// Readings that are further apart, as on an empty node, are used to measure the refresh only while it is unknown.
const LONGEST_POLL: Duration = Duration::from_secs(6);
/// Watts that are unchanged after one refresh plus this margin count as a new observation.
const REFRESH_MARGIN: Duration = Duration::from_millis(900);
/// A counter's first observation covers at least this long. The later ones cover `POWER_WINDOW`.
const FIRST_SPAN: Duration = Duration::from_millis(400);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Observation {
    /// When the value was read.
    pub at: Moment,
    /// The meter can have taken the value up to this long before `at`.
    pub age: Duration,
    pub watts: f64,
    /// The time that the value is a mean over, if the meter states it.
    pub window: Option<Duration>,
    pub kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// A counter's increase, divided by the time that it took. Holds the most by which that time can be off.
    Counted(Duration),
    /// Watts that differ from the reading before.
    Changed,
    /// The same watts, although the meter should have refreshed them. Holds their error in watts if it has not.
    Repeated(f64),
    /// The same watts, read before the meter can have refreshed them.
    Stale,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Observer {
    /// The last reading of watts.
    last_watts: Option<(Moment, Power)>,
    /// When the watts last changed, and how long before that the previous reading was.
    last_change: Option<(Moment, Duration)>,
    /// The last intervals between changes of the watts.
    intervals: Vec<Duration>,
    /// The time of the last observation that was not stale.
    taken_at: Moment,
    /// When a counter's last observation ended, and its total then.
    last_counted: Option<(Moment, Energy)>,
}

impl Observation {
    pub fn is_counted(&self) -> bool {
        matches!(self.kind, Kind::Counted(_))
    }
}

impl Observer {
    /// A stored refresh counts as one interval between changes.
    pub fn new(response: &Response) -> Self {
        Self { intervals: response.refresh.into_iter().collect(), ..Self::default() }
    }

    /// `window` is the best estimate of the meter's window, in seconds.
    pub fn observe_watts(
        &mut self,
        at: Moment,
        power: Power,
        window: f64,
        response: &mut Response,
    ) -> Observation {
        let last = self.last_watts.replace((at, power));
        let change = last.filter(|&(_, before)| before != power);
        if let Some((then, before)) = change {
            let step = power.distance(before);
            response.resolution = Some(response.resolution.map_or(step, |known| known.min(step)));
            self.measure_refresh(at, at.since(then), response);
        }
        let assumed =
            Duration::try_from_secs_f64(window).unwrap_or_default().clamp(USUAL_REFRESH, SLOWEST_REFRESH);
        let measured = response.refresh.filter(|&known| {
            (known < assumed && !self.intervals.is_empty()) || self.intervals.len() >= ENOUGH_INTERVALS
        });
        let refresh = measured.unwrap_or(assumed);
        let kind = if last.is_none() || change.is_some() {
            Kind::Changed
        } else if at.since(self.taken_at) >= refresh + REFRESH_MARGIN {
            Kind::Repeated(0.0)
        } else {
            Kind::Stale
        };
        if kind != Kind::Stale {
            self.taken_at = at;
        }
        let age = change.map_or(refresh, |(then, _)| at.since(then).min(measured.unwrap_or(SLOWEST_REFRESH)));
        Observation { at, age, watts: power.as_f64(), window: None, kind }
    }

    /// `poll` is the time since the reading before.
    fn measure_refresh(&mut self, at: Moment, poll: Duration, response: &mut Response) {
        let Some((then, earlier_poll)) = self.last_change.replace((at, poll)) else { return };
        let interval = at.since(then) + earlier_poll.saturating_sub(poll);
        if poll.max(earlier_poll) >= LONGEST_POLL {
            response.refresh.get_or_insert(interval.min(SLOWEST_REFRESH));
            return;
        }
        self.intervals.drain(..self.intervals.len().saturating_sub(KEPT_INTERVALS - 1));
        self.intervals.push(interval.clamp(FRESH, SLOWEST_REFRESH));
        let mut sorted = self.intervals.clone();
        let (_, &mut quartile, _) = sorted.select_nth_unstable((self.intervals.len() - 1) / 4);
        response.refresh = Some(quartile);
    }

    pub fn observe_counter(
        &mut self,
        at: Moment,
        total: Energy,
        timing_error: Option<Duration>,
        is_first: bool,
    ) -> Option<Observation> {
        let Some((error, (then, before))) = timing_error.zip(self.last_counted) else {
            self.last_counted = timing_error.map(|_| (at, total));
            return None;
        };
        let window = Some(at.since(then))
            .filter(|&window| window >= if is_first { FIRST_SPAN } else { POWER_WINDOW })?;
        self.last_counted = Some((at, total));
        let watts = (total - before).per(window).as_f64();
        Some(Observation { at, age: FRESH, watts, window: Some(window), kind: Kind::Counted(error) })
    }
}
