//! A step's way to its charge: from the sampler if one runs, else by itself, and always in bounded time.
#![forbid(unsafe_code)]

mod direct;

use std::time::Duration;

use self::direct::DirectReader;
use crate::energy::{Energy, FRESH, GpuDevice, JobId, Moment, Statement, StepId, StepInfo};
use crate::meter::Hardware;
use crate::os;
use crate::state::dir::{STEPS_SOCKET, StateDir, StepFile};
use crate::state::protocol::{Request, SamplerClient, WaitBudget};

/// The sampler answers a step's start at once, so this is only for one that is short of CPU.
const WAIT_FOR_START: Duration = Duration::from_millis(5);
const WAIT_FOR_TURN: Duration = Duration::from_millis(2);

pub struct StepSession {
    info: StepInfo,
    hardware: Hardware,
    /// `None` where the sampler runs in this process.
    folder: Option<StateDir>,
    mark: Option<StepFile>,
    link: Option<SamplerClient>,
    direct: Option<DirectReader>,
    patience: WaitBudget,
    statement: Statement,
    /// When `statement` was last made as fresh as it could be, and how long that took.
    refreshed: Moment,
    waited: Duration,
}

impl StepSession {
    /// Starts measuring now. It waits for nothing.
    pub fn begin(name: String, job: Option<JobId>, hardware: Hardware, folder: StateDir) -> Self {
        Self::over(name, job, hardware, Some(folder), None)
    }

    pub fn over(
        name: String,
        job: Option<JobId>,
        hardware: Hardware,
        folder: Option<StateDir>,
        link: Option<SamplerClient>,
    ) -> Self {
        let began = os::now();
        let info = StepInfo::new(StepId { pid: std::process::id(), began }, name, job);
        let mark = folder.as_ref().and_then(|folder| folder.leave_mark(&info).ok());
        let statement = Statement { at: began, ..Statement::default() };
        let mut meter = Self {
            info,
            hardware,
            folder,
            mark,
            link,
            direct: None,
            patience: WaitBudget::default(),
            statement,
            refreshed: began,
            waited: Duration::ZERO,
        };
        meter.tell_start();
        meter
    }

    /// Tells the sampler which GPUs the step's job holds.
    pub fn confine(&mut self, gpus: Vec<GpuDevice>) {
        if !gpus.is_empty() {
            self.info.gpus = gpus;
            self.tell_start();
        }
    }

    fn tell_start(&mut self) {
        let began = self.info.id.began;
        self.ask(&Request { info: Some(self.info.clone()), at: began, deadline: began }, began);
    }

    pub fn began(&self) -> Moment {
        self.info.id.began
    }

    /// The step's energy up to now, and the statement that it rests on.
    pub fn charge(&mut self) -> (Energy, &Statement) {
        let now = os::now();
        let until = self.patience.begin(now);
        if now.since(self.refreshed) >= FRESH {
            self.ask(&Request::fresh(Some(self.info.clone()), now), until);
            self.refreshed = os::now();
            self.waited = self.refreshed.since(now);
        } else if self.refreshed == self.began() {
            self.await_start(until.min(self.began() + FRESH).min(now + WAIT_FOR_START));
        }
        let answered = os::now();
        self.patience.end(now, answered);
        // Slurm asks twice as the last task exits, and the wait for the first answer is not the step's time.
        (self.charge_at(answered - self.waited), &self.statement)
    }

    /// Takes the sampler's answer to the start, waiting at most `until`.
    pub fn await_start(&mut self, until: Moment) -> &Statement {
        let began = self.began();
        let _ = self.link.as_mut().map(|link| link.wait(began, until));
        self.take_statement(began);
        &self.statement
    }

    /// The last statement, carried forward.
    fn charge_at(&self, moment: Moment) -> Energy {
        let age = moment.since(self.statement.at);
        let carried = if self.hardware.settings.extrapolate { age } else { age.min(FRESH) };
        self.statement.energy + self.statement.power.unwrap_or_default() * carried
    }

    fn ask(&mut self, request: &Request, until: Moment) {
        // A link to a slurmd that has gone fails at once, and the next turn finds its successor.
        let mut links_to_try = 2;
        loop {
            if self.link.is_none() && links_to_try > 0 {
                self.link = self
                    .folder
                    .as_ref()
                    .and_then(|folder| SamplerClient::connect(&folder.file(STEPS_SOCKET)).ok());
            }
            if let Some(link) = &mut self.link {
                let Ok(answered) = link.ask(request, until) else {
                    self.take_statement(request.at);
                    (self.link, links_to_try) = (None, links_to_try - 1);
                    continue;
                };
                self.direct = None;
                if !answered && os::now().since(self.statement.at) > Duration::from_secs(1) {
                    self.read_published();
                }
                break;
            }
            let Some(folder) = &self.folder else { break };
            let direct = self.direct.get_or_insert_with(|| DirectReader::new(&self.hardware));
            if direct.refresh(folder, &self.info, request.at, until) || os::now() + WAIT_FOR_TURN >= until {
                break;
            }
            std::thread::sleep(WAIT_FOR_TURN);
        }
        self.take_statement(request.at);
    }

    /// A sampler that does not answer may still have published more than this step was told.
    fn read_published(&mut self) {
        if let Some(folder) = &self.folder {
            self.direct.insert(DirectReader::new(&self.hardware)).load(folder, &self.info);
        }
    }

    fn take_statement(&mut self, at: Moment) {
        let from_sampler = self.link.as_mut().and_then(|link| link.statement.take());
        let Some(statement) = from_sampler.or_else(|| self.direct.as_ref()?.statement(&self.info, at)) else {
            return;
        };
        // A ledger that was begun anew knows less than this step does, until it has measured some power.
        if statement.power.is_none() && statement.energy < self.charge_at(statement.at) {
            return;
        }
        // Until something is charged, a new account should begin where the step did.
        if statement.energy > Energy::ZERO && statement.at.since(self.began()) > FRESH {
            self.info.known = (statement.energy, statement.at);
            match self.mark.as_ref().filter(|mark| !mark.is_removed()) {
                Some(mark) => mark.update(&self.info),
                None => {
                    // The old one goes first, since it takes its path with it.
                    self.mark = None;
                    self.mark = self.folder.as_ref().and_then(|folder| folder.leave_mark(&self.info).ok());
                }
            }
        }
        self.statement = statement;
    }
}
