//! Learns from any work how the node's meter depends on the fast meters, and finds what was charged wrongly.
//!
//! Each figure of the meter is held against the load in that figure's own window, so the load need not be steady.
//!
//! ```text
//! readings ─▶ figures ─▶ standstill ─▶ bank of filters ─▶ Fit, Response
//!                            ▲              ▲                  │
//! fast meters ─────────▶ load history ──────┘                  ▼
//!                            └───────────────────────────▶ revision ─▶ Correction
//! ```

mod bank;
mod belief;
mod figures;
mod filter;
pub mod learned;
pub mod load_history;
mod revision;
pub mod standstill;
pub mod unread_gpus;

use std::collections::VecDeque;
use std::time::Duration;

use self::bank::Bank;
use self::belief::Belief;
use self::figures::{Figure, Figures, Kind, USUAL_REFRESH};
use self::filter::{DELAY, SHORTEST_WINDOW, WINDOW};
use self::learned::{Fit, NEW, Response};
use self::load_history::{LoadHistory, Terms, load_of};
use self::revision::{Knowledge, Revision};
use self::standstill::Standstill;
use self::unread_gpus::Checkpoint;
use super::accounts::Correction;
use super::node::model::{Model, Parts};
use super::{Energy, FRESH, Moment, Power};

/// No meter is taken to renew its watts more seldom.
pub const SLOWEST_REFRESH: Duration = Duration::from_secs(60);
/// The first figure waits for this much of the load's history, so that a counter's tick does not pass for the load.
const SHORTEST_HISTORY: Duration = Duration::from_millis(150);
/// Until the meter's window is learned, no figure waits for more seconds of history than this.
const LONGEST_GUESS: f64 = 60.0;
/// After the figures have had a gap of this long, they say nothing about the time before it.
const LONGEST_GAP: Duration = Duration::from_secs(30);
/// A load counts as work if it is this part of the node's power above idle.
const WORK: f64 = 0.1;
/// A meter whose window may be this part of its refresh sees all of the node's energy, so the total keeps to it.
const COVERS: f64 = 0.8;
/// While a fast meter is silent, at most this many figures wait for it.
const MOST_WAITING: usize = 128;

/// How a figure compared with what the meter should have shown.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Miss {
    pub at: Moment,
    pub watts: f64,
    /// The fast meters' watts in its window.
    pub load: Parts,
    /// The watts by which it can be off, because its time or its load is not exactly known.
    pub doubt: f64,
    /// When the meter last moved, and the load then.
    pub moved_at: Moment,
    pub load_when_moved: Parts,
    /// The watts by which it should have moved since, if they are too many to miss.
    pub unshown: Option<Parts>,
}

/// Its state is not stored. A new one starts from the `Fit` and the `Response` of the last.
#[derive(Clone, Debug, PartialEq)]
pub struct Estimator {
    pub history: LoadHistory,
    fit: Fit,
    pub response: Response,
    read_at: Moment,
    figures: Figures,
    /// The figures that the history has not reached yet.
    waiting: VecDeque<Figure>,
    standstill: Option<Standstill>,
    bank: Bank,
    belief: Belief,
    pub covers_gpus: bool,
    /// The lowest load in a figure's window. Stale figures count too.
    idle: Option<Parts>,
    /// The last figure that was learned from, and the load in its window.
    learned: Option<Figure>,
    learned_load: Terms,
    pub revision: Revision,
    /// Set while a GPU is unread.
    checkpoint: Option<Checkpoint>,
    /// From when the history has the true load. The fast meters may have had a gap before the first reading.
    known_from: Moment,
}

