//! Under a load that keeps changing, steps must be charged correctly, and no step may pay for another.

use proptest::prelude::*;

use super::*;

pub const GPU_WORK: Work = Work::gpu(2400.0);
pub const LIGHT_WORK: Work = Work::cpu(30.0);

/// A BMC that renews its watts at least every 10 s.
pub fn usual_bmc() -> impl Strategy<Value = Bmc> {
    let window = prop_oneof![0.5..10.0, 10.0..60.0];
    (window, 1.0..10.0, 0.0..4.0, prop_oneof![Just(1.0), Just(8.0)], 0.0..0.01).prop_map(
        |(window, refresh, delay, step, noise)| Bmc { step, noise, ..Bmc::watts(window, refresh, delay) },
    )
}

/// Five new nodes, each at a different phase of the BMC's refresh.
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
    fn after_ten_minutes_steps_are_right_and_a_healthy_meter_gets_no_verdict(bmc in usual_bmc(), has_gpu: bool, seed: u64) {
        let errors = day::errors(bmc, has_gpu, 35.0, seed);
        // Half an hour has too few readings to judge a meter that only samples the load. The benchmark runs longer.
        let [median_limit, sum_limit] = if bmc.window < Some(bmc.refresh / 2.0) { [0.03, 0.02] } else { [0.015, 0.01] };
        prop_assert!(errors.median < median_limit && errors.sum.abs() < sum_limit && errors.alarms == 0, "{errors:?}");
    }

    #[test]
    fn whatever_the_watts_are_the_model_stays_finite_and_the_total_within_the_limit(seed: u64, has_gpu: bool) {
        let random = &mut Random(seed);
        let mut world = day::new_node(Bmc { noise: 1.0, ..Bmc::watts(1.0, random.log_uniform(0.1, 20.0), 0.0) }, has_gpu, random);
        while world.now < 600.0 {
            (world.node.spike, world.node.rapl) = (random.log_uniform(1.0, 60_000.0), Some(random.between(0.99, 1.01)));
            let until = world.now + 1.0;
            day::run_steps(&mut world, until, random);
            let gains = world.ledger.node.model.unwrap().gains;
            prop_assert!([gains.cpu, gains.gpus].iter().all(|gain| (-1.0..3.0).contains(gain)), "{gains:?}");
        }
        prop_assert!(world.shown < world.ledger.rules.limit * at(world.now).since(at(0.0)));
    }

    #[test]
    fn a_nodes_first_step_is_within_four_percent_if_it_lasts_100_s(bmc in usual_bmc(), has_gpu: bool, seed: u64) {
        let (random, work) = (&mut Random(seed), if has_gpu { GPU_WORK } else { Work::cpu(500.0) });
        assert_within(error(day::new_node(bmc, has_gpu, random).run_shaped(100.0, work, Shape::any(random))), 0.04);
    }

    #[test]
    fn over_ten_minutes_of_varying_work_the_total_is_within_one_percent_of_the_meter(bmc in usual_bmc(), has_gpu: bool, seed: u64) {
        let (random, bmc) = (&mut Random(seed), Bmc { window: bmc.window.map(|window| window.max(bmc.refresh)), ..bmc });
        let mut world = day::new_node(bmc, has_gpu, random);
        day::run_steps(&mut world, 500.0, random);
        world.pass(100.0);
        world.read_all();
        assert_within(world.error_of_total(), 0.01);
    }

    #[test]
    fn no_step_pays_for_what_was_charged_wrongly_before_it_began(bmc in usual_bmc(), overhead in 0.0..0.3, seed: u64) {
        // A node's first step is charged too little, and has ended before the meter shows by how much. The window is
        // limited, because behind a longer one a new node cannot tell that step's watts from a rise of the rest.
        let mut world = World::started(Bmc { window: bmc.window.map(|window| window.min(10.0)), ..bmc }, false, overhead);
        let (charge, truth) = world.run_shaped(bmc.refresh.min(3.0), Work::cpu(1500.0), Shape::any(&mut Random(seed)));
        let (later_charge, later_truth) = world.run_shaped(90.0, Work::NONE, Shape::TRAINING);
        prop_assert!((later_charge - later_truth).abs() < 0.02 * later_truth + 0.1 * (truth - charge).abs(), "{later_charge} J for {later_truth}");
    }
}

