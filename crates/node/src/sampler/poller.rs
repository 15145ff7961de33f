//! The polling thread: one loop that sleeps until a meter is due, a worker answers or a step asks.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use nix::errno::Errno;
use nix::poll::PollTimeout;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use sjoule_energy::{Moment, StepId};

use super::connections::{Connections, LISTENERS, Received};
use super::cuts::Cuts;
use super::event_log::EventLog;
use super::limits::Limits;
use super::meters::Meters;
use super::period_timer::PeriodTimer;
use super::publisher::Publisher;
use super::selection_log::SelectionLog;
use super::tracers::Tracers;
use super::worker_pool::ROUND;
use super::{Message, Shared};
use crate::config::Settings;
use crate::meter::Hardware;
use crate::state::protocol::Reply;
use crate::trace::StepEvent;
use crate::{logging, os};

const WAKER: u64 = 0;

pub struct Poller {
    /// Declared first, so that the state folder is released before the devices are closed, which can take time.
    publisher: Option<Publisher>,
    shared: Arc<Shared>,
    settings: Settings,
    epoll: Epoll,
    connections: Connections,
    tracers: Tracers,
    meters: Meters,
    cuts: Cuts,
    limits: Limits,
    /// Only where records are kept.
    periods: Option<PeriodTimer>,
    selection_log: SelectionLog,
    event_log: EventLog,
    /// Since when the ledger has had changes that are not published.
    changed: Option<Moment>,
}

