//! The NVML children of this process, from their start until they are reaped, and their unanswered calls.
//!
//! A child with a thread stuck in the driver cannot exit. It stays in this list with its call, so that no
//! later child asks the same GPU and gets stuck too. A child that answers nothing at all is killed and replaced.

use std::collections::BTreeMap;
use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::process::ExitStatus;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::protocol::{Answer, Failure, Request, SEE_DMESG, START_TIMEOUT, Subject};
use super::{sockets, spawn};
use crate::os;

/// A child can also hang with no call unanswered, while it closes the driver. This limits the number of those.
const MOST_CHILDREN: usize = 16;
/// The sampler asks each GPU several times in this time, so one stuck GPU does not look like a silent child.
const LONGEST_SILENCE: Duration = Duration::from_secs(5);

static CHILDREN: Mutex<Vec<Child>> = Mutex::new(Vec::new());
/// Notified when a call returns, or a child leaves the list.
static CHANGED: Condvar = Condvar::new();

struct Child {
    id: u64,
    /// Carries only new sockets to the child. The child exits when it closes.
    control: Arc<UnixStream>,
    sockets: BTreeMap<Subject, Arc<UnixStream>>,
    unanswered: BTreeMap<Subject, Call>,
    has_answered: bool,
    /// When it counts as silent, unless it answers any call before.
    silent_at: Option<Instant>,
    /// It gets no more calls, though it may not be able to exit.
    is_ended: bool,
    /// Set when it has been reaped.
    why_it_ended: Arc<OnceLock<Failure>>,
}

enum Call {
    /// The caller waits until this deadline.
    Awaited(Instant),
    Abandoned,
}

/// Owns one child, which is started when it is needed. Dropping this ends the child, and does not block.
#[derive(Default)]
pub struct Handle {
    /// The id of the latest child, or 0. It changes only under the lock of `CHILDREN`.
    child: AtomicU64,
}

impl Handle {
    /// Changes whenever a child is started.
    pub fn generation(&self) -> u64 {
        self.child.load(Ordering::Relaxed)
    }

    /// Whether the running child has had a call about `subject`.
    pub fn has_asked(&self, subject: Subject) -> bool {
        CHILDREN.lock().iter().any(|child| self.runs(child) && child.sockets.contains_key(&subject))
    }

    fn runs(&self, child: &Child) -> bool {
        child.id == self.generation() && !child.is_ended
    }

    pub fn call(&self, subject: Subject, request: &Request, timeout: Duration) -> Answer {
        let deadline = Instant::now() + timeout;
        let stuck = || {
            let who = if subject.is_some() { "the GPU" } else { "the NVIDIA driver" };
            Failure::new(format!("{who} gave no answer in {timeout:?}"), Some(SEE_DMESG))
        };
        let mut children = CHILDREN.lock();
        if !wait_for_earlier_call(&mut children, subject, deadline) {
            return Err(stuck());
        }
        let child = match children.iter().position(|child| self.runs(child)) {
            Some(running) => &mut children[running],
            None => start(&mut children)?,
        };
        let (id, why_it_ended) = (child.id, child.why_it_ended.clone());
        self.child.store(id, Ordering::Relaxed);
        let socket = child.begin_call(subject, deadline).map_err(cannot_start)?;
        let outcome = MutexGuard::unlocked(&mut children, || {
            sockets::send(&socket, request)?;
            sockets::receive_by(&socket, deadline)
        });
        children
            .iter_mut()
            .filter(|child| child.id == id)
            .for_each(|child| child.end_call(subject, &outcome));
        CHANGED.notify_all();
        if outcome.is_err() {
            CHANGED.wait_while_until(&mut children, |_| why_it_ended.get().is_none(), deadline);
        }
        outcome.ok().flatten().unwrap_or_else(|| Err(why_it_ended.get().cloned().unwrap_or_else(stuck)))
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        CHILDREN.lock().iter_mut().filter(|child| self.runs(child)).for_each(Child::end);
    }
}

impl Child {
    /// Returns the socket for the call.
    fn begin_call(&mut self, subject: Subject, deadline: Instant) -> io::Result<Arc<UnixStream>> {
        let socket = match self.sockets.get(&subject) {
            Some(socket) => socket.clone(),
            None => Arc::new(sockets::connect(&self.control, subject)?),
        };
        self.sockets.insert(subject, socket.clone());
        self.unanswered.insert(subject, Call::Awaited(deadline));
        let patience = if self.has_answered { LONGEST_SILENCE } else { START_TIMEOUT };
        self.silent_at = self.silent_at.max(Some(deadline.max(Instant::now() + patience)));
        Ok(socket)
    }

    fn end_call(&mut self, subject: Subject, outcome: &io::Result<Option<Answer>>) {
        match outcome {
            Ok(Some(_)) => {
                self.unanswered.remove(&subject);
                (self.has_answered, self.silent_at) = (true, None);
            }
            Ok(None) => _ = self.unanswered.insert(subject, Call::Abandoned),
            // The call stays unanswered until the child has been reaped.
            Err(_) => self.end(),
        }
    }

