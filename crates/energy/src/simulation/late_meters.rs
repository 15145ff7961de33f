//! Steps must be charged correctly and the node's total must match its meter, however late, coarse or unreliable that
//! meter is.

use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::meters::counter::CounterEvent;

fn late_watts() -> impl Strategy<Value = Bmc> {
    (0.05..5.0, 0.05..5.0, 0.0..2.0).prop_map(|(window, refresh, delay)| Bmc::watts(window, refresh, delay))
}

fn any_meter() -> impl Strategy<Value = Bmc> {
    prop_oneof![4 => late_watts(), 1 => (2.0..6.0).prop_map(|refresh| Bmc { refresh, ..Bmc::COUNTER }), 1 => Just(Bmc::COUNTER)]
}

proptest! {
    #![proptest_config(few_cases())]

    #[test]
    fn first_steps_miss_at_most_the_overhead(bmc in late_watts(), overhead in 0.0..0.25f64, has_gpu: bool) {
        assert_within(World::started(bmc, has_gpu, overhead).worst_error(&SHORT_STEPS, CPU_WORK), overhead + 0.01);
    }

    #[test]
    fn steps_are_within_three_percent_once_the_gain_is_learned(
        bmc in late_watts(),
        overhead in 0.0..0.25f64,
        watts in 200.0..1500.0,
        lengths in vec(0.5..40.0, 1..6),
        on_gpu: bool,
    ) {
        let work = if on_gpu { Work::gpu(watts) } else { Work::cpu(watts) };
        assert_within(World::trained(bmc, on_gpu, overhead).worst_error(&lengths, work), 0.03);
    }

    #[test]
    fn over_ten_minutes_the_total_is_within_one_percent_of_the_meter(
        bmc in any_meter(),
        overhead in 0.0..0.25f64,
        steps in vec((0.5..60.0, 0.0..20.0, 0.0..900.0, prop_oneof![Just(0.0), 0.0..200.0]), 16),
    ) {
        // A meter that only samples the power now and then has no true total to compare with.
        let bmc = Bmc { window: bmc.window.map(|window| window.max(bmc.refresh).max(1.0)), ..bmc };
        let mut world = World::started(bmc, false, overhead);
        let (from, before) = (world.now, world.shown);
        for &(seconds, pause, watts, unseen) in &steps {
            world.run(seconds, Work { unseen, ..Work::cpu(watts) });
            world.pass(pause);
        }
        world.pass((600.0 - world.now).max(120.0));
        assert_eq!(world.failures(), 0, "a healthy meter was called frozen");
        world.read_all();
        assert_within((world.shown - before).as_f64() / (world.truth(world.now) - world.truth(from)) - 1.0, 0.01);
    }

    #[test]
    fn a_gap_or_a_spike_anywhere_in_a_step_does_no_harm(
        bmc in prop_oneof![late_watts(), Just(Bmc::COUNTER)],
        start in -5.0..30.0,
        gap in 0.0..100.0,
        spike in prop_oneof![Just(0.0), Just(2048.0), Just(16_384.0)],
    ) {
        let mut world = World::trained(bmc, false, 0.1);
        world.node.mute = world.now + 10.0 + start..world.now + 10.0 + start + gap;
        world.pass(10.0);
        let step = world.begin(1, CPU_WORK);
        world.pass(f64::max(start - 1.0, 0.0));
        world.node.spike = spike;
        world.pass(30.0 - (world.now - step.began));
        assert_within(error(world.end(step)), 0.03);
    }
}

#[test]
fn one_long_step_right_after_the_start_teaches_the_gain() {
    let mut world = World::started(Bmc::LATE_WATTS, false, 0.1);
    world.run(45.0, CPU_WORK);
    world.pass(25.0);
    assert_within(world.worst_error(&SHORT_STEPS, CPU_WORK), 0.03);
    assert_within(world.ledger.node.model.unwrap().gains.cpu - 1.1, 0.01);
}

#[test]
fn a_step_in_slurmds_first_second_misses_at_most_what_no_fast_meter_sees() {
    for start in [0.0, 0.06, 0.3, 0.8] {
        for seconds in [0.5, 3.0, 20.0] {
            let mut world = World::new(Bmc::LATE_WATTS, Some(1.0), false, 0.0);
            world.pass(start);
            assert_within(world.run(seconds, CPU_WORK), 0.06);
        }
    }
}

#[test]
fn a_load_that_only_the_nodes_meter_sees_is_charged() {
    let quick = Bmc::watts(1.0, 1.0, 0.0);
    for mut world in [World::started(quick, false, 0.0), World::trained(quick, true, 0.1)] {
        assert_within(world.run(60.0, Work::unseen(400.0)), 0.04);
    }
}

