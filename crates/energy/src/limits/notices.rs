//! What has become of a job's wish, and what its user is told of that.

use std::fmt;

use super::gpus::{Change, Demand, Watts};
use super::{LONGEST_WAIT, Limiter};
use crate::{GpuDevice, JobId, Moment, Power};

/// Why a job does not run under the limit that it asked for.
#[derive(Clone, Debug, PartialEq)]
pub enum Notice {
    Off,
    NoProlog,
    NoGpu,
    OtherTrial,
    /// A step names another limit than its job did.
    OnlyForJobs,
    Shared(GpuDevice),
    /// This job's GPUs are unknown.
    MayBeShared(GpuDevice, JobId),
    PartOnly(GpuDevice),
    Overruled(GpuDevice),
    Failed(GpuDevice, String),
    /// The GPU has this limit, since the wish was outside its range.
    Least(GpuDevice, Power),
    Most(GpuDevice, Power),
    /// The GPU may have this limit of another job's.
    LeftOver(GpuDevice, Power),
    /// The same, to a job whose GPUs are not known.
    MayBeUnder(GpuDevice, Power),
}

/// The limit that a GPU has for a job, and those that it could have.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Range {
    pub gpu: GpuDevice,
    pub limit: Power,
    pub least: Option<Power>,
    pub most: Power,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outcome {
    /// The GPUs that have the job's limit, or the nearest that they allow.
    pub holding: Vec<Range>,
    pub notices: Vec<Notice>,
}

impl Notice {
    /// Whether the job has a limit of its own all the same.
    pub fn is_adjustment(&self) -> bool {
        matches!(self, Self::Least(..) | Self::Most(..))
    }
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const NOT_SET: &str = "no GPU power limit is set";
        match self {
            Self::Off => write!(f, "{NOT_SET}, because the site has not turned on EnergyGPULimits"),
            Self::NoProlog => write!(
                f,
                "{NOT_SET}, because slurmd does not know the job's GPUs; ask the site to run `sjoule doctor` on this node"
            ),
            Self::NoGpu => write!(f, "{NOT_SET}, because Slurm has named no GPU for the job on this node"),
            Self::OtherTrial => f.write_str("another `sjoule tune` is running in this job"),
            Self::OnlyForJobs => f.write_str(
                "this --gpu-power-limit is ignored, because a limit is set only when a job begins, for all of its steps",
            ),
            Self::Shared(gpu) => write!(f, "{gpu} gets no power limit while another job has it too"),
            Self::MayBeShared(gpu, job) => write!(f, "{gpu} gets no power limit while job {job} runs, because slurmd does not know that job's GPUs"),
            Self::PartOnly(gpu) => {
                write!(f, "{gpu} gets no power limit, because that would cover slices or dies that the job was not given")
            }
            Self::Overruled(gpu) => write!(f, "the job's power limit on {gpu} has been taken back, by an administrator or by a script of the site's"),
            Self::Failed(gpu, cause) => write!(f, "cannot set the power limit of {gpu}: {cause}"),
            Self::Least(gpu, limit) => write!(f, "{gpu} has a power limit of {limit}, the lowest that it takes"),
            Self::Most(gpu, limit) => {
                write!(f, "{gpu} has a power limit of {}, the highest that a job may have", Watts(*limit))
            }
            Self::LeftOver(gpu, limit) => {
                write!(f, "{gpu} may still have a power limit of {limit} from earlier; slurmd is trying to undo that")
            }
            Self::MayBeUnder(gpu, limit) => write!(
                f,
                "{gpu} has a power limit of {limit} for another job, and slurmd does not know whether this job uses it"
            ),
        }
    }
}

