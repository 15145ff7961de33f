//! A simulated node whose true energy is known. Its meters are as bad as real ones, and are read as the sampler would
//! read them.
//!
//! The tests and the benchmark use it.
#![cfg_attr(not(test), allow(dead_code, reason = "the benchmark needs no faults"))]

pub mod day;
#[cfg(test)]
mod faults;
mod hardware;
#[cfg(test)]
mod late_meters;
#[cfg(test)]
mod long_run;
#[cfg(test)]
mod phases;
#[cfg(test)]
mod restless;
#[cfg(test)]
mod unread_gpus;
#[cfg(test)]
mod verdicts;
mod work;

use std::time::Duration;

pub use self::hardware::Bmc;
use self::hardware::{Hardware, Losses};
#[cfg(test)]
use self::work::Random;
use self::work::{Shape, Work};
use super::*;
use crate::testing::{at, default_rules};

const CPU_WORK: Work = Work::cpu(750.0);

/// A varying load changes at intervals of this many seconds.
const TICK: f64 = 0.07;

/// Long enough before the start that a first reading is due at once.
const LONG_AGO: f64 = -100.0;

/// The simulated hardware, and the ledger that accounts for it. All times are in seconds.
struct World {
    ledger: Ledger,
    now: f64,
    node: Hardware,
    /// The meter name under which the BMC is read. If this is not `xcc`, then `xcc` fails.
    meter: &'static str,
    /// When the fast meters and the BMC were last asked.
    fast_asked_at: f64,
    bmc_asked_at: f64,
    /// When the last step ended.
    emptied_at: f64,
    /// From when the GPU can be read again after it was released.
    gpu_found_at: f64,
    /// The node's total after the last reading.
    shown: Energy,
    events: Vec<EventKind>,
}

struct Step {
    id: StepId,
    began: f64,
    work: Work,
}

impl World {
    /// `rapl` is the factor by which RAPL reads too high, if the node has RAPL. For each watt of work, the node draws
    /// `overhead` watts more.
    fn new(bmc: Bmc, rapl: Option<f64>, has_gpu: bool, overhead: f64) -> Self {
        Self {
            ledger: Ledger::new(default_rules()),
            now: 0.0,
            node: Hardware::new(
                bmc,
                rapl,
                has_gpu,
                Losses { cpu_overhead: overhead, gpu_overhead: overhead, ..Losses::default() },
            ),
            meter: "xcc",
            fast_asked_at: LONG_AGO,
            bmc_asked_at: LONG_AGO,
            emptied_at: 2.0,
            gpu_found_at: 0.0,
            shown: Energy::ZERO,
            events: Vec::new(),
        }
    }

    /// The joules that the node has truly used up to `second`.
    fn truth(&self, second: f64) -> f64 {
        self.node.joules(second)
    }

    fn is_empty_for(&self, seconds: f64) -> bool {
        self.ledger.steps().len() == 0 && self.now > self.emptied_at + seconds
    }

    fn read_all(&mut self) {
        self.read(true, true);
    }

