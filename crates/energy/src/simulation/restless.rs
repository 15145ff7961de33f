//! Steps must be right under work that never stands still, and none may pay for another.

use proptest::prelude::*;

use super::work::Dice;
use super::*;

pub const GPU_WORK: Work = [0.0, 2400.0, 0.0];
pub const LIGHT_WORK: Work = [30.0, 0.0, 0.0];

/// A BMC that renews its watts at least every 10 s.
pub fn usual_bmc() -> impl Strategy<Value = Bmc> {
    let window = prop_oneof![0.5..10.0, 10.0..60.0];
    (window, 1.0..10.0, 0.0..4.0, prop_oneof![Just(1.0), Just(8.0)], 0.0..0.01).prop_map(
        |(window, refresh, delay, step, noise)| Bmc { step, noise, ..Bmc::watts(window, refresh, delay) },
    )
}

/// The BMC's refresh is tried at each of five phases.
fn each_phase(bmc: Bmc, has_gpu: bool, overhead: f64) -> impl Iterator<Item = World> {
    (0..5).map(move |phase| {
        let mut world = World::started(bmc, has_gpu, overhead);
        world.pass(bmc.refresh * f64::from(phase) / 5.0 + 0.2);
        world
    })
}

proptest! {
    #![proptest_config(few_cases())]

    #[test]
    fn after_ten_minutes_steps_are_right_and_no_sound_meter_is_blamed(bmc in usual_bmc(), has_gpu: bool, seed: u64) {
        let errors = day::errors(bmc, has_gpu, 35.0, seed);
        // Half an hour has too few figures to judge a meter that only samples the load. The benchmark does that.
        let limits = if bmc.window < Some(bmc.refresh / 2.0) { [0.03, 0.02] } else { [0.015, 0.01] };
        prop_assert!(errors.median < limits[0] && errors.sum.abs() < limits[1] && errors.alarms == 0, "{errors:?}");
    }

    #[test]
    fn whatever_the_watts_are_the_model_stays_finite_and_the_total_within_the_limit(seed: u64, has_gpu: bool) {
        let dice = &mut Dice(seed);
        let mut world = day::node(Bmc { noise: 1.0, ..Bmc::watts(1.0, dice.of_any_size(0.1, 20.0), 0.0) }, has_gpu, dice);
        while world.now < 600.0 {
            (world.node.spike, world.node.rapl) = (dice.of_any_size(1.0, 60_000.0), Some(dice.between(0.99, 1.01)));
            let until = world.now + 1.0;
            day::work(&mut world, until, dice);
            let gains = world.ledger.node.model.unwrap().gains;
            prop_assert!([gains.cpu, gains.gpus].iter().all(|gain| (-1.0..3.0).contains(gain)), "{gains:?}");
        }
        prop_assert!(world.shown < world.ledger.rules.limit * at(world.now).since(at(0.0)));
    }

    #[test]
    fn a_nodes_first_step_is_within_four_percent_if_it_lasts_100_s(bmc in usual_bmc(), has_gpu: bool, seed: u64) {
        let (dice, work) = (&mut Dice(seed), if has_gpu { GPU_WORK } else { [500.0, 0.0, 0.0] });
        assert_within(error(day::node(bmc, has_gpu, dice).run_shaped(100.0, work, Shape::any(dice))), 0.04);
    }

    #[test]
    fn over_ten_minutes_of_restless_work_the_total_keeps_to_the_meter(bmc in usual_bmc(), has_gpu: bool, seed: u64) {
        let (dice, bmc) = (&mut Dice(seed), Bmc { window: bmc.window.map(|window| window.max(bmc.refresh)), ..bmc });
        let mut world = day::node(bmc, has_gpu, dice);
        day::work(&mut world, 500.0, dice);
        world.pass(100.0);
        world.read([true; 2]);
        assert_within(world.shown.as_f64() / (world.truth(world.now) - world.truth(0.0)) - 1.0, 0.01);
    }

    #[test]
    fn no_step_pays_for_what_was_charged_wrongly_before_it_began(bmc in usual_bmc(), overhead in 0.0..0.3, seed: u64) {
        // A node's first step is charged too little, and has ended before the meter shows by how much.
        // In a longer window, a node that is new cannot tell that step's watts from a rise of the rest.
        let mut world = World::started(Bmc { window: bmc.window.map(|window| window.min(10.0)), ..bmc }, false, overhead);
        let (charge, truth) = world.run_shaped(bmc.refresh.min(3.0), [1500.0, 0.0, 0.0], Shape::any(&mut Dice(seed)));
        let (later_charge, later_truth) = world.run_shaped(90.0, [0.0; 3], Shape::TRAINING);
        prop_assert!((later_charge - later_truth).abs() < 0.02 * later_truth + 0.1 * (truth - charge).abs(), "{later_charge} J for {later_truth}");
    }
}

