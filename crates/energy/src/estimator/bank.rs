//! One filter for each guess at the meter's window and delay. Each is weighted by how well it has predicted the meter.

use std::time::Duration;

use super::belief::{Belief, Idle};
use super::filter::{CPU, DELAY, Filter, GPUS, Timing, WINDOW, WindowLoad, dot};
use super::learned::{Fit, Response};
use super::load_history::LoadHistory;
use super::observations::{Kind, Observation};
use crate::Power;

/// The guesses, in seconds. ACPI's meters often average over five minutes. The windows are closest together around the
/// length of a node's first steps, because there a wrong window is mistaken for a higher gain.
const WINDOWS: [f64; 10] = [1.0, 2.3, 5.0, 10.0, 18.0, 30.0, 43.0, 60.0, 130.0, 300.0];
const DELAYS: [f64; 4] = [0.0, 2.0, 4.5, 7.5];
/// No score falls further behind the best, so that a meter whose settings change is learned anew.
const MAX_LEAD: f64 = 40.0;
/// A filter whose score is this far behind copies the best filter's gains, if its own are more unusual. A long loop
/// tells little about the gains, so a filter with wrong gains could otherwise become the best.
const CLEAR_LEAD: f64 = 8.0;
/// After a restart, a filter's score begins this far behind for each unit of `distance` from the stored timing.
const DISTANCE_PENALTY: f64 = 10.0;
/// A window is usually about as long as the refresh, and at least this many seconds.
const USUAL_WINDOW: f64 = 2.5;
/// The score that a filter loses for each factor of e between its window and the usual one.
const WINDOW_PENALTY: f64 = 0.6;
/// The score that a filter loses for each second of delay.
const DELAY_PENALTY: f64 = 0.3;
/// A gain outside this range is more often due to a wrong guess than to the node. The filter loses `GAIN_PENALTY`
/// times the distance from the range.
const MIN_USUAL_GAIN: f64 = 1.0;
const MAX_USUAL_GAIN: f64 = 1.3;
const GAIN_PENALTY: f64 = 10.0;
/// The window and the delay count as learned when the filters' weighted mean `distance` from the best is below this.
const AGREED_DISTANCE: f64 = 0.3;

/// The standard deviation of a meter's noise, as a fraction of its watts.
const MIN_NOISE: f64 = 0.003;
const INITIAL_NOISE: f64 = 0.01;
const MAX_NOISE: f64 = 0.1;
/// One observation changes the noise by about this fraction of itself, and by at most `MAX_NOISE_STEPS` times as much.
const NOISE_STEP: f64 = 0.03;
const MAX_NOISE_STEPS: f64 = 8.0;
/// A meter's resolution is assumed to be at most this fraction of its watts. The measured one can be too coarse,
/// because a load that only jumps shows no small changes.
const COARSEST_RESOLUTION: f64 = 0.03;
/// Flicker is the load's swing within a second, as a fraction of the load above idle. The fast meters do not show
/// it, but a meter with a short window does. It can reach `MAX_FLICKER` for several observations in a row.
const USUAL_FLICKER: f64 = 0.05;
const MAX_FLICKER: f64 = 0.8;
/// Flicker is limited to twice the largest recent change between observations. Each observation multiplies the older
/// changes by this factor.
const SWING_DECAY: f64 = 0.7;
/// A meter whose refresh is under this many seconds samples the same phase of the flicker many times in a row, so
/// each of its observations gets less weight.
const QUICK_REFRESH: f64 = 4.0;
/// A meter that only samples, or whose window is under `SHORT_WINDOW` seconds, can sample the same phase of a loop
/// about this many times in a row. Once the gains are no longer new, such a run has the weight of one observation.
const SAME_PHASE_RUN: f64 = 20.0;
const SHORT_WINDOW: f64 = 1.5;
/// The fast meters are read each second, so a loop of about that period is aliased: they show slow waves that the node
/// never drew. The energy in a window can then be off by this many seconds of work. A residual under twice that
/// error changes no score. Otherwise a long loop would teach a wrong gain or window.
const ALIASED_SECONDS: f64 = 0.3;
/// Aliasing is allowed for only after this many seconds of work. Until then, the filters need all the evidence.
const INITIAL_WORK_SECONDS: f64 = 300.0;
/// An observation shows an idle node if the work in its window is at most this fraction of its watts. The limit is
/// low, because the true window may hold more work than the guessed one.
const MAX_IDLE_WORK: f64 = 0.04;

#[derive(Clone, Debug, PartialEq)]
pub struct Bank {
    filters: Vec<Filter>,
    /// The weight of each filter. They add up to one.
    weights: Vec<f64>,
    best: usize,
    covers_gpus: bool,
    /// The watts of the last observation.
    last_watts: Option<f64>,
    /// The largest recent change from one observation to the next, in watts.
    swing: f64,
    /// The last observation without work.
    last_idle: Option<Idle>,
    /// For how long the observations have shown work.
    work_seconds: f64,
}

