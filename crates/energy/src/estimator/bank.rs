//! A filter for each guess at the meter's window and delay. Each counts by how well it has predicted the meter.

use std::time::Duration;

use super::belief::{Belief, Idle};
use super::figures::{Figure, Kind};
use super::filter::{CPU, DELAY, Filter, GPUS, Seen, WINDOW, dot};
use super::learned::{Fit, Response};
use super::load_history::LoadHistory;
use crate::energy::Power;

/// The guesses, in seconds. ACPI's meters often average over five minutes. They lie closest where a window is about as
/// long as a node's first steps, because a wrong window then passes for a higher gain.
const WINDOWS: [f64; 10] = [1.0, 2.3, 5.0, 10.0, 18.0, 30.0, 43.0, 60.0, 130.0, 300.0];
const DELAYS: [f64; 4] = [0.0, 2.0, 4.5, 7.5];
/// No score falls further behind the best, so that a meter whose settings change is learned anew.
const LONGEST_LEAD: f64 = 40.0;
/// A guess that is this far behind takes the gains of the best, if its own are less usual. A long loop tells little of
/// the gains, so a guess with wrong ones could otherwise take the lead.
const CLEAR_LEAD: f64 = 8.0;
/// After a restart, a guess begins this far behind for each unit of its `distance` from what was learned.
const HEAD_START: f64 = 10.0;
/// A window is usually about the refresh, or else this many seconds. A guess loses `ODD_WINDOW` of its score for
/// each factor of e from that, and `ODD_DELAY` for each second of delay.
const USUAL_WINDOW: f64 = 2.5;
const ODD_WINDOW: f64 = 0.6;
const ODD_DELAY: f64 = 0.3;
/// A gain outside the usual range is more often due to a wrong guess than to the node. The guess loses `ODD_GAIN`
/// times the distance.
const USUAL_GAINS: [f64; 2] = [1.0, 1.3];
const ODD_GAIN: f64 = 10.0;
/// The window and the delay count as learned when the guesses are this near the best, by `distance`.
const AGREEMENT: f64 = 0.3;

/// A meter's noise as a part of its watts: the least, that which is assumed at first, and the most.
const NOISE: [f64; 3] = [0.003, 0.01, 0.1];
/// One figure changes the noise by about this part of itself, and by at most `LOUDEST` times as much.
const NOISE_STEP: f64 = 0.03;
const LOUDEST: f64 = 8.0;
/// A meter's steps are taken to be at most this part of its watts. A load that jumps shows no smaller ones.
const COARSEST: f64 = 0.03;
/// Within a second, the load swings by a part of what it is above idle: usually by the first, and for several
/// figures in a row by up to the second. The fast meters do not show that, and a meter with a short window does.
const FLICKER: [f64; 2] = [0.05, 0.8];
/// It is taken to be at most twice the largest recent change from one figure to the next. With each figure, an
/// older change counts only this part.
const CALMING: f64 = 0.7;
/// A meter that is renewed more often than this many seconds hits the same phase of that swing many times in a row,
/// so each of its figures counts less.
const QUICK_REFRESH: f64 = 4.0;
/// A meter that only samples, or whose window is under `SHORT_WINDOW` seconds, can hit the same phase of a loop about
/// this many times in a row. Once the gains are no longer new, such a run of figures counts only as one.
const SAME_PHASE: f64 = 20.0;
const SHORT_WINDOW: f64 = 1.5;
/// The fast meters are read each second, so a loop of about that period shows in them as slow waves that the node never
/// drew. The joules in a window can be off by the work of this many seconds. A miss of under twice that changes no
/// guess's score. Otherwise a long loop would teach a wrong gain or window.
const HIDDEN_SECONDS: f64 = 0.3;
/// That holds only after this many seconds of work. Until then, the guesses need all the evidence that there is.
const FIRST_WORK: f64 = 300.0;
/// A figure shows an idle node if the work in its window is at most this part of its watts. The limit is low, because
/// the true window may hold more work than the guessed one.
const NO_WORK: f64 = 0.04;

