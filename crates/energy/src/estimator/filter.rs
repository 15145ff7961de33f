//! One Kalman filter. It estimates the rest and the gains, and refines one guess at the meter's window and delay.

use std::array::from_fn;

use super::learned::{Fit, Gain};
use super::load_history::{LoadHistory, Terms};
use super::observations::Observation;
use crate::Power;
use crate::model::LEAST_PART;

// The indices of the state vector. The rest is in watts, and the window and the delay are in seconds.
pub const REST: usize = 0;
pub const CPU: usize = 1;
pub const GPUS: usize = 2;
pub const FANS: usize = 3;
pub const WINDOW: usize = 4;
pub const DELAY: usize = 5;
/// `window_load` smooths the load, so a loop's swing looks smaller than the meter shows it. The sharpness is the
/// factor by which the part that was smoothed away is added back. Without it, a long loop would distort the gains
/// to make up the difference.
const SHARPNESS: usize = 6;
const STATES: usize = 7;

/// One gain in the state vector.
struct GainSpec {
    index: usize,
    /// The lowest and the highest gain that a node can have.
    min: f64,
    max: f64,
    /// The standard deviation before anything is learned.
    prior_std_dev: f64,
}

/// In the order of `Terms`. The priors are wide because a node may draw 1.8 W for each watt of RAPL, and its meter
/// may leave the GPUs out.
const GAINS: [GainSpec; 3] = [
    GainSpec { index: CPU, min: -0.1, max: 2.5, prior_std_dev: 0.3 },
    GainSpec { index: GPUS, min: -0.1, max: 1.7, prior_std_dev: 0.3 },
    GainSpec { index: FANS, min: -0.05, max: 0.3, prior_std_dev: 0.04 },
];

// The other priors, as standard deviations.
/// The part that the CPU and GPU gains have in common. The supplies lose about a tenth of every watt, so evidence
/// for one gain also moves the other.
const SUPPLY_STD_DEV: f64 = 0.2;
/// For the GPU gain if the meter leaves the GPUs out. That gain is then only their losses.
const GPU_LOSS_STD_DEV: f64 = 0.1;
/// For the rest, in watts: before the first observation, and after a restart.
const UNKNOWN_REST_STD_DEV: f64 = 10_000.0;
const STORED_REST_STD_DEV: f64 = 20.0;
/// As a fraction of the guessed window.
const WINDOW_STD_DEV: f64 = 0.15;
/// In seconds.
const DELAY_STD_DEV: f64 = 0.6;
/// The sharpness begins at zero.
const SHARPNESS_STD_DEV: f64 = 2.0;

const MIN_SHARPNESS: f64 = -2.0;
const MAX_SHARPNESS: f64 = 6.0;
/// How far a filter may move from its guess. Beyond that, another filter's guess is nearer.
const MAX_WINDOW_FACTOR: f64 = 1.6;
const MAX_DELAY_SHIFT_SECONDS: f64 = 2.0;

// The process noise: the standard deviation by which each state drifts in one second.
/// As a fraction of the node's power.
const REST_DRIFT: f64 = 0.002;
const GAIN_DRIFT: f64 = 0.0002;
/// As a fraction of the window.
const WINDOW_DRIFT: f64 = 0.0002;
/// In seconds. The delay drifts because the time from the meter's refresh to our reading does.
const DELAY_DRIFT: f64 = 0.01;

/// The fast meters are read each second. So they cannot resolve a window under `SHORTEST_WINDOW`, nor a timestamp
/// more closely than `TIMESTAMP_STD_DEV`. Both are in seconds.
pub const SHORTEST_WINDOW: f64 = 1.0;
const TIMESTAMP_STD_DEV: f64 = 0.4;
/// Under a loop, the observations at some phases have less timing variance than the others, and would bias the
/// rest. So an observation's timing variance is raised to the mean of the last `RECENT_SECONDS`, but at most by the
/// factor `MAX_VARIANCE_FACTOR`. Because of that limit, a steady load gets its full weight at once.
const RECENT_SECONDS: f64 = 20.0;
const MAX_VARIANCE_FACTOR: f64 = 30.0;
/// The most weight that one observation has in that mean.
const MAX_RECENT_WEIGHT: f64 = 0.3;
/// A residual of more standard deviations is an outlier. Two in a row mean that the node has changed.
const OUTLIER_Z_SCORE: f64 = 3.0;
/// Such a change adds this standard deviation to a gain whose load has just changed by as much as the residual.
const JUMP_STD_DEV: f64 = 0.3;
/// Residuals are scored by Student's t distribution, so that one outlier decides nothing.
const DEGREES_OF_FREEDOM: f64 = 4.0;

type Vector = [f64; STATES];

/// A meter's window and delay, in seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Timing {
    pub window: f64,
    pub delay: f64,
}

