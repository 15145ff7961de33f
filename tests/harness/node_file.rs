//! /etc/sjoule.conf in the daemons.

use std::os::unix::fs::PermissionsExt;

use super::*;

fn write_node_file(slurm: &Slurm, text: &str, mode: u32) {
    let path = slurm.node.write("/etc/sjoule.conf", text);
    fs::set_permissions(path, PermissionsExt::from_mode(mode)).unwrap();
}

fn shows(daemon: &mut Daemon, setting: &str) -> bool {
    daemon.list("conf_values").iter().any(|shown| shown == setting)
}

#[test]
fn slurmd_applies_it_and_passes_it_to_steps_and_slurmctld_does_not() {
    let slurm = Slurm::new(&["EnergyMaxWatts=5000", "EnergySource=fake"]);
    write_node_file(&slurm, "EnergyMaxWatts=4000\nEnergyColour=red\nEnergyFusion=maybe\n", 0o644);
    assert!(shows(&mut slurm.start(Role::Slurmctld), "EnergyMaxWatts=5000"));
    let mut slurmd = slurm.start(Role::Slurmd);
    wait_until("the file applies", || shows(&mut slurmd, "EnergyMaxWatts=4000"));
    for error in
        ["/etc/sjoule.conf:2: EnergyColour is unknown", "/etc/sjoule.conf:3: EnergyFusion=maybe is not valid"]
    {
        wait_until(error, || errors_with(&slurmd, error) == 1);
    }

    // A step follows its slurmd, not a file that has changed since.
    write_node_file(&slurm, "EnergyMaxWatts=3000\n", 0o644);
    let mut slurmstepd = slurm.slurmstepd(&slurmd);
    assert!(shows(&mut slurmstepd, "EnergyMaxWatts=4000"));
    assert_eq!(slurmstepd.logged("error"), [""; 0]);
    slurmd.stop();
}

#[test]
fn slurmd_refuses_a_file_that_other_users_may_write() {
    let slurm = Slurm::new(&["EnergySource=fake"]);
    write_node_file(&slurm, "EnergyCalibration=0.5\n", 0o666);
    let mut slurmd = slurm.start(Role::Slurmd);
    wait_until("the file is refused", || errors_with(&slurmd, "chmod go-w /etc/sjoule.conf") == 1);
    assert!(shows(&mut slurmd, "EnergyCalibration=1"));
    slurmd.stop();
}

#[test]
fn a_file_that_is_slow_to_read_applies_to_slurmd_and_its_steps_once_it_has_been_read() {
    for folder in ["state", "other state"] {
        let mut slurm = Slurm::new(&[]);
        slurm.steps_see_meters = false;
        let bmc = slurm.node.add_bmc(400);
        let folder = slurm.node.path(folder);
        write_node_file(
            &slurm,
            &format!("EnergyCalibration=2\nEnergyStateDir=\"{}\"\n", folder.display()),
            0o644,
        );
        slurm.node.write("/etc/fault", "stuck");
        let mut slurmd = slurm.slurmd_at(400);
        assert!(shows(&mut slurm.slurmstepd(&slurmd), "EnergyCalibration=1"));
        wait_until("the node has used 1500 J", || {
            slurmd.call("update");
            slurmd.energy(Get::NodeEnergyUp).joules >= 1500
        });

        slurm.node.write("/etc/fault", "");
        slurmd.await_watts(800);
        assert!(slurmd.energy(Get::NodeEnergyUp).joules >= 1500, "the node's total fell");
        assert!(shows(&mut slurmd, "EnergyCalibration=2"));
        let mut slurmstepd = slurm.slurmstepd(&slurmd);
        assert!(shows(&mut slurmstepd, &format!("EnergyStateDir={}", folder.display())));
        let truth = || 2.0 * bmc.joules();
        Step::begin(slurmstepd, &truth).run_and_check(800);
        assert_eq!(slurmd.logged("error"), [""; 0]);
        slurmd.stop();
    }
}

#[test]
fn a_file_that_is_read_only_after_fini_starts_nothing() {
    let slurm = Slurm::new(&["EnergySource=fake"]);
    write_node_file(&slurm, "EnergyCalibration=2\n", 0o644);
    slurm.node.write("/etc/fault", "stuck");
    let mut slurmd = slurm.start(Role::Slurmd);
    slurmd.call("fini");
    slurm.node.write("/etc/fault", "");
    wait_until("the threads end", || slurmd.plugin_threads().is_empty());
}
