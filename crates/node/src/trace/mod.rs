//! A trace: all that the sampler puts into its ledger, in order. `docs/traces.md` describes the format.
//!
//! The sampler and `sjoule compare` write traces, and `sjoule replay` reads them.
#![forbid(unsafe_code)]

pub mod learned;
mod write;

use sjoule_energy::{Energy, Fault, FaultKind, Moment, Power, Reading};

pub use self::write::to_csv;
use crate::config::Settings;

/// The titles of the columns. A trace needs only the first four.
pub const COLUMNS: [&str; 7] = ["seconds", "kind", "name", "value", "at", "meter", "details"];

/// The keys that bear on a step's figure, or on what it means.
pub const SETTINGS: [&str; 7] = [
    "EnergySource",
    "EnergyGPUs",
    "EnergyAttribution",
    "EnergyMaxWatts",
    "EnergyCalibration",
    "EnergyFusion",
    "EnergyIPMICalcAdjustment",
];

/// The values of the detail `fault`.
pub const FAULTS: [(&str, FaultKind); 5] = [
    ("failing", FaultKind::Failing),
    ("absent", FaultKind::Absent),
    ("unsupported", FaultKind::Unsupported),
    ("unreachable", FaultKind::Unreachable),
    ("denied", FaultKind::Denied),
];

/// The meter of a processor's or a memory's row that names none.
pub const PROCESSORS: &str = "rapl";
/// The key of the channel of a node's row that names no meter.
pub const NODE_CHANNEL: &str = "node";

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    /// When the sampler learned of it.
    pub now: Moment,
    /// The moment that it is about, such as when the meter was asked.
    pub at: Moment,
    pub item: Item,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Item {
    /// The trace begins, or goes on after a gap. The value is sjoule's release. Its settings, its running steps, its
    /// meters' recent watts and what it has learned follow.
    Start(String),
    Setting(String, String),
    Learned(learned::Fact),
    /// The verdict on whether the node's meter covers the GPUs.
    FollowsGpus(bool),
    /// This many rows are missing before this one, because their reader was too slow.
    Dropped(u64),
    Reading(String, Reading),
    /// The watts that one channel of a meter showed before the trace or its gap, and its lowest and highest so far.
    Recent(String, Reading, Option<[Power; 2]>),
    Failure(String, Fault),
    Deactivate(String),
    Forget(String),
    ReleaseGpus,
    Cut,
    Step(String, StepEvent),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StepEvent {
    Begin,
    /// It began earlier, and has been charged this much.
    Running(Energy),
    Suspend,
    Resume,
    /// Slurm asked for its figure.
    Ask,
    End,
}

pub fn header() -> String {
    COLUMNS.join(",") + "\n"
}

/// What every trace begins with.
pub fn start(settings: &Settings) -> Vec<Item> {
    let shown = settings.shown().filter(|(key, _)| SETTINGS.contains(key));
    let settings = shown.map(|(key, value)| Item::Setting(key.into(), value));
    [Item::Start(env!("CARGO_PKG_VERSION").into())].into_iter().chain(settings).collect()
}
