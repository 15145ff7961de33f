//! What /proc shows of the daemons.

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use nix::unistd::Pid;

/// A field of /proc/PID/status.
pub fn status(pid: Pid, field: &str) -> Option<String> {
    let text = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    Some(text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?.trim().into())
}

pub fn pids_in(folder: String) -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).map(Pid::from_raw)
}

/// Zombies are children too.
pub fn children(parents: &[Pid]) -> Vec<Pid> {
    let parent = |pid| status(pid, "PPid")?.parse().ok().map(Pid::from_raw);
    pids_in("/proc".into())
        .filter(|&pid| parent(pid).is_some_and(|parent| parents.contains(&parent)))
        .collect()
}

/// For each thread, how long it has been ready to run and has not had a CPU. A busy machine causes this delay.
#[derive(Default)]
pub struct CpuWaits(BTreeMap<Pid, u64>);

impl CpuWaits {
    /// Those of these processes and their children.
    pub fn of(processes: &[Pid]) -> Self {
        let nanoseconds = |thread| {
            fs::read_to_string(format!("/proc/{thread}/schedstat")).ok()?.split(' ').nth(1)?.parse().ok()
        };
        let all = [processes, &children(processes)].concat();
        let threads = all.into_iter().flat_map(|pid| pids_in(format!("/proc/{pid}/task")));
        Self(threads.filter_map(|thread| Some((thread, nanoseconds(thread)?))).collect())
    }

    /// The sum over all threads of what was added since `earlier`.
    pub fn since(&self, earlier: &Self) -> Duration {
        let added = |(thread, wait): (_, &u64)| wait.saturating_sub(*earlier.0.get(thread).unwrap_or(&0));
        Duration::from_nanos(self.0.iter().map(added).sum())
    }
}
