//! Learns from any work how the node's meter depends on the fast meters, and corrects wrong charges.
//!
//! An *observation* is one value of the node's meter, in watts. It is compared with the load in the window that the
//! meter averaged over, so the load need not be steady. The *load* is what the fast meters read, and *work* is load
//! above idle. A *residual* is the observed watts less the expected watts.
//!
//! ```text
//! readings ─▶ observations ─▶ standstill ─▶ bank of filters ─▶ Fit, Response
//!                                 ▲              ▲                  │
//! fast meters ──────────────▶ load history ──────┘                  ▼
//!                                 └───────────────────────────▶ revision ─▶ Correction
//! ```

mod bank;
mod belief;
mod filter;
pub mod learned;
pub mod load_history;
mod observations;
mod revision;
mod standstill;
pub(crate) mod unread_gpus;

use std::collections::VecDeque;
use std::time::Duration;

use self::bank::Bank;
use self::belief::Belief;
use self::filter::{DELAY, SHORTEST_WINDOW, WINDOW};
use self::learned::{Fit, NEW_UNTIL, Response};
use self::load_history::{LoadHistory, Terms, load_of};
use self::observations::{Kind, Observation, Observer, USUAL_REFRESH};
use self::revision::{Revision, RevisionInputs};
use self::standstill::Standstill;
use self::unread_gpus::Checkpoint;
use super::accounts::Correction;
use super::{Energy, FRESH, Moment, Power};
use crate::model::{Model, Parts};

/// Every meter is assumed to refresh its watts at least this often.
pub(crate) const SLOWEST_REFRESH: Duration = Duration::from_secs(60);
/// The first observation waits for this much load history, so that one tick of a counter is not mistaken for the load.
const SHORTEST_HISTORY: Duration = Duration::from_millis(150);
/// Until the meter's window is learned, an observation needs at most this many seconds of history.
const LONGEST_GUESSED_WINDOW: f64 = 60.0;
/// After a gap of this long between observations, the time before the gap is no longer revised.
const LONGEST_GAP: Duration = Duration::from_secs(30);
/// A load counts as work if it exceeds the idle load by this fraction of the node's power.
const MIN_WORK: f64 = 0.1;
/// If the window may be this fraction of the refresh, the meter sees all of the node's energy, and the total follows
/// it.
const FULL_COVERAGE: f64 = 0.8;
/// While a fast meter is silent, at most this many observations wait for it.
const MOST_WAITING: usize = 128;

/// An observation, and what the meter should have shown.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Comparison {
    pub at: Moment,
    pub watts: f64,
    /// The fast meters' watts in the observation's window.
    pub load: Parts,
    /// By how many watts the observation can be off, because its timestamp or its load is uncertain.
    pub uncertainty: f64,
    /// When the meter's watts last changed, and the load at that time.
    pub moved_at: Moment,
    pub load_when_moved: Parts,
    /// By how many watts the meter should have changed since `moved_at`, if that is too much for it to miss.
    pub missed_change: Option<Parts>,
}

/// The estimator is not stored. A new one starts from the `Fit` and the `Response` of the one before.
#[derive(Clone, Debug, PartialEq)]
pub struct Estimator {
    pub history: LoadHistory,
    fit: Fit,
    pub response: Response,
    read_at: Moment,
    observer: Observer,
    /// The observations that are newer than the end of the history.
    waiting: VecDeque<Observation>,
    standstill: Option<Standstill>,
    bank: Bank,
    belief: Belief,
    pub covers_gpus: bool,
    /// The lowest load in the window of any observation, even a stale one.
    idle: Option<Parts>,
    /// The last observation that the filters learned from, and the load in its window.
    last_learned: Option<Observation>,
    last_learned_load: Terms,
    pub revision: Revision,
    /// Set while a GPU is unread.
    checkpoint: Option<Checkpoint>,
    /// The history has the true load from this time on. The fast meters may have had a gap before the first reading.
    known_from: Moment,
}

/// Whether the processors are at work, and whether the GPUs are, on a node that draws `watts`.
fn is_at_work(load: Parts, idle: Parts, watts: f64) -> [bool; 2] {
    [load.cpu - idle.cpu, load.gpus - idle.gpus].map(|work| work > MIN_WORK * watts)
}

impl Estimator {
    /// `at` is the time of the meter's first reading. `has_window` says that it is a counter, or states its window.
    pub fn new(
        history: LoadHistory,
        at: Moment,
        mut fit: Fit,
        response: Response,
        covers_gpus: bool,
        has_window: bool,
    ) -> Self {
        let end = history.end();
        if fit.gpus.is_some_and(|gain| (gain.value.round() > 0.0) != covers_gpus) {
            (fit.gpus, fit.rest) = (None, None);
        }
        let bank = Bank::new(&fit, &response, covers_gpus, has_window);
        Self {
            belief: bank.belief(),
            history,
            bank,
            covers_gpus,
            idle: None,
            fit,
            response,
            read_at: Moment::BOOT,
            observer: Observer::new(&response),
            waiting: VecDeque::new(),
            standstill: None,
            last_learned: None,
            last_learned_load: Terms::default(),
            checkpoint: None,
            known_from: at,
            revision: Revision { revised: end, shown: end, ..Revision::default() },
        }
    }

