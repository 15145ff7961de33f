//! A stretch of time in which the same jobs ran, and what the node used in it.

use std::time::Duration;

use super::JobId;
use super::split::Share;
use crate::energy::{Energy, GpuDevice, Moment};

#[derive(Clone, Debug, Default)]
pub struct Span<'a> {
    pub from: Moment,
    pub to: Moment,
    pub energy: Energy,
    pub estimated: Energy,
    pub cpu: Option<Energy>,
    pub memory: Option<Energy>,
    pub gpus: Vec<GpuSpan<'a>>,
    /// The jobs that ran, in the order of their numbers.
    pub jobs: Vec<JobId>,
    /// With shares, one for each of `jobs`. Otherwise each is charged the whole node.
    pub shares: Option<Vec<Share>>,
}

#[derive(Clone, Debug)]
pub struct GpuSpan<'a> {
    pub key: &'a str,
    pub name: &'a str,
    pub device: Option<GpuDevice>,
    pub energy: Energy,
    pub is_idle: bool,
}

impl Span<'_> {
    pub fn duration(&self) -> Duration {
        self.to.since(self.from)
    }

    /// What a step of `job` is charged. A command outside Slurm has no job, and is charged the whole node.
    pub fn charge(&self, job: Option<JobId>) -> Energy {
        match (job.map(|job| self.jobs.binary_search(&job)), &self.shares) {
            (Some(Err(_)), _) => Energy::ZERO,
            (Some(Ok(index)), Some(shares)) => shares[index].energy,
            _ => self.energy,
        }
    }

    pub fn unallocated(&self) -> Energy {
        match &self.shares {
            Some(shares) => self.energy - shares.iter().map(|share| share.energy).sum(),
            None if self.jobs.is_empty() => self.energy,
            None => Energy::ZERO,
        }
    }
}
