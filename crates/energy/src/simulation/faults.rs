//! Faults of several kinds may come in any order, and overlap.

use proptest::prelude::*;

use super::*;

/// `World::read` checks that the total never falls.
fn run_with_faults(seed: u64) {
    let random = &mut Random(seed);
    let bmc = match seed % 3 {
        0 => Bmc { refresh: random.log_uniform(0.05, 15.0), ..Bmc::COUNTER },
        _ => {
            Bmc { noise: 0.003, ..Bmc::watts(random.log_uniform(1.0, 60.0), random.between(1.0, 10.0), 1.0) }
        }
    };
    let mut world = day::new_node(bmc, true, random);
    while world.now < 900.0 {
        let (now, seconds) = (world.now, random.log_uniform(2.0, 400.0));
        match random.between(0.0, 12.0) as u8 {
            0 => world.node.mute = now..now + seconds,
            1 => world.node.gpu_lost = now + random.between(0.0, 20.0)..now + seconds,
            2 => world.meter = if world.meter == "xcc" { "dcmi" } else { "xcc" },
            3 => world.restart(random.between(0.1, 5.0)),
            4 | 5 => world.pass(seconds),
            _ => _ = day::run_steps(&mut world, now + 0.01, random),
        }
    }

    // Once the faults are over, the steps are right again.
    (world.node.mute, world.node.gpu_lost) = (0.0..0.0, 0.0..0.0);
    let recovered_at = world.now + 300.0;
    day::run_steps(&mut world, recovered_at, random);
    let error = day::error_of_steps(&mut world, 300.0, random);
    assert!(error.abs() < 0.05, "with seed {seed}, the error is {error}");
}

proptest! {
    #![proptest_config(few_cases())]

    #[test]
    fn after_any_faults_the_total_has_not_fallen_and_the_steps_are_right_again(seed: u64) {
        run_with_faults(seed);
    }
}

#[test]
fn a_step_may_begin_on_released_gpus_before_a_new_estimator_has_any_history() {
    [71, 209].into_iter().for_each(run_with_faults);
}

#[test]
fn a_failure_in_a_gap_does_not_lower_the_total() {
    [152, 166].into_iter().for_each(run_with_faults);
}
