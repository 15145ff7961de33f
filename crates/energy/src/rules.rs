//! The settings that affect the accounting.

use super::Power;

/// An entry for [`Rules::order`]. It lets the GPUs' meters give the total while the node has no other meter.
pub const GPUS_ALONE: &str = "gpus";

/// The rules are stored with the ledger, so that a step can carry on without slurmd.
#[derive(Clone, Debug, PartialEq)]
pub struct Rules {
    /// The meters that may give the node's total, best first.
    pub order: Vec<String>,
    pub gpus: GpuPolicy,
    pub attribution: Attribution,
    /// The node's idle power, if the site has set it.
    pub idle: Option<Power>,
    /// `EnergyMaxWatts`: a reading that implies more power is not believed.
    pub limit: Power,
    /// Whether a step is charged for the time since a reading that is no longer fresh.
    pub extrapolate: bool,
    pub calibration: f64,
    /// Whether the model may combine the fast meters with the node's meter.
    pub fusion: bool,
}

impl Default for Rules {
    fn default() -> Self {
        Self {
            order: Vec::new(),
            gpus: GpuPolicy::Auto,
            attribution: Attribution::Node,
            idle: None,
            limit: Power::from_whole(30_000),
            extrapolate: true,
            calibration: 1.0,
            fusion: true,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum GpuPolicy {
    #[default]
    Auto,
    Included,
    Separate,
    Ignore,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Attribution {
    #[default]
    Node,
    Share,
}
