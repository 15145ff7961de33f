//! A time in which the same jobs ran, and what the node used in it.

use std::rc::Rc;
use std::time::Duration;

use super::JobId;
use super::split::{Pools, Split};
use crate::model::Model;
use crate::{Energy, Fraction, GpuDevice, Moment};

/// A part of an interval in which no job starts, ends or pauses. Each step's start divides it into spans.
#[derive(Debug)]
pub struct Segment {
    pub from: Moment,
    pub to: Moment,
    pub model: Option<Model>,
    pub busy_gpus: Vec<String>,
    /// The jobs that ran, in the order of their numbers.
    pub jobs: Vec<JobId>,
    /// Only with shares. Otherwise each job is charged the whole node.
    pub split: Option<Split>,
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
    /// Only with shares.
    pub pools: Option<Pools>,
}

#[derive(Debug)]
pub struct GpuSpan {
    pub key: String,
    pub name: String,
    pub device: Option<GpuDevice>,
    pub energy: Energy,
    pub is_idle: bool,
}

/// What one job is charged for a span.
pub struct JobCharge {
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

    fn shares(&self) -> Option<(&Split, &Pools)> {
        self.segment.split.as_ref().zip(self.pools.as_ref())
    }

    fn energy_of(&self, index: usize) -> Energy {
        self.shares().map_or(self.energy, |(split, pools)| split.share(pools, index))
    }

    /// Each job that ran, with what it is charged.
    pub fn jobs(&self) -> impl Iterator<Item = (JobId, Energy)> {
        self.segment.jobs.iter().enumerate().map(|(index, &id)| (id, self.energy_of(index)))
    }

    /// What a step of `job` is charged. A command outside Slurm has no job, and is charged the whole node.
    pub fn charge(&self, job: Option<JobId>) -> Energy {
        job.map_or(self.energy, |job| {
            self.segment.jobs.binary_search(&job).map_or(Energy::ZERO, |index| self.energy_of(index))
        })
    }

    /// The charge of the job at `index`, by component.
    pub fn job_charge(&self, index: usize) -> JobCharge {
        let energy = self.energy_of(index);
        let Some((split, pools)) = self.shares() else {
            let gpus = self.gpus.iter().map(|gpu| gpu.energy).enumerate().collect();
            return JobCharge { energy, gpus, of_cpu: Fraction::ONE };
        };
        let gpus: Vec<_> = split.gpu_shares(pools, index).collect();
        // CPU and memory energy are split in the same proportion as all energy other than that of the held GPUs.
        let own_gpus = gpus.iter().map(|&(_, energy)| energy).sum();
        let held_gpus = pools.held_gpus().map(|place| self.gpus[place].energy).sum();
        JobCharge { energy, gpus, of_cpu: (energy - own_gpus).of(self.energy - held_gpus) }
    }

    pub fn unallocated(&self) -> Energy {
        match self.pools {
            Some(_) => self.energy - self.jobs().map(|(_, energy)| energy).sum(),
            None if self.segment.jobs.is_empty() => self.energy,
            None => Energy::ZERO,
        }
    }
}