#[derive(Clone, Debug, PartialEq)]
pub struct Bank {
    filters: Vec<Filter>,
    /// How much each counts. They add up to one.
    weights: Vec<f64>,
    best: usize,
    covers_gpus: bool,
    /// The last figure, and by how much the figures have lately changed from one to the next.
    swing: Option<(f64, f64)>,
    /// The last figure without work.
    last_idle: Option<Idle>,
    /// The seconds of work that the figures have shown.
    worked: f64,
}

/// How far apart two windows and delays are. 1 is a factor of e in the window, or 2 s of delay.
fn distance(one: [f64; 2], other: [f64; 2]) -> f64 {
    (one[0] / other[0]).ln().abs() + (one[1] - other[1]).abs() / 2.0
}

fn timing(filter: &Filter) -> [f64; 2] {
    [filter.state[WINDOW], filter.state[DELAY]]
}

impl Bank {
    /// If the figures say what their window is, only the delay is guessed.
    pub fn new(fit: &Fit, response: &Response, covers_gpus: bool, has_window: bool) -> Self {
        let known = response.window.zip(response.delay).map(|(window, delay)| {
            [if has_window { WINDOWS[0] } else { window.as_secs_f64() }, delay.as_secs_f64()]
        });
        let windows = if has_window { &WINDOWS[..1] } else { &WINDOWS };
        let guesses = windows.iter().flat_map(|&window| DELAYS.map(|delay| [window, delay]));
        let score =
            |guess| known.map_or(0.0, |known| -(HEAD_START * distance(guess, known)).min(LONGEST_LEAD));
        let filters = guesses.map(|guess| Filter::new(fit, covers_gpus, guess, score(guess))).collect();
        let worked = if known.is_some() && !fit.is_new() { FIRST_WORK } else { 0.0 };
        let mut bank =
            Self { filters, weights: Vec::new(), best: 0, swing: None, last_idle: None, worked, covers_gpus };
        bank.weigh(response);
        bank
    }

    pub fn best(&self) -> &Filter {
        &self.filters[self.best]
    }

