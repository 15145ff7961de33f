//! A running step, and the check of its charge against the true energy.

use std::thread::sleep;
use std::time::{Duration, Instant};

use sjoule_energy::FRESH;

use crate::slurm::{Daemon, Get, Set};
use crate::support::procfs::CpuWaits;
use crate::support::wait_until;

/// The plugin's own error, as a time at the node's power: a counter's tick and a reading's age, at each edge.
const OWN_ERROR: Duration = FRESH.saturating_mul(4);
/// After a delay of a little more than this, the plugin gives Slurm an estimate instead of waiting for a reading.
const LONGEST_WAIT: Duration = Duration::from_millis(200);

/// Lets the node use energy: enough that `OWN_ERROR` cannot hide a meter that is missed or counted twice.
/// No test relies on the plugin having done anything in this time.
pub fn use_energy() {
    sleep(7 * OWN_ERROR);
}

pub struct Step<'a> {
    pub slurmstepd: Daemon,
    /// Joules by which the charge may be off, because the plugin has to estimate.
    pub estimate_error: f64,
    /// The true energy of what the step should be charged for.
    truth: &'a (dyn Fn() -> f64 + Sync),
    /// The true energy just before and just after the step began.
    start: (f64, f64),
    waits_at_start: CpuWaits,
}

impl<'a> Step<'a> {
    pub fn begin(mut slurmstepd: Daemon, truth: &'a (dyn Fn() -> f64 + Sync)) -> Self {
        let (waits_at_start, before) = (slurmstepd.cpu_waits(), truth());
        slurmstepd.set(Set::StepPtr);
        Self { slurmstepd, estimate_error: 0.0, truth, start: (before, truth()), waits_at_start }
    }

    #[track_caller]
    pub fn run_and_check(&mut self, watts: u64) {
        use_energy();
        self.check(Get::NodeEnergyUp, watts);
    }

    /// Checks the charge, on a node of at most `watts`. Slurm bills a step's last get, so a single get must be right.
    ///
    /// A reading can be off from its timestamp by as long as the plugin's threads have waited for a CPU. If they have
    /// waited so long that the plugin had to estimate, a later get must be right, within the first get's tolerance.
    #[track_caller]
    pub fn check(&mut self, what: Get, watts: u64) {
        let mut first_wait = None;
        wait_until("the step's charge is right", || {
            let (least, asked) = ((self.truth)() - self.start.1, Instant::now());
            let joules = self.slurmstepd.energy(what).joules as f64;
            let (took, most) = (asked.elapsed(), (self.truth)() - self.start.0);
            let waited = self.slurmstepd.cpu_waits().since(&self.waits_at_start);
            let error = watts as f64 * (OWN_ERROR + *first_wait.get_or_insert(waited)).as_secs_f64()
                + self.estimate_error;
            let is_right = (least - error..=most + error).contains(&joules);
            eprintln!("{joules} J for {least:.0} to {most:.0} ± {error:.0} J; the get took {took:.0?}");
            assert!(is_right || took.max(waited) >= LONGEST_WAIT, "the step's charge is wrong");
            is_right
        });
    }

    pub fn end(self) {
        self.slurmstepd.stop();
    }
}
