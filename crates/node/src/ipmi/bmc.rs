//! The node's BMC: single requests for readings, and requests with retries for probes.

use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use sjoule_energy::Moment;

use super::driver::{Driver, Transport, USUAL_DEVICES, Wait};
use super::timeouts::Timeouts;
use super::{Error, Request, field};
use crate::os;

/// Lenovo's own tools try a timed-out request three times, this far apart.
const TRIES: usize = 3;
const PAUSE: Duration = Duration::from_millis(100);
/// A refusal that takes this long is believed at once.
const SLOW: Duration = Duration::from_secs(1);
/// The driver itself gives these codes for a BMC that did not answer.
const NO_ANSWER: [u8; 2] = [0xC3, 0xFF];

pub struct Bmc {
    transport: Mutex<Box<dyn Transport>>,
    /// `EnergyIPMITimeout`.
    limit: Duration,
    timeouts: Mutex<Timeouts>,
    /// The time of the last reply, if that was a success or a refusal.
    answered_at: Mutex<Option<Moment>>,
}

impl Bmc {
    /// The BMC behind `device`, or behind the usual one. Nothing is opened yet.
    pub fn new(device: Option<PathBuf>, limit: Duration) -> Self {
        let paths = device.map_or_else(|| USUAL_DEVICES.map(PathBuf::from).into(), |path| vec![path]);
        Self { limit, ..Self::over(Driver::new(paths)) }
    }

    pub fn over(transport: impl Transport + 'static) -> Self {
        let transport = Mutex::new(Box::new(transport) as Box<dyn Transport>);
        Self {
            transport,
            limit: Duration::from_secs(10),
            timeouts: Mutex::default(),
            answered_at: Mutex::default(),
        }
    }

    /// The reply's data, after a completion code of 0.
    pub fn ask(&self, request: &Request) -> Result<Vec<u8>, Error> {
        self.exchange(&mut **self.transport.lock(), request, self.limit)
    }

    /// Like [`ask`](Self::ask), but it asks again after a bad reply. Use it in a series of requests,
    /// where one failure would waste the others.
    pub fn ask_with_retries<T>(
        &self,
        request: &Request,
        mut decode: impl FnMut(&[u8]) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.retry(|left| decode(&self.exchange(&mut **self.transport.lock(), request, left)?))
    }

    /// Like [`ask_with_retries`](Self::ask_with_retries), for a request that the BMC may not know and may never answer. It
    /// waits on a descriptor of its own, so that the meter that works is not held up.
    pub fn probe<T>(
        &self,
        request: &Request,
        decode: impl Fn(&[u8]) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut own = self.transport.lock().duplicate();
        let mut exchange = |request: &Request, left| match &mut own {
            Some(transport) => self.exchange(&mut **transport, request, left),
            None => self.exchange(&mut **self.transport.lock(), request, left),
        };
        let (began, mut ignored) = (os::now(), 0);
        self.retry(|left| {
            let asked = os::now();
            let reply = exchange(request, left);
            let took = os::now().since(asked);
            let is_silence = matches!(reply, Err(Error::Timeout(_)))
                || (matches!(reply, Err(Error::Code(code)) if NO_ANSWER.contains(&code)) && took >= SLOW);
            // If the BMC answers another command meanwhile, it works and ignores this one.
            if is_silence && request.target.bridge.is_none() {
                ignored += usize::from(exchange(&device_id_request(), left.saturating_sub(took)).is_ok());
                if ignored == TRIES || (ignored > 1 && os::now().since(began) > self.limit / 2) {
                    return Err(Error::Ignored);
                }
            }
            decode(&reply?)
        })
    }

    /// Checks that the BMC answers, and that its maker's IANA number is in `makers`, unless that is empty.
    pub fn identify(&self, makers: &[u32]) -> Result<(), Error> {
        // If it has just answered the probe before, save the request: a BMC can be slow.
        if makers.is_empty() && self.answered_at.lock().is_some_and(|at| os::now().since(at) < PAUSE) {
            return Ok(());
        }
        self.ask_with_retries(&device_id_request(), |reply| {
            let [low, middle, high] = field(reply, 6)?;
            let maker = u32::from_le_bytes([low, middle, high & 0x0F, 0]);
            if makers.is_empty() || makers.contains(&maker) { Ok(()) } else { Err(Error::OtherMaker(maker)) }
        })
    }

    pub fn close(&self) {
        self.transport.lock().close();
    }

    /// Repeats `attempt`, which is given the time that is left, until it succeeds or its error is certain.
    fn retry<T>(&self, mut attempt: impl FnMut(Duration) -> Result<T, Error>) -> Result<T, Error> {
        let (deadline, mut errors) = (os::now() + self.limit, Vec::<Error>::new());
        while errors.is_empty() || (errors.len() < TRIES && os::now() + PAUSE < deadline) {
            let asked = os::now();
            let error = match attempt(deadline.since(asked)) {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            let is_certain = match error {
                Error::NoDevice(_) | Error::Open { .. } | Error::Ignored => true,
                Error::Timeout(_) | Error::Driver(_) | Error::Damaged => false,
                _ if error.is_temporary() => {
                    thread::sleep(PAUSE);
                    false
                }
                _ if error.is_refusal() && os::now().since(asked) >= SLOW => true,
                _ => errors.iter().any(|earlier| earlier.to_string() == error.to_string()),
            };
            if is_certain {
                return Err(error);
            }
            errors.push(error);
        }
        // Prefer an error that makes the caller try again later.
        Err(errors.swap_remove(errors.iter().position(|error| !error.is_reply()).unwrap_or(0)))
    }

    fn exchange(
        &self,
        over: &mut dyn Transport,
        request: &Request,
        limit: Duration,
    ) -> Result<Vec<u8>, Error> {
        let (bridge, asked) = (request.target.bridge, os::now());
        let usual = self.timeouts.lock().wait(bridge, asked).filter(|_| !limit.is_zero());
        over.set_wait(Wait::new(usual.ok_or(Error::Unanswered)?, limit));
        let reply = over.exchange(request);
        match &reply {
            Err(Error::Timeout(_)) => self.timeouts.lock().timed_out(bridge, os::now()),
            Ok((code, _)) if *code == 0 || (bridge.is_none() && !NO_ANSWER.contains(code)) => {
                self.timeouts.lock().answered(bridge, os::now().since(asked));
            }
            _ => {}
        }
        let reply = reply.and_then(|(code, data)| if code == 0 { Ok(data) } else { Err(Error::Code(code)) });
        *self.answered_at.lock() = reply.as_ref().err().is_none_or(Error::is_refusal).then(os::now);
        reply
    }
}

fn device_id_request() -> Request {
    Request::new(0x06, 0x01, &[])
}
