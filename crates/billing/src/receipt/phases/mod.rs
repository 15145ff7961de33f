//! Sums a job's phases over its nodes and runs.

mod node;

use std::collections::HashMap;
use std::ops::{AddAssign, Mul};

use serde::Serialize;
use sjoule_energy::accounts::phases::{OTHER, UNKNOWN};
use sjoule_node::records::Components;

pub use self::node::{MarkedNode, PhaseStart};
use crate::records::scale_together;

/// The tasks of an array may each have their own names. Further ones count as [`OTHER`].
const MOST_NAMES: usize = 1000;

#[derive(Clone, Debug, Serialize)]
pub struct PhaseUse {
    pub name: String,
    /// On the node where it was longest, summed over the job's runs and tasks.
    pub seconds: f64,
    pub joules: u64,
    pub components: Components,
    /// These three are summed over the job's own GPUs.
    pub gpu_seconds: f64,
    pub idle_gpu_seconds: f64,
    pub idle_gpu_joules: u64,
}

impl PhaseUse {
    /// The part of its GPUs' time in which they did no work, if it had any.
    pub fn idle_part(&self) -> Option<f64> {
        (self.gpu_seconds > 0.0).then(|| self.idle_gpu_seconds / self.gpu_seconds)
    }
}

#[derive(Clone, Copy, Default)]
struct Figures {
    seconds: f64,
    joules: f64,
    /// The joules of the processors, of the memory, of the GPUs, and of the own GPUs while idle.
    parts: [f64; 4],
    /// The time of the own GPUs, and the idle part of that.
    gpu_seconds: f64,
    idle_seconds: f64,
}

impl AddAssign for Figures {
    fn add_assign(&mut self, more: Self) {
        self.seconds += more.seconds;
        self.joules += more.joules;
        self.parts = std::array::from_fn(|at| self.parts[at] + more.parts[at]);
        self.gpu_seconds += more.gpu_seconds;
        self.idle_seconds += more.idle_seconds;
    }
}

impl Mul<f64> for Figures {
    type Output = Self;

    /// Scales the energies, and leaves the times.
    fn mul(self, factor: f64) -> Self {
        Self { joules: self.joules * factor, parts: self.parts.map(|joules| joules * factor), ..self }
    }
}

/// Phases by name, in the order in which they first came.
#[derive(Default)]
pub struct PhaseSums {
    list: Vec<(String, Figures)>,
    places: HashMap<String, usize>,
}

impl PhaseSums {
    fn place_of(&mut self, name: &str) -> usize {
        self.places.get(name).copied().unwrap_or_else(|| {
            if self.list.len() >= MOST_NAMES && ![OTHER, UNKNOWN].contains(&name) {
                return self.place_of(OTHER);
            }
            self.places.insert(name.into(), self.list.len());
            self.list.push((name.into(), Figures::default()));
            self.list.len() - 1
        })
    }

    fn add(&mut self, name: &str, figures: Figures) {
        let place = self.place_of(name);
        self.list[place].1 += figures;
    }

    /// Adds the phases of a node, scaled to its `joules`. Nodes run at one time, so a phase gets its longest time.
    pub fn add_node(&mut self, node: &Self, joules: u64) {
        let all: f64 = node.list.iter().map(|(_, figures)| figures.joules.max(0.0)).sum();
        for (name, figures) in &node.list {
            let place = self.place_of(name);
            let factor = if figures.joules > 0.0 { joules as f64 / all } else { 0.0 };
            let sum = &mut self.list[place].1;
            *sum += Figures { seconds: (figures.seconds - sum.seconds).max(0.0), ..*figures * factor };
        }
    }

    /// The same phases in the same order, with nothing in them.
    pub fn without_figures(&self) -> Self {
        let list = self.list.iter().map(|(name, _)| (name.clone(), Figures::default()));
        Self { list: list.collect(), places: self.places.clone() }
    }

    pub fn add_run(&mut self, run: &Self) {
        run.list.iter().for_each(|(name, figures)| self.add(name, *figures));
    }

    /// The phases of a job that used `joules`, of which its records lack `unrecorded`, and that has these `components`.
    pub fn finish(mut self, joules: u64, unrecorded: u64, components: Components) -> Vec<PhaseUse> {
        self.add(UNKNOWN, Figures { joules: unrecorded as f64, ..Figures::default() });
        self.list.retain(|(_, figures)| figures.joules >= 0.5 || figures.seconds >= 0.001);
        self.list.sort_by_key(|(name, _)| [OTHER, UNKNOWN].iter().position(|last| last == name));
        let mut whole = Vec::from_iter(self.list.iter().map(|(_, figures)| figures.joules.round() as u64));
        let sum = whole.iter().map(|&joules| joules as f64).sum::<f64>().max(1.0);
        scale_together(whole.iter_mut(), joules as f64 / sum);
        let to_millis = |seconds: f64| (seconds.max(0.0) * 1000.0).round() / 1000.0;
        let phase = |((name, figures), joules): ((String, Figures), u64)| {
            let [cpu, memory, gpu, idle] = figures.parts.map(|joules| joules.max(0.0));
            // RAPL can read too high.
            let fit = (joules as f64 / (cpu + memory + gpu)).min(1.0);
            let [cpu, memory, gpu, idle] =
                [cpu, memory, gpu, idle].map(|joules| (joules * fit + 1e-6) as u64);
            let components = Components {
                cpu: components.cpu.map(|_| cpu),
                memory: components.memory.map(|_| memory),
                gpu: components.gpu.map(|_| gpu),
                other: Some(joules.saturating_sub(cpu).saturating_sub(memory).saturating_sub(gpu)),
            };
            PhaseUse {
                components: if name == UNKNOWN { Components::default() } else { components },
                name,
                seconds: to_millis(figures.seconds),
                joules,
                gpu_seconds: to_millis(figures.gpu_seconds),
                idle_gpu_seconds: to_millis(figures.idle_seconds.min(figures.gpu_seconds)),
                idle_gpu_joules: idle.min(gpu),
            }
        };
        self.list.into_iter().zip(whole).map(phase).collect()
    }
}
