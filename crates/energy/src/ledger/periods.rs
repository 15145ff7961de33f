//! Closes the periods that become records, and says when the ends of jobs call for one.
//!
//! A period has an entry for every job that ran in it. If each end closed one, the records would grow with the square
//! of the jobs. So ends that follow each other closely share a period. An ended job's entry is made at once, and waits
//! apart from the accounts, so the wait changes no figure.

use std::time::Duration;

use super::Ledger;
use crate::accounts::NodeTotals;
use crate::accounts::job::{JobAccount, JobTotal};
use crate::accounts::usage::take_new;
use crate::{JobId, JobPeriod, JobUsage, Moment, Period, Status};

/// While other jobs go on, an end closes a period only once that has lasted this long for each of them, within the
/// limits of `WAITS`. So up to 240 running jobs add at most four entries a second.
const WAIT_PER_JOB: Duration = Duration::from_millis(250);
const WAITS: [Duration; 2] = [Duration::from_secs(10), Duration::from_secs(60)];

/// The part of the node's totals that is in the records already, and up to when.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Recorded {
    pub to: Moment,
    pub totals: NodeTotals,
}

/// The entry with which a job ended.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct WaitingEntry {
    pub entry: JobPeriod,
    /// The job's live figure at that end. If the job starts again meanwhile, it goes on from this.
    pub total: JobTotal,
}

impl Ledger {
    /// Starts or stops keeping periods. The first one begins at `now`, unless an earlier slurmd kept them too.
    pub fn keep_periods(&mut self, wanted: bool, now: Moment) {
        if !wanted {
            (self.recorded, self.waiting, self.periods) = Default::default();
        } else if self.recorded.is_none() {
            self.begin(now);
            self.recorded = Some(Recorded::default());
            self.take_period(now, Duration::ZERO);
        }
    }

    /// When to close the period for the jobs that have ended in it. `None` if none has.
    pub fn period_due(&self) -> Option<Moment> {
        let from = self.recorded?.to;
        let first_end = self.waiting.iter().map(|waiting| waiting.entry.to).chain(self.unread_end()).min()?;
        let wait = match self.accounts.jobs.values().filter(|job| job.ended.is_none()).count() {
            0 => Duration::ZERO,
            running => (WAIT_PER_JOB * running as u32).clamp(WAITS[0], WAITS[1]),
        };
        Some(first_end.max(from + wait))
    }

    /// The first end of a job that has no entry yet. It gets one once the meters have been read for it.
    pub fn unread_end(&self) -> Option<Moment> {
        self.recorded.and_then(|_| self.accounts.jobs.values().filter_map(JobAccount::unrecorded_end).min())
    }

    /// Makes the entries of the jobs that had ended by the last cut.
    pub fn take_ends(&mut self) {
        let read = self.last_cut();
        self.take_chosen_ends(|_, end| end <= read);
    }

    /// Keeps the entries of a job that starts again at `start` apart from those before.
    pub(super) fn end_entry_before(&mut self, id: JobId, start: Moment) {
        let end = self.recorded.and_then(|_| self.accounts.jobs.get(&id)?.ended);
        if end.is_some_and(|end| end < start) {
            self.take_chosen_ends(|job, _| job == id);
            self.accounts.jobs.entry(id).and_modify(|job| job.recorded_to = start);
        }
    }

    fn take_chosen_ends(&mut self, is_chosen: impl Fn(JobId, Moment) -> bool) {
        let jobs = self.recorded.iter().flat_map(|_| &self.accounts.jobs);
        let chosen = jobs.filter(|&(&id, job)| job.unrecorded_end().is_some_and(|end| is_chosen(id, end)));
        let Some(until) = chosen.clone().filter_map(|(_, job)| job.ended).max() else { return };
        for (id, mut projected) in self.projected_jobs(chosen.map(|(&id, _)| id), until) {
            let Some(job) = self.accounts.jobs.get_mut(&id) else { continue };
            let Some(mut entry) = job.take_entry(id, projected.usage.clone(), until) else { continue };
            projected.usage =
                JobUsage { energy: job.recorded.energy, timeline: Vec::new(), ..projected.usage };
            if !entry.usage.phases.is_empty() {
                self.make_room_for(&mut entry);
            }
            self.waiting.push(WaitingEntry { entry, total: projected.into_total() });
        }
    }

    /// Removes the waiting entries up to `now`. A job can end after that, while the meters are read for the period.
    fn take_waiting(&mut self, now: Moment) -> Vec<JobPeriod> {
        let mut entries = Vec::new();
        for mut waiting in std::mem::take(&mut self.waiting) {
            if waiting.entry.to <= now {
                entries.push(waiting.entry);
            } else {
                entries.extend((waiting.entry.from < now).then(|| waiting.entry.take_before(now)));
                self.waiting.push(waiting);
            }
        }
        entries
    }

    /// Adds the time since the last period to [`periods`](Self::periods). `wall` is the wall clock at `now`.
    pub fn close_period(&mut self, now: Moment, wall: Duration) {
        let period = self.take_period(now, wall);
        self.periods.extend(period);
    }

    fn take_period(&mut self, now: Moment, wall: Duration) -> Option<Period> {
        let Recorded { to: from, mut totals } = self.recorded.filter(|recorded| recorded.to < now)?;
        let (projected, mut jobs) = (self.projected(now, true), self.take_waiting(now));
        let accounts = self.accounts.jobs.iter_mut().zip(projected.jobs.into_values());
        jobs.extend(accounts.filter_map(|((&id, job), projected)| job.take_entry(id, projected.usage, now)));
        jobs.sort_by_key(|job| job.id);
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

#[cfg(test)]
mod tests;
