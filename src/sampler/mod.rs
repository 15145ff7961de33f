//! The sampler, which reads the meters into the ledger and publishes it, and the steps' way to it.
//!
//! ```text
//! launcher ─starts─▶ poller ◀─readings── workers
//!                      │ ▲
//!       ledger, summary│ │steps.sock, refresh.sock
//!                      ▼ │
//!               each step's StepMeter, and the tool
//! ```
#![forbid(unsafe_code)]

mod connections;
mod launcher;
mod log_throttle;
mod meters;
mod poller;
mod public_socket;
mod publisher;
mod read_task;
mod schedule;
mod selection_log;
mod shares;
mod state_files;
mod worker_pool;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use nix::sys::eventfd::{EfdFlags, EventFd};
use parking_lot::{Condvar, Mutex};

#[cfg(feature = "cli")]
pub use self::schedule::{BACKGROUND, OVERDUE};
use crate::config::Settings;
use crate::energy::Ledger;
use crate::meter::Hardware;
use crate::os;
use crate::state::StateDir;
use crate::state::protocol::{Request, SamplerClient, WaitBudget};

/// `fini` must return within a second, whatever a thread is stuck in.
const TIME_TO_STOP: Duration = Duration::from_millis(700);

/// A running sampler. Dropping it stops it.
pub struct Sampler {
    shared: Arc<Shared>,
    launcher: os::Thread,
    link: Option<SamplerClient>,
    patience: WaitBudget,
}

/// What the sampler's threads and their host have in common.
struct Shared {
    /// Never held across I/O, logging or a call into Slurm.
    ledger: Mutex<Ledger>,
    /// Wakes the poller.
    waker: EventFd,
    /// Connections from within this process, for the poller to take up.
    arrivals: Mutex<Vec<OwnedFd>>,
    /// Whether some user has asked for a reading.
    reading_wanted: AtomicBool,
    /// Whether every meter that could lead has had its first try.
    probed: AtomicBool,
    stopping: Mutex<bool>,
    stop: Condvar,
}

impl Shared {
    fn new(settings: &Settings) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Shared {
            ledger: Mutex::new(Ledger::new(settings.rules())),
            waker: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?,
            arrivals: Mutex::default(),
            reading_wanted: AtomicBool::new(false),
            probed: AtomicBool::new(false),
            stopping: Mutex::new(false),
            stop: Condvar::new(),
        }))
    }

    fn wake(&self) {
        // It fails only if it has been rung 2⁶⁴ times unheard.
        let _ = self.waker.write(1);
    }

    fn want_reading(&self) {
        self.reading_wanted.store(true, Ordering::Release);
        self.wake();
    }

    fn is_stopping(&self) -> bool {
        *self.stopping.lock()
    }

    /// False if the sleep was cut short because the sampler is to stop.
    fn sleep(&self, time: Duration) -> bool {
        let mut stopping = self.stopping.lock();
        self.stop.wait_while_for(&mut stopping, |stopping| !*stopping, time);
        !*stopping
    }
}

impl Sampler {
    /// Returns at once: probing goes on in the background. Without a `folder`, nothing is published.
    pub fn start(hardware: Hardware, folder: Option<StateDir>) -> io::Result<Self> {
        let shared = Shared::new(&hardware.settings)?;

        let launcher = os::spawn("launcher", {
            let shared = shared.clone();
            move || launcher::run(&shared, &hardware, folder.as_ref())
        })?;
        Ok(Self { shared, launcher, link: None, patience: WaitBudget::default() })
    }

    /// Looks at the ledger. `read` runs under its mutex, so it must do nothing else.
    pub fn read<T>(&self, read: impl FnOnce(&Ledger) -> T) -> T {
        read(&self.shared.ledger.lock())
    }

    /// Has the meters read now, and waits for them as long as Slurm may be kept waiting.
    pub fn refresh(&mut self) {
        let request = Request::fresh(None, os::now());
        let until = self.patience.begin(request.at);
        let link = self.link.take().map_or_else(|| self.connect(), Ok);
        self.link = link.and_then(|mut link| link.ask(&request, until).map(|_| link)).ok();
        self.patience.end(request.at, os::now());
    }

    /// Has the meters read now, and does not wait for them.
    #[cfg(any(feature = "cli", feature = "internals"))]
    pub fn request_reading(&self) {
        self.shared.want_reading();
    }

    /// Whether the choice of meter is made, if only in that there is none.
    #[cfg(any(feature = "cli", feature = "internals", test))]
    pub fn has_probed(&self) -> bool {
        self.shared.probed.load(Ordering::Acquire)
    }

    pub fn connect(&self) -> io::Result<SamplerClient> {
        let (link, other_end) = SamplerClient::pair()?;
        self.shared.arrivals.lock().push(other_end);
        self.shared.wake();
        Ok(link)
    }
}

impl Drop for Sampler {
    fn drop(&mut self) {
        *self.shared.stopping.lock() = true;
        self.shared.stop.notify_all();
        self.shared.wake();
        self.launcher.wait(TIME_TO_STOP);
    }
}

#[cfg(test)]
mod tests;
