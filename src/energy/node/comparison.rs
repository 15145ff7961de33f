//! The two sides that the model compares: the fast meters' recent course, and that of the node's meter.

use std::time::Duration;

use super::plateau::Plateau;
use crate::energy::{Energy, Fraction, Moment, Power};

/// The base is replaced by a point with more rest only when it is this old.
const BASE_LIFETIME: Duration = Duration::from_secs(3600);

/// The fast meters' power.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct FastPower {
    pub cpu: Power,
    pub gpus: Power,
}

/// The recent course of the fast meters.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FastTrend {
    pub latest: FastPower,
    pub smooth: FastPower,
    /// Of the processors and the GPUs together.
    pub plateau: Plateau,
    /// The range, of those that the node's meter covers, that it may still be showing.
    pub low: Power,
    pub high: Power,
}

/// Both sides at a moment when they had been steady.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SteadyPoint {
    pub at: Moment,
    pub fast: FastPower,
    pub meter: Power,
}

/// How the node's meter compares with them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Comparison {
    pub meter: Plateau,
    pub steady: SteadyPoint,
    /// The steady point with the least load, against which the gain is measured.
    pub base: SteadyPoint,
    /// The fast meters when the node's meter last moved, or was last found steady with them.
    pub fast_when_moved: FastPower,
    /// When the load left the last steady point, while the meter has yet to follow.
    pub departed_at: Option<Moment>,
    /// Whether the meter's delay cannot be timed again before the next steady point.
    pub is_timed: bool,
    /// Since when the meter has ignored a change of the load.
    pub ignored_since: Option<Moment>,
    /// The meter's energy less the model's, and the fast meters' power when that was zero.
    pub debt: Energy,
    pub debt_origin: Power,
}

impl FastPower {
    /// The part that the node's meter covers.
    pub fn covered(self, with_gpus: bool) -> Power {
        if with_gpus { self.cpu + self.gpus } else { self.cpu }
    }

    pub fn minus(self, other: Self) -> Self {
        Self { cpu: self.cpu - other.cpu, gpus: self.gpus - other.gpus }
    }
}

impl FastTrend {
    /// The plateau's mean power, divided as the latest reading is.
    pub fn plateau_mean(&self) -> FastPower {
        let cpu =
            self.plateau.mean * Fraction::new(self.latest.cpu.whole(), self.latest.covered(true).whole());
        FastPower {
            cpu,
            gpus: if self.latest.gpus > Power::ZERO { self.plateau.mean - cpu } else { Power::ZERO },
        }
    }
}

impl Comparison {
    /// Moves on to `point`. After a large change, it returns the meter's rise over the base for each watt of the fast meters'.
    pub fn add_steady_point(&mut self, point: SteadyPoint, with_gpus: bool) -> Option<f64> {
        let rise = |high: SteadyPoint, low: SteadyPoint| high.fast.minus(low.fast).covered(with_gpus);
        let is_low = rise(point, self.base) < Power::ZERO || !self.is_large(rise(point, self.base));
        if is_low
            && (point.meter <= self.base.meter.scaled(21, 20) || point.at > self.base.at + BASE_LIFETIME)
        {
            self.base = point;
        }
        let high = if is_low { self.steady } else { point };
        let is_telling = self.is_large(rise(point, self.steady)) && self.is_large(rise(high, self.base));
        (self.steady, self.fast_when_moved, self.departed_at, self.is_timed) =
            (point, point.fast, None, false);
        is_telling.then(|| (high.meter - self.base.meter).as_f64() / rise(high, self.base).as_f64())
    }

    /// Whether a change of the fast meters is too large for the node's meter to miss.
    pub fn is_large(&self, change: Power) -> bool {
        change.abs() >= self.steady.meter.min(self.meter.last).scaled(1, 4).max(Power::from_whole(50))
    }
}
