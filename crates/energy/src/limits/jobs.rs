//! Which jobs have which GPUs, and what limit each wants.

use std::collections::BTreeSet;

use super::{
    Change, LONGEST_WAIT, Limiter, Notice, TIME_TO_FORGET, TIME_TO_RECOVER, TIME_TO_START, TRIAL_PERIOD,
};
use crate::{GpuDevice, JobId, Moment, Power};

/// What Slurm gave a job on this node, as its prolog says.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Grant {
    /// Its GPUs, as their meters know them.
    pub gpus: Vec<GpuDevice>,
    /// The GPUs whose limits apply to it. The first die of a board has the limit for both.
    pub runs_under: Vec<GpuDevice>,
    /// Those of them of which it has every slice and die, unless they are overruled.
    pub may_limit: Vec<GpuDevice>,
    /// Those whose limit somebody else has changed since it was set for this job.
    pub overruled: Vec<GpuDevice>,
    pub wish: Option<Power>,
    /// Whether the wish is the site's, because the job named none.
    pub is_default: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Presence {
    /// The file has it, and no step of it has been seen since.
    Inherited,
    /// A step is about to come.
    Starting,
    Running,
    /// It has ended, or is between two steps.
    Absent,
}

#[derive(Debug)]
pub(super) struct Job {
    presence: Presence,
    since: Moment,
    /// When it last began to wait for a limit.
    pub asked_at: Moment,
    /// The limit that `sjoule tune` is trying, in place of the job's own.
    pub trial: Option<Power>,
    next_trial: Option<Moment>,
    pub told: Vec<Notice>,
    /// Whether a step of it has asked for the outcome.
    has_asked: bool,
    /// The GPUs whose limits apply to it, if `ConstrainDevices` shows them.
    pub confined_to: Option<Vec<GpuDevice>>,
}

impl Job {
    pub fn new(presence: Presence, now: Moment) -> Self {
        Self {
            presence,
            since: now,
            asked_at: now,
            trial: None,
            next_trial: None,
            told: Vec::new(),
            has_asked: false,
            confined_to: None,
        }
    }

    pub fn is_inherited(&self) -> bool {
        self.presence == Presence::Inherited
    }

    pub fn is_present(&self, now: Moment) -> bool {
        self.presence == Presence::Running
            || (self.presence == Presence::Starting && now < self.since + TIME_TO_START)
    }

    pub fn deadlines(&self) -> impl Iterator<Item = Moment> + use<> {
        let lapse = (self.presence == Presence::Starting).then_some(self.since + TIME_TO_START);
        lapse.into_iter().chain([self.asked_at + LONGEST_WAIT])
    }
}

impl Grant {
    pub(super) fn overrule(&mut self, gpu: GpuDevice) {
        self.overruled.extend(self.may_limit.iter().filter(|&&own| own == gpu));
        self.may_limit.retain(|&own| own != gpu);
    }
}

impl Limiter {
    /// Takes in a job's prolog. `grant.wish` is the job's own option.
    pub fn begin_job(&mut self, id: JobId, grant: Grant, now: Moment) {
        if grant.gpus.is_empty() && self.is_successor && now < self.began + TIME_TO_RECOVER {
            // The job may have GPUs all the same, so it counts as one whose prolog was missed.
            return drop(self.end_job(id));
        }
        let wish = grant.wish.or(self.policy.default).filter(|_| self.policy.is_on);
        self.stored.grants.insert(id, Grant { wish, is_default: grant.wish.is_none(), ..grant });
        self.jobs.insert(id, Job::new(Presence::Starting, now));
        self.ask_anew(id, now);
    }

    /// Takes in a job's epilog. Returns the GPUs that it may have left limited.
    pub fn end_job(&mut self, id: JobId) -> Vec<GpuDevice> {
        let job = self.jobs.remove(&id);
        // The epilog can overtake the end of the job's last step, which must not then count as an unknown job's.
        if job.as_ref().is_some_and(|job| job.presence == Presence::Running) {
            self.jobs.insert(
                id,
                Job { confined_to: Some(Vec::new()), ..Job::new(Presence::Running, Moment::BOOT) },
            );
        }
        let Some(grant) = self.stored.grants.remove(&id) else { return Vec::new() };
        let was_limited = grant.wish.is_some() || job.is_some_and(|job| job.next_trial.is_some());
        if was_limited { grant.may_limit } else { Vec::new() }
    }

    /// Notes that a step of the job is about to run.
    pub fn begin_step(&mut self, id: JobId, now: Moment) {
        if self.jobs.get(&id).is_none_or(|job| job.presence != Presence::Running) {
            self.note_presence(id, Presence::Starting, now);
        }
        if self.jobs.get_mut(&id).is_none_or(|job| std::mem::replace(&mut job.has_asked, true)) {
            return;
        }
        if self.policy.is_on && self.policy.knows_gpus && !self.stored.grants.contains_key(&id) {
            self.changes.push(Change::NoProlog(id));
        }
        // The site's own Prolog script runs after ours, and may have changed a limit.
        let has_failed = |notice: &Notice| matches!(notice, Notice::Failed(..));
        if self.outcome(id, now).is_some_and(|outcome| !outcome.notices.iter().any(has_failed)) {
            self.ask_anew(id, now);
        }
    }

