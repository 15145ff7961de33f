//! Holds back a value that does not fit a channel's course, until the next one confirms it.

use super::channel::{Channel, Context};
use super::counter::Rejection;
use crate::energy::{Counter, Energy, EventKind, Moment, POWER_WINDOW, Power, Value};

/// A counter may gain this much more than expected, and watts may change by this much, without a second reading.
const COUNTER_SLACK: Energy = Energy::from_whole(300);
const WATTS_SLACK: Power = Power::from_whole(100);
/// Watts may also change by this part of the lower value, as a load does from one second to the next.
const USUAL_SWING: f64 = 0.5;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Held {
    pub at: Moment,
    /// A counter's value, or else watts.
    pub energy: Option<Energy>,
    pub power: Power,
    /// Whether the counter cannot have counted up to it, so that it is wrong or the counter has jumped.
    pub is_jump: bool,
}

fn differ(one: Power, other: Power) -> bool {
    one.distance(other) > one.min(other).times(USUAL_SWING) + WATTS_SLACK
}

impl Channel {
    /// Returns the held value if `value` confirms it, and drops it otherwise.
    pub(super) fn confirm(
        &mut self,
        value: Value,
        at: Moment,
        context: Context<'_>,
        events: &mut Vec<EventKind>,
    ) -> Result<Option<Held>, Rejection> {
        let Some(held) = self.held else { return Ok(None) };
        let is_confirmed = match (value, self.counter.as_ref().zip(held.energy)) {
            (Value::Counter(counter), Some((tracker, raw))) if held.is_jump => {
                if counter.energy == raw {
                    return Err(Rejection::Jump { from: tracker.raw, to: raw });
                }
                // In time any jump becomes possible, so prefer the course that implies less energy.
                let other = tracker.gained(counter, at, self.expected(at, context), context.limit);
                let gain = tracker.gain(raw, counter, at.since(held.at), context.limit);
                gain.is_some_and(|gain| other.is_none_or(|other| gain < other))
            }
            (Value::Counter(counter), Some((tracker, raw))) => {
                // Much later, even a spike would be below the counter. This reading has the held one's energy
                // too, unless the counter wraps so quickly that no reading can be spared.
                if at.since(held.at) > POWER_WINDOW && counter.wrap.is_none_or(|wrap| wrap.ceiling.is_none())
                {
                    self.held = None;
                    return Ok(None);
                }
                tracker.gain(raw, counter, at.since(held.at), context.limit).is_some()
            }
            // Watts are confirmed by a reading that is near them, or further on in the same direction.
            (Value::Watts(power, _), None) if held.energy.is_none() => {
                !differ(held.power, power) || (Some(held.power) > self.power) == (power > held.power)
            }
            _ => false,
        };
        events.extend((!is_confirmed && !held.is_jump).then_some(EventKind::SpikeDropped));
        Ok(self.held.take().filter(|_| is_confirmed))
    }

    /// What to hold, if `value` needs a second reading.
    pub(super) fn outlier(&self, value: Value, at: Moment, context: Context<'_>) -> Option<Held> {
        match value {
            Value::Counter(counter) => self.counter_outlier(counter, at, context),
            Value::Watts(power, _) => {
                let is_known = context.is_checked
                    && self.lowest.is_some_and(|lowest| (lowest..=self.highest).contains(&power));
                // The first reading after a release has only a guess to be held against.
                (differ(self.power?, power) && !self.released && !is_known).then_some(Held {
                    at,
                    power,
                    ..Held::default()
                })
            }
        }
    }

    fn counter_outlier(&self, counter: Counter, at: Moment, context: Context<'_>) -> Option<Held> {
        let (tracker, expected) = (self.counter.as_ref()?, self.expected(at, context));
        let held = Held { at, energy: Some(counter.energy), ..Held::default() };
        let Some(gain) = tracker.gained(counter, at, expected, context.limit) else {
            return Some(Held { is_jump: true, ..held });
        };
        let burst = (self.highest - self.power?) * at.since(tracker.changed_at).min(POWER_WINDOW);
        (gain > expected + burst + COUNTER_SLACK).then_some(held)
    }
}
