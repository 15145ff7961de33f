//! A node whose true energy is known, with meters as bad as real ones, read as the sampler would read them.

mod late_meters;
mod long_run;

use std::ops::Range;
use std::time::Duration;

use super::*;
use crate::config::Settings;
use crate::testing::at;

/// A part's power as a step function of time. Each entry has the second, the watts from then on, and the joules so far.
struct Load(Vec<(f64, f64, f64)>);

impl Load {
    fn new(watts: f64) -> Self {
        Self(vec![(-3600.0, watts, 0.0)])
    }

    fn joules(&self, second: f64) -> f64 {
        let (since, watts, joules) = self.0[self.0.partition_point(|entry| entry.0 <= second) - 1];
        joules + watts * (second - since)
    }

    fn add(&mut self, second: f64, watts: f64) {
        self.0.push((second, self.0[self.0.len() - 1].1 + watts, self.joules(second)));
    }
}

/// The node's own meter. It renews its figure every `refresh` seconds, and shows it `delay` seconds late.
#[derive(Clone, Copy, Debug)]
struct Bmc {
    /// The time over which its watts are a mean. `None` makes it a counter.
    window: Option<f64>,
    refresh: f64,
    delay: f64,
    states_window: bool,
    covers_gpu: bool,
}

impl Bmc {
    const COUNTER: Self =
        Self { window: None, refresh: 0.05, delay: 0.0, states_window: false, covers_gpu: true };
    const LATE_WATTS: Self = Self { window: Some(5.0), refresh: 5.0, ..Self::COUNTER };
}

/// The watts that a step adds: to the processors, to the GPU, and to what no fast meter sees.
type Work = [f64; 3];
const CPU_WORK: Work = [750.0, 0.0, 0.0];

/// It idles at 150 W, and at 60 W more with a GPU.
struct World {
    ledger: Ledger,
    now: f64,
    loads: [Load; 3],
    /// What supplies and fans add for each watt of work.
    overhead: f64,
    bmc: Bmc,
    /// How high RAPL reads, if there is RAPL.
    rapl: Option<f64>,
    has_gpu: bool,
    mute: Range<f64>,
    frozen_at: f64,
    /// What the BMC's counter is ahead of the truth, and what its next reading is too high by.
    offset: f64,
    spike: f64,
    /// When the fast meters and the BMC were last asked.
    asked: [f64; 2],
    busy_until: f64,
    shown: Energy,
    events: Vec<EventKind>,
}

struct Step {
    id: StepId,
    began: f64,
    work: Work,
}

impl World {
    fn new(bmc: Bmc, rapl: Option<f64>, has_gpu: bool, overhead: f64) -> Self {
        Self {
            ledger: Ledger::new(Settings::default().rules()),
            now: 0.0,
            loads: [100.0, if has_gpu { 60.0 } else { 0.0 }, 50.0].map(Load::new),
            overhead,
            bmc,
            rapl,
            has_gpu,
            mute: 0.0..0.0,
            frozen_at: f64::INFINITY,
            offset: 0.0,
            spike: 0.0,
            asked: [-100.0; 2],
            busy_until: 15.0,
            shown: Energy::ZERO,
            events: Vec::new(),
        }
    }

    fn truth(&self, second: f64) -> f64 {
        self.loads.iter().map(|load| load.joules(second)).sum()
    }

    fn bmc_joules(&self, second: f64) -> f64 {
        self.truth(second) - if self.bmc.covers_gpu { 0.0 } else { self.loads[1].joules(second) }
    }

    fn bmc_reading(&mut self) -> Reading {
        let Bmc { window, refresh, delay, states_window, .. } = self.bmc;
        let (second, spike) = (
            ((self.now.min(self.frozen_at) - delay) / refresh).floor() * refresh,
            std::mem::take(&mut self.spike),
        );
        let value = match window {
            Some(window) => Value::watts(Power::from_watts(
                ((self.bmc_joules(second) - self.bmc_joules(second - window)) / window + spike).round(),
            )),
            None => counter((self.bmc_joules(second) + self.offset + spike).max(0.001), Some(2f64.powi(32))),
        };
        Reading {
            window: window.filter(|_| states_window).map(Duration::from_secs_f64),
            ..Reading::whole_node(value)
        }
    }

