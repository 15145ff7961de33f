//! A node whose true energy is known, with meters as bad as real ones, read as the sampler would read them.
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
mod restless;
#[cfg(test)]
mod unread_gpus;
#[cfg(test)]
mod verdicts;
mod work;

use std::time::Duration;

pub use self::hardware::Bmc;
use self::hardware::{Hardware, Losses};
use self::work::Shape;
use super::*;
use crate::config::Settings;

/// The watts that a step adds: to the processors, to the GPU, and to what no fast meter sees.
type Work = [f64; 3];
const CPU_WORK: Work = [750.0, 0.0, 0.0];

/// The seconds for which a restless load stands still.
const TICK: f64 = 0.07;

/// The simulation's clock starts an hour after the boot.
fn at(second: f64) -> Moment {
    Moment::BOOT + Duration::from_micros(((3600.0 + second) * 1e6).round() as u64)
}

struct World {
    ledger: Ledger,
    now: f64,
    node: Hardware,
    /// The name by which the BMC is read. If it is not `xcc`, that meter fails.
    meter: &'static str,
    /// When the fast meters and the BMC were last asked.
    asked: [f64; 2],
    /// When the last step ended, and from when the GPU can be read again after it was released.
    emptied: f64,
    gpu_found: f64,
    shown: Energy,
    events: Vec<EventKind>,
}

struct Step {
    id: StepId,
    began: f64,
    work: Work,
}

impl World {
    /// `rapl` is how high RAPL reads, if there is RAPL. The node draws `overhead` more for each watt of work.
    fn new(bmc: Bmc, rapl: Option<f64>, has_gpu: bool, overhead: f64) -> Self {
        Self {
            ledger: Ledger::new(Settings::default().rules()),
            now: 0.0,
            node: Hardware::new(bmc, rapl, has_gpu, Losses { gains: [overhead; 2], ..Losses::default() }),
            meter: "xcc",
            asked: [-100.0; 2],
            emptied: 2.0,
            gpu_found: 0.0,
            shown: Energy::ZERO,
            events: Vec::new(),
        }
    }

    fn truth(&self, second: f64) -> f64 {
        self.node.joules(second)
    }

    fn is_empty_for(&self, seconds: f64) -> bool {
        self.ledger.steps().len() == 0 && self.now > self.emptied + seconds
    }

