//! Each get and set, on a healthy node.

use sjoule_energy::FRESH;

use super::*;

/// Runs `test` for the first and the last release of each struct layout, all at once.
fn for_each_layout(test: impl Fn(Slurm) + Sync) {
    thread::scope(|scope| {
        for release in Release::EDGES {
            let test = &test;
            let named = thread::Builder::new().name(format!("{release:?}"));
            named.spawn_scoped(scope, move || test(Slurm::of_release(release, &[]))).unwrap();
        }
    });
}

#[test]
fn slurmd_answers_every_get_in_every_layout() {
    for_each_layout(|slurm| {
        let began = unix_time();
        let bmc = slurm.node.add_bmc(400);
        let before = bmc.joules();
        let mut slurmd = slurm.slurmd_at(400);
        assert_eq!(slurmd.get(Get::SensorCount), [1]);
        assert!((began - 1..=unix_time() + 1).contains(&slurmd.get(Get::LastPoll)[0]));
        let mut total = 1;
        for what in [Get::Struct, Get::NodeEnergy, Get::JoulesTask, Get::NodeEnergyUp] {
            // A reading that a busy machine has delayed gives wrong watts for a moment.
            wait_until(&format!("{what:?} gives 400 W and the joules since the start"), || {
                let energy = slurmd.energy(what);
                assert!(
                    energy.joules >= std::mem::replace(&mut total, energy.joules),
                    "{what:?}: {energy:?}"
                );
                assert!((began - 1..=unix_time() + 1).contains(&energy.poll_time), "{what:?}: {energy:?}");
                [energy.watts, energy.average_watts].iter().all(|watts| (380..=420).contains(watts))
                    && energy.joules as f64 <= bmc.joules() - before + 400.0 * FRESH.as_secs_f64()
            });
        }
        assert_eq!(slurmd.logged("error"), [""; 0]);
        slurmd.stop();
    });
}

#[test]
fn a_step_is_charged_from_its_start_by_fresh_readings_in_every_layout() {
    for_each_layout(|slurm| {
        let bmc = slurm.node.add_bmc(400);
        let truth = || bmc.joules();
        let slurmd = slurm.slurmd_at(400);
        let slurmstepd = slurm.slurmstepd(&slurmd);
        // Neither this wait nor the old power may show in the step's figure.
        use_energy();
        let mut step = Step::begin(slurmstepd, &truth);
        step.run_and_check(400);
        bmc.set_watts(2000);
        step.run_and_check(2000);
        step.check(Get::NodeEnergy, 2000);
        assert_eq!(step.slurmstepd.logged("error"), [""; 0]);
        step.end();
        slurmd.stop();
    });
}

#[test]
fn with_no_meter_slurmd_shows_unknown_watts_and_a_step_is_billed_nothing() {
    for_each_layout(|slurm| {
        let mut slurmd = slurm.start(Role::Slurmd);
        let mut slurmstepd = slurm.slurmstepd(&slurmd);
        slurmstepd.set(Set::StepPtr);
        wait_until("slurmd has probed", || slurmd.log().contains("no usable meter"));
        assert_eq!(slurmd.energy(Get::NodeEnergyUp).watts, NO_VAL);
        assert_eq!(slurmd.get(Get::SensorCount), [1]);
        let step = slurmstepd.energy(Get::NodeEnergyUp);
        assert_eq!([step.joules, step.watts, step.average_watts], [0; 3]);
        slurmstepd.stop();
        slurmd.stop();
    });
}

#[test]
fn a_step_finds_a_slurmd_that_was_started_under_another_name() {
    let mut slurm = Slurm::new(&[]);
    slurm.steps_see_meters = false;
    let bmc = slurm.node.add_bmc(400);
    let truth = || bmc.joules();
    let mut slurmd = slurm.spawn(Role::Slurmd, &["-D", "-N", "rack7-n3"]);
    slurm.load_into(&mut slurmd);
    slurmd.await_watts(400);
    assert!(slurm.node.path("state/rack7-n3").is_dir());
    let mut step = Step::begin(slurm.slurmstepd(&slurmd), &truth);
    step.run_and_check(400);
}

#[test]
fn a_step_that_has_only_the_file_finds_slurmd_by_the_host_name() {
    let mut slurm = Slurm::new(&[]);
    slurm.steps_see_meters = false;
    let bmc = slurm.node.add_bmc(400);
    let truth = || bmc.joules();
    let _slurmd = slurm.slurmd_at(400);
    Step::begin(slurm.start(Role::Slurmstepd), &truth).run_and_check(400);
}

