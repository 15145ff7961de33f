"""A BMC's faults lose no energy and invent none."""

import time

from .bmc import WRAP
from .jobs import Job
from .node import IDLE_WATTS, Node
from .slurm import cluster, wait_for


def test_a_step_is_right_across_a_wrap_of_the_counter() -> None:
    node = Node()
    # At 1 W, the counter stays near the brink for as long as the cluster takes to start.
    node.power.add(-IDLE_WATTS + 1)
    node.bmc.set_counter(WRAP - 1500)
    with cluster(node) as slurm:
        step = Job(slurm).run(3)
        assert node.bmc.counter() < WRAP / 2, "the counter did not wrap"
        step.check()


def test_a_reset_of_the_counter_is_bridged_with_recent_power() -> None:
    with cluster(node := Node(), acct_gather="EnergyIPMIFrequency=1") as slurm:
        step = Job(slurm).start()
        # The estimate can only be right once the readings have seen the step's power.
        seen = len(node.bmc.requests)
        wait_for("five readings", lambda: len(node.bmc.requests) >= seen + 5)
        node.bmc.reset(seconds=1.5)
        time.sleep(4)
        step.check(resolution=0.2)


def test_steps_are_right_across_an_outage_of_the_bmc() -> None:
    nodes = mute, busy, late = Node("mute"), Node("busy"), Node("late")
    with cluster(*nodes, acct_gather="EnergyIPMIFrequency=1\nEnergyIPMITimeout=2") as slurm:
        steps = [Job(slurm, node).start() for node in nodes]
        wait_for("recent power", lambda: all(len(node.bmc.requests) >= 6 for node in nodes))
        mute.bmc.mute, busy.bmc.busy, late.bmc.late = True, True, 3.0
        wait_for("the errors", lambda: slurm.errors(mute) and slurm.errors(busy))
        # The counters run on, so their figure must replace an estimate that knew nothing of this.
        for node in nodes:
            node.power.add(1000)
        time.sleep(1)
        mute.bmc.mute = busy.bmc.busy = False
        wait_for("the recovery", lambda: all("works again" in slurm.log(node) for node in (mute, busy)))
        for step in steps:
            step.check()
        assert len(slurm.errors(mute)) == 1, slurm.errors(mute)
        assert ["0xC0" in error for error in slurm.errors(busy)] == [True], slurm.errors(busy)


def test_a_bmc_too_slow_to_wait_for_still_gives_a_steady_step_its_energy() -> None:
    node = Node()
    node.bmc.latency = 0.6
    with cluster(node, acct_gather="EnergyIPMIFrequency=1") as slurm:
        wait_for("the idle power", lambda: len(node.bmc.requests) >= 6)
        Job(slurm).run(4, watts=0).check(resolution=node.bmc.latency)