#[test]
fn nineteen_steps_in_twenty_are_within_four_percent_behind_a_usual_bmc() {
    for has_gpu in [false, true] {
        let errors = day::errors(Bmc::LATE_WATTS, has_gpu, 90.0, 1);
        assert!(errors.steps > 60 && errors.p95 < 0.04 && errors.worst < 0.12, "{errors:?}");
    }
}

#[test]
fn a_training_loop_is_right_as_a_nodes_first_job_and_so_are_the_steps_after_it() {
    for mut world in each_phase(Bmc::LATE_WATTS, true, 0.1) {
        for (seconds, work) in [(100.0, GPU_WORK), (15.0, Work::NONE), (40.0, GPU_WORK)] {
            assert_within(error(world.run_shaped(seconds, work, Shape::TRAINING)), 0.03);
        }
        assert!(world.alarms().is_empty(), "{:?}", world.alarms());
    }
}

#[test]
fn light_steps_do_not_pay_for_a_heavy_one() {
    for mut world in each_phase(Bmc::LATE_WATTS, false, 0.15) {
        assert_within(error(world.run_shaped(110.0, CPU_WORK, Shape::Noise(Random(1)))), 0.02);
        (0..4).for_each(|_| assert_within(world.run(10.0, LIGHT_WORK), 0.03));
    }
}

#[test]
fn the_processors_and_the_gpus_have_a_gain_each() {
    let mut world = World::started(Bmc::watts(2.0, 1.0, 0.0), true, 0.0);
    (world.node.losses.cpu_overhead, world.node.losses.gpu_overhead) = (0.25, 0.08);
    world.run(30.0, Work::cpu(400.0));
    assert_within(error(world.run_shaped(110.0, GPU_WORK, Shape::Noise(Random(1)))), 0.01);
    let gains = world.ledger.node.model.unwrap().gains;
    assert!((gains.cpu - 1.25).abs() < 0.03 && (gains.gpus - 1.08).abs() < 0.02, "{gains:?}");
}

#[test]
fn fans_are_charged_to_the_steps_in_which_they_run() {
    for mut world in each_phase(Bmc::LATE_WATTS, true, 0.1) {
        world.run(35.0, Work::gpu(1600.0));
        world.pass(25.0);
        world.node.losses = Losses { fans: 80.0, fans_up: 10.0, fans_down: 5.0, ..world.node.losses };
        assert_within(error(world.run_shaped(120.0, GPU_WORK, Shape::TRAINING)), 0.04);
        assert_within(world.run(60.0, LIGHT_WORK), 0.05);
    }
}