impl Poller {
    pub fn new(shared: Arc<Shared>, hardware: Hardware, publisher: Option<Publisher>) -> io::Result<Self> {
        let (now, settings) = (os::now(), hardware.settings.clone());
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        // Edge-triggered, so that the waker never needs to be read.
        epoll.add(&shared.waker, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, WAKER))?;
        let keeps_records = shared.ledger.lock().recorded.is_some();
        Ok(Self {
            cuts: Cuts::new(hardware.root.clone(), &shared),
            limits: Limits::new(&hardware, &shared),
            meters: Meters::new(hardware, &shared, publisher.is_none(), now),
            periods: keeps_records.then(|| PeriodTimer::new(now, os::wall_clock())),
            publisher,
            shared,
            settings,
            epoll,
            connections: Connections::default(),
            tracers: Tracers::default(),
            selection_log: SelectionLog::default(),
            event_log: EventLog::default(),
            changed: None,
        })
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
        self.shared.ledger.lock().close_period(os::now(), os::wall_clock());
        self.tracers.send(&self.shared, &self.settings, &self.epoll);
        Ok(())
    }

    /// Does all work that is due, and returns the time at which the next is.
    fn work(&mut self) -> io::Result<Option<Moment>> {
        if let Some(latest) = self.meters.collect(&self.shared) {
            self.changed.get_or_insert(latest);
            self.cuts.want(latest);
        }
        let now = os::now();
        self.connections.resume_if_due(&self.epoll, now)?;
        self.advance_records(now);
        let next_limit = self.limits.advance(self.publisher.as_ref(), now);
        let next_read = self.meters.dispatch(&self.shared, now);
        // Most answers need no cut, and do not wait for it.
        self.answer(now);
        if let Some(at) = self.meters.take_read_mark(&self.shared, now) {
            *self.shared.read_for_marks.lock() = at;
            self.shared.wake_public();
        }
        let (was_cut, next_cut) = self.cuts.advance(&self.shared, &self.meters, &mut self.event_log);
        self.answer(os::now());
        let closing = self.periods.as_mut().and_then(|timer| timer.finish(|at| self.cuts.has_cut(at)));
        closing.into_iter().for_each(|(at, wall)| self.shared.ledger.lock().close_period(at, wall));
        if was_cut || closing.is_some() {
            self.changed.get_or_insert(now);
        }
        // Meters that were asked together are published together.
        if self
            .changed
            .take_if(|&mut changed| now >= changed + ROUND || !self.meters.is_reading_since(changed - ROUND))
            .is_some()
        {
            self.publisher.iter().for_each(Publisher::publish);
        }
        self.log(now);
        self.tracers.send(&self.shared, &self.settings, &self.epoll);
        // Another job may have ended while the period was closing.
        let next_period = closing.map(|_| now).or(self.periods.as_ref().and_then(PeriodTimer::next_deadline));
        let publish_at = self.changed.map(|changed| changed + ROUND);
        Ok([next_read, next_limit, next_cut, next_period, publish_at, self.connections.next_deadline()]
            .into_iter()
            .flatten()
            .min())
    }

    /// Makes the entries of ended jobs, and asks for the readings that an end or a period still needs.
    fn advance_records(&mut self, now: Moment) {
        let Some(timer) = &mut self.periods else { return };
        let mut ledger = self.shared.ledger.lock();
        ledger.take_ends();
        let (end, due) = (ledger.unread_end().filter(|&end| end <= now), ledger.period_due());
        drop(ledger);
        let closing = timer.begin(due, now, os::wall_clock());
        end.into_iter().chain(closing).for_each(|at| self.want_reading(at));
    }

    fn handle(&mut self, token: u64, now: Moment) -> io::Result<()> {
        match token {
            WAKER => {
                let messages = std::mem::take(&mut *self.shared.inbox.lock());
                for message in messages {
                    match message {
                        Message::Connection(socket) => _ = self.connections.add(socket, &self.epoll),
                        Message::Listeners(sockets) => self.connections.listen_on(sockets, &self.epoll)?,
                        Message::ReadingWanted => self.want_reading(now),
                        Message::Mark(at) => {
                            self.meters.want_reading_for_mark(at);
                            self.changed.get_or_insert(now);
                        }
                    }
                }
            }
            LISTENERS => self
                .connections
                .accept(&self.epoll, now)
                .into_iter()
                .for_each(|token| self.receive(token, now)),
            // `work` sends a trace's rows, and notices if its reader has hung up.
            _ if self.tracers.has(token) => {}
            _ => self.receive(token, now),
        }
        Ok(())
    }

    fn receive(&mut self, token: u64, now: Moment) {
        match self.connections.receive(token, &self.epoll, now) {
            Some(Received::Request(mut request)) => {
                request.info.iter_mut().for_each(|info| self.limits.exchange_gpus(info, now));
                let Shared { ledger, trace, .. } = &*self.shared;
                if request.info.is_some_and(|info| trace.open_account(&mut ledger.lock(), &info, request.at))
                {
                    self.changed.get_or_insert(now);
                }
                self.want_reading(request.at);
            }
            Some(Received::End(step)) => self.close_account(step, now),
            Some(Received::Trace(request, socket)) => {
                self.tracers.add(token, socket, request.origin, &self.epoll)
            }
            Some(Received::Limits(request, socket)) => self.limits.receive(request, socket, now),
            None => {}
        }
    }

    fn want_reading(&mut self, at: Moment) {
        self.meters.want_reading(at);
        self.cuts.want(at);
    }

    fn close_account(&mut self, step: StepId, now: Moment) {
        self.shared.trace.close_account(&mut self.shared.ledger.lock(), step, now);
        self.publisher.iter().for_each(|publisher| publisher.note_end(step));
        self.changed.get_or_insert(now);
    }

    fn answer(&mut self, now: Moment) {
        let ledger = self.shared.ledger.lock();
        let is_read =
            |at| self.meters.has_read(&ledger, at, now) && (!ledger.needs_cut() || self.cuts.has_cut(at));
        let ready = self.connections.take_ready(now, is_read);
        let Some(latest) = ready.iter().map(|request| request.at).max() else { return };
        let replies: Vec<_> = {
            let statement = ledger.statements(latest);
            let reply =
                |at, step: Option<StepId>| Reply { at, statement: step.and_then(|step| statement(step, at)) };
            ready.iter().map(|request| reply(request.at, request.step)).collect()
        };
        for request in ready.iter().filter(|request| request.is_for_slurm()) {
            let note = |step| self.shared.trace.note_step(&ledger, step, StepEvent::Ask, request.at);
            request.step.into_iter().for_each(note);
        }
        drop(ledger);
        ready.iter().zip(&replies).for_each(|(request, reply)| self.connections.answer(request, reply));
    }

    fn log(&mut self, now: Moment) {
        let mut ledger = self.shared.ledger.lock();
        let events = ledger.take_events();
        let is_decided = self.selection_log.is_behind(&ledger)
            && self.meters.has_probed(&ledger, ledger.active().is_none());
        let selection = is_decided.then(|| self.selection_log.next_line(&ledger, &self.settings));
        if !self.shared.probed.load(Ordering::Relaxed) {
            self.shared.probed.store(self.meters.has_probed(&ledger, true), Ordering::Release);
        }
        drop(ledger);
        events.into_iter().for_each(|event| self.event_log.write(event, now));
        selection.into_iter().for_each(|(level, text)| logging::write(level, format_args!("{text}")));
    }
}
