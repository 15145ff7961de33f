//! Puts back every limit of one state folder, through its sampler or without one.

use std::collections::BTreeMap;
use std::io;
use std::sync::mpsc;
use std::time::Duration;

use sjoule_energy::limits::{self, Limiter, Policy};

use super::messages::{Asker, LimitRequest};
use super::{Control, file};
use crate::gpu::nvml;
use crate::meter::Hardware;
use crate::os;
use crate::state::dir::{LOCK, OpenDir, STEPS_SOCKET};
use crate::state::protocol;

/// A starting sampler holds the lock before it listens.
const RETRY: Duration = Duration::from_millis(50);

/// Returns a line for each limit that could not be put back.
pub fn restore_all(hardware: &Hardware, dir: &OpenDir) -> io::Result<Vec<String>> {
    let until = os::now() + limits::LONGEST_WAIT;
    loop {
        if let Some(_lock) = dir.try_lock(LOCK)? {
            return restore_here(hardware, dir);
        }
        let request = LimitRequest { asker: Asker::Administrator, ..LimitRequest::default() };
        match protocol::connect(dir, STEPS_SOCKET).and_then(|socket| request.ask(&socket, until)) {
            Ok(lines) => return Ok(lines),
            Err(error) if os::now() < until && error.kind() != io::ErrorKind::Unsupported => {
                std::thread::sleep(RETRY)
            }
            Err(error) => {
                return Err(io::Error::other(format!(
                    "slurmd does not restore them: {error}; stop it first"
                )));
            }
        }
    }
}

fn restore_here(hardware: &Hardware, dir: &OpenDir) -> io::Result<Vec<String>> {
    let (stored, is_complete) = file::load(dir).map_err(io::Error::other)?;
    if !is_complete {
        return Err(io::Error::other("a later release of sjoule has saved them; use that release"));
    }
    let mut limiter = Limiter::resume(stored, Policy::default(), os::now());
    let (gpus, until) = (limiter.restore_all(), os::now() + nvml::START_TIMEOUT);
    let (mut controls, (sender, answers)) = (BTreeMap::new(), mpsc::channel());
    let unrestored = loop {
        let now = os::now();
        for call in limiter.calls(now) {
            let mut control = controls.remove(&call.gpu).unwrap_or_else(|| Control::new(call.gpu));
            let (hardware, sender) = (hardware.clone(), sender.clone());
            os::spawn("limits", move || drop(sender.send((control.call(&hardware, call.write), control))))?;
        }
        if let Some(unrestored) = limiter.unrestored(&gpus, now >= until, now) {
            break unrestored;
        }
        let next = limiter.next_change(now).map_or(until, |next| next.min(until));
        if let Ok((answer, control)) = answers.recv_timeout(next.since(now)) {
            limiter.answer(control.gpu, answer, os::now());
            controls.insert(control.gpu, control);
        }
    };
    let saved = file::save(dir, limiter.stored())
        .err()
        .map(|error| format!("cannot note what was restored: {error}"));
    Ok(unrestored.iter().map(ToString::to_string).chain(saved).collect())
}