#[test]
fn fans_that_speed_up_are_seldom_taken_for_the_phase_of_a_loop() {
    let errors = (0..100).map(|seed| {
        let (random, mut world) = (&mut Random(seed), World::new(Bmc::LATE_WATTS, Some(1.0), true, 0.1));
        world.now = random.between(0.0, 5.0);
        world.emptied_at += world.now;
        world.pass(random.between(3.0, 4.5));
        world.run(35.0, Work::gpu(1600.0));
        world.pass(random.between(25.0, 25.5));
        let mut step = world.begin(99, Work::NONE);
        for second in 0..120 {
            world.node.draw(world.now, Work::unseen(if (20..30).contains(&second) { 25.0 } else { 0.0 }));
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
        error(world.run_shaped(10.0, Work { cpu: 400.0, gpu: 400.0, unseen: 0.0 }, Shape::Noise(Random(1))))
            .abs()
    });
    assert_within(errors.sum::<f64>() / 20.0, 0.005);
}

#[test]
fn a_burst_at_slurmds_start_does_not_spoil_a_new_nodes_light_steps_for_long() {
    // slurmd's own start draws these watts, and a job is waiting for the node.
    for (seconds, watts) in [(0.003, 100.0), (0.07, 60.0), (0.2, 20.0)] {
        let mut world = World::new(Bmc::LATE_WATTS, Some(1.0), false, 0.1);
        world.node.draw(0.0, Work::cpu(watts));
        world.pass(seconds);
        world.node.draw(seconds, Work::cpu(-watts));
        let [.., last_error] = [60.0, 5.3, 5.3].map(|seconds| {
            world.run_shaped(seconds, CPU_WORK, Shape::TRAINING);
            world.run(8.0, LIGHT_WORK)
        });
        assert_within(last_error, 0.01);
    }
}

#[test]
fn the_overhead_of_a_job_that_waited_for_a_new_node_is_not_mistaken_for_idle_power() {
    for bmc in [Bmc::LATE_WATTS, Bmc::watts(1.0, 1.0, 1.0), Bmc::watts(30.0, 5.0, 0.0)] {
        for seed in 0..40 {
            let (random, mut world) = (&mut Random(seed), World::new(bmc, Some(1.0), false, 0.1));
            world.now = random.between(0.0, 10.0);
            world.emptied_at += world.now;
            world.pass(random.log_uniform(0.06, 0.35));
            for seconds in [0.5, 3.0] {
                world.run(seconds, Work::cpu(730.0));
                world.pass(random.between(0.2, 0.4));
            }
            assert_within(world.run(5.0, Work::NONE), 0.03);
        }
    }
}

#[test]
fn an_idle_node_teaches_no_window_however_close_its_first_readings_are() {
    let mut world = World::new(Bmc { noise: 0.01, ..Bmc::watts(45.0, 1.0, 0.0) }, Some(1.0), false, 0.1);
    world.pass(0.06);
    world.read(true, false);
    world.pass(15.0);
    assert_eq!(world.ledger.node.learned.responses["xcc"].window, None);
}

/// Runs ten one-minute steps of a noisy loop, and then a light step. Returns the error of the ten steps' sum, and the
/// error of the light step.
fn light_after_long_loop(bmc: Bmc, period: f64, seed: u64) -> (f64, f64) {
    let (random, mut world) = (&mut Random(seed), World::new(bmc, Some(1.0), false, 0.1));
    world.node.losses = Losses { fans: 40.0, fans_up: 1.0, fans_down: 1.0, ..world.node.losses };
    world.now = random.between(0.0, 5.0);
    world.emptied_at += world.now;
    world.pass(random.between(0.5, 3.0));
    let sum = error_of_sum((1..=10).map(|job| {
        let mut step = world.begin(job, Work::NONE);
        for quarter in 0..240 {
            let is_busy = ((f64::from(quarter) * 0.25 + 0.01) / period).fract() < 0.7;
            let watts = if is_busy { 455.0 * random.between(0.83, 1.17) } else { 0.0 };
            world.node.draw(world.now, Work::cpu(watts - std::mem::replace(&mut step.work.cpu, watts)));
            world.pass(0.25);
        }
        let ended = world.end(step);
        world.pass(random.between(0.03, 0.1));
        ended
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
        let (_, median, _) = light.select_nth_unstable_by(4, f64::total_cmp);
        assert_within(*median, limit);
    }
}

#[test]
fn a_loop_that_is_aliased_in_the_fast_meters_changes_neither_the_gains_nor_the_window() {
    for bmc in [Bmc::LATE_WATTS, Bmc::watts(10.0, 2.0, 2.0)] {
        for period in [0.93, 0.964, 1.04, 1.2, 1.84] {
            let random = &mut Random(1);
            let mut world = day::new_node(bmc, false, random);
            day::run_steps(&mut world, 600.0, random);
            world.run_shaped(240.0, Work::cpu(500.0), Shape::Loop { period, duty: 0.45 });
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
            day::run_steps(&mut world, 900.0, &mut Random(1));
            world.run_shaped(200.0, Work::cpu(400.0), Shape::Loop { period, duty: 0.55 });
            assert!(world.alarms().is_empty(), "{:?}", world.alarms());
        }
    }
}

#[test]
fn a_meter_that_has_become_quicker_is_not_frozen_when_it_shows_the_end_of_work_early() {
    for window in [1.0, 5.0] {
        let mut world = day::new_node(Bmc::watts(30.0, 2.0, 4.0), false, &mut Random(1));
        day::run_steps(&mut world, 600.0, &mut Random(1));
        world.run(120.0, CPU_WORK);
        world.node.bmc = Bmc::watts(window, 2.0, 0.0);
        assert_within(world.run(200.0, Work::NONE), 0.1);
        assert!(world.alarms().is_empty(), "{:?}", world.alarms());
    }
}

#[test]
fn a_filter_with_a_wrong_gain_does_not_become_the_best_under_a_long_loop() {
    // With these seeds such a filter would become the best, and the light step would be 40 to 60% too high.
    for seed in [19, 42, 46, 59] {
        let (_, light) = light_after_long_loop(Bmc::LATE_WATTS, 3.3, seed);
        assert_within(light, 0.3);
    }
}

#[test]
fn steps_are_within_twelve_percent_behind_a_bmc_that_is_renewed_once_a_minute() {
    for mut world in each_phase(Bmc::watts(60.0, 60.0, 0.0), false, 0.12) {
        for (seconds, watts) in
            [(45.0, 300.0), (25.0, 0.0), (25.0, 0.0), (25.0, 0.0), (100.0, 500.0), (5.0, 0.0)]
        {
            assert_within(world.run(seconds, Work::cpu(watts)), 0.12);
        }
        assert!(world.alarms().is_empty(), "{:?}", world.alarms());
    }
}

#[test]
fn a_step_that_ends_within_the_meters_window_is_charged_by_the_latest_model() {
    // The reading at second 120 is the first to show the extra 200 W. It is believed only after it has stood for 10 s.
    let mut world = World::started(Bmc::watts(60.0, 60.0, 0.0), false, 0.0);
    let _keeps_the_node_busy = world.begin(1, Work::NONE);
    world.pass(60.0 - world.now);
    world.node.draw(world.now, Work::unseen(200.0));
    world.pass(62.0);
    assert_within(world.run(45.0, Work::cpu(300.0)), 0.02);
}

#[test]
fn one_step_of_45_s_teaches_a_high_gain() {
    for mut world in each_phase(Bmc::LATE_WATTS, false, 0.8) {
        world.run(45.0, Work::cpu(130.0));
        world.pass(25.0);
        assert_within(world.worst_error(&SHORT_STEPS, Work::cpu(130.0)), 0.03);
    }
}

#[test]
fn the_start_of_a_first_step_is_charged_anew_when_its_gain_is_no_longer_new() {
    let mut world = World::started(Bmc::watts(30.0, 30.0, 0.0), false, 0.5);
    world.pass(142.0);
    assert_within(world.run(200.0, Work::cpu(300.0)), 0.003);
}

#[test]
fn a_long_window_is_not_mistaken_for_a_higher_gain_in_a_nodes_first_steps() {
    for seed in 0..60 {
        let random = &mut Random(seed);
        let mut world = day::new_node(Bmc::watts(43.0, 2.0, 1.0), false, random);
        for _ in 0..3 {
            let step = world.run_shaped(random.log_uniform(2.0, 40.0), Work::cpu(500.0), Shape::any(random));
            assert!(error(step) < 0.06, "with seed {seed}, {step:?}");
            world.pass(random.log_uniform(0.2, 40.0));
        }
    }
}

#[test]
fn the_meters_window_delay_and_refresh_are_learned_and_survive_a_restart_and_a_reboot() {
    let random = &mut Random(3);
    let mut world = day::new_node(Bmc::watts(14.0, 4.0, 3.0), false, random);
    day::run_steps(&mut world, 900.0, random);
    let learned = world.ledger.node.learned.clone();
    let Response { window, delay, refresh, .. } = learned.responses["xcc"];
    let times = [window, delay, refresh].map(|time| time.unwrap().as_secs_f64().round());
    assert_eq!(times, [14.0, 3.0, 4.0]);
    assert_eq!(world.ledger.clone().after_reboot(default_rules()).node.learned, learned);

    world.pass(100.0);
    world.restart(2.0);
    assert_within(world.worst_error(&SHORT_STEPS, Work::cpu(400.0)), 0.04);
}

#[test]
fn a_window_that_has_changed_is_learned_anew() {
    for (before, after, restarts) in
        [(5.0, 60.0, false), (5.0, 60.0, true), (60.0, 5.0, false), (60.0, 5.0, true)]
    {
        let random = &mut Random(1);
        let mut world = day::new_node(Bmc::watts(before, 5.0, 0.0), false, random);
        day::run_steps(&mut world, 600.0, random);
        world.node.bmc.window = Some(after);
        if restarts {
            world.restart(2.0);
        }
        day::run_steps(&mut world, 1800.0, random);
        assert_within(
            world.ledger.node.learned.responses["xcc"].window.unwrap().as_secs_f64() / after - 1.0,
            0.15,
        );
    }
}

#[test]
fn a_restart_under_a_loop_does_not_spoil_what_was_learned() {
    let mut world = World::trained(Bmc::watts(60.0, 10.0, 0.0), true, 0.1);
    let mut step = world.begin(1, Work::NONE);
    world.vary(&mut step, 10.0, GPU_WORK, Shape::TRAINING);
    world.restart(1.0);
    world.vary(&mut step, 30.0, GPU_WORK, Shape::TRAINING);
    assert_within(error(world.end(step)), 0.02);
    assert_within(world.run(10.0, LIGHT_WORK), 0.03);
}

#[test]
fn on_a_shared_node_a_correction_is_split_by_the_shares_of_the_corrected_time() {
    // The simulated jobs use as much CPU time as their numbers say.
    let mut world = World::started(Bmc::watts(30.0, 30.0, 0.0), false, 0.5);
    (world.ledger.rules.attribution, world.ledger.rules.idle) =
        (Attribution::Share, Some(Power::from_whole(150)));
    let (sleeper, worker) = (world.begin(1, Work::NONE), world.begin(1_000_000, CPU_WORK));
    world.pass(25.0);
    let (charge, truth) = world.end(worker);
    assert!(charge < 0.75 * truth, "the meter had shown the work already");
    world.pass(60.0);
    // While the worker runs, the sleeper pays half of the idle power. It also gets a part of the worker's error, in
    // proportion to its share at that time.
    let fair = 75.0 * 25.0 + 150.0 * 60.0;
    let (charge, _) = world.end(sleeper);
    assert_within(error((charge, fair)), 0.1);
}

#[test]
fn the_correction_of_an_ended_step_goes_to_the_unallocated_energy() {
    let mut world = World::started(Bmc::LATE_WATTS, false, 0.5);
    let (charge, _) = world.run_shaped(4.0, CPU_WORK, Shape::Noise(Random(1)));
    world.pass(600.0);
    world.read_all();
    let node = world.ledger.accounts.node;
    let truth = world.truth(world.ledger.settled.since(at(0.0)).as_secs_f64()) - world.truth(0.0);
    assert_within(node.energy.as_f64() / truth - 1.0, 0.01);
    assert_within((node.energy - node.unallocated).as_f64() / charge - 1.0, 0.01);
}
