//! Follows a hardware counter's raw value through wraps, resets, coarse ticks and standstills.

use std::time::Duration;

use crate::energy::{Counter, Energy, FRESH, Moment, Power};

/// Two readings can differ by this much more time than passed between them, unless the counter is known to be coarse.
const USUAL_TICK: Duration = Duration::from_secs(1);
/// A counter that is seen to stand still for the shorter time is coarse. After the longer one, it is broken.
const COARSE: Duration = Duration::from_millis(400);
pub const STANDSTILL: Duration = Duration::from_secs(16);
/// Readings a second apart cannot time a shorter tick than this, and now and then one of them gains two ticks.
const SHORT_TICK: Duration = Duration::from_millis(1200);
/// A coarse counter's tick is the mean of at most this many.
const MOST_TICKS: u32 = 64;
/// The tick is shorter than was thought if the time between two changes, plus `USUAL_TICK`, is below this part of it.
const EARLY: f64 = 0.7;
/// A counter is quick after this many changes that each come within `COARSE` of the last, unless one value was
/// seen for twice `FRESH` in between.
const QUICK_CHANGES: u8 = 4;
/// A counter that was once seen to be quick counts as quick again after this many changes without a standstill.
const STEADY_CHANGES: u8 = 60;
/// After a long silence, a counter that shows less than this part of what was expected has begun anew.
const BEGUN_ANEW: f64 = 0.05;
/// Readings that lie further apart cannot time a change.
const LONGEST_POLL: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CounterTracker {
    /// The last value that was believed.
    pub raw: Energy,
    /// When the counter took that value, when it was first read with it, and when last.
    pub changed_at: Moment,
    pub first_seen: Moment,
    pub last_seen: Moment,
    /// Whether the reading before `first_seen` was recent enough to time the change.
    pub timed: bool,
    /// The time between the changes of a coarse counter, and how many of them that is the mean of.
    pub tick: Duration,
    pub ticks: u32,
    pub quick_changes: u8,
    /// The changes since the last standstill. They are counted only on a counter that was seen to be quick.
    pub steady_changes: Option<u8>,
}

/// What is worth telling about a counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CounterEvent {
    Wrapped,
    /// It was unread for longer than it takes to wrap.
    Lapped,
    /// Its last values were too high.
    Retreated,
    Restarted,
    /// It moves again, from where it stood.
    Resumed,
    /// It moves only this often.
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

    pub fn is_coarse(&self) -> bool {
        self.ticks >= 2
    }

    /// Whether it has kept its value for longer than a quick counter does.
    pub fn stands_still(&self) -> bool {
        self.last_seen.since(self.first_seen) >= COARSE
    }

    /// By how much the time between two of its changes can be off.
    pub fn time_doubt(&self) -> Duration {
        match self.ticks {
            0 => 2 * FRESH,
            2.. if self.tick < SHORT_TICK => 2 * USUAL_TICK,
            _ if self.timed => USUAL_TICK / 2,
            _ => self.tick,
        }
    }

    /// What `counter` gained since it was `raw`, if that is possible in `elapsed`.
    pub fn gain(&self, raw: Energy, counter: Counter, elapsed: Duration, limit: Power) -> Option<Energy> {
        let span = elapsed.saturating_add(self.tick.max(USUAL_TICK));
        let (gain, limit) = match counter.wrap {
            Some(wrap) if counter.energy < raw => {
                (wrap.range - raw + counter.energy, wrap.ceiling.map_or(limit, |ceiling| ceiling.min(limit)))
            }
            _ => (counter.energy - raw, limit),
        };
        (Energy::ZERO..=limit * span).contains(&gain).then_some(gain)
    }

    /// What `counter` gained since its last believed value, unless it has jumped. `expected` is the estimate of that.
    pub fn gained(&self, counter: Counter, at: Moment, expected: Energy, limit: Power) -> Option<Energy> {
        // A GPU's counter starts again whenever its driver does, and may by now have passed its last value.
        let is_new = counter.wrap.is_none()
            && counter.energy != self.raw
            && at.since(self.last_seen) > STANDSTILL
            && counter.energy < expected.times(BEGUN_ANEW);
        self.gain(self.raw, counter, at.since(self.changed_at), limit).filter(|_| !is_new)
    }

    /// Notes that the counter still has its last value.
    pub fn stand(&mut self, at: Moment) -> Result<(), Rejection> {
        self.last_seen = at;
        if at.since(self.first_seen) > STANDSTILL { Err(Rejection::Standstill(self.raw)) } else { Ok(()) }
    }

    /// Goes on from a value to which the counter has jumped.
    pub fn restarted(self, raw: Energy, at: Moment) -> Self {
        Self { raw, changed_at: at, first_seen: at, last_seen: at, timed: false, ..self }
    }

    /// Takes in a value that is `gain` further on. Returns the energy up to `changed_at`, which is `expected` as far
    /// as the counter cannot tell.
    pub fn advance(
        &mut self,
        gain: Energy,
        counter: Counter,
        at: Moment,
        expected: Energy,
    ) -> (Energy, Option<CounterEvent>) {
        let stood = self.last_seen.since(self.first_seen);
        let laps = counter.wrap.filter(|wrap| expected > wrap.range).map_or(Energy::ZERO, |wrap| {
            wrap.range.scaled((expected - gain).in_units_of(wrap.range).max(0), 1)
        });
        // After a standstill, a counter has either caught up or missed that time.
        let since_still = expected - expected.part(self.changed_at..at, self.last_seen - USUAL_TICK);
        let (gain, event) = if stood > STANDSTILL && gain <= since_still {
            (expected, Some(CounterEvent::Resumed))
        } else if laps > Energy::ZERO {
            (gain + laps, Some(CounterEvent::Lapped))
        } else {
            (gain, (counter.energy < self.raw).then_some(CounterEvent::Wrapped))
        };
        let was_coarse = self.is_coarse();
        self.learn_tick(stood, at);
        let event = event.or((self.is_coarse() && !was_coarse).then_some(CounterEvent::Coarse(self.tick)));
        self.changed_at = self.time_of_change(at);
        self.timed = at.since(self.last_seen) <= LONGEST_POLL;
        (self.raw, self.first_seen, self.last_seen) = (counter.energy, at, at);
        (gain, event)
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
        let was_stall = self.steady_changes >= Some(STEADY_CHANGES);
        // The change before this one may have been seen a second late.
        let is_early = self.timed && interval + USUAL_TICK < self.tick.mul_f64(EARLY);
        if is_quick || was_stall || is_early {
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

    /// A coarse counter changed some time before it was read: a whole number of ticks after its last change.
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