    /// Discards the answers that have come since their callers gave up. Those GPUs can be asked again.
    fn discard_late_answers(&mut self) {
        let abandoned = self.unanswered.iter().filter(|(_, call)| matches!(call, Call::Abandoned));
        for subject in abandoned.map(|(&subject, _)| subject).collect::<Vec<_>>() {
            self.end_call(subject, &sockets::receive_by(&self.sockets[&subject], Instant::now()));
        }
    }

    /// Wakes its callers, and its supervisor, which kills and reaps it.
    fn end(&mut self) {
        self.is_ended = true;
        self.sockets.values().chain([&self.control]).for_each(|socket| _ = socket.shutdown(Shutdown::Both));
    }
}

/// Ends every child, and gives them `time` to exit. After that the driver is free, unless it is stuck.
pub fn end_all(time: Duration) {
    let mut children = CHILDREN.lock();
    children.iter_mut().for_each(Child::end);
    CHANGED.wait_while_for(&mut children, |children| !children.is_empty(), time);
}

/// False if any child still has an unanswered call about `subject`, at that call's deadline or at this one.
fn wait_for_earlier_call(children: &mut MutexGuard<Vec<Child>>, subject: Subject, deadline: Instant) -> bool {
    children.iter_mut().for_each(Child::discard_late_answers);
    loop {
        let until = match children.iter().find_map(|child| child.unanswered.get(&subject)) {
            None => return true,
            Some(Call::Abandoned) => return false,
            Some(Call::Awaited(earlier)) => deadline.min(*earlier),
        };
        if CHANGED.wait_until(children, until).timed_out() {
            return false;
        }
    }
}

fn start(children: &mut Vec<Child>) -> Result<&mut Child, Failure> {
    static NEXT_ID: AtomicU64 = AtomicU64::new(1);
    let count = children.len();
    if count >= MOST_CHILDREN {
        let cause = format!("{count} sjoule-nvml processes are stuck in the NVIDIA driver and cannot exit");
        return Err(Failure::new(cause, Some("look for Xid lines in `dmesg`, and reboot")));
    }
    let (ours, theirs) = UnixStream::pair().map_err(cannot_start)?;
    let child = Child {
        id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
        control: Arc::new(ours),
        sockets: BTreeMap::new(),
        unanswered: BTreeMap::new(),
        has_answered: false,
        silent_at: None,
        is_ended: false,
        why_it_ended: Arc::default(),
    };
    let (id, control, why_it_ended) = (child.id, child.control.clone(), child.why_it_ended.clone());
    os::spawn("nvml", move || {
        let why = os::catch_panic(|| supervise(id, &control, theirs)).unwrap_or_else(cannot_start);
        let mut children = CHILDREN.lock();
        let _ = why_it_ended.set(why);
        children.iter_mut().filter(|child| child.id == id).for_each(Child::end);
        children.retain(|child| child.id != id);
        CHANGED.notify_all();
    })
    .map_err(cannot_start)?;
    children.push(child);
    Ok(&mut children[count])
}

/// Starts a child, waits until it exits or falls silent, and reaps it. Returns why it ended.
///
/// The kernel kills a child when the thread that started it ends, so this thread lives as long as the child.
fn supervise(id: u64, control: &UnixStream, theirs: UnixStream) -> Failure {
    let mut process = match spawn::child(theirs) {
        Ok(process) => process,
        Err(error) => return cannot_start(error),
    };
    // The child writes nothing to this socket, so it is readable only once either end has closed it.
    while next_check(id).is_some_and(|time| matches!(sockets::is_readable_by(control, time), Ok(false))) {}
    CHILDREN.lock().iter_mut().filter(|child| child.id == id).for_each(Child::end);
    // If the host has reaped the child, another process may have its id by now.
    if matches!(process.try_wait(), Ok(None)) {
        let _ = process.kill();
    }
    explain_end(process.wait().ok())
}

/// When the child can next count as silent. `None` if it is silent now: it may be stopped, or deadlocked in NVML.
fn next_check(id: u64) -> Option<Instant> {
    let (mut children, now) = (CHILDREN.lock(), Instant::now());
    let child = children.iter_mut().find(|child| child.id == id)?;
    child.discard_late_answers();
    child.silent_at.into_iter().chain([now + LONGEST_SILENCE]).min().filter(|&time| time > now)
}

fn explain_end(status: Option<ExitStatus>) -> Failure {
    match status.map(|status| (status, status.code())) {
        Some((_, Some(spawn::OTHER_RELEASE))) => {
            Failure::new("the plugin's file has been replaced by another release", Some("restart slurmd"))
        }
        Some((_, Some(0))) => Failure::new(
            "the plugin could not be preloaded into /bin/true, where it calls NVML",
            Some("check that /bin/true is linked dynamically, and that no security policy forbids this"),
        ),
        Some((status, _)) => Failure::new(format!("the NVML process ended ({status})"), Some(SEE_DMESG)),
        None => Failure::new("the NVML process ended", Some(SEE_DMESG)),
    }
}

fn cannot_start(error: impl std::fmt::Display) -> Failure {
    Failure::new(format!("cannot start a process for NVML: {error}"), None)
}
