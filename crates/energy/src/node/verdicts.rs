//! Judges the node's meter by the estimator's misses. A wrong verdict costs more than a late one, so each needs
//! lasting evidence, and each can be withdrawn.

use std::time::Duration;

use super::model::{LEAST_PART, Parts};
use crate::energy::estimator::learned::{Gain, Learned, Response};
use crate::energy::estimator::{Miss, SLOWEST_REFRESH};
use crate::energy::{EventKind, Moment, Power};

/// The longest that a sound meter is known to show a figure late.
const LONGEST_DELAY: Duration = Duration::from_secs(8);
/// A sound meter has shown any change within this time.
const PATIENCE: Duration = SLOWEST_REFRESH.saturating_add(LONGEST_DELAY);
/// The coarsest meter that is known, a DGX's, moves in steps of 78 W.
const COARSEST: Power = Power::from_whole(80);
/// A meter must show a change of this many of its steps, wherever between two of them it stood.
const STEPS: f64 = 1.5;
/// A meter leaves out a load whose gain is below this. The supplies' losses alone give up to that much.
const LEFT_OUT: f64 = 0.4;
/// The GPUs' gain must stay that low for the shorter time, or for the longer if the meter was seen to follow them.
const GPU_PATIENCE: [Duration; 2] = [Duration::from_secs(20), Duration::from_secs(600)];
/// A meter that shows less than this part of the fast meters' watts, or of their changes, disagrees with them.
const AGREES: f64 = 0.9;

#[derive(Debug, PartialEq)]
pub enum Verdict {
    /// It is withdrawn by the first reading that differs.
    Frozen,
    Event(EventKind),
}

/// The evidence so far.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Verdicts {
    /// Since when the meter has been missing a change, and for how long it missed earlier ones without moving.
    missing_since: Option<Moment>,
    missed: Duration,
    moved_at: Moment,
    without_gpus_since: Option<Moment>,
    below_since: Option<Moment>,
    /// Since when the processors' gain has spoken against the verdict on RAPL.
    disputed_since: Option<Moment>,
}

/// For how long `holds` has been true, by the start that `since` keeps.
fn lasted(since: &mut Option<Moment>, holds: bool, now: Moment) -> Duration {
    *since = holds.then(|| since.unwrap_or(now));
    since.map_or(Duration::ZERO, |since| now.since(since))
}

/// The gains that give the least that the node can draw. It draws at least what the fast meters read, until its own
/// meter is seen to follow them, and `LEAST_PART` of that afterwards.
/// `covers_gpus` says that there are GPUs, and that they are not added.
pub fn least(learned: &Learned, covers_gpus: bool) -> Parts {
    let cpu_gain = learned.fit.cpu.filter(|gain| gain.is_learned() && gain.value > LEFT_OUT);
    let doubts_gpus = covers_gpus && learned.follows_gpus.is_none();
    let part = if doubts_gpus { 1.0 } else { LEAST_PART };
    Parts {
        cpu: cpu_gain.map_or(1.0, |gain| part * gain.value.min(1.0)),
        gpus: if covers_gpus && learned.follows_gpus != Some(false) { part } else { 0.0 },
    }
}

impl Verdicts {
    /// `covers_gpus` is what the estimator assumes, and `least` is the model's. A verdict on RAPL or the GPUs
    /// is noted in `learned`.
    pub fn judge(
        &mut self,
        miss: &Miss,
        response: &Response,
        covers_gpus: bool,
        least: Parts,
        learned: &mut Learned,
    ) -> Option<Verdict> {
        if self.stands_still(miss, response) {
            *self = Self::default();
            // If the watts were already below the fast meters' sum, the meter is not frozen but leaves the GPUs out.
            let parts = miss.load_when_moved.cpu.min(miss.load.cpu) + miss.load_when_moved.gpus;
            let is_too_low = miss.watts < parts && learned.follows_gpus.is_none();
            let is_gpu_work =
                |change: Parts| change.cpu < COARSEST.as_f64() && change.gpus.abs() > change.cpu.abs();
            if is_too_low && miss.unshown.is_some_and(is_gpu_work) {
                learned.follows_gpus = Some(false);
                return Some(Verdict::Event(EventKind::FollowsGpus(false)));
            }
            return Some(Verdict::Frozen);
        }
        let gpus = learned
            .fit
            .gpus
            .and_then(|gain| self.judge_gpus(gain, covers_gpus, miss.at, &mut learned.follows_gpus));
        // The gain of a meter that only samples a restless load can be far off for minutes.
        let shows_most_time = response.window.is_some() && !response.only_samples();
        let event = gpus
            .or_else(|| {
                self.judge_rapl(
                    learned.fit.cpu.filter(|_| shows_most_time)?,
                    miss.at,
                    &mut learned.rapl_reads_high,
                )
            })
            .or_else(|| self.judge_level(miss, least));
        event.map(Verdict::Event)
    }

    /// Whether the meter has missed changes for `PATIENCE` in all. It may rightly miss one that lasts under two refreshes.
    fn stands_still(&mut self, miss: &Miss, response: &Response) -> bool {
        if std::mem::replace(&mut self.moved_at, miss.moved_at) != miss.moved_at {
            (self.missing_since, self.missed) = (None, Duration::ZERO);
        }
        let step = response.resolution.unwrap_or(COARSEST).min(COARSEST).as_f64();
        let is_missing = miss.unshown.is_some_and(|change| change.sum().abs() > STEPS * step);
        let time = self.missing_since.map_or(Duration::ZERO, |since| miss.at.since(since));
        let excuse = response.refresh.map_or(PATIENCE, |refresh| (2 * refresh).min(PATIENCE));
        let counted = self.missed + if time >= excuse { time } else { Duration::ZERO };
        if lasted(&mut self.missing_since, is_missing, miss.at).is_zero() {
            self.missed = counted;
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
        let patience = GPU_PATIENCE[usize::from(before == Some(true))];
        if lasted(&mut self.without_gpus_since, are_covered && highest < LEFT_OUT, now) >= patience {
            *follows = Some(false);
        } else if gain.is_followed() {
            *follows = Some(true);
        } else if before == Some(false) && lowest > LEFT_OUT {
            *follows = None;
        }
        // Log this only if it differs from what was assumed.
        let covers = *follows != Some(false);
        (covers != (before != Some(false))).then_some(EventKind::FollowsGpus(covers))
    }

    fn judge_rapl(&mut self, gain: Gain, now: Moment, reads_high: &mut bool) -> Option<EventKind> {
        let (lowest, highest) = gain.bounds();
        let is_disputed = if *reads_high { lowest > AGREES } else { highest < AGREES && lowest > LEFT_OUT };
        let changes = lasted(&mut self.disputed_since, is_disputed, now) >= PATIENCE;
        *reads_high ^= changes;
        changes.then_some(EventKind::RaplReadsHigh(reads_high.then_some(gain.value)))
    }

    fn judge_level(&mut self, miss: &Miss, least: Parts) -> Option<EventKind> {
        let is_clear = miss.unshown.is_none() && miss.doubt < (1.0 - AGREES) * miss.watts;
        let is_below = is_clear && miss.watts < AGREES * least.times(miss.load);
        let [meter, parts] =
            [miss.watts, Parts { cpu: 1.0, gpus: least.gpus.ceil() }.times(miss.load)].map(Power::from_watts);
        (lasted(&mut self.below_since, is_below, miss.at) >= PATIENCE).then(|| {
            self.below_since = None;
            EventKind::BelowItsParts { meter, parts }
        })
    }
}
