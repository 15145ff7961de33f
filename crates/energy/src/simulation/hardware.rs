//! The simulated node's true power, and what its meters read.

use std::ops::Range;
use std::time::Duration;

use super::work::{Random, Work};
use crate::*;

/// The power of one part of the node, as a step function of time.
struct Load {
    levels: Vec<Level>,
}

/// A constant power from the second `since` on.
struct Level {
    since: f64,
    watts: f64,
    /// The energy that was used before `since`.
    joules: f64,
}

impl Load {
    fn steady(watts: f64) -> Self {
        Self { levels: vec![Level { since: -3600.0, watts, joules: 0.0 }] }
    }

    fn joules(&self, second: f64) -> f64 {
        let Level { since, watts, joules } =
            self.levels[self.levels.partition_point(|level| level.since <= second) - 1];
        joules + watts * (second - since)
    }

    fn set(&mut self, second: f64, watts: f64) {
        if self.levels[self.levels.len() - 1].watts != watts {
            self.levels.push(Level { since: second, watts, joules: self.joules(second) });
        }
    }
}

/// The node's own meter. It takes a new value every `refresh` seconds, and shows that value `delay` seconds late.
#[derive(Clone, Copy, Debug)]
pub struct Bmc {
    /// The time that its watts are a mean over. `None` makes the meter a counter.
    pub window: Option<f64>,
    pub refresh: f64,
    pub delay: f64,
    /// Its watts are a multiple of this.
    pub step: f64,
    /// Its watts are off by up to this fraction.
    pub noise: f64,
    pub states_window: bool,
    pub covers_gpu: bool,
}

impl Bmc {
    pub const COUNTER: Self = Self {
        window: None,
        refresh: 0.05,
        delay: 0.0,
        step: 1.0,
        noise: 0.0,
        states_window: false,
        covers_gpu: true,
    };
    pub const LATE_WATTS: Self = Self::watts(5.0, 5.0, 0.0);

    pub const fn watts(window: f64, refresh: f64, delay: f64) -> Self {
        Self { window: Some(window), refresh, delay, ..Self::COUNTER }
    }
}

/// What the node draws beyond the work that the fast meters see.
#[derive(Clone, Copy, Debug, Default)]
pub struct Losses {
    /// The extra watts for each watt on the processors, and on the GPU.
    pub cpu_overhead: f64,
    pub gpu_overhead: f64,
    /// The watts that the supplies lose under a kilowatt of work. They grow with the square of the work.
    pub supplies: f64,
    /// The watts that the fans settle at under a kilowatt of work. They grow with the work to the power of 1.5.
    pub fans: f64,
    /// The most watts by which the fans speed up, and slow down, in a second.
    pub fans_up: f64,
    pub fans_down: f64,
}

/// The watts of the idle node.
const IDLE: Work = Work { cpu: 100.0, gpu: 60.0, unseen: 50.0 };

pub struct Hardware {
    cpu_load: Load,
    gpu_load: Load,
    unseen_load: Load,
    work: Work,
    fan_watts: f64,
    fans_updated_at: f64,
    pub losses: Losses,
    pub bmc: Bmc,
    /// The factor by which RAPL reads too high, if the node has RAPL.
    pub rapl: Option<f64>,
    has_gpu: bool,
    /// The seconds that the GPU's driver takes to load.
    pub gpu_start: f64,
    /// The seconds in which the GPU gives no reading.
    pub gpu_lost: Range<f64>,
    /// The seconds in which the BMC does not answer.
    pub mute: Range<f64>,
    /// From this second on, the BMC repeats its last value.
    pub frozen_at: f64,
    /// The joules by which the BMC's counter is ahead of the true energy.
    pub offset: f64,
    /// The joules or watts by which the BMC's next reading is too high.
    pub spike: f64,
}

