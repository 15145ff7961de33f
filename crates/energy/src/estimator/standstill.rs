//! Notices watts that stand still while the load changes.
//!
//! Such watts are outdated, frozen, or leave the GPUs out, so nothing is learned from them. The verdicts decide which
//! of these it is.

use std::time::Duration;

use super::filter::{CPU, Filter, GPUS, SHORTEST_WINDOW, WindowLoad};
use super::load_history::{LoadHistory, load_of};
use super::observations::{Kind, Observation, USUAL_REFRESH};
use crate::meters::outliers::is_still;
use crate::model::Parts;
use crate::{Moment, Power};

/// A meter must show a change of this fraction of its watts plus `LARGE_WATTS`. No drift of the rest can hide that
/// much.
const LARGE_FRACTION: f64 = 0.1;
const LARGE_WATTS: f64 = 20.0;
/// The fast meters spread a change over a second. So for this long after new watts, they may still show load from
/// before those watts.
const BLUR: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq)]
pub struct Standstill {
    /// When the meter first showed these watts.
    pub since: Moment,
    watts: f64,
    /// The loads that may have caused these watts. The first is the load in the meter's window.
    pub loads: Vec<Parts>,
    /// The lowest and the highest mean load during the standstill, in watts.
    load_range: Option<(f64, f64)>,
    /// Whether the load at the start of the standstill is unknown.
    is_load_unknown: bool,
    /// Whether the meter's window and the gains were known at the start of the standstill.
    is_timed: bool,
    /// Since when the meter has been failing to show a change.
    pub missed_at: Option<Moment>,
}

/// The smallest change that a meter cannot miss while it shows `watts`.
pub fn large_change(watts: f64) -> f64 {
    LARGE_FRACTION * watts + LARGE_WATTS
}

impl Standstill {
    /// `load` is the load in the observation's `window`. Unless `is_timed`, the true window may be shorter, so the
    /// loads in shorter windows are kept too.
    pub fn new(
        observation: &Observation,
        load: Parts,
        window: f64,
        is_timed: bool,
        history: &LoadHistory,
    ) -> Self {
        let fractions: &[f64] = if is_timed { &[] } else { &[0.5, 0.25, 0.0] };
        let windows = fractions.iter().map(|fraction| (fraction * window).max(SHORTEST_WINDOW));
        let loads = [load]
            .into_iter()
            .chain(windows.map(|window| history.mean_load(observation.at, window)))
            .collect();
        Self {
            since: observation.at,
            watts: observation.watts,
            loads,
            load_range: None,
            is_timed,
            is_load_unknown: false,
            missed_at: None,
        }
    }

    pub fn has_ended(&self, observation: &Observation) -> bool {
        observation.is_counted()
            || !is_still(Power::from_watts(self.watts), Power::from_watts(observation.watts))
    }

    /// Forgets the loads so far, because they lacked the work of a GPU that was not read.
    pub fn forget_loads(&mut self) {
        (self.loads, self.is_load_unknown, self.missed_at) = (Vec::new(), true, None);
    }

    /// By how many watts a repeated observation can be off, because it may be as old as the standstill. `None` if
    /// nothing may be learned from it.
    pub fn repeat_error(&self) -> Option<f64> {
        (self.missed_at.is_none() && !self.is_load_unknown)
            .then(|| self.load_range.map_or(0.0, |(low, high)| high - low))
    }

    /// Takes in another observation of the same watts. Returns by how many watts the meter should have changed, for the
    /// processors and for the GPUs, if that is too much for it to miss.
    pub fn follow(
        &mut self,
        observation: &Observation,
        in_window: &WindowLoad,
        best: &Filter,
        history: &LoadHistory,
    ) -> Option<Parts> {
        // Over a shorter time, the mean of a loop would not be steady.
        let (window, shortest) =
            (if self.is_timed { best.window(observation) } else { 0.0 }, USUAL_REFRESH.as_secs_f64());
        if window >= shortest || observation.at >= self.since + BLUR + USUAL_REFRESH {
            let mean = history.mean_load(observation.at, window.max(shortest)).sum();
            self.load_range =
                Some(self.load_range.map_or((mean, mean), |(low, high)| (low.min(mean), high.max(mean))));
        }
        let (load, large) = (load_of(in_window.terms), large_change(self.watts));
        let shortfall = best.expects(in_window.terms) - observation.watts;
        if self.loads.is_empty() {
            self.loads.push(load);
        }
        // Unless the GPU gain shows otherwise, a meter that moves at all may be healthy and leave the GPUs out.
        if observation.kind == Kind::Changed && !best.gain(GPUS).is_followed() {
            self.loads.iter_mut().for_each(|then| then.gpus = load.gpus);
        }
        let changes = self.loads.iter().map(|then| Parts {
            cpu: best.state[CPU] * (load.cpu - then.cpu),
            gpus: best.state[GPUS] * (load.gpus - then.gpus),
        });
        // Under a loop, a healthy meter with a short window can show any level of the loop.
        let margin = if self.is_timed { in_window.timing_variance.sqrt() / 2.0 } else { 0.0 };
        let is_far = |change: f64| change * shortfall.signum() > large;
        let may_be_right =
            || best.possible_samples(observation, history).any(|watts| !is_far(watts - observation.watts));
        let is_large = shortfall.abs() > large + margin
            && changes.clone().all(|change| is_far(change.sum()))
            && !(self.is_timed && may_be_right());
        self.missed_at = is_large.then(|| self.missed_at.unwrap_or(observation.at));
        changes.min_by(|one, other| one.sum().abs().total_cmp(&other.sum().abs())).filter(|_| is_large)
    }
}
