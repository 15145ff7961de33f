//! What a job and its node used in a span of time. Records are made of these.

use std::time::Duration;

use super::phases::Phases;
use super::piece::PieceUsage;
use crate::limits::NO_LIMIT;
use crate::{Attribution, Energy, Fraction, JobId, Moment, Power, Status};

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
    pub phases: Phases,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct GpuUsage {
    /// Its UUID, or its PCI address where it has none.
    pub key: String,
    /// Such as `gpu0`.
    pub name: String,
    pub energy: Energy,
    /// The time in which it did no work, and the part of `energy` that it used then.
    pub idle: Duration,
    pub idle_energy: Energy,
    /// Without shares: whether Slurm gave it to the job, if the node knows that.
    pub held: Option<bool>,
    pub limit: UsualLimit,
}

/// Finds the power limit that a GPU had for most of the time, by Boyer and Moore's majority vote. If no limit held
/// for more than half of the time, it gives one of the later ones.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct UsualLimit {
    pub limit: Option<Power>,
    /// How much longer that has held than the others.
    pub lead: Duration,
}

impl UsualLimit {
    pub fn note(&mut self, limit: Power, time: Duration) {
        *self = match self.lead.checked_sub(time) {
            _ if self.limit == Some(limit) => Self { lead: self.lead.saturating_add(time), ..*self },
            Some(lead) if self.limit.is_some() => Self { lead, ..*self },
            _ => Self { limit: Some(limit), lead: time.saturating_sub(self.lead) },
        };
    }

    /// The same, for a figure of [`watts`](Self::watts).
    pub fn note_watts(&mut self, watts: Option<u64>, time: Duration) {
        self.note(watts.map_or(NO_LIMIT, Power::from_whole), time);
    }

    /// `None` if it is unknown, or switched off.
    pub fn watts(self) -> Option<u64> {
        self.limit.filter(|&limit| limit != NO_LIMIT).map(Power::whole)
    }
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

/// A job's entry in a period. A job that ends and starts again in one period has several.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobPeriod {
    pub id: JobId,
    pub from: Moment,
    pub to: Moment,
    /// Whether the job's last step on this node ended at `to`. Without an extern step, another may follow.
    pub ended: bool,
    pub usage: JobUsage,
}

impl JobPeriod {
    /// Removes the part before `at`, which must lie within it, and returns that. Its timeline divides its energy.
    pub fn take_before(&mut self, at: Moment) -> Self {
        let timeline = std::mem::take(&mut self.usage.timeline);
        let within = |from: Moment, to: Moment| {
            let spans = timeline.iter().map(|span| PowerSpan {
                from: span.from.max(from),
                to: span.to.min(to),
                ..*span
            });
            Vec::from_iter(spans.filter(|span| span.from < span.to))
        };
        let energy = |spans: &[PowerSpan]| {
            spans.iter().map(|span| span.power * span.to.since(span.from)).sum::<Energy>()
        };
        let (before, after) = (within(self.from, at), within(at, self.to));
        let [time, length] = [at, self.to].map(|to| to.since(self.from));
        let part = match energy(&before) + energy(&after) {
            Energy::ZERO => Fraction::of_time(time, length),
            whole => energy(&before).of(whole),
        };
        let mut first = self.usage.clone();
        first.phases = self.usage.phases.part(self.from..at, self.from..self.to);
        first.energies().for_each(|energy| *energy = *energy * part);
        for gpu in &mut first.gpus {
            (gpu.idle, gpu.idle_energy) =
                (gpu.idle.mul_f64(time.div_duration_f64(length)), gpu.idle_energy * part);
        }
        let first = first.rounded().fitted();
        self.usage = JobUsage { timeline: after, ..self.usage.clone().take_new(&mut first.clone()).fitted() };
        self.usage.phases = std::mem::take(&mut self.usage.phases).with_marks_of(at..self.to);
        let from = std::mem::replace(&mut self.from, at);
        Self { id: self.id, from, to: at, ended: false, usage: JobUsage { timeline: before, ..first } }
    }
}

impl JobUsage {
    /// If it has no phases yet, all of it becomes the time before the first mark, `from` one moment `to` another.
    pub(super) fn begin_phases(&mut self, from: Moment, to: Moment) {
        if self.phases.is_empty() {
            self.phases = Phases::new(from, PieceUsage::of(self, to.since(from)));
        }
    }

