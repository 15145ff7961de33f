//! One BMC's Redfish service: it keeps a wrong login from locking the account, and finds and reads the node's figure.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value as Json;
use sjoule_energy::Moment;

use super::client::Client;
use super::discovery::Identity;
use super::figure::{self, Figure};
use super::files::Login;
use super::lockout::Lockout;
use super::memory::{self, State};
use super::resources::{CHASSIS, Resources};
use super::{Error, Memory, files};
use crate::config::{RedfishSettings, Settings};
use crate::{logging, os};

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
    /// Searches for the node's figure, unless it is known where that is. Dropping the service closes the connection.
    pub fn open(url: &str, settings: &Settings, root: &Path, memory: &Arc<Memory>) -> Result<Self, Error> {
        let mut service = Self {
            client: Client::new(url, &settings.redfish, settings.timeout)?,
            settings: settings.redfish.clone(),
            root: root.into(),
            memory: memory.clone(),
            memory_file: memory::path(&settings.state_dir, url),
            timeout: settings.timeout,
        };
        service.with_state(|requests| match (&settings.redfish.sensor, &requests.state.stored.resource) {
            (None, None) => requests.search().map(drop),
            _ => Ok(()),
        })?;
        Ok(service)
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
        if let Some((_, Some(explanation))) = self.state.searched.as_ref().filter(|_| !self.may_search()) {
            return Err(Error::Unclear(explanation.clone()));
        }
        let (mut search, identity) = (self.state.stored.search.clone(), Identity::read(&self.service.root));
        let outcome = search.run(self, &identity);
        self.state.stored.search = search;
        match &outcome {
            Ok(path) => {
                logging::write(log::Level::Debug, format_args!("redfish: the node's figure is in {path}"));
                (self.state.stored.resource, self.state.searched) =
                    (Some(path.clone()), Some((os::now(), None)));
            }
            Err(Error::Unclear(explanation)) => {
                self.state.searched = Some((os::now(), Some(explanation.clone())))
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
        let lockout = &mut self.state.stored.lockout;
        lockout.permit(&login.version, uptime())?;
        if !lockout.is_accepted() {
            // Check first that the service is up. Then a timeout of the next request can be blamed on the login.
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
        // A BMC can close an idle connection at any time, also just as we send a request.
        if lockout.is_accepted() && matches!(outcome, Err(Error::Connection { .. })) {
            outcome = client.get(link, Some(&login));
        }
        if matches!(outcome, Err(Error::LoginRefused(403))) && link != CHASSIS {
            outcome = explain_403(client, lockout, &login, link);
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

/// bmcweb gives 403 for a resource that the account's role may not read, and other BMCs give it for a wrong password.
/// A request for a resource that every role may read tells which it was.
fn explain_403(client: &mut Client, lockout: &mut Lockout, login: &Login, link: &str) -> Result<Json, Error> {
    let check = client.get(CHASSIS, Some(login));
    if check.is_ok() {
        lockout.record(&check, uptime());
        return Err(Error::Forbidden(client.path(link)?));
    }
    // The BMC counts both requests, so the second replaces the retry after a minute.
    let is_second_try = lockout.is_accepted() && matches!(check, Err(Error::LoginRefused(_)));
    lockout.record::<()>(&Err(Error::LoginRefused(403)), uptime());
    if is_second_try {
        lockout.record(&check, uptime());
    }
    check
}

fn uptime() -> Duration {
    os::now().since(Moment::BOOT)
}
