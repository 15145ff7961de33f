//! The work of a simulated step: its watts, and how they vary over time.

use std::ops::{Add, Mul};

/// The watts that a step adds to the idle node.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    pub cpu: f64,
    pub gpu: f64,
    /// The watts that no fast meter sees, such as those of disks.
    pub unseen: f64,
}

impl Work {
    pub const NONE: Self = Self { cpu: 0.0, gpu: 0.0, unseen: 0.0 };

    pub const fn cpu(watts: f64) -> Self {
        Self { cpu: watts, ..Self::NONE }
    }

    pub const fn gpu(watts: f64) -> Self {
        Self { gpu: watts, ..Self::NONE }
    }

    pub const fn unseen(watts: f64) -> Self {
        Self { unseen: watts, ..Self::NONE }
    }
}

impl Add for Work {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self { cpu: self.cpu + other.cpu, gpu: self.gpu + other.gpu, unseen: self.unseen + other.unseen }
    }
}

impl Mul<f64> for Work {
    type Output = Self;
    fn mul(self, factor: f64) -> Self {
        Self { cpu: self.cpu * factor, gpu: self.gpu * factor, unseen: self.unseen * factor }
    }
}

/// Seeded random numbers, by SplitMix64.
#[derive(Clone, Debug)]
pub struct Random(pub u64);

impl Random {
    pub fn between(&mut self, low: f64, high: f64) -> f64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        low + (high - low) * ((mixed ^ (mixed >> 31)) as f64 / u64::MAX as f64)
    }

    /// A number whose logarithm is uniformly distributed: each factor of ten in the range is as likely as any other.
    pub fn log_uniform(&mut self, low: f64, high: f64) -> f64 {
        self.between(low.ln(), high.ln()).exp()
    }
}

/// A step's load over time, from 0 to about 1.
#[derive(Clone, Debug)]
pub enum Shape {
    /// A training loop: at work for the fraction `duty` of each period, and loading data in between.
    Loop {
        period: f64,
        duty: f64,
    },
    Noise(Random),
    Ramps {
        period: f64,
    },
    /// Random levels that last for some seconds each. The current `level` lasts up to the second `until`.
    Phases {
        random: Random,
        level: f64,
        until: f64,
    },
}

impl Shape {
    pub const TRAINING: Self = Self::Loop { period: 2.5, duty: 0.7 };

    pub fn any(random: &mut Random) -> Self {
        let (period, own) = (random.log_uniform(0.7, 20.0), Random(random.between(0.0, 1e9) as u64));
        match random.between(0.0, 4.0) as u8 {
            0 => Self::Loop { period, duty: random.between(0.4, 0.9) },
            1 => Self::Noise(own),
            2 => Self::Ramps { period: 4.0 * period },
            _ => Self::Phases { random: own, level: 0.0, until: 0.0 },
        }
    }

    /// The load `second` seconds after the step's start. The calls must be in order of time.
    pub fn level(&mut self, second: f64) -> f64 {
        match self {
            Self::Loop { period, duty } if (second / *period).fract() < *duty => 1.0,
            Self::Loop { .. } => 0.17,
            Self::Noise(random) => random.between(0.6, 1.2),
            Self::Ramps { period } => 0.2 + 0.8 * (second / *period).fract(),
            Self::Phases { random, level, until } => {
                if second >= *until {
                    (*level, *until) = (random.between(0.05, 1.0), second + random.log_uniform(2.0, 60.0));
                }
                *level * random.between(0.93, 1.0)
            }
        }
    }
}
