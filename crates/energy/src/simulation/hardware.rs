//! The simulated node's true power, and what its meters make of it.

use std::ops::Range;
use std::time::Duration;

use super::Work;
use crate::energy::*;

/// A part's power as a step function of time. Each entry has the second, the watts from then on, and the joules so far.
struct Load(Vec<(f64, f64, f64)>);

impl Load {
    fn joules(&self, second: f64) -> f64 {
        let (since, watts, joules) = self.0[self.0.partition_point(|entry| entry.0 <= second) - 1];
        joules + watts * (second - since)
    }

    fn set(&mut self, second: f64, watts: f64) {
        if self.0[self.0.len() - 1].1 != watts {
            self.0.push((second, watts, self.joules(second)));
        }
    }
}

/// The node's own meter. It renews its figure every `refresh` seconds, and shows it `delay` seconds late.
#[derive(Clone, Copy, Debug)]
pub struct Bmc {
    /// The time over which its watts are a mean. `None` makes it a counter.
    pub window: Option<f64>,
    pub refresh: f64,
    pub delay: f64,
    /// Its watts are a multiple of `step`, and are off by up to this part of themselves.
    pub step: f64,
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
    /// For each watt on the processors, and on the GPU.
    pub gains: [f64; 2],
    /// The watts that the supplies lose, and that the fans come to draw, under a kilowatt of work. The first grow
    /// with the square of the work, and the second with its power of 1.5.
    pub supplies: f64,
    pub fans: f64,
    /// The most watts by which the fans speed up, and slow down, in a second.
    pub fan_ramps: [f64; 2],
}

/// The processors idle at 100 W, the GPU at 60 W, and the rest at 50 W.
const IDLE: Work = [100.0, 60.0, 50.0];

pub struct Hardware {
    loads: [Load; 3],
    work: Work,
    /// The fans' watts, and when they were last updated.
    fans: (f64, f64),
    pub losses: Losses,
    pub bmc: Bmc,
    /// How high RAPL reads, if there is RAPL.
    pub rapl: Option<f64>,
    has_gpu: bool,
    /// The seconds that the GPU's driver takes to load.
    pub gpu_start: f64,
    pub gpu_lost: Range<f64>,
    pub mute: Range<f64>,
    pub frozen_at: f64,
    /// What the BMC's counter is ahead of the truth, and what its next reading is too high by.
    pub offset: f64,
    pub spike: f64,
}

impl Hardware {
    pub fn new(bmc: Bmc, rapl: Option<f64>, has_gpu: bool, losses: Losses) -> Self {
        let idle = [IDLE[0], if has_gpu { IDLE[1] } else { 0.0 }, IDLE[2]];
        Self {
            loads: idle.map(|watts| Load(vec![(-3600.0, watts, 0.0)])),
            work: [0.0; 3],
            fans: (0.0, 0.0),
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
        let (Losses { gains, supplies, fans, fan_ramps: [up, down] }, (speed, then)) =
            (self.losses, self.fans);
        let kilowatts = |work: Work| (work[0] + work[1]).max(0.0) / 1000.0;
        let wanted = fans * kilowatts(self.work).powf(1.5);
        self.fans = (wanted.clamp(speed - down * (second - then), speed + up * (second - then)), second);
        self.work = std::array::from_fn(|part| self.work[part] + change[part]);
        let [cpu, gpu, other] = self.work;
        let lost = cpu * gains[0] + gpu * gains[1] + supplies * kilowatts(self.work).powi(2) + self.fans.0;
        let watts = [IDLE[0] + cpu, if self.has_gpu { IDLE[1] + gpu } else { 0.0 }, IDLE[2] + other + lost];
        self.loads.iter_mut().zip(watts).for_each(|(load, watts)| load.set(second, watts));
    }

    pub fn joules(&self, second: f64) -> f64 {
        self.loads.iter().map(|load| load.joules(second)).sum()
    }

    pub fn rapl(&self, second: f64) -> Option<Reading> {
        let sample = Sample::counted(
            "package-0",
            Part::Cpu,
            Ok(counter(self.loads[0].joules(second) * self.rapl?, None)),
        );
        Some(Reading::new(Coverage::Processors, vec![sample]))
    }

    pub fn gpu(&self, second: f64) -> Option<Reading> {
        let sample = Sample::counted(
            "GPU-0",
            Part::Gpu("gpu0".into()),
            Ok(counter(self.loads[1].joules(second), None)),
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
            |second| self.joules(second) - if covers_gpu { 0.0 } else { self.loads[1].joules(second) };
        let value = match window {
            Some(window) => {
                let off = super::work::Dice(renewals.to_bits()).between(-noise, noise);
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
