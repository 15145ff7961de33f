//! The node's energy in any recent span, from the active meter and the fast ones.
//!
//! Figures here are not yet calibrated.

pub mod basis;
pub mod comparison;
pub mod model;
pub mod plateau;

use std::time::Duration;

use self::basis::Basis;
use self::comparison::FastPower;
use self::model::{Finding, Model, Observation};
use super::meters::channel::Channel;
use super::meters::{self, MeterState};
use super::{Energy, FRESH, Fraction, Moment, Power, Status};

/// The model takes an observation of each side at most this often, so that ticks do not show as noise.
const OBSERVE_EVERY: Duration = Duration::from_millis(900);
/// The first comes sooner, so that a step right after slurmd's start has a model.
const FIRST_OBSERVATION: Duration = Duration::from_millis(150);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    pub basis: Basis,
    pub model: Model,
}

fn named<'a>(
    meters: &'a [MeterState],
    names: impl IntoIterator<Item = &'a String>,
) -> impl Iterator<Item = &'a MeterState> {
    names.into_iter().filter_map(|name| meters::find(meters, name))
}

/// The counted channels of the meters with these names.
pub fn channels<'a>(
    meters: &'a [MeterState],
    names: impl IntoIterator<Item = &'a String>,
) -> impl Iterator<Item = &'a Channel> {
    named(meters, names).flat_map(MeterState::counted)
}

fn total_of(meters: &[MeterState], names: &[String], at: Moment) -> Energy {
    named(meters, names).map(|meter| meter.total_at(at)).sum()
}

