//! The messages between a step and the sampler, and the sockets that carry them.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockType, UnixAddr, sockopt};
use sjoule_energy::{Moment, Statement, StepInfo};

use super::dir::OpenDir;
use super::envelope::{self, BootId, Stored};
use super::format1;
use crate::config::files::is_trusted_user;

/// Slurm is kept waiting for less than 250 ms, for one call or for a burst of them.
pub const LONGEST_WAIT: Duration = Duration::from_millis(230);
/// The sampler answers with what it has this long before the step stops listening.
const TIME_TO_ANSWER: Duration = Duration::from_millis(15);

const FLAGS: SockFlag = SockFlag::SOCK_CLOEXEC.union(SockFlag::SOCK_NONBLOCK);

/// The format in which a peer speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    One,
    Two,
}

/// Asks for the meters to be read, and for a statement once they have been.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Request {
    /// `None` asks only for the reading.
    pub info: Option<StepInfo>,
    /// The moment for which a fresh reading is wanted.
    pub at: Moment,
    /// When to answer even without one.
    pub deadline: Moment,
}

#[derive(Clone, Debug, Default, PartialEq)]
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

/// The answer to a message of a kind or a format that this release does not know. It holds no value.
pub fn unsupported() -> Vec<u8> {
    envelope::seal(b'U', 2, BootId::default(), &[])
}

impl Request {
    pub fn fresh(info: Option<StepInfo>, at: Moment) -> Self {
        Self { info, at, deadline: at + (LONGEST_WAIT - TIME_TO_ANSWER) }
    }

    pub fn encode(&self, format: Format) -> Vec<u8> {
        match format {
            Format::One => format1::encode_request(self),
            Format::Two => envelope::message(self),
        }
    }

    pub fn decode(bytes: &[u8]) -> Option<(Self, Format)> {
        let current = envelope::decode(bytes).map(|request| (request.value, Format::Two));
        current.or_else(|_| format1::decode_request(bytes).map(|request| (request, Format::One))).ok()
    }
}

impl Reply {
    pub fn encode(&self, format: Format) -> Vec<u8> {
        match format {
            Format::One => format1::encode_reply(self),
            Format::Two => envelope::message(self),
        }
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        envelope::decode(bytes).map(|reply| reply.value).or_else(|_| format1::decode_reply(bytes)).ok()
    }
}

pub fn socket() -> io::Result<OwnedFd> {
    Ok(socket::socket(AddressFamily::Unix, SockType::SeqPacket, FLAGS, None)?)
}

/// Connects to the socket `name` in `dir`, if root or this process's own user listens there.
pub fn connect(dir: &OpenDir, name: &str) -> io::Result<OwnedFd> {
    let socket = socket()?;
    socket::connect(socket.as_raw_fd(), &UnixAddr::new(&dir.path_of(name))?)?;
    has_trusted_peer(&socket).then_some(socket).ok_or_else(|| io::Error::other("another user listens there"))
}

pub fn socket_pair() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(socket::socketpair(AddressFamily::Unix, SockType::SeqPacket, None, FLAGS)?)
}

/// Whether root, or this process's own user, is at the other end.
pub fn has_trusted_peer(socket: &impl AsFd) -> bool {
    socket::getsockopt(socket, sockopt::PeerCredentials).is_ok_and(|peer| is_trusted_user(peer.uid()))
}

/// Never blocks.
pub fn send(socket: &impl AsRawFd, message: &[u8]) -> io::Result<()> {
    socket::send(socket.as_raw_fd(), message, MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL)?;
    Ok(())
}

/// The next message, of whatever size, if one is waiting. An error means that the connection is over.
pub fn receive(socket: &OwnedFd) -> io::Result<Option<Vec<u8>>> {
    let size_only = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_PEEK | MsgFlags::MSG_TRUNC;
    let mut message = match socket::recv(socket.as_raw_fd(), &mut [], size_only) {
        Err(Errno::EAGAIN | Errno::EINTR) => return Ok(None),
        Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
        size => vec![0; size?],
    };
    socket::recv(socket.as_raw_fd(), &mut message, MsgFlags::MSG_DONTWAIT)?;
    Ok(Some(message))
}
