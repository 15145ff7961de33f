//! A job's receipt: the sum of its runs. The names of the fields are those of `sjoule job --json`.

mod job;
mod sources;
mod sum;

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde::Serialize;
use sjoule_node::records::{Components, unix_seconds};

#[cfg(test)]
pub(crate) use self::job::Job;
pub use self::job::own_id;
pub use self::sources::Sources;
use crate::records::{PowerPoint, mean_watts};
use crate::run_energy::FigureSource;

#[derive(Debug, Default, Serialize)]
pub struct Receipt {
    pub job: String,
    pub name: String,
    pub user: String,
    pub state: String,
    #[serde(with = "unix_seconds")]
    pub start: Timestamp,
    #[serde(with = "unix_seconds")]
    pub end: Timestamp,
    /// The time in which any of it ran.
    pub seconds: u64,
    /// The number of an array's tasks, or of a heterogeneous job's components. Otherwise 1.
    pub parts: usize,
    pub runs: usize,
    pub joules: u64,
    /// Where the figures of its runs come from.
    pub sources: BTreeSet<FigureSource>,
    /// Whether `joules` is all that the job has used. If not, it has used more.
    pub complete: bool,
    /// The part of `joules` that only Slurm knows of. The components, nodes and timeline lack it.
    pub unrecorded_joules: u64,
    /// `None` if the job has no records.
    pub estimated_joules: Option<u64>,
    pub slurm_joules: Option<u64>,
    pub kwh: f64,
    pub facility_kwh: Option<f64>,
    pub co2e_kg: Option<f64>,
    pub cost: Option<f64>,
    pub peak_watts: Option<u64>,
    pub components: Components,
    pub nodes: Vec<NodeUse>,
    pub gpus: Vec<GpuUse>,
    pub timeline: Vec<PowerPoint>,
    /// The caller puts the `caveats` into words here.
    pub notes: Vec<String>,
    #[serde(skip)]
    pub caveats: Caveats,
}

/// What the reader should know about a receipt, besides what its figures show.
#[derive(Debug, Default)]
pub struct Caveats {
    /// Whether a run or a task is still pending.
    pub is_waiting: bool,
    pub is_running: bool,
    /// When the last job before this one with the same number was submitted.
    pub earlier_job: Option<Timestamp>,
    /// Whether the records, with the live figures, hold all of the job.
    pub is_recorded: bool,
    /// What the records have beyond Slurm's figure, where that is more than the usual difference.
    pub excess_joules: u64,
    /// How many runs are left out because Slurm's figure is impossible.
    pub impossible_runs: usize,
    /// Why there is no cost, or no CO2e: its file of rates does not cover the job.
    pub gap_in_rates: Option<String>,
    pub sstat_error: Option<anyhow::Error>,
    pub record_problems: Vec<String>,
}

#[derive(Debug, Default, Serialize)]
pub struct NodeUse {
    pub name: String,
    pub meter: Option<String>,
    /// `None` if nothing is known of the job on this node.
    pub joules: Option<u64>,
    pub estimated_joules: u64,
    /// Whether the meter covers only a part of the node.
    pub partial: bool,
    /// The job's time for which the node has no records.
    pub missing_seconds: u64,
}

#[derive(Debug, Default, Serialize)]
pub struct GpuUse {
    pub node: String,
    pub name: String,
    pub uuid: String,
    pub joules: u64,
    pub idle_seconds: f64,
    /// How long the job had it.
    pub seconds: f64,
}

impl GpuUse {
    pub fn idle_part(&self) -> f64 {
        if self.seconds > 0.0 { (self.idle_seconds / self.seconds).min(1.0) } else { 0.0 }
    }

    pub fn is_mostly_idle(&self) -> bool {
        self.idle_part() > 0.5
    }
}

impl Receipt {
    /// `None` if some of the energy is unknown.
    pub fn mean_watts(&self) -> Option<f64> {
        // sacct's seconds are whole, which is too coarse for a short job.
        let recorded: f64 = self.timeline.iter().map(|point| point.seconds).sum();
        let seconds =
            if (recorded - self.seconds as f64).abs() <= 2.0 { recorded } else { self.seconds as f64 };
        (self.complete && seconds > 0.0).then(|| self.joules as f64 / seconds)
    }

    /// The mean watts in each of `count` equal parts of the job's time. `None` where they are unknown.
    pub fn columns(&self, count: usize) -> Vec<Option<f64>> {
        mean_watts(&self.timeline, &(self.start..self.end), count)
    }
}
