//! One line of a record file. This is a public format: fields may be added, and none may change.

use std::ops::{AddAssign, Range};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::unix_seconds;

/// It changes only if a reader of this release would misread a line.
pub const FORMAT: u32 = 1;

/// What one node and its jobs used between two times.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Line {
    pub format: u32,
    pub node: String,
    #[serde(with = "unix_seconds")]
    pub start: Timestamp,
    /// `start` plus the time that passed on the monotonic clock.
    #[serde(with = "unix_seconds")]
    pub end: Timestamp,
    /// The start of the kernel's boot ID. With `uptime_ms`, it shows whether the wall clock was set.
    #[serde(default)]
    pub boot: String,
    /// The monotonic clock at `start`.
    #[serde(default)]
    pub uptime_ms: u64,
    /// The meter that gave the node's total. Without one, the node's energy is unknown.
    pub meter: Option<String>,
    pub covers: Option<Covers>,
    pub status: MeterStatus,
    /// The value of `EnergyAttribution`.
    pub attribution: String,
    /// The factor that the figures have been multiplied by, unless it is 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub calibration: Option<f64>,
    pub joules: u64,
    pub estimated_joules: u64,
    /// The part of `joules` in which no job ran or, with shares, that no job was charged.
    pub unallocated_joules: u64,
    pub jobs: Vec<JobEntry>,
}

impl Line {
    pub fn span(&self) -> Range<Timestamp> {
        self.start..self.end
    }

    pub fn has_shares(&self) -> bool {
        self.attribution == "share"
    }

    /// Whether the node's energy was measured or estimated. Otherwise it is unknown.
    pub fn is_metered(&self) -> bool {
        self.meter.is_some() || self.joules > 0
    }
}

/// What the node's total includes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Covers {
    Node,
    /// Only the processors, memory or GPUs that have meters of their own.
    Part,
    /// A value that a later release has added.
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MeterStatus {
    #[default]
    Ok,
    Failing,
    /// A value that a later release has added.
    #[serde(other)]
    Unknown,
}

/// What one job used on the node during a line.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobEntry {
    /// Slurm's own number, which sacct calls `JobIDRaw`.
    pub job: u32,
    #[serde(with = "unix_seconds")]
    pub start: Timestamp,
    #[serde(with = "unix_seconds")]
    pub end: Timestamp,
    /// Whether the job's last step on the node ended at `end`. Without an extern step, another may follow.
    #[serde(default)]
    pub ended: bool,
    pub joules: u64,
    pub estimated_joules: u64,
    #[serde(flatten)]
    pub components: Components,
    #[serde(default)]
    pub gpus: Vec<GpuEntry>,
    pub peak_watts: u64,
    /// The seconds that each of `watts` stands for. The last may stand for fewer.
    pub interval: u32,
    /// The mean power from `start` on.
    pub watts: Vec<u32>,
    /// Empty until the job's first mark on this node. Their joules add up to the entry's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub phases: Vec<PhaseEntry>,
}

/// What a job used in one phase during an entry.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PhaseEntry {
    pub name: String,
    pub seconds: f64,
    /// Negative if a late meter has taken back a part of what an earlier entry had for it.
    pub joules: i64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpu: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gpu: Option<u64>,
    /// These have a figure for each of the entry's GPUs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub idle_seconds: Vec<f64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub idle_joules: Vec<u64>,
    /// Each time that it began, in seconds after the entry's start.
    #[serde(default)]
    pub starts: Vec<f64>,
}

impl JobEntry {
    pub fn span(&self) -> Range<Timestamp> {
        self.start..self.end
    }
}

/// The parts of a job's joules. A part that has no meter is `None`, and its energy is in `other`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Components {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpu: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gpu: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub other: Option<u64>,
}

impl Components {
    pub fn named(self) -> [(&'static str, Option<u64>); 4] {
        [("cpu", self.cpu), ("memory", self.memory), ("gpu", self.gpu), ("other", self.other)]
    }
}

impl AddAssign for Components {
    fn add_assign(&mut self, more: Self) {
        let mine = [&mut self.cpu, &mut self.memory, &mut self.gpu, &mut self.other];
        for (sum, (_, joules)) in mine.into_iter().zip(more.named()) {
            *sum = joules.map(|joules| joules.saturating_add(sum.unwrap_or(0))).or(*sum);
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GpuEntry {
    /// Such as `gpu0`.
    pub name: String,
    pub uuid: String,
    pub joules: u64,
    /// The job's time in which the GPU did no work.
    pub idle_seconds: f64,
    /// The part of `joules` that it used in that time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub idle_joules: Option<u64>,
    /// Without shares: whether Slurm gave it to the job, if the node knows that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub held: Option<bool>,
    /// The limit that it had for most of the entry, if it shows one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub power_limit_watts: Option<u64>,
}

impl GpuEntry {
    pub fn may_be_held(&self) -> bool {
        self.held != Some(false)
    }
}