    /// Reads the fast meters, the BMC, or both. A surprising reading is followed by another.
    fn read(&mut self, [fast, bmc]: [bool; 2]) {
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
                self.node.gpu(self.now).filter(|_| fast && self.now >= self.gpu_found)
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
            self.asked = [(fast, self.asked[0]), (bmc, self.asked[1])]
                .map(|(read, last)| if read { self.now } else { last });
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

    fn pass(&mut self, seconds: f64) {
        let until = self.now + seconds;
        while self.now < until {
            let mut due = self.asked.map(|asked| asked + if self.is_empty_for(15.0) { 30.0 } else { 1.001 });
            if self.asked[0] < self.gpu_found {
                due[0] = due[0].min(self.gpu_found);
            }
            let next = due[0].min(due[1]).max(self.now);
            self.now = next.min(until).min(self.now + 1.0);
            self.node.draw(self.now, [0.0; 3]);
            if self.now == next {
                self.read(due.map(|due| due <= next + 0.05));
            }
        }
    }

    fn read_for_edge(&mut self, is_waking: bool) {
        self.read([
            true,
            is_waking || self.ledger.needs_at_edges(self.meter) || self.now >= self.asked[1] + 1.0,
        ]);
    }

    /// Starts a step of a job of its own.
    fn begin(&mut self, job: JobId, work: Work) -> Step {
        let (began, id, is_waking) =
            (self.now, StepId { pid: job, began: at(self.now) }, self.is_empty_for(15.0));
        if self.is_empty_for(0.4) && self.node.gpu(began).is_some() {
            self.ledger.release_gpus();
            self.gpu_found = began + self.node.gpu_start;
        }
        self.ledger.open_account(&StepInfo::new(id, format!("{job}.0"), Some(job)), id.began);
        self.read_for_edge(is_waking);
        self.node.draw(self.now, work);
        Step { id, began, work }
    }

    /// Lets the step draw `work` times its shape for `seconds`.
    fn vary(&mut self, step: &mut Step, seconds: f64, work: Work, mut shape: Shape) {
        let until = self.now + seconds;
        while self.now < until {
            let (level, before) = (shape.level(self.now - step.began), step.work);
            step.work = work.map(|watts| watts * level);
            self.node.draw(self.now, std::array::from_fn(|part| step.work[part] - before[part]));
            self.pass(TICK.min(until - self.now).max(1e-6));
        }
    }

    /// Ends the step, and returns what it was charged and what the node truly used meanwhile.
    fn end(&mut self, step: Step) -> (f64, f64) {
        let ended = self.now;
        self.node.draw(ended, step.work.map(|watts| -watts));
        self.read_for_edge(false);
        let charge =
            self.ledger.statement(step.id, at(ended)).map_or(0.0, |statement| statement.energy.as_f64());
        self.ledger.close_account(step.id, at(ended));
        self.emptied = self.now;
        (charge, self.truth(ended) - self.truth(step.began))
    }

    /// Runs a step, and returns its charge and its true energy.
    fn run_shaped(&mut self, seconds: f64, work: Work, shape: Shape) -> (f64, f64) {
        let mut step = self.begin(1 + self.now as u32, [0.0; 3]);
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

fn error((charge, truth): (f64, f64)) -> f64 {
    charge / truth - 1.0
}

fn error_of_sum(steps: impl Iterator<Item = (f64, f64)>) -> f64 {
    error(steps.fold((0.0, 0.0), |sum, step| (sum.0 + step.0, sum.1 + step.1)))
}

#[cfg(test)]
impl World {
    /// A node with RAPL, three seconds after slurmd's start.
    fn started(bmc: Bmc, has_gpu: bool, overhead: f64) -> Self {
        let mut world = Self::new(bmc, Some(1.0), has_gpu, overhead);
        world.pass(3.0);
        world
    }

    /// The same, once it has seen a long step on each kind of processor.
    fn learned(bmc: Bmc, has_gpu: bool, overhead: f64) -> Self {
        let mut world = Self::started(bmc, has_gpu, overhead);
        for work in [CPU_WORK, [0.0, 750.0, 0.0]].into_iter().take(1 + usize::from(has_gpu)) {
            world.pass(30.0);
            world.run(90.0, work);
        }
        world.pass(120.0);
        world
    }

    /// Stops slurmd for `seconds`, and starts it again from the ledger that it stored.
    fn restart(&mut self, seconds: f64) {
        use crate::state::envelope;
        self.now += seconds;
        let stored = envelope::decode::<Ledger>(&envelope::encode(&self.ledger, [0; 16])).unwrap().value;
        self.ledger = stored.resume(self.ledger.rules.clone(), at(self.now));
    }

    fn count(&self, kind: fn(&EventKind) -> bool) -> usize {
        self.events.iter().filter(|event| kind(event)).count()
    }

    /// The largest error of steady steps of these lengths, with 7 s after each.
    fn worst_error(&mut self, lengths: &[f64], work: Work) -> f64 {
        let errors = lengths.iter().map(|&seconds| (self.run(seconds, work), self.pass(7.0)).0);
        errors.fold(0.0, |worst, error| error.abs().max(worst))
    }
}

#[cfg(test)]
const SHORT_STEPS: [f64; 4] = [0.5, 2.0, 5.0, 10.0];

#[cfg(test)]
#[track_caller]
fn assert_within(error: f64, limit: f64) {
    assert!(error.abs() <= limit, "an error of {:+.1}% is beyond {}%", error * 100.0, limit * 100.0);
}

/// Each case runs a node for minutes, so there are few.
#[cfg(test)]
fn few_cases() -> proptest::test_runner::Config {
    let seeded = crate::testing::seeded();
    proptest::test_runner::Config { cases: seeded.cases / 16, max_shrink_iters: 0, ..seeded }
}
