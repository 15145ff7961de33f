//! A Kalman filter over the rest, the gains, and the meter's window and delay near one guess at them.

use std::array::from_fn;

use super::figures::Figure;
use super::learned::{Fit, Gain};
use super::load_history::{LoadHistory, Terms};
use crate::energy::Power;
use crate::energy::node::model::LEAST_PART;

// The places in the state. The rest is in watts, and the window and the delay are in seconds.
pub const REST: usize = 0;
pub const CPU: usize = 1;
pub const GPUS: usize = 2;
pub const FANS: usize = 3;
pub const WINDOW: usize = 4;
pub const DELAY: usize = 5;
/// `see` smooths the load, so a loop's swing looks smaller than the meter shows it. This is how many times the part
/// that was smoothed away must be added again. Without it, a long loop would bend the gains to make up the difference.
const SHARPNESS: usize = 6;
const STATES: usize = 7;
/// The places of the gains, in the order of `Terms`, each with the least and the most that a node can have.
const GAINS: [(usize, f64, f64); 3] = [(CPU, -0.1, 2.5), (GPUS, -0.1, 1.7), (FANS, -0.05, 0.3)];

/// The doubts, as standard deviations, before anything is learned. The supplies lose about a tenth of every
/// watt, so what one gain shows also moves the other. A node may draw 1.8 W for each watt of RAPL, and its meter
/// may leave the GPUs out.
const SUPPLY_DOUBT: f64 = 0.2;
const FIRST_DOUBTS: Terms = [0.3, 0.3, 0.04];
/// The doubt about the gain of GPUs that the meter leaves out, which is only their losses.
const LOSS_DOUBT: f64 = 0.1;
/// The doubt about the rest in watts: before the first figure, and after a restart.
const REST_DOUBTS: [f64; 2] = [10_000.0, 20.0];
/// The doubt about a guess at the window, as a part of it, and at the delay, in seconds.
const TIMING_DOUBTS: [f64; 2] = [0.15, 0.6];
/// The doubt about the sharpness, which begins at zero, and the least and the most that it can be.
const SHARPNESS_DOUBT: f64 = 2.0;
const SHARPNESS_RANGE: [f64; 2] = [-2.0, 6.0];
/// How far a filter may leave its guess: a factor on the window, and seconds of delay. The next guess is nearer.
const TIMING_REACH: [f64; 2] = [1.6, 2.0];

/// How far each state drifts in a second. That of the rest is a part of the node's power, and that of the window
/// a part of itself. The delay drifts with the time from the meter's refresh to our reading.
const REST_DRIFT: f64 = 0.002;
const GAIN_DRIFT: f64 = 0.0002;
const WINDOW_DRIFT: f64 = 0.0002;
const DELAY_DRIFT: f64 = 0.01;

/// The fast meters are read each second, so they cannot tell a shorter window, in seconds, nor its time more closely.
pub const SHORTEST_WINDOW: f64 = 1.0;
const TIME_DOUBT: f64 = 0.4;
/// Under a loop, the figures of some phases seem surer than the others, and would pull the rest their way. So each is
/// at least as unsure as those of the last `RECENT_SECONDS`, but at most `MOST_UNSURE` times its own variance.
/// A steady load therefore counts in full at once.
const RECENT_SECONDS: f64 = 20.0;
const MOST_UNSURE: f64 = 30.0;
/// One figure makes up at most this part of the recent ones.
const LARGEST_PART: f64 = 0.3;
/// A miss of this many standard deviations is surprising. Two in a row mean that the node has changed.
const SURPRISE: f64 = 3.0;
/// The doubt that this adds to a gain, if its load has just changed by as much as the miss.
const JUMP_DOUBT: f64 = 0.3;
/// Misses are scored by Student's distribution with these degrees of freedom, so that one odd figure decides nothing.
const FREEDOM: f64 = 4.0;

type Vector = [f64; STATES];