/// The mean load in an observation's window, if one filter's window and delay are right.
pub struct WindowLoad {
    pub terms: Terms,
    /// The variance that the observation has because its timestamp is uncertain, in square watts.
    pub timing_variance: f64,
    /// The derivatives of the expected watts by the window, the delay and the sharpness.
    by_window: f64,
    by_delay: f64,
    by_sharpness: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Filter {
    pub state: Vector,
    pub covariance: [Vector; STATES],
    /// The timing that the filter began with.
    guess: Timing,
    /// The log-likelihood of the observations so far. A higher score means better predictions.
    pub score: f64,
    /// The last residual, in standard deviations.
    pub z_score: f64,
    /// The variance that was predicted for the last residual.
    pub residual_variance: f64,
    /// The load at the last observation.
    last_load: Terms,
    /// The load at the last observation that was not an outlier.
    baseline_load: Option<Terms>,
    /// The mean of `WindowLoad::timing_variance` over the recent observations.
    recent_timing_variance: f64,
}

pub fn dot<const N: usize>(one: &[f64; N], other: &[f64; N]) -> f64 {
    one.iter().zip(other).map(|(one, other)| one * other).sum()
}

impl Filter {
    pub fn new(fit: &Fit, covers_gpus: bool, guess: Timing, score: f64) -> Self {
        let (mut state, mut covariance) = ([0.0; STATES], [[0.0; STATES]; STATES]);
        state[REST] = fit.rest.map_or(0.0, Power::as_f64);
        state[CPU] = 1.0;
        state[GPUS] = covers_gpus.into();
        let rest_std_dev = if fit.rest.is_some() { STORED_REST_STD_DEV } else { UNKNOWN_REST_STD_DEV };
        covariance[REST][REST] = rest_std_dev.powi(2);
        for (spec, stored) in GAINS.into_iter().zip([fit.cpu, fit.gpus, fit.fans]) {
            let GainSpec { index, min, max, prior_std_dev } = spec;
            let stored = stored.filter(|gain| (min..=max).contains(&gain.value) && gain.doubt <= 1.0);
            let prior = if index == GPUS && !covers_gpus { GPU_LOSS_STD_DEV } else { prior_std_dev };
            let (value, std_dev) = stored.map_or((state[index], prior), |gain| (gain.value, gain.doubt));
            (state[index], covariance[index][index]) = (value, std_dev.powi(2));
        }
        if covers_gpus && fit.cpu.is_none() && fit.gpus.is_none() {
            [covariance[CPU][GPUS], covariance[GPUS][CPU]] = [SUPPLY_STD_DEV.powi(2); 2];
        }
        Self {
            state,
            covariance,
            guess,
            score,
            z_score: 0.0,
            residual_variance: 1.0,
            last_load: Terms::default(),
            baseline_load: None,
            recent_timing_variance: 0.0,
        }
        .with_guess(guess)
    }

    /// Keeps the rest and the gains, and resets the timing to `guess`.
    fn with_guess(mut self, guess: Timing) -> Self {
        for (index, value, std_dev) in [
            (WINDOW, guess.window, WINDOW_STD_DEV * guess.window),
            (DELAY, guess.delay, DELAY_STD_DEV),
            (SHARPNESS, 0.0, SHARPNESS_STD_DEV),
        ] {
            self.covariance.iter_mut().for_each(|row| row[index] = 0.0);
            self.covariance[index] = [0.0; STATES];
            (self.state[index], self.covariance[index][index]) = (value, std_dev.powi(2));
        }
        Self { guess, z_score: 0.0, ..self }
    }

    /// Starts again from what `best` has learned. Otherwise a filter with a wrong guess would distort its gains to
    /// fit the observations.
    pub fn restart_from(&mut self, best: &Self, score: f64) {
        let recent_timing_variance = self.recent_timing_variance;
        *self = Self { score, recent_timing_variance, ..best.with_guess(self.guess) };
    }

    /// Copies the gains that `best` has learned. The watts that are expected under the last load stay the same.
    pub fn take_gains(&mut self, best: &Self) {
        for (GainSpec { index, .. }, load) in GAINS.into_iter().zip(self.last_load) {
            if best.gain(index).is_learned() {
                self.set_gain(index, best.state[index], load);
            }
        }
    }

    /// Sets a gain, and adjusts the rest so that the watts expected under this gain's `load` stay the same.
    fn set_gain(&mut self, index: usize, gain: f64, load: f64) {
        self.state[REST] += (std::mem::replace(&mut self.state[index], gain) - gain) * load;
    }

    pub fn timing(&self) -> Timing {
        Timing { window: self.state[WINDOW], delay: self.state[DELAY] }
    }