#[test]
fn nineteen_steps_in_twenty_are_within_four_percent_behind_a_usual_bmc() {
    for has_gpu in [false, true] {
        let errors = day::errors(Bmc::LATE_WATTS, has_gpu, 90.0, 1);
        assert!(errors.steps > 60 && errors.most < 0.04 && errors.worst < 0.12, "{errors:?}");
    }
}

#[test]
fn a_training_loop_is_right_as_a_nodes_first_job_and_so_are_the_steps_after_it() {
    for mut world in each_phase(Bmc::LATE_WATTS, true, 0.1) {
        for (seconds, work) in [(100.0, GPU_WORK), (15.0, [0.0; 3]), (40.0, GPU_WORK)] {
            assert_within(error(world.run_shaped(seconds, work, Shape::TRAINING)), 0.03);
        }
        assert!(world.alarms().is_empty(), "{:?}", world.alarms());
    }
}

#[test]
fn light_steps_do_not_pay_for_a_heavy_one() {
    for mut world in each_phase(Bmc::LATE_WATTS, false, 0.15) {
        assert_within(error(world.run_shaped(110.0, CPU_WORK, Shape::Noise(Dice(1)))), 0.02);
        (0..4).for_each(|_| assert_within(world.run(10.0, LIGHT_WORK), 0.03));
    }
}

#[test]
fn the_processors_and_the_gpus_have_a_gain_each() {
    let mut world = World::started(Bmc::watts(2.0, 1.0, 0.0), true, 0.0);
    world.node.losses.gains = [0.25, 0.08];
    world.run(30.0, [400.0, 0.0, 0.0]);
    assert_within(error(world.run_shaped(110.0, GPU_WORK, Shape::Noise(Dice(1)))), 0.01);
    let gains = world.ledger.node.model.unwrap().gains;
    assert!((gains.cpu - 1.25).abs() < 0.03 && (gains.gpus - 1.08).abs() < 0.02, "{gains:?}");
}

#[test]
fn fans_are_charged_to_the_steps_in_which_they_run() {
    for mut world in each_phase(Bmc::LATE_WATTS, true, 0.1) {
        world.run(35.0, [0.0, 1600.0, 0.0]);
        world.pass(25.0);
        (world.node.losses.fans, world.node.losses.fan_ramps) = (80.0, [10.0, 5.0]);
        assert_within(error(world.run_shaped(120.0, GPU_WORK, Shape::TRAINING)), 0.04);
        assert_within(world.run(60.0, LIGHT_WORK), 0.05);
    }
}

#[test]
fn fans_that_speed_up_are_seldom_taken_for_the_phase_of_a_loop() {
    let errors = (0..100).map(|seed| {
        let (dice, mut world) = (&mut Dice(seed), World::new(Bmc::LATE_WATTS, Some(1.0), true, 0.1));
        world.now = dice.between(0.0, 5.0);
        world.emptied += world.now;
        world.pass(dice.between(3.0, 4.5));
        world.run(35.0, [0.0, 1600.0, 0.0]);
        world.pass(dice.between(25.0, 25.5));
        let mut step = world.begin(99, [0.0; 3]);
        for second in 0..120 {
            world.node.draw(world.now, [0.0, 0.0, if (20..30).contains(&second) { 25.0 } else { 0.0 }]);
            world.vary(&mut step, 1.0, GPU_WORK, Shape::TRAINING);
        }
        error(world.end(step))
    });
    let wrong: Vec<_> = errors.filter(|error| error.abs() > 0.03).collect();
    assert!(wrong.len() <= 2, "{wrong:?}");
}

#[test]
fn work_right_after_a_restart_is_not_taken_for_the_idle_load() {
    let errors = (0..20).map(|phase| {
        let mut world = World::started(Bmc::LATE_WATTS, true, 0.0);
        world.pass(0.25 * f64::from(phase));
        world.restart(0.1);
        world.pass(3.05);
        error(world.run_shaped(10.0, [400.0, 400.0, 0.0], Shape::Noise(Dice(1)))).abs()
    });
    assert_within(errors.sum::<f64>() / 20.0, 0.005);
}

