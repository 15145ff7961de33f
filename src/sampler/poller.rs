//! The polling thread: one loop that sleeps until a meter is due, a worker answers or a step calls.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use log::Level;
use nix::errno::Errno;
use nix::poll::PollTimeout;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

use super::announcer::Announcer;
use super::desk::{Call, Desk};
use super::journal::Journal;
use super::link::Reply;
use super::office::{Office, Refusal};
use super::pace::Demand;
use super::roster::Roster;
use super::shares::Shares;
use super::{Folder, Shared, format};
use crate::config::Settings;
use crate::energy::{Attribution, Moment, Notice, StepId};
use crate::meter::Site;
use crate::os;

/// Tokens of what is polled. Connections take the numbers from `FIRST_CALLER` up.
const BELL: u64 = 0;
const STEPS: u64 = 1;
const REFRESH: u64 = 2;
const CHANGES: u64 = 3;
const FIRST_CALLER: u64 = 4;

/// Meters that were asked together are published together, if they answer within this time.
const ROUND: Duration = Duration::from_millis(20);
/// Users other than root can cause one reading in this time.
const PUBLIC_PAUSE: Duration = Duration::from_secs(1);
/// A step that has not called this sampler cannot hang up on it, so its mark is checked this often.
const ROLL_CALL: Duration = Duration::from_secs(1);
/// Whoever is removing the folder gets this long to finish before it is made anew.
const REPAIR_DELAY: Duration = Duration::from_millis(200);
const REOPEN_FOLDER: Duration = Duration::from_secs(30);

pub struct Poller {
    shared: Arc<Shared>,
    settings: Settings,
    folder: Option<Folder>,
    office: Option<Office>,
    epoll: Epoll,
    next_token: u64,
    desk: Desk,
    roster: Roster,
    shares: Option<Shares>,
    announcer: Announcer,
    journal: Journal,
    notices: Vec<Notice>,
    edge: Option<Moment>,
    /// When the ledger first differed from what is published.
    changed: Option<Moment>,
    /// Whether the trouble with the state folder has been logged.
    complained: bool,
    inspect_at: Option<Moment>,
    roll_call_at: Option<Moment>,
    /// When to poll the sockets again that are paused.
    resume_at: Option<Moment>,
}

