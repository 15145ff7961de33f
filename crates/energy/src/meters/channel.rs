//! One channel of a meter, such as a RAPL zone or a GPU. Keeps its running total, from a counter or from watts.

use std::time::Duration;

use super::counter::{CounterEvent, CounterTracker, Rejection};
use super::history::History;
use super::outliers::Held;
use crate::{Counter, Energy, EventKind, FRESH, Moment, Odometer, Part, Power, Value};

/// A restarted counter's value is believed as the energy of its gap only if it implies at most this many times the
/// recent power.
const MOST_POWER_FACTOR: f64 = 10.0;
/// A GPU that is released at more than this many times its lowest power has not yet returned to idle.
const LOADED_FACTOR: f64 = 1.5;
/// A counter that falls may have restarted if its new value is at most this many times the energy of one interval
/// between readings. A counter that falls back from a confirmed spike shows the energy of at least three intervals.
const RESTART_MARGIN: i64 = 2;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Channel {
    pub key: String,
    pub part: Part,
    /// Whether the channel adds to its meter's total.
    pub counted: bool,
    pub history: History,
    /// Recent power, and the lowest and the highest that it has been.
    pub power: Option<Power>,
    pub lowest: Option<Power>,
    pub highest: Power,
    /// `None` for a channel that gives watts.
    pub counter: Option<CounterTracker>,
    /// A surprising value that waits for the next reading to confirm it, and when it was read.
    pub held: Option<(Held, Moment)>,
    /// The last value of the [`Odometer`], and the channel's total at that time.
    pub odometer: Option<(Energy, Energy)>,
    /// The time of the first failed sample since the last good one.
    pub missing_since: Option<Moment>,
    /// When the estimate of a missing channel ends. `None` if it has no limit.
    pub lost_at: Option<Moment>,
    /// Whether the channel is left unread on purpose, as a GPU is on an empty node.
    pub released: bool,
    /// The highest total that the channel has had.
    pub shown: Energy,
    /// Set while the node's total depends on this channel.
    pub booked: Option<Booked>,
}

/// What the accounts were charged for a channel. Later readings are compared with it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Booked {
    /// The channel's total at the end of the settled time, according to the charges.
    pub total: Energy,
    /// The time of the last reading that the charges are based on.
    pub since: Moment,
    /// The part of the charges that was estimated since that reading.
    pub estimated: Energy,
    /// For the node's counter: whether the GPUs were added to it.
    pub without_gpus: bool,
}

/// What a channel needs to know from the ledger to take in a sample.
#[derive(Clone, Copy, Default)]
pub struct Context<'a> {
    pub limit: Power,
    /// The recent starts and ends of steps.
    pub edges: &'a [Moment],
    /// Since when running steps have needed energy. Used only for the channel's first sample.
    pub needed_since: Option<Moment>,
    /// The model's estimate of this channel's energy since its last point, if there is a model.
    pub expected: Option<Energy>,
    /// Whether the estimator checks this channel's watts. If so, watts in the range seen so far need no second reading.
    pub is_checked: bool,
}

impl Channel {
    /// Takes in a sample, and adds any events for the log to `events`.
    pub fn record(
        &mut self,
        value: Value,
        at: Moment,
        context: Context<'_>,
        events: &mut Vec<EventKind>,
    ) -> Result<(), Rejection> {
        let at = at.max(self.read_at().unwrap_or(at));
        match value {
            Value::Counter(counter) => self.check_counter(counter, at, context, events)?,
            Value::Watts(power, odometer) => self.check_watts(power, odometer, at, context, events)?,
        }
        if let Some(power) = self.power {
            (self.lowest, self.highest) =
                (Some(self.lowest.unwrap_or(power).min(power)), self.highest.max(power));
        }
        if self.held.is_none() {
            (self.missing_since, self.lost_at, self.released) = (None, None, false);
        }
        self.shown = self.shown.max(self.history.total_at(at));
        Ok(())
    }

