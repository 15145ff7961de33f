//! Closes the periods that become records.

use std::time::Duration;

use super::Ledger;
use crate::accounts::NodeTotals;
use crate::accounts::usage::take_new;
use crate::{Moment, Period, Status};

/// The part of the node's totals that is in the records already, and up to when.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Recorded {
    pub to: Moment,
    pub totals: NodeTotals,
}

impl Ledger {
    /// Starts or stops keeping periods. The first one begins at `now`, unless an earlier slurmd kept them too.
    pub fn keep_periods(&mut self, wanted: bool, now: Moment) {
        if !wanted {
            (self.recorded, self.periods) = (None, Vec::new());
        } else if self.recorded.is_none() {
            self.begin(now);
            self.recorded = Some(Recorded::default());
            self.take_period(now, Duration::ZERO);
        }
    }

    /// Whether a job has ended since the last period closed.
    pub fn has_unrecorded_end(&self, now: Moment) -> bool {
        self.recorded.is_some()
            && self
                .accounts
                .jobs
                .values()
                .any(|job| job.ended.is_some_and(|ended| job.recorded_to < ended && ended <= now))
    }

    /// Adds the time since the last period to [`periods`](Self::periods). `wall` is the wall clock at `now`.
    pub fn close_period(&mut self, now: Moment, wall: Duration) {
        let period = self.take_period(now, wall);
        self.periods.extend(period);
    }

    fn take_period(&mut self, now: Moment, wall: Duration) -> Option<Period> {
        let Recorded { to: from, mut totals } = self.recorded.filter(|recorded| recorded.to < now)?;
        let mut projected = self.projected(now);
        let jobs = self
            .accounts
            .jobs
            .iter_mut()
            .filter(|(_, job)| job.ended.is_none_or(|ended| ended > job.recorded_to));
        let mut jobs: Vec<_> = jobs
            .filter_map(|(&id, job)| job.take_period(id, projected.jobs.remove(&id)?.usage, now))
            .collect();
        // A step can make itself known just after a period has closed.
        jobs.iter_mut().for_each(|job| (job.from, job.to) = (job.from.max(from), job.to.max(from)));
        let energy = take_new(projected.node.energy.rounded(), &mut totals.energy);
        let estimated = take_new(projected.node.estimated.rounded(), &mut totals.estimated).min(energy);
        let unallocated = take_new(
            projected.node.unallocated.rounded().min(totals.unallocated + energy),
            &mut totals.unallocated,
        );
        self.recorded = Some(Recorded { to: now, totals });

        let mut at_least_as_good = self
            .rules
            .order
            .iter()
            .take_while(|&name| Some(&**name) != self.active())
            .chain(self.node.basis.all());
        let status = match at_least_as_good.any(|name| self.health(name).status() == Status::Failing) {
            true => Status::Failing,
            false => self.source().map_or(Status::Absent, |_| Status::Present),
        };
        Some(Period {
            from,
            to: now,
            wall_to: wall,
            meter: self.source().map(String::from),
            status,
            partial: self.node.basis.is_partial(),
            attribution: self.rules.attribution,
            calibration: self.rules.calibration,
            energy,
            estimated,
            unallocated,
            jobs,
        })
    }
}