impl Poller {
    pub fn new(
        shared: Arc<Shared>,
        site: Site,
        folder: Option<Folder>,
        office: Option<Result<Office, Refusal>>,
    ) -> io::Result<Self> {
        let (now, settings) = (os::now(), site.settings.clone());
        if let Some(Ok(office)) = &office {
            let ledger = office.inherit(settings.rules(), now);
            *shared.ledger.lock() = ledger;
        }
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        // Edge-triggered, so that the bell never needs to be read.
        epoll.add(&shared.bell, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, BELL))?;
        let mut poller = Self {
            shares: (settings.attribution == Attribution::Share)
                .then(|| Shares::new(site.root.clone(), &shared)),
            roster: Roster::new(site, &shared, now),
            shared,
            settings,
            folder,
            office: None,
            epoll,
            next_token: FIRST_CALLER,
            desk: Desk::default(),
            announcer: Announcer::default(),
            journal: Journal::default(),
            notices: Vec::new(),
            edge: None,
            changed: Some(now),
            complained: false,
            inspect_at: None,
            roll_call_at: None,
            resume_at: None,
        };
        office.map(|office| poller.move_in(office, now)).transpose()?;
        Ok(poller)
    }

    pub fn run(mut self) -> io::Result<()> {
        let mut events = [EpollEvent::empty(); 64];
        while !self.shared.is_stopping() {
            let timeout = self.work()?.map_or(PollTimeout::NONE, os::timeout_until);
            let count = self
                .epoll
                .wait(&mut events, timeout)
                .or_else(|errno| if errno == Errno::EINTR { Ok(0) } else { Err(errno) })?;
            events[..count].iter().try_for_each(|event| self.handle(event.data(), os::now()))?;
        }
        self.publish(os::now());
        self.office = None;
        self.shares.map(Shares::disband);
        self.roster.disband();
        Ok(())
    }

    /// Does all that is due, and returns when more will be.
    fn work(&mut self) -> io::Result<Option<Moment>> {
        if let Some(latest) = self.roster.collect(&self.shared) {
            self.changed.get_or_insert(latest);
            self.shares.iter_mut().for_each(|shares| shares.want(latest));
        }
        let now = os::now();
        self.keep_house(now)?;
        let demand = {
            let ledger = self.shared.ledger.lock();
            Demand {
                edge: self.edge,
                steps_run: ledger.steps().len() > 0,
                jobs_share: ledger.sharing_jobs() > 1,
            }
        };
        let next_read = self.roster.dispatch(&self.shared, demand, now);
        let shares =
            self.shares.as_mut().map(|shares| shares.advance(&self.shared, &self.roster, &mut self.notices));
        let (was_cut, next_cut) = shares.unwrap_or_default();
        if was_cut {
            self.changed.get_or_insert(now);
        }
        self.answer(os::now());
        if self
            .changed
            .is_some_and(|changed| now >= changed + ROUND || !self.roster.is_reading_since(changed - ROUND))
        {
            self.publish(os::now());
        }
        self.log(now);
        let publish_at = self.changed.map(|changed| changed + ROUND);
        let times = [
            next_read,
            next_cut,
            publish_at,
            self.desk.next_deadline(),
            self.inspect_at,
            self.roll_call_at,
            self.resume_at,
        ];
        Ok(times.into_iter().flatten().min())
    }

    fn handle(&mut self, token: u64, now: Moment) -> io::Result<()> {
        match (token, &self.office) {
            (BELL, _) => {
                let arrivals = std::mem::take(&mut *self.shared.arrivals.lock());
                arrivals.into_iter().for_each(|socket| self.seat(socket, now));
            }
            (STEPS, Some(office)) => match office.steps.accept() {
                Ok((socket, _)) => self.seat(socket.into(), now),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => {
                    let text = format!(
                        "cannot accept a step's connection: {error}; raise slurmd's limit on open files"
                    );
                    self.notices.push(Notice { level: Level::Error, text, topic: Some("accept".into()) });
                    self.pause(STEPS, now)?;
                }
            },
            (REFRESH, Some(office)) => {
                // One reading serves all who have asked. The kernel queues no more than about this many.
                (0..1024).take_while(|_| office.refresh.recv(&mut []).is_ok()).for_each(drop);
                self.want_reading(now);
                self.pause(REFRESH, now)?;
            }
            (CHANGES, Some(office)) => {
                let _ = office.changes.as_ref().map(|changes| changes.read_events());
                self.inspect_at = Some(now + REPAIR_DELAY);
            }
            _ => self.listen(token, now),
        }
        Ok(())
    }

    fn seat(&mut self, socket: OwnedFd, now: Moment) {
        let token = self.next_token;
        self.next_token += 1;
        if self.epoll.add(&socket, EpollEvent::new(EpollFlags::EPOLLIN, token)).is_ok() {
            self.desk.seat(token, socket);
            self.listen(token, now);
        }
    }

    fn listen(&mut self, token: u64, now: Moment) {
        match self.desk.listen(token, now) {
            Some(Call::Asked(request)) => {
                if request.claim.is_some_and(|claim| self.shared.ledger.lock().admit(&claim)) {
                    self.changed.get_or_insert(now);
                }
                self.want_reading(request.at.min(now));
            }
            Some(Call::HungUp(step)) => {
                // Closing is not enough while a child of slurmd still has a copy of the descriptor.
                let _ = self.desk.socket(token).map(|socket| self.epoll.delete(socket));
                self.desk.remove(token);
                step.into_iter().for_each(|step| self.dismiss(step, now));
            }
            None => {}
        }
    }

    fn want_reading(&mut self, at: Moment) {
        self.edge = self.edge.max(Some(at));
        self.shares.iter_mut().for_each(|shares| shares.want(at));
    }

    fn dismiss(&mut self, step: StepId, now: Moment) {
        self.shared.ledger.lock().dismiss(step, now);
        self.folder.iter().for_each(|folder| folder.remove_mark(step));
        self.changed.get_or_insert(now);
        if self.shares.is_some() {
            self.want_reading(now);
        }
    }

    fn answer(&mut self, now: Moment) {
        let ledger = self.shared.ledger.lock();
        let is_read = |at| {
            self.roster.has_read(&ledger, at, now)
                && self.shares.as_ref().is_none_or(|shares| shares.has_cut(at))
        };
        let ready = self.desk.take_ready(now, is_read);
        let reply = |at, step: Option<StepId>| Reply {
            at,
            statement: step.and_then(|step| ledger.statement(step, now)),
        };
        let replies: Vec<_> = ready.iter().map(|request| reply(request.at, request.step)).collect();
        drop(ledger);
        ready.iter().zip(&replies).for_each(|(request, reply)| self.desk.answer(request, reply));
    }

    fn publish(&mut self, now: Moment) {
        self.changed = None;
        let Some(office) = &self.office else { return };
        let boot = format::boot_id();
        let (ledger, summary) = {
            let ledger = self.shared.ledger.lock();
            (format::encode(&*ledger, boot), ledger.summary(now))
        };
        match office.publish(&ledger, &format::encode(&summary.coarse(), boot)) {
            Ok(()) if std::mem::take(&mut self.complained) => {
                log::info!("the state folder can be written again")
            }
            Ok(()) => {}
            Err(error) => {
                self.complain(&error.into(), "a restart of slurmd will cost running steps an estimate")
            }
        }
    }

    fn log(&mut self, now: Moment) {
        let mut ledger = self.shared.ledger.lock();
        self.notices.append(&mut ledger.take_notices());
        if self.roster.has_probed(&ledger, false) {
            self.notices.append(&mut self.announcer.news(&ledger, &self.settings));
        }
        self.shared.probed.store(self.roster.has_probed(&ledger, true), Ordering::Release);
        drop(ledger);
        self.journal.write(self.notices.drain(..), now);
    }

    fn keep_house(&mut self, now: Moment) -> io::Result<()> {
        let is_due = |&mut at: &mut Moment| at <= now;
        if self.resume_at.take_if(is_due).is_some() {
            [STEPS, REFRESH]
                .into_iter()
                .try_for_each(|token| self.poll_socket(token, EpollFlags::EPOLLIN))?;
        }
        if self.inspect_at.take_if(is_due).is_some() {
            self.changed.get_or_insert(now);
            if !self.office.as_ref().is_some_and(Office::is_intact) {
                self.move_out();
                self.folder.as_ref().map(Office::open).map(|office| self.move_in(office, now)).transpose()?;
            }
        }
        if self.roll_call_at.take_if(is_due).is_some() {
            let is_running =
                |&step: &StepId| self.folder.as_ref().is_some_and(|folder| folder.is_running(step));
            let (running, gone): (_, std::collections::BTreeSet<_>) =
                std::mem::take(&mut self.desk.unconnected).into_iter().partition(is_running);
            self.desk.unconnected = running;
            gone.into_iter().for_each(|step| self.dismiss(step, now));
            self.roll_call_at = (!self.desk.unconnected.is_empty()).then_some(now + ROLL_CALL);
        }
        Ok(())
    }

    /// The sockets are bound before the marks are read, and a step leaves its mark before it connects, so
    /// every step is found one way or the other.
    fn move_in(&mut self, office: Result<Office, Refusal>, now: Moment) -> io::Result<()> {
        let office = match office {
            Ok(office) => self.office.insert(office),
            Err(refusal) => {
                self.complain(&refusal, "each step reads the node's meter by itself, without GPUs or shares");
                self.inspect_at = Some(now + REOPEN_FOLDER);
                return Ok(());
            }
        };
        let changes = office.changes.as_ref().map(|changes| (changes.as_fd(), CHANGES));
        for (source, token) in
            [(office.steps.as_fd(), STEPS), (office.refresh.as_fd(), REFRESH)].into_iter().chain(changes)
        {
            self.epoll.add(source, EpollEvent::new(EpollFlags::EPOLLIN, token))?;
        }
        let claims = self.folder.iter().flat_map(Folder::running_steps).collect::<Vec<_>>();
        let mut ledger = self.shared.ledger.lock();
        claims.iter().for_each(|claim| _ = ledger.admit(claim));
        self.desk.unconnected =
            ledger.steps().map(|(step, _)| step).filter(|&step| !self.desk.is_connected(step)).collect();
        self.roll_call_at = Some(now);
        Ok(())
    }

    fn move_out(&mut self) {
        let Some(office) = self.office.take() else { return };
        let changes = office.changes.as_ref().map(AsFd::as_fd);
        [office.steps.as_fd(), office.refresh.as_fd()]
            .into_iter()
            .chain(changes)
            .for_each(|source| _ = self.epoll.delete(source));
    }

    fn pause(&mut self, token: u64, now: Moment) -> io::Result<()> {
        self.resume_at = Some(now + PUBLIC_PAUSE);
        self.poll_socket(token, EpollFlags::empty())
    }

    fn poll_socket(&self, token: u64, events: EpollFlags) -> io::Result<()> {
        let Some(office) = &self.office else { return Ok(()) };
        let socket = if token == STEPS { office.steps.as_fd() } else { office.refresh.as_fd() };
        Ok(self.epoll.modify(socket, &mut EpollEvent::new(events, token))?)
    }

    fn complain(&mut self, cause: &Refusal, effect: &str) {
        if let Some(folder) = self.folder.as_ref().filter(|_| !std::mem::replace(&mut self.complained, true))
        {
            let path = folder.path().display();
            log::error!(
                "cannot write the state folder {path}: {cause}; mend it or set EnergyStateDir; until then {effect}"
            );
        }
    }
}