    /// Adds the counter's `increase` since the value in `tracker`.
    pub(super) fn count(
        &mut self,
        mut tracker: CounterTracker,
        counter: Counter,
        increase: Energy,
        at: Moment,
        context: Context<'_>,
        events: &mut Vec<EventKind>,
    ) {
        let (increase, event) = tracker.advance(increase, counter, at, self.expected(at, context));
        let estimated = matches!(event, Some(CounterEvent::Lapped | CounterEvent::Resumed));
        // A coarse counter cannot tell when within a tick its energy was used, so it is not split at the steps' edges.
        let edges = if tracker.is_coarse() { &[] } else { context.edges };
        self.history.add(tracker.changed_at, increase, estimated, edges, self.power_before());
        events.extend(event.map(EventKind::Counter));
        self.update_power(context.limit);
        self.counter = Some(tracker);
    }

    /// Follows a counter that jumped from the value in `tracker` to the value `to`, and had counted `since_jump` more
    /// by `now`.
    pub(super) fn jump(
        &mut self,
        tracker: CounterTracker,
        (to, at): (Energy, Moment),
        (since_jump, now): (Energy, Moment),
        context: Context<'_>,
        events: &mut Vec<EventKind>,
    ) {
        let may_be_spike = to < tracker.raw
            && !self.released
            && !self.may_have_restarted(to, at, since_jump.per(now.since(at)));
        if may_be_spike && self.history.take_back(now, tracker.raw - to - since_jump) {
            self.update_power(context.limit);
            self.counter = Some(tracker.restarted(to + since_jump, now));
            return events.push(EventKind::Counter(CounterEvent::Retreated));
        }
        // If the counter restarted from zero, its value is a lower limit for the energy of the gap. A value far above
        // what recent power explains proves nothing, because the counter may have restarted elsewhere.
        let believable =
            self.power.map_or(context.limit, |power| power.times(MOST_POWER_FACTOR).min(context.limit));
        let least = if to <= believable * at.since(self.read_at().unwrap_or(at)) { to } else { Energy::ZERO };
        self.history.add(at, self.expected(at, context).max(least), true, context.edges, self.power_before());
        self.counter = Some(tracker.restarted(to, at));
        // A GPU's counter restarts with its driver, which is usual on an empty node.
        events.extend((!self.released).then_some(EventKind::Counter(CounterEvent::Restarted)));
    }

    fn update_power(&mut self, limit: Power) {
        self.power = self.history.power().map(|power| power.min(limit)).or(self.power);
    }

    /// A lower estimate of the channel's power since its last reading.
    fn power_before(&self) -> Option<Power> {
        if self.released { self.lowest } else { self.power }
    }

    /// Whether the counter can have counted from zero to `raw` between its last reading and `seen`. This is judged by
    /// the power `after` the jump, because recent power includes the spike if there was one.
    fn may_have_restarted(&self, raw: Energy, seen: Moment, after: Power) -> bool {
        let power = after.max(self.lowest.unwrap_or_default()).scaled(RESTART_MARGIN, 1);
        raw <= power * seen.since(self.read_at().unwrap_or(seen))
    }

    /// Adds the energy since the last reading to a channel that gives watts.
    pub(super) fn integrate(
        &mut self,
        power: Power,
        odometer: Option<Odometer>,
        at: Moment,
        context: Context<'_>,
    ) {
        let had_gap = self.missing_since.take().is_some();
        let Some((last, last_power)) = self.history.last().zip(self.power) else {
            self.history.begin(context.needed_since.map_or(at, |since| since.min(at)), self.shown, None);
            self.history.push(at, power * at.since(context.needed_since.unwrap_or(at)), true, false);
            self.odometer = odometer.map(|odometer| (odometer.energy, self.history.total_at(at)));
            (self.power, self.counter) = (Some(power), None);
            return;
        };
        // Watts cannot revise an edge that a counter left open, so the estimate for that edge becomes final.
        self.history.open_edge = None;
        // The load most likely changed at a step's edge, if one lies between the readings.
        let edges = context.edges.iter().copied().filter(|&edge| last.at + FRESH < edge && edge + FRESH < at);
        let changed_at = edges.max().unwrap_or(if self.released || self.lost_at.is_some() {
            at
        } else {
            last.at + at.since(last.at) / 2
        });
        let mut before_change = self.total_at(changed_at) - last.total;
        let mut after_change = power * at.since(changed_at);
        // The odometer limits the estimate of a gap.
        if let Some((Odometer { energy, resolution }, (raw, total_then))) =
            odometer.zip(self.odometer).filter(|_| had_gap)
        {
            let (counted, sum) = (total_then + (energy - raw) - last.total, before_change + after_change);
            if energy > raw
                && counted + resolution >= Energy::ZERO
                && counted <= context.limit * at.since(last.at) + resolution
            {
                let bounded = sum.min(counted + resolution).max(counted - resolution);
                before_change = bounded * before_change.of(sum);
                after_change = bounded - before_change;
            }
        }
        if last_power != power || had_gap {
            self.history.push(changed_at, before_change, had_gap, true);
            before_change = Energy::ZERO;
        }
        self.history.push(at, before_change + after_change, had_gap, false);
        self.odometer =
            odometer.map(|odometer| (odometer.energy, self.history.total_at(at))).or(self.odometer);
        (self.power, self.counter) = (Some(power), None);
    }