    /// Takes in a figure that came `seconds` after the last, under a load of `work` watts above idle. Returns the
    /// watts of it that the best rest and gains do not explain, and the part of them that is not due to its unknown time.
    pub fn learn(
        &mut self,
        figure: &Figure,
        seconds: f64,
        work: f64,
        is_new: bool,
        history: &LoadHistory,
        response: &mut Response,
    ) -> (Power, f64) {
        let (watts, window) = (figure.watts, self.best().window(figure));
        let swing = self.swing.map_or(0.0, |(before, swing)| (watts - before).abs().max(CALMING * swing));
        self.swing = Some((watts, swing));
        let [flicker, least_jump] = FLICKER.map(|part| (part * work / window.powi(2)).min(2.0 * swing));
        let step = match figure.kind {
            Kind::Counted(time_doubt) => watts * time_doubt.as_secs_f64() / window,
            _ => response.resolution.map_or(f64::MAX, Power::as_f64).min(COARSEST * watts),
        };
        let scatter =
            response.noise.filter(|noise| noise.is_finite()).unwrap_or(NOISE[1]).clamp(NOISE[0], NOISE[2]);
        // Rounding to a step has the variance of an even spread, and no meter is finer than a watt.
        let noise = (scatter * watts).powi(2) + step.max(1.0).powi(2) / 12.0;
        let is_sample = !is_new && (response.only_samples() || window < SHORT_WINDOW);
        let Seen { terms, unsure, .. } = self.best().see(figure, history);
        let repeats = if is_sample { SAME_PHASE * unsure } else { 0.0 };
        let run = response.refresh.map_or(1.0, |time| (QUICK_REFRESH / time.as_secs_f64().max(1.0)).max(1.0));
        let outdated = if let Kind::Repeated(doubt) = figure.kind { Some(doubt) } else { None };
        // All filters get the same doubt. A doubt that grew with the window would count against the long guesses.
        let unread = history.doubt(figure.at - figure.age / 2, window);
        let is_past_first_work = self.worked >= FIRST_WORK && response.window.is_some();
        let hidden = if is_past_first_work { HIDDEN_SECONDS * work / window } else { 0.0 };
        let doubts = [outdated.unwrap_or(0.0), unread, hidden.min(2.0 * swing)];
        let unseen = run * flicker.powi(2) + repeats + dot(&doubts, &doubts);
        let tells_timing = (watts - self.best().expects(terms)).abs() >= 2.0 * hidden;
        // A guess loses score by its miss and by its variance. At a new node's few edges, a wrong guess can have the
        // least variance by luck. Watts that are only repeated must not add to its lead.
        let counts_variance = !is_new || outdated.is_none();
        for filter in &mut self.filters {
            let missed =
                filter.learn(watts, &filter.see(figure, history), noise + unseen, least_jump, seconds);
            let spread = if counts_variance { filter.variance.ln() / 2.0 } else { 0.0 };
            filter.score -= if tells_timing { missed + spread } else { 0.0 };
        }
        self.weigh(response);
        if work <= NO_WORK * watts {
            let weighted = self.filters.iter().zip(&self.weights);
            let watts = weighted.map(|(filter, weight)| weight * filter.expects(terms)).sum();
            self.last_idle = Some(Idle { terms, watts });
        } else {
            self.worked += seconds;
        }

        let best = self.best();
        if outdated.is_none() {
            let excess = (best.miss.powi(2).min(LOUDEST) - 1.0) * noise / best.variance;
            response.noise = Some(scatter * (NOISE_STEP * excess).exp());
        }
        let distances = self
            .filters
            .iter()
            .zip(&self.weights)
            .map(|(filter, weight)| weight * distance(timing(filter), timing(best)));
        if distances.sum::<f64>() < AGREEMENT {
            let window = figure.window.map_or(best.state[WINDOW], |window| window.as_secs_f64());
            [response.window, response.delay] =
                [window, best.state[DELAY].max(0.0)].map(|seconds| Duration::try_from_secs_f64(seconds).ok());
        }
        let seen = best.see(figure, history);
        (Power::from_watts(watts - best.expects(seen.terms)), noise / (noise + unseen + seen.unsure))
    }

    fn weigh(&mut self, response: &Response) {
        let usual = response.refresh.map_or(0.0, |refresh| refresh.as_secs_f64()).max(USUAL_WINDOW);
        let left_out = f64::from(!self.covers_gpus);
        let outside = |gain: f64| (gain - gain.clamp(USUAL_GAINS[0], USUAL_GAINS[1])).abs();
        let oddness =
            |filter: &Filter| outside(filter.state[CPU]).max(outside(filter.state[GPUS] + left_out));
        let odds = |filter: &Filter| {
            let state = &filter.state;
            filter.score
                - ODD_WINDOW * (state[WINDOW] / usual).ln().abs()
                - ODD_DELAY * state[DELAY]
                - ODD_GAIN * oddness(filter)
        };
        self.weights.clear();
        self.weights.extend(self.filters.iter().map(odds));
        let ranked = self.weights.iter().copied().enumerate();
        let (index, top) = ranked.max_by(|one, other| one.1.total_cmp(&other.1)).unwrap_or_default();
        self.weights.iter_mut().for_each(|weight| *weight = (*weight - top).exp());
        let sum: f64 = self.weights.iter().sum();
        self.weights.iter_mut().for_each(|weight| *weight /= sum);
        self.best = index;
        let best = self.filters[index];
        for filter in &mut self.filters {
            filter.score -= best.score;
            if filter.score < -LONGEST_LEAD {
                filter.restart_from(&best, -LONGEST_LEAD);
            } else if filter.score < -CLEAR_LEAD && oddness(filter) > oddness(&best) {
                filter.take_gains(&best);
            }
        }
    }

    pub fn belief(&self) -> Belief {
        Belief::of(self.filters.iter().zip(&self.weights), self.last_idle)
    }
}
