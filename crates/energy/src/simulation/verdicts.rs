//! Under any work, a faulty meter gets a verdict, the verdict is withdrawn when the meter recovers, and a healthy meter
//! gets none.

use proptest::prelude::*;

use super::restless::{LIGHT_WORK, usual_bmc};
use super::*;

const GPU_WORK: Work = Work { cpu: 40.0, gpu: 1200.0, unseen: 0.0 };

proptest! {
    #![proptest_config(few_cases())]

    #[test]
    fn a_bmc_that_freezes_under_varying_work_is_failing_until_it_moves(bmc in usual_bmc(), has_gpu: bool, seed: u64) {
        let random = &mut Random(seed);
        let mut world = day::new_node(bmc, has_gpu, random);
        day::run_steps(&mut world, 600.0, random);
        world.node.frozen_at = world.now - random.between(0.0, 1.0);
        assert_within(day::error_of_steps(&mut world, 900.0, random), 0.08);
        prop_assert_eq!((world.failures(), world.alarms().len()), (1, 1), "{:?}", world.alarms());

        world.node.frozen_at = f64::INFINITY;
        world.run_shaped(90.0, Work::cpu(500.0), Shape::any(random));
        prop_assert_eq!((world.ledger.active(), world.alarms()[1..].to_vec()), (Some("xcc"), vec![&EventKind::Recovered]));
    }

    #[test]
    fn gpus_that_a_bmc_leaves_out_are_added_under_varying_work_until_it_covers_them(bmc in usual_bmc(), seed: u64) {
        let random = &mut Random(seed);
        let mut world = day::new_node(Bmc { covers_gpu: false, ..bmc }, true, random);
        for covers in [false, true] {
            world.node.bmc.covers_gpu = covers;
            for _ in 0..3 {
                world.run_shaped(100.0, GPU_WORK, Shape::any(random));
                world.pass(70.0);
            }
            let verdicts: Vec<_> = world.events.drain(..).filter(|event| matches!(event, EventKind::FollowsGpus(_) | EventKind::Failing(..))).collect();
            prop_assert_eq!(verdicts, [EventKind::FollowsGpus(covers)]);
            assert_within(error(world.run_shaped(60.0, GPU_WORK, Shape::any(random))), 0.04);
        }
    }

    #[test]
    fn a_slow_bmc_gets_no_verdict(window in 1.0..120.0, refresh in 10.0..60.0, delay in 0.0..7.0, has_gpu: bool, seed: u64) {
        let errors = day::errors(Bmc::watts(window, refresh, delay), has_gpu, 20.0, seed);
        prop_assert_eq!(errors.alarms, 0);
    }
}

#[test]
fn a_bmc_that_freezes_right_after_the_start_gets_one_error_within_75_s() {
    for bmc in [Bmc::LATE_WATTS, Bmc::watts(0.05, 0.05, 0.0)] {
        for (has_gpu, work) in [(false, CPU_WORK), (true, CPU_WORK), (true, Work::gpu(2400.0))] {
            for shape in [Shape::TRAINING, Shape::Noise(Random(1))] {
                let mut world = World::started(bmc, has_gpu, 0.0);
                world.node.frozen_at = world.now;
                assert_within(error(world.run_shaped(75.0, work, shape)), 0.02);
                assert_eq!(
                    (world.failures(), world.alarms().len()),
                    (1, 1),
                    "{work:?}: {:?}",
                    world.alarms()
                );
            }
        }
    }
}

#[test]
fn a_frozen_bmc_whose_last_digit_flickers_is_failing_under_gpu_work() {
    let mut world = World::trained(Bmc::LATE_WATTS, true, 0.1);
    world.node.frozen_at = world.now;
    let step = world.begin(1, Work::gpu(1200.0));
    for second in 0..200 {
        world.node.spike = f64::from(second % 2);
        world.pass(1.0);
    }
    assert_within(error(world.end(step)), 0.02);
    assert_eq!((world.failures(), world.alarms().len()), (1, 1), "{:?}", world.alarms());
}

#[test]
fn a_frozen_bmc_does_not_distort_what_was_learned() {
    // The BMC freezes while its long window still holds the end of a step, or at the top of a loop before the GPUs are
    // released.
    let (long, short) = (Bmc::watts(30.0, 2.0, 0.0), Bmc::watts(2.0, 5.0, 0.0));
    for (bmc, has_gpu, seed) in [(long, false, 17), (long, false, 76), (short, true, 13), (short, true, 82)] {
        let random = &mut Random(seed);
        let mut world = day::new_node(bmc, has_gpu, random);
        day::run_steps(&mut world, 600.0, random);
        world.node.frozen_at = world.now;
        assert_within(day::error_of_steps(&mut world, 900.0, random), 0.08);
        assert_eq!(world.failures(), 1);
    }
}

