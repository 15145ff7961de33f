//! The node's energy in any recent span, from the active meter and the fast ones.
//!
//! `EnergyCalibration` is not applied here.

pub mod basis;
pub(crate) mod verdicts;

use self::basis::Basis;
use super::estimator::learned::Learned;
use super::meters::channel::Channel;
use super::meters::{self, MeterState};
use super::{Energy, Fraction, Moment, Power};
use crate::model::{Model, Parts};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    pub basis: Basis,
    /// The model as of now. `None` until the node's meter has been compared with the fast ones.
    pub model: Option<Model>,
    pub learned: Learned,
}

fn named<'a>(
    meters: &'a [MeterState],
    names: impl IntoIterator<Item = &'a String>,
) -> impl Iterator<Item = &'a MeterState> {
    names.into_iter().filter_map(|name| meters::find(meters, name))
}

/// The counted channels of the meters with these names.
pub(crate) fn channels<'a>(
    meters: &'a [MeterState],
    names: impl IntoIterator<Item = &'a String>,
) -> impl Iterator<Item = &'a Channel> {
    named(meters, names).flat_map(MeterState::counted)
}

impl Node {
    pub fn meter<'a>(&self, meters: &'a [MeterState]) -> Option<&'a MeterState> {
        meters::find(meters, self.basis.meter.as_ref()?)
    }

    /// The model, if there are fast meters to apply it to.
    pub(crate) fn usable_model(&self) -> Option<Model> {
        self.model.filter(|_| !self.basis.fast.is_empty())
    }

    /// Sums the fast meters' watts. `power` gets each channel, and the time at which its estimate ends. The estimate of
    /// a lost GPU does not end while the node has a meter, because that meter shows the estimate's error.
    fn sum_fast(&self, meters: &[MeterState], power: impl Fn(&Channel, Option<Moment>) -> Power) -> Parts {
        named(meters, &self.basis.fast).fold(Parts::default(), |sum, meter| {
            let estimate_may_end = !meter.is_gpu() || self.basis.meter.is_none();
            let powers =
                meter.counted().map(|channel| power(channel, channel.lost_at.filter(|_| estimate_may_end)));
            let watts = powers.sum::<Power>().as_f64();
            if meter.is_gpu() {
                Parts { gpus: sum.gpus + watts, ..sum }
            } else {
                Parts { cpu: sum.cpu + watts, ..sum }
            }
        })
    }

    /// The fast meters' mean watts from `from` to `to`.
    pub fn load(&self, meters: &[MeterState], from: Moment, to: Moment) -> Parts {
        self.sum_fast(meters, |channel, end| {
            (channel.carried_to(to, end) - channel.carried_to(from, end)).per(to.since(from))
        })
    }

    /// The gains that give a lower limit for the node's power.
    pub(crate) fn least(&self, meters: &[MeterState]) -> Parts {
        verdicts::least(&self.learned, !self.basis.gpus_added && self.has_fast(meters, true))
    }

    /// Whether there is a fast meter of the GPUs, or of the processors if `of_gpus` is false.
    pub(crate) fn has_fast(&self, meters: &[MeterState], of_gpus: bool) -> bool {
        named(meters, &self.basis.fast).any(|meter| meter.is_gpu() == of_gpus)
    }

    /// The energy that `model` gives from `from` to `to`.
    fn modelled(&self, meters: &[MeterState], model: Model, from: Moment, to: Moment) -> Energy {
        self.charge(meters, model, self.load(meters, from, to), from, to)
    }

    /// The energy that `model` gives from `from` to `to`, if the mean `load` of that time is already known.
    pub fn charge(
        &self,
        meters: &[MeterState],
        model: Model,
        load: Parts,
        from: Moment,
        to: Moment,
    ) -> Energy {
        let energy = model.power(load) * to.since(from);
        if model.unread == Power::ZERO {
            return energy;
        }
        let gpus =
            named(meters, &self.basis.fast).filter(|meter| meter.is_gpu()).flat_map(MeterState::counted);
        let gpus_read_at = gpus.filter_map(Channel::read_at).min().unwrap_or(to);
        energy + model.unread * to.since(gpus_read_at.max(from))
    }

    /// The node's energy from `from` to `to`. `model` is the model as it was at that time, if there was one.
    pub fn energy(&self, meters: &[MeterState], from: Moment, to: Moment, model: Option<Model>) -> Energy {
        let measured = self.measured_total(meters, to) - self.measured_total(meters, from);
        match model.or(self.model).filter(|_| self.basis.modelled) {
            Some(model) => measured + self.modelled(meters, model, from, to),
            None => measured,
        }
    }

    /// The part of the node's total that comes directly from the meters. A reading that ends a gap changes this total
    /// throughout the gap.
    pub fn measured_total(&self, meters: &[MeterState], at: Moment) -> Energy {
        let own = channels(meters, &self.basis.meter).filter(|_| !self.basis.modelled);
        let added = channels(meters, &self.basis.added).map(|channel| channel.total_at(at));
        own.map(|channel| self.own_total(meters, channel, at)).chain(added).sum()
    }

    /// The total of a channel of the node's meter. For a counter it is exact at each reading, and follows the model
    /// between and after the readings.
    pub(crate) fn own_total(&self, meters: &[MeterState], channel: &Channel, at: Moment) -> Energy {
        let is_only_counter = channel.counter.is_some() && channels(meters, &self.basis.meter).count() == 1;
        let Some(model) = self.usable_model().filter(|_| is_only_counter) else {
            return channel.total_at(at);
        };
        let modelled = |from, to| self.modelled(meters, model, from, to);
        match channel.history.around(at) {
            (Some(from), _) if from.at == at => from.total,
            (Some(from), Some(to)) => {
                channel.total_at(at) + modelled(from.at, at)
                    - modelled(from.at, to.at).part(from.at..to.at, at)
            }
            (Some(last), None) => last.total + modelled(last.at, at),
            _ => channel.total_at(at),
        }
    }

    /// How much of `energy`, which the node used from `from` to `to`, is an estimate for a gap.
    pub(crate) fn estimated(
        &self,
        meters: &[MeterState],
        from: Moment,
        to: Moment,
        energy: Energy,
    ) -> Energy {
        let estimated_fraction =
            |channel: &Channel| Fraction::of_time(channel.estimated_time(from, to), to.since(from));
        let (mut added, mut estimated) = (Energy::ZERO, Energy::ZERO);
        for channel in channels(meters, &self.basis.added) {
            let increase = channel.total_at(to) - channel.total_at(from);
            (added, estimated) = (added + increase, estimated + increase * estimated_fraction(channel));
        }
        let own = channels(meters, &self.basis.meter).map(estimated_fraction).max().unwrap_or(Fraction::ONE);
        (estimated + (energy - added) * own).max(Energy::ZERO)
    }

    /// The node's recent power, even if that is only an estimate.
    pub fn power(&self, meters: &[MeterState], now: Moment) -> Option<Power> {
        let sum = |names| {
            named(meters, names).filter_map(|meter| meter.power(now)).reduce(|sum, power| sum + power)
        };
        let (meter, added) = (self.meter(meters), sum(&self.basis.added));
        let is_silent = meter.is_some_and(|meter| meter.is_counter() && meter.health.fault.is_some());
        let own = match sum(&self.basis.fast).and(self.model) {
            Some(model) if self.basis.modelled || is_silent => {
                let recent = |channel: &Channel, end: Option<Moment>| {
                    channel.power.filter(|_| end.is_none_or(|end| now < end)).unwrap_or_default()
                };
                model.power(self.sum_fast(meters, recent)) + model.unread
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

    /// The times before `settled` for which the fast meters' totals are still needed.
    pub(crate) fn times_to_keep(&self, meters: &[MeterState], settled: Moment) -> Vec<Moment> {
        let own = channels(meters, &self.basis.meter);
        own.filter_map(|channel| Some(channel.history.around(settled).0?.at)).collect()
    }
}
