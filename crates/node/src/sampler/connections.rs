//! The sampler's side of its connections: it accepts them, and keeps the requests that wait for an answer.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::time::Duration;

use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};
use sjoule_energy::{Moment, StepId};

use crate::limits::messages::LimitRequest;
use crate::state::envelope;
use crate::state::protocol::{self, Format, Reply, Request};
use crate::state::trace_messages::TraceRequest;

/// The poller's token for all listeners. Connections take those above it.
pub const LISTENERS: u64 = 1;
/// How long steps are left in the queue while slurmd has no descriptor to spare.
const PAUSE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Connections {
    listeners: Vec<UnixListener>,
    /// When to accept again, after a failure.
    resume_at: Option<Moment>,
    /// By the token under which each is polled.
    open: BTreeMap<u64, Connection>,
    count: u64,
    waiting: Vec<Waiting>,
}

struct Connection {
    socket: OwnedFd,
    step: Option<StepId>,
}

pub struct Waiting {
    token: u64,
    format: Format,
    pub step: Option<StepId>,
    pub at: Moment,
    deadline: Moment,
}

impl Waiting {
    /// Whether Slurm waits for the answer. It does not when a step only reports its start or a suspension.
    pub fn is_for_slurm(&self) -> bool {
        self.deadline > self.at
    }
}

pub enum Received {
    Request(Request),
    /// The step has hung up.
    End(StepId),
    /// The peer is `sjoule trace`, not a step. Its socket is handed over, and stays registered with epoll.
    Trace(TraceRequest, OwnedFd),
    /// The peer asks about power limits. Its socket is handed over, and is no longer polled.
    Limits(LimitRequest, OwnedFd),
}

impl Connections {
    pub fn listen_on(&mut self, sockets: Vec<OwnedFd>, epoll: &Epoll) -> io::Result<()> {
        self.unwatch_listeners(epoll);
        self.listeners = sockets.into_iter().map(UnixListener::from).collect();
        self.watch_listeners(epoll)
    }

    fn watch_listeners(&mut self, epoll: &Epoll) -> io::Result<()> {
        self.resume_at = None;
        Ok(self
            .listeners
            .iter()
            .try_for_each(|socket| epoll.add(socket, EpollEvent::new(EpollFlags::EPOLLIN, LISTENERS)))?)
    }

    fn unwatch_listeners(&self, epoll: &Epoll) {
        self.listeners.iter().for_each(|socket| _ = epoll.delete(socket));
    }

    /// Accepts a step that is waiting to connect, and returns its token.
    pub fn accept(&mut self, epoll: &Epoll, now: Moment) -> Option<u64> {
        let mut attempts = self.listeners.iter().map(UnixListener::accept);
        match attempts
            .find(|attempt| !attempt.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock))?
        {
            Ok((socket, _)) => Some(socket.into())
                .filter(protocol::has_trusted_peer)
                .and_then(|socket| self.add(socket, epoll)),
            Err(error) => {
                log::error!("cannot accept a step's connection: {error}; raise slurmd's limit on open files");
                self.resume_at = Some(now + PAUSE);
                self.unwatch_listeners(epoll);
                None
            }
        }
    }

    pub fn resume_if_due(&mut self, epoll: &Epoll, now: Moment) -> io::Result<()> {
        if self.resume_at.is_some_and(|at| at <= now) { self.watch_listeners(epoll) } else { Ok(()) }
    }

    pub fn add(&mut self, socket: OwnedFd, epoll: &Epoll) -> Option<u64> {
        self.count += 1;
        let token = LISTENERS + self.count;
        epoll.add(&socket, EpollEvent::new(EpollFlags::EPOLLIN, token)).ok()?;
        self.open.insert(token, Connection { socket, step: None });
        Some(token)
    }

    /// Takes the next message of a connection, if there is one. A request then waits for
    /// [`take_ready`](Self::take_ready).
    pub fn receive(&mut self, token: u64, epoll: &Epoll, now: Moment) -> Option<Received> {
        let connection = self.open.get_mut(&token)?;
        let Ok(message) = protocol::receive(&connection.socket) else {
            // Closing is not enough while a child of slurmd still has a copy of the descriptor.
            let _ = epoll.delete(&connection.socket);
            return self.open.remove(&token)?.step.map(Received::End);
        };
        let message = message?;
        let Some((mut request, format)) = Request::decode(&message) else {
            if let Some(request) = envelope::value(&message).filter(|_| connection.step.is_none()) {
                return Some(Received::Trace(request, self.open.remove(&token)?.socket));
            }
            if let Some(request) = envelope::value(&message).filter(|_| connection.step.is_none()) {
                let _ = epoll.delete(&connection.socket);
                return Some(Received::Limits(request, self.open.remove(&token)?.socket));
            }
            let _ = protocol::send(&connection.socket, &protocol::unsupported());
            return None;
        };
        request.at = request.at.min(now);
        connection.step = connection.step.or(request.info.as_ref().map(|info| info.id));
        self.waiting.push(Waiting {
            token,
            format,
            step: connection.step,
            at: request.at,
            deadline: request.deadline,
        });
        Some(Received::Request(request))
    }

    /// Takes the requests that are past their deadline, or whose readings have come according to `is_read`.
    pub fn take_ready(&mut self, now: Moment, is_read: impl Fn(Moment) -> bool) -> Vec<Waiting> {
        let (ready, waiting) =
            self.waiting.drain(..).partition(|waiting| waiting.deadline <= now || is_read(waiting.at));
        self.waiting = waiting;
        ready
    }

    /// Never blocks. If the step's socket is full, the answer is dropped.
    pub fn answer(&self, request: &Waiting, reply: &Reply) {
        if let Some(connection) = self.open.get(&request.token) {
            let _ = protocol::send(&connection.socket, &reply.encode(request.format));
        }
    }

    pub fn next_deadline(&self) -> Option<Moment> {
        self.waiting.iter().map(|waiting| waiting.deadline).chain(self.resume_at).min()
    }
}
