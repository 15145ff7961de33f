//! One BMC's Redfish service: it guards the login, and finds and reads the node's figure.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value as Json;

use super::client::Client;
use super::discovery::{CHASSIS, Identity, Resources};
use super::figure::{self, Figure};
use super::memory::{self, State};
use super::{Error, Memory, files};
use crate::config::{RedfishSettings, Settings};
use crate::energy::Moment;
use crate::os;

/// The one resource that needs no login.
const SERVICE_ROOT: &str = "/redfish/v1/";
/// A search takes many requests, so a finished one is not repeated sooner than this.
const BETWEEN_SEARCHES: Duration = Duration::from_secs(300);

pub struct Service {
    client: Client,
    settings: RedfishSettings,
    /// The folder that holds `etc`, `proc` and `sys`.
    root: PathBuf,
    memory: Arc<Memory>,
    memory_file: PathBuf,
    timeout: Duration,
}

impl Service {
    /// Nothing is sent yet. Dropping it closes the connection.
    pub fn new(url: &str, settings: &Settings, root: PathBuf, memory: Arc<Memory>) -> Result<Self, Error> {
        Ok(Self {
            client: Client::new(url, &settings.redfish, settings.timeout)?,
            settings: settings.redfish.clone(),
            root,
            memory,
            memory_file: memory::path(&settings.state_dir, url),
            timeout: settings.timeout,
        })
    }

    /// Finds the node's figure, unless it is known where that is.
    pub fn find(&mut self) -> Result<(), Error> {
        self.with_state(|requests| {
            match (&requests.service.settings.sensor, &requests.state.stored.resource) {
                (None, None) => requests.search().map(drop),
                _ => Ok(()),
            }
        })
    }

    /// One GET, as long as the figure stays where it was.
    pub fn read(&mut self) -> Result<Figure, Error> {
        self.with_state(|requests| requests.read())
    }

    fn with_state<T>(&mut self, work: impl FnOnce(&mut Requests<'_>) -> T) -> T {
        let memory = self.memory.clone();
        let mut state = memory.0.lock();
        state.load(&self.memory_file);
        let pause_at = os::now() + self.timeout / 2;
        let outcome = work(&mut Requests { service: self, state: &mut state, pause_at });
        state.save(&self.memory_file);
        outcome
    }
}

/// The requests of one call.
struct Requests<'a> {
    service: &'a mut Service,
    state: &'a mut State,
    /// When a search is to pause.
    pause_at: Moment,
}

impl Requests<'_> {
    fn read(&mut self) -> Result<Figure, Error> {
        if let Some(sensor) = self.service.settings.sensor.clone() {
            let figure = figure::at(&self.get(&sensor.path)?, &sensor.pointer);
            return figure.map_err(|problem| Error::reply(&sensor.path, problem));
        }
        let path = self.state.stored.resource.clone().map_or_else(|| self.search(), Ok)?;
        match self.read_chassis(&path) {
            // New firmware can move the figure. But a BMC that is starting lacks it too, so the old place
            // is kept until another is found.
            Err(error) if error.is_missing() && self.may_search() => match self.search() {
                Ok(moved) if moved != path => self.read_chassis(&moved),
                _ => Err(error),
            },
            outcome => outcome,
        }
    }

    fn read_chassis(&mut self, path: &str) -> Result<Figure, Error> {
        figure::of_chassis(&self.get(path)?).map_err(|problem| Error::reply(path, problem))
    }

    fn may_search(&self) -> bool {
        self.state.searched.as_ref().is_none_or(|(ended, _)| os::now().since(*ended) >= BETWEEN_SEARCHES)
    }

    fn search(&mut self) -> Result<String, Error> {
        if let Some((_, Some(complaint))) = self.state.searched.as_ref().filter(|_| !self.may_search()) {
            return Err(Error::Unclear(complaint.clone()));
        }
        let (mut search, identity) = (self.state.stored.search.clone(), Identity::read(&self.service.root));
        let outcome = search.run(self, &identity);
        self.state.stored.search = search;
        match &outcome {
            Ok(path) => {
                log::debug!("redfish: the node's figure is in {path}");
                (self.state.stored.resource, self.state.searched) =
                    (Some(path.clone()), Some((os::now(), None)));
            }
            Err(Error::Unclear(complaint)) => {
                self.state.searched = Some((os::now(), Some(complaint.clone())))
            }
            Err(_) => {}
        }
        outcome
    }
}

impl Resources for Requests<'_> {
    fn get(&mut self, link: &str) -> Result<Json, Error> {
        let Service { client, settings, memory_file, .. } = &mut *self.service;
        // The file is read each time, so that a new password is used before the old one is refused.
        let Some(login) = settings.login.as_deref().map(files::login).transpose()? else {
            return client.get(link, None);
        };
        let (lockout, uptime) = (&mut self.state.stored.lockout, || os::now().since(Moment::BOOT));
        lockout.permit(&login.version, uptime())?;
        if !lockout.is_accepted() {
            // If the service answers this, then silence after the next request may be about the login.
            match client.get(SERVICE_ROOT, None) {
                Ok(_) | Err(Error::LoginNeeded(_) | Error::Status { status: 404, .. }) => {}
                Err(error) => return Err(error),
            }
        }
        // After a 403 for everything, one request is enough to tell whether the login is still refused.
        if link != CHASSIS && lockout.was_refused_with(403) {
            self.get(CHASSIS)?;
            return self.get(link);
        }
        let mut outcome = client.get(link, Some(&login));
        // A BMC closes an idle connection when it likes, also just as it is used.
        if lockout.is_accepted() && matches!(outcome, Err(Error::Connection { .. })) {
            outcome = client.get(link, Some(&login));
        }
        // bmcweb gives 403 for a resource that the account's role may not read, and others give it for a wrong
        // password. A resource that every role may read tells which it was.
        if matches!(outcome, Err(Error::LoginRefused(403))) && link != CHASSIS {
            let check = client.get(CHASSIS, Some(&login));
            // The BMC counts both requests, so the second replaces the retry after a minute.
            let is_second_try = lockout.is_accepted() && matches!(check, Err(Error::LoginRefused(_)));
            lockout.record(if check.is_ok() { &check } else { &outcome }, uptime());
            if is_second_try {
                lockout.record(&check, uptime());
            }
            outcome = check.and_then(|_| Err(Error::Forbidden(client.path(link)?)));
        } else {
            lockout.record(&outcome, uptime());
        }
        self.state.save(memory_file);
        outcome
    }

    fn is_late(&self) -> bool {
        os::now() >= self.pause_at
    }
}
