//! The built plugin, loaded and called by C programs that stand in for Slurm's daemons.

#![allow(clippy::unwrap_used)]

#[path = "harness/slurm.rs"]
mod slurm;
mod support;

use std::fs;
use std::ops::RangeInclusive;
use std::thread::{self, sleep};
use std::time::{Duration, SystemTime};

use slurm::{Daemon, Get, NO_VAL, Release, Role, Set, Slurm};
use support::{BmcFault, NvmlStatus, wait_until};

/// How far a busy machine may part a reading from its time. The benchmark measures the real error.
const LEEWAY_SECONDS: f64 = 0.25;
/// Long enough that the leeway cannot hide a meter that is missed or counted twice.
const STEP_LENGTH: Duration = Duration::from_millis(1500);

/// A running step, with the true energy of what it should be charged for.
struct Step<'a> {
    slurmstepd: Daemon,
    truth: &'a (dyn Fn() -> f64 + Sync),
    /// The true energy just before and just after the step began.
    start: (f64, f64),
}

impl<'a> Step<'a> {
    fn begin(mut slurmstepd: Daemon, truth: &'a (dyn Fn() -> f64 + Sync)) -> Self {
        let before = truth();
        slurmstepd.set(Set::StepPtr);
        Self { slurmstepd, truth, start: (before, truth()) }
    }

    /// The step's joules, and the range in which they truly lie on a node of at most `watts`.
    fn measure(&mut self, what: Get, watts: u64) -> (f64, RangeInclusive<f64>) {
        let leeway = watts as f64 * LEEWAY_SECONDS;
        let least = (self.truth)() - self.start.1 - leeway;
        let joules = self.slurmstepd.energy(what).joules as f64;
        (joules, least..=(self.truth)() - self.start.0 + leeway)
    }

    /// Lets the step run, and checks its charge. Slurm bills a step's last get, so one get must be right.
    #[track_caller]
    fn run_and_check(&mut self, watts: u64) {
        sleep(STEP_LENGTH);
        let (joules, truth) = self.measure(Get::NodeEnergyUp, watts);
        assert!(truth.contains(&joules), "the step has {joules} J, and used {truth:.0?}");
    }

    fn end(self) {
        self.slurmstepd.stop();
    }
}

fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs()
}

fn errors_with(daemon: &Daemon, text: &str) -> usize {
    daemon.logged("error").iter().filter(|line| line.contains(text)).count()
}

#[path = "harness/calls.rs"]
mod calls;
#[path = "harness/faults.rs"]
mod faults;
#[path = "harness/gpus.rs"]
mod gpus;
#[path = "harness/loading.rs"]
mod loading;
#[path = "harness/node_file.rs"]
mod node_file;
#[path = "harness/nvml_process.rs"]
mod nvml_process;
