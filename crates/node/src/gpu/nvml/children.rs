//! The NVML children of this process, from their start until they are reaped, and the calls that they owe.
//!
//! A child with a thread stuck in the driver cannot exit. It stays in this list with its call, so that no
//! later child asks the same GPU and gets stuck too. A child that answers nothing at all is killed and replaced.

use std::io::{BufRead, BufReader, ErrorKind};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::process::ExitStatus;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use borsh::BorshDeserialize;
use nix::sys::socket::{MsgFlags, send};
use parking_lot::{Condvar, Mutex};

use super::protocol::{Answer, Failure, Request, SEE_DMESG, Subject};
use super::{START_TIMEOUT, spawn};
use crate::os;

/// A child can also hang while it closes the driver, with no call out. This bounds those.
const MOST_CHILDREN: usize = 16;
/// The sampler asks each GPU several times in this time, so one stuck GPU cannot pass for a silent child.
const LONGEST_SILENCE: Duration = Duration::from_secs(5);
const CHECK_SILENCE_EVERY: Duration = Duration::from_secs(1);

static CHILDREN: Mutex<Vec<Child>> = Mutex::new(Vec::new());
/// Notified when a call or a child leaves the list.
static CHANGED: Condvar = Condvar::new();

struct Child {
    id: u64,
    socket: Arc<UnixStream>,
    calls: Vec<Call>,
    has_answered: bool,
    /// When it counts as silent, unless it answers any call before.
    silent_at: Option<Instant>,
    /// It gets no more calls, though it may not be able to exit.
    is_ended: bool,
}

struct Call {
    subject: Subject,
    deadline: Instant,
    caller: mpsc::Sender<Answer>,
}

/// The right to one child, which is started when it is needed. Dropping this ends it, and does not block.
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

    pub fn call(&self, subject: Subject, request: Request, timeout: Duration) -> Answer {
        let deadline = Instant::now() + timeout;
        let stuck = || {
            let who = if subject.is_some() { "the GPU" } else { "the NVIDIA driver" };
            Failure::new(format!("{who} gave no answer in {timeout:?}"), Some(SEE_DMESG))
        };
        let message = borsh::to_vec(&(subject, request)).map_err(cannot_start)?;

        let mut children = CHILDREN.lock();
        while let Some(earlier) = deadline_of(&children, subject) {
            if earlier.min(deadline) <= Instant::now() {
                return Err(stuck());
            }
            CHANGED.wait_until(&mut children, earlier.min(deadline));
        }
        let child = match children.iter().position(|child| child.id == self.generation() && !child.is_ended) {
            Some(running) => &mut children[running],
            None => start(&mut children)?,
        };
        self.child.store(child.id, Ordering::Relaxed);
        let (caller, answers) = mpsc::channel();
        child.calls.push(Call { subject, deadline, caller });
        let patience = if child.has_answered { LONGEST_SILENCE } else { START_TIMEOUT };
        child.silent_at = child.silent_at.max(Some(deadline.max(Instant::now() + patience)));
        let flags = MsgFlags::MSG_NOSIGNAL | MsgFlags::MSG_DONTWAIT;
        if send(child.socket.as_raw_fd(), &message, flags) != Ok(message.len()) {
            child.end();
        }
        drop(children);
        answers.recv_timeout(deadline.saturating_duration_since(Instant::now())).map_err(|_| stuck())?
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        CHILDREN.lock().iter_mut().filter(|child| child.id == self.generation()).for_each(Child::end);
    }
}

impl Child {
    /// Wakes its supervisor, which does the rest.
    fn end(&mut self) {
        self.is_ended = true;
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

/// Ends every child, and gives them `time` to go. After that the driver is free, unless it is stuck.
pub fn end_all(time: Duration) {
    let mut children = CHILDREN.lock();
    children.iter_mut().for_each(Child::end);
    CHANGED.wait_while_for(&mut children, |children| !children.is_empty(), time);
}

/// The deadline of the call that is out about `subject`, if there is one.
fn deadline_of(children: &[Child], subject: Subject) -> Option<Instant> {
    let mut calls = children.iter().flat_map(|child| &child.calls);
    calls.find(|call| call.subject == subject).map(|call| call.deadline)
}

fn start(children: &mut Vec<Child>) -> Result<&mut Child, Failure> {
    static NEXT_ID: AtomicU64 = AtomicU64::new(1);
    let count = children.len();
    if count >= MOST_CHILDREN {
        let cause = format!("{count} sjoule-nvml processes are stuck in the NVIDIA driver and cannot exit");
        return Err(Failure::new(cause, Some("look for Xid lines in `dmesg`, and reboot")));
    }
    let (ours, theirs) = UnixStream::pair().map_err(cannot_start)?;
    ours.set_read_timeout(Some(CHECK_SILENCE_EVERY)).map_err(cannot_start)?;
    let (id, socket) = (NEXT_ID.fetch_add(1, Ordering::Relaxed), Arc::new(ours));
    let replies = socket.clone();
    os::spawn("nvml", move || {
        let end = os::catch_panic(|| supervise(id, &replies, theirs)).unwrap_or_else(cannot_start);
        let mut children = CHILDREN.lock();
        for call in children.iter().filter(|child| child.id == id).flat_map(|child| &child.calls) {
            let _ = call.caller.send(Err(end.clone()));
        }
        children.retain(|child| child.id != id);
        CHANGED.notify_all();
    })
    .map_err(cannot_start)?;
    children.push(Child {
        id,
        socket,
        calls: Vec::new(),
        has_answered: false,
        silent_at: None,
        is_ended: false,
    });
    Ok(&mut children[count])
}

/// Starts a child, passes on its answers, and reaps it. Returns what to tell the calls that it never answered.
///
/// This thread lives as long as the child, so the child dies with it only when the whole process does.
fn supervise(id: u64, socket: &UnixStream, theirs: UnixStream) -> Failure {
    let mut process = match spawn::child(theirs) {
        Ok(process) => process,
        Err(error) => return cannot_start(error),
    };
    let mut replies = BufReader::new(socket);
    while let Some((subject, answer)) = next_reply(id, &mut replies) {
        let mut children = CHILDREN.lock();
        let Some(child) = children.iter_mut().find(|child| child.id == id) else { break };
        if let Some(index) = child.calls.iter().position(|call| call.subject == subject) {
            // The caller has gone if the answer is late.
            let _ = child.calls.swap_remove(index).caller.send(answer);
            CHANGED.notify_all();
        }
        (child.has_answered, child.silent_at) = (true, None);
    }
    CHILDREN.lock().iter_mut().filter(|child| child.id == id).for_each(Child::end);
    // If the host has reaped the child, its process id may be another's by now.
    if matches!(process.try_wait(), Ok(None)) {
        let _ = process.kill();
    }
    explain_end(process.wait().ok())
}

/// `None` if the child has gone, or is silent: it may be stopped, or deadlocked in NVML.
fn next_reply(id: u64, replies: &mut BufReader<&UnixStream>) -> Option<(Subject, Answer)> {
    while replies
        .fill_buf()
        .is_err_and(|error| matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted))
    {
        let mut children = CHILDREN.lock();
        let child = children.iter_mut().find(|child| child.id == id)?;
        if child.silent_at.is_some_and(|at| at <= Instant::now()) {
            child.end();
        }
    }
    BorshDeserialize::deserialize_reader(replies).ok()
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