/// The load that a figure shows, by one filter's window and delay.
pub struct Seen {
    pub terms: Terms,
    /// The variance of the figure, in square watts, that comes of not knowing its time.
    pub unsure: f64,
    /// The watts by which it would rise with a second more of window, a second more of delay, and one more of sharpness.
    slopes: [f64; 3],
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Filter {
    pub state: Vector,
    pub covariance: [Vector; STATES],
    /// The window and the delay that it began with.
    guess: [f64; 2],
    /// The logarithm of how well it has predicted the figures.
    pub score: f64,
    /// The last miss in standard deviations, and the variance that this was measured by.
    pub miss: f64,
    pub variance: f64,
    /// The load at the last figure, and at the last that was no surprise.
    load: Terms,
    held_at: Option<Terms>,
    /// The mean of `Seen::unsure` over the recent figures.
    unsure: f64,
}

pub fn dot<const N: usize>(one: &[f64; N], other: &[f64; N]) -> f64 {
    one.iter().zip(other).map(|(one, other)| one * other).sum()
}

impl Filter {
    pub fn new(fit: &Fit, covers_gpus: bool, guess: [f64; 2], score: f64) -> Self {
        let (mut state, mut covariance) =
            ([0.0, 1.0, covers_gpus.into(), 0.0, 0.0, 0.0, 0.0], [[0.0; STATES]; STATES]);
        state[REST] = fit.rest.map_or(0.0, Power::as_f64);
        covariance[REST][REST] = REST_DOUBTS[usize::from(fit.rest.is_some())].powi(2);
        for (term, known) in [fit.cpu, fit.gpus, fit.fans].into_iter().enumerate() {
            let (place, least, most) = GAINS[term];
            let known = known.filter(|gain| (least..=most).contains(&gain.value) && gain.doubt <= 1.0);
            let first = if place == GPUS && !covers_gpus { LOSS_DOUBT } else { FIRST_DOUBTS[term] };
            let (value, doubt) = known.map_or((state[place], first), |gain| (gain.value, gain.doubt));
            (state[place], covariance[place][place]) = (value, doubt.powi(2));
        }
        if covers_gpus && fit.cpu.is_none() && fit.gpus.is_none() {
            [covariance[CPU][GPUS], covariance[GPUS][CPU]] = [SUPPLY_DOUBT.powi(2); 2];
        }
        Self {
            state,
            covariance,
            guess,
            score,
            miss: 0.0,
            variance: 1.0,
            load: Terms::default(),
            held_at: None,
            unsure: 0.0,
        }
        .at_guess(guess)
    }

    /// The same rest and gains, with the timing begun anew at `guess`.
    fn at_guess(mut self, guess: [f64; 2]) -> Self {
        for (place, value, doubt) in [
            (WINDOW, guess[0], TIMING_DOUBTS[0] * guess[0]),
            (DELAY, guess[1], TIMING_DOUBTS[1]),
            (SHARPNESS, 0.0, SHARPNESS_DOUBT),
        ] {
            self.covariance.iter_mut().for_each(|row| row[place] = 0.0);
            self.covariance[place] = [0.0; STATES];
            (self.state[place], self.covariance[place][place]) = (value, doubt.powi(2));
        }
        Self { guess, miss: 0.0, ..self }
    }

    /// Starts again from what `best` has learned. A wrong guess would otherwise bend its gains to fit the figures.
    pub fn restart_from(&mut self, best: &Self, score: f64) {
        *self = Self { score, unsure: self.unsure, ..best.at_guess(self.guess) };
    }

    /// Takes the gains that `best` has learned, and keeps what it expects under the load that it last saw.
    pub fn take_gains(&mut self, best: &Self) {
        for ((place, ..), load) in GAINS.into_iter().zip(self.load) {
            if best.gain(place).is_learned() {
                self.set_gain(place, best.state[place], load);
            }
        }
    }

    /// The rest makes up for the change, so that as much is expected as before under that gain's `load`.
    fn set_gain(&mut self, place: usize, gain: f64, load: f64) {
        self.state[REST] += (std::mem::replace(&mut self.state[place], gain) - gain) * load;
    }

