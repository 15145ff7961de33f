//! The sampler, which runs in slurmd. It reads the meters into the ledger, answers the steps, and publishes.
//!
//! ```text
//! launcher ─starts─▶ poller ◀─readings, surveys, limits─▶ workers
//!                     │  ▲
//!                     │  ├─requests and replies─▶ each step
//!                     │  └─public ◀─marks─ users' processes
//!                     ▼
//!                  publisher ─▶ the state folder, the records
//! ```
//!
//! The poller never blocks: devices are left to the workers, and files to the publisher.
#![forbid(unsafe_code)]

mod connections;
mod cuts;
mod event_log;
mod gpu_access;
mod launcher;
mod limits;
mod limits_store;
mod meters;
mod period_timer;
mod poller;
mod public;
mod publisher;
mod read_task;
mod schedule;
mod selection_log;
mod state_files;
pub mod trace_queue;
mod tracers;
mod worker_pool;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use nix::sys::eventfd::{EfdFlags, EventFd};
use parking_lot::{Condvar, Mutex};
use sjoule_energy::limits::Limiter;
use sjoule_energy::{Ledger, Moment};

pub use self::event_log::EventLog;
pub use self::schedule::{BACKGROUND, OVERDUE};
pub use self::selection_log::SelectionLog;
use self::trace_queue::TraceQueue;
use crate::config::Settings;
use crate::meter::Hardware;
use crate::os;
use crate::state::StateDir;
use crate::state::protocol::Request;
use crate::step::{SamplerClient, WaitBudget};

/// `fini` must return within a second, whatever a thread is stuck in.
pub const TIME_TO_STOP: Duration = Duration::from_millis(700);

/// A running sampler. Dropping it stops it.
pub struct Sampler {
    shared: Arc<Shared>,
    launcher: os::Thread,
    client: Option<SamplerClient>,
    budget: WaitBudget,
}

/// What the sampler's threads and their host have in common.
struct Shared {
    /// Never held across I/O, logging or a call into Slurm.
    ledger: Mutex<Ledger>,
    /// The same holds for this one, and the two are never held together.
    limiter: Mutex<Limiter>,
    trace: TraceQueue,
    /// Wakes the poller.
    waker: EventFd,
    inbox: Mutex<Vec<Message>>,
    /// The latest mark for which the meters have been read, and what tells the thread of the public sockets so.
    read_for_marks: Mutex<Moment>,
    public_waker: EventFd,
    /// Whether each meter that could give the node's total has been tried once.
    probed: AtomicBool,
    stopping: Mutex<bool>,
    stop: Condvar,
}

/// What other threads tell the poller.
enum Message {
    /// A connection from within this process.
    Connection(OwnedFd),
    /// The sockets on which steps connect, in place of any earlier ones.
    Listeners(Vec<OwnedFd>),
    ReadingWanted,
    /// A job wants the counters read for this moment, and no cut.
    Mark(Moment),
}

impl Shared {
    fn new(settings: &Settings) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Shared {
            ledger: Mutex::new(Ledger::new(settings.rules())),
            limiter: Mutex::default(),
            trace: TraceQueue::default(),
            waker: new_waker()?,
            inbox: Mutex::default(),
            read_for_marks: Mutex::default(),
            public_waker: new_waker()?,
            probed: AtomicBool::new(false),
            stopping: Mutex::new(false),
            stop: Condvar::new(),
        }))
    }

    fn wake(&self) {
        // It fails only after 2⁶⁴ writes that nobody has read.
        let _ = self.waker.write(1);
    }

    fn wake_public(&self) {
        let _ = self.public_waker.write(1);
    }

    fn send(&self, message: Message) {
        self.inbox.lock().push(message);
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

fn new_waker() -> io::Result<EventFd> {
    Ok(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?)
}

impl Sampler {
    /// Returns at once: probing goes on in the background. Without `dir` it is the tool's own sampler, which
    /// publishes nothing, and reads the meters as if a step always ran.
    pub fn start(hardware: Hardware, dir: Option<StateDir>) -> io::Result<Self> {
        let shared = Shared::new(&hardware.settings)?;
        let launcher = os::spawn("launcher", {
            let shared = shared.clone();
            move || launcher::run(&shared, &hardware, dir.as_ref())
        })?;
        Ok(Self { shared, launcher, client: None, budget: WaitBudget::default() })
    }

    /// Looks at the ledger. `read` runs under the ledger's mutex, so it must not block.
    pub fn read<T>(&self, read: impl FnOnce(&Ledger) -> T) -> T {
        read(&self.shared.ledger.lock())
    }

    /// Asks for fresh readings, and waits for them as long as Slurm may be kept waiting.
    pub fn refresh(&mut self) {
        let request = Request::fresh(None, os::now());
        let until = self.budget.begin(request.at);
        let client = self.client.take().map_or_else(|| self.connect(), Ok);
        self.client = client.and_then(|mut client| client.ask(&request, until).map(|_| client)).ok();
        self.budget.end(request.at, os::now());
    }

    /// Asks for fresh readings, and does not wait for them.
    pub fn request_reading(&self) {
        self.shared.send(Message::ReadingWanted);
    }

    /// Whether the probes are over. They may have found no meter.
    pub fn has_probed(&self) -> bool {
        self.shared.probed.load(std::sync::atomic::Ordering::Acquire)
    }

    pub fn connect(&self) -> io::Result<SamplerClient> {
        let (client, other_end) = SamplerClient::pair()?;
        self.shared.send(Message::Connection(other_end));
        Ok(client)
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
