//! A step's connection to the sampler: the messages, and how long their sender may wait.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use borsh::{BorshDeserialize, BorshSerialize};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags};
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockType, UnixAddr};

use super::format::{self, Stored};
use crate::energy::{Moment, Statement, StepInfo};
use crate::os;

/// Slurm is kept waiting for less than 250 ms, for one call or for a burst of them.
const LONGEST_WAIT: Duration = Duration::from_millis(235);
/// The sampler answers with what it has this long before the step stops listening.
const TIME_TO_ANSWER: Duration = Duration::from_millis(15);
/// Calls that follow each other within this time are one burst.
const BURST: Duration = Duration::from_millis(250);

/// Room for a statement with as many components as a node can have.
const LARGEST_MESSAGE: usize = 8192;
const FLAGS: SockFlag = SockFlag::SOCK_CLOEXEC.union(SockFlag::SOCK_NONBLOCK);

/// Asks for the meters to be read, and for a statement once they have been.
#[derive(Clone, Debug, PartialEq, BorshSerialize, BorshDeserialize)]
pub struct Request {
    /// `None` asks only for the reading.
    pub info: Option<StepInfo>,
    /// The moment of which a fresh reading is wanted.
    pub at: Moment,
    /// When to answer even without one.
    pub deadline: Moment,
}

#[derive(Clone, Debug, PartialEq, BorshSerialize, BorshDeserialize)]
pub struct Reply {
    /// The `at` of its request.
    pub at: Moment,
    pub statement: Option<Statement>,
}

impl Stored for Request {
    const KIND: u8 = b'Q';
}

impl Stored for Reply {
    const KIND: u8 = b'R';
}

impl Request {
    pub fn fresh(info: Option<StepInfo>, at: Moment) -> Self {
        Self { info, at, deadline: at + (LONGEST_WAIT - TIME_TO_ANSWER) }
    }
}

pub fn socket() -> io::Result<OwnedFd> {
    Ok(socket::socket(AddressFamily::Unix, SockType::SeqPacket, FLAGS, None)?)
}

/// Never blocks. The connection itself shows that both ends are of one boot.
pub fn send(socket: &OwnedFd, message: &impl Stored) -> io::Result<()> {
    let bytes = format::encode(message, format::BootId::default());
    socket::send(socket.as_raw_fd(), &bytes, MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL)?;
    Ok(())
}

/// The next message, if one is waiting. An error means that the connection is over.
pub fn receive<T: Stored>(socket: &OwnedFd) -> io::Result<Option<T>> {
    let mut bytes = [0; LARGEST_MESSAGE];
    match socket::recv(socket.as_raw_fd(), &mut bytes, MsgFlags::MSG_DONTWAIT) {
        Err(Errno::EAGAIN | Errno::EINTR) => Ok(None),
        Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
        received => Ok(Some(format::decode(&bytes[..received?]).map_err(io::Error::other)?.0)),
    }
}

pub struct SamplerClient {
    socket: OwnedFd,
    /// The deadline of the first request since the last answer.
    owed: Option<Moment>,
    /// The latest moment for which an answer has come.
    answered: Option<Moment>,
    /// The newest statement that has come.
    pub statement: Option<Statement>,
}

impl SamplerClient {
    fn over(socket: OwnedFd) -> Self {
        Self { socket, owed: None, answered: None, statement: None }
    }

    pub fn connect(path: &Path) -> io::Result<Self> {
        let socket = socket()?;
        socket::connect(socket.as_raw_fd(), &UnixAddr::new(path)?)?;
        Ok(Self::over(socket))
    }

    /// A link within this process, and the sampler's end of it.
    pub fn pair() -> io::Result<(Self, OwnedFd)> {
        let (socket, other_end) = socket::socketpair(AddressFamily::Unix, SockType::SeqPacket, None, FLAGS)?;
        Ok((Self::over(socket), other_end))
    }

    /// Sends `request` and waits for its answer, at most `until`. True if that came.
    /// A sampler that still owes an answer, as when slurmd is stopped, is neither asked nor waited for.
    pub fn ask(&mut self, request: &Request, until: Moment) -> io::Result<bool> {
        self.collect()?;
        if self.owed.is_some_and(|deadline| os::now() > deadline + LONGEST_WAIT) {
            return Ok(false);
        }
        send(&self.socket, request)?;
        self.owed.get_or_insert(request.deadline);
        self.wait(request.at, until)
    }

    /// Waits for the answer to a request of `at` or later, at most `until`. True if that came.
    pub fn wait(&mut self, at: Moment, until: Moment) -> io::Result<bool> {
        while self.collect()? < Some(at) {
            if os::now() >= until {
                return Ok(false);
            }
            // Slurm's signals interrupt this, and the loop takes care of that.
            let _ = nix::poll::poll(
                &mut [PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)],
                os::timeout_until(until),
            );
        }
        Ok(true)
    }

    /// Takes the answers that have come, and returns the latest time that one is for.
    fn collect(&mut self) -> io::Result<Option<Moment>> {
        while let Some(reply) = receive::<Reply>(&self.socket)? {
            self.owed = None;
            self.statement = reply.statement.or(self.statement.take());
            self.answered = self.answered.max(Some(reply.at));
        }
        Ok(self.answered)
    }
}

/// The time that Slurm may still be kept waiting in this burst of calls. Each task's exit is a call.
#[derive(Debug, Default)]
pub struct WaitBudget {
    waited: Duration,
    last_call: Moment,
}

impl WaitBudget {
    /// Until when a call that begins `now` may wait.
    pub fn begin(&mut self, now: Moment) -> Moment {
        if now.since(self.last_call) > BURST {
            self.waited = Duration::ZERO;
        }
        now + LONGEST_WAIT.saturating_sub(self.waited)
    }

    pub fn end(&mut self, began: Moment, now: Moment) {
        self.waited += now.since(began);
        self.last_call = now;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::at;

    #[test]
    fn a_burst_of_calls_shares_one_wait_and_the_next_burst_has_its_own() {
        let mut patience = WaitBudget::default();
        assert_eq!(patience.begin(at(0.0)), at(0.235));
        patience.end(at(0.0), at(0.2));
        assert_eq!(patience.begin(at(0.3)), at(0.335));
        patience.end(at(0.3), at(0.335));
        assert_eq!(patience.begin(at(0.5)), at(0.5));
        patience.end(at(0.5), at(0.5));
        assert_eq!(patience.begin(at(1.0)), at(1.235));
    }

    #[test]
    fn a_sampler_that_owes_an_answer_is_not_asked_again() {
        let (mut link, sampler) = SamplerClient::pair().unwrap();
        let long_ago = Request::fresh(None, Moment::BOOT);
        assert!(!link.ask(&long_ago, Moment::BOOT).unwrap());
        assert!(!link.ask(&Request::fresh(None, os::now()), os::now() + Duration::from_secs(3600)).unwrap());
        assert_eq!(receive(&sampler).unwrap(), Some(long_ago));
        assert_eq!(receive::<Request>(&sampler).unwrap(), None);
    }
}
