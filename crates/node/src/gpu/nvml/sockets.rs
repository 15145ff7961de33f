//! The sockets between this process and its NVML child.
//!
//! Each subject has a socket of its own, between the caller and the child's thread for that subject. So a call
//! wakes only those two threads. The parent passes each new socket to the child over the control socket.

use std::io::{self, BufReader, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use borsh::{BorshDeserialize, BorshSerialize};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{self, ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};

use super::protocol::{Answer, Request, Subject};
use crate::os;

/// Neither a full socket nor a closed one may block or kill the sender.
const SEND_FLAGS: MsgFlags = MsgFlags::MSG_DONTWAIT.union(MsgFlags::MSG_NOSIGNAL);

/// In the parent: makes the socket for `subject`, and passes its other end to the child. It never blocks.
pub fn connect(control: &UnixStream, subject: Subject) -> io::Result<UnixStream> {
    let (ours, theirs) = UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    send(&ours, &subject)?;
    let descriptors = [theirs.as_raw_fd()];
    let rights = [ControlMessage::ScmRights(&descriptors)];
    // If this fails, the other end is closed, and the first call reports why the child has gone.
    let _ = sendmsg::<()>(control.as_raw_fd(), &[IoSlice::new(&[0])], &rights, SEND_FLAGS, None);
    Ok(ours)
}

/// In the child: waits for the next socket. It fails once the parent has closed `control`.
#[allow(unsafe_code)]
pub fn accept(control: impl AsFd) -> io::Result<(Subject, UnixStream)> {
    let (mut byte, mut space) = ([0], nix::cmsg_space!(RawFd));
    let (control, mut data) = (control.as_fd().as_raw_fd(), [IoSliceMut::new(&mut byte)]);
    let message = recvmsg::<()>(control, &mut data, Some(&mut space), MsgFlags::MSG_CMSG_CLOEXEC)?;
    let descriptor = match message.cmsgs()?.next() {
        Some(ControlMessageOwned::ScmRights(descriptors)) => descriptors.first().copied(),
        _ => None,
    };
    let descriptor = descriptor.ok_or(io::ErrorKind::UnexpectedEof)?;
    // SAFETY: the kernel has just made this descriptor, and nothing else owns it.
    let socket = unsafe { UnixStream::from_raw_fd(descriptor) };
    Ok((Subject::deserialize_reader(&mut &socket)?, socket))
}

/// Sends `message` in one piece. The socket has room, because each side waits for the other's message.
pub fn send(socket: &UnixStream, message: &impl BorshSerialize) -> io::Result<()> {
    let bytes = borsh::to_vec(message)?;
    let length = socket::send(socket.as_raw_fd(), &bytes, SEND_FLAGS)?;
    if length == bytes.len() { Ok(()) } else { Err(io::ErrorKind::WriteZero.into()) }
}

/// In the child: waits for the next request.
pub fn receive(socket: &UnixStream) -> io::Result<Request> {
    // A thread that waits in `read` is also woken, for nothing, when the other end reads its answer.
    poll(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE)?;
    read(socket)
}

/// In the parent: the next answer, or `None` if none has come by `deadline`.
pub fn receive_by(socket: &UnixStream, deadline: Instant) -> io::Result<Option<Answer>> {
    is_readable_by(socket, deadline)?.then(|| read(socket)).transpose()
}

fn read<T: BorshDeserialize>(socket: &UnixStream) -> io::Result<T> {
    T::deserialize_reader(&mut BufReader::with_capacity(512, socket))
}

/// A socket that has been closed is readable too.
pub fn is_readable_by(socket: &UnixStream, deadline: Instant) -> io::Result<bool> {
    loop {
        let timeout = os::timeout_until(os::now() + deadline.saturating_duration_since(Instant::now()));
        match poll(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLIN)], timeout) {
            Err(Errno::EINTR) => {}
            ready => return Ok(ready? > 0),
        }
    }
}
