//! Starts the polling thread, gives up on a start that takes too long, and tries again later.
//!
//! Giving up cancels the result, not the thread: `pthread_cancel` through Rust frames aborts the host.

use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use sjoule_energy::GpuPolicy;

use super::Shared;
use super::poller::Poller;
use super::publisher::Publisher;
use super::state_files::{OpenError, StateFiles};
use crate::meter::Hardware;
use crate::state::StateDir;
use crate::{gpu, os};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(30);

/// On reconfigure the old slurmd holds the lock until the new one is up, and then exits at once.
const LOCK_RETRY: Duration = Duration::from_millis(20);

/// Drivers get this long to load before an accelerator without a meter is reported.
const DRIVERS_LOADED: Duration = Duration::from_secs(10);

/// Whichever thread sets this first decides the attempt.
#[derive(PartialEq)]
enum Outcome {
    Started,
    Cancelled,
}

pub fn run(shared: &Arc<Shared>, hardware: &Hardware, dir: Option<&StateDir>) {
    let (mut pause, mut last_failure) = (FIRST_RETRY, String::new());
    while let Err(failure) = launch(shared, hardware, dir, &last_failure) {
        last_failure = failure;
        if !shared.sleep(pause) {
            return;
        }
        pause = (pause * 2).min(LONGEST_RETRY);
    }
}

/// Returns when the sampler is stopped, or with the reason why this attempt is over.
fn launch(
    shared: &Arc<Shared>,
    hardware: &Hardware,
    dir: Option<&StateDir>,
    last_failure: &str,
) -> Result<(), String> {
    let report = |failure: String| {
        if failure != last_failure {
            log::error!("{failure}; trying again in the background");
        }
        failure
    };
    let outcome = Arc::new(OnceLock::new());
    let (progress, started) = mpsc::channel();
    let mut thread = os::spawn("poller", {
        let (shared, hardware, dir, outcome) =
            (shared.clone(), hardware.clone(), dir.cloned(), outcome.clone());
        move || start(shared, hardware, dir, &outcome, &progress)
    })
    .map_err(|error| report(format!("cannot start the polling thread: {error}")))?;

    let late = started.recv_timeout(hardware.settings.timeout) == Err(mpsc::RecvTimeoutError::Timeout);
    let cancelled = (late && outcome.set(Outcome::Cancelled).is_ok()).then(|| {
        let place = dir.map_or_else(String::new, |dir| dir.path().display().to_string());
        report(format!(
            "the sampler did not start within {} s: another slurmd holds {place}, or its file system hangs",
            hardware.settings.timeout.as_secs()
        ))
    });
    if dir.is_some() && hardware.settings.gpus != GpuPolicy::Ignore && !thread.wait(DRIVERS_LOADED) {
        for found in gpu::unmetered(&hardware.root) {
            log::warn!("{found}; {}", found.remedy);
        }
    }
    // No second thread is started while this one is stuck.
    thread.wait(Duration::MAX);
    if shared.is_stopping() {
        Ok(())
    } else {
        Err(cancelled.unwrap_or_else(|| report("the polling thread ended".into())))
    }
}

fn start(
    shared: Arc<Shared>,
    hardware: Hardware,
    dir: Option<StateDir>,
    outcome: &OnceLock<Outcome>,
    progress: &mpsc::Sender<()>,
) {
    let files = loop {
        match dir.as_ref().map(StateFiles::open) {
            Some(Err(OpenError::Locked)) if outcome.get().is_none() && shared.sleep(LOCK_RETRY) => {}
            Some(Err(OpenError::Locked)) => return,
            files => break files,
        }
    };
    let publisher =
        dir.zip(files).map(|(dir, files)| Publisher::start(dir, files, &hardware, &shared)).transpose();
    if outcome.set(Outcome::Started).is_ok() {
        let _ = progress.send(());
        if let Err(error) = publisher.and_then(|publisher| Poller::new(shared, hardware, publisher)?.run()) {
            log::error!("the sampler cannot run: {error}");
        }
    }
}
