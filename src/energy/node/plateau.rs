//! Tells for how long a power has been steady.

use std::time::Duration;

use crate::energy::{Fraction, Moment, Power};

/// The mean follows the values of about this long.
const MEMORY: Duration = Duration::from_secs(12);

/// The latest run of values that lie close together.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Plateau {
    pub since: Moment,
    pub until: Moment,
    pub low: Power,
    pub high: Power,
    pub mean: Power,
    pub last: Power,
}

impl Plateau {
    pub fn new(power: Power, at: Moment) -> Self {
        Self { since: at, until: at, low: power, high: power, mean: power, last: power }
    }

    pub fn add(&mut self, power: Power, at: Moment) {
        let (low, high) = (self.low.min(power), self.high.max(power));
        if high - low > self.tolerance() {
            *self = Self::new(power, at);
            return;
        }
        let step = at.since(self.until);
        let weight = Fraction::of_time(step, (at.since(self.since) + step).min(MEMORY));
        *self = Self {
            until: at,
            low,
            high,
            mean: self.mean + (power - self.mean) * weight,
            last: power,
            ..*self
        };
    }

    pub fn duration(&self) -> Duration {
        self.until.since(self.since)
    }

    /// A slow ramp stays within the tolerance for a while too, but its last value is always far from its mean.
    pub fn is_steady_for(&self, time: Duration) -> bool {
        self.duration() >= time && self.last.distance(self.mean) <= self.tolerance().scaled(1, 4)
    }

    fn tolerance(&self) -> Power {
        self.mean.scaled(6, 100) + Power::from_whole(6)
    }
}
