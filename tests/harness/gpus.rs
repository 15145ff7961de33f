//! GPUs: NVIDIA's through the stand-in NVML, and AMD's as files.

use super::*;

#[test]
fn nvml_is_not_loaded_without_device_files_or_when_gpus_are_ignored() {
    let without_gpus = Slurm::new(&["EnergyGPUs=separate"]);
    let ignoring = Slurm::new(&["EnergyGPUs=ignore"]);
    ignoring.node.add_gpu(250);
    for slurm in [without_gpus, ignoring] {
        slurm.node.add_bmc(400);
        let slurmd = slurm.slurmd_at(400);
        assert_eq!(slurmd.logged("error"), [""; 0]);
        slurmd.stop();
        assert_eq!(slurm.node.nvml_loads(), 0);
    }
}

#[test]
fn gpus_that_the_bmc_covers_are_profile_columns_and_are_not_added() {
    let slurm = Slurm::new(&[]);
    let bmc = slurm.node.add_bmc(900);
    slurm.node.add_gpu(500);
    slurm.node.add_gpu(100);
    let truth = || bmc.joules();
    let (slurmd, _other_step) = slurm.busy_slurmd_at(900);
    wait_until("both GPUs are read", || {
        ["gpu0: read", "gpu1: read"].iter().all(|text| slurmd.log().contains(text))
    });
    // slurmd holds NVML while a step runs, so it is loaded again only if a step does that itself.
    let loads = slurm.node.nvml_loads();
    let mut step = Step::begin(slurm.slurmstepd(&slurmd), &truth);
    step.slurmstepd.call("profile_energy");
    step.run_and_check(900);
    step.slurmstepd.set(Set::Profile);
    let table = step.slurmstepd.logged("table").concat().to_lowercase();
    assert!(table.contains("gpu0") && table.contains("gpu1"), "{table}");
    assert_eq!(slurm.node.nvml_loads(), loads, "only slurmd loads NVML");
}

#[test]
fn separate_gpus_are_added_by_their_counter_or_else_their_power() {
    let slurm = Slurm::new(&["EnergyGPUs=separate"]);
    let bmc = slurm.node.add_bmc(100);
    let (counter, watts_only) = (slurm.node.add_gpu(400), slurm.node.add_gpu(500));
    counter.fail("power", NvmlStatus::NotSupported);
    watts_only.fail("energy", NvmlStatus::NotSupported);
    let truth = || bmc.joules() + counter.joules() + watts_only.joules();
    let slurmd = slurm.slurmd_with_gpus_at(1000);
    Step::begin(slurm.slurmstepd(&slurmd), &truth).run_and_check(1000);
    assert_eq!(slurmd.logged("error"), [""; 0]);
    slurmd.stop();
}

#[test]
fn a_gpu_that_is_lost_from_the_start_affects_only_itself() {
    let slurm = Slurm::new(&["EnergyGPUs=separate"]);
    let bmc = slurm.node.add_bmc(100);
    slurm.node.add_gpu(600).lose();
    let healthy = slurm.node.add_gpu(400);
    let truth = || bmc.joules() + healthy.joules();
    let slurmd = slurm.slurmd_with_gpus_at(500);
    Step::begin(slurm.slurmstepd(&slurmd), &truth).run_and_check(500);
    wait_until("the loss is logged", || !slurmd.logged("error").is_empty());
    assert_eq!(slurmd.logged("error").len(), 1);
    slurmd.stop();
}

#[test]
fn a_gpu_that_fails_under_a_step_holds_up_no_other_meter() {
    for fault in [support::Gpu::lose, support::Gpu::stick] {
        // NVML's child must start within this timeout, also under an emulator.
        let slurm = Slurm::new(&["EnergyGPUs=separate", "EnergyIPMITimeout=4"]);
        let bmc = slurm.node.add_bmc(100);
        let (faulty, healthy) = (slurm.node.add_gpu(50), slurm.node.add_gpu(100));
        let truth = || bmc.joules() + faulty.joules() + healthy.joules();
        let (mut slurmd, _other_step) = slurm.busy_slurmd_at(250);
        let mut step = Step::begin(slurm.slurmstepd(&slurmd), &truth);
        step.run_and_check(250);

        fault(&faulty);
        wait_until("the fault is logged", || !slurmd.logged("error").is_empty());
        bmc.set_watts(1000);
        healthy.set_watts(1000);
        step.run_and_check(2050);
        slurmd.await_watts(2050);
        assert_eq!(slurmd.logged("error").len(), 1);
        assert!(faulty.stuck_calls() <= 1, "a stuck GPU gets no further call");
        step.end();
        slurmd.stop();
    }
}

#[test]
fn a_gpu_that_is_stuck_from_the_start_holds_up_no_other_meter() {
    let slurm = Slurm::new(&["EnergyGPUs=separate", "EnergyIPMITimeout=1"]);
    slurm.node.add_bmc(100);
    slurm.node.add_gpu(600).stick();
    slurm.node.add_gpu(400);
    slurm.slurmd_with_gpus_at(500).stop();
}

#[test]
fn a_gpu_whose_counter_restarts_takes_no_energy_from_the_step() {
    let slurm = Slurm::new(&["EnergyGPUs=separate"]);
    let bmc = slurm.node.add_bmc(100);
    let gpu = slurm.node.add_gpu(500);
    let truth = || bmc.joules() * 6.0;
    let slurmd = slurm.slurmd_with_gpus_at(600);
    let mut step = Step::begin(slurm.slurmstepd(&slurmd), &truth);
    step.run_and_check(600);
    gpu.reset_counter();
    step.run_and_check(600);
    step.run_and_check(600);
}

