//! The polling thread: one loop that sleeps until a meter is due, a worker answers or a step calls.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::PollTimeout;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

use super::Shared;
use super::connections::{Call, Desk};
use super::log_throttle::Journal;
use super::meters::Roster;
use super::publisher::{CHANGES, STEPS, Steward};
use super::schedule::Demand;
use super::selection_log::Announcer;
use super::shares::Shares;
use super::state_files::{Office, Refusal};
use crate::config::Settings;
use crate::energy::{Attribution, Moment, Notice, StepId};
use crate::meter::Site;
use crate::os;
use crate::state::Folder;
use crate::state::protocol::Reply;

const BELL: u64 = 0;
/// Connections take the tokens from here up.
const FIRST_CALLER: u64 = CHANGES + 1;

/// Meters that were asked together are published together, if they answer within this time.
const ROUND: Duration = Duration::from_millis(20);
/// A step that has not called this sampler cannot hang up on it, so its mark is checked this often.
const ROLL_CALL: Duration = Duration::from_secs(1);

pub struct Poller {
    shared: Arc<Shared>,
    settings: Settings,
    epoll: Epoll,
    next_token: u64,
    steward: Option<Steward>,
    desk: Desk,
    roster: Roster,
    shares: Option<Shares>,
    announcer: Announcer,
    journal: Journal,
    notices: Vec<Notice>,
    /// The latest moment of which a fresh reading was asked for.
    edge: Option<Moment>,
    /// When the ledger first differed from what is published.
    changed: Option<Moment>,
    roll_call_at: Option<Moment>,
}

impl Poller {
    pub fn new(
        shared: Arc<Shared>,
        site: Site,
        state: Option<(Folder, Result<Office, Refusal>)>,
    ) -> io::Result<Self> {
        let (now, settings) = (os::now(), site.settings.clone());
        if let Some((_, Ok(office))) = &state {
            let ledger = office.inherit(settings.rules(), now);
            *shared.ledger.lock() = ledger;
        }
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        // Edge-triggered, so that the bell never needs to be read.
        epoll.add(&shared.bell, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, BELL))?;
        let mut poller = Self {
            steward: state
                .map(|(folder, office)| Steward::new(folder, office, shared.clone(), &epoll))
                .transpose()?,
            shares: (settings.attribution == Attribution::Share)
                .then(|| Shares::new(site.root.clone(), &shared)),
            roster: Roster::new(site, &shared, now),
            shared,
            settings,
            epoll,
            next_token: FIRST_CALLER,
            desk: Desk::default(),
            announcer: Announcer::default(),
            journal: Journal::default(),
            notices: Vec::new(),
            edge: None,
            changed: None,
            roll_call_at: None,
        };
        poller.find_steps(now);
        Ok(poller)
    }

    pub fn run(mut self) -> io::Result<()> {
        let mut events = [EpollEvent::empty(); 64];
        while !self.shared.is_stopping() {
            let timeout = self.work()?.map_or(PollTimeout::NONE, os::timeout_until);
            let count = match self.epoll.wait(&mut events, timeout) {
                Err(Errno::EINTR) => 0,
                count => count?,
            };
            events[..count].iter().try_for_each(|event| self.handle(event.data(), os::now()))?;
        }
        // The folder is let go first, since closing a device can take its time.
        self.publish();
        self.steward = None;

        Ok(())
    }

    /// Does all that is due, and returns when more will be.
    fn work(&mut self) -> io::Result<Option<Moment>> {
        if let Some(latest) = self.roster.collect(&self.shared) {
            self.changed.get_or_insert(latest);
            self.shares.iter_mut().for_each(|shares| shares.want(latest));
        }
        let now = os::now();
        if self.steward.as_mut().map_or(Ok(false), |steward| steward.keep_house(&self.epoll, now))? {
            self.find_steps(now);
        }
        if self.roll_call_at.take_if(|&mut at| at <= now).is_some() {
            self.call_the_roll(now);
        }
        let next_read = self.roster.dispatch(&self.shared, self.demand(), now);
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
            self.publish();
        }
        self.log(now);
        let publish_at = self.changed.map(|changed| changed + ROUND);
        let chore_at = self.steward.as_ref().and_then(Steward::next_chore);
        Ok([next_read, next_cut, publish_at, chore_at, self.desk.next_deadline(), self.roll_call_at]
            .into_iter()
            .flatten()
            .min())
    }

    fn demand(&self) -> Demand {
        let ledger = self.shared.ledger.lock();
        Demand { edge: self.edge, steps_run: ledger.steps().len() > 0, jobs_share: ledger.has_several_jobs() }
    }

    fn handle(&mut self, token: u64, now: Moment) -> io::Result<()> {
        match (token, &mut self.steward) {
            (BELL, _) => {
                let arrivals = std::mem::take(&mut *self.shared.arrivals.lock());
                arrivals.into_iter().for_each(|socket| self.seat(socket, now));
                if self.shared.reading_wanted.swap(false, Ordering::Acquire) {
                    self.want_reading(now);
                }
            }
            (STEPS, Some(steward)) => {
                steward.accept(&self.epoll, now)?.into_iter().for_each(|socket| self.seat(socket, now))
            }
            (CHANGES, Some(steward)) => steward.notice_change(now),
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
            Some(Call::HungUp(socket, step)) => {
                // Closing is not enough while a child of slurmd still has a copy of the descriptor.
                let _ = self.epoll.delete(socket);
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
        self.steward.iter().for_each(|steward| steward.folder.remove_mark(step));
        self.changed.get_or_insert(now);
        if self.shares.is_some() {
            self.want_reading(now);
        }
    }

    /// The sockets are bound before the marks are read, and a step leaves its mark before it connects, so
    /// every step is found one way or the other.
    fn find_steps(&mut self, now: Moment) {
        let claims: Vec<_> = self.steward.iter().flat_map(|steward| steward.folder.running_steps()).collect();
        let mut ledger = self.shared.ledger.lock();
        claims.iter().for_each(|claim| _ = ledger.admit(claim));
        self.desk.expect(ledger.steps().map(|(step, _)| step));
        self.roll_call_at = Some(now);
        self.changed.get_or_insert(now);
    }

    fn call_the_roll(&mut self, now: Moment) {
        let is_running = |step| self.steward.as_ref().is_some_and(|steward| steward.folder.is_running(step));
        self.desk.take_gone(is_running).into_iter().for_each(|step| self.dismiss(step, now));
        self.roll_call_at = self.desk.expects_any().then_some(now + ROLL_CALL);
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
            statement: step.and_then(|step| ledger.statement(step, at)),
        };
        let replies: Vec<_> = ready.iter().map(|request| reply(request.at, request.step)).collect();
        drop(ledger);
        ready.iter().zip(&replies).for_each(|(request, reply)| self.desk.answer(request, reply));
    }

    fn publish(&mut self) {
        self.changed = None;
        self.steward.iter_mut().for_each(|steward| steward.publish(os::now()));
    }

    fn log(&mut self, now: Moment) {
        let mut ledger = self.shared.ledger.lock();
        self.notices.append(&mut ledger.take_notices());
        if self.announcer.is_behind(&ledger) && self.roster.has_probed(&ledger, ledger.lead().is_none()) {
            self.notices.append(&mut self.announcer.news(&ledger, &self.settings));
        }
        if !self.shared.probed.load(Ordering::Relaxed) {
            self.shared.probed.store(self.roster.has_probed(&ledger, true), Ordering::Release);
        }
        drop(ledger);
        self.journal.write(self.notices.drain(..), now);
    }
}
