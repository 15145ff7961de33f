//! The kernel's IPMI device, which is opened on demand.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use ipmi_rs::connection::{
    self, Address, Channel, IpmiConnection, LogicalUnit, Message, NetFn, RequestTargetAddress,
};
use sjoule_energy::Moment;

use super::{Error, Request};

/// Where udev puts the driver's first interface, depending on the distribution.
pub const USUAL_DEVICES: [&str; 3] = ["/dev/ipmi0", "/dev/ipmi/0", "/dev/ipmidev/0"];

/// ipmi-rs fixes its timeout when the device is opened, so a wait is made of polls of this length.
pub(super) const POLL: Duration = Duration::from_millis(50);

/// Carries a request to a BMC, and brings back the completion code and the data.
pub trait Transport: Send {
    fn exchange(&mut self, request: &Request) -> Result<(u8, Vec<u8>), Error>;

    /// Sets the wait for the next reply.
    fn set_wait(&mut self, _wait: Wait) {}

    /// A second connection to the same BMC. A request that waits on it does not delay those on this one.
    fn duplicate(&self) -> Option<Box<dyn Transport>> {
        None
    }

    /// Closes the device until the next request.
    fn close(&mut self) {}
}

impl<F: FnMut(&Request) -> Result<(u8, Vec<u8>), Error> + Send> Transport for F {
    fn exchange(&mut self, request: &Request) -> Result<(u8, Vec<u8>), Error> {
        self(request)
    }
}

/// How long to wait for a reply.
#[derive(Clone, Copy, Debug, Default)]
pub struct Wait {
    usual: Duration,
    /// Replaces `usual` when a late reply to an earlier request comes, which shows that the BMC is only slow.
    longest: Duration,
}

impl Wait {
    pub(super) fn new(usual: Duration, longest: Duration) -> Self {
        Self { usual: usual.min(longest), longest }
    }
}

pub(super) struct Driver {
    paths: Vec<PathBuf>,
    wait: Wait,
    file: Option<ipmi_rs::File>,
}

impl Driver {
    pub fn new(paths: Vec<PathBuf>) -> Self {
        Self { paths, wait: Wait::default(), file: None }
    }

    fn open(&self) -> Result<ipmi_rs::File, Error> {
        for path in &self.paths {
            match ipmi_rs::File::new(path, POLL) {
                Ok(file) => return Ok(file),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(source) => return Err(Error::Open { path: path.clone(), source }),
            }
        }
        Err(Error::NoDevice(self.paths.first().cloned().unwrap_or_default()))
    }
}

impl Transport for Driver {
    fn exchange(&mut self, request: &Request) -> Result<(u8, Vec<u8>), Error> {
        let lun = LogicalUnit::from_low_bits(request.target.lun);
        let target = match request.target.bridge {
            None => RequestTargetAddress::Bmc(lun),
            Some((address, channel)) => {
                let channel = Channel::new(channel).ok_or(Error::Nonsense("a reserved channel"))?;
                RequestTargetAddress::BmcOrIpmb(Address(address), channel, lun)
            }
        };
        let message = Message::new_request(NetFn::from(request.netfn), request.command, request.data.clone());
        let mut file = self.file.take().map_or_else(|| self.open(), Ok)?;
        file.send(&mut connection::Request::new(message, target)).map_err(Error::Driver)?;
        let outcome = await_reply(self.wait, || file.recv(), crate::os::now);
        // After a short wait the descriptor is kept, so that a late reply is seen. After any other failure
        // the next request gets a new one: a descriptor stays dead once its driver was unbound.
        if outcome.is_ok() || matches!(outcome, Err(Error::Timeout(waited)) if waited < self.wait.longest) {
            self.file = Some(file);
        }
        outcome.map(|response| (response.cc(), response.data().to_vec()))
    }

    fn set_wait(&mut self, wait: Wait) {
        self.wait = wait;
    }

    fn duplicate(&self) -> Option<Box<dyn Transport>> {
        Some(Box::new(Self::new(self.paths.clone())))
    }

    fn close(&mut self) {
        self.file = None;
    }
}

/// Calls `receive`, which blocks for at most [`POLL`], until it gives the reply or the wait is over.
pub(super) fn await_reply<T>(
    wait: Wait,
    mut receive: impl FnMut() -> io::Result<T>,
    now: impl Fn() -> Moment,
) -> Result<T, Error> {
    let (sent, mut timeout) = (now(), wait.usual);
    while now().since(sent) < timeout {
        match receive() {
            Ok(reply) => return Ok(reply),
            Err(error) => match error.kind() {
                io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted => {}
                // ipmi-rs has taken a reply to another request off the queue.
                io::ErrorKind::Other => timeout = wait.longest,
                _ => return Err(Error::Driver(error)),
            },
        }
    }
    Err(Error::Timeout(timeout))
}
