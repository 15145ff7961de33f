//! The model of the node: its power is the fast meters' times a gain, plus a rest that changes slowly.
//!
//! The fast meters are RAPL and the GPUs. The node's own meter may be late and averaged, so the model learns
//! from it in three ways that need no knowledge of its delay:
//!
//! - When both have been steady for a while, they must agree. That gives the rest, and two such points give the gain.
//! - In between, the meter's reading must lie within what the fast meters' recent range explains. The rest is
//!   moved only as far as that requires.
//! - The meter's energy and the model's differ by a debt. What the meter's delay cannot explain of it is paid off.

use std::time::Duration;

use super::comparison::{Comparison, FastPower, FastTrend, SteadyPoint};
use super::plateau::Plateau;
use crate::energy::{Energy, EventKind, Fraction, Moment, Power};

/// Both sides must have been steady for this long to be compared. Most BMCs have caught up by then.
const STEADY: Duration = Duration::from_secs(12);
/// No meter is believed to be later than this.
const LONGEST_DELAY: Duration = Duration::from_secs(300);
/// A meter that has not moved this long after the load did is not going to.
const VERDICT: Duration = Duration::from_secs(20);
/// For that test, the fast meters are averaged over about this long.
const SMOOTHING: Duration = Duration::from_secs(5);
/// A ratio outside this range means that a load which no fast meter sees has changed too.
const SANE_GAIN: std::ops::RangeInclusive<f64> = 0.4..=1.6;
/// The gain is taken from this many ratios.
const GAINS: usize = 7;
/// Debt is paid off with this time constant: quickly at a steady point, and slowly otherwise.
const PAY_WHEN_STEADY: Duration = Duration::from_secs(15);
const PAY_OTHERWISE: Duration = Duration::from_secs(60);

/// A reading of the node's meter.
#[derive(Clone, Copy, Debug)]
pub struct Observation {
    pub at: Moment,
    pub power: Power,
    /// The meter's energy and the fast meters' since the observation before. `None` after a gap.
    pub energies: Option<(Energy, Energy)>,
    /// The time over which the meter says that it averages.
    pub window: Duration,
    /// Whether every fast meter is being read. The GPUs of an empty node are not.
    pub complete: bool,
}

/// What was learned of the hardware. It outlives a reboot.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Learned {
    pub gains: Vec<f64>,
    /// The time that the meter takes to show about half of a change.
    pub delay: Option<Duration>,
    /// Whether the meter follows the GPUs' load. `None` until there has been one.
    pub follows_gpus: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Model {
    pub learned: Learned,
    /// The power that the fast meters do not explain, and that plus the rate at which debt is paid.
    pub rest: Power,
    pub level: Option<Power>,
    pub fast: Option<FastTrend>,
    pub comparison: Option<Comparison>,
}

/// What an observation has shown.
#[derive(Debug, PartialEq)]
pub enum Finding {
    Frozen,
    Event(EventKind),
}

impl Learned {
    /// A load that no fast meter sees can only raise a ratio, so this is one from the lower half.
    pub fn gain(&self) -> Option<f64> {
        let mut gains: Vec<_> = self.gains.iter().copied().filter(|gain| SANE_GAIN.contains(gain)).collect();
        gains.sort_by(f64::total_cmp);
        gains.get(gains.len() / 3).copied()
    }
}

impl Model {
    pub fn gain(&self) -> f64 {
        self.learned.gain().unwrap_or(1.0)
    }

    /// Forgets the recent course, because other meters are compared from now on.
    pub fn restart(&mut self) {
        (self.fast, self.comparison) = (None, None);
    }

    /// Takes in the fast meters' mean power up to `at`. `with_gpus` says whether the node's meter covers the GPUs.
    pub fn observe_fast(&mut self, at: Moment, power: FastPower, with_gpus: bool) {
        let (all, covered) = (power.covered(true), power.covered(with_gpus));
        let fast = self.fast.get_or_insert(FastTrend {
            latest: power,
            smooth: power,
            plateau: Plateau::new(all, at),
            low: covered,
            high: covered,
        });
        let weight = Fraction::of_time(at.since(fast.plateau.until), SMOOTHING);
        let change = power.minus(fast.smooth);
        fast.smooth = FastPower {
            cpu: fast.smooth.cpu + change.cpu * weight,
            gpus: fast.smooth.gpus + change.gpus * weight,
        };
        fast.plateau.add(all, at);
        (fast.latest, fast.low, fast.high) = (power, fast.low.min(covered), fast.high.max(covered));
    }

