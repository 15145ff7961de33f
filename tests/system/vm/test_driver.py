"""The kernel's own ipmi_si and ipmi_devintf, on a KCS interface."""

import time

from cluster.jobs import Job
from cluster.node import IDLE_WATTS
from cluster.slurm import wait_for

from .slurm import RESOLUTION, running_vm_cluster, vm_cluster

_DRIVER = "/sys/bus/platform/drivers/ipmi_si"


def test_steps_are_right_on_the_real_driver() -> None:
    with running_vm_cluster() as slurm:
        job = Job(slurm)
        for seconds in (2, 4):
            job.run(seconds).check(resolution=RESOLUTION)
        assert "xcc" in slurm.guest.run("sjoule probe --json | grep selected")
        assert not slurm.errors(slurm.node)


def test_jobs_run_beside_a_mute_bmc_and_its_counter_then_fills_the_gap() -> None:
    with running_vm_cluster("EnergyIPMIFrequency=1") as slurm:
        node, job = slurm.node, Job(slurm)
        spanning = job.start(watts=0)
        node.bmc.mute = True
        wait_for("the error", lambda: slurm.errors(node))
        job.run(2, watts=0).check(resolution=RESOLUTION)
        # No estimate can know of this.
        node.power.add(1000)
        time.sleep(3)
        node.bmc.mute = False
        slurm.await_watts(IDLE_WATTS + 1000)
        spanning.check(resolution=RESOLUTION)
        # The driver turns silence into a completion code after 4 s, unless the plugin's own wait ends first.
        errors = slurm.errors(node)
        assert ["0xC3" in error or "did not answer" in error for error in errors] == [True], errors


def test_a_late_reply_is_not_taken_for_the_answer_to_a_later_request() -> None:
    with running_vm_cluster("EnergyIPMIFrequency=1\nEnergyIPMITimeout=1") as slurm:
        node, step = slurm.node, Job(slurm).start()
        for _ in range(2):
            # After the plugin gives up, and before the interface does, at 4 s.
            node.bmc.late = 3.0
            wait_for("the late request", lambda: not node.bmc.late)
            node.power.add(1000)
            slurm.await_watts(node.power.watts(time.monotonic()))
        step.check(resolution=RESOLUTION)


def test_a_step_is_right_when_the_driver_is_unbound_and_bound_again() -> None:
    with running_vm_cluster("EnergyIPMIFrequency=1") as slurm:
        node, step = slurm.node, Job(slurm).start()
        device = slurm.guest.run("basename $(readlink /sys/class/ipmi/ipmi0/device)")
        slurm.guest.run(f"echo {device} >{_DRIVER}/unbind; test ! -e /dev/ipmi0")
        wait_for("the error", lambda: slurm.errors(node))
        node.power.add(1000)
        time.sleep(2)
        slurm.guest.run(f"echo {device} >{_DRIVER}/bind; test -c /dev/ipmi0")
        slurm.await_watts(node.power.watts(time.monotonic()))
        step.check(resolution=RESOLUTION)
        assert len(slurm.errors(node)) == 1, slurm.errors(node)


def test_a_device_that_appears_after_slurmd_has_started_is_used() -> None:
    with vm_cluster() as slurm:
        slurm.boot()
        slurm.start()
        job = Job(slurm)
        assert not job.run(0.5).charge()
        assert not slurm.node_field(slurm.node, "CurrentWatts").isdigit()
        slurm.load_ipmi_driver()
        slurm.await_watts(IDLE_WATTS)
        job.run(3).check(resolution=RESOLUTION)
