//! One figure of a meter, such as a RAPL zone or a GPU: its running total, from a counter or from watts.

use std::time::Duration;

use super::counter::{CounterEvent, CounterTracker, Rejection};
use super::history::History;
use super::outliers::Held;
use crate::energy::{Counter, Energy, EventKind, FRESH, Moment, Odometer, Part, Power, Value};

/// A restarted counter shows what its gap used only if that is at most this many times recent power.
const MOST_RISE: f64 = 10.0;
/// A GPU that is released at more than this many times its lowest power has not come down from its work yet.
const LOADED: f64 = 1.5;
/// A restarted counter may show this many times the energy that is expected of one interval between readings. One
/// that returns from a confirmed spike shows that of three intervals at least.
const RESTART_MARGIN: i64 = 2;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Channel {
    pub key: String,
    pub part: Part,
    /// Whether it adds to its meter's total.
    pub counted: bool,
    pub history: History,
    /// Recent power, and the lowest and the highest that it has been.
    pub power: Option<Power>,
    pub lowest: Option<Power>,
    pub highest: Power,
    /// `None` for a channel that gives watts.
    pub counter: Option<CounterTracker>,
    /// A value that waits for the next reading.
    pub held: Option<(Held, Moment)>,
    /// The last value of a counter that is too coarse for steps, and the total at that time.
    pub odometer: Option<(Energy, Energy)>,
    /// When it was first found without a good sample, if it has had none since.
    pub missing_since: Option<Moment>,
    /// When the estimate of a missing channel ends, if it does.
    pub lost_at: Option<Moment>,
    /// Whether it is left unread on purpose, as a GPU is on an empty node.
    pub released: bool,
    /// The highest total that it has had.
    pub shown: Energy,
    /// Set while the node's total rests on it.
    pub booked: Option<Booked>,
}

/// What the accounts were charged for a channel. A later reading is held against it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Booked {
    /// Where the channel's total would stand, by those charges, at the end of the settled time.
    pub total: Energy,
    /// The last reading that they rest on, and the part of them that was estimated since.
    pub since: Moment,
    pub estimated: Energy,
    /// For the node's counter: whether the GPUs were added to it.
    pub without_gpus: bool,
}

/// What a channel needs to know of the ledger to take in a sample.
#[derive(Clone, Copy, Default)]
pub struct Context<'a> {
    pub limit: Power,
    /// The recent starts and ends of steps.
    pub edges: &'a [Moment],
    /// Since when running steps need a figure, in case this is the channel's first sample.
    pub needed_since: Option<Moment>,
    /// The model's estimate of this channel's energy since its last point, where it has one.
    pub expected: Option<Energy>,
    /// Whether the estimator checks this channel's watts, so that those which it has shown before are no surprise.
    pub is_checked: bool,
}

impl Channel {
    /// Takes in a sample, and adds what is worth telling to `events`.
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

    /// Adds the `gain` that took the counter from `tracker` to its new value.
    pub(super) fn count(
        &mut self,
        mut tracker: CounterTracker,
        counter: Counter,
        gain: Energy,
        at: Moment,
        context: Context<'_>,
        events: &mut Vec<EventKind>,
    ) {
        let (gain, event) = tracker.advance(gain, counter, at, self.expected(at, context));
        let estimated = matches!(event, Some(CounterEvent::Lapped | CounterEvent::Resumed));
        // Where within a coarse counter's tick its energy was used is unknown, edge or no edge.
        let edges = if tracker.is_coarse() { &[] } else { context.edges };
        self.history.add(tracker.changed_at, gain, estimated, edges, self.power_before());
        events.extend(event.map(EventKind::Counter));
        self.update_power(context.limit);
        self.counter = Some(tracker);
    }

    /// Follows a counter that jumped from `tracker` to the value `to`, and had gained `since` by `now`.
    pub(super) fn jump(
        &mut self,
        tracker: CounterTracker,
        (to, at): (Energy, Moment),
        (since, now): (Energy, Moment),
        context: Context<'_>,
        events: &mut Vec<EventKind>,
    ) {
        let may_be_spike =
            to < tracker.raw && !self.released && !self.may_have_restarted(to, at, since.per(now.since(at)));
        if may_be_spike && self.history.take_back(now, tracker.raw - to - since) {
            self.update_power(context.limit);
            self.counter = Some(tracker.restarted(to + since, now));
            return events.push(EventKind::Counter(CounterEvent::Retreated));
        }
        // A counter that began again from zero shows the least that the gap can have used. One that
        // began elsewhere, or that shows far more than recent power explains, proves nothing.
        let believable = self.power.map_or(context.limit, |power| power.times(MOST_RISE).min(context.limit));
        let least = if to <= believable * at.since(self.read_at().unwrap_or(at)) { to } else { Energy::ZERO };
        self.history.add(at, self.expected(at, context).max(least), true, context.edges, self.power_before());
        self.counter = Some(tracker.restarted(to, at));
        // A GPU's counter restarts with its driver, which is usual on an empty node.
        events.extend((!self.released).then_some(EventKind::Counter(CounterEvent::Restarted)));
    }

    fn update_power(&mut self, limit: Power) {
        self.power = self.history.power().map(|power| power.min(limit)).or(self.power);
    }