    /// Takes in the GPUs to which the kernel confines a job that has a step.
    pub fn confine(&mut self, id: JobId, gpus: Vec<GpuDevice>, now: Moment) {
        self.note_presence(id, Presence::Running, now);
        self.jobs.entry(id).and_modify(|job| job.confined_to = Some(gpus));
    }

    /// Takes in the jobs that have a step now.
    pub fn note_running(&mut self, running: &BTreeSet<JobId>, now: Moment) {
        running.iter().for_each(|&id| self.note_presence(id, Presence::Running, now));
        let grants = &mut self.stored.grants;
        self.jobs.retain(|id, job| {
            if job.presence == Presence::Running && !running.contains(id) {
                (job.presence, job.since, job.trial) = (Presence::Absent, now, None);
            }
            job.is_present(now) || (grants.contains_key(id) && now < job.since + TIME_TO_FORGET)
        });
        grants.retain(|id, _| self.jobs.contains_key(id));
    }

    /// Puts `limit` in place of the job's own, until [`end_trial`](Self::end_trial). `Ok` has a later time at which to
    /// ask again, if the job must wait for its turn.
    pub fn begin_trial(&mut self, id: JobId, limit: Power, now: Moment) -> Result<Option<Moment>, Notice> {
        self.obstacle(id).map_or(Ok(()), Err)?;
        let job = self.jobs.get_mut(&id).ok_or(Notice::NoProlog)?;
        if job.trial.is_some() {
            return Err(Notice::OtherTrial);
        }
        if job.next_trial > Some(now) {
            return Ok(job.next_trial);
        }
        (job.trial, job.next_trial) = (Some(limit), Some(now + TRIAL_PERIOD));
        self.ask_anew(id, now);
        Ok(None)
    }

    pub fn end_trial(&mut self, id: JobId) {
        self.jobs.entry(id).and_modify(|job| job.trial = None);
    }

    /// Takes back the limits of all jobs that are known now. Returns the GPUs that have a saved value.
    pub fn restore_all(&mut self) -> Vec<GpuDevice> {
        for grant in self.stored.grants.values_mut() {
            grant.overruled.append(&mut grant.may_limit);
        }
        self.gpus.values_mut().for_each(super::Gpu::ask_anew);
        self.stored.saved.keys().copied().collect()
    }

    /// The GPUs that Slurm gave the job, if its prolog has said.
    pub fn gpus_of(&self, id: JobId) -> Option<&[GpuDevice]> {
        self.stored.grants.get(&id).map(|grant| &grant.gpus[..])
    }

    /// Why the job can have no limit at all.
    pub(super) fn obstacle(&self, id: JobId) -> Option<Notice> {
        match self.stored.grants.get(&id) {
            _ if !self.policy.is_on => Some(Notice::Off),
            None => Some(Notice::NoProlog),
            Some(grant) => grant.runs_under.is_empty().then_some(Notice::NoGpu),
        }
    }

    /// The limit that the job wants now, whether or not it can have it.
    pub(super) fn any_wish(&self, id: JobId) -> Option<Power> {
        self.jobs.get(&id)?.trial.or(self.stored.grants.get(&id)?.wish)
    }

    pub(super) fn wish(&self, id: JobId, gpu: GpuDevice) -> Option<Power> {
        self.stored.grants.get(&id).filter(|grant| grant.may_limit.contains(&gpu)).and(self.any_wish(id))
    }

    /// Where Slurm shares GPUs, a job may be on any of them if neither its prolog nor the kernel has shown its own.
    pub(super) fn runs_under(&self, id: JobId, gpu: GpuDevice) -> bool {
        let named = self.stored.grants.get(&id).map(|grant| &grant.runs_under);
        let confined_to = self.jobs.get(&id).and_then(|job| job.confined_to.as_ref());
        let gpus = named.filter(|gpus| !gpus.is_empty()).or(confined_to).or(named);
        gpus.map_or(self.policy.shares_gpus, |gpus| gpus.contains(&gpu))
    }

    /// The jobs that run on the GPU, or are about to.
    pub(super) fn users(&self, gpu: GpuDevice, now: Moment) -> Vec<JobId> {
        let users = self.jobs.iter().filter(|&(&id, job)| job.is_present(now) && self.runs_under(id, gpu));
        users.map(|(&id, _)| id).collect()
    }

    fn note_presence(&mut self, id: JobId, presence: Presence, now: Moment) {
        if !self.jobs.contains_key(&id) {
            // Its prolog was missed, so it may have the GPUs of a job that has ended before its first step.
            let starting = self.jobs.iter_mut().filter(|(_, job)| job.presence == Presence::Starting);
            let limited = starting.filter(|(id, _)| self.stored.grants.contains_key(id));
            limited.for_each(|(_, job)| job.presence = Presence::Absent);
        }
        let job = self.jobs.entry(id).or_insert(Job::new(presence, now));
        let was_present = job.is_present(now);
        (job.presence, job.since) = (presence, now);
        if !was_present {
            self.ask_anew(id, now);
        }
    }

    /// Has the job's GPUs tried at once, so that its outcome rests on nothing old.
    fn ask_anew(&mut self, id: JobId, now: Moment) {
        self.jobs.entry(id).and_modify(|job| job.asked_at = now);
        for gpu in self.stored.grants.get(&id).into_iter().flat_map(|grant| &grant.runs_under) {
            self.gpus.entry(*gpu).and_modify(super::Gpu::ask_anew);
        }
    }
}