#[test]
fn the_fake_meter_needs_no_hardware() {
    let slurm = Slurm::new(&["EnergyXCCFake=yes"]);
    let mut slurmd = slurm.start(Role::Slurmd);
    wait_until("slurmd shows 550 to 750 W", || (550..=750).contains(&slurmd.energy(Get::NodeEnergyUp).watts));
    slurmd.stop();
}

#[test]
fn the_profiles_rows_add_up_to_the_step() {
    let slurm = Slurm::new(&[]);
    let bmc = slurm.node.add_bmc(400);
    let truth = || bmc.joules();
    let slurmd = slurm.slurmd_at(400);
    let mut slurmstepd = slurm.slurmstepd(&slurmd);
    slurmstepd.call("profile_energy");
    let began = unix_time();
    let numbers = |row: &String| row.split('\t').map(|number| number.parse().unwrap()).collect();
    let rows = |step: &Step| -> Vec<Vec<u64>> { step.slurmstepd.logged("row").iter().map(numbers).collect() };
    // Slurm's profile thread may call before the step's start.
    slurmstepd.set(Set::Profile);
    let mut step = Step::begin(slurmstepd, &truth);
    for _ in 0..2 {
        use_energy();
        wait_until("a row shows 400 W", || {
            step.slurmstepd.set(Set::Profile);
            (380..=420).contains(&rows(&step).last().unwrap()[2])
        });
    }
    let least = step.slurmstepd.energy(Get::NodeEnergyUp).joules;
    step.slurmstepd.set(Set::Profile);
    let most = step.slurmstepd.energy(Get::NodeEnergyUp).joules;

    assert_eq!(step.slurmstepd.logged("table"), ["Energy\tEnergy\tCurrPower"]);
    let rows = rows(&step);
    let sum = rows.iter().map(|row| row[1]).sum();
    assert!(least > 0 && (least - 1..=most + 1).contains(&sum), "{rows:?} against {least} to {most} J");
    assert!(rows.iter().all(|row| (began - 1..=unix_time() + 1).contains(&row[0])), "{rows:?}");
    step.end();
}

#[test]
fn no_profile_is_written_unless_energy_is_profiled() {
    let slurm = Slurm::new(&[]);
    slurm.node.add_bmc(400);
    let mut slurmstepd = slurm.slurmstepd(&slurm.slurmd_at(400));
    slurmstepd.set(Set::StepPtr);
    slurmstepd.set(Set::Profile);
    assert_eq!([slurmstepd.logged("table"), slurmstepd.logged("row")].concat(), [""; 0]);
}

#[test]
fn an_unknown_type_or_a_null_buffer_is_an_error() {
    let slurm = Slurm::new(&[]);
    slurm.node.add_bmc(400);
    let slurmd = slurm.slurmd_at(400);
    for mut daemon in [slurm.slurmstepd(&slurmd), slurmd] {
        assert!(
            daemon.call("get 99").starts_with("-1 11936128518282651045 "),
            "the buffer must stay as it was"
        );
        for command in ["set 99", "set -1", "get_into_null 4", "get_into_null 5", "get_into_null 7"] {
            assert_eq!(daemon.call(command), "-1", "{command}");
        }
        daemon.stop();
    }
}

#[test]
fn eleven_steps_that_ask_at_once_are_all_answered() {
    let slurm = Slurm::new(&[]);
    let bmc = slurm.node.add_bmc(400);
    bmc.set("delay_ms", 10);
    let truth = || bmc.joules();
    let slurmd = slurm.slurmd_at(400);
    let mut steps: Vec<Step> = (0..11).map(|_| Step::begin(slurm.slurmstepd(&slurmd), &truth)).collect();
    for watts in [2000, 5000] {
        bmc.set_watts(watts);
        thread::scope(|scope| {
            for step in &mut steps {
                scope.spawn(|| step.run_and_check(watts));
            }
        });
    }
    steps.into_iter().for_each(Step::end);
    assert_eq!(slurmd.logged("error"), [""; 0]);
}

#[test]
fn polls_and_steps_leave_no_descriptor_open() {
    let slurm = Slurm::new(&[]);
    slurm.node.add_bmc(400);
    let mut slurmd = slurm.slurmd_at(400);
    let descriptors = slurmd.proc_entries("fd").len();
    for _ in 0..20 {
        let mut slurmstepd = slurm.slurmstepd(&slurmd);
        slurmstepd.set(Set::StepPtr);
        for _ in 0..100 {
            slurmd.call("update");
            slurmd.get(Get::NodeEnergyUp);
        }
        slurmstepd.get(Get::NodeEnergyUp);
        slurmstepd.stop();
    }
    wait_until("slurmd holds no more than before", || slurmd.proc_entries("fd").len() <= descriptors);
}
