//! A job's receipt: the sum of its runs. The names of the fields are those of `sjoule job --json`.

mod job;
mod name;
mod parts;
mod phases;
mod sources;
mod sum;
mod timeline;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;
use sjoule_energy::UsualLimit;
use sjoule_node::records::{Components, unix_seconds};

#[cfg(test)]
pub(crate) use self::job::Job;
pub use self::job::{last_job, own_job};
pub use self::name::JobName;
pub use self::parts::{PartUse, Resources};
pub use self::phases::{PhaseStart, PhaseUse};
pub use self::sources::Sources;
use crate::records::{GpuChoice, PowerPoint, mean_watts};
use crate::run_energy::FigureSource;
use crate::time::TimeRange;

/// sacct's seconds are whole, which is too coarse for the power of anything shorter.
const LEAST_TIMED_SECONDS: u64 = 10;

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
    /// `node`, `share` or `mixed`. `None` if the job has no records.
    pub attribution: Option<&'static str>,
    pub components: Components,
    /// In the order in which they first came. They add up to `joules`, unless the job has made no mark.
    pub phases: Vec<PhaseUse>,
    /// When the phases began on the first node. Empty for an array, whose tasks each have their own.
    pub marks: Vec<PhaseStart>,
    pub steps: Vec<PartUse>,
    /// Those of an array. The one that used the most comes first.
    pub tasks: Vec<PartUse>,
    pub nodes: Vec<NodeUse>,
    pub gpus: Vec<GpuUse>,
    pub timeline: Vec<PowerPoint>,
    /// The caller puts the `caveats` into words here.
    pub notes: Vec<String>,
    #[serde(skip)]
    pub resources: Resources,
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
    /// Whether the receipt is for a step, of which the records have no figure.
    pub is_step: bool,
    /// The nodes that made no marks, and were split at the times of another's.
    pub unmarked_nodes: BTreeSet<String>,
    /// The nodes whose own marks leave out some of the first node's phases.
    pub nodes_with_other_phases: BTreeSet<String>,
    pub gpu_choice: GpuChoice,
    /// Whether it was charged for GPUs that were not its own, as a part of its whole nodes.
    pub has_other_gpus: bool,
    /// The nodes that it was charged in whole while another job ran there too.
    pub shared_nodes: BTreeSet<String>,
    /// Whether its own runs had a node at the same time. Without records, that does not say how they were charged.
    pub overlaps_itself: bool,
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
    /// The part of `joules` that it used without work.
    pub idle_joules: u64,
    /// How long the job had it.
    pub seconds: f64,
    #[serde(rename = "power_limit_watts", serialize_with = "watts")]
    pub limit: UsualLimit,
}

fn watts<S: serde::Serializer>(limit: &UsualLimit, serializer: S) -> Result<S::Ok, S::Error> {
    limit.watts().serialize(serializer)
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
    /// `None` if some of the energy is unknown, or may be counted several times.
    pub fn mean_watts(&self) -> Option<f64> {
        let Caveats { is_step, overlaps_itself, .. } = self.caveats;
        // sacct's seconds are whole, which is too coarse for a short job. A step has no others.
        let recorded: f64 = self.timeline.iter().map(|point| point.seconds).sum();
        let is_recorded = !is_step && (recorded - self.seconds as f64).abs() <= 2.0;
        let seconds = if is_recorded { recorded } else { self.seconds as f64 };
        let joules = match overlaps_itself {
            true => self.joules_counted_once().filter(|_| self.unrecorded_joules == 0)?,
            false => self.joules as f64,
        };
        (self.complete && seconds > 0.0 && !(is_step && self.seconds < LEAST_TIMED_SECONDS))
            .then(|| joules / seconds)
    }

    /// What the nodes used, if `joules` has some of that several times. What the records lack counts as it was charged.
    /// The records do not tell steps apart.
    pub fn joules_counted_once(&self) -> Option<f64> {
        let is_multiple = self.caveats.overlaps_itself && self.attribution.is_some() && !self.caveats.is_step;
        let recorded: f64 = self.timeline.iter().map(|point| point.watts * point.seconds).sum();
        is_multiple.then(|| (recorded + self.unrecorded_joules as f64).min(self.joules as f64))
    }

    pub fn idle_gpu_joules(&self) -> Option<u64> {
        self.gpus.iter().map(|gpu| gpu.idle_joules).reduce(u64::saturating_add)
    }

    /// The time that a graph shows. sacct's seconds are whole, so the records' times are taken where they are as near.
    pub fn drawn_time(&self) -> Range<Timestamp> {
        let nearest = |slurms: Timestamp, recorded: Option<Timestamp>| {
            recorded.filter(|time| time.duration_since(slurms).abs().as_secs() < 2).unwrap_or(slurms)
        };
        let (first, last) = (self.timeline.first(), self.timeline.last());
        nearest(self.start, first.map(|point| point.time))
            ..nearest(self.end, last.map(|point| point.span().end))
    }

    /// The mean watts in each of `count` equal parts of that time. `None` where they are unknown.
    pub fn columns(&self, count: usize) -> Vec<Option<f64>> {
        mean_watts(&self.timeline, &self.drawn_time(), count)
    }

    /// The stretches of those columns that each lie mostly in one phase, with its name.
    pub fn phase_columns(&self, count: usize) -> Vec<(Range<usize>, &str)> {
        let mut stretches = Vec::<(Range<usize>, &str)>::new();
        let time = self.drawn_time();
        let columns = time.columns(count).zip(self.columns(count)).enumerate();
        for (index, (column, _)) in columns.filter(|(_, (_, watts))| watts.is_some()) {
            let marks =
                &self.marks[self.marks.partition_point(|mark| mark.time <= column.start).saturating_sub(1)..];
            let ends = marks.iter().skip(1).map(|next| next.time).chain([column.end]);
            let mut lengths = BTreeMap::<&str, Duration>::new();
            for (mark, end) in marks.iter().zip(ends).take_while(|(mark, _)| mark.time < column.end) {
                *lengths.entry(&mark.name).or_default() += (mark.time..end).within(&column).length();
            }
            let Some((name, _)) = lengths.into_iter().max_by_key(|&(_, length)| length) else { continue };
            match stretches.last_mut().filter(|(stretch, last)| stretch.end == index && *last == name) {
                Some((stretch, _)) => stretch.end += 1,
                None => stretches.push((index..index + 1, name)),
            }
        }
        stretches
    }
}
