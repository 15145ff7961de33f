"""Shares of a node, from the cgroups that real Slurm makes in a real kernel."""

import json
import time
from typing import Any

from cluster import gpu
from cluster.jobs import HOLD, Bounds, Job, Step
from cluster.node import IDLE_WATTS
from cluster.slurm import wait_for

from .guest import CPUS
from .slurm import RESOLUTION, VmCluster, running_vm_cluster, vm_cluster

_SHARE = f"EnergyAttribution=share\nEnergyIdleWatts={IDLE_WATTS}\nEnergyIPMIFrequency=1"
#: Works in short-lived processes that are no descendants of the step, so that only its cgroup knows of them.
_SPIN_AS_ORPHAN = "sh -c '(setsid sh -c \"while :; do /bin/true; done\" >/dev/null 2>&1 &); cat'"


def _job(slurm: VmCluster, cpus: int, options: str = "") -> Job:
    return Job(slurm, options=f"--ntasks=1 --cpus-per-task={cpus} --mem=100 {options}")


def _seconds(step: Step) -> Bounds:
    """How long a finished step was measured for."""
    began, ended = step.job.nodes[0].marks[step.label]
    return Bounds(ended - began - 2 * RESOLUTION, step.returned - step.launched + 2 * RESOLUTION)


def _check(step: Step, low: float, high: float) -> None:
    charged = step.charge()
    assert Bounds(low, high).admit(charged), f"sacct has {charged} J for {step.label}, not {Bounds(low, high)}"


def _check_steady(step: Step, watts: float) -> None:
    _check(step, watts * _seconds(step).low, watts * _seconds(step).high)


def _check_that_the_busy_job_pays(slurm: VmCluster) -> None:
    sleeping = _job(slurm, 1).start(HOLD, watts=0)
    busy = _job(slurm, 1).start(_SPIN_AS_ORPHAN, watts=4000)
    time.sleep(5)
    busy.finish()
    sleeping.finish()
    load = 4000 * (_seconds(busy).low + 2 * RESOLUTION)
    # The sleeper's slurmstepd uses a little processor time, and so takes a little of the load.
    _check(busy, 0.85 * load, load + IDLE_WATTS * _seconds(busy).high + 4000 * RESOLUTION)
    _check(sleeping, IDLE_WATTS / CPUS * _seconds(sleeping).low, IDLE_WATTS * _seconds(sleeping).high + 0.15 * load)
    whole = slurm.node.power.between(sleeping.launched - RESOLUTION, sleeping.returned + RESOLUTION)
    assert (busy.charge() or 0) + (sleeping.charge() or 0) <= whole
    assert not slurm.errors(slurm.node)


def test_a_busy_job_pays_for_its_load_under_cgroup_v2() -> None:
    with running_vm_cluster(_SHARE, cgroups=2) as slurm:
        _check_that_the_busy_job_pays(slurm)


def test_a_busy_job_pays_for_its_load_under_cgroup_v1() -> None:
    with running_vm_cluster(_SHARE, cgroups=1) as slurm:
        _check_that_the_busy_job_pays(slurm)


def _check_that_idle_energy_goes_by_cores(cgroups: int) -> None:
    with vm_cluster(_SHARE, cgroups) as slurm:
        slurm.edit("cgroup.conf", r"\Z", "ConstrainCores=yes\n")
        slurm.boot()
        slurm.load_ipmi_driver()
        slurm.start()
        slurm.await_watts(IDLE_WATTS)
        # One processor stays unallocated, and its part is charged to no job.
        steps = {cpus: _job(slurm, cpus).start(watts=0) for cpus in (1, 2)}
        time.sleep(12)
        for step in steps.values():
            step.release()
        for cpus, step in steps.items():
            _check_steady(step.finish(), IDLE_WATTS * cpus / CPUS)
            slurm.run(f"scancel {step.job.id}")
        # An exclusive job gets the whole node.
        Job(slurm).run(3).check(resolution=RESOLUTION)


def test_idle_energy_goes_by_constrained_cores_under_cgroup_v2() -> None:
    _check_that_idle_energy_goes_by_cores(2)


def test_idle_energy_goes_by_constrained_cores_under_cgroup_v1() -> None:
    _check_that_idle_energy_goes_by_cores(1)


def _add_gpus(slurm: VmCluster, watts_by_minor: dict[int, int]) -> None:
    """Puts the stand-in NVML in place, and its settings where the guest can copy them from."""
    gpu.build_library(slurm.sandbox.path(gpu.LIBRARY))
    for index, (minor, watts) in enumerate(watts_by_minor.items()):
        # The guest's clock is another than ours, so the counter starts from the guest's boot.
        gpu.Gpu(slurm.sandbox.path("/opt/gpus"), index, minor, watts)
        slurm.sandbox.write(f"/opt/gpus/gpu{index}/load", f"{watts} 0 0")