#[test]
fn gpus_that_the_settings_add_get_no_verdict_until_the_meter_is_seen_to_follow_them() {
    let mut world = World::new(Bmc::LATE_WATTS, Some(1.0), true, 0.1);
    world.ledger.rules.gpus = GpuPolicy::Separate;
    world.run(60.0, CPU_WORK);
    assert_eq!(world.ledger.node.learned.follows_gpus, None);
    for _ in 0..3 {
        world.run(40.0, Work::gpu(1200.0));
        world.run(20.0, Work::NONE);
    }
    assert_eq!((world.ledger.node.learned.follows_gpus, world.alarms().len()), (Some(true), 0));
}

#[test]
fn a_bmc_that_samples_a_loop_at_the_same_phase_each_time_is_not_frozen() {
    for phase in [0.3, 1.0, 1.7, 2.4] {
        let mut world = World::trained(Bmc::watts(0.1, 10.0, 0.0), true, 0.1);
        world.pass(phase);
        world.run_shaped(300.0, GPU_WORK, Shape::TRAINING);
        assert!(world.alarms().is_empty(), "{phase}: {:?}", world.alarms());
    }
}

#[test]
fn one_steady_step_shows_that_the_watts_leave_the_gpus_out() {
    for (overhead, noise, cpu) in [(0.0, 0.0, 0.0), (0.0, 0.0, 50.0), (0.0, 0.02, 0.0), (0.1, 0.0, 0.0)] {
        let mut world = World::started(Bmc { covers_gpu: false, noise, ..Bmc::LATE_WATTS }, true, overhead);
        // Until the verdict, a step misses what no fast meter sees.
        assert_within(world.run(120.0, Work { cpu, ..Work::gpu(600.0) }), 0.06 + overhead);
        assert_eq!(world.alarms(), [&EventKind::FollowsGpus(false)], "{overhead} {noise} {cpu}");
        world.pass(60.0);
        assert_within(world.worst_error(&SHORT_STEPS, Work { cpu, ..Work::gpu(600.0) }), 0.02);
    }
}

#[test]
fn the_work_that_a_gpu_does_before_it_is_read_again_leads_to_no_verdict() {
    for seed in [308, 380] {
        let random = &mut Random(seed);
        let mut world = day::new_node(Bmc::COUNTER, true, random);
        world.pass(31.0);
        day::run_steps(&mut world, 400.0, random);
        assert!(world.alarms().is_empty(), "{:?}", world.alarms());
    }
}

#[test]
fn a_verdict_on_the_gpus_does_not_hold_for_another_meter() {
    for covers in [false, true] {
        let mut world =
            World::trained(Bmc { covers_gpu: covers, noise: 0.003, ..Bmc::LATE_WATTS }, true, 0.0);
        assert_eq!(world.ledger.node.learned.follows_gpus, Some(covers));
        (world.meter, world.node.bmc.covers_gpu) = ("dcmi", !covers);
        world.pass(200.0);
        (0..2).for_each(|_| assert_within(world.run(100.0, GPU_WORK), 0.05));
        assert_eq!(world.ledger.node.learned.follows_gpus, Some(!covers));
    }
}

#[test]
fn a_verdict_on_the_gpus_outlasts_a_meter_that_stands_in() {
    for bmc in [Bmc::COUNTER, Bmc::LATE_WATTS] {
        let mut world = World::trained(Bmc { covers_gpu: false, noise: 0.003, ..bmc }, true, 0.1);
        world.meter = "dcmi";
        world.pass(130.0);
        world.run(20.0, GPU_WORK);
        assert_eq!(world.ledger.active(), Some("dcmi"));
        world.meter = "xcc";
        assert_within(world.worst_error(&[15.0; 3], GPU_WORK), 0.03);
    }
}

#[test]
fn a_verdict_on_the_gpus_outlasts_a_reboot_after_which_another_meter_answers_first() {
    for bmc in [Bmc::COUNTER, Bmc::LATE_WATTS] {
        let mut world = World::trained(Bmc { covers_gpu: false, noise: 0.003, ..bmc }, true, 0.1);
        world.ledger = world.ledger.clone().after_reboot(world.ledger.rules.clone());
        (world.shown, world.fast_asked_at, world.bmc_asked_at) = (Energy::ZERO, LONG_AGO, LONG_AGO);
        let (now, reading) = (at(world.now), Reading::whole_node(Value::watts(Power::from_whole(150))));
        world.ledger.record("hwmon", &reading, now, now);
        assert_eq!(world.ledger.active(), Some("hwmon"));
        world.now += 0.05;
        world.pass(100.0);
        assert_eq!(world.ledger.active(), Some("xcc"));
        assert_within(world.worst_error(&[15.0; 3], GPU_WORK), 0.03);
    }
}

#[test]
fn without_fusion_there_is_no_verdict_on_the_gpus() {
    let mut world =
        World::trained(Bmc { covers_gpu: false, noise: 0.003, ..Bmc::watts(1.0, 1.0, 0.0) }, true, 0.0);
    assert!(world.ledger.node.basis.gpus_added);
    (world.ledger.rules.fusion, world.node.bmc.covers_gpu) = (false, true);
    world.pass(40.0);
    assert_within(world.run(100.0, GPU_WORK), 0.02);
}

