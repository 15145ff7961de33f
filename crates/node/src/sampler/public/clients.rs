//! The connections of users' processes. No user can hold more of them than another who needs one.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use nix::poll::PollFlags;
use nix::sys::socket::{self, sockopt};
use sjoule_energy::Moment;

use super::requests::Pending;
use super::trials::Trial;
use crate::jobs::caller::Caller;
use crate::state::job_messages::{JobAnswer, LONGEST_REQUEST};
use crate::state::protocol;

/// Each takes one of slurmd's descriptors.
pub const MOST_CLIENTS: usize = 128;
const TIME_TO_ASK: Duration = Duration::from_secs(2);

/// Dropping it hangs up.
pub struct Client {
    pub stream: UnixStream,
    pub caller: Caller,
    pub state: State,
}

pub enum State {
    /// With the start of its request, and the time by which the rest must come.
    Asking(Vec<u8>, Moment),
    /// With its whole request, and how often that has been tried.
    Queued(Vec<u8>, Tries),
    Waiting(Pending),
    /// It has its answer, and its trial lasts until it hangs up.
    Holding {
        _trial: Trial,
    },
    Done,
}

#[derive(Default)]
pub struct Tries {
    pub count: u32,
    pub next: Moment,
}

impl Client {
    /// What to poll its socket for, if it is polled. A hang-up is always reported.
    pub fn interest(&self) -> Option<PollFlags> {
        match self.state {
            State::Asking(..) => Some(PollFlags::POLLIN),
            State::Holding { .. } => Some(PollFlags::empty()),
            _ => None,
        }
    }

    /// Takes in what it has sent, or that it has hung up.
    pub fn receive(&mut self) {
        if let State::Holding { .. } = self.state {
            self.state = State::Done;
        }
        let State::Asking(request, _) = &mut self.state else { return };
        let room = LONGEST_REQUEST - request.len();
        // This ends without an error when the client has sent all, or the request has no more room.
        let read = (&self.stream).take(room as u64).read_to_end(request);
        if request.contains(&b'\n') || !read.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
            self.state = State::Queued(std::mem::take(request), Tries::default());
        }
    }

    /// Never blocks.
    pub fn answer(&mut self, answer: &JobAnswer) {
        let _ = protocol::send(&self.stream, &answer.encode());
        if let (State::Waiting(pending), JobAnswer::Ok(_)) =
            (std::mem::replace(&mut self.state, State::Done), answer)
        {
            if let Some(trial) = pending.into_trial() {
                let _ = self.stream.shutdown(Shutdown::Write);
                self.state = State::Holding { _trial: trial };
            }
        }
    }
}

impl Drop for Client {
    /// Unread data may carry descriptors. Closing those must not be left to a child that slurmd has just forked, which
    /// has a copy of this socket.
    fn drop(&mut self) {
        let _ = self.stream.shutdown(Shutdown::Both);
        let _ = io::copy(&mut &self.stream, &mut io::sink());
    }
}

/// Accepts the connections that wait, but not so many that `clients` go unserved.
pub fn accept(listener: &UnixListener, clients: &mut Vec<Client>, now: Moment) -> io::Result<()> {
    for _ in 0..MOST_CLIENTS / 2 {
        let stream = match listener.accept() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
            accepted => accepted?.0,
        };
        stream.set_nonblocking(true)?;
        let peer = socket::getsockopt(&stream, sockopt::PeerCredentials)?;
        let caller = Caller { pid: peer.pid() as u32, uid: peer.uid() };
        let mut client = Client { stream, caller, state: State::Asking(Vec::new(), now + TIME_TO_ASK) };
        client.receive();
        clients.push(client);
        if clients.len() > MOST_CLIENTS {
            make_room(clients);
        }
    }
    Ok(())
}

/// Refuses one client of the user who has the most: the oldest that has yet to ask, or else the newest.
fn make_room(clients: &mut Vec<Client>) {
    let mut counts = BTreeMap::<u32, usize>::new();
    clients.iter().for_each(|client| *counts.entry(client.caller.uid).or_default() += 1);
    let uid = counts.into_iter().max_by_key(|&(_, count)| count).map(|(uid, _)| uid);
    let is_theirs = |client: &Client| Some(client.caller.uid) == uid;
    let silent =
        clients.iter().position(|client| is_theirs(client) && matches!(client.state, State::Asking(..)));
    if let Some(place) = silent.or_else(|| clients.iter().rposition(is_theirs)) {
        clients.remove(place).answer(&JobAnswer::Error("this user has too many connections".into()));
    }
}
