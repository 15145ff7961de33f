//! The filters' combined estimate of the rest and the gains, and a cautious form of it by which steps are charged.

use std::array::from_fn;
use std::time::Duration;

use super::filter::{CPU, FANS, Filter, GPUS, REST, dot};
use super::learned::{Fit, Gain, NEW_UNTIL};
use super::load_history::Terms;
use crate::Power;
use crate::model::{Model, Parts};

/// A new gain is used only as far as it differs from the assumed gain by more than this many standard deviations.
const SIGNIFICANT_Z_SCORE: f64 = 2.5;
/// A new gain gets full caution until its work has been seen for this long. The caution then fades until `NEW_UNTIL`.
const FULL_CAUTION_UNTIL: Duration = Duration::from_secs(20);
/// The supplies lose about a tenth of every watt. So a new GPU gain is assumed to equal the CPU gain, and the reverse,
/// up to this value.
const MAX_ASSUMED_GAIN: f64 = 1.1;

/// The load of an observation without work, and the watts that the updated filters expected for that load.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Idle {
    pub terms: Terms,
    pub watts: f64,
}

/// The weighted mean of the filters' rest and three gains, with its covariance.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Belief {
    state: [f64; 4],
    covariance: [[f64; 4]; 4],
    idle: Option<Idle>,
}

impl Belief {
    /// The covariance is the filters' own, plus the spread between the filters.
    pub fn of<'a>(weighted: impl Iterator<Item = (&'a Filter, &'a f64)> + Clone, idle: Option<Idle>) -> Self {
        let mean =
            |of: &dyn Fn(&Filter) -> f64| weighted.clone().map(|(filter, weight)| weight * of(filter)).sum();
        let state: [f64; 4] = from_fn(|index| mean(&|filter| filter.state[index]));
        let deviation = |filter: &Filter, index: usize| filter.state[index] - state[index];
        let covariance: [[f64; 4]; 4] = from_fn(|row| {
            from_fn(|column| {
                mean(&|filter| {
                    filter.covariance[row][column] + deviation(filter, row) * deviation(filter, column)
                })
            })
        });
        Self { state, covariance, idle }
    }

    /// The two times say for how long the observations have shown work on the processors, and on the GPUs.
    pub fn fit(&self, [cpu_seen, gpus_seen]: [Duration; 2]) -> Fit {
        let [cpu, gpus, fans] =
            [(CPU, cpu_seen), (GPUS, gpus_seen), (FANS, cpu_seen.max(gpus_seen))].map(|(index, seen)| {
                Some(Gain {
                    value: self.state[index],
                    doubt: self.covariance[index][index].max(0.0).sqrt(),
                    seen,
                })
            });
        Fit { cpu, gpus, fans, rest: Some(Power::from_watts(self.state[REST])) }
    }

    /// Moves the idle power and each new gain toward its assumed value, as far as the observations allow. So a few
    /// observations with uncertain timestamps cannot make a step's charge worse than it would be without them.
    pub fn cautious(mut self, fit: &Fit, covers_gpus: bool) -> Self {
        // The overhead of a node's first work must not be mistaken for idle power, or the next step would pay it.
        if let Some(Idle { terms: [cpu, gpus, heat], watts }) = self.idle {
            self.pull_toward([1.0, cpu, gpus, heat], watts, fit.fans);
        }
        let assumed_from = |other: Option<Gain>| {
            other.filter(|gain| !gain.is_new()).map_or(1.0, |gain| gain.value.clamp(1.0, MAX_ASSUMED_GAIN))
        };
        let gpus = if covers_gpus { assumed_from(fit.cpu) } else { 0.0 };
        for (index, gain, assumed) in
            [(FANS, fit.fans, 0.0), (CPU, fit.cpu, assumed_from(fit.gpus)), (GPUS, fit.gpus, gpus)]
        {
            self.pull_toward(from_fn(|state| f64::from(state == index)), assumed, gain);
        }
        self
    }

    /// While `gain` is new, moves the states so that their sum, weighted by `weights`, comes nearer to `assumed`.
    fn pull_toward(&mut self, weights: [f64; 4], assumed: f64, gain: Option<Gain>) {
        let seen = gain.unwrap_or_default().seen;
        let caution =
            NEW_UNTIL.saturating_sub(seen).div_duration_f64(NEW_UNTIL - FULL_CAUTION_UNTIL).min(1.0);
        let cross_covariance = self.covariance.map(|row| dot(&row, &weights));
        let (variance, difference) = (dot(&cross_covariance, &weights), dot(&self.state, &weights) - assumed);
        if caution > 0.0 && variance > 0.0 {
            let change = -difference
                * ((caution * SIGNIFICANT_Z_SCORE).powi(2) * variance / difference.powi(2)).min(1.0);
            for (row, kalman_gain) in cross_covariance.into_iter().map(|cross| cross / variance).enumerate() {
                self.state[row] += kalman_gain * change;
                self.covariance[row] =
                    from_fn(|column| self.covariance[row][column] - kalman_gain * cross_covariance[column]);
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
