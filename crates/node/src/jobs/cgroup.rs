//! A job's CPU time and allocation, from cgroup v2 or v1.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sjoule_energy::Fraction;

use super::read;
use crate::sysfs::Attribute;

/// A job's cpuset is read in its first 64 surveys, and then in every 64th. Slurm sets it after it has made the cgroup,
/// which can take seconds on a busy node. It changes it only to resize the job.
const CPUS_EVERY: u32 = 64;

pub struct JobCgroup {
    /// Below the root of each hierarchy.
    pub path: String,
    /// Whether its CPU time could be read, and no longer can.
    pub is_gone: bool,
    is_v2: bool,
    usage_file: Attribute,
    cpus_file: PathBuf,
    used: Option<Duration>,
    cpus: Option<Fraction>,
    surveys: u32,
}

impl JobCgroup {
    pub fn new(root: &Path, path: String) -> Self {
        let mounts = root.join("sys/fs/cgroup");
        let is_v2 = mounts.join(&path).is_dir();
        let (usage_file, cpus_file) = if is_v2 {
            (mounts.join(&path).join("cpu.stat"), mounts.join(&path).join("cpuset.cpus"))
        } else {
            let accounting = ["cpuacct", "cpu,cpuacct"]
                .into_iter()
                .find(|name| mounts.join(name).exists())
                .unwrap_or("cpuacct");
            (
                mounts.join(accounting).join(&path).join("cpuacct.usage"),
                mounts.join("cpuset").join(&path).join("cpuset.cpus"),
            )
        };
        Self {
            path,
            is_gone: false,
            is_v2,
            usage_file: Attribute::new(usage_file),
            cpus_file,
            used: None,
            cpus: None,
            surveys: 0,
        }
    }

    /// The job's part of the CPUs, and its CPU time since the last survey if both could be read.
    pub fn survey(&mut self, root: &Path) -> (Option<Fraction>, Option<Duration>) {
        if self.surveys < CPUS_EVERY || self.surveys % CPUS_EVERY == 0 {
            let cpus = |path: &Path| count_cpus(&read(path)?);
            let allocation = || {
                Some(Fraction::new(
                    cpus(&self.cpus_file)?,
                    cpus(&root.join("sys/devices/system/cpu/online"))?,
                ))
            };
            self.cpus = allocation().or(self.cpus);
        }
        self.surveys = self.surveys.wrapping_add(1);
        // `usage_usec` is the first line of cpu.stat.
        let mut buffer = [0; 128];
        let text = self.usage_file.bytes(&mut buffer).ok().and_then(|bytes| std::str::from_utf8(bytes).ok());
        let used = text.and_then(|text| match self.is_v2 {
            true => text
                .lines()
                .find_map(|line| line.strip_prefix("usage_usec ")?.parse().ok())
                .map(Duration::from_micros),
            false => text.trim().parse().ok().map(Duration::from_nanos),
        });
        let before = std::mem::replace(&mut self.used, used);
        self.is_gone = before.is_some() && used.is_none();
        (self.cpus, used.zip(before).map(|(used, before)| used.saturating_sub(before)))
    }
}

/// The cgroup of the job in which a process runs.
pub fn job_of(root: &Path, pid: impl Display) -> Option<String> {
    job_path(&read(&root.join(format!("proc/{pid}/cgroup")))?)
}

/// The job's folder in the text of `/proc/PID/cgroup`: the one above a step's. Its own name is
/// `job_N` only before Slurm 26.05, but under v1 slurmstepd may sit in it directly.
pub fn job_path(memberships: &str) -> Option<String> {
    memberships.lines().find_map(|line| {
        let path = line.splitn(3, ':').nth(2)?.strip_prefix('/').filter(|path| !path.contains(".."))?;
        let path = format!("/{path}");
        let in_job_itself =
            || path.rsplit('/').next().filter(|name| name.starts_with("job_")).map(|_| path.len());
        let end = path.rfind("/step_").or_else(in_job_itself)?;
        Some(path[..end].trim_start_matches('/').to_owned()).filter(|path| !path.is_empty())
    })
}

/// The number of CPUs in a list such as `0-3,8`; `None` if it is empty or malformed.
pub fn count_cpus(list: &str) -> Option<u64> {
    list.trim().split(',').try_fold(0, |count: u64, range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let more = last.parse::<u32>().ok()?.checked_sub(first.parse().ok()?)?;
        Some(count + u64::from(more) + 1)
    })
}
