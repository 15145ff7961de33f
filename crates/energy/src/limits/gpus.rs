//! Turns the wanted and the actual limit of one GPU into its next call.

use std::fmt;
use std::time::Duration;

use super::{Limiter, NO_LIMIT};
use crate::{GpuDevice, JobId, Moment, Power};

/// A failed call is tried again after this time for each failure in a row, but at least every `LONGEST_RETRY`.
const RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(5);
/// How often a limit that can be lost is read.
const CHECK: Duration = Duration::from_secs(1);
/// The last sampler's process gets this long to end, or to show as stuck, if a write of its was running.
const TIME_TO_END: Duration = Duration::from_secs(1);

/// What is stored of a GPU before its limit is changed.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Saved {
    /// The limit to put back.
    pub before: Power,
    /// Its limit when it was last read, and the one that may have been written since.
    pub last: Power,
    pub next: Option<Power>,
    /// The job that `last` and `next` were set for. `None` once that job no longer wants its limit.
    pub job: Option<JobId>,
}

/// Reads a GPU's limit, and perhaps writes another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Call {
    pub gpu: GpuDevice,
    pub write: Option<Write>,
}

/// It is made only if the GPU's limit is still `from`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Write {
    pub from: Power,
    pub to: Power,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Answer {
    /// From before the write.
    pub seen: Seen,
    /// The limit after the write, if that was made.
    pub read_back: Option<Power>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Seen {
    pub limit: Power,
    /// `None` if the driver does not say. It then changes a limit that is out of its range by itself.
    pub least: Option<Power>,
    /// Whether the driver may forget the limit when it is closed.
    pub can_be_lost: bool,
    /// Whether the driver has been closed since the last answer, and the limit is the driver's default.
    pub may_be_lost: bool,
}

/// What the jobs want of a GPU.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Demand {
    Limit(JobId, Power),
    Restore,
    /// It is too early after a restart to tell.
    Keep,
}

#[derive(Debug, Default)]
pub(super) struct Gpu {
    /// `None` while the limit is in doubt.
    pub seen: Option<Seen>,
    seen_at: Moment,
    /// The limit that was last written, if `seen` has what the driver made of it.
    written: Option<Power>,
    call: Option<Call>,
    /// Whether that call began before the limit was last asked for anew.
    is_call_outdated: bool,
    /// Whether a write may have been made since the last answer.
    is_write_in_doubt: bool,
    /// Why the GPU does not have the limit that it should.
    pub failure: Option<String>,
    /// In a row.
    failures: u32,
    not_before: Moment,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    Set {
        gpu: GpuDevice,
        job: JobId,
        limit: Power,
        before: Power,
    },
    Restored {
        gpu: GpuDevice,
        limit: Power,
    },
    /// Somebody else has set this limit.
    Overruled {
        gpu: GpuDevice,
        limit: Power,
    },
    /// `restore` is the limit that was to be put back, if that is what failed.
    Failed {
        gpu: GpuDevice,
        restore: Option<Power>,
        cause: String,
    },
    CannotSave(String),
    NoProlog(JobId),
}

/// Shows a limit, which may be [`NO_LIMIT`].
pub struct Watts(pub Power);

impl fmt::Display for Watts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 == NO_LIMIT { f.write_str("none") } else { self.0.fmt(f) }
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Set { gpu, job, limit, before } => {
                write!(f, "{gpu}: power limit set to {limit} for job {job}; it was {}", Watts(*before))
            }
            Self::Restored { gpu, limit } => write!(f, "{gpu}: power limit restored to {}", Watts(*limit)),
            Self::Overruled { gpu, limit } => {
                write!(f, "{gpu}: somebody else has changed the power limit to {}; leaving it", Watts(*limit))
            }
            Self::Failed { gpu, restore: Some(limit), cause } => {
                write!(f, "{gpu}: cannot restore the power limit to {}: {cause}", Watts(*limit))
            }
            Self::Failed { gpu, restore: None, cause } => {
                write!(f, "{gpu}: cannot set the power limit: {cause}")
            }
            Self::NoProlog(job) => {
                write!(f, "no prolog has named the GPUs of job {job}, so it gets no power limit")
            }
            Self::CannotSave(cause) => {
                write!(f, "cannot save the GPUs' power limits, so none is set: {cause}")
            }
        }
    }
}