/// Whether the processors are at work, and whether the GPUs are, on a node that draws `watts`.
fn is_at_work(load: Parts, idle: Parts, watts: f64) -> [bool; 2] {
    [load.cpu - idle.cpu, load.gpus - idle.gpus].map(|work| work > WORK * watts)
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
            figures: Figures::new(&response),
            waiting: VecDeque::new(),
            standstill: None,
            learned: None,
            learned_load: Terms::default(),
            checkpoint: None,
            known_from: at,
            revision: Revision { revised: end, shown: end, ..Revision::default() },
        }
    }

    /// Learns anew, because the GPUs were taken to be covered and are not, or the reverse. Under the wrong assumption,
    /// only work on the processors can have taught the right gain and window, so all else is dropped.
    pub fn restart(&mut self, at: Moment, covers_gpus: bool, has_window: bool) {
        let fit = Fit { cpu: self.fit.cpu.filter(|gain| gain.is_learned()), ..Fit::default() };
        let untimed = Response { window: None, delay: None, ..self.response };
        let response = if fit.cpu.is_some() { self.response } else { untimed };
        *self = Self {
            idle: self.idle,
            ..Self::new(self.history.clone(), at, fit, response, covers_gpus, has_window)
        };
    }

    /// Returns the time of the last reading, if `at` is later than that.
    pub fn note_reading(&mut self, at: Moment) -> Option<Moment> {
        (at > self.read_at).then(|| std::mem::replace(&mut self.read_at, at))
    }

    pub fn read_watts(&mut self, at: Moment, power: Power, window: Option<Duration>) {
        let figure = self.figures.of_watts(at, power, self.bank.best().state[WINDOW], &mut self.response);
        self.history.window = window.unwrap_or_default();
        self.wait(Some(Figure { window, ..figure }));
    }

    /// `time_doubt` is by how much `at` can be off. It is `None` if the counter did not measure all of the time
    /// since its last reading.
    pub fn read_counter(&mut self, at: Moment, total: Energy, time_doubt: Option<Duration>) {
        let figure = self.figures.of_counter(at, total, time_doubt, self.fit.rest.is_none());
        self.wait(figure);
    }

    fn wait(&mut self, figure: Option<Figure>) {
        self.waiting.extend(figure);
        self.waiting.drain(..self.waiting.len().saturating_sub(MOST_WAITING));
    }

    /// Learns from the next figure that the history has reached, if there is one.
    pub fn learn(&mut self) -> Option<Miss> {
        let (start, end) = (self.history.start(), self.history.end());
        if end.since(start) < SHORTEST_HISTORY || self.waiting.front()?.at > end + FRESH {
            return None;
        }
        let (figure, best) = (self.waiting.pop_front()?, *self.bank.best());
        let seen = best.see(&figure, &self.history);
        let (at, watts, load) = (figure.at, figure.watts, load_of(seen.terms));
        // While the window is a guess, the figure may as well show only the last seconds.
        let is_guess = figure.window.or(self.response.window).is_none();
        let earlier = (load.sum() - self.history.mean_load(at, USUAL_REFRESH.as_secs_f64()).sum()).max(0.0);
        let miss = Miss {
            at,
            watts,
            load,
            doubt: seen.unsure.sqrt() + if is_guess { earlier } else { 0.0 },
            moved_at: at,
            load_when_moved: load,
            unshown: None,
        };
        // The first figures take the load before the history to have been steady, unless the rest is known already.
        let window = best.window(&figure).min(if is_guess { LONGEST_GUESS } else { f64::MAX });
        let reaches_back = at.since(start.max(self.known_from)).as_secs_f64() < window + best.state[DELAY];
        if reaches_back && self.fit.rest.is_some() && (self.learned.is_none() || figure.is_counted()) {
            return Some(Miss { doubt: f64::INFINITY, ..miss });
        }
        let idle = self.idle.unwrap_or(load);
        self.idle = Some(Parts { cpu: idle.cpu.min(load.cpu), gpus: idle.gpus.min(load.gpus) });
        // A meter that only samples a loop can show nearly the same watts each time, so any change counts.
        let has_moved = figure.kind == Kind::Changed && self.response.only_samples();
        let is_timed = self.response.window.is_some() && !self.fit.is_new();
        // If a fit that was once learned has become impossible, the meter's watts must mend it, even if they stand still.
        let begins_anew = has_moved || (is_timed && best.expects_too_little(seen.terms));
        if let Some(since) = self
            .standstill
            .take_if(|still| begins_anew || still.has_ended(&figure))
            .and_then(|still| still.missed_at)
        {
            // Until the meter has changed twice, only a long wait for its first change tells of its refresh.
            let waited = Some(at.since(since).min(SLOWEST_REFRESH)).filter(|&time| time > USUAL_REFRESH);
            self.response.refresh = self.response.refresh.or(waited);
        }
        let new = || Standstill::new(&figure, load, best.window(&figure), is_timed, &self.history);
        let standstill = self.standstill.get_or_insert_with(new);
        // While a GPU is unread, nothing tells what the meter should show.
        let unshown =
            standstill.follow(&figure, &seen, &best, &self.history).filter(|_| self.checkpoint.is_none());
        let miss = Miss { moved_at: standstill.since, load_when_moved: standstill.loads[0], unshown, ..miss };
        let fresh = match figure.kind {
            Kind::Stale => None,
            Kind::Repeated(_) => {
                standstill.doubt().map(|doubt| Figure { kind: Kind::Repeated(doubt), ..figure })
            }
            _ => unshown.is_none().then_some(figure),
        };
        // If no new figure comes, a surprising one counts as confirmed once the meter has shown it for long.
        let is_kept = |last: &Figure| {
            (last.kind, last.watts) == (Kind::Changed, watts) && at.since(last.at) > USUAL_REFRESH
        };
        let confirmed = self.learned.filter(|last| best.is_surprised() && is_kept(last));
        fresh.or(confirmed).into_iter().for_each(|figure| self.update(figure));
        Some(miss)
    }

    fn update(&mut self, figure: Figure) {
        let passed = self.learned.replace(figure).map_or(Duration::ZERO, |last| figure.at.since(last.at));
        let refresh =
            figure.window.filter(|_| figure.is_counted()).or(self.response.refresh).unwrap_or(USUAL_REFRESH);
        self.learned_load = self.bank.best().see(&figure, &self.history).terms;
        let (load, idle) = (load_of(self.learned_load), self.idle.unwrap_or_default());
        // If the node has changed, what is learned now does not hold for the time that was shown before.
        if self.bank.best().is_surprised() {
            self.revision.skip_to(self.revision.shown);
        }
        let (watts, trust) = self.bank.learn(
            &figure,
            passed.as_secs_f64(),
            load.sum() - idle.sum(),
            self.fit.is_new(),
            &self.history,
            &mut self.response,
        );
        // A figure shows the work around the middle of its window best, so only that counts as seen.
        let (best, time) = (self.bank.best(), passed.min(refresh.max(USUAL_REFRESH)));
        let (window, span) = (best.window(&figure), time.as_secs_f64().max(SHORTEST_WINDOW));
        let end = figure.at.seconds() - best.state[DELAY].max(0.0) - (window - span).max(0.0) / 2.0;
        let [cpu, gpus] =
            is_at_work(self.history.mean_load(Moment::from_seconds(end), span), idle, figure.watts);
        let seen = [(self.fit.cpu, cpu), (self.fit.gpus, gpus)].map(|(gain, is_at_work)| {
            gain.unwrap_or_default().seen.saturating_add(time * u32::from(is_at_work)).min(NEW[1])
        });
        self.belief = self.bank.belief();
        self.fit = self.belief.fit(seen);

        let (revision, middle) =
            (&mut self.revision, (window + figure.age.as_secs_f64()) / 2.0 + best.state[DELAY]);
        let shown = Moment::from_seconds(figure.at.seconds() - middle);
        if passed > 2 * refresh + LONGEST_GAP {
            revision.skip_to(shown - refresh);
        }
        // A surprising figure is billed only when another has confirmed it.
        if best.is_surprised() {
            return;
        }
        revision.shown = shown;
        let covers_all_time =
            window + SHORTEST_WINDOW > COVERS * refresh.as_secs_f64() && !figure.is_counted();
        revision.unexplained = watts.times(trust);
        revision.untimed = if covers_all_time { watts - revision.unexplained } else { Power::ZERO };
    }

    /// The model as of the end of the history, once there is one.
    pub fn model(&self, least: Parts) -> Option<Model> {
        let heat = self.fit.rest.and(self.history.heat())?;
        let model = self.belief.cautious(&self.fit, self.covers_gpus).model(heat, least);
        let unread = self.unread_work().unwrap_or_default();
        Some(Model { rest: model.rest - unread, unread, ..model })
    }

    /// What was charged wrongly up to `settled`.
    pub fn revise(&mut self, settled: Moment, least: Parts) -> Vec<Correction> {
        let (belief, fit, idle) = (&self.belief, &self.fit, self.idle.unwrap_or_default());
        let known = Knowledge { belief, cautious: belief.cautious(fit, self.covers_gpus), fit, idle, least };
        self.revision.skip_to(self.known_from);
        self.revision.revise(&mut self.history, settled, &known)
    }
}
