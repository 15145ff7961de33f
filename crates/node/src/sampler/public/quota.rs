//! The fresh readings that users may cause, and how the jobs share them.

use std::collections::BTreeMap;
use std::time::Duration;

use sjoule_energy::{JobId, Moment};

/// All users together get `MOST` readings in any `WINDOW`. Fine, fast readings of power leak what others compute.
const MOST: usize = 10;
const WINDOW: Duration = Duration::from_secs(1);

/// A job, or `None` for all requests that name none.
type Asker = Option<JobId>;

#[derive(Default)]
pub struct Quota {
    /// The readings of the last `WINDOW`.
    granted: Vec<(Moment, Asker)>,
    /// Those who asked in it, and when they last did.
    asked: BTreeMap<Asker, Moment>,
}

impl Quota {
    /// Whether `asker` gets a reading, on a node with `jobs` jobs.
    ///
    /// Those who ask get equal parts. One who asks again within the window must also leave a reading for each job that
    /// has not asked, up to half of all. So a flood takes nothing from a job that marks once a second.
    pub fn take(&mut self, asker: Asker, jobs: usize, now: Moment) -> bool {
        self.granted.retain(|&(at, _)| now.since(at) <= WINDOW);
        self.asked.retain(|_, at| now.since(*at) <= WINDOW);
        let asks_again = self.asked.insert(asker, now).is_some();
        let quiet_jobs = jobs.saturating_sub(self.asked.keys().flatten().count());
        let reserved = if asks_again { quiet_jobs.min(MOST / 2) } else { 0 };
        let own = self.granted.iter().filter(|(_, other)| *other == asker).count();
        let is_granted = self.granted.len() + reserved < MOST && own < (MOST / self.asked.len()).max(1);
        self.granted.extend(is_granted.then_some((now, asker)));
        is_granted
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use sjoule_energy::testing::{at, seeded};

    use super::*;

    /// How many readings each job gets in 20 s, if it asks every so many hundredths of a second.
    fn granted(periods: &[u32]) -> Vec<u32> {
        let (mut quota, mut counts) = (Quota::default(), vec![0; periods.len()]);
        for tick in 0..2000_u32 {
            // The jobs that ask more seldom begin later.
            for (job, _) in (0..).zip(periods).filter(|&(_, period)| (tick + 1) % period == 0) {
                let now = at(f64::from(tick) / 100.0);
                counts[job as usize] += u32::from(quota.take(Some(job), periods.len(), now));
            }
        }
        counts
    }

    #[test]
    fn a_job_that_is_alone_gets_all_and_two_that_flood_get_half_each() {
        assert_eq!(granted(&[1]), [200]);
        assert_eq!(granted(&[1, 1]), [100, 100]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, ..seeded() })]

        #[test]
        fn floods_take_nothing_from_a_job_with_phases_of_over_a_second(floods in 1..40_usize, period in 102..400_u32) {
            let periods = [vec![1; floods], vec![period]].concat();
            prop_assert_eq!(granted(&periods)[floods], 2000 / period);
        }

        #[test]
        fn no_second_has_more_than_ten_readings(asks in prop::collection::vec((0..60_u32, any::<Option<u8>>()), 300)) {
            let (mut quota, mut now, mut granted) = (Quota::default(), at(0.0), Vec::new());
            for (millis, asker) in asks {
                now = now + Duration::from_millis(millis.into());
                granted.extend(quota.take(asker.map(|job| u32::from(job % 16)), 16, now).then_some(now));
            }
            prop_assert!(granted.len() > MOST && granted.windows(MOST + 1).all(|times| times[MOST].since(times[0]) > WINDOW));
        }
    }
}
