//! Checks each value before it reaches a channel's history. An outlier is held until the next value confirms it.

use super::channel::{Channel, Context};
use super::counter::{CounterTracker, Rejection};
use crate::{Counter, Energy, EventKind, Moment, Odometer, POWER_WINDOW, Power};

/// A counter may gain this much more than expected, and watts may change by this much, without a second reading.
const COUNTER_SLACK: Energy = Energy::from_whole(300);
const WATTS_SLACK: Power = Power::from_whole(100);
/// Watts may also change by this fraction of the lower value, as a load does from one second to the next.
const USUAL_SWING: f64 = 0.5;
/// Watts count as unchanged within this fraction plus `STILL_WATTS`, because even a dead sensor's last digit flickers.
const STILL_FRACTION: f64 = 0.01;
const STILL_WATTS: f64 = 2.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Held {
    Watts(Power),
    /// A counter's value that is possible, but higher than expected.
    Counter(Energy),
    /// A counter's value that is impossible. Either the value is wrong, or the counter has restarted.
    Jump(Energy),
}

impl Default for Held {
    fn default() -> Self {
        Self::Watts(Power::ZERO)
    }
}

/// Whether the watts count as unchanged from `before` to `now`.
pub(crate) fn is_still(before: Power, now: Power) -> bool {
    before.distance(now).as_f64() <= STILL_FRACTION * before.as_f64() + STILL_WATTS
}

fn differ_widely(one: Power, other: Power) -> bool {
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
            // The held watts are confirmed by a reading that is near them, or further on in the same direction.
            if !differ_widely(held, power) || (Some(held) > self.power) == (power > held) {
                self.integrate(held, None, seen, context);
            } else {
                events.push(EventKind::SpikeDropped);
            }
        }
        let is_in_known_range =
            context.is_checked && self.lowest.is_some_and(|lowest| (lowest..=self.highest).contains(&power));
        // After a release, `self.power` is only a guess, so the first reading is not compared with it.
        if self.power.is_some_and(|before| differ_widely(before, power))
            && !self.released
            && !is_in_known_range
        {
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
        // A zero would be mistaken for a wrap, and the true value after it for a whole lap.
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
        let Some(increase) = tracker.increase_unless_jumped(counter, at, expected, context.limit) else {
            self.held = Some((Held::Jump(counter.energy), at));
            return Err(impossible);
        };
        let time = at.since(tracker.changed_at).min(POWER_WINDOW);
        // The model can expect too little for a long time, since it does not see every load.
        let usual = |power| (expected + (self.highest - power) * time).max(self.highest * time);
        if self.power.is_some_and(|power| increase > usual(power) + COUNTER_SLACK) {
            self.held = Some((Held::Counter(counter.energy), at));
        } else if counter.energy == tracker.raw {
            return self.counter.insert(tracker).note_unchanged(at);
        } else {
            self.count(tracker, counter, increase, at, context, events);
        }
        Ok(())
    }

    /// Takes in the held value if `next` carries on from it. Returns false if the held value is dropped.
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
        let since_held = tracker.increase_from(raw, next, now.since(seen), limit);
        let last = self.read_at().unwrap_or(seen);
        let context = Context { expected: context.expected.map(|all| all.part(last..now, seen)), ..context };
        if held == Held::Jump(raw) {
            // Given enough time, the limit allows any jump. So believe the jump only if it implies less energy than
            // ignoring it.
            let since_last = tracker.increase_unless_jumped(next, now, expected, limit);
            let increase = since_held.filter(|&increase| since_last.is_none_or(|other| increase < other));
            return increase
                .map(|increase| self.jump(*tracker, (raw, seen), (increase, now), context, events))
                .is_some();
        }
        // A counter soon grows past any spike, so a late reading confirms nothing. Dropping the held value loses no
        // energy, because `next` includes it. The exception is a counter that wraps so quickly that every reading is
        // needed.
        if now.since(seen) > POWER_WINDOW && next.wrap.is_none_or(|wrap| wrap.ceiling.is_none()) {
            return false;
        }
        let (counter, time) = (Counter { energy: raw, ..next }, seen.since(tracker.changed_at));
        let Some(increase) = since_held.and(tracker.increase_from(tracker.raw, counter, time, limit)) else {
            events.push(EventKind::SpikeDropped);
            return false;
        };
        self.highest = self.highest.max(increase.per(time.max(POWER_WINDOW / 2)));
        self.count(*tracker, counter, increase, seen, context, events);
        true
    }
}
