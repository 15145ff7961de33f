//! Decides whether an AMD GPU's energy counter can be believed, by comparing it with the GPU's watts.
//!
//! Some models count in another unit, stand still or step back. The watts are always about right, but
//! they can be a mean over several seconds, so the two differ whenever the load changes.

use std::time::Duration;

use sjoule_energy::{Energy, Moment, Power};

/// No card draws this much.
const CEILING: Power = Power::from_whole(5000);
/// A working counter moves at least this often.
const TICK: Duration = Duration::from_secs(1);
/// The longest time over which the watts are a mean.
const LAG: Duration = Duration::from_secs(10);
/// How long the two are compared before each verdict. It must be longer than `LAG`.
const COMPARISON: Duration = Duration::from_secs(15);
/// The watts of two readings that are further apart than this say little about the energy between them.
const LONGEST_GAP: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Trust {
    /// It becomes trusted after one interval in which it roughly agrees with the watts.
    #[default]
    Untried,
    Trusted,
    /// It has been wrong. To be trusted again, it must agree closely for a whole comparison.
    Doubted,
}

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Doubt {
    #[error("went back")]
    WentBack,
    #[error("jumped")]
    Jumped,
    #[error("stands still")]
    StandsStill,
    #[error("shows {counter} where its watts show {watts}")]
    Disagrees { counter: Power, watts: Power },
}

#[derive(Clone, Copy, Debug)]
struct Observation {
    at: Moment,
    counter: Energy,
    watts: Power,
}

#[derive(Debug)]
struct Comparison {
    first: Observation,
    last: Observation,
    /// When the counter was last seen to move.
    moved: Moment,
    /// The integral of the watts, and their range.
    integral: Energy,
    lowest: Power,
    highest: Power,
}

#[derive(Debug, Default)]
pub struct CounterCheck {
    trust: Trust,
    comparison: Option<Comparison>,
}

impl CounterCheck {
    pub fn trust(&self) -> Trust {
        self.trust
    }

    /// Whether there is nothing yet to compare the next figures with.
    pub fn is_new(&self) -> bool {
        self.trust == Trust::Untried && self.comparison.is_none()
    }

    /// The GPU has slept, or may have been reset. Its counter can restart then.
    pub fn interrupt(&mut self) {
        self.comparison = None;
        if self.trust == Trust::Trusted {
            self.trust = Trust::Untried;
        }
    }

    /// Compares a new pair of figures with those before. Returns the reason if the counter has just become doubted.
    pub fn observe(&mut self, at: Moment, counter: Energy, watts: Power) -> Option<Doubt> {
        let observation = Observation { at, counter, watts };
        let Some(mut comparison) = self.comparison.take() else {
            self.comparison = Some(Comparison::starting_at(observation));
            return None;
        };
        let (span, gain) = (at.since(comparison.last.at), counter - comparison.last.counter);
        let integral = (comparison.last.watts + watts).scaled(1, 2) * span;
        let (step, is_gap) = (comparison.add(observation, integral), span > LONGEST_GAP);
        let is_complete = !is_gap && at.since(comparison.first.at) >= COMPARISON;
        let doubt = step.err().or_else(|| comparison.disagreement().filter(|_| is_complete));

        let before = self.trust;
        self.trust = match (before, doubt) {
            (Trust::Trusted, Some(Doubt::WentBack)) if is_gap => Trust::Untried,
            (_, Some(_)) => Trust::Doubted,
            (Trust::Untried, None) if gain > Energy::ZERO && is_within(gain, integral, 25) => Trust::Trusted,
            (_, None) if is_complete && is_within(comparison.gain(), comparison.integral, 10) => {
                Trust::Trusted
            }
            _ => before,
        };
        let restarts = is_gap || is_complete || doubt.is_some();
        self.comparison = Some(if restarts { Comparison::starting_at(observation) } else { comparison });
        doubt.filter(|_| self.trust == Trust::Doubted && before != Trust::Doubted)
    }
}

impl Comparison {
    fn starting_at(observation: Observation) -> Self {
        let Observation { at, watts, .. } = observation;
        Self {
            first: observation,
            last: observation,
            moved: at,
            integral: Energy::ZERO,
            lowest: watts,
            highest: watts,
        }
    }