#[test]
fn an_odd_first_moment_does_not_spoil_a_new_nodes_light_steps_for_long() {
    // slurmd's own start draws these watts, and a job is waiting for the node.
    for (seconds, watts) in [(0.003, 100.0), (0.07, 60.0), (0.2, 20.0)] {
        let mut world = World::new(Bmc::LATE_WATTS, Some(1.0), false, 0.1);
        world.node.draw(0.0, [watts, 0.0, 0.0]);
        world.pass(seconds);
        world.node.draw(seconds, [-watts, 0.0, 0.0]);
        let errors = [60.0, 5.3, 5.3].map(|seconds| {
            world.run_shaped(seconds, CPU_WORK, Shape::TRAINING);
            world.run(8.0, LIGHT_WORK)
        });
        assert_within(errors[2], 0.01);
    }
}

#[test]
fn the_overhead_of_a_job_that_waited_for_a_new_node_does_not_pass_for_idle_power() {
    for bmc in [Bmc::LATE_WATTS, Bmc::watts(1.0, 1.0, 1.0), Bmc::watts(30.0, 5.0, 0.0)] {
        for seed in 0..40 {
            let (dice, mut world) = (&mut Dice(seed), World::new(bmc, Some(1.0), false, 0.1));
            world.now = dice.between(0.0, 10.0);
            world.emptied += world.now;
            world.pass(dice.of_any_size(0.06, 0.35));
            for seconds in [0.5, 3.0] {
                world.run(seconds, [730.0, 0.0, 0.0]);
                world.pass(dice.between(0.2, 0.4));
            }
            assert_within(world.run(5.0, [0.0; 3]), 0.03);
        }
    }
}

#[test]
fn an_idle_node_teaches_no_window_however_short_its_first_moments_are() {
    let mut world = World::new(Bmc { noise: 0.01, ..Bmc::watts(45.0, 1.0, 0.0) }, Some(1.0), false, 0.1);
    world.pass(0.06);
    world.read([true, false]);
    world.pass(15.0);
    assert_eq!(world.ledger.node.learned.responses["xcc"].window, None);
}

/// Runs ten steps of a minute of a noisy loop, and then a light one. Returns the errors of their sum and of the light step.
fn light_after_long_loop(bmc: Bmc, period: f64, seed: u64) -> (f64, f64) {
    let (dice, mut world) = (&mut Dice(seed), World::new(bmc, Some(1.0), false, 0.1));
    (world.node.losses.fans, world.node.losses.fan_ramps) = (40.0, [1.0, 1.0]);
    world.now = dice.between(0.0, 5.0);
    world.emptied += world.now;
    world.pass(dice.between(0.5, 3.0));
    let sum = error_of_sum((1..=10).map(|job| {
        let mut step = world.begin(job, [0.0; 3]);
        for quarter in 0..240 {
            let is_busy = ((f64::from(quarter) * 0.25 + 0.01) / period).fract() < 0.7;
            let watts = if is_busy { 455.0 * dice.between(0.83, 1.17) } else { 0.0 };
            world.node.draw(world.now, [watts - std::mem::replace(&mut step.work[0], watts), 0.0, 0.0]);
            world.pass(0.25);
        }
        (world.end(step), world.pass(dice.between(0.03, 0.1))).0
    }));
    (sum, world.run(2.0, LIGHT_WORK))
}

#[test]
fn the_steps_of_a_long_loop_and_a_light_one_after_it_are_right() {
    for (bmc, period, limit) in [(Bmc::LATE_WATTS, 3.3, 0.08), (Bmc::watts(1.0, 1.0, 2.0), 2.5, 0.12)] {
        let sizes = (0..9)
            .map(|seed| light_after_long_loop(bmc, period, seed))
            .map(|(sum, light)| (sum.abs(), light.abs()));
        let (sums, mut light): (Vec<_>, Vec<_>) = sizes.unzip();
        assert_within(sums.iter().sum::<f64>() / 9.0, 0.01);
        assert_within(*light.select_nth_unstable_by(4, f64::total_cmp).1, limit);
    }
}

