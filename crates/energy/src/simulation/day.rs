//! Hours of restless steps on a node whose fans lag, and whose supplies lose more under load.

use super::hardware::{Bmc, Losses};
use super::work::{Dice, Shape};
use super::{World, error, error_of_sum};

/// Steps that begin in a node's first ten minutes are not judged.
const LEARNING: f64 = 600.0;

/// The steps' errors, as parts of their true energy.
#[derive(Clone, Copy, Debug)]
pub struct Errors {
    pub steps: usize,
    pub median: f64,
    /// 95% of the steps are within this.
    pub most: f64,
    pub worst: f64,
    pub sum: f64,
    pub alarms: usize,
}

pub(super) fn node(bmc: Bmc, has_gpu: bool, dice: &mut Dice) -> World {
    let mut world = World::new(bmc, Some(1.0), has_gpu, 0.0);
    let size = if has_gpu { 2.5 } else { 0.6 };
    world.node.losses = Losses {
        gains: [dice.between(0.08, 0.25), dice.between(0.04, 0.12)],
        supplies: 40.0 / size,
        fans: dice.between(30.0, 70.0) / f64::sqrt(size),
        fan_ramps: [dice.between(1.0, 3.0) * size, dice.between(1.0, 2.0) * size],
    };
    world.node.gpu_start = 0.3;
    world.pass(3.0);
    world
}

/// Runs steps of 0.5 to 300 s until second `until`. Returns when each began, its charge and its true energy.
pub(super) fn work(world: &mut World, until: f64, dice: &mut Dice) -> Vec<(f64, (f64, f64))> {
    let mut steps = Vec::new();
    while world.now < until {
        let work = match dice.between(0.0, 1.0) {
            ..0.15 => [dice.between(0.0, 40.0), 0.0, 0.0],
            0.4.. if world.node.gpu(0.0).is_some() => {
                [dice.between(20.0, 150.0), dice.between(300.0, 2500.0), 0.0]
            }
            _ => [dice.between(150.0, 600.0), 0.0, 0.0],
        };
        steps.push((world.now, world.run_shaped(dice.of_any_size(0.5, 300.0), work, Shape::any(dice))));
        world.pass(dice.of_any_size(0.2, 40.0));
    }
    steps
}

/// The errors on a node with RAPL and `bmc`, which works for `minutes`.
pub fn errors(bmc: Bmc, has_gpu: bool, minutes: f64, seed: u64) -> Errors {
    let mut dice = Dice(seed);
    let mut world = node(bmc, has_gpu, &mut dice);
    let steps = work(&mut world, 60.0 * minutes, &mut dice);
    let judged = steps.into_iter().filter(|&(began, _)| began > LEARNING).map(|(_, step)| step);
    let mut sizes: Vec<_> = judged.clone().map(|step| error(step).abs()).collect();
    sizes.sort_by(f64::total_cmp);
    let [median, most, worst] = [50, 95, 100].map(|percent| sizes[(sizes.len() - 1) * percent / 100]);
    let sum = error_of_sum(judged);
    Errors { steps: sizes.len(), median, most, worst, sum, alarms: world.alarms().len() }
}
