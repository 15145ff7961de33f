//! What a job used in a piece of its time, such as a phase, and how its charge for a span is divided at its marks.

use std::ops::{AddAssign, Range};
use std::time::Duration;

use super::span::Span;
use super::usage::{JobUsage, take_new};
use crate::{Energy, Fraction, Moment};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PieceUsage {
    /// The time for which the job was charged.
    pub time: Duration,
    /// In an entry it is negative if a correction took back more than the piece has used since the last entry.
    pub energy: Energy,
    pub estimated: Energy,
    pub cpu: Energy,
    pub memory: Energy,
    /// In the order of the job's GPUs.
    pub gpus: Vec<GpuPiece>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct GpuPiece {
    pub energy: Energy,
    pub idle: Duration,
    pub idle_energy: Energy,
}

impl AddAssign<&Self> for PieceUsage {
    fn add_assign(&mut self, more: &Self) {
        self.time = self.time.saturating_add(more.time);
        self.energy += more.energy;
        self.estimated += more.estimated;
        self.cpu += more.cpu;
        self.memory += more.memory;
        self.gpus.resize(self.gpus.len().max(more.gpus.len()), GpuPiece::default());
        for (own, more) in self.gpus.iter_mut().zip(&more.gpus) {
            own.energy += more.energy;
            own.idle = own.idle.saturating_add(more.idle);
            own.idle_energy += more.idle_energy;
        }
    }
}

impl PieceUsage {
    /// All of `usage`, which took `time`.
    pub(super) fn of(usage: &JobUsage, time: Duration) -> Self {
        let gpus = usage.gpus.iter();
        let gpus =
            gpus.map(|gpu| GpuPiece { energy: gpu.energy, idle: gpu.idle, idle_energy: gpu.idle_energy });
        let [cpu, memory] = [usage.cpu, usage.memory].map(Option::unwrap_or_default);
        Self { time, energy: usage.energy, estimated: usage.estimated, cpu, memory, gpus: gpus.collect() }
    }

    /// To whole joules.
    pub fn round(&mut self) {
        // `rounded` gives zero for a negative energy.
        let taken_back = (Energy::ZERO - self.energy).rounded();
        self.energies().for_each(|energy| *energy = energy.rounded());
        self.energy -= taken_back;
    }

    pub(super) fn scale(&mut self, part: Fraction) {
        self.energies().for_each(|energy| *energy = *energy * part);
        self.times().for_each(|time| *time = part.of_duration(*time));
    }

    /// Becomes its increase over `taken`, and adds that to `taken`. Only the total can fall.
    pub(super) fn take_new(&mut self, taken: &mut Self) {
        self.energy -= std::mem::replace(&mut taken.energy, self.energy);
        taken.gpus.resize(self.gpus.len(), GpuPiece::default());
        self.energies().zip(taken.energies()).skip(1).for_each(|(own, taken)| *own = take_new(*own, taken));
        for (own, taken) in self.times().zip(taken.times()) {
            *own = own.saturating_sub(*taken);
            *taken += *own;
        }
    }

    /// The total comes first.
    fn energies(&mut self) -> impl Iterator<Item = &mut Energy> {
        let gpus = self.gpus.iter_mut().flat_map(|gpu| [&mut gpu.energy, &mut gpu.idle_energy]);
        [&mut self.energy, &mut self.estimated, &mut self.cpu, &mut self.memory].into_iter().chain(gpus)
    }

    fn times(&mut self) -> impl Iterator<Item = &mut Duration> {
        std::iter::once(&mut self.time).chain(self.gpus.iter_mut().map(|gpu| &mut gpu.idle))
    }

    /// Divides what a job used in a span among the `pieces` of that span. `gpus` has the place of each of its GPUs in
    /// the span's list and in its own.
    pub(super) fn divide(self, pieces: &[Span], gpus: &[(usize, usize)]) -> Vec<(Range<Moment>, Self)> {
        let times = Vec::from_iter(pieces.iter().map(|piece| Fraction::of_time(piece.duration(), self.time)));
        let divided =
            |own, of_node: &dyn Fn(&Span) -> Energy| divide(own, pieces.iter().map(of_node), &times);
        let without_others_gpus = |piece: &Span| {
            let held = piece.pools.iter().flat_map(|pools| pools.held_gpus());
            let others = held.filter(|&place| gpus.iter().all(|&(own, _)| own != place));
            piece.energy - others.map(|place| piece.gpus[place].energy).sum()
        };
        let energy = divided(self.energy, &without_others_gpus);
        let cpu = divided(self.cpu, &|piece| piece.cpu.unwrap_or_default());
        let memory = divided(self.memory, &|piece| piece.memory.unwrap_or_default());
        let mut parts = Vec::from_iter(pieces.iter().enumerate().map(|(index, piece)| {
            let (energy, cpu, memory) = (energy[index], cpu[index], memory[index]);
            let estimated = self.estimated * energy.of(self.energy);
            let gpus = vec![GpuPiece::default(); self.gpus.len()];
            (piece.from..piece.to, Self { time: piece.duration(), energy, estimated, cpu, memory, gpus })
        }));
        for &(in_span, in_job) in gpus {
            let GpuPiece { energy, idle, idle_energy } = self.gpus[in_job];
            let energies = divided(energy, &|piece| piece.gpus[in_span].energy);
            for (((_, part), energy), &time) in parts.iter_mut().zip(energies).zip(&times) {
                let (idle, idle_energy) = (time.of_duration(idle), energy.min(idle_energy * time));
                part.gpus[in_job] = GpuPiece { energy, idle, idle_energy };
            }
        }
        parts
    }
}

/// Divides a job's `own` part of what the node used in each piece. `times` are the pieces' parts of the time. The rest
/// of the node is taken to be steady, because a job makes its marks where its own load changes.
fn divide(own: Energy, of_node: impl Iterator<Item = Energy> + Clone, times: &[Fraction]) -> Vec<Energy> {
    let rest = of_node.clone().sum::<Energy>() - own;
    let weights = of_node.zip(times).map(|(energy, &time)| (energy - rest * time).max(Energy::ZERO));
    match weights.clone().sum() {
        Energy::ZERO => times.iter().map(|&time| own * time).collect(),
        all => weights.map(|weight| own * weight.of(all)).collect(),
    }
}
