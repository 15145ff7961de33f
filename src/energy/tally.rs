//! The running total of one channel, from a counter or from watts.

use std::time::Duration;

use borsh::{BorshDeserialize, BorshSerialize};

use super::counter::{CounterEvent, CounterTracker, Rejection};
use super::{Counter, Energy, Moment, Odometer, POWER_WINDOW, Power, Value};

/// The least time between the totals that are kept for working out power.
const HISTORY_SPACING: Duration = Duration::from_millis(250);

#[derive(Clone, Debug, Default, PartialEq, BorshSerialize, BorshDeserialize)]
pub struct Integrator {
    total: Energy,
    /// The highest that `total` has been.
    peak: Energy,
    /// How far `total` reaches. `None` before the first reading, and while the channel rests.
    booked: Option<Moment>,
    /// When the last good sample was taken. Earlier than `booked` once a gap has been bridged.
    seen: Moment,
    /// The total at `seen`.
    seen_total: Energy,
    power: Option<Power>,
    /// Whether a sample has been missed since `seen`.
    interrupted: bool,
    follower: Option<CounterTracker>,
    history: Vec<(Moment, Energy)>,
    /// The last value of a coarse counter, and the total at that time.
    odometer: Option<(Energy, Energy)>,
}

/// What a tally gained over a stretch of time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Increment {
    pub from: Moment,
    pub to: Moment,
    /// Negative where a measurement takes back more of an estimate than it adds.
    pub energy: Energy,
    /// When the good sample before this stretch was taken.
    pub seen: Moment,
    /// The mean power from `seen` to `to`.
    pub mean: Power,
    /// Recent power as it was known at `from`.
    pub before: Option<Power>,
    pub estimated: bool,
}

impl Integrator {
    /// Takes in a sample. The first one gives no stretch.
    pub fn record(
        &mut self,
        value: Value,
        at: Moment,
        limit: Power,
    ) -> Result<(Option<Increment>, CounterEvent), Rejection> {
        let at = at.max(self.seen);
        let mut before = self.power;
        let (total, motion, estimated) = match value {
            Value::Counter(counter) => self.count(counter, at, limit),
            Value::Watts(power, odometer) => self.integrate(power, odometer, at, limit),
        }
        .inspect_err(|_| self.interrupt())?;
        if let CounterEvent::Retreated(Some(believed)) = motion {
            // The spike marked no step's start, and says nothing of power.
            ((self.seen, self.seen_total), before) = (believed, None);
        }
        let stretch = self.book(total, at, before, estimated);
        (self.seen, self.seen_total, self.interrupted) = (at, total, false);
        Ok((stretch, motion))
    }

    fn count(
        &mut self,
        counter: Counter,
        at: Moment,
        limit: Power,
    ) -> Result<(Energy, CounterEvent, bool), Rejection> {
        let Some(follower) = &mut self.follower else {
            let total = self.total_at(at);
            self.follower = Some(CounterTracker::new(counter.energy, at, total));
            self.history = vec![(at, total)];
            return Ok((total, CounterEvent::Advanced, self.interrupted));
        };
        let (total, motion) = follower.follow(counter, at, self.power, limit)?;
        let estimated =
            matches!(motion, CounterEvent::Lapped | CounterEvent::Restarted | CounterEvent::Resumed);
        if estimated {
            self.history.clear();
        }
        if motion != CounterEvent::Unchanged {
            self.history.retain(|&(_, then)| then <= total);
            self.measure_power(at, total, limit);
        }
        Ok((total, motion, estimated))
    }

    fn measure_power(&mut self, at: Moment, total: Energy, limit: Power) {
        if let Some(newest) = self.history.iter().rposition(|&(then, _)| at.since(then) >= POWER_WINDOW) {
            let (then, total_then) = self.history[newest];
            self.power = Some((total - total_then).per(at.since(then)).min(limit));
            self.history.drain(..newest);
        }
        if self.history.last().is_none_or(|&(then, _)| at.since(then) >= HISTORY_SPACING) {
            self.history.push((at, total));
        }
    }

    fn integrate(
        &mut self,
        power: Power,
        odometer: Option<Odometer>,
        at: Moment,
        limit: Power,
    ) -> Result<(Energy, CounterEvent, bool), Rejection> {
        if !(Power::ZERO..=limit).contains(&power) {
            return Err(Rejection::Watts(power));
        }
        let elapsed = at.since(self.seen);
        let gap = self.interrupted && elapsed > POWER_WINDOW;
        let mut total = match (self.booked, self.power) {
            (Some(booked), Some(before)) if !gap => {
                self.total + (before + power).scaled(1, 2) * at.since(booked)
            }
            _ => self.total_at(at),
        };
        if let Some(Odometer { energy, resolution }) = odometer {
            if let Some((raw, total_then)) = self.odometer.filter(|_| gap) {
                let counted = total_then + (energy - raw);
                let possible = self.seen_total - resolution..=self.seen_total + limit * elapsed + resolution;
                if energy > raw && possible.contains(&counted) {
                    total = total.min(counted + resolution).max(counted - resolution).max(self.seen_total);
                }
            }
            self.odometer = Some((energy, total));
        }
        (self.power, self.follower) = (Some(power), None);
        Ok((total, CounterEvent::Advanced, gap))
    }

    fn book(
        &mut self,
        total: Energy,
        to: Moment,
        before: Option<Power>,
        estimated: bool,
    ) -> Option<Increment> {
        let (energy, seen) = (total - self.total, self.seen);
        let mean = (total - self.seen_total).per(to.since(seen)).max(Power::ZERO);
        (self.total, self.peak) = (total, self.peak.max(total));
        let from = self.booked.replace(to)?;
        Some(Increment { from, to, energy, seen, mean, before, estimated })
    }

    /// Books the time up to `until` at recent power. A counter that kept running corrects it later.
    pub fn bridge(&mut self, until: Moment) -> Option<Increment> {
        self.booked.filter(|&booked| booked < until)?;
        self.book(self.total_at(until), until, self.power, self.interrupted)
    }

    /// Notes that a sample was missed.
    pub fn interrupt(&mut self) {
        // A counter that fails in its first seconds has no proper power yet, and a rough one beats none.
        if let (None, false, Some(&(then, total))) = (self.power, self.interrupted, self.history.first()) {
            let span = self.seen.since(then);
            self.power = (span >= POWER_WINDOW / 4).then(|| (self.seen_total - total).per(span));
        }
        self.interrupted = true;
    }

    /// Stops estimating: the channel may be gone for good.
    pub fn forget_power(&mut self) {
        self.power = None;
    }

    /// Keeps the total, and forgets all else: the channel is not going to be read for a while.
    pub fn rest(&mut self) {
        *self = Self { total: self.total, peak: self.peak, seen_total: self.total, ..Self::default() };
    }

    /// The total, carried forward or back to `moment` at recent power.
    pub fn total_at(&self, moment: Moment) -> Energy {
        self.total + self.power.unwrap_or_default().between(self.booked.unwrap_or(moment), moment)
    }

    /// A total that never falls.
    pub fn peak(&self) -> Energy {
        self.peak
    }

    pub fn booked(&self) -> Option<Moment> {
        self.booked
    }

    pub fn seen(&self) -> Moment {
        self.seen
    }

    pub fn power(&self) -> Option<Power> {
        self.power
    }

    pub fn is_counter(&self) -> bool {
        self.follower.is_some()
    }
}

#[cfg(test)]
mod tests;
