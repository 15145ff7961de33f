//! The NVML children that earlier processes have left behind: stuck in the driver, or still to be reaped.
//!
//! Without this, each restart of slurmd and each health check would leave one more. During a call, a
//! child's thread is named for its subject, and /proc shows that name for as long as it is stuck.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, getuid};
use parking_lot::Mutex;

use super::has_device_files;
use super::protocol::{PROCESS_NAME, Subject};
use crate::{os, sysfs};

/// A child that was killed during a call that is not stuck has exited after this many checks.
const CHECKS: u32 = 20;
const BETWEEN_CHECKS: Duration = Duration::from_millis(50);

/// The folders in /proc of the children that existed before our first. Searching again would be slow.
static EARLIER: LazyLock<Mutex<Vec<PathBuf>>> = LazyLock::new(|| {
    let processes = Path::new("/proc").read_dir().into_iter().flatten().flatten();
    let found: Vec<_> = processes.map(|process| process.path()).filter(|process| is_child(process)).collect();
    found
        .iter()
        .filter_map(|process| process.file_name()?.to_str()?.parse().ok())
        .map(Pid::from_raw)
        .for_each(reap);
    Mutex::new(found)
});

/// Reaps, in the background, the children that this process had before it executed itself again. `slurmd -D`
/// does that on a reconfigure, with no call of `fini`.
pub fn reap_inherited() {
    let _ = os::spawn("nvml", || {
        if has_device_files(Path::new("/dev")) {
            LazyLock::force(&EARLIER);
        }
    });
}

/// It does nothing to another process's child. One that is stuck in the driver gets a thread that waits for it.
fn reap(pid: Pid) {
    if waitpid(pid, Some(WaitPidFlag::WNOHANG)) == Ok(WaitStatus::StillAlive) {
        let _ = os::spawn("nvml", move || while waitpid(pid, None) == Err(Errno::EINTR) {});
    }
}

/// The name of a child's thread during a call, in at most the 15 bytes that the kernel keeps. It also identifies
/// this /dev, because a container numbers its GPUs in its own way.
pub fn thread_name(subject: Subject) -> String {
    let dev = fs::metadata("/dev").map_or(0, |dev| (dev.dev() << 16 ^ dev.ino()) as u32);
    subject.map_or_else(|| format!("driver@{dev:x}"), |index| format!("gpu{index}@{dev:x}"))
}

/// The process id of an earlier child that is stuck in a call about `subject`.
pub fn stuck_on(subject: Subject) -> Option<String> {
    let check = || {
        let mut earlier = EARLIER.lock();
        earlier.retain(|process| is_child(process));
        Some(earlier.iter().find(|process| is_stuck(process, subject))?.file_name()?.to_str()?.to_owned())
    };
    for _ in 1..CHECKS {
        check()?;
        std::thread::sleep(BETWEEN_CHECKS);
    }
    check()
}

fn is_child(process: &Path) -> bool {
    sysfs::text(process.join("comm")).is_some_and(|name| name.as_bytes() == PROCESS_NAME.to_bytes())
}

/// Any user can give a process these names, so only our own user's processes count.
fn is_stuck(process: &Path, subject: Subject) -> bool {
    let status = sysfs::text(process.join("status")).unwrap_or_default();
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
    if field("State:") != Some("Z") || field("Uid:") != Some(&getuid().to_string()) {
        return false;
    }
    let (threads, name) = (process.join("task"), Some(thread_name(subject)));
    sysfs::names(&threads).into_iter().any(|thread| sysfs::text(threads.join(thread).join("comm")) == name)
}
