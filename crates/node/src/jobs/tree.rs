//! A step's CPU time from the processes below its slurmstepd, for where there are no cgroups.
//!
//! A process that has ended is still counted: the kernel adds its time to its parent's `cutime`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use sjoule_energy::Moment;

use super::read;

/// The unit of times in `/proc`, on every architecture that Slurm runs on.
const TICK: Duration = Duration::from_millis(10);
/// Bounds a walk up the tree, which changes while it is read.
const DEEPEST: usize = 256;

/// What `/proc/PID/stat` says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process {
    parent: u32,
    own_ticks: u64,
    children_ticks: u64,
    /// Tells it from a later process with the same id.
    started: u64,
}

impl Process {
    pub fn parse(stat: &str) -> Option<Self> {
        // The command's name is the job's to choose, and may hold spaces and brackets.
        let fields: Vec<_> = stat.rsplit_once(')')?.1.split_ascii_whitespace().take(20).collect();
        let number = |index: usize| fields.get(index)?.parse::<u64>().ok();
        Some(Self {
            parent: number(1)?.try_into().ok()?,
            own_ticks: number(11)?.saturating_add(number(12)?),
            children_ticks: number(13)?.saturating_add(number(14)?),
            started: number(19)?,
        })
    }

    fn load(root: &Path, pid: u32) -> Option<Self> {
        Self::parse(&read(&root.join(format!("proc/{pid}/stat")))?)
    }
}

/// Whether the process that had this id at `moment` still runs.
pub fn has_run_since(root: &Path, pid: u32, moment: Moment) -> bool {
    let started = |process: Process| TICK.as_micros() * u128::from(process.started);
    Process::load(root, pid).is_some_and(|process| started(process) <= moment.since(Moment::BOOT).as_micros())
}

/// The process, its parent, and so on. One that is younger than its child has only taken over the parent's id.
pub fn ancestors(root: &Path, pid: u32) -> impl Iterator<Item = u32> {
    let (mut next, mut latest) = (pid, u64::MAX);
    let line = std::iter::from_fn(move || {
        let process = Process::load(root, next).filter(|process| process.started <= latest)?;
        latest = process.started;
        Some(std::mem::replace(&mut next, process.parent))
    });
    line.take(DEEPEST)
}

#[derive(Default)]
pub struct Tree {
    /// The processes of the last survey, each with its slurmstepd. One that leaves the tree, as a daemon
    /// does, is still known by this.
    members: BTreeMap<u32, (u32, Process)>,
}

impl Tree {
    pub fn step_of(&self, pid: u32) -> Option<u32> {
        self.members.get(&pid).map(|&(step, _)| step)
    }

    /// The CPU time of each of `steps` since the last survey; `None` if the processes cannot be listed.
    pub fn survey(&mut self, root: &Path, steps: BTreeSet<u32>) -> Option<BTreeMap<u32, Duration>> {
        let before = std::mem::take(&mut self.members);
        if steps.is_empty() {
            return None;
        }
        let pids = root
            .join("proc")
            .read_dir()
            .ok()?
            .flatten()
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let all: BTreeMap<u32, Process> =
            pids.filter_map(|pid| Some((pid, Process::load(root, pid)?))).collect();
        if all.is_empty() {
            return None;
        }
        let survived = |pid: &u32| {
            before.get(pid).filter(|(_, then)| all.get(pid).is_some_and(|now| now.started == then.started))
        };
        for (&pid, &process) in &all {
            let mut line = std::iter::successors(Some(pid), |pid| all.get(pid).map(|process| process.parent))
                .take(DEEPEST);
            let step = line.find_map(|pid| {
                steps.get(&pid).or(survived(&pid).map(|(step, _)| step)).filter(|step| steps.contains(step))
            });
            self.members.extend(step.map(|&step| (pid, (step, process))));
        }

        // slurmstepd's own time is Slurm's, not the job's.
        let ticks = |pid: u32, step: u32, process: &Process| {
            process.children_ticks.saturating_add(if pid == step { 0 } else { process.own_ticks })
        };
        let mut gained = BTreeMap::<u32, i128>::new();
        for (&pid, (step, process)) in self.members.iter().filter(|(_, (step, _))| before.contains_key(step))
        {
            *gained.entry(*step).or_default() += i128::from(ticks(pid, *step, process));
        }
        // The time of a process that has ended reappears in its nearest living ancestor's, if that is the step's.
        let passed_on = |pid: u32| {
            let mut line =
                std::iter::successors(Some(pid), |pid| before.get(pid).map(|(_, process)| process.parent));
            line.by_ref().take(DEEPEST).any(|pid| survived(&pid).is_some())
        };
        for (&pid, (step, process)) in before.iter().filter(|&(&pid, _)| passed_on(pid)) {
            gained.entry(*step).and_modify(|gained| *gained -= i128::from(ticks(pid, *step, process)));
        }
        Some(
            gained
                .into_iter()
                .map(|(step, ticks)| (step, TICK * ticks.clamp(0, u32::MAX.into()) as u32))
                .collect(),
        )
    }
}
