//! Writes a node's records. Lines go to a spool in the state folder, and a thread of their own takes
//! them from there to the shared folder, which may be slow, full, read-only or not yet mounted.

mod folder;
mod spool;
#[cfg(test)]
mod tests;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sjoule_energy::Period;

use self::folder::DayFile;
use self::spool::Spool;
use crate::os::{self, Thread};
use crate::state::StateDir;

const RETRY: Duration = Duration::from_secs(30);
/// How long slurmd's exit waits for the last lines. Those that are late stay in the spool.
const TIME_TO_STOP: Duration = Duration::from_millis(250);

/// Dropping it writes what is still spooled, and takes at most [`TIME_TO_STOP`].
pub struct Recorder {
    shared: Arc<Shared>,
    waker: Option<SyncSender<()>>,
    thread: Thread,
}

struct Shared {
    folder: PathBuf,
    node: String,
    retry: Duration,
    spool: Mutex<Spool>,
    /// When the attempt that is under way began.
    writing_since: Mutex<Option<Instant>>,
    /// Whether an error has been logged since the last success.
    is_failing: AtomicBool,
    /// Set when the recorder is dropped. A thread that was stuck must then write nothing, because the next
    /// recorder may have written the same lines.
    is_abandoned: AtomicBool,
}

impl Recorder {
    /// Starts to write into `folder`, first what an earlier slurmd left in the spool. The node's name is
    /// that of its state folder. The caller must hold that folder's lock.
    pub fn start(folder: PathBuf, state: StateDir) -> io::Result<Self> {
        Self::retrying_after(RETRY, folder, state)
    }

    fn retrying_after(retry: Duration, folder: PathBuf, state: StateDir) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            folder,
            node: state.path().file_name().unwrap_or_default().to_string_lossy().into(),
            retry,
            spool: Spool::load(state).into(),
            writing_since: None.into(),
            is_failing: false.into(),
            is_abandoned: false.into(),
        });
        let ((waker, wakes), for_thread) = (mpsc::sync_channel(1), Arc::clone(&shared));
        let thread = os::spawn("records", move || for_thread.run(&wakes))?;
        Ok(Self { shared, waker: Some(waker), thread })
    }

    /// Spools `period`, unless it was given before. Periods must come in order.
    ///
    /// An error means that the state folder cannot be written. The line is then kept in memory and is still
    /// recorded, unless slurmd dies first. Giving the period again tries the state folder again.
    pub fn append(&self, period: &Period) -> io::Result<()> {
        let saved = self.shared.spool.lock().push(period, &self.shared.node);
        if self.shared.writing_since.lock().is_some_and(|since| since.elapsed() > self.shared.retry) {
            self.shared.report(Err(io::Error::other("its file system does not answer")));
        }
        let _ = self.waker.as_ref().map(|waker| waker.try_send(()));
        saved
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.waker = None;
        self.thread.wait(TIME_TO_STOP);
        self.shared.is_abandoned.store(true, Ordering::SeqCst);
    }
}

impl Shared {
    fn run(&self, wakes: &Receiver<()>) {
        loop {
            *self.writing_since.lock() = Some(Instant::now());
            let written = self.write_spooled();
            *self.writing_since.lock() = None;
            let timeout = if written.is_ok() { Duration::MAX } else { self.retry };
            if !matches!(written, Ok(false)) && !self.is_abandoned.load(Ordering::SeqCst) {
                self.report(written.map(drop));
            }
            if wakes.recv_timeout(timeout) == Err(RecvTimeoutError::Disconnected) {
                break;
            }
        }
    }

    /// Whether there was anything to write.
    fn write_spooled(&self) -> io::Result<bool> {
        let go_on = || match self.is_abandoned.load(Ordering::SeqCst) {
            true => Err(io::Error::from(io::ErrorKind::Interrupted)),
            false => Ok(()),
        };
        let mut is_any = false;
        while let Some(batch) = self.next_batch() {
            if let Some(day) = batch.day {
                let file = DayFile::open(&self.folder, day, &self.node)?;
                let (offset, missing) = file.missing_part(&batch.lines)?;
                go_on()?;
                file.write(offset, &missing)?;
                is_any = true;
            }
            go_on()?;
            self.spool.lock().remove(&batch);
        }
        Ok(is_any)
    }

    /// A function of its own, so that the lock is free while the shared folder is written.
    fn next_batch(&self) -> Option<spool::Batch> {
        self.spool.lock().next_batch()
    }

    /// Logs a change between working and failing.
    fn report(&self, result: io::Result<()>) {
        let folder = self.folder.display();
        match (self.is_failing.swap(result.is_err(), Ordering::SeqCst), result) {
            (false, Err(error)) => log::error!(
                "cannot write the records in {folder}: {error}; check EnergyRecordDir and its file system. \
                 Up to {} MiB of records wait in the state folder, and it is tried again every {} s",
                spool::LIMIT >> 20,
                self.retry.as_secs()
            ),
            (true, Ok(())) => log::info!("the records are written in {folder} again"),
            _ => {}
        }
    }
}
