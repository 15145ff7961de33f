//! A time in which the same jobs ran, and what the node used in it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use super::JobId;
use super::split::{JobInterval, Pools, Split};
use crate::meters::utilisation::Idleness;
use crate::model::Model;
use crate::{Energy, Fraction, GpuDevice, Moment, Power};

/// A part of an interval in which no job starts, ends or pauses. Each step's start divides it into spans.
#[derive(Debug)]
pub struct Segment {
    pub from: Moment,
    pub to: Moment,
    pub model: Option<Model>,
    pub idle_gpus: Rc<[(String, Idleness)]>,
    pub gpu_limits: Rc<[(String, Power)]>,
    /// When each job ran in the whole interval, sorted by job and then by time.
    pub job_times: Rc<[JobTime]>,
    /// Of the jobs that ran in this segment.
    pub split: Split,
}

/// A time within one interval in which a job ran without a pause.
#[derive(Debug)]
pub struct JobTime {
    pub job: JobId,
    pub time: Range<Moment>,
    pub split_by: JobInterval,
}

#[derive(Debug)]
pub struct Span {
    pub segment: Rc<Segment>,
    pub from: Moment,
    pub to: Moment,
    pub energy: Energy,
    pub estimated: Energy,
    pub cpu: Option<Energy>,
    pub memory: Option<Energy>,
    pub gpus: Vec<GpuSpan>,
    /// Only with shares. Otherwise each job is charged the whole node.
    pub pools: Option<Pools>,
    /// For each job that has marks within it: the same time, divided at those.
    pub pieces: BTreeMap<JobId, Vec<Span>>,
}

#[derive(Debug)]
pub struct GpuSpan {
    pub key: String,
    pub name: String,
    pub device: Option<GpuDevice>,
    pub energy: Energy,
    pub idleness: Idleness,
}

/// What one job is charged for a span.
pub struct JobCharge {
    pub job: JobId,
    pub energy: Energy,
    /// The part of `energy` that is for each of its GPUs, by the GPU's place in the span's list.
    pub gpus: Vec<(usize, Energy)>,
    /// Its part of the energy of the processors and the memory.
    pub of_cpu: Fraction,
}

impl Span {
    pub fn duration(&self) -> Duration {
        self.to.since(self.from)
    }

    pub fn running(&self) -> impl Iterator<Item = &JobTime> {
        self.segment.job_times.iter().filter(|job| job.time.contains(&self.from))
    }

    fn energy_of(&self, job: &JobTime) -> Energy {
        self.pools.as_ref().map_or(self.energy, |pools| self.segment.split.share(pools, &job.split_by))
    }

    /// Each job that ran, with what it is charged.
    pub fn jobs(&self) -> impl Iterator<Item = (JobId, Energy)> {
        self.running().map(|job| (job.job, self.energy_of(job)))
    }

    /// What a step of `job` is charged. A command outside Slurm has no job, and is charged the whole node.
    pub fn charge(&self, job: Option<JobId>) -> Energy {
        let (Some(id), times) = (job, &self.segment.job_times) else { return self.energy };
        // The job's first time that ends after this span begins.
        let found = times.get(times.partition_point(|job| (job.job, job.time.end) <= (id, self.from)));
        found
            .filter(|job| job.job == id && job.time.start <= self.from)
            .map_or(Energy::ZERO, |job| self.energy_of(job))
    }

    /// The charge of a job that ran, by component.
    pub fn job_charge(&self, job: &JobTime) -> JobCharge {
        let energy = self.energy_of(job);
        let Some(pools) = &self.pools else {
            let gpus = self.gpus.iter().map(|gpu| gpu.energy).enumerate().collect();
            return JobCharge { job: job.job, energy, gpus, of_cpu: Fraction::ONE };
        };
        let gpus: Vec<_> = pools.gpu_shares(&job.split_by.activity.gpus).collect();
        // CPU and memory energy are split in the same proportion as all energy other than that of the held GPUs.
        let own_gpus = gpus.iter().map(|&(_, energy)| energy).sum();
        let held_gpus = pools.held_gpus().map(|place| self.gpus[place].energy).sum();
        JobCharge { job: job.job, energy, gpus, of_cpu: (energy - own_gpus).of(self.energy - held_gpus) }
    }

    pub fn unallocated(&self) -> Energy {
        match self.pools {
            Some(_) => self.energy - self.jobs().map(|(_, energy)| energy).sum(),
            None if self.segment.split.is_empty() => self.energy,
            None => Energy::ZERO,
        }
    }
}