    /// Takes in a reading of the node's meter. The fast meters must have been observed up to its time.
    pub fn observe_meter(&mut self, seen: Observation, with_gpus: bool) -> Option<Finding> {
        let mut fast = self.fast.take()?;
        let now = fast.latest.covered(with_gpus);
        let mut comparison = self.comparison.take().unwrap_or_else(|| {
            self.rest = seen.power - now.times(self.gain());
            let meter = Plateau::new(seen.power, seen.at);
            let point = SteadyPoint { at: seen.at, fast: fast.latest, meter: seen.power };
            Comparison { meter, steady: point, base: point, debt_origin: now, ..Comparison::default() }
        });
        let (previous, span) = (comparison.meter.last, seen.at.since(comparison.meter.until));
        comparison.meter.add(seen.power, seen.at);
        // A quick meter moves before the fast meters' mean does, so that is taken until it has caught up.
        if comparison.meter.duration() < SMOOTHING / 2 {
            comparison.fast_when_moved = fast.latest;
        }
        match seen.energies.zip(self.level) {
            Some(((meter, parts), level)) => {
                comparison.debt += meter - parts.times(self.gain()) - level * span
            }
            None => (comparison.debt, comparison.debt_origin) = (Energy::ZERO, now),
        }

        let is_ignored = seen.complete && self.is_ignored(fast.smooth, &comparison, with_gpus);
        comparison.ignored_since = is_ignored.then(|| comparison.ignored_since.unwrap_or(seen.at));
        self.time_delay(&fast, &mut comparison, seen.at, with_gpus);
        let (delay, response) =
            (self.delay(&comparison, seen.window), self.response(&comparison, seen.window));
        let is_caught_up = !is_ignored && fast.plateau.duration() >= response;
        let is_steady = !is_ignored
            && fast.plateau.is_steady_for(STEADY.max(response))
            && comparison.meter.is_steady_for(STEADY);
        let finding = if is_ignored {
            self.judge_ignored_load(&fast, &mut comparison, seen, with_gpus)
        } else if is_steady {
            self.learn_from_steady_point(&fast, &mut comparison, seen, with_gpus)
        } else {
            None
        };

        let gain = self.gain();
        if is_caught_up {
            let spread = fast.plateau.high - fast.plateau.low;
            (fast.low, fast.high) = (now - spread, now + spread);
        }
        // Two readings must agree, since a meter can show a change before the fast meters' mean does.
        let least = seen.power.min(previous) - fast.high.times(gain);
        let most = seen.power.max(previous) - fast.low.times(gain);
        self.rest = self.rest.max(least).min(most);

        // A meter that is late by some time is behind by that time's worth of any change in power.
        let behind_by = |power: Power| {
            (comparison.debt_origin - power).times(gain) * (delay.mul_f64(1.3) + Duration::from_secs(3))
        };
        let explained = comparison
            .debt
            .max(behind_by(fast.high).min(Energy::ZERO))
            .min(behind_by(fast.low).max(Energy::ZERO));
        let time = if is_steady { PAY_WHEN_STEADY } else { PAY_OTHERWISE }.max(2 * span);
        let most = (now.times(gain) + self.rest).scaled(3, 10).max(Power::ZERO);
        let payment = (comparison.debt - explained).per(time).min(most).max(Power::ZERO - most);
        let level = if is_ignored { self.rest } else { self.rest + payment };
        self.level = Some(if self.has_followed(&fast, with_gpus) { level } else { level.max(Power::ZERO) });
        (self.fast, self.comparison) = (Some(fast), Some(comparison));
        finding
    }

    /// Whether the fast meters have changed much since the node's meter last moved, and it now disagrees with the model.
    fn is_ignored(&self, fast: FastPower, comparison: &Comparison, with_gpus: bool) -> bool {
        let expected = fast.covered(with_gpus).times(self.gain()) + self.rest;
        comparison.is_large(fast.minus(comparison.fast_when_moved).covered(with_gpus))
            && comparison.is_large(expected - comparison.meter.last)
    }

    /// Times the meter's delay at the first large change after a steady point.
    fn time_delay(&mut self, fast: &FastTrend, comparison: &mut Comparison, now: Moment, with_gpus: bool) {
        let change = fast.latest.minus(comparison.steady.fast).covered(with_gpus);
        if comparison.is_timed || !comparison.is_large(change) {
            comparison.is_timed |= comparison.departed_at.take().is_some();
            return;
        }
        let took = now.since(*comparison.departed_at.get_or_insert(now));
        let shown = (comparison.meter.last - comparison.steady.meter).as_f64() / change.as_f64();
        if shown >= *SANE_GAIN.start() || took >= LONGEST_DELAY {
            // The time varies with the phase of the meter's refresh, so a longer one is forgotten only slowly.
            let before = self.learned.delay.unwrap_or_default().min(LONGEST_DELAY).mul_f64(0.9);
            self.learned.delay = (took < LONGEST_DELAY).then(|| took.max(before)).or(self.learned.delay);
            (comparison.departed_at, comparison.is_timed) = (None, true);
        }
    }

