//! Does what the processes of jobs ask for, and says when each answer is ready.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use sjoule_energy::accounts::phases::{LONGEST_NAME, Limit, OTHER};
use sjoule_energy::{JobId, Moment};

use super::SHARE;
use super::clients::{Client, State};
use super::quota::Quota;
use super::trials::Trial;
use crate::jobs::caller::Caller;
use crate::jobs::tree;
use crate::os;
use crate::sampler::{Message, Shared};
use crate::state::job_messages::{JobAnswer, JobRequest, LONGEST_END};
use crate::state::protocol::LONGEST_WAIT;

/// Working out figures holds the ledger's lock. So it is done for all who wait at once, and at most this often.
const FIGURES_EVERY: Duration = Duration::from_millis(50);
const TRIAL_POLL: Duration = Duration::from_millis(10);
/// A step does not wait for the poller to hear of it. On a busy node, its first mark can come before that.
const NEW_STEP: Duration = Duration::from_secs(2);
pub const NO_JOB: &str = "this process is not part of a job on this node";

pub struct Requests {
    shared: Arc<Shared>,
    quota: Quota,
    next_figures: Moment,
}

/// A request that has been carried out, and waits for its answer.
pub struct Pending {
    job: JobId,
    at: Moment,
    /// Whether it waits for the meters to be read for `at`.
    is_reading: bool,
    owed: Owed,
}

enum Owed {
    Answer(JobAnswer),
    Measured,
    Job,
    Trial(Trial),
}

/// Why a request has not been carried out.
pub enum Unserved {
    Refused(String),
    /// The caller's step may not be known yet.
    UnknownStep,
    Until(Moment),
}

impl From<&str> for Unserved {
    fn from(why: &str) -> Self {
        Self::Refused(why.into())
    }
}

impl Pending {
    pub fn into_trial(self) -> Option<Trial> {
        if let Owed::Trial(trial) = self.owed { Some(trial) } else { None }
    }
}

impl Requests {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self { shared, quota: Quota::default(), next_figures: Moment::BOOT }
    }

    /// Asks for a reading for a user who names no job.
    pub fn refresh(&mut self) {
        if self.take_quota(None, os::now()) {
            self.shared.send(Message::ReadingWanted);
        }
    }

    fn take_quota(&mut self, job: Option<JobId>, now: Moment) -> bool {
        let jobs = self.shared.ledger.lock().accounts.jobs.len();
        self.quota.take(job, jobs, now)
    }

    /// Carries out the request in `bytes`.
    pub fn begin(&mut self, caller: Caller, bytes: &[u8]) -> Result<Pending, Unserved> {
        let request = JobRequest::parse(bytes)?;
        let steps =
            Vec::from_iter(self.shared.ledger.lock().steps().filter_map(|(step, job)| Some((step, job?))));
        let Some(job) = caller.job(Path::new("/"), &steps) else {
            let may_be_new = caller.has_new_step(Path::new("/"), os::now() - NEW_STEP);
            return Err(if may_be_new { Unserved::UnknownStep } else { NO_JOB.into() });
        };
        if let JobRequest::Limit(limit) = request {
            let at = os::now();
            return Ok(Pending {
                job,
                at,
                is_reading: false,
                owed: Owed::Trial(Trial::begin(&self.shared, job, limit, at)?),
            });
        }
        if request == JobRequest::Begin {
            self.drop_abandoned_measurements(job);
        }
        let mut ledger = self.shared.ledger.lock();
        let (at, ok) = (os::now(), JobAnswer::Ok(Vec::new()));
        let (owed, wants_reading) = match request {
            JobRequest::Mark(name) => {
                let marked = ledger.mark(job, &name, at).ok_or(NO_JOB)?;
                (Owed::Answer(marked.beyond.map_or(ok, warning)), marked.starts_phase)
            }
            JobRequest::Begin if ledger.begin_measurement(job, caller.pid, at) => (Owed::Answer(ok), true),
            JobRequest::Begin => return Err("the job measures too many commands at once".into()),
            JobRequest::End if ledger.end_measurement(job, caller.pid, at) => (Owed::Measured, true),
            JobRequest::End => return Err("slurmd has no measurement for this process".into()),
            JobRequest::Job | JobRequest::Limit(_) => (Owed::Job, false),
        };
        drop(ledger);
        let is_reading = wants_reading && self.take_quota(Some(job), at);
        if is_reading {
            self.shared.send(Message::Mark(at));
        }
        Ok(Pending { job, at, is_reading, owed })
    }

    fn drop_abandoned_measurements(&self, job: JobId) {
        let mut abandoned = Vec::from_iter(self.shared.ledger.lock().measurements(job));
        abandoned.retain(|id| !tree::has_run_since(Path::new("/"), id.pid, id.began));
        abandoned.iter().for_each(|id| self.shared.ledger.lock().drop_measurement(job, id.pid));
    }

    /// Answers those of `clients` whose answers are ready, and returns when to try the others again.
    pub fn answer(&mut self, clients: &mut [Client], now: Moment) -> Option<Moment> {
        let (read, mut next, mut wanting_figures) =
            (*self.shared.read_for_marks.lock(), None::<Moment>, Vec::new());
        let mut wait = |until: Moment| next = Some(next.map_or(until, |next| next.min(until)));
        for client in clients {
            let State::Waiting(Pending { at, is_reading, owed, .. }) = &client.state else { continue };
            match owed {
                _ if *is_reading && read < *at && now < *at + LONGEST_WAIT => wait(*at + LONGEST_WAIT),
                Owed::Answer(answer) => client.answer(&answer.clone()),
                Owed::Trial(trial) => match trial.answer(now) {
                    Some(answer) => client.answer(&answer),
                    None => wait(now + TRIAL_POLL),
                },
                _ if now < self.next_figures => wait(self.next_figures),
                Owed::Measured
                    if now < *at + LONGEST_END && !self.shared.ledger.lock().knows_charges(*at) =>
                {
                    wait(now + FIGURES_EVERY)
                }
                Owed::Measured | Owed::Job => wanting_figures.push(client),
            }
        }
        if !wanting_figures.is_empty() {
            let began = os::thread_time();
            self.answer_with_figures(wanting_figures);
            self.next_figures =
                os::now() + FIGURES_EVERY.max(SHARE * os::thread_time().saturating_sub(began));
        }
        next
    }

    fn answer_with_figures(&self, clients: Vec<&mut Client>) {
        let job_of = |client: &Client| {
            if let State::Waiting(pending) = &client.state { Some(pending.job) } else { None }
        };
        let views = self
            .shared
            .ledger
            .lock()
            .job_views(clients.iter().filter_map(|client| job_of(client)), os::now());
        for client in clients {
            let State::Waiting(Pending { job, owed, .. }) = &client.state else { continue };
            let (view, pid) = (views.get(job), client.caller.pid);
            let answer = match owed {
                Owed::Measured => {
                    self.shared.ledger.lock().drop_measurement(*job, pid);
                    view.and_then(|view| view.measured.get(&pid)).map(JobAnswer::with)
                }
                _ => view.map(|view| JobAnswer::with(&view.job)),
            };
            client.answer(&answer.unwrap_or_else(|| JobAnswer::Error(NO_JOB.into())));
        }
    }
}

fn warning(limit: Limit) -> JobAnswer {
    let why = match limit {
        Limit::LengthOfName => format!("the name is longer than {LONGEST_NAME} bytes"),
        Limit::Names(most) => format!("the job may have only {most} names on this node"),
    };
    JobAnswer::Warning(format!("{why}, so this phase counts as {OTHER}"))
}
