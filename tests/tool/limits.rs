//! `sjoule gpus --restore-limits` without slurmd, and what `sjoule tune` refuses. The tests in Slurm have the rest.

use std::fs;

use sjoule_energy::GpuDevice;
use sjoule_energy::limits::{NO_LIMIT, Saved, StoredLimits};
use sjoule_energy::testing::watts;
use sjoule_node::limits::file;
use sjoule_node::state::StateDir;

use crate::support::Node;
use crate::{Ran, ran, sjoule};

#[test]
fn the_limits_of_all_makers_are_restored_and_one_that_somebody_has_changed_is_left() {
    let node = Node::new();
    let nvidia = [(2, 250_000), (0, 300_000)].map(|(minor, milliwatts)| {
        let gpu = node.add_gpu_with_minor(60, minor);
        gpu.set("limit_milliwatts", milliwatts);
        gpu
    });
    let amd = [("drm/renderD128/dev", ""), ("hwmon/power1_input", "1"), ("hwmon/power1_cap", "250000000")];
    node.add_card(1, (0x1002, 0x740F), "amdgpu", &amd);
    node.add_card(
        2,
        (0x8086, 0x0BD5),
        "i915",
        &[("drm/renderD129/dev", ""), ("hwmon/power1_max", "250000000")],
    );
    let saved = [(2, watts(350)), (0, watts(350)), (128, watts(300)), (129, NO_LIMIT)]
        .map(|(gpu, before)| (GpuDevice(gpu), Saved { before, last: watts(250), next: None, job: Some(7) }));
    // The settings name another folder, as they may by the time of an uninstall.
    let dir = StateDir::new(node.path("run/sjoule/n1")).create().unwrap();
    file::save(&dir, &StoredLimits { saved: saved.into(), ..StoredLimits::default() }).unwrap();

    nvidia[0].set("set_limit", "error 15");
    ran(&node, "gpus --restore-limits")
        .ended(1, "/dev/nvidia2: cannot restore the power limit to 350 W: the GPU has fallen");
    nvidia[0].set("set_limit", "");
    ran(&node, "gpus --restore-limits").ended(0, "no longer holds on /dev/nvidia2.");
    ran(&node, "gpus --restore-limits").ended(0, "No GPU has");
    node.write("run/sjoule/n1/limits.unread", "");
    ran(&node, "gpus --restore-limits").ended(1, "limits.unread could not be read");
    let files = [
        "gpu0/limit_milliwatts",
        "gpu1/limit_milliwatts",
        "sys/class/hwmon/hwmon1/power1_cap",
        "sys/class/hwmon/hwmon2/power1_max",
    ];
    let limits = files.map(|file| fs::read_to_string(node.path(file)).unwrap().trim().to_owned());
    assert_eq!(limits, ["350000", "300000", "300000000", "0"]);
}

#[test]
fn tune_runs_nothing_outside_a_job_of_one_node_or_with_bad_limits() {
    let node = Node::new();
    ran(&node, "tune -- /bin/false").ended(1, "run this in a job");
    Ran::of(sjoule(&node, "tune -- /bin/false").env("SLURM_JOB_NUM_NODES", "2"))
        .ended(1, "this job has 2 nodes");
    ran(&node, "tune --limits 250,lots -- /bin/false").ended(2, "whole watts");
    ran(&node, "tune --max-slowdown=-5 -- /bin/false").ended(2, "percentage");
}
