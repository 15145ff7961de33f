//! The ledger's figures as people and tools see them.

use std::time::Duration;

use super::{
    Attribution, Coverage, Energy, Fault, Fit, Gain, JobId, JobUsage, Moment, Power, Response, Status,
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Summary {
    /// When the summary was made.
    pub at: Moment,
    /// The meter that gives the node's total, or `gpus` if only the GPUs have meters.
    pub active: Option<String>,
    /// When that meter last gave a good reading.
    pub read_at: Option<Moment>,
    /// Whether the GPUs' own meters are added to the active meter's figure.
    pub gpus_added: bool,
    /// The node's total. It never falls.
    pub energy: Energy,
    /// Up to when `energy` is counted. `None` from release 0.2 and before.
    pub counted_to: Option<Moment>,
    /// The part of `energy` that was estimated during gaps. It falls when a counter replaces an estimate.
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
    /// Whether the node's meter was seen to follow the GPUs' load. `None` until the GPUs have had a load.
    pub follows_gpus: Option<bool>,
    /// What was learned of the node, once its meter has been compared with the fast ones.
    pub model: Option<ModelSummary>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ModelSummary {
    /// Whether the model gives the total. If not, the node's meter is a quick counter, and the model only fills its
    /// gaps.
    pub gives_total: bool,
    /// Has a gain only for the fast meters that the node has. Its rest includes the fans.
    pub fit: Fit,
    pub response: Response,
    pub rapl_reads_high: bool,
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
    /// Why the last attempt to read the meter failed.
    pub fault: Option<Fault>,
    /// Known once the meter has given a reading.
    pub coverage: Option<Coverage>,
    pub watts_only: bool,
    pub read_at: Option<Moment>,
    /// A GPU's power limit, while it is being read and has one.
    pub limit: Option<Power>,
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
    /// Whether it has phases, also where `usage` leaves them out.
    pub has_marks: bool,
}

/// What a job used while a command ran in it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Measured {
    pub time: Duration,
    pub energy: Energy,
    pub estimated: Energy,
    /// The processors, the memory and each GPU.
    pub components: Vec<Component>,
}

impl JobSummary {
    /// In whole joules and watts.
    pub(crate) fn rounded(self) -> Self {
        let (energy, power) = (self.energy.rounded(), self.power.map(Power::rounded));
        Self { energy, power, usage: self.usage.rounded(), ..self }
    }
}

impl ModelSummary {
    fn coarse(mut self) -> Self {
        let round = |factor: f64| (factor * 1000.0).round() / 1000.0;
        let (fit, response) = (&mut self.fit, &mut self.response);
        for gain in [&mut fit.cpu, &mut fit.gpus, &mut fit.fans].into_iter().flatten() {
            *gain = Gain {
                value: round(gain.value),
                doubt: round(gain.doubt),
                seen: Duration::from_secs(gain.seen.as_secs()),
            };
        }
        for time in [&mut response.window, &mut response.delay, &mut response.refresh].into_iter().flatten() {
            *time = Duration::from_millis(100) * (time.as_secs_f64() * 10.0).round() as u32;
        }
        (fit.rest, response.resolution) = (
            fit.rest.map(|rest| Power::from_watts(rest.as_f64().round())),
            response.resolution.map(Power::rounded),
        );
        response.noise = response.noise.map(round);
        self
    }
}

impl Summary {
    /// Rounds to whole joules and watts. Users other than root may see no more, because finer readings of power leak
    /// what the processor is computing.
    pub fn coarse(mut self) -> Self {
        let components = self.components.iter_mut().map(|part| (&mut part.energy, &mut part.power));
        let steps = self.steps.iter_mut().map(|step| (&mut step.energy, &mut step.power));
        let node = [(&mut self.energy, &mut self.power), (&mut self.estimated, &mut self.mean_power)];
        for (energy, power) in components.chain(steps).chain(node) {
            (*energy, *power) = (energy.rounded(), power.map(Power::rounded));
        }
        self.jobs = self.jobs.into_iter().map(JobSummary::rounded).collect();
        self.model = self.model.map(ModelSummary::coarse);
        self.unattributed = self.unattributed.map(Energy::rounded);
        self.idle_power = self.idle_power.map(Power::rounded);
        self
    }
}
