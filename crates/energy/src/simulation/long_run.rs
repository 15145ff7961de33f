//! Hours of overlapping steps on a counter that has every fault that a BMC can have.

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::*;

const HOURS: f64 = 2.0;

/// Runs the node, and returns each step's charge and truth, and whether the counter was mute or reset at an edge.
fn live(world: &mut World) -> Vec<(f64, f64, bool)> {
    let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &[7; 32]);
    let (mut running, mut ended, mut resets) = (Vec::new(), Vec::new(), 0);
    world.node.offset = 2f64.powi(32) - world.truth(0.0) - 100_000.0;
    world.ledger.keep_periods(true, at(0.0));
    for job in 1.. {
        world.pass(random.random_range(0.1..12.0));
        let is_in_doubt = (world.node.mute.start..world.node.mute.end + 31.0).contains(&world.now);
        match random.random_range(0..100) {
            _ if world.now > HOURS * 3600.0 && running.is_empty() => break,
            0 if !is_in_doubt => world.node.mute = world.now..world.now + random.random_range(1.0..200.0),
            1 if !is_in_doubt && job % 3 == 0 && world.now > 600.0 => {
                (world.node.offset, world.node.mute, resets) =
                    (-world.truth(world.now), world.now..world.now + 3.0, resets + 1);
            }
            2 => world.node.spike = 2f64.powi(random.random_range(12..32)),
            3 => world.restart(random.random_range(0.0..20.0)),
            10..35 if running.len() < 4 && world.now < HOURS * 3600.0 => {
                running.push((
                    world.begin(job, [random.random_range(0.0..500.0), 0.0, 0.0]),
                    is_in_doubt,
                    resets,
                ));
            }
            35..60 if !running.is_empty() => {
                let (step, began_in_doubt, resets_then) =
                    running.swap_remove(random.random_range(0..running.len()));
                let (charge, truth) = world.end(step);
                world.ledger.close_period(at(world.now), Duration::ZERO);
                ended.push((charge, truth, began_in_doubt || is_in_doubt || resets > resets_then));
            }
            _ => {}
        }
    }
    world.pass(300.0);
    world.read([true; 2]);
    world.ledger.close_period(at(world.now), Duration::ZERO);
    assert!(resets > 0 && ended.iter().filter(|step| step.2).count() > 10, "the run was too quiet");
    ended
}

fn node_energy(world: &World) -> f64 {
    world.truth(world.now) - world.truth(0.0)
}

/// Each job's energy by the periods, and the node's.
fn recorded(world: &World) -> (f64, f64, f64) {
    let periods = &world.ledger.periods;
    assert!(periods.windows(2).all(|pair| pair[0].to == pair[1].from));
    let sum = |figure: fn(&Period) -> Energy| periods.iter().map(figure).sum::<Energy>().as_f64();
    (
        sum(|period| period.jobs.iter().map(|job| job.usage.energy).sum()),
        sum(|period| period.unallocated),
        sum(|period| period.energy),
    )
}

#[test]
fn every_step_is_exact_to_a_tick_and_with_rapl_also_in_a_gap() {
    for rapl in [None, Some(1.0)] {
        let mut world = World::new(Bmc::COUNTER, rapl, false, 0.1);
        let steps = live(&mut world);
        for &(charge, truth, is_in_doubt) in steps.iter().filter(|step| rapl.is_some() || !step.2) {
            let allowed = 0.1 * 2400.0 + if is_in_doubt { 0.04 * truth } else { 0.0 };
            assert!((charge - truth).abs() <= allowed, "{charge} J for {truth}, with {rapl:?}");
        }
        let (jobs, _, node) = recorded(&world);
        assert!(
            (world.shown.as_f64() / node_energy(&world) - 1.0).abs() < 0.002
                && (node / node_energy(&world) - 1.0).abs() < 0.002
        );
        let charged: f64 = steps.iter().map(|step| step.0).sum();
        assert!(
            (jobs - charged).abs() <= jobs / 500.0,
            "{jobs} J recorded, {charged} charged, with {rapl:?}"
        );
    }
}

#[test]
fn shares_and_the_unallocated_energy_add_up_to_the_node() {
    for rapl in [None, Some(1.0)] {
        let mut world = World::new(Bmc::COUNTER, rapl, false, 0.1);
        world.ledger.rules.attribution = Attribution::Share;
        let charged: f64 = live(&mut world).iter().map(|step| step.0).sum();
        let (jobs, unallocated, node) = recorded(&world);
        assert!(
            charged <= node_energy(&world) && (jobs / charged - 1.0).abs() < 0.002,
            "{jobs} J recorded, {charged} charged"
        );
        assert!(((jobs + unallocated) / node - 1.0).abs() < 0.005, "{jobs} + {unallocated} for {node}");
    }
}
