//! Hours of steps with varying load, on a node whose fans lag and whose supplies lose more under load.

use super::hardware::{Bmc, Losses};
use super::work::{Random, Shape, Work};
use super::{World, error, error_of_sum};

/// Steps that begin in a node's first ten minutes are not judged.
const LEARNING: f64 = 600.0;

/// The steps' errors, as fractions of their true energy.
#[derive(Clone, Copy, Debug)]
pub struct Errors {
    pub steps: usize,
    pub median: f64,
    /// The 95th percentile.
    pub p95: f64,
    pub worst: f64,
    /// The error of the sum of all steps, with its sign.
    pub sum: f64,
    pub alarms: usize,
}

/// A node with RAPL and random losses, three seconds after slurmd's start.
pub(super) fn new_node(bmc: Bmc, has_gpu: bool, random: &mut Random) -> World {
    let mut world = World::new(bmc, Some(1.0), has_gpu, 0.0);
    let size = if has_gpu { 2.5 } else { 0.6 };
    world.node.losses = Losses {
        cpu_overhead: random.between(0.08, 0.25),
        gpu_overhead: random.between(0.04, 0.12),
        supplies: 40.0 / size,
        fans: random.between(30.0, 70.0) / f64::sqrt(size),
        fans_up: random.between(1.0, 3.0) * size,
        fans_down: random.between(1.0, 2.0) * size,
    };
    world.node.gpu_start = 0.3;
    world.pass(3.0);
    world
}

/// Runs random steps of 0.5 to 300 s up to the second `until`. Returns each step's start, charge and true energy.
pub(super) fn run_steps(world: &mut World, until: f64, random: &mut Random) -> Vec<(f64, (f64, f64))> {
    let mut steps = Vec::new();
    while world.now < until {
        let work = match random.between(0.0, 1.0) {
            ..0.15 => Work::cpu(random.between(0.0, 40.0)),
            0.4.. if world.node.gpu(0.0).is_some() => {
                Work { cpu: random.between(20.0, 150.0), gpu: random.between(300.0, 2500.0), unseen: 0.0 }
            }
            _ => Work::cpu(random.between(150.0, 600.0)),
        };
        steps.push((world.now, world.run_shaped(random.log_uniform(0.5, 300.0), work, Shape::any(random))));
        world.pass(random.log_uniform(0.2, 40.0));
    }
    steps
}

/// Runs random steps for `seconds`, and returns the relative error of their sum.
pub(super) fn error_of_steps(world: &mut World, seconds: f64, random: &mut Random) -> f64 {
    error_of_sum(run_steps(world, world.now + seconds, random).into_iter().map(|(_, step)| step))
}

/// The errors on a node with RAPL and `bmc`, which works for `minutes`.
pub fn errors(bmc: Bmc, has_gpu: bool, minutes: f64, seed: u64) -> Errors {
    let mut random = Random(seed);
    let mut world = new_node(bmc, has_gpu, &mut random);
    let steps = run_steps(&mut world, 60.0 * minutes, &mut random);
    let judged = steps.into_iter().filter(|&(began, _)| began > LEARNING).map(|(_, step)| step);
    let mut sizes: Vec<_> = judged.clone().map(|step| error(step).abs()).collect();
    sizes.sort_by(f64::total_cmp);
    let [median, p95, worst] = [50, 95, 100].map(|percent| sizes[(sizes.len() - 1) * percent / 100]);
    let sum = error_of_sum(judged);
    Errors { steps: sizes.len(), median, p95, worst, sum, alarms: world.alarms().len() }
}