    /// Reads the fast meters, the BMC, or both. A surprising reading is followed by another.
    fn read(&mut self, fast: bool, bmc: bool) {
        for _ in 0..3 {
            let now = at(self.now);
            if let Some(reading) = self.node.rapl(self.now).filter(|_| fast) {
                self.ledger.record("rapl", &reading, now, now);
            }
            if self.is_empty_for(0.4) {
                self.ledger.release_gpus();
            } else if fast && self.node.gpu_lost.contains(&self.now) {
                self.ledger.fail("gpu0", Fault::failing("it is lost"), now);
            } else if let Some(reading) =
                self.node.gpu(self.now).filter(|_| fast && self.now >= self.gpu_found_at)
            {
                self.ledger.record("gpu0", &reading, now, now);
            }
            if bmc && self.meter != "xcc" {
                self.ledger.fail("xcc", Fault::failing("it is gone"), now);
            }
            match bmc.then(|| self.node.bmc(self.now)) {
                Some(Ok(reading)) => _ = self.ledger.record(self.meter, &reading, now, now),
                Some(Err(fault)) => self.ledger.fail(self.meter, fault, now),
                None => {}
            }
            if fast {
                self.fast_asked_at = self.now;
            }
            if bmc {
                self.bmc_asked_at = self.now;
            }
            let uses = self.ledger.steps().map(|(id, _)| JobUse {
                job: id.pid,
                cpus: None,
                cpu_time: Some(Duration::from_millis(id.pid.into())),
                gpus: vec![],
            });
            self.ledger.cut(now, Some(&uses.collect::<Vec<_>>()));
            let total = self.ledger.total(now);
            assert!(
                total >= std::mem::replace(&mut self.shown, total),
                "the total fell at second {}",
                self.now
            );
            self.events.extend(self.ledger.take_events().into_iter().map(|event| event.kind));
            if !self.ledger.meters.iter().any(|meter| meter.awaits_confirmation()) {
                break;
            }
            self.now += 0.05;
        }
    }

    /// Lets time pass, and reads the meters when they are due.
    fn pass(&mut self, seconds: f64) {
        let until = self.now + seconds;
        while self.now < until {
            let period = if self.is_empty_for(15.0) { 30.0 } else { 1.001 };
            let (mut fast_due, bmc_due) = (self.fast_asked_at + period, self.bmc_asked_at + period);
            if self.fast_asked_at < self.gpu_found_at {
                fast_due = fast_due.min(self.gpu_found_at);
            }
            let next = fast_due.min(bmc_due).max(self.now);
            self.now = next.min(until).min(self.now + 1.0);
            self.node.draw(self.now, Work::NONE);
            if self.now == next {
                self.read(fast_due <= next + 0.05, bmc_due <= next + 0.05);
            }
        }
    }

    /// Reads the meters at a step's start or end. `was_idle` says that the node has been empty for a while.
    fn read_for_edge(&mut self, was_idle: bool) {
        let bmc = was_idle || self.ledger.needs_at_edges(self.meter) || self.now >= self.bmc_asked_at + 1.0;
        self.read(true, bmc);
    }

    /// Starts the only step of `job`.
    fn begin(&mut self, job: JobId, work: Work) -> Step {
        let (began, id, was_idle) =
            (self.now, StepId { pid: job, began: at(self.now) }, self.is_empty_for(15.0));
        if self.is_empty_for(0.4) && self.node.gpu(began).is_some() {
            self.ledger.release_gpus();
            self.gpu_found_at = began + self.node.gpu_start;
        }
        self.ledger.open_account(&StepInfo::new(id, format!("{job}.0"), Some(job)), id.began);
        self.read_for_edge(was_idle);
        self.node.draw(self.now, work);
        Step { id, began, work }
    }

    /// Lets the step draw `work` times its shape for `seconds`.
    fn vary(&mut self, step: &mut Step, seconds: f64, work: Work, mut shape: Shape) {
        let until = self.now + seconds;
        while self.now < until {
            let (level, before) = (shape.level(self.now - step.began), step.work);
            step.work = work * level;
            self.node.draw(self.now, step.work + before * -1.0);
            self.pass(TICK.min(until - self.now).max(1e-6));
        }
    }

    /// Ends the step, and returns what it was charged and what the node truly used meanwhile.
    fn end(&mut self, step: Step) -> (f64, f64) {
        let ended = self.now;
        self.node.draw(ended, step.work * -1.0);
        self.read_for_edge(false);
        let charge =
            self.ledger.statement(step.id, at(ended)).map_or(0.0, |statement| statement.energy.as_f64());
        self.ledger.close_account(step.id, at(ended));
        self.emptied_at = self.now;
        (charge, self.truth(ended) - self.truth(step.began))
    }