impl Saved {
    fn is_ours(&self, seen: Seen, is_write_in_doubt: bool) -> bool {
        let may_be_adjusted = seen.least.is_none() && seen.limit < self.before;
        let next = self.next.filter(|_| is_write_in_doubt);
        seen.limit == self.last || next.is_some_and(|next| seen.limit == next || may_be_adjusted)
    }

    /// The lowest limit that the GPU may have.
    pub fn lowest(&self) -> Power {
        self.next.map_or(self.last, |next| next.min(self.last))
    }
}

impl Gpu {
    pub fn inherited(saved: &Saved, now: Moment) -> Self {
        let is_write_in_doubt = saved.next.is_some();
        Self {
            is_write_in_doubt,
            not_before: if is_write_in_doubt { now + TIME_TO_END } else { now },
            ..Self::default()
        }
    }

    pub fn ask_anew(&mut self) {
        (self.seen, self.is_call_outdated) = (None, self.call.is_some());
        if self.failure.take().is_some() {
            self.not_before = Moment::BOOT;
        }
    }

    /// When it is next called, unless something changes before.
    pub fn deadline(&self) -> Option<Moment> {
        let due =
            self.seen.map_or(Some(Moment::BOOT), |seen| seen.can_be_lost.then_some(self.seen_at + CHECK));
        due.max(self.failure.as_ref().map(|_| Moment::BOOT)).map(|due| due.max(self.not_before))
    }

    /// The limit that a job with this wish gets, and whether the GPU has it. `None` while its limit is in doubt.
    pub fn target(&self, wish: Power, saved: Option<&Saved>) -> Option<(Power, bool)> {
        let seen = self.seen?;
        let before = saved.map_or(seen.limit, |saved| saved.before);
        let target = wish.max(seen.least.unwrap_or_default()).min(before);
        Some((target, seen.limit == target || (target < before && self.written == Some(target))))
    }
}

impl Limiter {
    pub(super) fn next_call(&mut self, gpu: GpuDevice, demand: Demand, now: Moment) -> Option<Call> {
        let (job, wish) = match demand {
            Demand::Limit(job, wish) => (Some(job), wish),
            Demand::Restore => (None, NO_LIMIT),
            Demand::Keep => return None,
        };
        let mut saved = self.stored.saved.get_mut(&gpu);
        let state = self.gpus.entry(gpu).or_default();
        if let Some(saved) = saved.as_mut().filter(|saved| saved.job.is_some() && saved.job != job) {
            (saved.job, state.written) = (None, None);
        }
        if state.call.is_some() {
            return None;
        }
        if job.is_none() && saved.is_none() {
            self.gpus.remove(&gpu);
            return None;
        }
        if now < state.not_before {
            return None;
        }
        let seen = state.seen.filter(|seen| !seen.can_be_lost || now < state.seen_at + CHECK);
        let Some((Seen { limit, .. }, (target, holds))) = seen.zip(state.target(wish, saved.as_deref()))
        else {
            return Some(*state.call.insert(Call { gpu, write: None }));
        };
        let before = saved.as_ref().map_or(limit, |saved| saved.before);
        if holds {
            (state.failure, state.failures) = (None, 0);
            self.note_holding(gpu, job.filter(|_| target < before));
            return job.is_none().then(|| self.next_call(gpu, demand, now)).flatten();
        }
        // Putting the old value back needs nothing more in the file, so a full disk cannot prevent it.
        if target < before {
            let job = saved.filter(|_| limit != before).map_or(job, |saved| saved.job);
            self.stored.saved.insert(gpu, Saved { before, last: limit, next: Some(target), job });
            if !self.is_durable(gpu) {
                return None;
            }
        }
        let state = self.gpus.entry(gpu).or_default();
        state.seen = None;
        Some(*state.call.insert(Call { gpu, write: Some(Write { from: limit, to: target }) }))
    }

