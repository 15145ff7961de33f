//! The child process in which slurmd calls NVML.

use std::path::{Path, PathBuf};

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;

use super::support::procfs::{self, pids_in, status};
use super::*;

const CONF: [&str; 2] = ["EnergyGPUs=separate", "EnergyIPMITimeout=1"];

fn children(daemon: &Daemon) -> Vec<Pid> {
    procfs::children(&[daemon.pid()])
}

/// Waits until the daemon has one child. An earlier one may still have to be reaped.
#[track_caller]
fn only_child(daemon: &Daemon) -> Pid {
    let mut found = Vec::new();
    wait_until("slurmd has one child", || {
        found = children(daemon);
        found.len() == 1
    });
    found[0]
}

/// A node of 100 W, and a GPU of 400 W.
fn node_with_gpu() -> (Slurm, support::Gpu) {
    let slurm = Slurm::new(&CONF);
    slurm.node.add_bmc(100);
    let gpu = slurm.node.add_gpu(400);
    (slurm, gpu)
}

#[test]
fn the_child_has_nvml_and_none_of_slurmds_descriptors_and_is_reaped_at_the_end() {
    let (slurm, _) = node_with_gpu();
    let mut slurmd = slurm.spawn(Role::Slurmd, &[]);
    slurmd.call("open_sockets");
    slurm.load_into(&mut slurmd);
    let _step = slurm.keep_busy(&mut slurmd, 500);
    let child = only_child(&slurmd);
    assert_eq!(status(child, "Name").unwrap(), "sjoule-nvml");

    let has_nvml =
        |pid: Pid| fs::read_to_string(format!("/proc/{pid}/maps")).unwrap().contains("libnvidia-ml");
    assert!(has_nvml(child) && !has_nvml(slurmd.pid()));
    let files = |pid: Pid| -> Vec<PathBuf> {
        let links = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
        links.filter_map(|link| link.path().read_link().ok()).collect()
    };
    let (slurmds, mut shared) = (files(slurmd.pid()), files(child));
    shared.retain(|file| slurmds.contains(file) && file != Path::new("/dev/null"));
    assert_eq!(shared, [slurm.plugin.canonicalize().unwrap()]);

    slurmd.call("fini");
    wait_until("the child is reaped", || children(&slurmd).is_empty());
    wait_until("the threads end", || slurmd.plugin_threads().is_empty());
}

#[test]
fn the_child_dies_with_a_slurmd_that_is_killed() {
    let (slurm, gpu) = node_with_gpu();
    let (mut slurmd, _step) = slurm.busy_slurmd_at(500);
    let child = only_child(&slurmd);
    gpu.stick();
    wait_until("a call is stuck", || gpu.stuck_calls() > 0);
    // A fork of slurmd holds its end of the socket open, so the child sees no end of file.
    let fork = Pid::from_raw(slurmd.call("fork_and_stay").parse().unwrap());
    slurmd.kill();
    wait_until("the child dies", || status(child, "State").is_none_or(|state| state.starts_with('Z')));
    kill(fork, Signal::SIGKILL).unwrap();
}

#[test]
fn a_child_that_crashes_is_started_anew_also_if_the_host_reaps_it() {
    for host in ["ping", "reap_children"] {
        let (slurm, gpu) = node_with_gpu();
        let (mut slurmd, _step) = slurm.busy_slurmd_at(500);
        slurmd.call(host);
        let first = only_child(&slurmd);
        kill(first, Signal::SIGKILL).unwrap();
        gpu.set_watts(900);
        slurmd.await_watts(1000);
        assert_ne!(only_child(&slurmd), first);
        assert_eq!(errors_with(&slurmd, "internal"), 0);
        slurmd.stop();
    }
}

#[test]
fn a_child_that_is_stopped_is_replaced() {
    let (slurm, gpu) = node_with_gpu();
    slurm.node.add_gpu(500);
    let (mut slurmd, _step) = slurm.busy_slurmd_at(1000);
    let stopped = only_child(&slurmd);
    kill(stopped, Signal::SIGSTOP).unwrap();
    gpu.set_watts(1400);
    slurmd.await_watts(2000);
    assert_ne!(only_child(&slurmd), stopped);
    slurmd.stop();
}

#[test]
fn a_gpu_that_answers_late_is_read_again_by_the_same_child() {
    let (slurm, late) = node_with_gpu();
    slurm.node.add_gpu(500);
    let (mut slurmd, _step) = slurm.busy_slurmd_at(1000);
    let child = only_child(&slurmd);
    late.stick();
    wait_until("the fault is logged", || errors_with(&slurmd, "gpu0") > 0);
    late.set_watts(1400);
    late.heal();
    slurmd.await_watts(2000);
    assert_eq!(only_child(&slurmd), child);
}

