//! A meter that hangs, a daemon that forks, and a slurmd that goes away.

use super::*;

#[test]
fn every_call_returns_while_the_meter_hangs_and_the_step_is_right_afterwards() {
    // With the default timeout, so that a call that waits for the meter exceeds the harness's limit.
    let slurm = Slurm::new(&[]);
    let bmc = slurm.node.add_bmc(400);
    let truth = || bmc.joules();
    let mut slurmd = slurm.slurmd_at(400);
    let mut step = Step::begin(slurm.slurmstepd(&slurmd), &truth);
    step.run_and_check(400);

    let hang_began = Instant::now();
    bmc.set_fault(BmcFault::Stuck);
    wait_until("a read hangs", || slurmd.get(Get::NodeEnergyUp)[0] > 0 && bmc.stuck_calls() > 0);
    wait_until("the hang is logged", || {
        step.slurmstepd.energy(Get::NodeEnergyUp).joules > 0 && errors_with(&slurmd, "xcc") > 0
    });
    let log = slurmd.log();
    let estimate: f64 =
        log.split("estimating from ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
    // A reading that a busy machine has delayed makes the last power inexact.
    assert!((200.0..800.0).contains(&estimate), "{log}");
    step.estimate_error = ((estimate - 400.0).abs() + 1.0) * hang_began.elapsed().as_secs_f64();
    step.check(Get::NodeEnergyUp, 400);
    step.estimate_error = 0.0;
    assert_eq!(bmc.stuck_calls(), 1, "a stuck meter gets no further request");

    bmc.heal();
    bmc.set_watts(2000);
    slurmd.await_watts(2000);
    step.run_and_check(2000);
    assert_eq!(slurmd.logged("error").len(), 1);
    step.end();
    slurmd.stop();
}

#[test]
fn a_thread_that_hangs_through_fini_and_dlclose_harms_nothing_when_it_wakes() {
    let slurm = Slurm::new(&[]);
    let bmc = slurm.node.add_bmc(400);
    let mut slurmd = slurm.slurmd_at(400);
    bmc.set_fault(BmcFault::Stuck);
    wait_until("a read hangs", || slurmd.get(Get::NodeEnergyUp)[0] > 0 && bmc.stuck_calls() > 0);
    slurmd.unload();
    assert!(!slurmd.plugin_threads().is_empty());

    bmc.heal();
    wait_until("the thread ends", || slurmd.plugin_threads().is_empty());
    slurm.load_into(&mut slurmd);
    bmc.set_watts(2000);
    slurmd.await_watts(2000);
    slurmd.stop();
}

#[test]
fn a_bmc_that_fails_from_the_start_is_reported_and_then_found() {
    thread::scope(|scope| {
        for fault in [BmcFault::Stuck, BmcFault::Mute, BmcFault::Busy] {
            scope.spawn(move || {
                let slurm = Slurm::new(&["EnergyIPMITimeout=1"]);
                let bmc = slurm.node.add_bmc(400);
                bmc.set_fault(fault);
                let mut slurmd = slurm.start(Role::Slurmd);
                wait_until(&format!("{fault:?} is logged"), || !slurmd.logged("error").is_empty());
                assert_eq!(slurmd.energy(Get::NodeEnergyUp).watts, NO_VAL, "{fault:?}");
                bmc.heal();
                slurmd.await_watts(400);
                assert_eq!(slurmd.logged("error").len(), 1, "{fault:?}");
                slurmd.stop();
            });
        }
    });
}

#[test]
fn a_forked_child_may_make_any_call_and_disturbs_nothing() {
    let slurm = Slurm::new(&[]);
    let bmc = slurm.node.add_bmc(400);
    let truth = || bmc.joules();
    let mut slurmd = slurm.slurmd_at(400);
    let mut step = Step::begin(slurm.slurmstepd(&slurmd), &truth);
    // Many times, so that some forks find the sampler's threads holding a lock.
    for _ in 0..25 {
        for call in ["get 7", "get 5", "update", "set 3", "set 8", "fini"] {
            slurmd.call("update");
            slurmd.call(&format!("fork {call}"));
            step.slurmstepd.call(&format!("fork {call}"));
        }
    }
    bmc.set_watts(2000);
    slurmd.await_watts(2000);
    step.run_and_check(2000);
    step.end();
    slurmd.stop();
}

#[test]
fn a_step_that_ends_while_slurmd_is_dead_reads_the_counter_itself() {
    let slurm = Slurm::new(&[]);
    let bmc = slurm.node.add_bmc(400);
    let truth = || bmc.joules();
    let mut slurmd = slurm.slurmd_at(400);
    let mut step = Step::begin(slurm.slurmstepd(&slurmd), &truth);
    step.run_and_check(400);
    slurmd.kill();
    bmc.set_watts(2000);
    step.run_and_check(2000);
    step.end();
}

#[test]
fn a_new_slurmd_takes_over_from_one_that_overlaps_it() {
    let slurm = Slurm::new(&[]);
    let bmc = slurm.node.add_bmc(400);
    let truth = || bmc.joules();
    let mut old = slurm.slurmd_at(400);
    let mut step = Step::begin(slurm.slurmstepd(&old), &truth);
    let mut new = slurm.start(Role::Slurmd);
    step.run_and_check(400);
    old.kill();
    bmc.set_watts(2000);
    new.await_watts(2000);
    step.run_and_check(2000);
    assert_eq!(new.logged("error"), [""; 0]);
}