#[test]
fn a_load_that_only_the_nodes_meter_sees_is_not_mistaken_for_the_flicker_of_other_work() {
    let mut world = World::trained(Bmc { noise: 0.003, ..Bmc::watts(1.0, 1.0, 0.0) }, true, 0.1);
    let _steady_work = world.begin(1, Work::gpu(2400.0));
    world.pass(120.0);
    assert_within(world.run(60.0, Work::unseen(400.0)), 0.025);
}

#[test]
fn a_load_that_began_late_in_the_meters_gap_is_not_charged_for_the_whole_gap() {
    let mut world = World::trained(Bmc::LATE_WATTS, false, 0.1);
    let step = world.begin(1, Work::cpu(200.0));
    world.node.mute = world.now + 10.0..world.now + 67.0;
    world.pass(62.0);
    world.node.draw(world.now, Work::unseen(200.0));
    world.pass(40.0);
    assert_within(error(world.end(step)), 0.03);
}

#[test]
fn steps_are_right_behind_a_long_window_whether_or_not_the_meter_states_it() {
    for (window, states_window) in [(300.0, true), (60.0, true), (60.0, false), (30.0, false)] {
        let mut world =
            World::started(Bmc { window: Some(window), states_window, ..Bmc::COUNTER }, false, 0.0);
        assert_within(
            world.worst_error(&[20.0, 400.0, 5.0], CPU_WORK),
            if states_window { 0.02 } else { 0.05 },
        );
        assert_eq!(world.failures(), 0);
    }
}

#[test]
fn short_steps_on_a_coarse_counter_are_measured_by_the_fast_meters() {
    for refresh in [2.0, 5.0, 15.0] {
        let mut world = World::trained(Bmc { refresh, ..Bmc::COUNTER }, false, 0.1);
        assert_within(world.worst_error(&SHORT_STEPS, CPU_WORK), 0.04);
    }
}

/// How often the BMC's counter was found to be coarse.
fn times_coarse(world: &World) -> usize {
    world.count(|event| matches!(event, EventKind::Counter(CounterEvent::Coarse(_))))
}

#[test]
fn a_counter_that_moves_about_as_often_as_it_is_read_stays_coarse() {
    for (refresh, most) in [(0.97, 0.08), (1.0, 0.06), (1.15, 0.06), (1.8, 0.06)] {
        let errors = day::errors(Bmc { refresh, ..Bmc::COUNTER }, true, 40.0, 1);
        assert!(errors.p95 < most && errors.sum.abs() < 0.01, "{refresh} s: {errors:?}");

        let random = &mut Random(1);
        let mut world = day::new_node(Bmc { refresh, ..Bmc::COUNTER }, true, random);
        day::run_steps(&mut world, 1200.0, random);
        assert_eq!(times_coarse(&world), 1, "{refresh} s");
    }
}

#[test]
fn a_quick_counter_that_stalls_is_quick_again_after_a_minute() {
    for (rapl, apart, times) in [(Some(1.0), 200.0, 0), (None, 200.0, 0), (Some(1.0), 10.0, 1)] {
        let mut world = World::new(Bmc::COUNTER, rapl, false, 0.1);
        for _ in 0..5 {
            world.run(1.2, CPU_WORK);
            world.pass(0.2);
        }
        let step = world.begin(1, CPU_WORK);
        for _ in 0..3 {
            world.pass(apart);
            world.node.frozen_at = world.bmc_asked_at;
            world.pass(world.bmc_asked_at + 1.2 - world.now);
            assert!(world.ledger.meter("xcc").unwrap().channels[0].counter.unwrap().stands_still());
            world.node.frozen_at = f64::INFINITY;
        }
        world.pass(70.0);
        world.end(step);
        assert_eq!(times_coarse(&world), times);
        assert_within(world.worst_error(&SHORT_STEPS[1..], Work::unseen(400.0)), 0.03);
    }
}

#[test]
fn the_model_replaces_a_meter_that_has_failed_permanently() {
    for bmc in [Bmc::LATE_WATTS, Bmc::COUNTER] {
        let mut world = World::trained(bmc, true, 0.1);
        world.node.mute = world.now..f64::INFINITY;
        assert_within(
            world.worst_error(&[20.0, 200.0, 0.5], Work { cpu: 400.0, gpu: 300.0, unseen: 0.0 }),
            0.02,
        );
        assert_eq!(
            (world.ledger.active(), world.ledger.summary(at(world.now)).partial),
            (Some("rapl"), false)
        );
    }
}

#[test]
fn without_fusion_a_late_meter_is_taken_as_it_is() {
    let mut world = World::new(Bmc::LATE_WATTS, Some(1.0), false, 0.0);
    world.ledger.rules.fusion = false;
    world.pass(20.0);
    assert!(world.run(5.0, CPU_WORK) < -0.5);
}