    /// The least that the channel is believed to have drawn since its last reading.
    fn power_before(&self) -> Option<Power> {
        if self.released { self.lowest } else { self.power }
    }

    /// Whether the counter can have counted from zero to `raw` between its last reading and `seen`, given the power
    /// that followed. Recent power is no guide, since it includes the spike if there was one.
    fn may_have_restarted(&self, raw: Energy, seen: Moment, after: Power) -> bool {
        let power = after.max(self.lowest.unwrap_or_default()).scaled(RESTART_MARGIN, 1);
        raw <= power * seen.since(self.read_at().unwrap_or(seen))
    }

    pub(super) fn integrate(
        &mut self,
        power: Power,
        odometer: Option<Odometer>,
        at: Moment,
        context: Context<'_>,
    ) {
        let gap = self.missing_since.take().is_some();
        let Some((last, before)) = self.history.last().zip(self.power) else {
            self.history.begin(context.needed_since.map_or(at, |since| since.min(at)), self.shown, None);
            self.history.push(at, power * at.since(context.needed_since.unwrap_or(at)), true, false);
            self.odometer = odometer.map(|odometer| (odometer.energy, self.history.total_at(at)));
            (self.power, self.counter) = (Some(power), None);
            return;
        };
        // Watts cannot revise an edge that a counter left open, so its estimate stands.
        self.history.open_edge = None;
        // The load most likely changed at a step's edge, if one lies between the readings.
        let edges = context.edges.iter().copied().filter(|&edge| last.at + FRESH < edge && edge + FRESH < at);
        let change = edges.max().unwrap_or(if self.released || self.lost_at.is_some() {
            at
        } else {
            last.at + at.since(last.at) / 2
        });
        let mut gains = [self.total_at(change) - last.total, power * at.since(change)];
        if let Some((Odometer { energy, resolution }, (raw, total_then))) =
            odometer.zip(self.odometer).filter(|_| gap)
        {
            let (counted, sum) = (total_then + (energy - raw) - last.total, gains[0] + gains[1]);
            if energy > raw
                && counted + resolution >= Energy::ZERO
                && counted <= context.limit * at.since(last.at) + resolution
            {
                let bounded = sum.min(counted + resolution).max(counted - resolution);
                gains = [bounded * gains[0].of(sum), bounded - bounded * gains[0].of(sum)];
            }
        }
        if before != power || gap {
            self.history.push(change, gains[0], gap, true);
            gains[0] = Energy::ZERO;
        }
        self.history.push(at, gains[0] + gains[1], gap, false);
        self.odometer =
            odometer.map(|odometer| (odometer.energy, self.history.total_at(at))).or(self.odometer);
        (self.power, self.counter) = (Some(power), None);
    }

    /// Starts the history, or carries it on to `at` if the channel gave watts so far.
    pub(super) fn begin_counter(&mut self, raw: Energy, at: Moment, context: Context<'_>) {
        self.counter = Some(CounterTracker::new(raw, at));
        match self.history.last() {
            Some(_) => self.history.push(at, self.expected(at, context), self.missing_since.is_some(), false),
            None => self.history.begin(at, self.shown, context.needed_since),
        }
    }

    pub(super) fn expected(&self, at: Moment, context: Context<'_>) -> Energy {
        context.expected.unwrap_or_else(|| self.total_at(at) - self.history.total_at(at)).max(Energy::ZERO)
    }

    /// The total at `moment`. After the last reading it is carried forward at recent power.
    pub fn total_at(&self, moment: Moment) -> Energy {
        self.carried_to(moment, self.lost_at)
    }

    /// The same, if that estimate stops at `end`.
    pub fn carried_to(&self, moment: Moment, end: Option<Moment>) -> Energy {
        let Some(last) = self.history.last() else { return self.shown };
        let until = end.map_or(moment, |end| moment.min(end));
        self.history.total_at(moment) + self.power.unwrap_or_default() * until.since(last.at)
    }

    pub fn estimated_time(&self, from: Moment, to: Moment) -> Duration {
        self.history.estimated_time(from, to, self.missing_since.is_some())
    }

    /// How far the readings reach.
    pub fn read_at(&self) -> Option<Moment> {
        self.history.last().map(|point| point.at)
    }

    pub fn is_lost(&self, now: Moment) -> bool {
        self.lost_at.is_some_and(|lost| lost <= now)
    }

    pub fn power_at(&self, now: Moment) -> Option<Power> {
        self.power.filter(|_| !self.is_lost(now))
    }

    /// Whether this is a counter too new to have a power, whose total at `moment` takes another reading to tell.
    pub fn awaits_tick(&self, moment: Moment) -> bool {
        self.power.is_none()
            && self.counter.as_ref().is_some_and(|counter| !counter.stands_still())
            && !self.history.reaches(moment)
    }

    /// A jump counts as a failure instead, so that a counter which stays wrong is not asked at the highest rate.
    pub fn awaits_confirmation(&self) -> bool {
        self.held.is_some_and(|(held, _)| !matches!(held, Held::Jump(_)))
    }

    /// Notes that the channel is left unread while it is idle. It is estimated at its idle power meanwhile.
    pub fn release(&mut self) {
        let is_loaded =
            self.power.zip(self.lowest).is_some_and(|(power, lowest)| power > lowest.times(LOADED));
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
