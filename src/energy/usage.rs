//! What a job and its node used in a span of time. Records are made of these.

use std::time::Duration;

use super::{Attribution, Energy, JobId, Moment, Power, Status};

/// A job's energy on this node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobUsage {
    pub energy: Energy,
    /// The part of `energy` that bridges gaps in the readings.
    pub estimated: Energy,
    /// `None` where nothing measures it. The components add up to at most `energy`.
    pub cpu: Option<Energy>,
    pub memory: Option<Energy>,
    /// With shares, the GPUs that the job held. Otherwise all of the node's.
    pub gpus: Vec<GpuUsage>,
    pub peak: Option<Power>,
    /// The job's mean power since the last period closed, in spans of at most a minute.
    pub timeline: Vec<PowerSpan>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct GpuUsage {
    /// Its UUID, or its PCI address where it has none.
    pub key: String,
    /// Such as `gpu0`.
    pub name: String,
    pub energy: Energy,
    pub idle: Duration,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PowerSpan {
    pub from: Moment,
    pub to: Moment,
    pub power: Power,
}

/// The node's energy between two moments. Each period begins where the one before ended.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Period {
    pub from: Moment,
    pub to: Moment,
    /// The wall clock's time since the epoch at `to`.
    pub wall_to: Duration,
    /// The meter that gave the node's total at `to`.
    pub meter: Option<String>,
    /// `Failing` if that meter, or a better one, was failing at `to`.
    pub status: Status,
    /// Whether the total covers only a part of the node.
    pub partial: bool,
    pub attribution: Attribution,
    pub calibration: f64,
    pub energy: Energy,
    pub estimated: Energy,
    /// The energy while no job ran or, with shares, that was charged to no job.
    pub unallocated: Energy,
    pub jobs: Vec<JobPeriod>,
}

/// A job's part of a period.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobPeriod {
    pub id: JobId,
    pub from: Moment,
    pub to: Moment,
    /// Whether the job's last step on this node ended at `to`. Without an extern step, another may follow.
    pub ended: bool,
    pub usage: JobUsage,
}