    pub fn window(&self, figure: &Figure) -> f64 {
        figure.window.map_or(self.state[WINDOW], |window| window.as_secs_f64()).max(SHORTEST_WINDOW)
    }

    /// The watts that the meter shows under this load.
    pub fn expects(&self, [cpu, gpus, heat]: Terms) -> f64 {
        dot(&self.state, &[1.0, cpu, gpus, heat, 0.0, 0.0, 0.0])
    }

    /// Whether it expects less than `LEAST_PART` of the load, as only a rest far below zero can make it do.
    /// A gain below 1 lowers that limit.
    pub fn expects_too_little(&self, terms @ [cpu, gpus, _]: Terms) -> bool {
        self.expects(terms) < LEAST_PART * (self.state[CPU].min(1.0) * cpu + self.state[GPUS].min(1.0) * gpus)
    }

    pub fn gain(&self, place: usize) -> Gain {
        Gain { value: self.state[place], doubt: self.covariance[place][place].sqrt(), ..Gain::default() }
    }

    pub fn is_surprised(&self) -> bool {
        self.miss.abs() > SURPRISE
    }

    /// Looks up the load in the figure's window, at its likeliest time and a little before and after.
    pub fn see(&self, figure: &Figure, history: &LoadHistory) -> Seen {
        let (now, age, window) = (figure.at.seconds(), figure.age.as_secs_f64(), self.window(figure));
        // A time that is spread evenly over its age has a standard deviation of about a third of that.
        let shift = TIME_DOUBT + age / 3.0;
        let ends = [-shift, 0.0, shift].map(|shift| (now - age / 2.0 - self.state[DELAY] + shift).min(now));
        let starts = ends.map(|end| history.totals_at(end - window));
        let loads: [Terms; 3] = from_fn(|time| {
            let end = history.totals_at(ends[time]);
            from_fn(|term| (end[term] - starts[time][term]) / window)
        });
        let terms = from_fn(|term| (loads[0][term] + 2.0 * loads[1][term] + loads[2][term]) / 4.0);
        let off = |load| self.expects(load) - self.expects(terms);
        let (misses, span) = (loads.map(off), (ends[2] - ends[0]).max(TIME_DOUBT));
        let at_start = from_fn(|term| (starts[2][term] - starts[0][term]) / span);
        let by_window = if figure.window.is_some() { 0.0 } else { off(at_start) / window };
        // The times end at the present. Where that shortens their span, the variance is scaled up to the full span.
        let unsure = dot(&misses, &misses) / 3.0 * (2.0 * shift / span).powi(2);
        Seen { terms, unsure, slopes: [by_window, (misses[0] - misses[2]) / span, misses[1]] }
    }

    /// The watts that the meter can have shown at each half second of the figure's age, if its window is under half that.
    pub fn possible_samples(&self, figure: &Figure, history: &LoadHistory) -> impl Iterator<Item = f64> {
        let (window, age) = (self.window(figure), figure.age.as_secs_f64());
        let count = if window < age / 2.0 { (2.0 * age) as u32 } else { 0 };
        let latest = figure.at.seconds() - self.state[DELAY].max(0.0);
        (0..count)
            .map(move |halves| self.expects(history.mean_terms(latest - f64::from(halves) / 2.0, window)))
    }

