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
use super::connections::{Call, Connections};
use super::log_throttle::LogThrottle;
use super::meters::Meters;
use super::publisher::{CHANGES, Publisher, STEPS};
use super::schedule::Demand;
use super::selection_log::SelectionLog;
use super::shares::Shares;
use super::state_files::{Refusal, StateFiles};
use crate::config::Settings;
use crate::energy::{Attribution, Moment, Notice, StepId};
use crate::meter::Hardware;
use crate::os;
use crate::state::StateDir;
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
    publisher: Option<Publisher>,
    connections: Connections,
    meters: Meters,
    shares: Option<Shares>,
    selection_log: SelectionLog,
    log: LogThrottle,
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
        hardware: Hardware,
        state: Option<(StateDir, Result<StateFiles, Refusal>)>,
    ) -> io::Result<Self> {
        let (now, settings) = (os::now(), hardware.settings.clone());
        if let Some((_, Ok(files))) = &state {
            let ledger = files.inherit(settings.rules(), now);
            *shared.ledger.lock() = ledger;
        }
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        // Edge-triggered, so that the bell never needs to be read.
        epoll.add(&shared.waker, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, BELL))?;
        let mut poller = Self {
            publisher: state
                .map(|(folder, files)| Publisher::new(folder, files, shared.clone(), &epoll))
                .transpose()?,
            shares: (settings.attribution == Attribution::Share)
                .then(|| Shares::new(hardware.root.clone(), &shared)),
            meters: Meters::new(hardware, &shared, now),
            shared,
            settings,
            epoll,
            next_token: FIRST_CALLER,
            connections: Connections::default(),
            selection_log: SelectionLog::default(),
            log: LogThrottle::default(),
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
        self.publisher = None;

        Ok(())
    }

    /// Does all that is due, and returns when more will be.
    fn work(&mut self) -> io::Result<Option<Moment>> {
        if let Some(latest) = self.meters.collect(&self.shared) {
            self.changed.get_or_insert(latest);
            self.shares.iter_mut().for_each(|shares| shares.want(latest));
        }
        let now = os::now();
        if self.publisher.as_mut().map_or(Ok(false), |publisher| publisher.keep_house(&self.epoll, now))? {
            self.find_steps(now);
        }
        if self.roll_call_at.take_if(|&mut at| at <= now).is_some() {
            self.reap_ended_steps(now);
        }
        let next_read = self.meters.dispatch(&self.shared, self.demand(), now);
        let shares =
            self.shares.as_mut().map(|shares| shares.advance(&self.shared, &self.meters, &mut self.notices));
        let (was_cut, next_cut) = shares.unwrap_or_default();
        if was_cut {
            self.changed.get_or_insert(now);
        }
        self.answer(os::now());
        if self
            .changed
            .is_some_and(|changed| now >= changed + ROUND || !self.meters.is_reading_since(changed - ROUND))
        {
            self.publish();
        }
        self.log(now);
        let publish_at = self.changed.map(|changed| changed + ROUND);
        let chore_at = self.publisher.as_ref().and_then(Publisher::next_chore);
        Ok([next_read, next_cut, publish_at, chore_at, self.connections.next_deadline(), self.roll_call_at]
            .into_iter()
            .flatten()
            .min())
    }

    fn demand(&self) -> Demand {
        let ledger = self.shared.ledger.lock();
        Demand { edge: self.edge, steps_run: ledger.steps().len() > 0, jobs_share: ledger.has_several_jobs() }
    }

    fn handle(&mut self, token: u64, now: Moment) -> io::Result<()> {
        match (token, &mut self.publisher) {
            (BELL, _) => {
                let arrivals = std::mem::take(&mut *self.shared.arrivals.lock());
                arrivals.into_iter().for_each(|socket| self.add(socket, now));
                if self.shared.reading_wanted.swap(false, Ordering::Acquire) {
                    self.want_reading(now);
                }
            }
            (STEPS, Some(publisher)) => {
                publisher.accept(&self.epoll, now)?.into_iter().for_each(|socket| self.add(socket, now))
            }
            (CHANGES, Some(publisher)) => publisher.notice_change(now),
            _ => self.listen(token, now),
        }
        Ok(())
    }

    fn add(&mut self, socket: OwnedFd, now: Moment) {
        let token = self.next_token;
        self.next_token += 1;
        if self.epoll.add(&socket, EpollEvent::new(EpollFlags::EPOLLIN, token)).is_ok() {
            self.connections.add(token, socket);
            self.listen(token, now);
        }
    }

    fn listen(&mut self, token: u64, now: Moment) {
        match self.connections.listen(token, now) {
            Some(Call::Asked(request)) => {
                if request.info.is_some_and(|info| self.shared.ledger.lock().open_account(&info)) {
                    self.changed.get_or_insert(now);
                }
                self.want_reading(request.at.min(now));
            }
            Some(Call::HungUp(socket, step)) => {
                // Closing is not enough while a child of slurmd still has a copy of the descriptor.
                let _ = self.epoll.delete(socket);
                step.into_iter().for_each(|step| self.close_account(step, now));
            }
            None => {}
        }
    }

    fn want_reading(&mut self, at: Moment) {
        self.edge = self.edge.max(Some(at));
        self.shares.iter_mut().for_each(|shares| shares.want(at));
    }

    fn close_account(&mut self, step: StepId, now: Moment) {
        self.shared.ledger.lock().close_account(step, now);
        self.publisher.iter().for_each(|publisher| publisher.folder.remove_mark(step));
        self.changed.get_or_insert(now);
        if self.shares.is_some() {
            self.want_reading(now);
        }
    }

    /// The sockets are bound before the marks are read, and a step leaves its mark before it connects, so
    /// every step is found one way or the other.
    fn find_steps(&mut self, now: Moment) {
        let claims: Vec<_> =
            self.publisher.iter().flat_map(|publisher| publisher.folder.running_steps()).collect();
        let mut ledger = self.shared.ledger.lock();
        claims.iter().for_each(|info| _ = ledger.open_account(info));
        self.connections.expect(ledger.steps().map(|(step, _)| step));
        self.roll_call_at = Some(now);
        self.changed.get_or_insert(now);
    }

    fn reap_ended_steps(&mut self, now: Moment) {
        let is_running =
            |step| self.publisher.as_ref().is_some_and(|publisher| publisher.folder.is_running(step));
        self.connections.take_gone(is_running).into_iter().for_each(|step| self.close_account(step, now));
        self.roll_call_at = self.connections.expects_any().then_some(now + ROLL_CALL);
    }

    fn answer(&mut self, now: Moment) {
        let ledger = self.shared.ledger.lock();
        let is_read = |at| {
            self.meters.has_read(&ledger, at, now)
                && self.shares.as_ref().is_none_or(|shares| shares.has_cut(at))
        };
        let ready = self.connections.take_ready(now, is_read);
        let reply = |at, step: Option<StepId>| Reply {
            at,
            statement: step.and_then(|step| ledger.statement(step, at)),
        };
        let replies: Vec<_> = ready.iter().map(|request| reply(request.at, request.step)).collect();
        drop(ledger);
        ready.iter().zip(&replies).for_each(|(request, reply)| self.connections.answer(request, reply));
    }

    fn publish(&mut self) {
        self.changed = None;
        self.publisher.iter_mut().for_each(|publisher| publisher.publish(os::now()));
    }

    fn log(&mut self, now: Moment) {
        let mut ledger = self.shared.ledger.lock();
        self.notices.append(&mut ledger.take_notices());
        if self.selection_log.is_behind(&ledger) && self.meters.has_probed(&ledger, ledger.active().is_none())
        {
            self.notices.append(&mut self.selection_log.news(&ledger, &self.settings));
        }
        if !self.shared.probed.load(Ordering::Relaxed) {
            self.shared.probed.store(self.meters.has_probed(&ledger, true), Ordering::Release);
        }
        drop(ledger);
        self.log.write(self.notices.drain(..), now);
    }
}
