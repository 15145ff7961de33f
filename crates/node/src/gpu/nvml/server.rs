//! The child's work. Each subject has a thread, so a call that is stuck on one GPU delays no other.

use std::ffi::CString;
use std::io;
use std::os::unix::net::UnixStream;

use borsh::BorshSerialize;
use nix::sys::prctl;
use nvml_wrapper::Nvml;
use parking_lot::Mutex;

use super::protocol::{Answer, Failure, PROCESS_NAME, Request, Subject};
use super::{describe, limit, measure, orphans, sockets};
use crate::os;

/// Starts a thread for each socket that comes over the control socket, which is the standard input. This thread
/// never calls NVML, so it always notices when the parent closes that.
pub fn serve() -> io::Result<()> {
    loop {
        let (subject, socket) = sockets::accept(io::stdin())?;
        // It ends when the parent closes the socket, and then the whole process is about to end.
        os::spawn("nvml", move || _ = answer_all(subject, &socket))?;
    }
}

fn answer_all(subject: Subject, socket: &UnixStream) -> io::Result<()> {
    let name_in_calls = CString::new(orphans::thread_name(subject))?;
    let mut gpu = measure::Gpu::default();
    loop {
        let request = sockets::receive(socket)?;
        let _ = prctl::set_name(&name_in_calls);
        let answer = os::catch_panic(|| answer(subject.unwrap_or_default(), &mut gpu, request))
            .unwrap_or_else(|message| Err(Failure::new(message, None)));
        let _ = prctl::set_name(PROCESS_NAME);
        sockets::send(socket, &answer)?;
    }
}

fn answer(index: u32, gpu: &mut measure::Gpu, request: Request) -> Answer {
    fn encode(value: impl BorshSerialize) -> Answer {
        borsh::to_vec(&value).map_err(|error| Failure::new(error.to_string(), None))
    }
    let library = library()?;
    match request {
        Request::Driver => encode(describe::driver(library)?),
        Request::Measure(options) => encode(gpu.measure(library, index, options)?),
        Request::Identify => encode(describe::identity(library, index)?),
        Request::Describe => encode(describe::in_full(library, index)?),
        Request::Peers(others) => encode(describe::peers(library, index, &others)?),
        Request::Limit(call) => encode(limit::call(library, index, call)?),
    }
}

/// Loads and starts `libnvidia-ml.so.1`, once. It is never shut down: the end of the process frees the driver.
fn library() -> Result<&'static Nvml, Failure> {
    static LIBRARY: Mutex<Option<&'static Nvml>> = Mutex::new(None);
    let mut library = LIBRARY.lock();
    match *library {
        Some(started) => Ok(started),
        None => Ok(library.insert(Box::leak(Box::new(Nvml::init()?)))),
    }
}