    /// Starts again, because the assumption that the meter covers the GPUs has changed. Under the wrong assumption,
    /// only work on the processors can have taught the right gain and window, so everything else is dropped.
    pub(crate) fn restart(&mut self, at: Moment, covers_gpus: bool, has_window: bool) {
        let fit = Fit { cpu: self.fit.cpu.filter(|gain| gain.is_learned()), ..Fit::default() };
        let untimed = Response { window: None, delay: None, ..self.response };
        let response = if fit.cpu.is_some() { self.response } else { untimed };
        *self = Self {
            idle: self.idle,
            ..Self::new(self.history.clone(), at, fit, response, covers_gpus, has_window)
        };
    }

    /// If `at` is a new reading, notes it and returns the time of the reading before.
    pub(crate) fn note_reading(&mut self, at: Moment) -> Option<Moment> {
        (at > self.read_at).then(|| std::mem::replace(&mut self.read_at, at))
    }

    pub fn read_watts(&mut self, at: Moment, power: Power, window: Option<Duration>) {
        let observation =
            self.observer.observe_watts(at, power, self.bank.best().state[WINDOW], &mut self.response);
        self.history.window = window.unwrap_or_default();
        self.enqueue(Some(Observation { window, ..observation }));
    }

    /// `timing_error` is the most by which `at` can be off. It is `None` if the counter did not measure all of the time
    /// since its last reading.
    pub(crate) fn read_counter(&mut self, at: Moment, total: Energy, timing_error: Option<Duration>) {
        let observation = self.observer.observe_counter(at, total, timing_error, self.fit.rest.is_none());
        self.enqueue(observation);
    }

    fn enqueue(&mut self, observation: Option<Observation>) {
        self.waiting.extend(observation);
        self.waiting.drain(..self.waiting.len().saturating_sub(MOST_WAITING));
    }

    /// Learns from the next waiting observation, if the history covers its time.
    pub fn learn(&mut self) -> Option<Comparison> {
        let (start, end) = (self.history.start(), self.history.end());
        if end.since(start) < SHORTEST_HISTORY || self.waiting.front()?.at > end + FRESH {
            return None;
        }
        let (observation, best) = (self.waiting.pop_front()?, *self.bank.best());
        let in_window = best.window_load(&observation, &self.history);
        let (at, watts, load) = (observation.at, observation.watts, load_of(in_window.terms));
        // While the window is only a guess, the observation may just as well show only the last few seconds.
        let is_guess = observation.window.or(self.response.window).is_none();
        let earlier_load =
            (load.sum() - self.history.mean_load(at, USUAL_REFRESH.as_secs_f64()).sum()).max(0.0);
        let comparison = Comparison {
            at,
            watts,
            load,
            uncertainty: in_window.timing_variance.sqrt() + if is_guess { earlier_load } else { 0.0 },
            moved_at: at,
            load_when_moved: load,
            missed_change: None,
        };
        // If the rest is unknown, the first observations assume that the load before the history was steady. If it is
        // known, they are skipped.
        let window = best.window(&observation).min(if is_guess { LONGEST_GUESSED_WINDOW } else { f64::MAX });
        let starts_before_history =
            at.since(start.max(self.known_from)).as_secs_f64() < window + best.state[DELAY];
        if starts_before_history
            && self.fit.rest.is_some()
            && (self.last_learned.is_none() || observation.is_counted())
        {
            return Some(Comparison { uncertainty: f64::INFINITY, ..comparison });
        }
        let idle = self.idle.unwrap_or(load);
        self.idle = Some(Parts { cpu: idle.cpu.min(load.cpu), gpus: idle.gpus.min(load.gpus) });
        // A meter that only samples a loop can show nearly the same watts each time, so any change counts.
        let has_moved = observation.kind == Kind::Changed && self.response.only_samples();
        let is_timed = self.response.window.is_some() && !self.fit.is_new();
        // If a learned fit has become impossible, the meter's watts must correct it, even if they stand still.
        let ends_standstill = has_moved || (is_timed && best.expects_too_little(in_window.terms));
        if let Some(since) = self
            .standstill
            .take_if(|still| ends_standstill || still.has_ended(&observation))
            .and_then(|still| still.missed_at)
        {
            // Until the watts have changed twice, the only hint at the refresh is a long wait for their first change.
            let waited = Some(at.since(since).min(SLOWEST_REFRESH)).filter(|&time| time > USUAL_REFRESH);
            self.response.refresh = self.response.refresh.or(waited);
        }
        let new = || Standstill::new(&observation, load, best.window(&observation), is_timed, &self.history);
        let standstill = self.standstill.get_or_insert_with(new);
        // While a GPU is unread, the watts that the meter should show are unknown.
        let missed_change = standstill
            .follow(&observation, &in_window, &best, &self.history)
            .filter(|_| self.checkpoint.is_none());
        let comparison = Comparison {
            moved_at: standstill.since,
            load_when_moved: standstill.loads[0],
            missed_change,
            ..comparison
        };
        let fresh = match observation.kind {
            Kind::Stale => None,
            Kind::Repeated(_) => standstill
                .repeat_error()
                .map(|error| Observation { kind: Kind::Repeated(error), ..observation }),
            _ => missed_change.is_none().then_some(observation),
        };
        // If no new observation comes, an outlier counts as confirmed once the meter has shown it for long enough.
        let is_unchanged = |last: &Observation| {
            (last.kind, last.watts) == (Kind::Changed, watts) && at.since(last.at) > USUAL_REFRESH
        };
        let confirmed = self.last_learned.filter(|last| best.saw_outlier() && is_unchanged(last));
        fresh.or(confirmed).into_iter().for_each(|observation| self.update(observation));
        Some(comparison)
    }