/// How far an observation can be from what a filter with the right gains and timing expects.
struct Uncertainty {
    /// From the meter's own noise and rounding.
    meter_variance: f64,
    /// From load that the fast meters do not show.
    load_variance: f64,
    /// A residual of fewer watts is never taken for a change of the node.
    min_jump: f64,
    /// The error in watts that aliasing can cause.
    aliasing: f64,
}

/// The standard deviation of the meter's noise, as a fraction of its watts.
fn relative_noise(response: &Response) -> f64 {
    response.noise.filter(|noise| noise.is_finite()).unwrap_or(INITIAL_NOISE).clamp(MIN_NOISE, MAX_NOISE)
}

/// A distance of 1 is a factor of e in the window, or 2 s of delay.
fn distance(one: Timing, other: Timing) -> f64 {
    (one.window / other.window).ln().abs() + (one.delay - other.delay).abs() / 2.0
}

impl Bank {
    /// `has_window` says that the observations state their window. Then only the delay is guessed.
    pub fn new(fit: &Fit, response: &Response, covers_gpus: bool, has_window: bool) -> Self {
        let stored = response.window.zip(response.delay).map(|(window, delay)| Timing {
            window: if has_window { WINDOWS[0] } else { window.as_secs_f64() },
            delay: delay.as_secs_f64(),
        });
        let windows = if has_window { &WINDOWS[..1] } else { &WINDOWS };
        let guesses = windows.iter().flat_map(|&window| DELAYS.map(|delay| Timing { window, delay }));
        let score =
            |guess| stored.map_or(0.0, |stored| -(DISTANCE_PENALTY * distance(guess, stored)).min(MAX_LEAD));
        let mut bank = Self {
            filters: guesses.map(|guess| Filter::new(fit, covers_gpus, guess, score(guess))).collect(),
            weights: Vec::new(),
            best: 0,
            covers_gpus,
            last_watts: None,
            swing: 0.0,
            last_idle: None,
            work_seconds: if stored.is_some() && !fit.is_new() { INITIAL_WORK_SECONDS } else { 0.0 },
        };
        bank.update_weights(response);
        bank
    }

    pub fn best(&self) -> &Filter {
        &self.filters[self.best]
    }

    /// Updates all filters with an observation that came `seconds` after the last one, under a load of `work` watts
    /// above idle. Returns the best filter's residual after the update, and the fraction of that residual which is not
    /// due to the uncertain timestamp or to load that the fast meters do not show.
    pub fn learn(
        &mut self,
        observation: &Observation,
        seconds: f64,
        work: f64,
        gains_are_new: bool,
        history: &LoadHistory,
        response: &mut Response,
    ) -> (Power, f64) {
        let (watts, load) = (observation.watts, self.best().window_load(observation, history));
        if let Some(before) = self.last_watts.replace(watts) {
            self.swing = (watts - before).abs().max(SWING_DECAY * self.swing);
        }
        let Uncertainty { meter_variance, load_variance, min_jump, aliasing } =
            self.uncertainty(observation, &load, work, gains_are_new, history, response);
        let is_repeated = matches!(observation.kind, Kind::Repeated(_));
        let changes_scores = (watts - self.best().expects(load.terms)).abs() >= 2.0 * aliasing;
        // A filter loses score both for its residual and for its variance. A new node has seen few changes of load, so
        // a wrong guess can have the lowest variance by luck. Repeated watts must not add to that filter's lead.
        let scores_variance = !gains_are_new || !is_repeated;
        let variance = meter_variance + load_variance;
        for filter in &mut self.filters {
            let own_load = filter.window_load(observation, history);
            let residual_cost = filter.learn(watts, &own_load, variance, min_jump, seconds);
            let variance_cost = if scores_variance { filter.residual_variance.ln() / 2.0 } else { 0.0 };
            filter.score -= if changes_scores { residual_cost + variance_cost } else { 0.0 };
        }
        self.update_weights(response);
        if work <= MAX_IDLE_WORK * watts {
            let watts = self.weighted_mean(|filter| filter.expects(load.terms));
            self.last_idle = Some(Idle { terms: load.terms, watts });
        } else {
            self.work_seconds += seconds;
        }

        let best = self.best();
        if !is_repeated {
            let excess =
                (best.z_score.powi(2).min(MAX_NOISE_STEPS) - 1.0) * meter_variance / best.residual_variance;
            response.noise = Some(relative_noise(response) * (NOISE_STEP * excess).exp());
        }
        self.note_timing(observation, response);
        let load = best.window_load(observation, history);
        let residual = Power::from_watts(watts - best.expects(load.terms));
        (residual, meter_variance / (variance + load.timing_variance))
    }