#[test]
fn a_loop_that_the_fast_meters_blur_changes_neither_the_gains_nor_the_window() {
    for bmc in [Bmc::LATE_WATTS, Bmc::watts(10.0, 2.0, 2.0)] {
        for period in [0.93, 0.964, 1.04, 1.2, 1.84] {
            let dice = &mut Dice(1);
            let mut world = day::node(bmc, false, dice);
            day::work(&mut world, 600.0, dice);
            world.run_shaped(240.0, [500.0, 0.0, 0.0], Shape::Loop { period, duty: 0.45 });
            let window = world.ledger.node.learned.responses["xcc"].window.unwrap().as_secs_f64();
            assert_within(window / bmc.window.unwrap() - 1.0, 0.25);
            assert_within(world.worst_error(&[0.5, 20.0], LIGHT_WORK), 0.05);
        }
    }
}

#[test]
fn a_meter_that_always_samples_the_pause_of_a_loop_is_not_frozen() {
    for period in [5.0, 10.0] {
        for mut world in each_phase(Bmc::watts(1.0, 10.0, 0.0), false, 0.1) {
            day::work(&mut world, 900.0, &mut Dice(1));
            world.run_shaped(200.0, [400.0, 0.0, 0.0], Shape::Loop { period, duty: 0.55 });
            assert!(world.alarms().is_empty(), "{:?}", world.alarms());
        }
    }
}

#[test]
fn a_meter_that_has_become_quicker_is_not_frozen_when_it_shows_the_end_of_work_early() {
    for window in [1.0, 5.0] {
        let mut world = day::node(Bmc::watts(30.0, 2.0, 4.0), false, &mut Dice(1));
        day::work(&mut world, 600.0, &mut Dice(1));
        world.run(120.0, CPU_WORK);
        world.node.bmc = Bmc::watts(window, 2.0, 0.0);
        assert_within(world.run(200.0, [0.0; 3]), 0.1);
        assert!(world.alarms().is_empty(), "{:?}", world.alarms());
    }
}

#[test]
fn a_guess_with_a_bent_gain_does_not_take_the_lead_under_a_long_loop() {
    // With these seeds such a guess would win, and the light step would be 40 to 60% too high.
    for seed in [19, 42, 46, 59] {
        assert_within(light_after_long_loop(Bmc::LATE_WATTS, 3.3, seed).1, 0.3);
    }
}

#[test]
fn steps_are_within_twelve_percent_behind_a_bmc_that_is_renewed_once_a_minute() {
    for mut world in each_phase(Bmc::watts(60.0, 60.0, 0.0), false, 0.12) {
        for (seconds, watts) in
            [(45.0, 300.0), (25.0, 0.0), (25.0, 0.0), (25.0, 0.0), (100.0, 500.0), (5.0, 0.0)]
        {
            assert_within(world.run(seconds, [watts, 0.0, 0.0]), 0.12);
        }
        assert!(world.alarms().is_empty(), "{:?}", world.alarms());
    }
}

#[test]
fn a_step_that_ends_within_the_meters_window_is_charged_by_the_latest_model() {
    // The figure of second 120 is the first to show the disks, and is believed only when it has stood for 10 s.
    let mut world = World::started(Bmc::watts(60.0, 60.0, 0.0), false, 0.0);
    let _keeps_the_node_busy = world.begin(1, [0.0; 3]);
    world.pass(60.0 - world.now);
    world.node.draw(world.now, [0.0, 0.0, 200.0]);
    world.pass(62.0);
    assert_within(world.run(45.0, [300.0, 0.0, 0.0]), 0.02);
}

#[test]
fn one_step_of_45_s_teaches_a_steep_gain() {
    for mut world in each_phase(Bmc::LATE_WATTS, false, 0.8) {
        world.run(45.0, [130.0, 0.0, 0.0]);
        world.pass(25.0);
        assert_within(world.worst_error(&SHORT_STEPS, [130.0, 0.0, 0.0]), 0.03);
    }
}

#[test]
fn the_start_of_a_first_step_is_charged_anew_when_its_gain_is_no_longer_new() {
    let mut world = World::started(Bmc::watts(30.0, 30.0, 0.0), false, 0.5);
    world.pass(142.0);
    assert_within(world.run(200.0, [300.0, 0.0, 0.0]), 0.003);
}

