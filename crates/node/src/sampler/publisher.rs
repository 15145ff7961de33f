//! The thread that does all of the sampler's work on files, so that a disk that stalls holds up no step.
//!
//! It publishes the ledger, saves the power limits, hands closed periods to the recorder, finds the steps that began
//! before this sampler, and makes the state folder anew if it is damaged.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout};
use nix::sys::eventfd::EventFd;
use parking_lot::Mutex;
use sjoule_energy::{Moment, StepId};

use super::limits_store::LimitsStore;
use super::public::PublicServer;
use super::state_files::{OpenError, Sockets, StateFiles};
use super::{Message, Shared};
use crate::jobs::tree;
use crate::meter::Hardware;
use crate::os;
use crate::records::Recorder;
use crate::state::{StateDir, envelope, format1, step_file};

/// Whoever is removing the folder gets this long to finish before it is made anew.
const REPAIR_DELAY: Duration = Duration::from_millis(200);
const REOPEN: Duration = Duration::from_secs(30);
/// The end of a step that has no connection to this sampler is found by checking its file or its process this often.
const CHECK_STEPS: Duration = Duration::from_secs(1);
/// The recorder takes up to 250 ms of this.
const TIME_TO_STOP: Duration = Duration::from_millis(450);

/// Dropping it publishes once more, and releases the folder.
pub struct Publisher {
    orders: Arc<(Mutex<Orders>, EventFd)>,
    thread: os::Thread,
}

#[derive(Default)]
struct Orders {
    publish: bool,
    stop: bool,
    ended_steps: Vec<StepId>,
}

struct PublisherThread {
    shared: Arc<Shared>,
    dir: StateDir,
    recorder: Option<Recorder>,
    limits: LimitsStore,
    public: Option<PublicServer>,
    /// `None` while the folder cannot be used.
    files: Option<StateFiles>,
    /// Whether the trouble with the folder has been logged.
    has_complained: bool,
    inspect_at: Option<Moment>,
    /// The steps that have not connected yet, each with when it last asked an earlier sampler.
    unconnected: BTreeMap<StepId, Moment>,
    check_steps_at: Moment,
    /// The running steps of the first release, and the ledger that is kept for them.
    format1_steps: BTreeSet<StepId>,
    format1_ledger: Option<File>,
    ledger_bytes: Vec<u8>,
    summary_bytes: Vec<u8>,
}

impl Publisher {
    /// Loads the last sampler's ledger and finds the running steps, on the caller's thread, and then starts its own.
    pub fn start(
        dir: StateDir,
        mut opened: Result<(StateFiles, Sockets), OpenError>,
        hardware: &Hardware,
        shared: &Arc<Shared>,
    ) -> io::Result<Self> {
        let settings = &hardware.settings;
        if let Ok((files, _)) = &mut opened {
            let ledger = files.inherit(settings.rules(), os::now())?;
            *shared.ledger.lock() = ledger;
        }
        let mut worker = PublisherThread {
            shared: shared.clone(),
            recorder: settings
                .record_dir
                .clone()
                .map(|records| Recorder::start(records, dir.clone()))
                .transpose()?,
            dir,
            limits: LimitsStore::new(hardware, shared),
            public: None,
            files: None,
            has_complained: false,
            inspect_at: None,
            unconnected: BTreeMap::new(),
            check_steps_at: Moment::BOOT,
            format1_steps: BTreeSet::new(),
            format1_ledger: None,
            ledger_bytes: Vec::new(),
            summary_bytes: Vec::new(),
        };
        worker.take_over(opened);
        shared.ledger.lock().keep_periods(worker.recorder.is_some(), os::now());
        let orders = Arc::new((Mutex::default(), super::new_waker()?));
        let thread = os::spawn("publisher", {
            let orders = orders.clone();
            move || worker.run(&orders.0, &orders.1)
        })?;
        Ok(Self { orders, thread })
    }

    pub fn publish(&self) {
        self.orders.0.lock().publish = true;
        self.wake();
    }

    /// Has it save the power limits, if they have changed.
    pub fn wake(&self) {
        let _ = self.orders.1.write(1);
    }

