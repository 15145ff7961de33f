//! When a period of the records closes: at each quarter of the hour, and when the ledger has it due for ended jobs.

use std::time::Duration;

use sjoule_energy::Moment;

const QUARTER_SECONDS: u64 = 900;

pub struct PeriodTimer {
    /// The next quarter of the hour, on the monotonic clock and on the wall clock.
    quarter: (Moment, Duration),
    /// When the jobs that have ended need their period.
    due: Option<Moment>,
    /// A period that closes at this time once the meters have been read for it.
    closing: Option<(Moment, Duration)>,
}

/// `wall` is the wall clock's time since the epoch at `now`.
fn next_quarter(now: Moment, wall: Duration) -> (Moment, Duration) {
    let quarter = Duration::from_secs((wall.as_secs() / QUARTER_SECONDS + 1) * QUARTER_SECONDS);
    (now + (quarter - wall), quarter)
}

impl PeriodTimer {
    pub fn new(now: Moment, wall: Duration) -> Self {
        Self { quarter: next_quarter(now, wall), due: None, closing: None }
    }

    /// Begins to close a period at a quarter, or from `due` on. It then returns the moment for which to read the meters.
    pub fn begin(&mut self, due: Option<Moment>, now: Moment, wall: Duration) -> Option<Moment> {
        self.due = due;
        let (at, expected) = self.quarter;
        let closing = match self.closing {
            Some(_) => return None,
            // If the wall clock was set meanwhile, the period does not end at a quarter after all.
            None if at <= now => {
                let actual = wall.saturating_sub(now.since(at));
                let wall_at =
                    if actual.abs_diff(expected) < Duration::from_secs(1) { expected } else { actual };
                self.quarter = next_quarter(now, wall.max(wall_at));
                (at, wall_at)
            }
            None => due.filter(|&due| due <= now).map(|_| (now, wall))?,
        };
        Some(self.closing.insert(closing).0)
    }

    /// The end of the period that is closing, on both clocks, once `is_read` holds for it.
    pub fn finish(&mut self, is_read: impl Fn(Moment) -> bool) -> Option<(Moment, Duration)> {
        self.closing.take_if(|&mut (at, _)| is_read(at))
    }

    /// When to call [`Self::begin`] again. `None` while a period is closing.
    pub fn next_deadline(&self) -> Option<Moment> {
        self.closing.is_none().then(|| self.due.map_or(self.quarter.0, |due| due.min(self.quarter.0)))
    }
}

#[cfg(test)]
mod tests {
    use sjoule_energy::testing::at;

    use super::*;

    #[test]
    fn a_period_ends_exactly_at_the_quarter_however_late_the_poller_wakes() {
        let wall = Duration::from_secs;
        let mut timer = PeriodTimer::new(at(0.0), wall(1000));
        assert_eq!(timer.begin(None, at(799.0), wall(1799)), None);
        assert_eq!(timer.begin(Some(at(802.0)), at(803.0), wall(1803)), Some(at(800.0)));
        assert_eq!(timer.finish(|_| false), None);
        assert_eq!(timer.finish(|_| true), Some((at(800.0), wall(1800))));
        assert_eq!(timer.begin(Some(at(802.0)), at(804.0), wall(1804)), Some(at(804.0)));
        timer.finish(|_| true);
        // The clock was set back by 100 s.
        assert_eq!(timer.begin(None, at(1700.0), wall(2600)), Some(at(1700.0)));
        assert_eq!(
            (timer.finish(|_| true), timer.next_deadline()),
            (Some((at(1700.0), wall(2600))), Some(at(1800.0)))
        );
    }

    #[test]
    fn the_poller_wakes_for_a_period_that_is_due_later() {
        let (wall, due) = (Duration::from_secs, Some(at(10.0)));
        let mut timer = PeriodTimer::new(at(0.0), wall(1000));
        assert_eq!((timer.begin(due, at(3.0), wall(1003)), timer.next_deadline()), (None, due));
        assert_eq!((timer.begin(due, at(10.0), wall(1010)), timer.next_deadline()), (due, None));
    }
}
