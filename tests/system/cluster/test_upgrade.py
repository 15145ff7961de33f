"""An upgrade from the real first release, with steps running, loses nothing."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import SkipTest

from .jobs import SPIN, Job, check_shares
from .node import IDLE_WATTS, Node
from .slurm import PLUGIN_FILE, Cluster, cluster

_FIRST_RELEASE = Path(os.environ.get("SJOULE_TEST_FIRST_RELEASE") or Path(__file__).parents[3] / "target/first-release")


@contextmanager
def _old_cluster(node: Node, acct_gather: str = "") -> Iterator[Cluster]:
    if not (_FIRST_RELEASE / PLUGIN_FILE).exists():
        raise SkipTest(f"{_FIRST_RELEASE} has no plugin; `make test-slurm` builds it in a clone with full history")
    with cluster(node, acct_gather=acct_gather, plugin_from=_FIRST_RELEASE) as slurm:
        yield slurm
        assert not slurm.errors(node)


def _upgrade(slurm: Cluster, node: Node) -> None:
    slurm.install()
    slurm.stop_slurmd(node)
    slurm.start_slurmd(node)


def test_after_an_upgrade_an_old_step_runs_on_under_the_new_slurmd() -> None:
    with _old_cluster(node := Node()) as slurm:
        job = Job(slurm)
        old = job.start()
        time.sleep(1)
        _upgrade(slurm, node)
        # Without the device, the old step can get its energy only from the new slurmd.
        job.run(1).check()
        slurm.run("umount -nl /dev/ipmi0", node.name)
        node.power.add(1000)
        time.sleep(1.5)
        old.check()


def test_after_an_upgrade_an_old_step_may_end_while_the_new_slurmd_is_down() -> None:
    with _old_cluster(node := Node()) as slurm:
        job = Job(slurm)
        old = job.start()
        time.sleep(1)
        _upgrade(slurm, node)
        new = job.start()
        time.sleep(1)
        slurm.stop_slurmd(node, "KILL")
        node.power.add(1000)  # which no extrapolation could know
        time.sleep(2)
        old.check()
        # What the old step wrote meanwhile must not harm the new one.
        slurm.start_slurmd(node)
        new.check()


def test_after_an_upgrade_old_steps_keep_their_shares() -> None:
    with _old_cluster(node := Node(), f"EnergyAttribution=share\nEnergyIdleWatts={IDLE_WATTS}") as slurm:
        jobs = [Job(slurm, options="--ntasks=128 --mem=100") for _ in range(2)]
        sleeping, busy = jobs[0].start(watts=0), jobs[1].start(SPIN, watts=800)
        time.sleep(3)
        _upgrade(slurm, node)
        time.sleep(3)
        check_shares(sleeping, busy, 800)


def test_during_an_upgrade_a_new_step_runs_under_the_old_slurmd() -> None:
    with _old_cluster(node := Node()) as slurm:
        job = Job(slurm)
        slurm.install()
        spanning = job.start(watts=400)
        job.run(1).check()
        slurm.stop_slurmd(node)
        slurm.start_slurmd(node)
        time.sleep(1)
        spanning.check()
