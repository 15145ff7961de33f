//! The sockets that any user may write to: one for the processes of jobs, and one that only asks for a reading.
//!
//! They have a thread to themselves, because a sender can make a read block: a message may carry a descriptor
//! whose close lingers. That must stall nothing but other users' requests. The poller hears only of those requests
//! that get a reading, so a flood does not reach it.

mod clients;
mod quota;
mod requests;
mod trials;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout};
use sjoule_energy::Moment;

use self::clients::{Client, State, Tries};
use self::requests::{NO_JOB, Requests, Unserved};
use super::Shared;
use crate::os::{self, Thread};
use crate::state::job_messages::JobAnswer;

/// The socket for readings is served once in this time. The other rests as long if slurmd is out of descriptors.
const PAUSE: Duration = Duration::from_secs(1);
/// No socket queues more datagrams than this, unless someone keeps refilling it.
const LONGEST_QUEUE: usize = 1024;
/// A user's requests get one part in `SHARE` of a processor. What she has not used in the last `SAVED` is hers to spend
/// at once, as when every rank of a job sends a mark.
const SHARE: u32 = 10;
const SAVED: Duration = Duration::from_millis(500);
/// A request from a step that is not known yet is tried again after this time, which doubles.
const FIRST_RETRY: Duration = Duration::from_millis(2);
const RETRIES: u32 = 7;
const TIME_TO_STOP: Duration = Duration::from_millis(100);

/// Neither blocks.
pub struct PublicSockets {
    pub marks: UnixListener,
    pub refresh: UnixDatagram,
}

/// Dropping it ends the thread, which closes the sockets: that can block in the same way.
pub struct PublicServer {
    shared: Arc<Shared>,
    stop: Arc<AtomicBool>,
    thread: Thread,
}

struct ServerThread {
    shared: Arc<Shared>,
    sockets: PublicSockets,
    /// Until when `marks` and `refresh` are left alone.
    paused: [Moment; 2],
    /// In the order in which they came.
    clients: Vec<Client>,
    requests: Requests,
    /// By user: the time up to which her share of the processor is spent.
    served_until: BTreeMap<u32, Moment>,
}

impl PublicServer {
    pub fn start(sockets: PublicSockets, shared: Arc<Shared>) -> io::Result<Self> {
        let (stop, requests) = (Arc::new(AtomicBool::new(false)), Requests::new(shared.clone()));
        let mut server = ServerThread {
            shared: shared.clone(),
            sockets,
            paused: Default::default(),
            clients: Vec::new(),
            requests,
            served_until: BTreeMap::new(),
        };
        let must_stop = stop.clone();
        let thread = os::spawn("public", move || {
            while !must_stop.load(Ordering::Acquire) {
                let next = server.work();
                server.wait(next);
            }
        })?;
        Ok(Self { shared, stop, thread })
    }
}

impl Drop for PublicServer {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Release);
        self.shared.wake_public();
        self.thread.wait(TIME_TO_STOP);
    }
}

impl ServerThread {
    /// Serves the requests that may be served now. Returns when there is more to do.
    fn work(&mut self) -> Option<Moment> {
        let (now, mut due) = (os::now(), Vec::new());
        self.served_until.retain(|_, until| *until + SAVED > now);
        for client in &mut self.clients {
            match &mut client.state {
                State::Asking(_, deadline) if *deadline > now => due.push(*deadline),
                State::Asking(..) => client.answer(&JobAnswer::Error("no whole line came within 2 s".into())),
                State::Queued(request, tries) => {
                    let until = self.served_until.entry(client.caller.uid).or_insert(now - SAVED);
                    if tries.next.max(*until) > now {
                        due.push(tries.next.max(*until));
                        continue;
                    }
                    let began = os::thread_time();
                    match self.requests.begin(client.caller, request) {
                        Ok(pending) => client.state = State::Waiting(pending),
                        Err(Unserved::UnknownStep) if tries.count < RETRIES => {
                            *tries = Tries {
                                count: tries.count + 1,
                                next: now + FIRST_RETRY * (1 << tries.count),
                            };
                            due.push(tries.next);
                        }
                        Err(Unserved::UnknownStep) => client.answer(&JobAnswer::Error(NO_JOB.into())),
                        Err(Unserved::Until(turn)) => {
                            tries.next = turn;
                            due.push(turn);
                        }
                        Err(Unserved::Refused(why)) => client.answer(&JobAnswer::Error(why)),
                    }
                    *until = *until + SHARE * os::thread_time().saturating_sub(began);
                }
                State::Waiting(_) | State::Holding { .. } | State::Done => {}
            }
        }
        due.extend(self.requests.answer(&mut self.clients, os::now()));
        self.clients.retain(|client| !matches!(client.state, State::Done));
        due.into_iter().min()
    }

    /// Waits for anything to come, at most until `next`, and takes it in.
    fn wait(&mut self, next: Option<Moment>) {
        let (now, PublicSockets { marks, refresh }) = (os::now(), &self.sockets);
        let wanted = |is_wanted| if is_wanted { PollFlags::POLLIN } else { PollFlags::empty() };
        let mut sources = vec![
            PollFd::new(marks.as_fd(), wanted(self.paused[0] <= now)),
            PollFd::new(refresh.as_fd(), wanted(self.paused[1] <= now)),
            PollFd::new(self.shared.public_waker.as_fd(), PollFlags::POLLIN),
        ];
        sources.extend(
            self.clients
                .iter()
                .filter_map(|client| Some(PollFd::new(client.stream.as_fd(), client.interest()?))),
        );
        let next = self.paused.into_iter().filter(|&until| until > now).chain(next).min();
        let _ = nix::poll::poll(&mut sources, next.map_or(PollTimeout::NONE, os::timeout_until));
        let is_ready = Vec::from_iter(sources.iter().map(|source| source.any() == Some(true)));

        let polled = self.clients.iter_mut().filter(|client| client.interest().is_some());
        polled
            .zip(&is_ready[3..])
            .filter(|(_, is_ready)| **is_ready)
            .for_each(|(client, _)| client.receive());
        if is_ready[0] && clients::accept(marks, &mut self.clients, os::now()).is_err() {
            self.paused[0] = os::now() + PAUSE;
        }
        if is_ready[1] {
            // One reading serves all who have asked.
            (0..LONGEST_QUEUE).take_while(|_| refresh.recv(&mut []).is_ok()).for_each(drop);
            self.requests.refresh();
            self.paused[1] = os::now() + PAUSE;
        }
        if is_ready[2] {
            let _ = self.shared.public_waker.read();
        }
    }
}
