//! The few things that every layer needs of the operating system: its clock, threads and names.
#![forbid(unsafe_code)]

use std::any::Any;
use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, SystemTime};

use nix::poll::PollTimeout;
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::time::ClockId;
use sjoule_energy::Moment;

pub fn now() -> Moment {
    Moment::BOOT + ClockId::CLOCK_MONOTONIC.now().map_or(Duration::ZERO, Duration::from)
}

/// The processor time that this thread has used.
pub fn thread_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map_or(Duration::ZERO, Duration::from)
}

/// The wall clock's time since the epoch.
pub fn wall_clock() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// The wall clock's seconds since the epoch at `moment`. Only for display: no energy depends on it.
pub fn wall_seconds(moment: Moment) -> i64 {
    wall_clock().saturating_sub(now().since(moment)).as_secs() as i64
}

/// The time until `deadline`, rounded up so that a wait does not end just short of it.
pub fn timeout_until(deadline: Moment) -> PollTimeout {
    deadline.since(now()).as_micros().div_ceil(1000).try_into().unwrap_or(PollTimeout::MAX)
}

/// Runs `work`, and turns a panic into its message. A panic that reached Slurm would abort the daemon.
pub fn catch_panic<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    fn message(payload: &(dyn Any + Send)) -> &str {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message")
    }
    panic::catch_unwind(AssertUnwindSafe(work))
        .map_err(|payload| format!("internal error ({}); please report it", message(&*payload)))
}

/// Starts a thread called `sjoule-NAME` that takes none of the host's signals.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<Thread> {
    let (alive, ended) = mpsc::channel();
    let guarded = move || {
        catch_panic(work).unwrap_or_else(|message| log::error!("{message}"));
        drop(alive);
    };
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let spawned = thread::Builder::new().name(format!("sjoule-{name}")).spawn(guarded);
    mask.thread_set_mask()?;
    Ok(Thread { handle: Some(spawned?), ended })
}

/// What `work` gives, or `None` if it takes longer than `timeout`. Its thread is then left to end by itself.
pub fn within<T: Send + 'static>(timeout: Duration, work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    let (sender, receiver) = mpsc::channel();
    spawn("timed", move || drop(sender.send(work()))).ok()?.wait(timeout);
    receiver.try_recv().ok()
}

/// A thread that may be stuck in a device. Dropping this leaves it to end by itself.
pub struct Thread {
    handle: Option<JoinHandle<()>>,
    ended: mpsc::Receiver<()>,
}

impl Thread {
    /// True if the thread has ended within `limit`.
    pub fn wait(&mut self, limit: Duration) -> bool {
        let ended = self.ended.recv_timeout(limit) == Err(mpsc::RecvTimeoutError::Disconnected);
        let _ = self.handle.take_if(|_| ended).map(JoinHandle::join);
        ended
    }
}

pub fn short_host_name() -> String {
    let name = nix::unistd::gethostname().unwrap_or_default();
    name.to_string_lossy().split('.').next().filter(|name| !name.is_empty()).unwrap_or("localhost").into()
}

/// This process's arguments, or the title that it has put in their place.
pub fn command_line() -> Vec<String> {
    let bytes = std::fs::read("/proc/self/cmdline").unwrap_or_default();
    String::from_utf8_lossy(&bytes).split_terminator('\0').map(String::from).collect()
}

#[cfg(test)]
mod tests {
    use nix::sys::signal::Signal;

    use super::*;

    #[test]
    fn a_thread_blocks_all_signals_and_leaves_its_parents_mask_alone() {
        let (sender, masks) = std::sync::mpsc::channel();
        spawn("test", move || sender.send(SigSet::thread_get_mask().unwrap()).unwrap()).unwrap();
        assert!(masks.recv().unwrap().contains(Signal::SIGTERM));
        assert!(!SigSet::thread_get_mask().unwrap().contains(Signal::SIGTERM));
    }

    #[test]
    fn a_panic_becomes_a_message() {
        assert!(
            catch_panic(|| panic!("lost {}", 7)).is_err_and(|message: String| message.contains("lost 7"))
        );
    }
}
