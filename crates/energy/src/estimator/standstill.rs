//! Notices watts that stand still while the load changes.
//!
//! They are old, frozen or blind to the GPUs, so nothing is learned from them. Which it is, is left to the verdicts.

use std::time::Duration;

use super::figures::{Figure, Kind, USUAL_REFRESH};
use super::filter::{CPU, Filter, GPUS, SHORTEST_WINDOW, Seen};
use super::load_history::{LoadHistory, load_of};
use crate::energy::node::model::Parts;
use crate::energy::{Moment, Power};

/// Watts stand still within this part of themselves and this many watts, since even a dead sensor's last digit flickers.
const STILL: (f64, f64) = (0.01, 2.0);
/// A meter shows a change of this part of its watts and this many watts, however the rest of the node drifts.
const LARGE: (f64, f64) = (0.1, 20.0);
/// The fast meters blur a change over a second, so the load in this time after new watts may be older than they.
const BLUR: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq)]
pub struct Standstill {
    /// When the meter first showed these watts.
    pub since: Moment,
    watts: f64,
    /// The loads that they may stand for. The first is that in the meter's window.
    pub loads: Vec<Parts>,
    /// The lowest and the highest mean load since, in watts.
    range: Option<(f64, f64)>,
    /// Whether the load at which they were first shown is unknown.
    is_load_unknown: bool,
    /// Whether the meter's window and the gains were known then.
    is_timed: bool,
    /// Since when the meter has been failing to show a change.
    pub missed_at: Option<Moment>,
}

/// Whether a meter that showed `before` has not moved.
pub fn is_still(before: Power, now: Power) -> bool {
    before.distance(now).as_f64() <= STILL.0 * before.as_f64() + STILL.1
}

/// The least change that a meter which shows `watts` cannot miss.
pub fn large_change(watts: f64) -> f64 {
    LARGE.0 * watts + LARGE.1
}

impl Standstill {
    /// `load` is that in the figure's `window`. Unless that `is_timed`, the watts may stand for shorter ones too.
    pub fn new(figure: &Figure, load: Parts, window: f64, is_timed: bool, history: &LoadHistory) -> Self {
        let parts: &[f64] = if is_timed { &[] } else { &[0.5, 0.25, 0.0] };
        let windows = parts.iter().map(|part| (part * window).max(SHORTEST_WINDOW));
        let loads =
            [load].into_iter().chain(windows.map(|window| history.mean_load(figure.at, window))).collect();
        Self {
            since: figure.at,
            watts: figure.watts,
            loads,
            range: None,
            is_timed,
            is_load_unknown: false,
            missed_at: None,
        }
    }

    pub fn has_ended(&self, figure: &Figure) -> bool {
        figure.is_counted() || !is_still(Power::from_watts(self.watts), Power::from_watts(figure.watts))
    }

    /// Forgets the loads so far, because they lacked the work of a GPU that was not read.
    pub fn forget_loads(&mut self) {
        (self.loads, self.is_load_unknown, self.missed_at) = (Vec::new(), true, None);
    }

    /// The watts by which a repeat can be off, because it may be as old as the standstill. `None` if it says nothing.
    pub fn doubt(&self) -> Option<f64> {
        (self.missed_at.is_none() && !self.is_load_unknown)
            .then(|| self.range.map_or(0.0, |(low, high)| high - low))
    }

    /// Takes in a figure with the same watts, and what `best` has `seen` in its window. Returns by how many
    /// watts it should have moved, for each part of the load, if that is too many to miss.
    pub fn follow(
        &mut self,
        figure: &Figure,
        seen: &Seen,
        best: &Filter,
        history: &LoadHistory,
    ) -> Option<Parts> {
        // Over a shorter time, the mean of a loop would not be steady.
        let (window, shortest) =
            (if self.is_timed { best.window(figure) } else { 0.0 }, USUAL_REFRESH.as_secs_f64());
        if window >= shortest || figure.at >= self.since + BLUR + USUAL_REFRESH {
            let mean = history.mean_load(figure.at, window.max(shortest)).sum();
            self.range = Some(self.range.map_or((mean, mean), |(low, high)| (low.min(mean), high.max(mean))));
        }
        let (load, miss, large) =
            (load_of(seen.terms), best.expects(seen.terms) - figure.watts, large_change(self.watts));
        if self.loads.is_empty() {
            self.loads.push(load);
        }
        // A meter that moves at all may be sound and leave the GPUs out, unless their gain shows that it does not.
        if figure.kind == Kind::Changed && !best.gain(GPUS).is_followed() {
            self.loads.iter_mut().for_each(|then| then.gpus = load.gpus);
        }
        let changes = self.loads.iter().map(|then| Parts {
            cpu: best.state[CPU] * (load.cpu - then.cpu),
            gpus: best.state[GPUS] * (load.gpus - then.gpus),
        });
        // Under a loop, a meter with a short window can rightly show any level of it.
        let unsure = if self.is_timed { seen.unsure.sqrt() / 2.0 } else { 0.0 };
        let is_far = |change: f64| change * miss.signum() > large;
        let may_be_right =
            || best.possible_samples(figure, history).any(|watts| !is_far(watts - figure.watts));
        let is_large = miss.abs() > large + unsure
            && changes.clone().all(|change| is_far(change.sum()))
            && !(self.is_timed && may_be_right());
        self.missed_at = is_large.then(|| self.missed_at.unwrap_or(figure.at));
        changes.min_by(|one, other| one.sum().abs().total_cmp(&other.sum().abs())).filter(|_| is_large)
    }
}