#[test]
fn a_long_window_does_not_pass_for_a_higher_gain_in_a_nodes_first_steps() {
    for seed in 0..60 {
        let dice = &mut Dice(seed);
        let mut world = day::node(Bmc::watts(43.0, 2.0, 1.0), false, dice);
        for _ in 0..3 {
            let step = world.run_shaped(dice.of_any_size(2.0, 40.0), [500.0, 0.0, 0.0], Shape::any(dice));
            assert!(error(step) < 0.06, "with seed {seed}, {step:?}");
            world.pass(dice.of_any_size(0.2, 40.0));
        }
    }
}

#[test]
fn the_meters_window_delay_and_refresh_are_learned_and_survive_a_restart_and_a_reboot() {
    let dice = &mut Dice(3);
    let mut world = day::node(Bmc::watts(14.0, 4.0, 3.0), false, dice);
    day::work(&mut world, 900.0, dice);
    let learned = world.ledger.node.learned.clone();
    let Response { window, delay, refresh, .. } = learned.responses["xcc"];
    let times = [window, delay, refresh].map(|time| time.unwrap().as_secs_f64().round());
    assert_eq!(times, [14.0, 3.0, 4.0]);
    assert_eq!(world.ledger.clone().after_reboot(Settings::default().rules()).node.learned, learned);

    world.pass(100.0);
    world.restart(2.0);
    assert_within(world.worst_error(&SHORT_STEPS, [400.0, 0.0, 0.0]), 0.04);
}

#[test]
fn a_window_that_has_changed_is_learned_anew() {
    for (before, after, restarts) in
        [(5.0, 60.0, false), (5.0, 60.0, true), (60.0, 5.0, false), (60.0, 5.0, true)]
    {
        let dice = &mut Dice(1);
        let mut world = day::node(Bmc::watts(before, 5.0, 0.0), false, dice);
        day::work(&mut world, 600.0, dice);
        world.node.bmc.window = Some(after);
        if restarts {
            world.restart(2.0);
        }
        day::work(&mut world, 1800.0, dice);
        assert_within(
            world.ledger.node.learned.responses["xcc"].window.unwrap().as_secs_f64() / after - 1.0,
            0.15,
        );
    }
}

#[test]
fn a_restart_under_a_loop_does_not_spoil_what_was_learned() {
    let mut world = World::learned(Bmc::watts(60.0, 10.0, 0.0), true, 0.1);
    let mut step = world.begin(1, [0.0; 3]);
    world.vary(&mut step, 10.0, GPU_WORK, Shape::TRAINING);
    world.restart(1.0);
    world.vary(&mut step, 30.0, GPU_WORK, Shape::TRAINING);
    assert_within(error(world.end(step)), 0.02);
    assert_within(world.run(10.0, LIGHT_WORK), 0.03);
}

#[test]
fn on_a_shared_node_a_wrong_charge_is_divided_as_its_time_was() {
    // The simulated jobs use as much CPU time as their numbers say.
    let mut world = World::started(Bmc::watts(30.0, 30.0, 0.0), false, 0.5);
    (world.ledger.rules.attribution, world.ledger.rules.idle) =
        (Attribution::Share, Some(Power::from_whole(150)));
    let (sleeper, worker) = (world.begin(1, [0.0; 3]), world.begin(1_000_000, CPU_WORK));
    world.pass(25.0);
    let (charge, truth) = world.end(worker);
    assert!(charge < 0.75 * truth, "the meter had shown the work already");
    world.pass(60.0);
    // It has half of the idle power beside the worker, and a part of the worker's error that is as large as its share was.
    let fair = 75.0 * 25.0 + 150.0 * 60.0;
    assert_within(world.end(sleeper).0 / fair - 1.0, 0.1);
}

#[test]
fn what_an_ended_step_was_charged_too_little_is_unallocated() {
    let mut world = World::started(Bmc::LATE_WATTS, false, 0.5);
    let (charge, _) = world.run_shaped(4.0, CPU_WORK, Shape::Noise(Dice(1)));
    world.pass(600.0);
    world.read([true; 2]);
    let node = world.ledger.accounts.node;
    let truth = world.truth(world.ledger.settled.since(at(0.0)).as_secs_f64()) - world.truth(0.0);
    assert_within(node.energy.as_f64() / truth - 1.0, 0.01);
    assert_within((node.energy - node.unallocated).as_f64() / charge - 1.0, 0.01);
}
