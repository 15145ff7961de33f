//! Checks each value before it reaches a channel's history. An outlier is held until the next value confirms it.

use super::channel::{Channel, Context};
use super::counter::{CounterTracker, Rejection};
use crate::energy::{Counter, Energy, EventKind, Moment, Odometer, POWER_WINDOW, Power};

/// A counter may gain this much more than expected, and watts may change by this much, without a second reading.
const COUNTER_SLACK: Energy = Energy::from_whole(300);
const WATTS_SLACK: Power = Power::from_whole(100);
/// Watts may also change by this part of the lower value, as a load does from one second to the next.
const USUAL_SWING: f64 = 0.5;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Held {
    Watts(Power),
    /// A counter's value that is possible, but higher than expected.
    Counter(Energy),
    /// One that is impossible, so either it is wrong or the counter has restarted.
    Jump(Energy),
}

impl Default for Held {
    fn default() -> Self {
        Self::Watts(Power::ZERO)
    }
}

fn differ(one: Power, other: Power) -> bool {
    one.distance(other) > one.min(other).times(USUAL_SWING) + WATTS_SLACK
}

impl Channel {
    pub(super) fn check_watts(
        &mut self,
        power: Power,
        odometer: Option<Odometer>,
        at: Moment,
        context: Context<'_>,
        events: &mut Vec<EventKind>,
    ) -> Result<(), Rejection> {
        if !(Power::ZERO..=context.limit).contains(&power) {
            return Err(Rejection::Watts(power));
        }
        if let Some((Held::Watts(held), seen)) = self.held.take() {
            // It is confirmed by a reading that is near it, or further on in the same direction.
            if !differ(held, power) || (Some(held) > self.power) == (power > held) {
                self.integrate(held, None, seen, context);
            } else {
                events.push(EventKind::SpikeDropped);
            }
        }
        let is_known =
            context.is_checked && self.lowest.is_some_and(|lowest| (lowest..=self.highest).contains(&power));
        // The first reading after a release has only a guess to be held against.
        if self.power.is_some_and(|before| differ(before, power)) && !self.released && !is_known {
            self.held = Some((Held::Watts(power), at));
        } else {
            self.integrate(power, odometer, at, context);
        }
        Ok(())
    }

    pub(super) fn check_counter(
        &mut self,
        counter: Counter,
        at: Moment,
        mut context: Context<'_>,
        events: &mut Vec<EventKind>,
    ) -> Result<(), Rejection> {
        let (held, Some(tracker)) = (self.held.take(), self.counter) else {
            self.begin_counter(counter.energy, at, context);
            return Ok(());
        };
        // A zero would pass for a wrap, and the true value after it for a whole lap.
        if counter.energy == Energy::ZERO && tracker.raw != Energy::ZERO {
            self.held = held.filter(|(held, _)| matches!(held, Held::Jump(_)));
            return Err(Rejection::Zero);
        }
        let impossible = Rejection::Jump { from: tracker.raw, to: counter.energy };
        if held.is_some_and(|(held, _)| held == Held::Jump(counter.energy)) {
            self.held = held;
            return Err(impossible);
        }
        if held.is_some_and(|held| self.confirm(held, &tracker, (counter, at), context, events)) {
            (self.lost_at, context.expected) = (None, None);
            return self.check_counter(counter, at, context, events);
        }
        let expected = self.expected(at, context);
        let Some(gain) = tracker.gained(counter, at, expected, context.limit) else {
            self.held = Some((Held::Jump(counter.energy), at));
            return Err(impossible);
        };
        let time = at.since(tracker.changed_at).min(POWER_WINDOW);
        if self.power.is_some_and(|power| gain > expected + (self.highest - power) * time + COUNTER_SLACK) {
            self.held = Some((Held::Counter(counter.energy), at));
        } else if counter.energy == tracker.raw {
            return self.counter.insert(tracker).stand(at);
        } else {
            self.count(tracker, counter, gain, at, context, events);
        }
        Ok(())
    }

    /// Takes in the held value if the `next` one carries on from it. False if it is dropped.
    fn confirm(
        &mut self,
        (held, seen): (Held, Moment),
        tracker: &CounterTracker,
        (next, now): (Counter, Moment),
        context: Context<'_>,
        events: &mut Vec<EventKind>,
    ) -> bool {
        let (Held::Counter(raw) | Held::Jump(raw)) = held else { return false };
        let (expected, limit) = (self.expected(now, context), context.limit);
        let since_held = tracker.gain(raw, next, now.since(seen), limit);
        let last = self.read_at().unwrap_or(seen);
        let context = Context { expected: context.expected.map(|all| all.part(last..now, seen)), ..context };
        if held == Held::Jump(raw) {
            // In time any jump becomes possible, so prefer the course that implies less energy.
            let since_last = tracker.gained(next, now, expected, limit);
            let gain = since_held.filter(|&gain| since_last.is_none_or(|other| gain < other));
            return gain.map(|gain| self.jump(*tracker, (raw, seen), (gain, now), context, events)).is_some();
        }
        // A counter soon passes any spike, so a late reading confirms nothing. It includes the held one's energy,
        // unless the counter wraps so quickly that every reading is needed.
        if now.since(seen) > POWER_WINDOW && next.wrap.is_none_or(|wrap| wrap.ceiling.is_none()) {
            return false;
        }
        let (counter, time) = (Counter { energy: raw, ..next }, seen.since(tracker.changed_at));
        let Some(gain) = since_held.and(tracker.gain(tracker.raw, counter, time, limit)) else {
            events.push(EventKind::SpikeDropped);
            return false;
        };
        self.highest = self.highest.max(gain.per(time.max(POWER_WINDOW / 2)));
        self.count(*tracker, counter, gain, seen, context, events);
        true
    }
}