    /// Notes that the step's file is to be removed after the next publication.
    pub fn note_end(&self, step: StepId) {
        self.orders.0.lock().ended_steps.push(step);
    }
}

impl Drop for Publisher {
    fn drop(&mut self) {
        self.orders.0.lock().stop = true;
        self.publish();
        self.thread.wait(TIME_TO_STOP);
    }
}

impl PublisherThread {
    fn run(mut self, orders: &Mutex<Orders>, waker: &EventFd) {
        if self.publish() {
            self.files.iter().for_each(|files| files.remove_inherited(!self.format1_steps.is_empty()));
        }
        loop {
            self.wait(waker);
            let (Orders { publish, stop, ended_steps }, now) =
                (std::mem::take(&mut *orders.lock()), os::now());
            let is_inspected = self.inspect_at.take_if(|&mut at| at <= now).is_some();
            if is_inspected && !self.files.as_ref().is_some_and(|files| files.is_intact(&self.dir)) {
                (self.public, self.files, self.format1_ledger) = (None, None, None);
                self.take_over(StateFiles::open(&self.dir));
            } else if let Some(files) = self.files.as_ref().filter(|_| is_inspected) {
                self.limits.take_over(&self.dir, &files.dir);
            }
            self.limits.save(self.files.as_ref().map(|files| &files.dir));
            if now >= self.check_steps_at {
                self.reap_ended_steps(now);
            }
            // No mark must be taken after the last publication.
            self.public.take_if(|_| stop);
            if publish || is_inspected {
                self.publish();
            }
            ended_steps.into_iter().for_each(|step| self.remove_step_file(step));
            if stop {
                return;
            }
        }
    }

    fn wait(&mut self, waker: &EventFd) {
        let changes = self.files.as_ref().and_then(|files| files.changes.as_ref());
        let sources = [waker.as_fd()].into_iter().chain(changes.map(AsFd::as_fd));
        let mut sources: Vec<_> = sources.map(|source| PollFd::new(source, PollFlags::POLLIN)).collect();
        let next = self
            .inspect_at
            .into_iter()
            .chain((!self.unconnected.is_empty()).then_some(self.check_steps_at))
            .min();
        let _ = nix::poll::poll(&mut sources, next.map_or(PollTimeout::NONE, os::timeout_until));
        let _ = waker.read();
        if sources.get(1).and_then(PollFd::any) == Some(true)
            && changes.is_some_and(|changes| changes.read_events().is_ok())
        {
            self.inspect_at = Some(os::now() + REPAIR_DELAY);
        }
    }

    fn take_over(&mut self, opened: Result<(StateFiles, Sockets), OpenError>) {
        match opened {
            Ok((files, Sockets { for_steps, public })) => {
                self.limits.take_over(&self.dir, &files.dir);
                self.shared.send(Message::Listeners(for_steps));
                self.find_steps(&files);
                self.public = PublicServer::start(public, self.shared.clone()).ok();
                self.files = Some(files);
            }
            Err(error) => {
                self.complain(&error, "each step reads the node's meter by itself, without GPUs or shares");
                self.inspect_at = Some(os::now() + REOPEN);
            }
        }
    }

    /// The sockets are bound before the steps' files are read, and a step makes its file before it connects, so
    /// every step is found one way or the other.
    fn find_steps(&mut self, files: &StateFiles) {
        let is_first = self.check_steps_at == Moment::BOOT;
        let mut running = Vec::new();
        for name in files.steps.names() {
            let found = step_file::read(&files.steps, &name);
            let info = found.as_ref().and_then(|found| found.info.clone());
            let is_known = info
                .as_ref()
                .is_some_and(|info| self.shared.ledger.lock().accounts.steps.contains_key(&info.id));
            match found.filter(|found| found.is_running) {
                Some(found) => running.extend(info.map(|info| (info, found.is_format1))),
                None if is_known => {}
                None => _ = files.steps.remove(&name),
            }
        }
        let mut ledger = self.shared.ledger.lock();
        let connected: BTreeSet<_> = ledger
            .steps()
            .map(|(id, _)| id)
            .filter(|id| !is_first && !self.unconnected.contains_key(id))
            .collect();
        for (info, is_format1) in running {
            self.shared.trace.open_account(&mut ledger, &info, info.known.1);
            self.format1_steps.extend(is_format1.then_some(info.id));
        }
        let steps = ledger.accounts.steps.iter().filter(|(id, _)| !connected.contains(id));
        self.unconnected = steps.map(|(&id, step)| (id, step.asked)).collect();
    }

