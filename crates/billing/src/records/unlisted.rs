//! The energy of the jobs that the records have, and that a bill's input does not list.

use std::collections::HashSet;

use jiff::Timestamp;
use sjoule_node::records::day_of;

use super::dir::{LATE_CLOSE, ONE_DAY, start_of};
use super::matching::CLOCK_SKEW;
use super::runs::{LINE_LEAD, NEXT_LINE_DUE, ROUNDING};
use super::stay::Stay;
use super::waiting::WaitingStays;
use super::{RecordedPeriod, RunRecords};

/// For how many days before the period such a job is followed.
const MOST_DAYS_BEFORE: usize = 62;

impl RunRecords<'_> {
    /// What the records have of the jobs that belong in the bill for `recorded`, and that no run has taken.
    ///
    /// With `follows`, such a job that is billed at its end counts with what it used before the period.
    pub fn unlisted_joules(&mut self, recorded: &RecordedPeriod, follows: bool) -> f64 {
        let RecordedPeriod { span, days, .. } = recorded;
        let (period, end) = (self.pricing.calendar.period, span.end.min(self.now));
        // Unless it is prorated, a job that runs on is billed in a later period.
        let runs_on = |stay: &Stay| {
            stay.span.end + ROUNDING >= end || !stay.has_ended && stay.span.end >= end - NEXT_LINE_DUE
        };
        let last_days = self
            .days
            .range(day_of(end - LINE_LEAD)..)
            .filter(|_| !self.pricing.prorate)
            .flat_map(|(_, waiting)| waiting.all());
        let later =
            HashSet::<u32>::from_iter(last_days.filter(|(_, stay)| runs_on(stay)).map(|(job, _)| job));
        let (mut joules, mut begun_before) = (0.0, HashSet::new());
        for (job, stay) in self
            .days
            .range(days.clone())
            .flat_map(|(_, waiting)| waiting.all())
            .filter(|(job, _)| !later.contains(job))
        {
            joules += joules_where(&stay, |time| period.contains(time));
            // A job that ended just before the period may leave its nodes just inside it.
            begun_before.extend(
                (stay.span.start <= span.start + LATE_CLOSE && stay.span.end > span.start + CLOCK_SKEW)
                    .then_some(job),
            );
        }
        if follows && !self.pricing.prorate && period.since.is_some() {
            joules + self.joules_before(span.start, begun_before)
        } else {
            joules
        }
    }

    /// What `jobs` used before `time`, at which they ran.
    fn joules_before(&mut self, time: Timestamp, mut jobs: HashSet<u32>) -> f64 {
        let (mut joules, mut day) = (0.0, day_of(time));
        for _ in 0..MOST_DAYS_BEFORE {
            if jobs.is_empty() {
                break;
            }
            let midnight = start_of(day);
            self.load(&(midnight + LINE_LEAD..midnight + LINE_LEAD));
            let stays = self
                .days
                .get(&day)
                .into_iter()
                .flat_map(WaitingStays::all)
                .filter(|(job, _)| jobs.contains(job));
            let mut ran_at_midnight = HashSet::new();
            for (job, stay) in stays {
                joules += joules_where(&stay, |start| start < time);
                ran_at_midnight.extend((stay.span.start <= midnight + LATE_CLOSE).then_some(job));
            }
            (jobs, day) = (ran_at_midnight, day - ONE_DAY);
        }
        joules
    }
}

/// The joules in those parts of `stay` whose start `is_wanted`.
fn joules_where(stay: &Stay, is_wanted: impl Fn(Timestamp) -> bool) -> f64 {
    stay.parts.iter().filter(|part| is_wanted(part.span.start)).fold(0.0, |sum, part| sum + part.usage.joules)
}