    /// Takes in a counter's first value. If the channel gave watts so far, its history is carried on to `at`.
    pub(super) fn begin_counter(&mut self, raw: Energy, at: Moment, context: Context<'_>) {
        self.counter = Some(CounterTracker::new(raw, at));
        match self.history.last() {
            Some(_) => self.history.push(at, self.expected(at, context), self.missing_since.is_some(), false),
            None => self.history.begin(at, self.shown, context.needed_since),
        }
    }

    /// The estimated energy from the last point to `at`: by the model, or else at recent power.
    pub(super) fn expected(&self, at: Moment, context: Context<'_>) -> Energy {
        context.expected.unwrap_or_else(|| self.total_at(at) - self.history.total_at(at)).max(Energy::ZERO)
    }

    /// The total at `moment`. After the last reading it is carried forward at recent power.
    pub fn total_at(&self, moment: Moment) -> Energy {
        self.carried_to(moment, self.lost_at)
    }

    /// Like `total_at`, but the estimate stops at `end`.
    pub(crate) fn carried_to(&self, moment: Moment, end: Option<Moment>) -> Energy {
        let Some(last) = self.history.last() else { return self.shown };
        let until = end.map_or(moment, |end| moment.min(end));
        self.history.total_at(moment) + self.power.unwrap_or_default() * until.since(last.at)
    }

    pub(crate) fn estimated_time(&self, from: Moment, to: Moment) -> Duration {
        self.history.estimated_time(from, to, self.missing_since.is_some())
    }

    /// The time of the last point in the history.
    pub fn read_at(&self) -> Option<Moment> {
        self.history.last().map(|point| point.at)
    }

    pub(crate) fn is_lost(&self, now: Moment) -> bool {
        self.lost_at.is_some_and(|lost| lost <= now)
    }

    pub fn power_at(&self, now: Moment) -> Option<Power> {
        self.power.filter(|_| !self.is_lost(now))
    }

    /// Whether this counter is too new to have a power, so that its total at `moment` needs another reading.
    pub fn awaits_tick(&self, moment: Moment) -> bool {
        self.power.is_none()
            && self.counter.as_ref().is_some_and(|counter| !counter.stands_still())
            && !self.history.reaches(moment)
    }

    /// Whether a surprising value should be read again at once. A jump counts as a failure instead, so that a counter
    /// which stays wrong is not read at the highest rate.
    pub fn awaits_confirmation(&self) -> bool {
        self.held.is_some_and(|(held, _)| !matches!(held, Held::Jump(_)))
    }

    /// Notes that the channel is left unread while it is idle. It is estimated at its idle power meanwhile.
    pub(crate) fn release(&mut self) {
        let is_loaded =
            self.power.zip(self.lowest).is_some_and(|(power, lowest)| power > lowest.times(LOADED_FACTOR));
        if is_loaded && self.lost_at.is_none() {
            self.power = self.lowest;
        }
        self.released = true;
    }

    /// Keeps the total, and forgets the readings: the channel is not going to be read for a while.
    pub fn deactivate(&mut self) {
        let (key, part) = (std::mem::take(&mut self.key), std::mem::take(&mut self.part));
        *self = Self { key, part, counted: self.counted, shown: self.shown, ..Self::default() };
    }
}

#[cfg(test)]
mod tests;
