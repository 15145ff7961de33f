//! Judges the node's meter by the estimator's comparisons. A wrong verdict costs more than a late one, so each needs
//! lasting evidence, and each can be withdrawn.

use std::time::Duration;

use crate::estimator::learned::{Gain, Learned, Response};
use crate::estimator::{Comparison, SLOWEST_REFRESH};
use crate::model::{LEAST_PART, Parts};
use crate::{EventKind, Moment, Power};

/// The longest delay that a healthy meter is known to have.
const LONGEST_DELAY: Duration = Duration::from_secs(8);
/// A healthy meter shows any change within this time.
const PATIENCE: Duration = SLOWEST_REFRESH.saturating_add(LONGEST_DELAY);
/// The coarsest meter that is known, a DGX's, moves in steps of 78 W.
const COARSEST_STEP: Power = Power::from_whole(80);
/// A meter must show a change of this many of its steps, wherever the true power lay between two steps.
const DETECTABLE_STEPS: f64 = 1.5;
/// A gain below this means that the meter leaves the load out. The supplies' losses alone can give a gain this high.
const LEFT_OUT_GAIN: f64 = 0.4;
/// How long the GPU gain must stay below `LEFT_OUT_GAIN` for a verdict.
const GPU_PATIENCE: Duration = Duration::from_secs(20);
/// The same, if the meter was once seen to follow the GPUs.
const FOLLOWED_GPU_PATIENCE: Duration = Duration::from_secs(600);
/// A meter that shows less than this fraction of the fast meters' watts, or of their changes, disagrees with them.
const MIN_AGREEMENT: f64 = 0.9;

#[derive(Debug, PartialEq)]
pub enum Verdict {
    /// The meter's watts are stuck. The first reading that differs withdraws this verdict.
    Frozen,
    Event(EventKind),
}

/// The evidence so far.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Verdicts {
    /// Since when the meter has been failing to show a change of the load.
    missing_since: Option<Moment>,
    /// For how long it failed to show earlier changes since `moved_at`.
    missed_before: Duration,
    moved_at: Moment,
    /// Since when the GPU gain has been below `LEFT_OUT_GAIN`.
    without_gpus_since: Option<Moment>,
    /// Since when the meter has been reading less than the node's lower limit.
    below_since: Option<Moment>,
    /// Since when the CPU gain has contradicted the current verdict on RAPL.
    disputed_since: Option<Moment>,
}

/// For how long `holds` has been true without a break. `since` remembers when it became true.
fn time_held(since: &mut Option<Moment>, holds: bool, now: Moment) -> Duration {
    *since = holds.then(|| since.unwrap_or(now));
    since.map_or(Duration::ZERO, |since| now.since(since))
}

/// The gains that give a lower limit for the node's power. The limit is what the fast meters read until the node's
/// meter is seen to follow them, and `LEAST_PART` of that afterwards. `covers_gpus` says that there are GPUs, and that
/// they are not added to the meter's watts.
pub fn least(learned: &Learned, covers_gpus: bool) -> Parts {
    let cpu_gain = learned.fit.cpu.filter(|gain| gain.is_learned() && gain.value > LEFT_OUT_GAIN);
    let may_leave_gpus_out = covers_gpus && learned.follows_gpus.is_none();
    let fraction = if may_leave_gpus_out { 1.0 } else { LEAST_PART };
    Parts {
        cpu: cpu_gain.map_or(1.0, |gain| fraction * gain.value.min(1.0)),
        gpus: if covers_gpus && learned.follows_gpus != Some(false) { fraction } else { 0.0 },
    }
}