    /// The observation's window in seconds: as the meter states it, or else as this filter estimates it.
    pub fn window(&self, observation: &Observation) -> f64 {
        observation.window.map_or(self.state[WINDOW], |window| window.as_secs_f64()).max(SHORTEST_WINDOW)
    }

    /// The watts that the meter should show under this load.
    pub fn expects(&self, [cpu, gpus, heat]: Terms) -> f64 {
        dot(&self.state, &[1.0, cpu, gpus, heat, 0.0, 0.0, 0.0])
    }

    /// Whether the filter expects less than `LEAST_PART` of the load. Only a rest far below zero can cause that.
    /// A gain below 1 lowers the limit.
    pub fn expects_too_little(&self, terms @ [cpu, gpus, _]: Terms) -> bool {
        self.expects(terms) < LEAST_PART * (self.state[CPU].min(1.0) * cpu + self.state[GPUS].min(1.0) * gpus)
    }

    pub fn gain(&self, index: usize) -> Gain {
        Gain { value: self.state[index], doubt: self.covariance[index][index].sqrt(), ..Gain::default() }
    }

    /// Whether the last observation was an outlier.
    pub fn saw_outlier(&self) -> bool {
        self.z_score.abs() > OUTLIER_Z_SCORE
    }

    /// Looks up the load in the observation's window three times: at its likeliest time, a little earlier and a
    /// little later. The differences give the timing variance and the derivatives.
    pub fn window_load(&self, observation: &Observation, history: &LoadHistory) -> WindowLoad {
        const EARLY: usize = 0;
        const LIKELY: usize = 1;
        const LATE: usize = 2;
        let (now, age) = (observation.at.seconds(), observation.age.as_secs_f64());
        let window = self.window(observation);
        // The timestamp is uniformly distributed over `age`, so its standard deviation is about a third of `age`.
        let shift = TIMESTAMP_STD_DEV + age / 3.0;
        let ends = [-shift, 0.0, shift].map(|shift| (now - age / 2.0 - self.state[DELAY] + shift).min(now));
        let starts = ends.map(|end| history.totals_at(end - window));
        let loads: [Terms; 3] = from_fn(|time| {
            let end = history.totals_at(ends[time]);
            from_fn(|term| (end[term] - starts[time][term]) / window)
        });
        let terms =
            from_fn(|term| (loads[EARLY][term] + 2.0 * loads[LIKELY][term] + loads[LATE][term]) / 4.0);
        let deviation = |load| self.expects(load) - self.expects(terms);
        let deviations = loads.map(deviation);
        let span = (ends[LATE] - ends[EARLY]).max(TIMESTAMP_STD_DEV);
        let load_at_start = from_fn(|term| (starts[LATE][term] - starts[EARLY][term]) / span);
        WindowLoad {
            terms,
            // No window may end after `now`. If that shortens `span`, scale the variance up to the full span.
            timing_variance: dot(&deviations, &deviations) / 3.0 * (2.0 * shift / span).powi(2),
            by_window: if observation.window.is_some() { 0.0 } else { deviation(load_at_start) / window },
            by_delay: (deviations[EARLY] - deviations[LATE]) / span,
            by_sharpness: deviations[LIKELY],
        }
    }

    /// The watts that the meter can have sampled at each half second of the observation's `age`. There are none
    /// unless the window is under half of that age.
    pub fn possible_samples(
        &self,
        observation: &Observation,
        history: &LoadHistory,
    ) -> impl Iterator<Item = f64> {
        let (window, age) = (self.window(observation), observation.age.as_secs_f64());
        let count = if window < age / 2.0 { (2.0 * age) as u32 } else { 0 };
        let latest = observation.at.seconds() - self.state[DELAY].max(0.0);
        (0..count)
            .map(move |halves| self.expects(history.mean_terms(latest - f64::from(halves) / 2.0, window)))
    }