impl Hardware {
    pub fn new(bmc: Bmc, rapl: Option<f64>, has_gpu: bool, losses: Losses) -> Self {
        Self {
            cpu_load: Load::steady(IDLE.cpu),
            gpu_load: Load::steady(if has_gpu { IDLE.gpu } else { 0.0 }),
            unseen_load: Load::steady(IDLE.unseen),
            work: Work::NONE,
            fan_watts: 0.0,
            fans_updated_at: 0.0,
            losses,
            bmc,
            rapl,
            has_gpu,
            gpu_start: 0.1,
            gpu_lost: 0.0..0.0,
            mute: 0.0..0.0,
            frozen_at: f64::INFINITY,
            offset: 0.0,
            spike: 0.0,
        }
    }

    /// Adds `change` to the work from `second` on, and moves the fans.
    pub fn draw(&mut self, second: f64, change: Work) {
        let Losses { cpu_overhead, gpu_overhead, supplies, fans, fans_up, fans_down } = self.losses;
        let kilowatts = |work: Work| (work.cpu + work.gpu).max(0.0) / 1000.0;
        let wanted = fans * kilowatts(self.work).powf(1.5);
        let elapsed = second - std::mem::replace(&mut self.fans_updated_at, second);
        self.fan_watts =
            wanted.clamp(self.fan_watts - fans_down * elapsed, self.fan_watts + fans_up * elapsed);
        self.work = self.work + change;
        let Work { cpu, gpu, unseen } = self.work;
        let lost = cpu * cpu_overhead
            + gpu * gpu_overhead
            + supplies * kilowatts(self.work).powi(2)
            + self.fan_watts;
        self.cpu_load.set(second, IDLE.cpu + cpu);
        self.gpu_load.set(second, if self.has_gpu { IDLE.gpu + gpu } else { 0.0 });
        self.unseen_load.set(second, IDLE.unseen + unseen + lost);
    }

    pub fn joules(&self, second: f64) -> f64 {
        self.cpu_load.joules(second) + self.gpu_load.joules(second) + self.unseen_load.joules(second)
    }

    pub fn rapl(&self, second: f64) -> Option<Reading> {
        let sample = Sample::counted(
            "package-0",
            Part::Cpu,
            Ok(counter(self.cpu_load.joules(second) * self.rapl?, None)),
        );
        Some(Reading::new(Coverage::Processors, vec![sample]))
    }

    pub fn gpu(&self, second: f64) -> Option<Reading> {
        let sample = Sample::counted(
            "GPU-0",
            Part::Gpu("gpu0".into()),
            Ok(counter(self.gpu_load.joules(second), None)),
        );
        self.has_gpu.then(|| Reading::new(Coverage::Gpu(Some(GpuDevice(0))), vec![sample]))
    }

    pub fn bmc(&mut self, second: f64) -> Result<Reading, Fault> {
        if self.mute.contains(&second) {
            return Err(Fault::failing("it is mute"));
        }
        let Bmc { window, refresh, delay, step, noise, states_window, covers_gpu } = self.bmc;
        let renewals = ((second.min(self.frozen_at) - delay) / refresh).floor();
        let (taken, spike) = (renewals * refresh, std::mem::take(&mut self.spike));
        let joules =
            |second| self.joules(second) - if covers_gpu { 0.0 } else { self.gpu_load.joules(second) };
        let value = match window {
            Some(window) => {
                let off = Random(renewals.to_bits()).between(-noise, noise);
                let watts = (joules(taken) - joules(taken - window)) / window * (1.0 + off) + spike;
                Value::watts(Power::from_watts((watts / step).round() * step))
            }
            None => counter((joules(taken) + self.offset + spike).max(0.001), Some(2f64.powi(32))),
        };
        Ok(Reading {
            window: window.filter(|_| states_window).map(Duration::from_secs_f64),
            ..Reading::whole_node(value)
        })
    }
}

fn counter(joules: f64, range: Option<f64>) -> Value {
    let energy = |joules: f64| Energy::from_micro((joules * 1e6) as u64);
    let wrap = range.map(|range| Wrap { range: energy(range), ceiling: None });
    Value::Counter(Counter { energy: energy(range.map_or(joules, |range| joules % range)), wrap })
}
