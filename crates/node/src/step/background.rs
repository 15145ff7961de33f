//! A step's background thread. It does all that touches the state folder, and watches for suspension and for the
//! loss of the sampler.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, SyncSender};
use std::time::Duration;

use nix::unistd::{geteuid, getuid};
use parking_lot::Mutex;
use sjoule_energy::{Moment, Pause};

use super::direct::DirectReader;
use super::{SamplerClient, Shared, SuspensionFlag};
use crate::meter::Hardware;
use crate::os;
use crate::state::dir::{OpenDir, STEPS_SOCKET};
use crate::state::step_file::StepFile;
use crate::state::{StateDir, protocol};

/// Slurm does not call the plugin when it suspends or resumes a step, so its flag is polled. A suspended step
/// does that more often: it disturbs no work of its own then, and its processes continue at once when it resumes.
const POLL_WHILE_RUNNING: Duration = Duration::from_millis(200);
const POLL_WHILE_SUSPENDED: Duration = Duration::from_millis(50);
/// How often the step checks that it has a sampler. It reads the meters itself only after two misses in a row, since
/// a reconfigure can cause one.
const CHECK_SAMPLER: Duration = Duration::from_secs(1);
/// No more than this many tasks wait for a thread that is stuck.
const LONGEST_QUEUE: usize = 4;
const TIME_TO_STOP: Duration = Duration::from_millis(100);
const WAIT_FOR_TURN: Duration = Duration::from_millis(2);

#[derive(Clone, Copy)]
pub enum Task {
    /// Connects to the sampler. If none runs, it reads the meters for `at` itself, and waits for them at most `until`.
    Connect { at: Moment, until: Moment },
    /// Takes a statement from the published ledger, which may be newer than the sampler's last answer.
    ReadPublished(Moment),
    /// Makes a connection for a question about power limits.
    ConnectForLimits,
    /// Brings the step's file up to date.
    Save,
}

pub struct Background {
    /// Each task comes with a sender, which is dropped when the task is done.
    tasks: Option<SyncSender<(Task, SyncSender<()>)>>,
    thread: os::Thread,
}

struct StepThread {
    shared: Arc<Mutex<Shared>>,
    hardware: Hardware,
    dir: StateDir,
    /// Exists only if the state folder is in memory, or while no sampler runs. A write to a disk can stall this
    /// thread, and slurmstepd's `seteuid` waits for every thread.
    file: Option<StepFile>,
    may_write: bool,
    direct: Option<Box<DirectReader>>,
    /// Whether the sampler has yet to hear of the step, or of its last suspension or resumption.
    has_news: bool,
    check_at: Moment,
    /// Whether the last check found no sampler.
    is_alone: bool,
}

impl Background {
    pub fn start(
        shared: Arc<Mutex<Shared>>,
        hardware: Hardware,
        dir: StateDir,
        is_suspended: Option<SuspensionFlag>,
    ) -> io::Result<Self> {
        let (tasks, queue) = mpsc::sync_channel(LONGEST_QUEUE);
        let mut worker = StepThread {
            shared,
            hardware,
            dir,
            file: None,
            may_write: false,
            direct: None,
            has_news: false,
            check_at: os::now() + CHECK_SAMPLER,
            is_alone: false,
        };
        let thread = os::spawn("step", move || {
            let mut period = POLL_WHILE_RUNNING;
            loop {
                match queue.recv_timeout(is_suspended.map_or(CHECK_SAMPLER, |_| period)) {
                    Ok((task, _done)) => worker.run(task),
                    // If the connection came after Slurm's thread stopped waiting, the sampler has not heard of this step.
                    Err(RecvTimeoutError::Timeout) => {
                        worker.has_news |=
                            worker.shared.lock().client.as_ref().is_some_and(SamplerClient::is_unused)
                    }
                    Err(RecvTimeoutError::Disconnected) => break,
                }
                let suspended = is_suspended.is_some_and(|flag| flag());
                worker.note_suspension(suspended, os::now() - period / 2);
                worker.check_sampler(os::now());
                period = if suspended { POLL_WHILE_SUSPENDED } else { POLL_WHILE_RUNNING };
            }
        })?;
        Ok(Self { tasks: Some(tasks), thread })
    }

    /// Has `task` done, and waits for that at most `until`.
    pub fn run(&self, task: Task, until: Moment) {
        let (sender, done) = mpsc::sync_channel(0);
        if self.tasks.as_ref().is_some_and(|tasks| tasks.try_send((task, sender)).is_ok())
            && until > Moment::BOOT
        {
            let _ = done.recv_timeout(until.since(os::now()));
        }
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.tasks = None;
        self.thread.wait(TIME_TO_STOP);
    }
}