#[test]
fn a_child_that_hangs_in_nvml_for_every_gpu_is_replaced() {
    let (slurm, gpu) = node_with_gpu();
    let (mut slurmd, _step) = slurm.busy_slurmd_at(500);
    let hung = only_child(&slurmd);
    gpu.stick();
    wait_until("another child asks the GPU", || gpu.stuck_calls() > 1);
    gpu.set_watts(900);
    gpu.heal();
    slurmd.await_watts(1000);
    assert_ne!(only_child(&slurmd), hung);
    slurmd.stop();
}

#[test]
fn a_slurmd_that_has_executed_itself_again_reaps_its_earlier_child() {
    for gpus in ["separate", "ignore"] {
        let (mut slurm, _) = node_with_gpu();
        let (mut slurmd, _step) = slurm.busy_slurmd_at(500);
        let earlier = only_child(&slurmd);
        slurmd.call("exec");
        slurm.conf[0] = format!("EnergyGPUs={gpus}");
        slurm.load_into(&mut slurmd);
        wait_until("the child is reaped", || !children(&slurmd).contains(&earlier));
        slurmd.stop();
    }
}

#[test]
fn the_child_starts_after_the_plugins_file_has_been_replaced_or_deleted() {
    let (mut slurm, gpu) = node_with_gpu();
    let installed = slurm.node.path("lib/a name: with spaces.so");
    fs::copy(&slurm.plugin, &installed).unwrap();
    slurm.plugin = installed.clone();
    let (mut slurmd, _step) = slurm.busy_slurmd_at(500);

    fs::rename(slurm.node.write("later", "another release"), &installed).unwrap();
    gpu.set_watts(900);
    slurm.reload(&mut slurmd);
    slurmd.await_watts(1000);

    fs::remove_file(&installed).unwrap();
    kill(only_child(&slurmd), Signal::SIGKILL).unwrap();
    gpu.set_watts(200);
    slurmd.await_watts(300);
}

/// A traced thread that is killed keeps its process from being reaped until the tracer has waited for it.
/// To the parent, it looks like a thread that is stuck in the kernel.
#[allow(unsafe_code)]
fn make_unkillable(process: Pid) -> Pid {
    let is_in_call = |thread| status(thread, "Name").is_some_and(|name| name.starts_with("gpu0@"));
    let thread = pids_in(format!("/proc/{process}/task")).find(|&thread| is_in_call(thread)).unwrap();
    // SAFETY: this request takes no pointers, and does not stop the thread.
    let seized = unsafe { nix::libc::ptrace(nix::libc::PTRACE_SEIZE, thread.as_raw(), 0_usize, 0_usize) };
    assert_eq!(seized, 0, "{}", std::io::Error::last_os_error());
    thread
}

#[test]
fn a_gpu_on_which_one_child_is_stuck_is_not_asked_by_the_next_ones() {
    let (slurm, faulty) = node_with_gpu();
    let healthy = slurm.node.add_gpu(500);
    let (mut slurmd, _step) = slurm.busy_slurmd_at(1000);
    faulty.stick();
    wait_until("a call is stuck", || faulty.stuck_calls() == 1 && errors_with(&slurmd, "gpu0") > 0);
    let stuck_thread = make_unkillable(only_child(&slurmd));

    for watts in [5000, 2500, 5000] {
        slurm.reload(&mut slurmd);
        healthy.set_watts(watts);
        // The faulty GPU may still be estimated.
        wait_until("the healthy GPU is measured", || {
            (watts..watts + 600).contains(&slurmd.energy(Get::NodeEnergyUp).watts)
        });
        wait_until("only the stuck child and one more are left", || children(&slurmd).len() == 2);
    }
    assert_eq!(faulty.stuck_calls(), 1);

    faulty.set_watts(1500);
    faulty.heal();
    waitpid(stuck_thread, Some(WaitPidFlag::__WALL)).unwrap();
    slurmd.await_watts(6600);
    only_child(&slurmd);
    slurmd.stop();
}

#[test]
fn a_gpu_on_which_an_earlier_slurmds_child_is_stuck_is_not_asked_until_that_exits() {
    let (mut slurm, faulty) = node_with_gpu();
    slurm.node.add_gpu(500);
    let (first, _step) = slurm.busy_slurmd_at(1000);
    faulty.stick();
    wait_until("a call is stuck", || faulty.stuck_calls() == 1);
    let orphan = only_child(&first);
    let stuck_thread = make_unkillable(orphan);
    first.stop();
    wait_until("the child is killed", || status(orphan, "State").unwrap().starts_with('Z'));

    // A new state folder, so that the faulty GPU is not estimated.
    *slurm.conf.last_mut().unwrap() = format!("EnergyStateDir={}", slurm.node.path("state2").display());
    let (mut second, _step) = slurm.busy_slurmd_at(600);
    wait_until("the fault is logged", || errors_with(&second, "gpu0") > 0);
    assert_eq!(faulty.stuck_calls(), 1);

    faulty.heal();
    waitpid(stuck_thread, Some(WaitPidFlag::__WALL)).unwrap();
    second.await_watts(1000);
}
