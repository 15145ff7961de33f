"""Hardware and events that sites really have, with no line in acct_gather.conf."""

import time

from .gpu import LIBRARY
from .jobs import Bounds, Job
from .node import FANS, IDLE_WATTS, OVERHEAD, Node
from .slurm import Cluster, cluster, wait_for
from .work import LIGHT, TRAINING


def job_after_idle(slurm: Cluster) -> Job:
    """A job whose node has been measured while idle.

    Otherwise the work would race with slurmd's first readings. The simulation tries that case, with a clock of its own.
    """
    job = Job(slurm)
    job.run(2, watts=0)
    return job


def test_short_steps_are_right_on_late_watts_with_rapl() -> None:
    with cluster(node := Node.usual()) as slurm:
        job = job_after_idle(slurm)
        for seconds in (0.5, 3):
            # No gain is learned yet, so the overhead that RAPL does not see may be missing.
            job.run(seconds).check(unseen=OVERHEAD)
        # The BMC shows those steps' watts only now, and this one must not pay for them.
        job.run(5, watts=0).check(unseen=OVERHEAD)
        assert not slurm.errors(node)


def test_a_training_loop_and_a_light_step_after_it_are_right_on_late_watts() -> None:
    with cluster(node := Node.usual()) as slurm, node.lagging_fans():
        job = job_after_idle(slurm)
        for step in (job.do(TRAINING, 20), job.do(LIGHT, 3)):
            # This is too short to learn from, so what RAPL does not see may be missing.
            step.check(unseen=OVERHEAD + FANS)
        assert not slurm.errors(node)


def test_a_suspended_job_is_charged_nothing_meanwhile() -> None:
    with cluster(node := Node()) as slurm:
        job = Job(slurm)
        step = job.start(watts=0)
        time.sleep(2)
        suspending = time.monotonic()
        slurm.run(f"scontrol suspend {job.id}")
        time.sleep(2.5)  # Slurm stops the tasks 2 s after it has warned them
        suspended = time.monotonic()
        node.power.add(2000)  # the job that displaced it
        time.sleep(2)
        node.power.add(-2000)
        time.sleep(1)
        resuming = time.monotonic()
        slurm.run(f"scontrol resume {job.id}")
        time.sleep(2)
        whole = step.finish().bounds()
        # A step notices each change within a second.
        bounds = Bounds(
            whole.low - node.power.between(suspending, resuming) - IDLE_WATTS,
            whole.high - node.power.between(suspended, resuming),
        )
        assert bounds.admit(charged := step.charge()), f"sacct has {charged} J for {bounds}"


def test_a_reply_that_is_lost_at_the_end_of_a_step_costs_it_nothing() -> None:
    with cluster(node := Node()) as slurm:
        step = Job(slurm).start()
        time.sleep(4)
        seen = len(node.bmc.requests)
        wait_for("a reading", lambda: len(node.bmc.requests) > seen, 5)
        time.sleep(0.2)  # too old to serve the step's end
        node.bmc.loses_next = True
        # Recent power, measured on a counter that ticks, stands in for the reply. The step may also pay for the
        # time that it waited for it.
        step.check(resolution=0.15)
        assert not node.bmc.loses_next, "no reply was lost"
        assert not slurm.errors(node)


def test_an_empty_node_s_gpus_are_released() -> None:
    with cluster(node := Node(gpus=2)) as slurm:

        def is_held() -> bool:
            return bool(slurm.run(f"grep -ls {LIBRARY} /proc/[0-9]*/maps", check=False))

        job = Job(slurm)
        for _ in range(2):
            step = job.start()
            wait_for("NVML to be loaded for the step", is_held, 10)
            step.check()
            # The promise is one second.
            wait_for("NVML to be released", lambda: not is_held(), 5)
        assert not slurm.errors(node)
