//! Opens and closes the steps' accounts, and states what a step has used.

use std::time::Duration;

use super::Ledger;
use crate::accounts::job::JobAccount;
use crate::accounts::{StepAccount, shares};
use crate::{Energy, FRESH, Fraction, JobId, Moment, Pause, Statement, StepId, StepInfo};

/// Slurm asks for a step's energy as its last task ends, and slurmstepd exits within this time after that.
const TIME_TO_EXIT: Duration = Duration::from_secs(2);

impl Ledger {
    /// Takes in a step's message, and opens its account if it has none. True if the step is new, suspended or resumed.
    pub fn open_account(&mut self, info: &StepInfo, now: Moment) -> bool {
        let is_new = !self.accounts.steps.contains_key(&info.id);
        if is_new {
            self.add_step(info);
        }
        let suspended = info.pause.is_some_and(|pause| pause.to.is_none());
        let Some(step) = self.accounts.steps.get_mut(&info.id) else { return is_new };
        step.asked = step.asked.max(now);
        let has_changed = std::mem::replace(&mut step.suspended, suspended) != suspended;
        if let Some(job) = info.job.and_then(|id| self.accounts.jobs.get_mut(&id)) {
            job.share.is_confined |= info.is_confined;
            let held = &mut job.share.confined_to;
            held.extend(info.gpus.iter().filter(|gpu| !held.contains(gpu)).collect::<Vec<_>>());
        }
        if let (true, Some(id), Some(Pause { from, to })) = (has_changed, info.job, info.pause) {
            self.update_suspension(id, to.unwrap_or(from));
        }
        is_new || has_changed
    }

    fn add_step(&mut self, info: &StepInfo) {
        let (mut energy, mut since) = info.known;
        self.begin(since);
        if self.began == Some(self.settled)
            && self.accounts.node.energy == Energy::ZERO
            && self.source().is_none()
        {
            (self.began, self.settled) = (Some(since.min(self.settled)), since.min(self.settled));
        }
        // The time that was settled before the step made itself known is estimated.
        let unknown = self.settled.since(since);
        energy += self.power(self.settled).unwrap_or_default() * unknown * self.likely_parts()(info.job);
        since = since.max(self.settled);
        if let Some(id) = info.job {
            self.end_entry_before(id, since);
            let earlier = || {
                self.waiting
                    .iter()
                    .rfind(|waiting| waiting.entry.id == id)
                    .map(|waiting| waiting.total.clone())
            };
            let new = || JobAccount { earlier: earlier(), ..JobAccount::new(since) };
            self.accounts.jobs.entry(id).or_insert_with(new).add_step(since);
        }
        self.edges.push(since);
        let step =
            StepAccount { name: info.name.clone(), job: info.job, since, energy, ..StepAccount::default() };
        self.accounts.steps.insert(info.id, step);
    }

    /// A job is suspended while any of its steps is. Slurm may not tell those that have no process.
    fn update_suspension(&mut self, id: JobId, at: Moment) {
        let is_suspended = self.accounts.steps.values().any(|step| step.job == Some(id) && step.suspended);
        let at = at.max(self.settled);
        self.accounts
            .jobs
            .entry(id)
            .and_modify(|job| if is_suspended { job.suspend(at) } else { job.resume(at) });
        self.edges.push(at);
    }

    /// Closes the account of a step that was found to have ended by `now`.
    pub fn close_account(&mut self, id: StepId, now: Moment) {
        let Some(step) = self.accounts.steps.remove(&id) else { return };
        let has_asked = step.asked > step.since + FRESH && now.since(step.asked) < TIME_TO_EXIT;
        let ended = if has_asked { step.asked } else { now.max(step.since) };
        self.edges.push(ended);
        let Some(id) = step.job else { return };
        if self.accounts.steps.values().any(|step| step.job == Some(id)) {
            return if step.suspended {
                self.update_suspension(id, ended)
            };
        }
        let open = self.is_shared().then(|| {
            self.spans(self.settled, ended).iter().map(|span| span.charge(Some(id))).sum::<Energy>()
        });
        self.accounts.jobs.entry(id).and_modify(|job| {
            // A period may have closed since the job ended. The end must fall into the next one, or it is never
            // recorded.
            let ended = ended.max(job.recorded_to + Duration::from_millis(1));
            job.resume(ended);
            (job.ended, job.told) = (Some(ended), open.map(|open| job.usage.energy + open));
        });
    }

    pub fn steps(&self) -> impl ExactSizeIterator<Item = (StepId, Option<JobId>)> {
        self.accounts.steps.iter().map(|(&id, step)| (id, step.job))
    }

    /// The step's charge at `asked`. The time spent waiting for readings after that is not charged: its tasks may
    /// have ended.
    pub fn statement(&self, id: StepId, asked: Moment) -> Option<Statement> {
        self.statements(asked)(id, asked)
    }

    /// Gives the statement of any step, for any moment up to `latest`. The jobs' parts are worked out once for all.
    pub fn statements(&self, latest: Moment) -> impl Fn(StepId, Moment) -> Option<Statement> {
        let (segments, likely_part) = (self.segments(self.settled, latest), self.likely_parts());
        move |id, asked| {
            let step = self.accounts.steps.get(&id)?;
            let until = match self.rules.extrapolate {
                true => asked,
                false => asked.min(self.reach().unwrap_or(step.since) + FRESH),
            };
            let open = self.spans_of(&segments, step.since, until).map(|span| span.charge(step.job)).sum();
            Some(Statement {
                at: asked,
                energy: (step.energy + open).max(Energy::ZERO),
                power: self.power(asked).map(|power| power * likely_part(step.job)),
                components: self.components(|channel| channel.total_at(asked), asked),
            })
        }
    }

    /// Gives the part of the node's energy that a step of a job is likely to be charged next.
    pub(super) fn likely_parts(&self) -> impl Fn(Option<JobId>) -> Fraction {
        let (jobs, equal) = (&self.accounts.jobs, shares::equal_part(&self.accounts.jobs));
        move |job| match job.map(|id| jobs.get(&id)) {
            Some(Some(job)) if !job.is_running() => Fraction::default(),
            Some(job) if self.is_shared() => job.and_then(|job| job.share.recent).unwrap_or(equal),
            _ => Fraction::ONE,
        }
    }
}
