//! How a step gets its energy: from the sampler if one runs, else from the meters, and always in bounded time.
//!
//! Slurm's thread only ever touches the connection, which cannot block. A background thread does all that
//! touches the state folder, whose disk may stall.
#![forbid(unsafe_code)]

mod background;
mod client;
mod direct;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sjoule_energy::{
    Energy, FRESH, GpuDevice, JobId, Moment, Power, Statement, StepFigure, StepId, StepInfo, limits,
};

use self::background::{Background, Task};
pub use self::client::{SamplerClient, WaitBudget};
use crate::limits::messages::{Asker, LimitRequest};
use crate::meter::Hardware;
use crate::os;
use crate::state::StateDir;
use crate::state::protocol::Request;

/// The sampler answers a step's start at once, so this is only for one that is short of CPU.
const WAIT_FOR_START: Duration = Duration::from_millis(5);
/// The time to read the published ledger when the sampler does not answer. It is beyond the wait budget.
const WAIT_FOR_PUBLISHED: Duration = Duration::from_millis(10);

/// Returns whether Slurm has suspended this step's job. Any thread may call it, at any time.
pub type SuspensionFlag = extern "C" fn() -> bool;

pub struct StepSession {
    shared: Arc<Mutex<Shared>>,
    /// `None` where the sampler runs in this process.
    background: Option<Background>,
    began: Moment,
    extrapolate: bool,
    budget: WaitBudget,
    figure: StepFigure,
    /// When the sampler was last asked for a fresh figure, and how long the answer took.
    refreshed: Moment,
    waited: Duration,
    /// Whether the sampler's last statement had no power, without which it cannot be carried forward.
    lacks_power: bool,
}

/// What Slurm's thread and the background thread have in common. It is never held across access to a file.
struct Shared {
    info: StepInfo,
    client: Option<SamplerClient>,
    /// A statement that has come, and that the figure does not have yet.
    news: Option<Statement>,
    for_limits: Option<io::Result<OwnedFd>>,
}

impl Shared {
    /// Asks the sampler. `None` if there is no connection to one; otherwise whether it answered by `until`.
    fn ask(&mut self, at: Moment, deadline: Moment, until: Moment) -> Option<bool> {
        let client = self.client.as_mut()?;
        let answered = client.ask(&Request { info: Some(self.info.clone()), at, deadline }, until).ok();
        self.news = client.statement.take().or(self.news.take());
        self.client.take_if(|_| answered.is_none());
        answered
    }
}

impl StepSession {
    /// Starts measuring now. It waits for no reading.
    pub fn begin(
        name: String,
        job: Option<JobId>,
        hardware: Hardware,
        dir: StateDir,
        is_suspended: Option<SuspensionFlag>,
    ) -> Self {
        let mut session = Self::new(name, job, hardware.settings.extrapolate);
        session.background = Background::start(session.shared.clone(), hardware, dir, is_suspended).ok();
        session.tell_start();
        session
    }

    /// Starts measuring a command outside Slurm, through `client`. `dir` is where to look if that sampler goes.
    pub fn of_command(
        name: String,
        hardware: Hardware,
        dir: Option<StateDir>,
        client: SamplerClient,
    ) -> Self {
        let mut session = Self::new(name, None, hardware.settings.extrapolate);
        session.shared.lock().client = Some(client);
        session.background =
            dir.and_then(|dir| Background::start(session.shared.clone(), hardware, dir, None).ok());
        session.tell_start();
        session
    }

    fn new(name: String, job: Option<JobId>, extrapolate: bool) -> Self {
        let began = os::now();
        let info = StepInfo::new(StepId { pid: std::process::id(), began }, name, job);
        Self {
            shared: Arc::new(Mutex::new(Shared { info, client: None, news: None, for_limits: None })),
            background: None,
            began,
            extrapolate,
            budget: WaitBudget::default(),
            figure: StepFigure::new(began),
            refreshed: began,
            waited: Duration::ZERO,
            lacks_power: false,
        }
    }

    /// Tells the sampler the only GPUs that the step's job may use.
    pub fn confine(&mut self, gpus: Vec<GpuDevice>) {
        {
            let info = &mut self.shared.lock().info;
            (info.gpus, info.is_confined) = (gpus, true);
        }
        self.tell_start();
    }

    /// What to tell the user of the job's power limit. `wish` is the step's own option. Only a job that is to be limited,
    /// on a node that `has_limits`, waits long.
    pub fn ask_about_limit(&mut self, wish: Option<Power>, has_limits: bool) -> io::Result<Vec<String>> {
        let now = os::now();
        let usual = self.budget.begin(now);
        let until = if has_limits && wish.is_some() { now + limits::LONGEST_WAIT } else { usual };
        self.run(Task::ConnectForLimits, until);
        let (job, socket) = {
            let mut shared = self.shared.lock();
            (shared.info.job.unwrap_or_default(), shared.for_limits.take())
        };
        let request = LimitRequest { asker: Asker::Step, job, wish, gpus: Vec::new() };
        let lines = socket
            .unwrap_or_else(|| Err(io::ErrorKind::TimedOut.into()))
            .and_then(|socket| request.ask(&socket, until));
        self.budget.end(now, os::now());
        match lines {
            Err(_) if wish.is_some() && !has_limits => Ok(vec![limits::Notice::Off.to_string()]),
            lines => lines,
        }
    }

