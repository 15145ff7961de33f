//! The work that a GPU does while it is not read must be charged once, and not to a later step.

use super::restless::{GPU_WORK, LIGHT_WORK};
use super::*;

#[test]
fn a_gpu_that_was_lost_for_a_while_costs_the_next_steps_nothing() {
    for (bmc, seconds) in
        [(Bmc::LATE_WATTS, 5.0), (Bmc::LATE_WATTS, 100.0), (Bmc::watts(60.0, 10.0, 0.0), 5.0)]
    {
        let mut world = World::trained(bmc, true, 0.1);
        world.node.gpu_lost = world.now + 149.0 - seconds..world.now + 149.0;
        assert_within(error(world.run_shaped(150.0, GPU_WORK, Shape::Noise(Random(1)))), 0.08);
        (0..3).for_each(|_| assert_within(world.run(10.0, LIGHT_WORK), 0.05));
        assert!(
            matches!(world.alarms()[..], [EventKind::Failing(..), EventKind::Recovered]),
            "{:?}",
            world.alarms()
        );
    }
}

#[test]
fn gpu_work_that_begins_while_slurmd_is_down_is_charged_once() {
    for (bmc, seconds) in
        [(Bmc::watts(1.0, 1.0, 0.0), 12.0), (Bmc::LATE_WATTS, 40.0), (Bmc::LATE_WATTS, 200.0)]
    {
        let mut world = World::trained(bmc, true, 0.1);
        let mut step = world.begin(1, Work::NONE);
        world.pass(20.0);
        // While slurmd is down, a step reads all meters except the GPUs.
        world.gpu_found_at = f64::INFINITY;
        world.pass(4.0);
        world.vary(&mut step, seconds, GPU_WORK, Shape::Noise(Random(1)));
        world.restart(0.5);
        world.gpu_found_at = world.now + 0.3;
        world.vary(&mut step, 10.0, GPU_WORK, Shape::Noise(Random(2)));
        assert_within(error(world.end(step)), 0.03);
        assert_within(world.run(10.0, LIGHT_WORK), 0.03);
        assert_within(world.error_of_total(), 0.01);
    }
}

#[test]
fn what_an_epilog_runs_on_the_released_gpus_costs_the_next_steps_nothing() {
    for bmc in [Bmc::LATE_WATTS, Bmc::watts(10.0, 10.0, 1.0), Bmc::watts(5.0, 1.0, 1.0)] {
        let mut world = World::trained(bmc, true, 0.1);
        for (watts, seconds) in [(1000.0, 115.0), (-1000.0, 2.0)] {
            world.node.draw(world.now, Work::gpu(watts));
            world.pass(seconds);
        }
        (0..3).for_each(|_| assert_within(world.run(5.0, LIGHT_WORK), 0.05));
    }
}

#[test]
fn gpu_work_may_stop_early_or_start_late_in_a_gap_of_any_length() {
    // The seconds and the level of the GPU's work: before the gap, and in each of its two parts.
    let cases = [
        [(30.0, 1.0), (5.0, 1.0), (40.0, 0.0)],
        [(30.0, 0.0), (170.0, 1.0), (130.0, 0.0)],
        [(30.0, 0.0), (400.0, 0.0), (120.0, 1.0)],
    ];
    for (phases, restarts) in cases.into_iter().flat_map(|phases| [(phases, false), (phases, true)]) {
        let mut world = World::trained(Bmc { noise: 0.003, ..Bmc::LATE_WATTS }, true, 0.1);
        let mut step = world.begin(1, Work::NONE);
        for (seconds, level) in phases {
            world.vary(&mut step, seconds, GPU_WORK * level, Shape::Noise(Random(1)));
            world.gpu_found_at = f64::INFINITY;
        }
        if restarts {
            world.restart(0.5);
        }
        world.gpu_found_at = world.now + 0.3;
        world.pass(2.0);
        assert_within(error(world.end(step)), 0.08);
        (0..3).for_each(|_| assert_within(world.run(5.0, Work::cpu(200.0)), 0.06));
    }
}

#[test]
fn beside_a_gpu_that_stays_lost_light_steps_do_not_pay_for_heavy_ones() {
    for stays_busy in [false, true] {
        let mut world = World::started(Bmc::LATE_WATTS, true, 0.3);
        let step = world.begin(1, Work::NONE);
        world.pass(5.0);
        world.node.gpu_lost = world.now..f64::INFINITY;
        world.pass(100.0);
        if !stays_busy {
            world.end(step);
        }
        for _ in 0..3 {
            world.run(200.0, CPU_WORK);
            assert_within(world.run(3.0, LIGHT_WORK), 0.04);
            world.pass(20.0);
        }
    }
}

#[test]
fn a_gpu_that_is_lost_at_work_costs_later_steps_nothing_even_if_the_bmc_fails_too() {
    let mut world = World::trained(Bmc { noise: 0.003, ..Bmc::LATE_WATTS }, true, 0.1);
    world.node.gpu_lost = world.now + 100.0..f64::INFINITY;
    world.run(200.0, GPU_WORK);
    for _ in 0..2 {
        world.pass(100.0);
        assert_within(world.run(200.0, CPU_WORK), 0.03);
    }
    assert!(matches!(world.alarms()[..], [EventKind::Failing(..)]), "{:?}", world.alarms());

    world.node.mute = world.now..f64::INFINITY;
    world.pass(200.0);
    // No meter shows the GPU's idle 60 W any longer.
    assert_within(world.worst_error(&[2.0, 90.0], CPU_WORK), 0.08);
}

#[test]
fn steps_that_are_shorter_than_the_meters_window_teach_the_rest_after_a_restart() {
    let mut world =
        World::trained(Bmc { noise: 0.003, states_window: true, ..Bmc::watts(60.0, 1.0, 0.0) }, true, 0.1);
    world.restart(2.0);
    world.node.draw(world.now, Work::unseen(60.0));
    let mut last_error = 0.0;
    for _ in 0..10 {
        last_error = world.run(30.0, Work { cpu: 100.0, gpu: 600.0, unseen: 0.0 });
        world.pass(10.0);
    }
    assert_within(last_error, 0.02);
}
