//! The node's BMC: one request at a time, over a device that is opened on demand.

use std::io;
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use ipmi_rs::connection::{
    self, Address, Channel, IpmiConnection, LogicalUnit, Message, NetFn, RequestTargetAddress,
};
use parking_lot::Mutex;

use super::{Error, Request, field};

/// Where udev puts the driver's first interface, depending on the distribution.
pub const USUAL_DEVICES: [&str; 3] = ["/dev/ipmi0", "/dev/ipmi/0", "/dev/ipmidev/0"];

/// Lenovo's own tools try a timed-out request three times, this far apart.
const TRIES: usize = 3;
const PAUSE: Duration = Duration::from_millis(100);

/// Carries a request to a BMC, and brings back the completion code and the data.
pub trait Transport: Send {
    fn exchange(&mut self, request: &Request) -> Result<(u8, Vec<u8>), Error>;

    /// Lets go of the device until the next request.
    fn close(&mut self) {}
}

pub struct Bmc(Mutex<Box<dyn Transport>>);

impl Bmc {
    /// The BMC behind `device`, or behind the usual one. Nothing is opened yet.
    pub fn new(device: Option<PathBuf>, timeout: Duration) -> Self {
        let paths = device.map_or_else(|| USUAL_DEVICES.map(PathBuf::from).into(), |path| vec![path]);
        Self::over(Driver { paths, timeout, file: None })
    }

    pub fn over(transport: impl Transport + 'static) -> Self {
        Self(Mutex::new(Box::new(transport)))
    }

    /// The reply's data, after a completion code of 0.
    pub fn ask(&self, request: &Request) -> Result<Vec<u8>, Error> {
        match self.0.lock().exchange(request)? {
            (0, data) => Ok(data),
            (code, _) => Err(Error::Code(code)),
        }
    }

    /// Like [`ask`](Self::ask), but tries again if the BMC promptly says that it is busy. For requests
    /// that come in a series, where one failure would waste the others.
    pub fn insist(&self, request: &Request) -> Result<Vec<u8>, Error> {
        for _ in 1..TRIES {
            let asked = crate::os::now();
            match self.ask(request) {
                Err(error)
                    if error.is_passing() && crate::os::now().since(asked) < Duration::from_secs(1) =>
                {
                    thread::sleep(PAUSE);
                }
                answer => return answer,
            }
        }
        self.ask(request)
    }

    /// The IANA number of the BMC's maker, from Get Device ID.
    pub fn maker(&self) -> Result<u32, Error> {
        let [low, middle, high] = field(&self.insist(&Request::new(0x06, 0x01, &[]))?, 6)?;
        Ok(u32::from_le_bytes([low, middle, high & 0x0F, 0]))
    }

    pub fn close(&self) {
        self.0.lock().close();
    }
}

struct Driver {
    paths: Vec<PathBuf>,
    timeout: Duration,
    file: Option<ipmi_rs::File>,
}

impl Driver {
    fn open(&self) -> Result<ipmi_rs::File, Error> {
        for path in &self.paths {
            match ipmi_rs::File::new(path, self.timeout) {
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
        // The file is put back only after a success. After a timeout its next reply would be the late
        // one, and after the driver was unbound it stays dead: both need a new descriptor.
        let mut file = self.file.take().map_or_else(|| self.open(), Ok)?;
        let response = file.send_recv(&mut connection::Request::new(message, target)).map_err(|error| {
            if error.kind() == io::ErrorKind::WouldBlock {
                Error::Timeout(self.timeout)
            } else {
                Error::Driver(error)
            }
        })?;
        self.file = Some(file);
        Ok((response.cc(), response.data().to_vec()))
    }

    fn close(&mut self) {
        self.file = None;
    }
}