    /// Takes in a figure whose noise has the variance `noise`, and which came `seconds` after the last. Misses of
    /// less than `least_jump` watts are never taken for a change of the node. Returns the score lost by the miss.
    pub fn learn(&mut self, watts: f64, seen: &Seen, noise: f64, least_jump: f64, seconds: f64) -> f64 {
        let held_at = *self.held_at.get_or_insert(seen.terms);
        self.load = seen.terms;
        self.drift(watts, held_at, seconds);
        let ([cpu, gpus, heat], [by_window, by_delay, by_sharpness]) = (seen.terms, seen.slopes);
        let slopes = [1.0, cpu, gpus, heat, by_window, by_delay, by_sharpness];
        let miss = watts - self.expects(seen.terms) - self.state[SHARPNESS] * by_sharpness;
        self.unsure += (seen.unsure - self.unsure) * (seconds / RECENT_SECONDS).min(LARGEST_PART);
        let mut noise = noise + seen.unsure.max(self.unsure.min(MOST_UNSURE * seen.unsure));
        let was_surprised = self.is_surprised() && self.miss * miss > 0.0;
        self.variance = dot(&self.covariance.map(|row| dot(&row, &slopes)), &slopes).max(0.0) + noise;
        self.miss = miss / self.variance.sqrt();
        let cost = (FREEDOM + 1.0) * (self.miss.powi(2) / FREEDOM).ln_1p() / 2.0;

        if self.is_surprised() && was_surprised && miss.abs() > least_jump {
            // The rest can rise by any amount, but cannot fall by more than there is of it.
            self.covariance[REST][REST] += miss.max(-self.state[REST].abs() - REST_DOUBTS[1]).powi(2);
            for (term, place) in [CPU, GPUS].into_iter().enumerate() {
                let ratio = ((seen.terms[term] - held_at[term]) / miss).powi(2);
                self.loosen(place, held_at[term], (JUMP_DOUBT * ratio.min(ratio.recip())).powi(2));
            }
            self.miss = 0.0;
        }
        if self.is_surprised() {
            noise += self.variance * ((self.miss / SURPRISE).powi(2) - 1.0);
        } else {
            self.held_at = Some(seen.terms);
        }
        let shared = self.covariance.map(|row| dot(&row, &slopes));
        let variance = dot(&shared, &slopes).max(0.0) + noise;
        for (place, part) in shared.into_iter().enumerate() {
            self.state[place] += part / variance * miss;
            let row = self.covariance[place];
            self.covariance[place] = from_fn(|other| row[other] - part * shared[other] / variance);
        }
        self.keep_in_bounds(seen.terms);
        cost
    }

    fn drift(&mut self, watts: f64, load: Terms, seconds: f64) {
        let drifts = [REST_DRIFT * watts, WINDOW_DRIFT * self.state[WINDOW], DELAY_DRIFT];
        let most = [f64::MAX, TIMING_DOUBTS[0] * self.guess[0], TIMING_DOUBTS[1]];
        for (index, place) in [REST, WINDOW, DELAY].into_iter().enumerate() {
            if self.covariance[place][place].sqrt() < most[index] {
                self.covariance[place][place] += drifts[index].powi(2) * seconds;
            }
        }
        for (term, (place, ..)) in GAINS.into_iter().enumerate() {
            if self.covariance[place][place].sqrt() < FIRST_DOUBTS[term] {
                self.loosen(place, load[term], GAIN_DRIFT.powi(2) * seconds);
            }
        }
    }

    /// Adds doubt about a gain, but none about the node's power while that gain's load is `load`.
    fn loosen(&mut self, gain: usize, load: f64, variance: f64) {
        self.covariance[gain][gain] += variance;
        self.covariance[REST][gain] -= variance * load;
        self.covariance[gain][REST] -= variance * load;
        self.covariance[REST][REST] += variance * load * load;
    }

    /// What a gain cannot be goes to the rest.
    fn keep_in_bounds(&mut self, load: Terms) {
        for ((place, least, most), load) in GAINS.into_iter().zip(load) {
            self.set_gain(place, self.state[place].clamp(least, most), load);
        }
        let state = &mut self.state;
        let ([window, delay], [factor, seconds]) = (self.guess, TIMING_REACH);
        state[WINDOW] = state[WINDOW].clamp(window / factor, window * factor).max(SHORTEST_WINDOW);
        // It is counted from the middle of the time in which the figure can have been taken, so it can be negative.
        state[DELAY] = state[DELAY].clamp(delay - seconds, delay + seconds).max(-SHORTEST_WINDOW);
        state[SHARPNESS] = state[SHARPNESS].clamp(SHARPNESS_RANGE[0], SHARPNESS_RANGE[1]);
    }
}