    /// Fails if the counter has changed as no working counter does.
    fn add(&mut self, observation: Observation, integral: Energy) -> Result<(), Doubt> {
        let last = std::mem::replace(&mut self.last, observation);
        self.integral += integral;
        (self.lowest, self.highest) =
            (self.lowest.min(observation.watts), self.highest.max(observation.watts));
        match observation.counter - last.counter {
            gain if gain < Energy::ZERO => return Err(Doubt::WentBack),
            gain if gain > CEILING * (observation.at.since(last.at) + TICK) => return Err(Doubt::Jumped),
            gain if gain > Energy::ZERO => self.moved = observation.at,
            _ if observation.at.since(self.moved) > TICK => return Err(Doubt::StandsStill),
            _ => {}
        }
        Ok(())
    }

    fn gain(&self) -> Energy {
        self.last.counter - self.first.counter
    }

    /// Reports a difference that is too large to come from the lag of the watts.
    fn disagreement(&self) -> Option<Doubt> {
        let (gain, span) = (self.gain(), self.last.at.since(self.first.at));
        let allowed = gain.max(self.integral).scaled(1, 4) + (self.highest - self.lowest) * LAG;
        (difference(gain, self.integral) > allowed)
            .then(|| Doubt::Disagrees { counter: gain.per(span), watts: self.integral.per(span) })
    }
}

fn difference(a: Energy, b: Energy) -> Energy {
    a.max(b) - a.min(b)
}

fn is_within(gain: Energy, expected: Energy, percent: i64) -> bool {
    difference(gain, expected) <= expected.scaled(percent, 100)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use sjoule_energy::testing::{at, joules, seeded, watts};

    use super::*;

    /// The trust after each second and the doubts, where `counter` turns true joules into those shown.
    /// The watts are the mean of the last `window` seconds of `load`.
    fn run(load: &[u64], window: usize, counter: impl Fn(usize, u64) -> u64) -> (Vec<Trust>, Vec<Doubt>) {
        let (mut check, mut doubts) = (CounterCheck::default(), Vec::new());
        let trust = (1..=load.len()).map(|second| {
            let recent = &load[second.saturating_sub(window)..second];
            let mean = recent.iter().sum::<u64>() / recent.len() as u64;
            let shown = counter(second, 1_000_000 + load[..second].iter().sum::<u64>());
            doubts.extend(check.observe(at(second as f64), joules(shown), watts(mean)));
            check.trust()
        });
        (trust.collect(), doubts)
    }

    #[test]
    fn a_counter_in_another_unit_is_never_trusted() {
        for (times, by) in [(2, 1), (1, 2), (10, 1), (1, 15)] {
            let (trust, doubts) = run(&[300; 100], 10, |_, joules| joules * times / by);
            assert!(!trust.contains(&Trust::Trusted), "{times}/{by}");
            assert!(matches!(doubts[..], [Doubt::Disagrees { .. }]), "{doubts:?}");
        }
    }

    #[test]
    fn a_counter_that_goes_wrong_is_doubted_once_and_trusted_again_after_a_good_comparison() {
        let stall = |second, joules: u64| joules - 300 * (usize::clamp(second, 20, 30) as u64 - 20);
        type Counter = fn(usize, u64) -> u64;
        let faults: [(Counter, Doubt); 3] = [
            (|second, joules| if second > 20 { joules - 400 } else { joules }, Doubt::WentBack),
            (|second, joules| if second == 21 { joules * 9 } else { joules }, Doubt::Jumped),
            (stall, Doubt::StandsStill),
        ];
        for (fault, doubt) in faults {
            let (trust, doubts) = run(&[300; 60], 1, fault);
            assert_eq!(doubts, [doubt]);
            let expected = [Trust::Trusted, Trust::Doubted, Trust::Doubted, Trust::Trusted];
            assert_eq!([19, 21, 33, 59].map(|second| trust[second]), expected, "{doubt}");
        }
    }

    #[test]
    fn a_reset_between_jobs_is_no_reason_for_doubt() {
        let mut check = CounterCheck::default();
        let seen = [(0.0, 9000), (1.0, 9100), (300.0, 50), (301.0, 150)]
            .map(|(second, counter)| (check.observe(at(second), joules(counter), watts(100)), check.trust()));
        assert_eq!(
            seen,
            [Trust::Untried, Trust::Trusted, Trust::Untried, Trust::Trusted].map(|trust| (None, trust))
        );
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_true_counter_stays_trusted_however_late_the_watts_are(
            phases in vec((60..700_u64, 1..20_usize), 1..30),
            window in 1..=10_usize,
        ) {
            let load: Vec<_> = [(60, 3)].iter().chain(&phases).flat_map(|&(power, seconds)| vec![power; seconds]).collect();
            let (trust, _) = run(&load, window, |_, joules| joules);
            prop_assert!(trust[1..].iter().all(|&trust| trust == Trust::Trusted));
        }
    }
}
