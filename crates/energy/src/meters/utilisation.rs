//! How much of its time a GPU works, and what it draws while it does not.
//!
//! A driver's utilisation is the busy part of the last second or so. That gives the idle time, but not its energy: most
//! of a second's energy can go into its busy quarter. So the idle time is priced at the GPU's idle power.

use std::time::Duration;

use crate::{Energy, Fraction, Moment, Power};

/// An idle GPU's power varies by less than this factor. If its driver gives no utilisation, it counts as busy above that.
const BUSY_FACTOR: f64 = 1.25;
/// After this long without work, a GPU's recent power includes none of it.
const QUIET: Duration = Duration::from_secs(3);
/// The utilisation shows new work within this time. The power shows it sooner.
const LAG: Duration = Duration::from_millis(1900);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Utilisation {
    /// As of the last reading. `None` if the driver does not report it.
    pub busy: Option<Fraction>,
    /// When a reading last showed work.
    pub worked_at: Moment,
    /// Its power when it was last without work, or any lower one since. That can be far above the lowest that it has
    /// had, because a GPU that a process has opened does not sleep.
    pub idle_power: Option<Power>,
    /// Its power at a quiet moment, which becomes `idle_power` if no work shows for `LAG` after that moment.
    pub unconfirmed: Option<(Power, Moment)>,
}

/// A GPU's state in one interval.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Idleness {
    /// The part of the time in which it did no work.
    pub part: Fraction,
    /// What it draws then, if that is known.
    pub power: Option<Power>,
}

impl Utilisation {
    /// Takes in a reading, after which the GPU's recent power is `power`.
    pub fn note(&mut self, busy: Option<Fraction>, power: Option<Power>, at: Moment) {
        self.busy = busy;
        if busy > Some(Fraction::default()) {
            self.worked_at = at;
        }
        let is_quiet = busy.is_some() && at.since(self.worked_at) >= QUIET;
        let ended = self.unconfirmed.take_if(|&mut (_, since)| !is_quiet || at.since(since) >= LAG);
        let confirmed = ended.filter(|_| is_quiet).map(|(power, _)| power);
        self.idle_power = confirmed.or(self.idle_power).into_iter().chain(power).min();
        self.unconfirmed = self.unconfirmed.or(power.filter(|_| is_quiet).map(|power| (power, at)));
    }

    /// `power` is the GPU's recent power.
    pub fn idleness(&self, power: Option<Power>) -> Idleness {
        let by_power = || match power > self.idle_power.map(|idle| idle.times(BUSY_FACTOR)) {
            true => Fraction::ONE,
            false => Fraction::default(),
        };
        Idleness { part: self.busy.unwrap_or_else(by_power).rest(), power: self.idle_power }
    }
}

impl Idleness {
    /// The idle part of `time`, and of the `energy` that the GPU used in it.
    pub fn of(self, time: Duration, energy: Energy) -> (Duration, Energy) {
        let at_idle = self.power.map(|power| power * time);
        let without_work = at_idle.filter(|at_idle| energy > at_idle.times(BUSY_FACTOR)).unwrap_or(energy);
        (self.part.of_duration(time), without_work * self.part)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{at, joules, watts};

    /// The idle milliseconds and joules in the last of `seconds`, each with its utilisation in percent and its watts.
    fn last_second(seconds: &[(Option<u64>, u64)]) -> (u128, u64) {
        let mut state = Utilisation::default();
        for (second, &(percent, power)) in (0..).zip(seconds) {
            let busy = percent.map(|percent| Fraction::new(percent, 100));
            state.note(busy, Some(watts(power)), at(f64::from(second)));
        }
        let (_, power) = seconds[seconds.len() - 1];
        let (time, energy) = state.idleness(Some(watts(power))).of(Duration::from_secs(1), joules(power));
        (time.as_millis(), energy.whole())
    }

    #[test]
    fn a_gpu_that_works_for_a_quarter_of_the_time_is_idle_at_its_idle_power() {
        assert_eq!(last_second(&[(Some(0), 60), (Some(25), 185)]), (750, 45));
        assert_eq!(last_second(&[(Some(0), 60), (Some(100), 560)]), (0, 0));
    }

    #[test]
    fn work_that_the_drivers_sample_missed_is_not_idle_energy() {
        assert_eq!(last_second(&[(Some(0), 60), (Some(50), 300), (Some(0), 250)]), (1000, 60));
        for quiet in 2..6 {
            let late = [vec![(Some(0), 60); quiet], vec![(Some(0), 185), (Some(25), 185), (Some(25), 185)]];
            assert_eq!(last_second(&late.concat()), (750, 45));
        }
    }

    #[test]
    fn a_gpu_that_is_awake_and_waits_is_idle_with_all_that_it_draws() {
        let (asleep, at_work, awake) = ((Some(0), 15), (Some(90), 400), (Some(0), 110));
        assert_eq!(last_second(&[asleep, at_work, awake, awake, awake, awake, awake]), (1000, 110));
        assert_eq!(last_second(&[asleep, awake, awake, awake, awake, (Some(50), 255)]), (500, 55));
    }

    #[test]
    fn without_a_utilisation_the_power_decides() {
        assert_eq!(last_second(&[(None, 60), (None, 70)]), (1000, 70));
        assert_eq!(last_second(&[(None, 60), (None, 300), (None, 300), (None, 300), (None, 300)]), (0, 0));
    }
}