    /// The connection is made before this returns, because slurmstepd drops root's rights for moments afterwards.
    fn tell_start(&mut self) {
        let now = os::now();
        let until = self.budget.begin(now);
        self.ask(self.began, self.began, until);
        self.budget.end(now, os::now());
    }

    pub fn began(&self) -> Moment {
        self.began
    }

    /// The step's figure for now, and the statement that it rests on.
    pub fn charge(&mut self) -> &StepFigure {
        let now = os::now();
        let until = self.budget.begin(now);
        let is_stale = now.since(self.refreshed) >= FRESH;
        if !is_stale && self.refreshed == self.began {
            self.await_start(until.min(self.began + FRESH).min(now + WAIT_FOR_START));
        }
        if is_stale || self.lacks_power {
            let at = if is_stale { now } else { now - self.waited };
            if self.ask(at, Request::fresh(None, now).deadline, until) == Some(false)
                && is_stale
                && now.since(self.figure.statement.at) > Duration::from_secs(1)
            {
                self.run(Task::ReadPublished(now), os::now() + WAIT_FOR_PUBLISHED);
            }
            self.refreshed = os::now();
            self.waited = self.refreshed.since(at);
        }
        let answered = os::now();
        self.budget.end(now, answered);
        // Slurm asks twice as the last task exits, and the wait for the first answer is not the step's time.
        self.update_figure(answered - self.waited)
    }

    /// Takes the sampler's answer to the start, waiting at most `until`.
    pub fn await_start(&mut self, until: Moment) -> &StepFigure {
        {
            let shared = &mut *self.shared.lock();
            if let Some(client) = &mut shared.client {
                let _ = client.wait(self.began, until);
                shared.news = client.statement.take().or(shared.news.take());
            }
        }
        self.take_news(self.began);
        &self.figure
    }

    /// Brings the figure to `now`, with the statement that has come, if one has.
    fn take_news(&mut self, now: Moment) {
        let mut shared = self.shared.lock();
        let news = shared.news.take();
        self.lacks_power =
            shared.client.is_some() && news.as_ref().map_or(self.lacks_power, |news| news.power.is_none());
        self.figure = std::mem::take(&mut self.figure).at(now, news, self.extrapolate);
    }

    /// Asks for a statement of `at`, which is to come by `deadline`. `None` if no sampler could be asked.
    fn ask(&mut self, at: Moment, deadline: Moment, until: Moment) -> Option<bool> {
        let ask =
            |session: &Self| session.shared.lock().ask(at, deadline, if deadline > at { until } else { at });
        // A connection to a slurmd that has gone fails at once, and the background thread then finds its successor.
        ask(self).or_else(|| {
            self.run(Task::Connect { at, until: deadline.min(until) }, until);
            ask(self)
        })
    }

    fn run(&self, task: Task, until: Moment) {
        self.background.iter().for_each(|background| background.run(task, until));
    }

    fn update_figure(&mut self, now: Moment) -> &StepFigure {
        self.take_news(now);
        let mut shared = self.shared.lock();
        let Statement { at, energy, .. } = self.figure.statement;
        // `known` stays at the step's start until it has been charged, so that a new ledger opens its account there.
        if energy > Energy::ZERO && at.since(self.began) > FRESH && shared.info.known != (energy, at) {
            shared.info.known = (energy, at);
            self.run(Task::Save, Moment::BOOT);
        }
        &self.figure
    }
}

#[cfg(test)]
mod tests {
    use sjoule_energy::testing::watts;

    use super::*;
    use crate::state::protocol;
    use crate::testing::{tempdir, wait_until};

    #[test]
    fn a_step_that_connects_too_late_for_slurms_thread_still_makes_itself_known() {
        let (root, mut step) = (tempdir(), StepSession::new("1.0".into(), Some(1), true));
        let (client, sampler) = SamplerClient::pair().unwrap();
        step.shared.lock().client = Some(client);
        let (hardware, dir) = (Hardware::new(Default::default()), StateDir::new(root.path().join("n1")));
        step.background = Background::start(step.shared.clone(), hardware, dir, None).ok();
        wait_until("the step has sent its name", || {
            let request = protocol::receive(&sampler).unwrap().and_then(|bytes| Request::decode(&bytes));
            request.is_some_and(|(request, _)| request.info.unwrap().name == "1.0")
        });
    }

    #[test]
    fn a_fresh_figure_is_asked_for_again_only_if_the_sampler_has_stated_no_power() {
        for (stated, asks) in [(None, false), (Some(Some(watts(100))), false), (Some(None), true)] {
            let (client, sampler) = SamplerClient::pair().unwrap();
            let mut step = StepSession::new("1.0".into(), Some(1), true);
            // So the figure stays fresh, however slowly this test runs.
            step.began = step.began + Duration::from_secs(3600);
            step.refreshed = step.began;
            step.shared.lock().client = Some(client);
            step.shared.lock().news = stated.map(|power| Statement { power, ..Statement::default() });
            step.charge();
            assert_eq!(protocol::receive(&sampler).unwrap().is_some(), asks, "{stated:?}");
        }
    }
}
