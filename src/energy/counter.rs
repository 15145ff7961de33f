//! Follows a hardware counter through wraps, resets, spikes and standstills.

use std::time::Duration;

use borsh::{BorshDeserialize, BorshSerialize};

use super::{Counter, Energy, Moment, Power};

/// The slowest counters move once a second, so two readings can differ by that much more energy.
const SLOWEST_TICK: Duration = Duration::from_secs(1);

/// A counter that has not moved for this long measures nothing.
const STANDSTILL: Duration = Duration::from_secs(2);

/// A raw value that was believed, and the total that it stands for.
#[derive(Clone, Copy, Debug, PartialEq, BorshSerialize, BorshDeserialize)]
struct Baseline {
    raw: Energy,
    at: Moment,
    total: Energy,
}

#[derive(Clone, Debug, PartialEq, BorshSerialize, BorshDeserialize)]
pub struct CounterTracker {
    last: Baseline,
    /// The baseline before `last`, kept while `last` could be a spike that power limits let through.
    fallback: Option<Baseline>,
    /// An impossible value. It means a reset if the next one carries on from it.
    suspect: Option<(Energy, Moment)>,
    /// When the counter was last found standing still.
    still_at: Option<Moment>,
}

/// How a believed value relates to the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CounterEvent {
    Advanced,
    /// It has not ticked yet.
    Unchanged,
    Wrapped,
    /// It was unread for longer than it takes to wrap.
    Lapped,
    /// The value before was too high. If it was a spike, this has the time and the total of the one before it.
    Retreated(Option<(Moment, Energy)>),
    Restarted,
    /// It moves again, from where it stood.
    Resumed,
}

/// Why a value is not believed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rejection {
    #[error("the counter went from {from} to {to}, which EnergyMaxWatts does not allow")]
    Jump { from: Energy, to: Energy },
    #[error("the counter stands still at {0}, so it measures nothing")]
    Standstill(Energy),
    #[error("the counter reads 0")]
    Zero,
    #[error("it reads {0}, which EnergyMaxWatts does not allow")]
    Watts(Power),
}

/// What `counter` gained since it was `raw`, if that is possible in `elapsed`.
fn gain(raw: Energy, counter: Counter, elapsed: Duration, limit: Power) -> Option<Energy> {
    let span = elapsed.saturating_add(SLOWEST_TICK);
    let (gain, limit) = match counter.wrap {
        Some(wrap) if counter.energy < raw => {
            (wrap.range - raw + counter.energy, wrap.ceiling.map_or(limit, |ceiling| ceiling.min(limit)))
        }
        _ => (counter.energy - raw, limit),
    };
    (Energy::ZERO..=limit * span).contains(&gain).then_some(gain)
}

impl CounterTracker {
    pub fn new(raw: Energy, at: Moment, total: Energy) -> Self {
        Self { last: Baseline { raw, at, total }, fallback: None, suspect: None, still_at: None }
    }

    /// The total that `counter` stands for. `recent` fills in what the counter cannot tell.
    pub fn follow(
        &mut self,
        counter: Counter,
        at: Moment,
        recent: Option<Power>,
        limit: Power,
    ) -> Result<(Energy, CounterEvent), Rejection> {
        let (last, power) = (self.last, recent.unwrap_or_default());
        let elapsed = at.since(last.at);
        if counter.energy == last.raw {
            if elapsed > STANDSTILL {
                self.still_at = Some(at);
                return Err(Rejection::Standstill(last.raw));
            }
            return Ok((last.total + power * elapsed, CounterEvent::Unchanged));
        }
        // It would pass for a wrap, and the true value after it for a whole lap.
        if counter.energy == Energy::ZERO {
            return Err(Rejection::Zero);
        }
        // In time any jump becomes possible, so a suspect is held to whichever needs less energy.
        let from_suspect = self.suspect.and_then(|(raw, seen)| gain(raw, counter, at.since(seen), limit));
        let from_last = gain(last.raw, counter, elapsed, limit);
        let explained = match from_last.filter(|&gain| from_suspect.is_none_or(|other| gain <= other)) {
            Some(gain) => Some(self.advance(gain, counter, at, power)),
            None => {
                self.retreat(counter, at, power, limit).or_else(|| self.restart(from_suspect?, power, limit))
            }
        };
        let Some((total, motion)) = explained else {
            self.suspect = Some((counter.energy, at));
            return Err(Rejection::Jump { from: last.raw, to: counter.energy });
        };
        *self = Self::new(counter.energy, at, total);
        if motion == CounterEvent::Advanced && total - last.total > (power * elapsed).scaled(2, 1) {
            self.fallback = Some(last);
        }
        Ok((total, motion))
    }

    fn advance(&self, gain: Energy, counter: Counter, at: Moment, power: Power) -> (Energy, CounterEvent) {
        let total = self.last.total + gain;
        // After a standstill, a counter either catches up or has missed that time.
        let missed = self.still_at.filter(|&still| gain <= power * (at.since(still) + SLOWEST_TICK));
        if let Some(still) = missed {
            return (total + power * still.since(self.last.at), CounterEvent::Resumed);
        }
        let Some(wrap) = counter.wrap else { return (total, CounterEvent::Advanced) };
        let expected = power * at.since(self.last.at);
        match (expected - gain).in_units_of(wrap.range) {
            laps if laps > 0 && expected > wrap.range => {
                (total + wrap.range.scaled(laps, 1), CounterEvent::Lapped)
            }
            _ if counter.energy < self.last.raw => (total, CounterEvent::Wrapped),
            _ => (total, CounterEvent::Advanced),
        }
    }

    fn retreat(
        &self,
        counter: Counter,
        at: Moment,
        power: Power,
        limit: Power,
    ) -> Option<(Energy, CounterEvent)> {
        let back = self.last.raw - counter.energy;
        let jitter =
            (Energy::ZERO..=power * SLOWEST_TICK).contains(&back) && at.since(self.last.at) <= STANDSTILL;
        let total = match self.fallback {
            _ if jitter => self.last.total - back,
            Some(before) => before.total + gain(before.raw, counter, at.since(before.at), limit)?,
            _ => return None,
        };
        (total < self.last.total).then_some((
            total,
            CounterEvent::Retreated(
                self.fallback.filter(|_| !jitter).map(|before| (before.at, before.total)),
            ),
        ))
    }

    /// `since` is what the counter has gained from the suspect value.
    fn restart(&self, since: Energy, power: Power, limit: Power) -> Option<(Energy, CounterEvent)> {
        let (raw, seen) = self.suspect.filter(|_| since > Energy::ZERO)?;
        let gap = seen.since(self.last.at);
        // A counter that began again from zero shows the least that the gap can have used. One that
        // began elsewhere, or that shows far more than recent power explains, proves nothing.
        let believable = if power == Power::ZERO { limit } else { power.scaled(10, 1).min(limit) };
        let least = if raw <= believable * gap { raw } else { Energy::ZERO };
        Some((self.last.total + least.max(power * gap) + since, CounterEvent::Restarted))
    }
}
