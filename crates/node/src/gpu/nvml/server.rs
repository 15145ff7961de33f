//! The child's work. Each subject has a thread, so a call that is stuck on one GPU delays no other.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::CString;
use std::io::{self, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};

use borsh::{BorshDeserialize, BorshSerialize};
use nix::sys::prctl;
use nvml_wrapper::Nvml;
use parking_lot::Mutex;

use super::protocol::{Answer, Failure, Request, Subject};
use super::{describe, measure, orphans, spawn};
use crate::os;

/// Answers requests until the socket closes. This thread never calls NVML, so it always notices that.
pub fn serve(socket: UnixStream) -> io::Result<()> {
    let replies = Arc::new(Mutex::new(socket.try_clone()?));
    let mut requests = BufReader::new(socket);
    let mut workers = BTreeMap::new();
    while let Ok((subject, request)) = <(Subject, Request)>::deserialize_reader(&mut requests) {
        let worker = match workers.entry(subject) {
            Entry::Occupied(worker) => worker.into_mut(),
            Entry::Vacant(place) => place.insert(start_worker(subject, replies.clone())?),
        };
        worker.send(request).map_err(io::Error::other)?;
    }
    Ok(())
}

fn start_worker(subject: Subject, replies: Arc<Mutex<UnixStream>>) -> io::Result<mpsc::Sender<Request>> {
    let (sender, requests) = mpsc::channel();
    let name_in_calls = CString::new(orphans::thread_name(subject))?;
    os::spawn("nvml", move || {
        let mut gpu = measure::Gpu::default();
        for request in requests {
            let _ = prctl::set_name(&name_in_calls);
            let answer = os::catch_panic(|| answer(subject.unwrap_or_default(), &mut gpu, request))
                .unwrap_or_else(|message| Err(Failure::new(message, None)));
            let _ = prctl::set_name(spawn::NAME);
            // It fails only if the parent has gone, and then the process is about to end.
            let _ = borsh::to_vec(&(subject, answer)).and_then(|reply| replies.lock().write_all(&reply));
        }
    })?;
    Ok(sender)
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
