//! Turns the readings of the node's meter into figures of its power, and learns how often it renews them.

use std::time::Duration;

use super::SLOWEST_REFRESH;
use super::learned::Response;
use crate::energy::{Energy, FRESH, Moment, POWER_WINDOW, Power};

/// Most meters renew their watts at least this often. Until the refresh is timed, it is assumed to be this
/// or the window.
pub const USUAL_REFRESH: Duration = Duration::from_secs(10);
/// The refresh is the lower quartile of the last times between changes, since equal figures in a row hide one.
const HOLDS: usize = 32;
const ENOUGH_HOLDS: usize = 4;
/// Readings that are further apart, as on an empty node, time the refresh only if no others have.
const LONGEST_POLL: Duration = Duration::from_secs(6);
/// Watts that have stood for a refresh and this long have been renewed.
const REFRESH_MARGIN: Duration = Duration::from_millis(900);
/// A counter's first figure is over this long, and the later ones over `POWER_WINDOW`.
const FIRST_SPAN: Duration = Duration::from_millis(400);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Figure {
    /// When it was read, and the most by which the meter can have taken it before that.
    pub at: Moment,
    pub age: Duration,
    pub watts: f64,
    /// The time over which it is a mean, if the meter says.
    pub window: Option<Duration>,
    pub kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// A counter's gain, divided by its time. That time can be off by this much.
    Counted(Duration),
    Changed,
    /// The same watts as before, which the meter should have renewed since. If it has not, they are off by this many.
    Repeated(f64),
    /// The same watts, too soon to say anything new.
    Stale,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Figures {
    /// The last reading of watts.
    watts: Option<(Moment, Power)>,
    /// When they last changed, and the time since the reading before that.
    changed: Option<(Moment, Duration)>,
    holds: Vec<Duration>,
    /// When the last watts were read that were not stale.
    taken_at: Moment,
    /// When a counter's last figure ended, and its total then.
    counted: Option<(Moment, Energy)>,
}

impl Figure {
    pub fn is_counted(&self) -> bool {
        matches!(self.kind, Kind::Counted(_))
    }
}

impl Figures {
    /// A refresh that is known already counts as one time between changes.
    pub fn new(response: &Response) -> Self {
        Self { holds: response.refresh.into_iter().collect(), ..Self::default() }
    }

    /// `window` is the meter's likeliest, in seconds.
    pub fn of_watts(&mut self, at: Moment, power: Power, window: f64, response: &mut Response) -> Figure {
        let last = self.watts.replace((at, power));
        let change = last.filter(|&(_, before)| before != power);
        if let Some((then, before)) = change {
            let step = power.distance(before);
            response.resolution = Some(response.resolution.map_or(step, |known| known.min(step)));
            self.time_refresh(at, at.since(then), response);
        }
        let assumed =
            Duration::try_from_secs_f64(window).unwrap_or_default().clamp(USUAL_REFRESH, SLOWEST_REFRESH);
        let timed = response
            .refresh
            .filter(|&known| (known < assumed && !self.holds.is_empty()) || self.holds.len() >= ENOUGH_HOLDS);
        let refresh = timed.unwrap_or(assumed);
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
        let age = change.map_or(refresh, |(then, _)| at.since(then).min(timed.unwrap_or(SLOWEST_REFRESH)));
        Figure { at, age, watts: power.as_f64(), window: None, kind }
    }

    /// `poll` is the time since the reading before.
    fn time_refresh(&mut self, at: Moment, poll: Duration, response: &mut Response) {
        let Some((then, earlier_poll)) = self.changed.replace((at, poll)) else { return };
        let held = at.since(then) + earlier_poll.saturating_sub(poll);
        if poll.max(earlier_poll) >= LONGEST_POLL {
            response.refresh.get_or_insert(held.min(SLOWEST_REFRESH));
            return;
        }
        self.holds.drain(..self.holds.len().saturating_sub(HOLDS - 1));
        self.holds.push(held.clamp(FRESH, SLOWEST_REFRESH));
        response.refresh = Some(*self.holds.clone().select_nth_unstable((self.holds.len() - 1) / 4).1);
    }

    pub fn of_counter(
        &mut self,
        at: Moment,
        total: Energy,
        time_doubt: Option<Duration>,
        is_first: bool,
    ) -> Option<Figure> {
        let Some((doubt, (then, before))) = time_doubt.zip(self.counted) else {
            self.counted = time_doubt.map(|_| (at, total));
            return None;
        };
        let window = Some(at.since(then))
            .filter(|&window| window >= if is_first { FIRST_SPAN } else { POWER_WINDOW })?;
        self.counted = Some((at, total));
        let watts = (total - before).per(window).as_f64();
        Some(Figure { at, age: FRESH, watts, window: Some(window), kind: Kind::Counted(doubt) })
    }
}