impl Limiter {
    /// What has become of the job's wish. `None` while that is worth waiting for, which it never is without a wish.
    pub fn outcome(&self, id: JobId, now: Moment) -> Option<Outcome> {
        let mut outcome = Outcome::default();
        let of_others = self.stored.saved.iter().filter(|(_, saved)| saved.job != Some(id));
        let Some((grant, job)) = self.stored.grants.get(&id).zip(self.jobs.get(&id)) else {
            let is_present = |id| self.jobs.get(&id).is_some_and(|job| job.is_present(now));
            let confined_to = self.jobs.get(&id).and_then(|job| job.confined_to.as_ref());
            let may_be_under = of_others
                .filter(|(gpu, _)| confined_to.is_none_or(|gpus| gpus.contains(gpu)))
                .filter(|(_, saved)| self.policy.shares_gpus || !saved.job.is_some_and(is_present));
            outcome.notices.extend(may_be_under.map(|(&gpu, saved)| Notice::MayBeUnder(gpu, saved.lowest())));
            return Some(outcome);
        };
        let wish = self.any_wish(id).filter(|_| self.policy.is_on);
        for (wish, &gpu) in
            wish.into_iter().flat_map(|wish| grant.runs_under.iter().map(move |gpu| (wish, gpu)))
        {
            let notice = if grant.overruled.contains(&gpu) {
                Some(Notice::Overruled(gpu))
            } else if !grant.may_limit.contains(&gpu) {
                Some(Notice::PartOnly(gpu))
            } else if let Some(other) = self.users(gpu, now).into_iter().find(|&user| user != id) {
                Some(if self.stored.grants.contains_key(&other) {
                    Notice::Shared(gpu)
                } else {
                    Notice::MayBeShared(gpu, other)
                })
            } else if let Some(range) = self.holding(gpu, wish, now) {
                outcome.holding.push(range);
                let notice = if range.limit < wish { Notice::Most } else { Notice::Least };
                (range.limit != wish).then(|| notice(gpu, range.limit))
            } else {
                Some(Notice::Failed(gpu, self.failure(gpu, now >= job.asked_at + LONGEST_WAIT)?))
            };
            outcome.notices.extend(notice);
        }
        let left_over = of_others.filter(|(gpu, _)| grant.runs_under.contains(gpu));
        outcome.notices.extend(left_over.map(|(&gpu, saved)| Notice::LeftOver(gpu, saved.lowest())));
        Some(outcome)
    }

    /// What to print for a step whose own option is `asked`. A job hears of each of its own troubles once.
    pub fn tell_step(&mut self, id: JobId, asked: Option<Power>, now: Moment) -> Option<Vec<Notice>> {
        let mut notices = self.outcome(id, now)?.notices;
        let own = self.stored.grants.get(&id).filter(|grant| !grant.is_default).and_then(|grant| grant.wish);
        let is_tuning = self.jobs.get(&id).is_some_and(|job| job.trial.is_some());
        // A user who named no limit hears only of faults.
        notices.retain(|notice| match notice {
            Notice::Failed(..) | Notice::LeftOver(..) | Notice::MayBeUnder(..) => true,
            _ => own.is_some() && !is_tuning,
        });
        notices
            .extend(asked.and_then(|_| self.obstacle(id).or((asked != own).then_some(Notice::OnlyForJobs))));
        if let Some(job) = self.jobs.get_mut(&id) {
            let told = std::mem::take(&mut job.told);
            // Steps without the option must not make the job hear of that again.
            job.told = told
                .iter()
                .filter(|_| asked.is_none() && notices.is_empty())
                .chain(&notices)
                .cloned()
                .collect();
            notices.retain(|notice| !told.contains(notice));
        }
        Some(notices)
    }

    /// Why each of `gpus` that should be restored is not. `None` while that is worth waiting for, unless it `is_late`.
    pub fn unrestored(&self, gpus: &[GpuDevice], is_late: bool, now: Moment) -> Option<Vec<Change>> {
        let is_left = |gpu: &&GpuDevice| {
            self.stored.saved.contains_key(gpu) && self.demand(**gpu, now) == Demand::Restore
        };
        let cause =
            |gpu| self.gpus.get(&gpu).and_then(|state| state.failure.clone()).or(is_late.then(no_answer));
        let restore = |gpu| self.stored.saved.get(&gpu).map(|saved| saved.before);
        let failed = |&gpu| Some(Change::Failed { gpu, restore: restore(gpu), cause: cause(gpu)? });
        gpus.iter().filter(is_left).map(failed).collect()
    }

    fn holding(&self, gpu: GpuDevice, wish: Power, now: Moment) -> Option<Range> {
        let (state, saved) = (self.gpus.get(&gpu)?, self.stored.saved.get(&gpu));
        let (seen, (_, holds)) = state.seen.zip(state.target(wish, saved))?;
        let most = saved.map_or(seen.limit, |saved| saved.before);
        (holds && matches!(self.demand(gpu, now), Demand::Limit(..))).then_some(Range {
            gpu,
            limit: seen.limit,
            least: seen.least,
            most,
        })
    }

    fn failure(&self, gpu: GpuDevice, is_late: bool) -> Option<String> {
        let is_unsaved =
            self.stored.saved.get(&gpu).is_some_and(|saved| saved.next.is_some()) && !self.is_durable(gpu);
        let of_file =
            self.file.failure.as_ref().map(|(cause, _)| &cause[..]).or(is_late.then_some("the disk hangs"));
        let of_file =
            of_file.filter(|_| is_unsaved).map(|cause| format!("cannot save its present limit: {cause}"));
        self.gpus.get(&gpu).and_then(|state| state.failure.clone()).or(of_file).or(is_late.then(no_answer))
    }
}

fn no_answer() -> String {
    "it has not answered in time".into()
}