#[test]
fn a_driver_that_does_not_match_its_library_is_one_error_and_the_node_is_still_measured() {
    let slurm = Slurm::new(&["EnergyGPUs=separate"]);
    let bmc = slurm.node.add_bmc(400);
    slurm.node.add_gpu(250);
    slurm.node.fail_nvml(Some(NvmlStatus::VersionMismatch));
    let truth = || bmc.joules();
    let mut slurmd = slurm.slurmd_at(400);
    // The GPUs are looked for only while a step runs.
    let mut step = Step::begin(slurm.slurmstepd(&slurmd), &truth);
    step.run_and_check(400);
    wait_until("the mismatch is logged", || errors_with(&slurmd, "versions") > 0);
    assert_eq!(slurmd.logged("error").len(), 1);
    slurm.node.fail_nvml(None);
    slurmd.await_watts(650);
    slurmd.stop();
}

#[test]
fn the_counter_of_a_gh200_covers_grace_too_so_its_power_is_used() {
    let by_name: fn(&Slurm, &support::Gpu) = |_, gpu| gpu.set("name", "NVIDIA GH200 480GB");
    let by_firmware: fn(&Slurm, &support::Gpu) = |slurm, _| {
        slurm.node.write("/sys/class/hwmon/hwmon0/name", "power_meter\n");
        slurm.node.write("/sys/class/hwmon/hwmon0/power1_oem_info", "Module Power Socket 0\n");
    };
    for make_module in [by_name, by_firmware] {
        let slurm = Slurm::new(&["EnergyGPUs=separate"]);
        let (grace, gpu) = (slurm.node.add_bmc(400), slurm.node.add_gpu(400));
        gpu.set("counter_factor", 2);
        make_module(&slurm, &gpu);
        let truth = || grace.joules() + gpu.joules();
        let slurmd = slurm.slurmd_with_gpus_at(800);
        Step::begin(slurm.slurmstepd(&slurmd), &truth).run_and_check(800);
    }
}

/// Runs two jobs that use no CPU time, of which the first is put on GPUs by `use_gpus`. Waits until
/// they are charged at about these rates, in watts.
#[track_caller]
fn check_shares(slurm: &Slurm, use_gpus: impl Fn(u32), expected: [f64; 2]) {
    let slurmd = slurm.start(Role::Slurmd);
    let mut jobs = [(); 2].map(|()| slurm.slurmstepd(&slurmd));
    jobs.iter_mut().for_each(|job| job.set(Set::StepPtr));
    use_gpus(jobs[0].pid().as_raw().unsigned_abs());
    wait_until(&format!("the jobs are charged {expected:?} W"), || {
        let mut charges = || jobs.each_mut().map(|job| job.energy(Get::NodeEnergyUp).joules as f64);
        let (before, began) = (charges(), Instant::now());
        use_energy();
        let (after, seconds) = (charges(), began.elapsed().as_secs_f64());
        (0..2).all(|job| ((after[job] - before[job]) / seconds / expected[job] - 1.0).abs() < 0.1)
    });
}

/// A node of 200 W, with AMD GPUs that draw `watts`.
fn with_amd_gpus(model: u16, watts: &[u64]) -> Slurm {
    let slurm = Slurm::new(&["EnergyAttribution=share", "EnergyIdleWatts=200", "EnergyGPUs=separate"]);
    slurm.node.add_bmc(200);
    for (index, watts) in (0..).zip(watts) {
        let (minor, power) = (128 + index, format!("{}", watts * 1_000_000));
        let files = [(&*format!("drm/renderD{minor}/dev"), ""), ("hwmon/power1_average", &*power)];
        slurm.node.add_card(0x10 + index, (0x1002, model), "amdgpu", &files);
        let node = format!("/sys/class/kfd/kfd/topology/nodes/{index}");
        slurm.node.write(&format!("{node}/gpu_id"), format!("{minor}\n"));
        slurm.node.write(&format!("{node}/properties"), format!("drm_render_minor {minor}\n"));
    }
    slurm
}

fn add_queues(slurm: &Slurm, pid: u32, gpus: &[u8]) {
    for gpu in gpus {
        let queue = format!("/sys/class/kfd/kfd/proc/{pid}/queues/{gpu}/gpuid");
        slurm.node.write(&queue, (128 + gpu).to_string());
    }
}

#[test]
fn a_job_on_all_four_amd_gpus_pays_for_them() {
    let slurm = with_amd_gpus(0x74A1, &[500; 4]);
    check_shares(&slurm, |pid| add_queues(&slurm, pid, &[0, 1, 2, 3]), [2100.0, 100.0]);
}

#[test]
fn a_job_on_the_second_die_of_an_mi250_pays_half_of_the_card() {
    let slurm = with_amd_gpus(0x740C, &[500, 0]);
    // No job holds the first die, so the two split it with the rest of the node.
    check_shares(&slurm, |pid| add_queues(&slurm, pid, &[1]), [250.0 + 225.0, 225.0]);
}

#[test]
fn a_job_beside_the_mps_client_of_a_gh200_pays_its_own_part_of_grace() {
    let slurm = Slurm::new(&["EnergyAttribution=share", "EnergyIdleWatts=200"]);
    slurm.node.add_bmc(400);
    let gpu = slurm.node.add_gpu(200);
    gpu.set("name", "NVIDIA GH200 120GB");
    gpu.set("counter_factor", 2);
    check_shares(&slurm, |pid| gpu.set("mps_pids", pid), [300.0, 100.0]);
}