impl Node {
    pub fn meter<'a>(&self, meters: &'a [MeterState]) -> Option<&'a MeterState> {
        meters::find(meters, self.basis.meter.as_ref()?)
    }

    /// The node's energy from `from` to `to`. `rest` is the energy of the model's level in that time.
    pub fn energy(&self, meters: &[MeterState], from: Moment, to: Moment, rest: Energy) -> Energy {
        let measured = self.measured_total(meters, to) - self.measured_total(meters, from);
        if self.basis.modelled {
            measured + (self.shape(meters, from, to) + rest).max(Energy::ZERO)
        } else {
            measured
        }
    }

    /// The part of the node's total that follows from the meters alone. A reading that ends a gap changes it
    /// for all of that gap.
    pub fn measured_total(&self, meters: &[MeterState], at: Moment) -> Energy {
        let own = self
            .meter(meters)
            .filter(|_| !self.basis.modelled)
            .map(|meter| self.meter_total(meters, meter, at));
        own.unwrap_or_default() + total_of(meters, &self.basis.added, at)
    }

    /// A counter fixes the total at each of its readings. The model gives the course between and after them.
    pub fn meter_total(&self, meters: &[MeterState], meter: &MeterState, at: Moment) -> Energy {
        let is_shaped = meter.is_counter() && !self.basis.covered.is_empty();
        let shaped = meter.counted().next().filter(|_| is_shaped).zip(self.model.level);
        match shaped.map(|(channel, _)| channel.history.around(at)) {
            Some((Some(from), Some(to))) => {
                let steady = self.shape(meters, from.at, to.at).part(from.at..to.at, at);
                meter.total_at(at) + self.shape(meters, from.at, at) - steady
            }
            Some((Some(last), None)) => {
                let estimate = self.shape(meters, last.at, at)
                    + self.model.rest.max(self.least_rest()) * at.since(last.at);
                meter.total_at(last.at) + estimate.max(Energy::ZERO)
            }
            _ => meter.total_at(at),
        }
    }

    /// The model's level may be below zero only once it trusts the meter that far.
    fn least_rest(&self) -> Power {
        self.model.level.unwrap_or_default().min(Power::ZERO)
    }

    fn shape(&self, meters: &[MeterState], from: Moment, to: Moment) -> Energy {
        (total_of(meters, &self.basis.covered, to) - total_of(meters, &self.basis.covered, from))
            .times(self.model.gain())
    }

    /// The part of `energy`, which the node used from `from` to `to`, that bridges a gap.
    pub fn estimated(&self, meters: &[MeterState], from: Moment, to: Moment, energy: Energy) -> Energy {
        let part = |channel: &Channel| Fraction::of_time(channel.estimated_time(from, to), to.since(from));
        let (mut added, mut estimated) = (Energy::ZERO, Energy::ZERO);
        for channel in channels(meters, &self.basis.added) {
            let gain = channel.total_at(to) - channel.total_at(from);
            (added, estimated) = (added + gain, estimated + gain * part(channel));
        }
        let own = channels(meters, &self.basis.meter).map(part).max().unwrap_or(Fraction::ONE);
        (estimated + (energy - added) * own).max(Energy::ZERO)
    }

    /// The node's recent power, also where that is only an estimate.
    pub fn power(&self, meters: &[MeterState], now: Moment) -> Option<Power> {
        let sum = |names| {
            named(meters, names).filter_map(|meter| meter.power(now)).reduce(|sum, power| sum + power)
        };
        let (meter, added) = (self.meter(meters), sum(&self.basis.added));
        let is_silent = meter.is_some_and(|meter| meter.is_counter() && meter.health.fault.is_some());
        let own = match sum(&self.basis.covered).zip(self.model.level) {
            Some((fast, level)) if self.basis.modelled || is_silent => {
                (fast.times(self.model.gain()) + level).max(Power::ZERO)
            }
            _ if meter.is_none() => {
                return named(meters, &self.basis.active)
                    .all(|meter| meter.power(now).is_some())
                    .then_some(added?);
            }
            _ => meter?.power(now)?,
        };
        Some(own + added.unwrap_or_default())
    }

    /// Lets the model see the readings that have come since it last looked.
    pub fn observe(&mut self, meters: &[MeterState]) -> Option<Finding> {
        let (meter, fast) = (self.meter(meters), || channels(meters, &self.basis.fast));
        let with_gpus = self.basis.fast == self.basis.covered;
        let being_read = || fast().filter(|channel| !channel.released && channel.lost_at.is_none());
        let to = being_read().filter_map(Channel::read_at).min().or_else(|| meter?.health.last_good)?;
        let from = match &self.model.fast {
            Some(trend) => trend.plateau.until,
            None => (to - OBSERVE_EVERY)
                .max(fast().filter_map(|channel| Some(channel.history.points.first()?.at)).max()?),
        };
        if to.since(from) >= if self.model.fast.is_some() { OBSERVE_EVERY } else { FIRST_OBSERVATION } {
            let power = |of_gpus: bool| {
                let kind = named(meters, &self.basis.fast).filter(|meter| meter.is_gpu() == of_gpus);
                kind.map(|meter| meter.total_at(to) - meter.total_at(from))
                    .sum::<Energy>()
                    .per(to.since(from))
            };
            self.model.observe_fast(to, FastPower { cpu: power(false), gpus: power(true) }, with_gpus);
        }

        let meter = meter.filter(|meter| meter.health.status() == Status::Present)?;
        let at = meter.counted().filter_map(Channel::read_at).min()?;
        let previous = self.compared_at();
        if at > self.model.fast.as_ref()?.plateau.until + 2 * FRESH
            || previous.is_some_and(|then| at < then + OBSERVE_EVERY)
        {
            return None;
        }
        let is_whole =
            |&then: &Moment| meter.counted().all(|channel| channel.estimated_time(then, at) < OBSERVE_EVERY);
        let energies = previous.filter(is_whole).map(|then| {
            let covered = |at| total_of(meters, &self.basis.covered, at);
            (meter.total_at(at) - meter.total_at(then), covered(at) - covered(then))
        });
        let tick = meter.counted().filter_map(|channel| Some(2 * channel.counter.as_ref()?.tick)).max();
        let (window, complete) =
            (meter.window.or(tick).unwrap_or_default(), fast().all(|channel| !channel.released));
        self.model
            .observe_meter(Observation { at, power: meter.power(at)?, energies, window, complete }, with_gpus)
    }

    fn compared_at(&self) -> Option<Moment> {
        self.model.comparison.as_ref().map(|comparison| comparison.meter.until)
    }

    /// The times before `settled` for which the meters' totals are still needed.
    pub fn times_to_keep(&self, meters: &[MeterState], settled: Moment) -> Vec<Moment> {
        let readings = channels(meters, &self.basis.meter)
            .filter_map(|channel| Some(channel.history.around(settled).0?.at));
        readings
            .chain(self.compared_at())
            .chain(self.model.fast.as_ref().map(|trend| trend.plateau.until))
            .collect()
    }
}
