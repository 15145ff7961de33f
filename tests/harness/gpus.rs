//! NVIDIA GPUs, through the stand-in NVML.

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
    let slurmd = slurm.slurmd_at(900);
    let mut step = Step::begin(slurm.slurmstepd(&slurmd), &truth);
    step.slurmstepd.call("profile_energy");
    step.run_and_check(900);
    step.slurmstepd.set(Set::Profile);
    let table = step.slurmstepd.logged("table").concat().to_lowercase();
    assert!(table.contains("gpu0") && table.contains("gpu1"), "{table}");
    assert_eq!(slurm.node.nvml_loads(), 1, "only slurmd loads NVML");
}

#[test]
fn separate_gpus_are_added_by_their_counter_or_else_their_power() {
    let slurm = Slurm::new(&["EnergyGPUs=separate"]);
    let bmc = slurm.node.add_bmc(100);
    let (counter, watts_only) = (slurm.node.add_gpu(400), slurm.node.add_gpu(500));
    counter.fail("power", NvmlStatus::NotSupported);
    watts_only.fail("energy", NvmlStatus::NotSupported);
    let truth = || bmc.joules() + counter.joules() + watts_only.joules();
    let slurmd = slurm.slurmd_at(1000);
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
    let slurmd = slurm.slurmd_at(500);
    Step::begin(slurm.slurmstepd(&slurmd), &truth).run_and_check(500);
    wait_until("the loss is logged", || !slurmd.logged("error").is_empty());
    assert_eq!(slurmd.logged("error").len(), 1);
    slurmd.stop();
}

#[test]
fn a_gpu_that_fails_under_a_step_holds_up_no_other_meter() {
    for fault in [support::Gpu::lose, support::Gpu::stick] {
        let slurm = Slurm::new(&["EnergyGPUs=separate", "EnergyIPMITimeout=1"]);
        let bmc = slurm.node.add_bmc(100);
        let (sick, healthy) = (slurm.node.add_gpu(50), slurm.node.add_gpu(100));
        let truth = || bmc.joules() + sick.joules() + healthy.joules();
        let mut slurmd = slurm.slurmd_at(250);
        let mut step = Step::begin(slurm.slurmstepd(&slurmd), &truth);
        step.run_and_check(250);

        fault(&sick);
        wait_until("the fault is logged", || !slurmd.logged("error").is_empty());
        bmc.set_watts(1000);
        healthy.set_watts(1000);
        step.run_and_check(2050);
        slurmd.await_watts(2050);
        assert_eq!(slurmd.logged("error").len(), 1);
        assert!(sick.stuck_calls() <= 1, "a stuck GPU gets no further call");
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
    slurm.slurmd_at(500).stop();
}

#[test]
fn a_gpu_whose_counter_restarts_takes_no_energy_from_the_step() {
    let slurm = Slurm::new(&["EnergyGPUs=separate"]);
    let bmc = slurm.node.add_bmc(100);
    let gpu = slurm.node.add_gpu(500);
    let truth = || bmc.joules() * 6.0;
    let slurmd = slurm.slurmd_at(600);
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
    Step::begin(slurm.slurmstepd(&slurmd), &truth).run_and_check(400);
    assert_eq!((slurmd.logged("error").len(), errors_with(&slurmd, "versions")), (1, 1));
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
        let slurmd = slurm.slurmd_at(800);
        Step::begin(slurm.slurmstepd(&slurmd), &truth).run_and_check(800);
    }
}
