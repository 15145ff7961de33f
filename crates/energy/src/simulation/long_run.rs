//! Hours of overlapping steps on a counter that has every fault that a BMC can have.

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::*;

const HOURS: f64 = 2.0;

struct EndedStep {
    charge: f64,
    truth: f64,
    /// Whether the counter was mute at the step's start or end, or was reset while the step ran.
    had_gap: bool,
}

/// The joules in all recorded periods.
struct RecordedTotals {
    jobs: f64,
    unallocated: f64,
    node: f64,
}

/// Runs random steps and faults for `HOURS`.
fn run_for_hours(world: &mut World) -> Vec<EndedStep> {
    let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &[7; 32]);
    let (mut running, mut ended, mut resets) = (Vec::new(), Vec::new(), 0);
    world.node.offset = 2f64.powi(32) - world.truth(0.0) - 100_000.0;
    world.ledger.keep_periods(true, at(0.0));
    for job in 1.. {
        world.pass(random.random_range(0.1..12.0));
        let is_in_gap = (world.node.mute.start..world.node.mute.end + 31.0).contains(&world.now);
        match random.random_range(0..100) {
            _ if world.now > HOURS * 3600.0 && running.is_empty() => break,
            0 if !is_in_gap => world.node.mute = world.now..world.now + random.random_range(1.0..200.0),
            1 if !is_in_gap && job % 3 == 0 && world.now > 600.0 => {
                (world.node.offset, world.node.mute, resets) =
                    (-world.truth(world.now), world.now..world.now + 3.0, resets + 1);
            }
            2 => world.node.spike = 2f64.powi(random.random_range(12..32)),
            3 => world.restart(random.random_range(0.0..20.0)),
            10..35 if running.len() < 4 && world.now < HOURS * 3600.0 => {
                running.push((
                    world.begin(job, Work::cpu(random.random_range(0.0..500.0))),
                    is_in_gap,
                    resets,
                ));
            }
            35..60 if !running.is_empty() => {
                let (step, began_in_gap, resets_then) =
                    running.swap_remove(random.random_range(0..running.len()));
                let (charge, truth) = world.end(step);
                world.ledger.close_period(at(world.now), Duration::ZERO);
                let had_gap = began_in_gap || is_in_gap || resets > resets_then;
                ended.push(EndedStep { charge, truth, had_gap });
            }
            _ => {}
        }
    }
    world.pass(300.0);
    world.read_all();
    world.ledger.close_period(at(world.now), Duration::ZERO);
    assert!(resets > 0 && ended.iter().filter(|step| step.had_gap).count() > 10, "the run was too quiet");
    ended
}

fn node_energy(world: &World) -> f64 {
    world.truth(world.now) - world.truth(0.0)
}

fn recorded(world: &World) -> RecordedTotals {
    let periods = &world.ledger.periods;
    assert!(periods.windows(2).all(|pair| pair[0].to == pair[1].from));
    let sum = |figure: fn(&Period) -> Energy| periods.iter().map(figure).sum::<Energy>().as_f64();
    RecordedTotals {
        jobs: sum(|period| period.jobs.iter().map(|job| job.usage.energy).sum()),
        unallocated: sum(|period| period.unallocated),
        node: sum(|period| period.energy),
    }
}

#[test]
fn every_step_is_exact_to_a_tick_and_rapl_keeps_steps_in_a_gap_within_four_percent() {
    for rapl in [None, Some(1.0)] {
        let mut world = World::new(Bmc::COUNTER, rapl, false, 0.1);
        let steps = run_for_hours(&mut world);
        for &EndedStep { charge, truth, had_gap } in
            steps.iter().filter(|step| rapl.is_some() || !step.had_gap)
        {
            let allowed = 0.1 * 2400.0 + if had_gap { 0.04 * truth } else { 0.0 };
            assert!((charge - truth).abs() <= allowed, "{charge} J for {truth}, with {rapl:?}");
        }
        let RecordedTotals { jobs, node, .. } = recorded(&world);
        assert!(world.error_of_total().abs() < 0.002 && (node / node_energy(&world) - 1.0).abs() < 0.002);
        let charged: f64 = steps.iter().map(|step| step.charge).sum();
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
        let charged: f64 = run_for_hours(&mut world).iter().map(|step| step.charge).sum();
        let RecordedTotals { jobs, unallocated, node } = recorded(&world);
        assert!(
            charged <= node_energy(&world) && (jobs / charged - 1.0).abs() < 0.002,
            "{jobs} J recorded, {charged} charged"
        );
        assert!(((jobs + unallocated) / node - 1.0).abs() < 0.005, "{jobs} + {unallocated} for {node}");
    }
}
