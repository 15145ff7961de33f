//! The model of the node: its power as a function of the power of the fast meters, which are RAPL and the GPUs.

use crate::Power;

/// No node draws less than this fraction of what its fast meters read. Only a run of unlucky readings can suggest less.
pub(crate) const LEAST_PART: f64 = 0.6;

/// A value for the processors with their memory, and one for the GPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Parts {
    pub cpu: f64,
    pub gpus: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Model {
    /// The node's watts for each watt of the fast meters.
    pub gains: Parts,
    /// The power that the fast meters do not explain.
    pub rest: Power,
    /// The gains that give a lower limit for the node's power, whatever its meter says.
    pub least: Parts,
    /// The work of unread GPUs, as the node's meter shows it. It is charged only for the time after their last reading.
    pub unread: Power,
}

impl Parts {
    /// Applies these gains to `load`, and returns the watts.
    pub(crate) fn times(self, load: Self) -> f64 {
        self.cpu * load.cpu + self.gpus * load.gpus
    }

    pub fn sum(self) -> f64 {
        self.cpu + self.gpus
    }
}

impl Model {
    /// The node's power while the fast meters read `load` watts, without `unread`.
    pub fn power(&self, load: Parts) -> Power {
        let least = Power::from_watts(self.least.times(load)) - self.unread.max(Power::ZERO);
        (self.rest + Power::from_watts(self.gains.times(load))).max(least)
    }
}