def _start_with_two_gpus(slurm: VmCluster, constrain_devices: str) -> None:
    """They draw 700 W and 100 W. NVML's order is not that of the device files."""
    _add_gpus(slurm, {1: 100, 0: 700})
    slurm.edit("slurm.conf", "CPUs=", "Gres=gpu:2 CPUs=")
    slurm.edit("cgroup.conf", r"\Z", f"ConstrainCores=yes\nConstrainDevices={constrain_devices}\n")
    slurm.sandbox.write("/etc/slurm/gres.conf", "AutoDetect=off\nName=gpu File=/dev/nvidia[0-1]\n")
    slurm.boot()
    slurm.load_ipmi_driver()
    slurm.guest.run(f"cp -r /opt/gpus {gpu.SETTINGS}")
    # Devices that can be opened and that nothing else needs: those of /dev/full and /dev/random.
    slurm.guest.run("cd /dev; mknod nvidia0 c 1 7; mknod nvidia1 c 1 8; cp -a null nvidiactl")
    slurm.start()
    # An empty node's GPUs are read only for a moment, and a slow guest then gets their watts wrong for minutes.
    step = _job(slurm, 1).start(watts=0)
    slurm.await_watts(IDLE_WATTS + 800)
    slurm.run(f"scancel {step.finish().job.id}")


def _check_gpu_shares(slurm: VmCluster, jobs: list[tuple[str, int]]) -> None:
    """Runs jobs of half the CPUs each, given as their options and the watts of GPUs that they must pay."""
    steps = [(_job(slurm, 2, options).start(watts=0), watts) for options, watts in jobs]
    time.sleep(8)
    for step, _ in steps:
        step.release()
    for step, watts in steps:
        _check_steady(step.finish(), watts + IDLE_WATTS / 2)
        slurm.run(f"scancel {step.job.id}")


def _check_that_a_job_pays_for_the_gpus_that_it_may_open(cgroups: int) -> None:
    with vm_cluster(f"{_SHARE}\nEnergyGPUs=separate", cgroups, GresTypes="gpu") as slurm:
        _start_with_two_gpus(slurm, constrain_devices="yes")
        _check_gpu_shares(slurm, [("--gres=gpu:1", 700), ("--gres=gpu:1", 100)])
        _check_gpu_shares(slurm, [("--gres=gpu:2", 800), ("", 0)])


def test_a_job_pays_for_the_gpus_that_it_may_open_under_cgroup_v2() -> None:
    _check_that_a_job_pays_for_the_gpus_that_it_may_open(2)


def test_a_job_pays_for_the_gpus_that_it_may_open_under_cgroup_v1() -> None:
    _check_that_a_job_pays_for_the_gpus_that_it_may_open(1)


def test_no_job_holds_unused_gpus_where_devices_are_not_constrained() -> None:
    with vm_cluster(f"{_SHARE}\nEnergyGPUs=separate", GresTypes="gpu") as slurm:
        _start_with_two_gpus(slurm, constrain_devices="no")
        _check_gpu_shares(slurm, [("--gres=gpu:2", 400)])


def test_without_shares_a_job_is_told_only_of_the_gpu_that_it_may_open_and_its_orphan_can_mark() -> None:
    with vm_cluster("EnergyGPUs=separate\nEnergyRecordDir=/run/records", GresTypes="gpu") as slurm:
        _start_with_two_gpus(slurm, constrain_devices="yes")
        slurm.guest.run("mkdir -p /run/records")
        job = _job(slurm, 1, "--gres=gpu:1")
        orphan = "(setsid sh -c 'sleep 2; sjoule mark orphan; touch /run/marked' &)"
        slurm.sandbox.write("/opt/marking", f"#!/bin/sh\n{orphan}\nuntil [ -e /run/marked ]; do sleep 1; done\n", 0o755)
        Step(job, "/opt/marking", 0).finish()
        slurm.run(f"scancel {job.id}")

        def entries() -> list[dict[str, Any]]:
            lines = map(json.loads, slurm.guest.run("cat /run/records/*/*.jsonl 2>/dev/null || true").splitlines())
            return [entry for line in lines for entry in line["jobs"] if str(entry["job"]) == job.id and entry["ended"]]

        entry = wait_for("the job's record", entries, 120)[-1]
        assert {gpu["name"]: gpu["held"] for gpu in entry["gpus"]} == {"gpu0": False, "gpu1": True}, entry
        assert entry["phases"][-1]["name"] == "orphan", entry