    /// Updates the filter with an observation of `watts` that came `seconds` after the last one, and whose noise
    /// has the variance `noise`. A residual under `min_jump` watts is never taken for a change of the node.
    /// Returns the score that the residual costs.
    pub fn learn(&mut self, watts: f64, load: &WindowLoad, noise: f64, min_jump: f64, seconds: f64) -> f64 {
        let WindowLoad { terms, timing_variance, by_window, by_delay, by_sharpness } = *load;
        let baseline = *self.baseline_load.get_or_insert(terms);
        self.last_load = terms;
        self.add_drift(watts, baseline, seconds);

        let [cpu, gpus, heat] = terms;
        let slopes = [1.0, cpu, gpus, heat, by_window, by_delay, by_sharpness];
        let residual = watts - self.expects(terms) - self.state[SHARPNESS] * by_sharpness;
        let recent = &mut self.recent_timing_variance;
        *recent += (timing_variance - *recent) * (seconds / RECENT_SECONDS).min(MAX_RECENT_WEIGHT);
        let mut noise = noise + timing_variance.max(recent.min(MAX_VARIANCE_FACTOR * timing_variance));
        let follows_like_outlier = self.saw_outlier() && self.z_score * residual > 0.0;
        self.residual_variance =
            dot(&self.covariance.map(|row| dot(&row, &slopes)), &slopes).max(0.0) + noise;
        self.z_score = residual / self.residual_variance.sqrt();
        let cost = (DEGREES_OF_FREEDOM + 1.0) * (self.z_score.powi(2) / DEGREES_OF_FREEDOM).ln_1p() / 2.0;

        if self.saw_outlier() && follows_like_outlier && residual.abs() > min_jump {
            self.allow_jump(residual, terms, baseline);
        }
        if self.saw_outlier() {
            // An outlier that is not confirmed gets less weight.
            noise += self.residual_variance * ((self.z_score / OUTLIER_Z_SCORE).powi(2) - 1.0);
        } else {
            self.baseline_load = Some(terms);
        }
        self.correct(residual, &slopes, noise);
        self.keep_in_bounds(terms);
        cost
    }

    /// The node has changed. Widens the variances so that the states can follow `residual` at once.
    fn allow_jump(&mut self, residual: f64, load: Terms, baseline: Terms) {
        // The rest can rise by any amount, but cannot fall by more than its own size.
        self.covariance[REST][REST] += residual.max(-self.state[REST].abs() - STORED_REST_STD_DEV).powi(2);
        for (term, index) in [CPU, GPUS].into_iter().enumerate() {
            let ratio = ((load[term] - baseline[term]) / residual).powi(2);
            self.add_gain_variance(index, baseline[term], (JUMP_STD_DEV * ratio.min(ratio.recip())).powi(2));
        }
        self.z_score = 0.0;
    }

    /// The Kalman filter's update step. `slopes` has the derivative of the expected watts by each state.
    fn correct(&mut self, residual: f64, slopes: &Vector, noise: f64) {
        let cross_covariance = self.covariance.map(|row| dot(&row, slopes));
        let variance = dot(&cross_covariance, slopes).max(0.0) + noise;
        for (index, cross) in cross_covariance.into_iter().enumerate() {
            self.state[index] += cross / variance * residual;
            let row = self.covariance[index];
            self.covariance[index] = from_fn(|other| row[other] - cross * cross_covariance[other] / variance);
        }
    }

    /// The Kalman filter's prediction step. Only the rest may become more uncertain than its prior.
    fn add_drift(&mut self, watts: f64, load: Terms, seconds: f64) {
        for (index, drift, max_std_dev) in [
            (REST, REST_DRIFT * watts, f64::MAX),
            (WINDOW, WINDOW_DRIFT * self.state[WINDOW], WINDOW_STD_DEV * self.guess.window),
            (DELAY, DELAY_DRIFT, DELAY_STD_DEV),
        ] {
            if self.covariance[index][index].sqrt() < max_std_dev {
                self.covariance[index][index] += drift.powi(2) * seconds;
            }
        }
        for (GainSpec { index, prior_std_dev, .. }, load) in GAINS.into_iter().zip(load) {
            if self.covariance[index][index].sqrt() < prior_std_dev {
                self.add_gain_variance(index, load, GAIN_DRIFT.powi(2) * seconds);
            }
        }
    }

    /// Adds variance to a gain, but none to the watts that are expected under this gain's `load`.
    fn add_gain_variance(&mut self, index: usize, load: f64, variance: f64) {
        self.covariance[index][index] += variance;
        self.covariance[REST][index] -= variance * load;
        self.covariance[index][REST] -= variance * load;
        self.covariance[REST][REST] += variance * load * load;
    }

    /// Clamps each state to its range. The watts that a gain loses by this go to the rest.
    fn keep_in_bounds(&mut self, load: Terms) {
        for (GainSpec { index, min, max, .. }, load) in GAINS.into_iter().zip(load) {
            self.set_gain(index, self.state[index].clamp(min, max), load);
        }
        let (state, Timing { window, delay }) = (&mut self.state, self.guess);
        state[WINDOW] =
            state[WINDOW].clamp(window / MAX_WINDOW_FACTOR, window * MAX_WINDOW_FACTOR).max(SHORTEST_WINDOW);
        // The delay is counted from the middle of the observation's `age`, so it can be negative.
        state[DELAY] = state[DELAY]
            .clamp(delay - MAX_DELAY_SHIFT_SECONDS, delay + MAX_DELAY_SHIFT_SECONDS)
            .max(-SHORTEST_WINDOW);
        state[SHARPNESS] = state[SHARPNESS].clamp(MIN_SHARPNESS, MAX_SHARPNESS);
    }
}
