//! The ledger's figures as people and tools see them.

use super::{Attribution, Coverage, Energy, Fault, JobId, JobUsage, Moment, Power, Status};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Summary {
    /// When the summary was drawn up.
    pub at: Moment,
    /// The meter that gives the node's total, or `gpus` where only they have meters.
    pub active: Option<String>,
    /// When that meter last gave a good reading.
    pub read_at: Option<Moment>,
    /// Whether the GPUs' own meters are added to the active meter's figure.
    pub gpus_added: bool,
    /// The node's total. It never falls.
    pub energy: Energy,
    /// The part of `energy` that bridges gaps. It falls when a counter replaces an estimate.
    pub estimated: Energy,
    pub power: Option<Power>,
    pub mean_power: Option<Power>,
    pub components: Vec<Component>,
    pub meters: Vec<MeterSummary>,
    pub attribution: Attribution,
    pub steps: Vec<StepSummary>,
    /// The running jobs.
    pub jobs: Vec<JobSummary>,
    /// With shares, the energy that was charged to no job. It never falls.
    pub unattributed: Option<Energy>,
    /// With shares, the idle power in use: the configured one, else the learned one.
    pub idle_power: Option<Power>,
    /// Since when the node's total and its components are counted.
    pub began: Option<Moment>,
    /// Whether the total covers only a part of the node.
    pub partial: bool,
    /// Whether the node's meter was seen to follow the GPUs' load. `None` until there has been one.
    pub follows_gpus: Option<bool>,
    /// The watts that the node draws for each watt of its fast meters, once that is learned.
    pub gain: Option<f64>,
}

/// One entry of the breakdown: `cpu`, `memory`, a GPU or a sensor label.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Component {
    pub name: String,
    pub energy: Energy,
    pub power: Option<Power>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct MeterSummary {
    pub name: String,
    pub status: Status,
    /// Why its last attempt failed.
    pub fault: Option<Fault>,
    /// Known once it has given a reading.
    pub coverage: Option<Coverage>,
    pub watts_only: bool,
    pub read_at: Option<Moment>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct StepSummary {
    /// As Slurm writes it, such as `17.0` or `17.batch`.
    pub name: String,
    /// `None` for a command under `sjoule run`.
    pub job: Option<JobId>,
    pub began: Moment,
    pub energy: Energy,
    pub power: Option<Power>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobSummary {
    pub id: JobId,
    pub energy: Energy,
    pub power: Option<Power>,
    pub began: Moment,
    /// All that the job has used on this node since `began`.
    pub usage: JobUsage,
}

impl Summary {
    /// In whole joules and watts, which is all that users other than root may see: finer readings
    /// of power leak what the processor is computing.
    pub fn coarse(mut self) -> Self {
        let components = self.components.iter_mut().map(|part| (&mut part.energy, &mut part.power));
        let steps = self.steps.iter_mut().map(|step| (&mut step.energy, &mut step.power));
        let jobs = self.jobs.iter_mut().map(|job| (&mut job.energy, &mut job.power));
        let node = [(&mut self.energy, &mut self.power), (&mut self.estimated, &mut self.mean_power)];
        for (energy, power) in components.chain(steps).chain(jobs).chain(node) {
            (*energy, *power) = (energy.rounded(), power.map(Power::rounded));
        }
        self.jobs.iter_mut().for_each(|job| job.usage = job.usage.rounded());
        self.gain = self.gain.map(|gain| (gain * 1000.0).round() / 1000.0);
        self.unattributed = self.unattributed.map(Energy::rounded);
        self.idle_power = self.idle_power.map(Power::rounded);
        self
    }
}