    /// Closes the accounts of the steps that have ended without connecting to this sampler.
    fn reap_ended_steps(&mut self, now: Moment) {
        self.check_steps_at = now + CHECK_STEPS;
        let ledger = self.shared.ledger.lock();
        self.unconnected
            .retain(|id, asked| ledger.accounts.steps.get(id).is_some_and(|step| step.asked == *asked));
        drop(ledger);
        for (id, asked) in self.unconnected.clone() {
            let found =
                self.files.as_ref().and_then(|files| step_file::read(&files.steps, &step_file::name(id)));
            if !found.as_ref().map_or_else(
                || tree::has_run_since(Path::new("/"), id.pid, id.began),
                |found| found.is_running,
            ) {
                // Its file has the time of its last figure. A step of the first release takes its file with it.
                let ended = found.and_then(|found| found.info).map_or(now, |info| info.known.1.max(asked));
                self.shared.trace.close_account(&mut self.shared.ledger.lock(), id, ended);
                self.unconnected.remove(&id);
                self.remove_step_file(id);
                self.shared.send(Message::ReadingWanted);
            }
        }
    }

    fn remove_step_file(&mut self, step: StepId) {
        let Some(files) = &self.files else { return };
        let _ = files.steps.remove(&step_file::name(step));
        if self.format1_steps.remove(&step) && self.format1_steps.is_empty() {
            self.format1_ledger = None;
            let _ = files.dir.remove(format1::LEDGER);
        }
    }

    /// True if the ledger was written. Periods are recorded only after that, so that no crash can make two overlap.
    fn publish(&mut self) -> bool {
        let boot = envelope::boot_id();
        let ledger = self.shared.ledger.lock();
        envelope::encode_into(&mut self.ledger_bytes, &*ledger, boot);
        let (summary, periods) = (ledger.summary(os::now()), ledger.periods.clone());
        let for_format1 =
            (!self.format1_steps.is_empty()).then(|| format1::encode_ledger(&ledger, boot)).flatten();
        drop(ledger);
        envelope::encode_into(&mut self.summary_bytes, &summary.coarse(), boot);
        let written = self.files.as_ref().map(|files| files.publish(&self.ledger_bytes, &self.summary_bytes));
        if let Some((files, bytes)) = self.files.as_ref().zip(for_format1) {
            self.format1_ledger =
                self.format1_ledger.take().or_else(|| files.dir.writable(format1::LEDGER, 0o600).ok());
            self.format1_ledger.iter().for_each(|file| _ = file.write_all_at(&bytes, 0));
        }
        if let Some(recorder) = self.recorder.as_mut().filter(|_| !periods.is_empty()) {
            // If the state folder cannot take a line, the recorder still writes it from memory.
            periods.iter().for_each(|period| _ = recorder.append(period));
            self.shared.ledger.lock().periods.drain(..periods.len());
        }
        match written {
            Some(Ok(())) if std::mem::take(&mut self.has_complained) => {
                log::info!("the state folder can be written again")
            }
            Some(Ok(())) => {}
            Some(Err(error)) => {
                self.complain(&error.into(), "running steps are estimated across a restart of slurmd");
                return false;
            }
            None => return false,
        }
        true
    }

    fn complain(&mut self, cause: &OpenError, effect: &str) {
        if !std::mem::replace(&mut self.has_complained, true) {
            let path = self.dir.path().display();
            log::error!(
                "cannot use the state folder {path}: {cause}; mend it or set EnergyStateDir; until then {effect}"
            );
        }
    }
}