impl StepThread {
    fn run(&mut self, task: Task) {
        match task {
            Task::Connect { at, until } => self.connect_or_read(at, until),
            Task::ReadPublished(at) => {
                let (mut reader, info) = (DirectReader::new(&self.hardware), self.shared.lock().info.clone());
                reader.load(self.dir.open().ok().as_ref(), &info, at);
                self.shared.lock().news = reader.statement(&info, at);
            }
            Task::ConnectForLimits => {
                let socket = self.dir.open().and_then(|dir| protocol::connect(&dir, STEPS_SOCKET));
                self.shared.lock().for_limits = Some(socket);
            }
            Task::Save => self.save(None),
        }
    }

    fn connect_or_read(&mut self, at: Moment, until: Moment) {
        let dir = self.dir.open().ok();
        self.may_write = dir.as_ref().is_some_and(OpenDir::is_in_memory);
        // The file comes first, and a sampler reads the files after it has begun to listen. So it finds every step.
        self.save(dir.as_ref());
        let info = self.shared.lock().info.clone();
        while !self.connect(dir.as_ref()) {
            if !std::mem::replace(&mut self.may_write, true) {
                self.save(dir.as_ref());
            }
            let reader = self.direct.get_or_insert_with(|| Box::new(DirectReader::new(&self.hardware)));
            if reader.refresh(&self.dir, &info, at, until) || os::now() + WAIT_FOR_TURN >= until {
                let statement = reader.statement(&info, at);
                self.shared.lock().news = statement;
                return;
            }
            std::thread::sleep(WAIT_FOR_TURN);
        }
        self.direct = None;
    }

    /// Slurm calls the plugin too seldom to follow a meter of watts, so a step without a sampler does that itself.
    fn check_sampler(&mut self, now: Moment) {
        // slurmstepd drops root's rights for moments, and neither the folder nor a meter can be opened then.
        if now < self.check_at || geteuid() != getuid() {
            return;
        }
        self.check_at = now + CHECK_SAMPLER;
        let mut shared = self.shared.lock();
        if let Some(closed) = shared.client.take_if(SamplerClient::is_closed) {
            shared.news = closed.statement.or(shared.news.take());
        }
        if shared.client.is_some() {
            drop(shared);
            (self.is_alone, self.direct) = (false, None);
            return;
        }
        let info = shared.info.clone();
        drop(shared);
        let dir = self.dir.open().ok();
        if self.connect(dir.as_ref()) {
            // A sampler that has no ledger from the last one learns of the step in this way.
            self.has_news = true;
        } else if std::mem::replace(&mut self.is_alone, true) {
            let reader = self.direct.get_or_insert_with(|| Box::new(DirectReader::new(&self.hardware)));
            reader.read_periodically(dir, &info, now);
        }
    }

    fn connect(&self, dir: Option<&OpenDir>) -> bool {
        if self.shared.lock().client.is_none() {
            let client = dir.and_then(|dir| SamplerClient::connect(dir).ok());
            self.shared.lock().client = client;
        }
        self.shared.lock().client.is_some()
    }

    fn save(&mut self, dir: Option<&OpenDir>) {
        let info = self.shared.lock().info.clone();
        match (self.file.as_ref().filter(|file| !file.is_removed()), dir) {
            _ if !self.may_write => {}
            (Some(file), _) => file.update(&info),
            (None, Some(dir)) => self.file = StepFile::create(dir, &info).ok(),
            (None, None) => self.file = self.dir.open().and_then(|dir| StepFile::create(&dir, &info)).ok(),
        }
    }

    /// `changed_at` is the likeliest time of a change.
    fn note_suspension(&mut self, suspended: bool, changed_at: Moment) {
        let mut shared = self.shared.lock();
        let pause = &mut shared.info.pause;
        if suspended != pause.is_some_and(|pause| pause.to.is_none()) {
            *pause = match suspended {
                true => Some(Pause { from: changed_at, to: None }),
                false => pause.map(|pause| Pause { to: Some(changed_at.max(pause.from)), ..pause }),
            };
            self.has_news = true;
        }
        drop(shared);
        // A connection to an earlier slurmd fails here, and the next poll then makes a new one.
        if self.has_news && self.connect(self.dir.open().ok().as_ref()) {
            let now = os::now();
            self.has_news = self.shared.lock().ask(now, now, now).is_none();
            self.save(None);
        }
    }
}
