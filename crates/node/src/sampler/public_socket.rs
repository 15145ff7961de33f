//! The socket on which any user may ask for a fresh reading.
//!
//! It has a thread to itself, because a sender can make a read block: a datagram may carry a descriptor
//! whose close lingers. That must stall nothing but other users' requests.

use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixDatagram;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::{Message, Shared};
use crate::os::{self, Thread};

/// Users other than root can cause one reading in this time.
const PAUSE: Duration = Duration::from_secs(1);
/// No socket queues more datagrams than this, unless someone keeps refilling it.
const LONGEST_QUEUE: usize = 1024;
const TIME_TO_STOP: Duration = Duration::from_millis(100);

pub struct PublicSocket {
    /// The thread owns it, since closing it can block in the same way.
    socket: Weak<UnixDatagram>,
    stop: Option<mpsc::Sender<()>>,
    thread: Thread,
}

impl PublicSocket {
    pub fn serve(socket: UnixDatagram, shared: Arc<Shared>) -> io::Result<Self> {
        let (socket, (stop, stopped)) = (Arc::new(socket), mpsc::channel());
        let weak = Arc::downgrade(&socket);
        let thread = os::spawn("public", move || {
            while socket.recv(&mut []).is_ok() && stopped.try_recv() == Err(mpsc::TryRecvError::Empty) {
                // One reading serves all who have asked.
                let _ = socket.set_nonblocking(true);
                (0..LONGEST_QUEUE).take_while(|_| socket.recv(&mut []).is_ok()).for_each(drop);
                let _ = socket.set_nonblocking(false);
                shared.send(Message::ReadingWanted);
                if stopped.recv_timeout(PAUSE) != Err(RecvTimeoutError::Timeout) {
                    break;
                }
            }
        })?;
        Ok(Self { socket: weak, stop: Some(stop), thread })
    }
}

impl Drop for PublicSocket {
    fn drop(&mut self) {
        self.stop = None;
        let _ = self.socket.upgrade().map(|socket| socket.shutdown(Shutdown::Read));
        self.thread.wait(TIME_TO_STOP);
    }
}
