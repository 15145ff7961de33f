"""A trace of a running node, replayed, gives the figures that Slurm has."""

import json
import time

from .jobs import Job, Step
from .node import Node
from .slurm import Cluster, cluster, wait_for

TRACE = "/tmp/trace.csv"


def _await_rows(slurm: Cluster, node: Node, kind: str, count: int) -> None:
    def has_them() -> bool:
        return slurm.run(f"cat {TRACE}", node.name, check=False).count(f",{kind},") >= count

    wait_for(f"{count} rows of {kind}", has_them)


def test_a_replay_agrees_with_sacct_across_a_suspension_and_a_reconfigure() -> None:
    with cluster(node := Node(gpus=1), acct_gather="EnergyCalibration=1.1") as slurm:
        tracing = slurm.sandbox.spawn(f"echo $$ >/tmp/trace.pid; exec sjoule trace >{TRACE}", node.name)
        _await_rows(slurm, node, "start", 1)
        job = Job(slurm)
        steps: list[Step] = [job.start()]
        time.sleep(2)
        steps.append(job.run(2, watts=300))
        slurm.run(f"scontrol suspend {job.id}")
        _await_rows(slurm, node, "suspend", 1)
        time.sleep(2)
        slurm.run(f"scontrol resume {job.id}")
        _await_rows(slurm, node, "resume", 1)
        slurm.reconfigure()
        _await_rows(slurm, node, "start", 2)
        time.sleep(2)
        steps[0].finish()
        _await_rows(slurm, node, f"end,{job.id}.0", 1)
        slurm.run("kill -INT $(cat /tmp/trace.pid)", node.name)
        said = tracing.communicate(timeout=60)[0]
        assert tracing.returncode == 0, said

        found = json.loads(slurm.run(f"sjoule replay --json {TRACE} 2>/dev/null", node.name))
        replayed = {step["name"]: step["joules"] for step in found["steps"]}
        for number, step in enumerate(steps):
            joules, charged = replayed[f"{job.id}.{number}"], step.charge()
            # A replay estimates what it misses while slurmd starts again.
            assert charged and abs(joules - charged) <= charged / 50, f"{joules} J for sacct's {charged} J"
        assert not slurm.errors(node)