    /// Runs a step, and returns its charge and its true energy.
    fn run_shaped(&mut self, seconds: f64, work: Work, shape: Shape) -> (f64, f64) {
        let mut step = self.begin(1 + self.now as u32, Work::NONE);
        self.vary(&mut step, seconds, work, shape);
        self.end(step)
    }

    /// Runs a steady step, and returns its relative error.
    fn run(&mut self, seconds: f64, work: Work) -> f64 {
        let step = self.begin(1 + self.now as u32, work);
        self.pass(seconds);
        error(self.end(step))
    }

    /// The events that tell an administrator of a fault.
    fn alarms(&self) -> Vec<&EventKind> {
        let is_harmless = |event: &&EventKind| {
            matches!(event, EventKind::Counter(_) | EventKind::AttemptFailed(_) | EventKind::SpikeDropped)
        };
        self.events.iter().filter(|event| !is_harmless(event)).collect()
    }
}

/// The relative error of a charge.
fn error((charge, truth): (f64, f64)) -> f64 {
    charge / truth - 1.0
}

/// The relative error of the sum of the steps' charges.
fn error_of_sum(steps: impl Iterator<Item = (f64, f64)>) -> f64 {
    error(steps.fold((0.0, 0.0), |(charged, used), (charge, truth)| (charged + charge, used + truth)))
}

#[cfg(test)]
impl World {
    /// A node with RAPL, three seconds after slurmd's start.
    fn started(bmc: Bmc, has_gpu: bool, overhead: f64) -> Self {
        let mut world = Self::new(bmc, Some(1.0), has_gpu, overhead);
        world.pass(3.0);
        world
    }

    /// A node whose estimator has seen a long step on the processors, and one on the GPU if there is a GPU.
    fn trained(bmc: Bmc, has_gpu: bool, overhead: f64) -> Self {
        let mut world = Self::started(bmc, has_gpu, overhead);
        for work in [CPU_WORK, Work::gpu(750.0)].into_iter().take(1 + usize::from(has_gpu)) {
            world.pass(30.0);
            world.run(90.0, work);
        }
        world.pass(120.0);
        world
    }

    /// Stops slurmd for `seconds`, and starts it again from the ledger that it stored.
    fn restart(&mut self, seconds: f64) {
        self.now += seconds;
        let stored = crate::testing::as_stored(&self.ledger);
        self.ledger = stored.resume(self.ledger.rules.clone(), at(self.now));
    }

    fn count(&self, kind: fn(&EventKind) -> bool) -> usize {
        self.events.iter().filter(|event| kind(event)).count()
    }

    /// How often a meter has become failing.
    fn failures(&self) -> usize {
        self.count(|event| matches!(event, EventKind::Failing(..)))
    }

    /// The relative error of the node's total.
    fn error_of_total(&self) -> f64 {
        error((self.shown.as_f64(), self.truth(self.now) - self.truth(0.0)))
    }

    /// The largest error of steady steps of these lengths, with 7 s after each.
    fn worst_error(&mut self, lengths: &[f64], work: Work) -> f64 {
        let mut worst = 0.0;
        for &seconds in lengths {
            worst = self.run(seconds, work).abs().max(worst);
            self.pass(7.0);
        }
        worst
    }
}

#[cfg(test)]
const SHORT_STEPS: [f64; 4] = [0.5, 2.0, 5.0, 10.0];

#[cfg(test)]
#[track_caller]
fn assert_within(error: f64, limit: f64) {
    assert!(error.abs() <= limit, "an error of {:+.1}% is beyond {}%", error * 100.0, limit * 100.0);
}

/// A proptest configuration with few cases, because each case simulates minutes of work.
#[cfg(test)]
fn few_cases() -> proptest::test_runner::Config {
    let seeded = crate::testing::seeded();
    proptest::test_runner::Config { cases: seeded.cases / 16, max_shrink_iters: 0, ..seeded }
}