    /// Reads the fast meters, the BMC, or both. A surprising reading is followed by another.
    fn read(&mut self, [fast, bmc]: [bool; 2]) {
        for _ in 0..3 {
            let now = at(self.now);
            if let Some(scale) = self.rapl.filter(|_| fast) {
                let sample = Sample::counted(
                    "package-0",
                    Part::Cpu,
                    Ok(counter(self.loads[0].joules(self.now) * scale, None)),
                );
                self.ledger.record("rapl", &Reading::new(Coverage::Processors, vec![sample]), now, now);
            }
            if self.has_gpu && fast {
                let sample = Sample::counted(
                    "GPU-0",
                    Part::Gpu("gpu0".into()),
                    Ok(counter(self.loads[1].joules(self.now), None)),
                );
                self.ledger.record(
                    "gpu0",
                    &Reading::new(Coverage::Gpu(Some(GpuDevice(0))), vec![sample]),
                    now,
                    now,
                );
            }
            if bmc && self.mute.contains(&self.now) {
                self.ledger.fail("xcc", Fault::failing("it is mute"), now);
            } else if bmc {
                let reading = self.bmc_reading();
                self.ledger.record("xcc", &reading, now, now);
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
        loop {
            let is_busy = self.ledger.steps().len() > 0 || self.now < self.busy_until;
            let due = self.asked.map(|asked| asked + if is_busy { 1.001 } else { 30.0 });
            let next = due[0].min(due[1]).max(self.now);
            if next > until {
                self.now = self.now.max(until);
                return;
            }
            self.now = next;
            self.read(due.map(|due| due <= next + 0.05));
        }
    }

    fn read_for_edge(&mut self) {
        self.read([true, self.ledger.needs_at_edges("xcc") || self.now >= self.asked[1] + 1.0]);
    }

    fn draw(&mut self, work: Work, sign: f64) {
        self.loads.iter_mut().zip(work).for_each(|(load, watts)| load.add(self.now, sign * watts));
        self.loads[2].add(self.now, sign * (work[0] + work[1]) * self.overhead);
    }

    /// Starts a step of a job of its own.
    fn begin(&mut self, job: JobId, work: Work) -> Step {
        let (began, id) = (self.now, StepId { pid: job, began: at(self.now) });
        self.ledger.open_account(&StepInfo::new(id, format!("{job}.0"), Some(job)), id.began);
        self.read_for_edge();
        self.draw(work, 1.0);
        Step { id, began, work }
    }

    /// Ends the step, and returns what it was charged and what the node truly used meanwhile.
    fn end(&mut self, step: Step) -> (f64, f64) {
        let ended = self.now;
        self.draw(step.work, -1.0);
        self.read_for_edge();
        let charge = self.ledger.statement(step.id, at(ended)).unwrap().energy.as_f64();
        self.ledger.close_account(step.id, at(ended));
        self.busy_until = self.now + 15.0;
        (charge, self.truth(ended) - self.truth(step.began))
    }

    /// Runs a step, and returns its relative error.
    fn run(&mut self, seconds: f64, work: Work) -> f64 {
        let step = self.begin(1 + self.now as u32, work);
        self.pass(seconds);
        let (charge, truth) = self.end(step);
        charge / truth - 1.0
    }
}

fn counter(joules: f64, range: Option<f64>) -> Value {
    let energy = |joules: f64| Energy::from_micro((joules * 1e6) as u64);
    let wrap = range.map(|range| Wrap { range: energy(range), ceiling: None });
    Value::Counter(Counter { energy: energy(range.map_or(joules, |range| joules % range)), wrap })
}
