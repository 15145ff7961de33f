//! Follows a hardware counter's raw value through wraps, resets, coarse ticks and standstills.

use std::time::Duration;

use crate::{Counter, Energy, FRESH, Moment, Power};

/// A counter's value can be this old when it is read, so an increase may cover that much extra time. For a coarse
/// counter, its own tick is used if that is longer.
const USUAL_TICK: Duration = Duration::from_secs(1);
/// A counter that is seen to stand still for this long is coarse.
const COARSE: Duration = Duration::from_millis(400);
/// A counter that stands still for longer is broken.
pub(crate) const STANDSTILL: Duration = Duration::from_secs(16);
/// Readings a second apart cannot measure a shorter tick than this, and now and then one of them includes two ticks.
const SHORT_TICK: Duration = Duration::from_millis(1200);
/// A coarse counter's tick is the mean of at most this many intervals.
const MOST_TICKS: u32 = 64;
/// The tick is measured anew if an interval between changes, plus `USUAL_TICK`, is below this fraction of the tick.
const EARLY_FRACTION: f64 = 0.7;
/// A counter is quick after this many changes that each come within `COARSE` of the one before. The count starts again
/// if one value is seen for twice `FRESH`.
const QUICK_CHANGES: u8 = 4;
/// A counter that was once seen to be quick counts as quick again after this many changes without a standstill.
const STEADY_CHANGES: u8 = 60;
/// After a long gap, a counter whose value is under this fraction of the expected energy has restarted.
const RESTARTED_FRACTION: f64 = 0.05;
/// Readings that are further apart cannot tell when a change happened.
const LONGEST_POLL: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CounterTracker {
    /// The last value that was believed.
    pub raw: Energy,
    /// When the counter changed to `raw`.
    pub changed_at: Moment,
    /// When `raw` was first read, and when it was last read.
    pub first_seen: Moment,
    pub last_seen: Moment,
    /// Whether the reading before `first_seen` was recent enough to tell when the change happened.
    pub timed: bool,
    /// The mean interval between a coarse counter's changes, and the number of intervals in that mean.
    pub tick: Duration,
    pub ticks: u32,
    pub quick_changes: u8,
    /// The changes since the last standstill. They are counted only on a counter that was seen to be quick.
    pub steady_changes: Option<u8>,
}

/// What a counter did, for the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CounterEvent {
    Wrapped,
    /// The counter was unread for longer than it takes to wrap.
    Lapped,
    /// The counter fell back, so its last values were too high.
    Retreated,
    Restarted,
    /// The counter moves again after a standstill, from the value at which it stood.
    Resumed,
    /// The counter moves only this often.
    Coarse(Duration),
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
    #[error("it stands still at {0} while the processors' or the GPUs' load has changed")]
    Frozen(Power),
}

impl CounterTracker {
    pub fn new(raw: Energy, at: Moment) -> Self {
        Self::default().restarted(raw, at)
    }

    pub(crate) fn is_coarse(&self) -> bool {
        self.ticks >= 2
    }

    /// Whether the counter has kept its value for longer than a quick counter does.
    pub(crate) fn stands_still(&self) -> bool {
        self.last_seen.since(self.first_seen) >= COARSE
    }

    /// The most by which the measured interval between two changes can be off.
    pub(crate) fn timing_error(&self) -> Duration {
        match self.ticks {
            0 => 2 * FRESH,
            2.. if self.tick < SHORT_TICK => 2 * USUAL_TICK,
            _ if self.timed => USUAL_TICK / 2,
            _ => self.tick,
        }
    }

    /// The increase from `raw` to `counter`, if `limit` allows that much in `elapsed`.
    pub(crate) fn increase_from(
        &self,
        raw: Energy,
        counter: Counter,
        elapsed: Duration,
        limit: Power,
    ) -> Option<Energy> {
        let span = elapsed.saturating_add(self.tick.max(USUAL_TICK));
        let (increase, limit) = match counter.wrap {
            Some(wrap) if counter.energy < raw => {
                (wrap.range - raw + counter.energy, wrap.ceiling.map_or(limit, |ceiling| ceiling.min(limit)))
            }
            _ => (counter.energy - raw, limit),
        };
        (Energy::ZERO..=limit * span).contains(&increase).then_some(increase)
    }