    /// All filters get the same uncertainty. If it grew with each filter's window, long windows would score worse.
    fn uncertainty(
        &self,
        observation: &Observation,
        load: &WindowLoad,
        work: f64,
        gains_are_new: bool,
        history: &LoadHistory,
        response: &Response,
    ) -> Uncertainty {
        let (watts, window) = (observation.watts, self.best().window(observation));
        let max_swing = 2.0 * self.swing;
        let [flicker, min_jump] =
            [USUAL_FLICKER, MAX_FLICKER].map(|fraction| (fraction * work / window.powi(2)).min(max_swing));
        let step = match observation.kind {
            Kind::Counted(timing_error) => watts * timing_error.as_secs_f64() / window,
            _ => response.resolution.map_or(f64::MAX, Power::as_f64).min(COARSEST_RESOLUTION * watts),
        };
        // A rounding error is uniformly distributed over one step, and no meter is finer than a watt.
        let meter_variance = (relative_noise(response) * watts).powi(2) + step.max(1.0).powi(2) / 12.0;

        let is_sample = !gains_are_new && (response.only_samples() || window < SHORT_WINDOW);
        let same_phase_variance = if is_sample { SAME_PHASE_RUN * load.timing_variance } else { 0.0 };
        let flicker_run =
            response.refresh.map_or(1.0, |time| (QUICK_REFRESH / time.as_secs_f64().max(1.0)).max(1.0));
        let outdated = if let Kind::Repeated(error) = observation.kind { error } else { 0.0 };
        let allows_aliasing = self.work_seconds >= INITIAL_WORK_SECONDS && response.window.is_some();
        let aliasing = if allows_aliasing { ALIASED_SECONDS * work / window } else { 0.0 };
        let before_history = history.extrapolation_error(observation.at - observation.age / 2, window);
        let errors = [outdated, before_history, aliasing.min(max_swing)];
        let load_variance = flicker_run * flicker.powi(2) + same_phase_variance + dot(&errors, &errors);
        Uncertainty { meter_variance, load_variance, min_jump, aliasing }
    }

    /// Notes the best window and delay in `response`, once the filters agree on them.
    fn note_timing(&self, observation: &Observation, response: &mut Response) {
        let best = self.best().timing();
        if self.weighted_mean(|filter| distance(filter.timing(), best)) < AGREED_DISTANCE {
            let window = observation.window.map_or(best.window, |window| window.as_secs_f64());
            [response.window, response.delay] =
                [window, best.delay.max(0.0)].map(|seconds| Duration::try_from_secs_f64(seconds).ok());
        }
    }

    fn weighted_mean(&self, of: impl Fn(&Filter) -> f64) -> f64 {
        self.filters.iter().zip(&self.weights).map(|(filter, weight)| weight * of(filter)).sum()
    }

    /// Weights the filters by their scores less their penalties, and lets those far behind catch up with the best.
    fn update_weights(&mut self, response: &Response) {
        let usual_window = response.refresh.map_or(0.0, |refresh| refresh.as_secs_f64()).max(USUAL_WINDOW);
        // If the meter leaves the GPUs out, their usual gain is lower by 1.
        let gpu_offset = f64::from(!self.covers_gpus);
        let outside_usual = |gain: f64| (gain - gain.clamp(MIN_USUAL_GAIN, MAX_USUAL_GAIN)).abs();
        let gain_oddness = |filter: &Filter| {
            outside_usual(filter.state[CPU]).max(outside_usual(filter.state[GPUS] + gpu_offset))
        };
        let log_weight = |filter: &Filter| {
            filter.score
                - WINDOW_PENALTY * (filter.state[WINDOW] / usual_window).ln().abs()
                - DELAY_PENALTY * filter.state[DELAY]
                - GAIN_PENALTY * gain_oddness(filter)
        };
        self.weights.clear();
        self.weights.extend(self.filters.iter().map(log_weight));
        let ranked = self.weights.iter().copied().enumerate();
        let (index, top) = ranked.max_by(|(_, one), (_, other)| one.total_cmp(other)).unwrap_or_default();
        self.weights.iter_mut().for_each(|weight| *weight = (*weight - top).exp());
        let sum: f64 = self.weights.iter().sum();
        self.weights.iter_mut().for_each(|weight| *weight /= sum);
        self.best = index;
        let best = self.filters[index];
        for filter in &mut self.filters {
            filter.score -= best.score;
            if filter.score < -MAX_LEAD {
                filter.restart_from(&best, -MAX_LEAD);
            } else if filter.score < -CLEAR_LEAD && gain_oddness(filter) > gain_oddness(&best) {
                filter.take_gains(&best);
            }
        }
    }

    pub fn belief(&self) -> Belief {
        Belief::of(self.filters.iter().zip(&self.weights), self.last_idle)
    }
}