    /// Updates the filters and the fit with `observation`, and tells the revision which time it covers.
    fn update(&mut self, observation: Observation) {
        let passed = self
            .last_learned
            .replace(observation)
            .map_or(Duration::ZERO, |last| observation.at.since(last.at));
        let refresh = observation
            .window
            .filter(|_| observation.is_counted())
            .or(self.response.refresh)
            .unwrap_or(USUAL_REFRESH);
        self.last_learned_load = self.bank.best().window_load(&observation, &self.history).terms;
        let (load, idle) = (load_of(self.last_learned_load), self.idle.unwrap_or_default());
        // If the node has changed, the new fit does not apply to the time that earlier observations covered.
        if self.bank.best().saw_outlier() {
            self.revision.skip_to(self.revision.shown);
        }
        let (residual, timed_fraction) = self.bank.learn(
            &observation,
            passed.as_secs_f64(),
            load.sum() - idle.sum(),
            self.fit.is_new(),
            &self.history,
            &mut self.response,
        );
        let seen = self.work_seen(&observation, passed.min(refresh.max(USUAL_REFRESH)));
        self.belief = self.bank.belief();
        self.fit = self.belief.fit(seen);

        let (best, revision) = (self.bank.best(), &mut self.revision);
        let window = best.window(&observation);
        let middle = (window + observation.age.as_secs_f64()) / 2.0 + best.state[DELAY];
        let shown = Moment::from_seconds(observation.at.seconds() - middle);
        if passed > 2 * refresh + LONGEST_GAP {
            revision.skip_to(shown - refresh);
        }
        // An outlier is billed only after another observation has confirmed it.
        if best.saw_outlier() {
            return;
        }
        revision.shown = shown;
        let sees_all_energy =
            window + SHORTEST_WINDOW > FULL_COVERAGE * refresh.as_secs_f64() && !observation.is_counted();
        revision.timed_residual = residual.times(timed_fraction);
        revision.untimed_residual =
            if sees_all_energy { residual - revision.timed_residual } else { Power::ZERO };
    }

    /// `Gain::seen` for the CPU gain and the GPU gain, after an observation that stands for `time`. An observation
    /// shows the work around the middle of its window best, so only that work counts.
    fn work_seen(&self, observation: &Observation, time: Duration) -> [Duration; 2] {
        let best = self.bank.best();
        let (window, span) = (best.window(observation), time.as_secs_f64().max(SHORTEST_WINDOW));
        let end = observation.at.seconds() - best.state[DELAY].max(0.0) - (window - span).max(0.0) / 2.0;
        let idle = self.idle.unwrap_or_default();
        let [cpu, gpus] =
            is_at_work(self.history.mean_load(Moment::from_seconds(end), span), idle, observation.watts);
        [(self.fit.cpu, cpu), (self.fit.gpus, gpus)].map(|(gain, is_at_work)| {
            gain.unwrap_or_default().seen.saturating_add(time * u32::from(is_at_work)).min(NEW_UNTIL)
        })
    }

    /// The model as of the end of the history, once there is one.
    pub fn model(&self, least: Parts) -> Option<Model> {
        let heat = self.fit.rest.and(self.history.heat())?;
        let model = self.belief.cautious(&self.fit, self.covers_gpus).model(heat, least);
        let unread = self.unread_work().unwrap_or_default();
        Some(Model { rest: model.rest - unread, unread, ..model })
    }

    /// The corrections for what was charged wrongly up to `settled`.
    pub fn revise(&mut self, settled: Moment, least: Parts) -> Vec<Correction> {
        let (belief, fit, idle) = (&self.belief, &self.fit, self.idle.unwrap_or_default());
        let inputs =
            RevisionInputs { belief, cautious: belief.cautious(fit, self.covers_gpus), fit, idle, least };
        self.revision.skip_to(self.known_from);
        self.revision.revise(&mut self.history, settled, &inputs)
    }
}