    /// Notes that the GPU has the limit of `job`, or else the one that it had before.
    fn note_holding(&mut self, gpu: GpuDevice, job: Option<JobId>) {
        let Some(saved) = self.stored.saved.remove(&gpu) else { return };
        self.stored.saved.extend(job.map(|_| (gpu, Saved { next: None, job, ..saved })));
    }

    /// Takes in the end of a call. After an error, its write may have been made or not, or may yet be.
    pub fn answer(&mut self, gpu: GpuDevice, answer: Result<Answer, String>, now: Moment) {
        let Some(call) = self.gpus.get_mut(&gpu).and_then(|state| state.call.take()) else { return };
        let Err(cause) = answer.and_then(|answer| self.take_answer(call, answer, now)) else { return };
        let is_restoring = self.demand(gpu, now) == Demand::Restore;
        let restore = self.stored.saved.get(&gpu).filter(|_| is_restoring).map(|saved| saved.before);
        let state = self.gpus.entry(gpu).or_default();
        let change = Change::Failed { gpu, restore, cause: cause.clone() };
        if state.failure.is_none()
            && self.logged_failures.insert(gpu, change.clone()).as_ref() != Some(&change)
        {
            self.changes.push(change);
        }
        state.is_write_in_doubt |= call.write.is_some();
        state.failures = state.failures.saturating_add(1);
        state.not_before = now + RETRY.saturating_mul(state.failures).min(LONGEST_RETRY);
        (state.seen, state.failure) = (None, Some(cause));
    }

    fn take_answer(
        &mut self,
        call: Call,
        Answer { seen, read_back }: Answer,
        now: Moment,
    ) -> Result<(), String> {
        let gpu = call.gpu;
        let saved = self.stored.saved.remove(&gpu);
        let state = self.gpus.entry(gpu).or_default();
        let limit = read_back.unwrap_or(seen.limit);
        let is_outdated = std::mem::take(&mut state.is_call_outdated);
        (state.seen, state.seen_at) = ((!is_outdated).then_some(Seen { limit, ..seen }), now);
        state.written = state.written.filter(|_| saved.is_some_and(|saved| saved.last == limit));
        let is_write_in_doubt = std::mem::take(&mut state.is_write_in_doubt);
        let Some(saved) = saved else { return Ok(()) };
        let is_back = limit == saved.before && saved.last != limit;
        let was_restored = is_back && saved.job.is_none();
        if !(seen.may_be_lost || was_restored || saved.is_ours(seen, is_write_in_doubt)) {
            if let Some(grant) = saved.job.and_then(|id| self.stored.grants.get_mut(&id)) {
                grant.overrule(gpu);
            }
            self.changes.push(Change::Overruled { gpu, limit });
            return Ok(());
        }
        self.stored.saved.insert(gpu, Saved { last: limit, next: None, ..saved });
        let write = call.write.filter(|_| read_back.is_some());
        if write.is_some() && limit != seen.limit {
            self.logged_failures.remove(&gpu);
        }
        if was_restored || (is_back && write.is_some()) {
            self.changes.push(Change::Restored { gpu, limit });
        }
        // A driver that states no range may adjust the value. But if another job's limit has stayed, the write did nothing.
        let is_adjusted = |to: Power| {
            seen.least.is_none()
                && to.max(limit) < saved.before
                && (limit != seen.limit || saved.job.is_some())
        };
        match write {
            Some(Write { to, .. }) if to == limit && to == saved.before => {}
            Some(Write { to, .. }) if to == limit || is_adjusted(to) => {
                state.written = Some(to);
                if let Demand::Limit(job, _) = self.demand(gpu, now) {
                    self.changes.push(Change::Set { gpu, job, limit, before: saved.before });
                }
            }
            Some(Write { to, .. }) => {
                return Err(format!("it was given {}, and shows {}", Watts(to), Watts(limit)));
            }
            None => {}
        }
        Ok(())
    }
}
