"""Whatever happens to slurmd, its plugin or its state, the running steps lose nothing."""

import time

from .jobs import Job
from .node import Node
from .slurm import cluster


def test_a_step_is_right_across_reconfigures() -> None:
    with cluster(node := Node()) as slurm:
        job = Job(slurm)
        step = job.start()
        for _ in range(2):
            time.sleep(1)
            slurm.reconfigure()
        time.sleep(1)
        step.check()
        job.run(0.5).check()
        assert not slurm.errors(node)


def test_a_step_is_right_across_a_killed_slurmd() -> None:
    with cluster(node := Node()) as slurm:
        step = Job(slurm).start()
        time.sleep(1)
        slurm.stop_slurmd(node, "KILL")
        node.power.add(1000)
        time.sleep(1)
        slurm.start_slurmd(node)
        time.sleep(1)
        step.check()


def test_a_step_that_ends_while_slurmd_is_down_is_right() -> None:
    with cluster(node := Node()) as slurm:
        step = Job(slurm).start()
        time.sleep(1)
        slurm.stop_slurmd(node, "KILL")
        node.power.add(1000)  # which no extrapolation could know
        time.sleep(2)
        step.check()


def test_replacing_the_plugin_under_running_steps_loses_nothing() -> None:
    with cluster(node := Node()) as slurm:
        job = Job(slurm)
        old = [job.start(watts=400) for _ in range(2)]
        time.sleep(1)
        slurm.install()
        between = job.start(watts=400)  # the new file in slurmstepd, the old one in slurmd
        time.sleep(1)
        slurm.stop_slurmd(node)
        slurm.start_slurmd(node)
        for step in (job.run(1), between, *old):
            step.check()
        assert not slurm.errors(node)


def test_damaged_state_is_replaced_and_harms_no_step() -> None:
    damages = {
        Node("cut"): "truncate --size=7 ledger2 summary2",
        Node("noise"): "head -c 4096 /dev/urandom | tee ledger2 >summary2",
        Node("deleted"): 'rm -r "$PWD"',
    }
    with cluster(*damages) as slurm:
        jobs = {node: Job(slurm, node) for node in damages}
        spanning = [job.start() for job in jobs.values()]
        time.sleep(1)
        for node, damage in damages.items():
            slurm.run(f"cd /run/sjoule/{node.name} && {damage}")
        time.sleep(1)
        for step in spanning:
            step.check()
        for job in jobs.values():
            job.run(0.5).check()


def test_a_slurmd_that_finds_damaged_state_says_so_and_estimates_what_was_lost() -> None:
    with cluster(node := Node()) as slurm:
        job = Job(slurm)
        spanning = job.start()
        time.sleep(1)
        slurm.stop_slurmd(node, "KILL")
        slurm.run("head -c 4096 /dev/urandom >/run/sjoule/n1/ledger2")
        logged = len(slurm.log(node))
        slurm.start_slurmd(node)
        job.run(2, watts=0).check()
        assert "/run/sjoule/n1/ledger2" in slurm.log(node)[logged:]
        # Its start went with the ledger, and is estimated from the steady power since, as seen over half a second.
        spanning.check(resolution=0.25)
