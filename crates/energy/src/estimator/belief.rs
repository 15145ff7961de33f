//! What all filters together say of the rest and the gains, and how much of that a step may be charged by.

use std::array::from_fn;
use std::time::Duration;

use super::filter::{CPU, FANS, Filter, GPUS, REST, dot};
use super::learned::{Fit, Gain, NEW};
use super::load_history::Terms;
use crate::energy::Power;
use crate::energy::node::model::{Model, Parts};

/// A gain that is new is used only as far as it differs from the assumed one by this many times its doubt.
const SIGNIFICANT: f64 = 2.5;
/// The supplies lose about a tenth of every watt, so a new gain is assumed to be like the other one, up to this.
const MOST_ASSUMED: f64 = 1.1;

/// The load of a figure without work, and the watts that the filters expected under it once they had that figure.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Idle {
    pub terms: Terms,
    pub watts: f64,
}

/// The filters' first four states.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Belief {
    state: [f64; 4],
    covariance: [[f64; 4]; 4],
    idle: Option<Idle>,
}

impl Belief {
    /// A state is in doubt as far as each filter doubts it, and as far as they disagree.
    pub fn of<'a>(weighted: impl Iterator<Item = (&'a Filter, &'a f64)> + Clone, idle: Option<Idle>) -> Self {
        let mean =
            |of: &dyn Fn(&Filter) -> f64| weighted.clone().map(|(filter, weight)| weight * of(filter)).sum();
        let state: [f64; 4] = from_fn(|place| mean(&|filter| filter.state[place]));
        let off = |filter: &Filter, place: usize| filter.state[place] - state[place];
        let covariance: [[f64; 4]; 4] = from_fn(|row| {
            from_fn(|column| {
                mean(&|filter| filter.covariance[row][column] + off(filter, row) * off(filter, column))
            })
        });
        Self { state, covariance, idle }
    }

    /// `seen` is for how long the figures have shown work on the processors, and on the GPUs.
    pub fn fit(&self, seen: [Duration; 2]) -> Fit {
        let [cpu, gpus, fans] =
            [(CPU, seen[0]), (GPUS, seen[1]), (FANS, seen[0].max(seen[1]))].map(|(place, seen)| {
                Some(Gain {
                    value: self.state[place],
                    doubt: self.covariance[place][place].max(0.0).sqrt(),
                    seen,
                })
            });
        Fit { cpu, gpus, fans, rest: Some(Power::from_watts(self.state[REST])) }
    }

    /// Moves the idle power and each gain that is new toward what is assumed of them, as far as the figures allow.
    /// So a few figures whose time is unknown do not make a step's charge worse than it would be without them.
    pub fn cautious(mut self, fit: &Fit, covers_gpus: bool) -> Self {
        // The overhead of a node's first work must not pass for more idle power, which the next step would pay.
        if let Some(Idle { terms: [cpu, gpus, heat], watts }) = self.idle {
            self.assume([1.0, cpu, gpus, heat], watts, fit.fans);
        }
        let like = |other: Option<Gain>| {
            other.filter(|gain| !gain.is_new()).map_or(1.0, |gain| gain.value.clamp(1.0, MOST_ASSUMED))
        };
        let gpus = if covers_gpus { like(fit.cpu) } else { 0.0 };
        for (place, gain, assumed) in
            [(FANS, fit.fans, 0.0), (CPU, fit.cpu, like(fit.gpus)), (GPUS, fit.gpus, gpus)]
        {
            self.assume(from_fn(|state| f64::from(state == place)), assumed, gain);
        }
        self
    }

    /// While `gain` is new, moves the states so that their sum by `weights` comes nearer to `assumed`.
    fn assume(&mut self, weights: [f64; 4], assumed: f64, gain: Option<Gain>) {
        let seen = gain.unwrap_or_default().seen;
        let left = NEW[1].saturating_sub(seen).div_duration_f64(NEW[1] - NEW[0]).min(1.0);
        let shared = self.covariance.map(|row| dot(&row, &weights));
        let (variance, news) = (dot(&shared, &weights), dot(&self.state, &weights) - assumed);
        if left > 0.0 && variance > 0.0 {
            let change = -news * ((left * SIGNIFICANT).powi(2) * variance / news.powi(2)).min(1.0);
            for (row, part) in shared.into_iter().map(|part| part / variance).enumerate() {
                self.state[row] += part * change;
                self.covariance[row] = from_fn(|column| self.covariance[row][column] - part * shared[column]);
            }
        }
    }

    /// The model for a time at which the fans follow a load of `heat` watts.
    pub fn model(&self, heat: f64, least: Parts) -> Model {
        let rest = Power::from_watts(self.state[REST] + self.state[FANS] * heat);
        Model {
            gains: Parts { cpu: self.state[CPU], gpus: self.state[GPUS] },
            rest,
            least,
            unread: Power::ZERO,
        }
    }
}