#[test]
fn low_watts_that_stand_still_on_a_node_without_gpus_are_frozen() {
    let mut world = World::new(Bmc { noise: 0.02, ..Bmc::LATE_WATTS }, Some(1.6), false, 0.0);
    world.pass(20.0);
    world.node.frozen_at = world.now;
    world.run(300.0, Work::cpu(45.0));
    assert_eq!((world.failures(), world.ledger.node.learned.follows_gpus), (1, None));
}

#[test]
fn a_meter_that_follows_the_load_overrides_rapl_that_reads_too_high() {
    for scale in [1.3, 2.0] {
        let mut world = World::new(Bmc::LATE_WATTS, Some(scale), false, 0.0);
        world.pass(3.0);
        assert_within(error(world.run_shaped(120.0, CPU_WORK, Shape::TRAINING)), 0.04);
        world.pass(240.0);
        assert_within(world.worst_error(&SHORT_STEPS, CPU_WORK), 0.03);
        assert!(
            matches!(world.alarms()[..], [&EventKind::RaplReadsHigh(Some(gain))] if (gain * scale - 1.0).abs() < 0.1),
            "{:?}",
            world.alarms()
        );

        // The BMC is calibrated anew.
        world.node.losses.cpu_overhead = scale - 1.0;
        for _ in 0..4 {
            world.run_shaped(60.0, CPU_WORK, Shape::TRAINING);
            world.pass(20.0);
        }
        assert_eq!(world.alarms()[1..], [&EventKind::RaplReadsHigh(None)]);
    }
}

#[test]
fn an_impossible_rest_that_was_learned_from_a_frozen_bmc_is_corrected() {
    // After the restart, nothing shows that the frozen idle watts are from before the work.
    let mut world = World::trained(Bmc::LATE_WATTS, false, 0.1);
    world.node.frozen_at = world.now;
    let step = world.begin(1, CPU_WORK);
    world.pass(30.0);
    world.restart(2.0);
    world.pass(120.0);
    world.end(step);
    assert_within(world.run(100.0, LIGHT_WORK), 0.25);
    assert_within(world.run(150.0, CPU_WORK), 0.1);
    assert_eq!(world.failures(), 1);
}

#[test]
fn later_gpu_work_withdraws_the_verdict_that_a_frozen_bmc_leaves_the_gpus_out() {
    let mut world = World::started(Bmc::LATE_WATTS, true, 0.1);
    world.run(120.0, CPU_WORK);
    world.pass(30.0);
    let never = std::mem::replace(&mut world.node.frozen_at, world.now);
    let step = world.begin(1, GPU_WORK);
    world.pass(30.0);
    world.restart(2.0);
    world.pass(120.0);
    world.end(step);
    world.node.frozen_at = never;
    for _ in 0..4 {
        world.pass(20.0);
        world.run_shaped(60.0, GPU_WORK, Shape::TRAINING);
    }
    let alarms = world.alarms();
    assert!(
        matches!(alarms[..], [EventKind::FollowsGpus(false), EventKind::FollowsGpus(true)]),
        "{alarms:?}"
    );
    assert_within(world.run(20.0, GPU_WORK), 0.03);
}

#[test]
fn a_bmc_that_froze_before_slurmd_first_started_on_a_busy_node_is_failing_and_teaches_no_gain() {
    let mut world = World::new(Bmc::LATE_WATTS, Some(1.0), false, 0.1);
    world.node.draw(10.0, CPU_WORK);
    (world.node.frozen_at, world.now, world.emptied_at) = (0.0, 20.0, 22.0);
    world.pass(30.0);
    world.node.draw(world.now, CPU_WORK * -1.0);
    world.run(100.0, LIGHT_WORK);
    world.run(150.0, CPU_WORK);
    assert!(matches!(world.alarms()[..], [EventKind::Failing(..)]), "{:?}", world.alarms());
    assert_within(world.ledger.node.learned.fit.cpu.unwrap().value - 1.0, 0.05);
}

#[test]
fn a_run_of_low_readings_never_makes_the_next_step_free() {
    let mut world = World::trained(Bmc::watts(1.0, 1.0, 2.0), false, 0.1);
    let step = world.begin(1, CPU_WORK);
    world.pass(20.0);
    for _ in 0..30 {
        world.node.spike = -400.0;
        world.pass(1.0);
    }
    world.end(step);
    assert!(world.ledger.node.model.unwrap().rest.as_f64() < -150.0, "the low watts were not believed");
    // RAPL reads 100 W of the node's 150 W.
    let error = world.run(1.0, Work::NONE);
    assert!(error > -0.65, "{error}");
}

#[test]
fn a_node_is_charged_at_least_what_the_fast_meters_read_until_its_meter_is_seen_to_follow_them() {
    let mut world = World::new(Bmc::LATE_WATTS, Some(2.0), false, 0.0);
    world.pass(3.0);
    assert_within(world.run(100.0, Work::NONE) - (200.0 / 150.0 - 1.0), 0.01);
    assert!(matches!(world.alarms()[..], [EventKind::BelowItsParts { .. }]), "{:?}", world.alarms());
}
