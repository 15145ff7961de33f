//! Loads that never stand still.

/// Seeded random numbers, by SplitMix64.
#[derive(Clone, Debug)]
pub struct Dice(pub u64);

impl Dice {
    pub fn between(&mut self, low: f64, high: f64) -> f64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        low + (high - low) * ((mixed ^ (mixed >> 31)) as f64 / u64::MAX as f64)
    }

    /// Each factor of ten in the range is as likely as any other.
    pub fn of_any_size(&mut self, low: f64, high: f64) -> f64 {
        self.between(low.ln(), high.ln()).exp()
    }
}

/// A step's load over time, from 0 to about 1.
#[derive(Clone, Debug)]
pub enum Shape {
    /// A training loop: at work for the part `duty` of each period, and loading data in between.
    Loop {
        period: f64,
        duty: f64,
    },
    Noise(Dice),
    Ramps {
        period: f64,
    },
    /// Levels that last for some seconds each. This has the level, and until when it lasts.
    Phases(Dice, f64, f64),
}

impl Shape {
    pub const TRAINING: Self = Self::Loop { period: 2.5, duty: 0.7 };

    pub fn any(dice: &mut Dice) -> Self {
        let (period, own) = (dice.of_any_size(0.7, 20.0), Dice(dice.between(0.0, 1e9) as u64));
        match dice.between(0.0, 4.0) as u8 {
            0 => Self::Loop { period, duty: dice.between(0.4, 0.9) },
            1 => Self::Noise(own),
            2 => Self::Ramps { period: 4.0 * period },
            _ => Self::Phases(own, 0.0, 0.0),
        }
    }

    /// The load `second` seconds after the step's start. The calls must be in order of time.
    pub fn level(&mut self, second: f64) -> f64 {
        match self {
            Self::Loop { period, duty } if (second / *period).fract() < *duty => 1.0,
            Self::Loop { .. } => 0.17,
            Self::Noise(dice) => dice.between(0.6, 1.2),
            Self::Ramps { period } => 0.2 + 0.8 * (second / *period).fract(),
            Self::Phases(dice, level, until) => {
                if second >= *until {
                    (*level, *until) = (dice.between(0.05, 1.0), second + dice.of_any_size(2.0, 60.0));
                }
                *level * dice.between(0.93, 1.0)
            }
        }
    }
}