    /// The increase since the last believed value, or `None` if the counter has jumped. `expected` is the estimated
    /// increase.
    pub(crate) fn increase_unless_jumped(
        &self,
        counter: Counter,
        at: Moment,
        expected: Energy,
        limit: Power,
    ) -> Option<Energy> {
        // A GPU's counter starts again whenever its driver does, and may by now have passed its last value.
        let has_restarted = counter.wrap.is_none()
            && counter.energy != self.raw
            && at.since(self.last_seen) > STANDSTILL
            && counter.energy < expected.times(RESTARTED_FRACTION);
        self.increase_from(self.raw, counter, at.since(self.changed_at), limit).filter(|_| !has_restarted)
    }

    /// Notes that the counter still has its last value.
    pub(crate) fn note_unchanged(&mut self, at: Moment) -> Result<(), Rejection> {
        self.last_seen = at;
        if at.since(self.first_seen) > STANDSTILL { Err(Rejection::Standstill(self.raw)) } else { Ok(()) }
    }

    /// Goes on from a value to which the counter has jumped.
    pub(crate) fn restarted(self, raw: Energy, at: Moment) -> Self {
        Self { raw, changed_at: at, first_seen: at, last_seen: at, timed: false, ..self }
    }

    /// Takes in a value that is higher by `increase`. Returns the energy up to the new `changed_at`. Where the counter
    /// cannot tell, as after a standstill or after missed wraps, `expected` fills in.
    pub fn advance(
        &mut self,
        increase: Energy,
        counter: Counter,
        at: Moment,
        expected: Energy,
    ) -> (Energy, Option<CounterEvent>) {
        let stood = self.last_seen.since(self.first_seen);
        let laps = counter.wrap.filter(|wrap| expected > wrap.range).map_or(Energy::ZERO, |wrap| {
            wrap.range.scaled((expected - increase).in_units_of(wrap.range).max(0), 1)
        });
        // After a standstill, a counter has either caught up or missed that time.
        let expected_after_standstill =
            expected - expected.part(self.changed_at..at, self.last_seen - USUAL_TICK);
        let (increase, event) = if stood > STANDSTILL && increase <= expected_after_standstill {
            (expected, Some(CounterEvent::Resumed))
        } else if laps > Energy::ZERO {
            (increase + laps, Some(CounterEvent::Lapped))
        } else {
            (increase, (counter.energy < self.raw).then_some(CounterEvent::Wrapped))
        };
        let was_coarse = self.is_coarse();
        self.learn_tick(stood, at);
        let event = event.or((self.is_coarse() && !was_coarse).then_some(CounterEvent::Coarse(self.tick)));
        self.changed_at = self.time_of_change(at);
        self.timed = at.since(self.last_seen) <= LONGEST_POLL;
        (self.raw, self.first_seen, self.last_seen) = (counter.energy, at, at);
        (increase, event)
    }

    fn learn_tick(&mut self, stood: Duration, at: Moment) {
        let interval = at.since(self.first_seen);
        if stood >= 2 * FRESH {
            self.quick_changes = 0;
        } else if interval < COARSE {
            self.quick_changes = self.quick_changes.saturating_add(1);
        }
        let is_quick = self.quick_changes >= QUICK_CHANGES;
        let steady = self.steady_changes.or(is_quick.then_some(0));
        self.steady_changes = steady.map(|count| if stood >= COARSE { 0 } else { count.saturating_add(1) });
        let has_recovered_from_stall = self.steady_changes >= Some(STEADY_CHANGES);
        // The change before this one may have been seen a second late.
        let is_early = self.timed && interval + USUAL_TICK < self.tick.mul_f64(EARLY_FRACTION);
        if is_quick || has_recovered_from_stall || is_early {
            (self.tick, self.ticks) = (Duration::ZERO, 0);
        } else if self.timed
            && (stood >= COARSE || self.is_coarse())
            && stood <= STANDSTILL
            && at.since(self.last_seen) <= LONGEST_POLL
        {
            let count = self.ticks.min(MOST_TICKS - 1);
            (self.tick, self.ticks) =
                ((self.tick.min(STANDSTILL) * count + interval) / (count + 1), count + 1);
        }
    }

    /// When the counter changed. A coarse one did so before it was read, a whole number of ticks after its last change.
    fn time_of_change(&self, at: Moment) -> Moment {
        if !self.is_coarse() || self.tick.is_zero() {
            return at;
        }
        let earliest = self.last_seen.max(at - self.tick).min(at);
        let middle = earliest + at.since(earliest) / 2;
        let count = middle.since(self.changed_at).div_duration_f64(self.tick).round().max(1.0);
        (self.changed_at + self.tick.saturating_mul(count as u32)).clamp(earliest, at)
    }
}
