//! A step's way to its charge: from the sampler if one runs, else by itself, and always in bounded time.
#![forbid(unsafe_code)]

mod direct;

use std::time::Duration;

use self::direct::Solo;
use crate::energy::{Claim, Energy, FRESH, GpuDevice, JobId, Moment, Statement, StepId};
use crate::meter::Site;
use crate::os;
use crate::state::dir::{Folder, Mark, STEPS_SOCKET};
use crate::state::protocol::{Link, Patience, Request};

/// The sampler answers a step's start at once, so this is only for one that is short of CPU.
const WAIT_FOR_START: Duration = Duration::from_millis(5);
const WAIT_FOR_TURN: Duration = Duration::from_millis(2);

pub struct StepMeter {
    claim: Claim,
    site: Site,
    /// `None` where the sampler runs in this process.
    folder: Option<Folder>,
    mark: Option<Mark>,
    link: Option<Link>,
    solo: Option<Solo>,
    patience: Patience,
    statement: Statement,
    /// When `statement` was last made as fresh as it could be, and how long that took.
    refreshed: Moment,
    waited: Duration,
}

impl StepMeter {
    /// Starts measuring now. It waits for nothing.
    pub fn begin(name: String, job: Option<JobId>, site: Site, folder: Folder) -> Self {
        Self::over(name, job, site, Some(folder), None)
    }

    pub fn over(
        name: String,
        job: Option<JobId>,
        site: Site,
        folder: Option<Folder>,
        link: Option<Link>,
    ) -> Self {
        let began = os::now();
        let claim = Claim::new(StepId { pid: std::process::id(), began }, name, job);
        let mark = folder.as_ref().and_then(|folder| folder.leave_mark(&claim).ok());
        let statement = Statement { at: began, ..Statement::default() };
        let mut meter = Self {
            claim,
            site,
            folder,
            mark,
            link,
            solo: None,
            patience: Patience::default(),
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
            self.claim.gpus = gpus;
            self.tell_start();
        }
    }

    fn tell_start(&mut self) {
        let began = self.claim.id.began;
        self.ask(&Request { claim: Some(self.claim.clone()), at: began, deadline: began }, began);
    }

    pub fn began(&self) -> Moment {
        self.claim.id.began
    }

    /// The step's energy up to now, and the statement that it rests on.
    pub fn charge(&mut self) -> (Energy, &Statement) {
        let now = os::now();
        let until = self.patience.begin(now);
        if now.since(self.refreshed) >= FRESH {
            self.ask(&Request::fresh(Some(self.claim.clone()), now), until);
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
        let carried = if self.site.settings.extrapolate { age } else { age.min(FRESH) };
        self.statement.energy + self.statement.power.unwrap_or_default() * carried
    }

    fn ask(&mut self, request: &Request, until: Moment) {
        // A link to a slurmd that has gone fails at once, and the next turn finds its successor.
        let mut links_to_try = 2;
        loop {
            if self.link.is_none() && links_to_try > 0 {
                self.link =
                    self.folder.as_ref().and_then(|folder| Link::connect(&folder.file(STEPS_SOCKET)).ok());
            }
            if let Some(link) = &mut self.link {
                let Ok(answered) = link.ask(request, until) else {
                    self.take_statement(request.at);
                    (self.link, links_to_try) = (None, links_to_try - 1);
                    continue;
                };
                self.solo = None;
                if !answered && os::now().since(self.statement.at) > Duration::from_secs(1) {
                    self.read_published();
                }
                break;
            }
            let Some(folder) = &self.folder else { break };
            let solo = self.solo.get_or_insert_with(|| Solo::new(&self.site));
            if solo.refresh(folder, &self.claim, request.at, until) || os::now() + WAIT_FOR_TURN >= until {
                break;
            }
            std::thread::sleep(WAIT_FOR_TURN);
        }
        self.take_statement(request.at);
    }

    /// A sampler that does not answer may still have published more than this step was told.
    fn read_published(&mut self) {
        if let Some(folder) = &self.folder {
            self.solo.insert(Solo::new(&self.site)).load(folder, &self.claim);
        }
    }

    fn take_statement(&mut self, at: Moment) {
        let from_sampler = self.link.as_mut().and_then(|link| link.statement.take());
        let Some(statement) = from_sampler.or_else(|| self.solo.as_ref()?.statement(&self.claim, at)) else {
            return;
        };
        // A ledger that was begun anew knows less than this step does, until it has measured some power.
        if statement.power.is_none() && statement.energy < self.charge_at(statement.at) {
            return;
        }
        // Until something is charged, a new account should begin where the step did.
        if statement.energy > Energy::ZERO && statement.at.since(self.began()) > FRESH {
            self.claim.known = (statement.energy, statement.at);
            match self.mark.as_ref().filter(|mark| !mark.is_removed()) {
                Some(mark) => mark.update(&self.claim),
                None => {
                    // The old one goes first, since it takes its path with it.
                    self.mark = None;
                    self.mark = self.folder.as_ref().and_then(|folder| folder.leave_mark(&self.claim).ok());
                }
            }
        }
        self.statement = statement;
    }
}