impl Verdicts {
    /// `covers_gpus` is what the estimator assumes, and `least` is `Model::least`. A verdict on RAPL or the GPUs is
    /// noted in `learned`.
    pub fn judge(
        &mut self,
        comparison: &Comparison,
        response: &Response,
        covers_gpus: bool,
        least: Parts,
        learned: &mut Learned,
    ) -> Option<Verdict> {
        if self.stands_still(comparison, response) {
            *self = Self::default();
            // If the watts were already below the fast meters' sum, the meter is not frozen but leaves the GPUs out.
            let parts =
                comparison.load_when_moved.cpu.min(comparison.load.cpu) + comparison.load_when_moved.gpus;
            let is_too_low = comparison.watts < parts && learned.follows_gpus.is_none();
            let is_gpu_work =
                |change: Parts| change.cpu < COARSEST_STEP.as_f64() && change.gpus.abs() > change.cpu.abs();
            if is_too_low && comparison.missed_change.is_some_and(is_gpu_work) {
                learned.follows_gpus = Some(false);
                return Some(Verdict::Event(EventKind::FollowsGpus(false)));
            }
            return Some(Verdict::Frozen);
        }
        let gpus = learned
            .fit
            .gpus
            .and_then(|gain| self.judge_gpus(gain, covers_gpus, comparison.at, &mut learned.follows_gpus));
        // If the meter only samples a changing load, the gain can be far off for minutes.
        let shows_most_time = response.window.is_some() && !response.only_samples();
        let event = gpus
            .or_else(|| {
                self.judge_rapl(
                    learned.fit.cpu.filter(|_| shows_most_time)?,
                    comparison.at,
                    &mut learned.rapl_reads_high,
                )
            })
            .or_else(|| self.judge_level(comparison, least));
        event.map(Verdict::Event)
    }

    /// Whether the meter has failed to show changes for a total of `PATIENCE`. A change that lasts under two refreshes
    /// does not count, because a healthy meter can miss it.
    fn stands_still(&mut self, comparison: &Comparison, response: &Response) -> bool {
        if std::mem::replace(&mut self.moved_at, comparison.moved_at) != comparison.moved_at {
            (self.missing_since, self.missed_before) = (None, Duration::ZERO);
        }
        let step = response.resolution.unwrap_or(COARSEST_STEP).min(COARSEST_STEP).as_f64();
        let is_missing =
            comparison.missed_change.is_some_and(|change| change.sum().abs() > DETECTABLE_STEPS * step);
        let time = self.missing_since.map_or(Duration::ZERO, |since| comparison.at.since(since));
        let allowance = response.refresh.map_or(PATIENCE, |refresh| (2 * refresh).min(PATIENCE));
        let counted = self.missed_before + if time >= allowance { time } else { Duration::ZERO };
        if time_held(&mut self.missing_since, is_missing, comparison.at).is_zero() {
            self.missed_before = counted;
        }
        is_missing && counted >= PATIENCE
    }

    fn judge_gpus(
        &mut self,
        gain: Gain,
        are_covered: bool,
        now: Moment,
        follows: &mut Option<bool>,
    ) -> Option<EventKind> {
        let (before, (lowest, highest)) = (*follows, gain.bounds());
        let patience = if before == Some(true) { FOLLOWED_GPU_PATIENCE } else { GPU_PATIENCE };
        if time_held(&mut self.without_gpus_since, are_covered && highest < LEFT_OUT_GAIN, now) >= patience {
            *follows = Some(false);
        } else if gain.is_followed() {
            *follows = Some(true);
        } else if before == Some(false) && lowest > LEFT_OUT_GAIN {
            *follows = None;
        }
        // Log this only if it differs from what was assumed.
        let covers = *follows != Some(false);
        (covers != (before != Some(false))).then_some(EventKind::FollowsGpus(covers))
    }

    fn judge_rapl(&mut self, gain: Gain, now: Moment, reads_high: &mut bool) -> Option<EventKind> {
        let (lowest, highest) = gain.bounds();
        let is_disputed = if *reads_high {
            lowest > MIN_AGREEMENT
        } else {
            highest < MIN_AGREEMENT && lowest > LEFT_OUT_GAIN
        };
        let changes = time_held(&mut self.disputed_since, is_disputed, now) >= PATIENCE;
        *reads_high ^= changes;
        changes.then_some(EventKind::RaplReadsHigh(reads_high.then_some(gain.value)))
    }

    /// Warns if the meter has read clearly less than the node's lower limit for `PATIENCE`.
    fn judge_level(&mut self, comparison: &Comparison, least: Parts) -> Option<EventKind> {
        let is_clear = comparison.missed_change.is_none()
            && comparison.uncertainty < (1.0 - MIN_AGREEMENT) * comparison.watts;
        let is_below = is_clear && comparison.watts < MIN_AGREEMENT * least.times(comparison.load);
        let [meter, parts] =
            [comparison.watts, Parts { cpu: 1.0, gpus: least.gpus.ceil() }.times(comparison.load)]
                .map(Power::from_watts);
        (time_held(&mut self.below_since, is_below, comparison.at) >= PATIENCE).then(|| {
            self.below_since = None;
            EventKind::BelowItsParts { meter, parts }
        })
    }
}