    /// The meter's delay, as far as it is known. A meter that has yet to follow is at least that late.
    fn delay(&self, comparison: &Comparison, window: Duration) -> Duration {
        let waiting =
            comparison.departed_at.map_or(Duration::ZERO, |then| comparison.meter.until.since(then));
        self.learned.delay.unwrap_or(STEADY / 2).max(waiting).max(window / 2).min(LONGEST_DELAY)
    }

    /// The time in which the meter shows a change in full.
    fn response(&self, comparison: &Comparison, window: Duration) -> Duration {
        let is_moving = comparison.meter.duration() < STEADY;
        let delay = match comparison.departed_at.filter(|_| !is_moving) {
            // It has settled short of the change, so a load that no fast meter sees has changed too.
            Some(_) => self.learned.delay.unwrap_or(STEADY / 2).min(LONGEST_DELAY),
            None => self.delay(comparison, Duration::ZERO),
        };
        (delay.mul_f64(2.5) + Duration::from_secs(6)).max(window)
    }

    /// Whether the meter has been seen to follow each kind of load. Until then, the node uses at least its parts.
    fn has_followed(&self, fast: &FastTrend, with_gpus: bool) -> bool {
        let gpus_unproven =
            with_gpus && fast.latest.gpus > Power::ZERO && self.learned.follows_gpus.is_none();
        !self.learned.gains.is_empty() && !gpus_unproven
    }

    fn judge_ignored_load(
        &mut self,
        fast: &FastTrend,
        comparison: &mut Comparison,
        seen: Observation,
        with_gpus: bool,
    ) -> Option<Finding> {
        let allowed =
            VERDICT.max(seen.window).max(self.learned.delay.unwrap_or_default().min(LONGEST_DELAY) * 2);
        if seen.at.since(comparison.ignored_since?) < allowed
            || !self.is_ignored(fast.latest, comparison, with_gpus)
        {
            return None;
        }
        comparison.debt = Energy::ZERO;
        if comparison.is_large(fast.latest.cpu - comparison.fast_when_moved.cpu)
            || self.learned.follows_gpus.is_some()
        {
            return Some(Finding::Frozen);
        }
        self.learned.follows_gpus = Some(false);
        Some(Finding::Event(EventKind::FollowsGpus(false)))
    }

    fn learn_from_steady_point(
        &mut self,
        fast: &FastTrend,
        comparison: &mut Comparison,
        seen: Observation,
        with_gpus: bool,
    ) -> Option<Finding> {
        let (meter, old_gain) = (comparison.meter.mean, self.gain());
        let (change, meter_change) =
            (fast.plateau_mean().minus(comparison.steady.fast), meter - comparison.steady.meter);
        let mut event = None;
        if seen.complete
            && comparison.is_large(change.gpus)
            && change.gpus.abs() >= change.cpu.abs().scaled(1, 2)
        {
            let error = |with_gpus| meter_change.distance(change.covered(with_gpus).times(old_gain));
            let follows = error(true) < error(false);
            // That the meter covers the GPUs is news only to one who thought otherwise.
            if self.learned.follows_gpus.replace(follows).unwrap_or(true) != follows {
                event = Some(EventKind::FollowsGpus(follows));
            }
        }
        let point = SteadyPoint { at: seen.at, fast: fast.plateau_mean(), meter };
        let ratio = comparison.add_steady_point(point, self.learned.follows_gpus.unwrap_or(with_gpus));
        if let Some(ratio) = ratio.filter(|ratio| SANE_GAIN.contains(ratio)) {
            self.learned.gains.push(ratio);
            self.learned.gains.drain(..self.learned.gains.len().saturating_sub(GAINS));
            if self.gain() < 0.9 && old_gain >= 0.9 {
                event = event.or(Some(EventKind::FastMetersReadHigh { gain: self.gain() }));
            }
        }
        let parts = fast.plateau_mean().covered(with_gpus);
        self.rest = meter - parts.times(self.gain());
        if !self.has_followed(fast, with_gpus) && self.rest < Power::ZERO {
            (comparison.debt, comparison.debt_origin) = (Energy::ZERO, parts);
            event =
                event.or((meter < parts.scaled(9, 10)).then_some(EventKind::BelowItsParts { meter, parts }));
        }
        event.map(Finding::Event)
    }
}