    /// With the figures of `earlier` added, but not its timeline or its marks.
    pub fn plus(mut self, mut earlier: Self) -> Self {
        if !(self.phases.is_empty() && earlier.phases.is_empty()) {
            [&mut self, &mut earlier]
                .into_iter()
                .for_each(|usage| usage.begin_phases(Moment::BOOT, Moment::BOOT));
            self.phases.add(&earlier.phases);
        }
        self.energy += earlier.energy;
        self.estimated += earlier.estimated;
        for (own, earlier) in [(&mut self.cpu, earlier.cpu), (&mut self.memory, earlier.memory)] {
            *own = own.iter().copied().chain(earlier).reduce(|sum, more| sum + more);
        }
        for gpu in earlier.gpus {
            match self.gpus.iter_mut().find(|own| own.key == gpu.key) {
                Some(own) => {
                    own.energy += gpu.energy;
                    own.idle = own.idle.saturating_add(gpu.idle);
                    own.idle_energy += gpu.idle_energy;
                }
                None => self.gpus.push(gpu),
            }
        }
        Self { peak: self.peak.max(earlier.peak), ..self }
    }

    /// In whole joules and watts.
    pub fn rounded(mut self) -> Self {
        self.energies().for_each(|energy| *energy = energy.rounded());
        self.timeline.iter_mut().for_each(|span| span.power = span.power.rounded());
        self.gpus.iter_mut().for_each(|gpu| gpu.idle_energy = gpu.idle_energy.rounded());
        self.phases.list.iter_mut().for_each(|phase| phase.usage.round());
        self.peak = self.peak.map(Power::rounded);
        self
    }

    /// With the components scaled down where they exceed the total, as when RAPL reads too high.
    pub fn fitted(mut self) -> Self {
        let (whole, estimated) = (self.energy.max(Energy::ZERO), self.estimated);
        let sum: Energy = self.energies().skip(2).map(|energy| *energy).sum();
        if sum > whole {
            // Taking this off first makes each part round down, so that their sum fits.
            let half = Energy::from_milli(499);
            self.energies().for_each(|energy| *energy = (*energy * whole.of(sum) - half).rounded());
        }
        Self { energy: whole, estimated: estimated.min(whole), ..self }
    }

    /// Returns the increase over `taken`, and adds it to `taken`. A figure that has fallen gives zero until it has
    /// caught up.
    pub fn take_new(mut self, taken: &mut Self) -> Self {
        self.energy = take_new(self.energy, &mut taken.energy);
        self.estimated = take_new(self.estimated, &mut taken.estimated);
        self.cpu = self.cpu.map(|cpu| take_new(cpu, taken.cpu.get_or_insert_default()));
        self.memory = self.memory.map(|memory| take_new(memory, taken.memory.get_or_insert_default()));
        self.phases.take_new(&mut taken.phases);
        taken.gpus.resize_with(self.gpus.len(), GpuUsage::default);
        for (gpu, taken) in self.gpus.iter_mut().zip(&mut taken.gpus) {
            gpu.energy = take_new(gpu.energy, &mut taken.energy);
            gpu.idle_energy = take_new(gpu.idle_energy, &mut taken.idle_energy);
            gpu.idle = gpu.idle.saturating_sub(taken.idle);
            taken.idle += gpu.idle;
        }
        self
    }

    /// The total, the estimate, and then the components.
    fn energies(&mut self) -> impl Iterator<Item = &mut Energy> {
        let gpus = self.gpus.iter_mut().map(|gpu| &mut gpu.energy);
        [&mut self.energy, &mut self.estimated]
            .into_iter()
            .chain(&mut self.cpu)
            .chain(&mut self.memory)
            .chain(gpus)
    }
}

/// Returns the increase of `total` over `taken`, and adds it to `taken`.
pub fn take_new(total: Energy, taken: &mut Energy) -> Energy {
    let new = (total - *taken).max(Energy::ZERO);
    *taken += new;
    new
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{seeded, watts};

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn the_limit_that_held_for_most_of_the_time_is_found(
            spans in prop::collection::vec((1..4_u64, 0..100_u64), 1..12),
        ) {
            let mut usual = UsualLimit::default();
            spans.iter().for_each(|&(limit, seconds)| usual.note(watts(limit), Duration::from_secs(seconds)));
            let time = |of: Option<u64>| -> u64 {
                spans.iter().filter(|span| of.is_none_or(|limit| span.0 == limit)).map(|span| span.1).sum()
            };
            let most = (1..4).find(|&limit| 2 * time(Some(limit)) > time(None));
            prop_assert!(usual.watts().is_some() && (most.is_none() || usual.watts() == most));
        }
    }
}
