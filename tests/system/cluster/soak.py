"""Runs many steps and reconfigures, and requires that slurmd ends with what it began with."""

import argparse
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from . import process
from .jobs import Job
from .node import Node
from .slurm import Cluster, Plugin, cluster, wait_for

_AT_ONCE = 4
#: Growth that is no leak, beyond slurmd's own with no plugin. The heap's high-water mark differs from run to run,
#: and the ledger holds a varying number of recent readings.
_ALLOWED = {"private_kib": 256, "state_bytes": 512}


class Holdings(NamedTuple):
    descriptors: int
    threads: int
    state_files: int
    state_bytes: int
    private_kib: int


class Outcome(NamedTuple):
    before: Holdings
    after: Holdings
    wrong_steps: int
    errors: list[str]


def _holdings(slurm: Cluster, node: Node) -> Holdings:
    """The least of several looks, since slurmd takes a thread and a socket for each ping that it answers."""
    wait_for("the steps to end", lambda: not slurm.run("pgrep slurmstepd", check=False))
    looks = []
    for _ in range(10):
        time.sleep(0.3)
        slurmd, state = slurm.slurmd(node), list(slurm.sandbox.path("/run/sjoule").rglob("*"))
        counts = process.count(slurmd, "fd"), process.count(slurmd, "task"), len(state)
        looks.append(
            (*counts, sum(file.stat().st_size for file in state if file.is_file()), process.private_kib(slurmd))
        )
    return Holdings(*map(min, zip(*looks, strict=True)))


def _soak(plugin: Plugin, steps: int, reconfigures: int) -> Outcome:
    with cluster(node := Node(), plugin=plugin) as slurm, ThreadPoolExecutor(_AT_ONCE) as pool:
        # New threads touch more and more of malloc's arenas, which would hide a small leak.
        slurm.sandbox.environment["MALLOC_ARENA_MAX"] = "1"
        slurm.stop_slurmd(node)
        slurm.start_slurmd(node)
        job = Job(slurm)

        def round_of(count: int) -> int:
            # Steps run across the reconfigure, but none starts during it: slurmctld may drop a launch then.
            spanning = [job.start(watts=100) for _ in range(min(count, _AT_ONCE))]
            slurm.reconfigure()
            time.sleep(0.2)
            finished = [step.finish() for step in spanning]
            finished += pool.map(lambda _: job.run(0.2, watts=100), range(count - len(spanning)))
            charged = job.charges(finished)
            return sum(not step.bounds().admit(charged[step.label]) for step in finished)

        # slurmd loads libraries and fills its caches on the first steps and reconfigures.
        wrong = sum(round_of(steps // reconfigures) for _ in range(3))
        before = _holdings(slurm, node)
        for done in range(1, reconfigures + 1):
            wrong += round_of(steps // reconfigures)
            if done % 10 == 0:
                print(f"{plugin.slurm_name}: {done * (steps // reconfigures)} steps", file=sys.stderr)
        return Outcome(before, _holdings(slurm, node), wrong, slurm.errors(node))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--reconfigures", type=int, default=50)
    options = parser.parse_args()
    if not 0 < options.reconfigures <= options.steps:
        parser.error("there must be a reconfigure, and a step for each")
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the clusters end with this process
    with ThreadPoolExecutor() as pool:
        plugins = Plugin.SJOULE, Plugin.NONE
        ours, control = pool.map(lambda plugin: _soak(plugin, options.steps, options.reconfigures), plugins)

    print("| slurmd | Before | After | Without a plugin, before | After |\n|---|--:|--:|--:|--:|")
    faults = list(ours.errors)
    for name, *row in zip(Holdings._fields, ours.before, ours.after, control.before, control.after, strict=True):
        print(f"| {name.replace('_', ' ').replace('kib', 'KiB')} | {' | '.join(map(str, row))} |")
        growth, slurm_s_own = row[1] - row[0], max(row[3] - row[2], 0)
        if growth > slurm_s_own + _ALLOWED.get(name, 0):
            faults.append(f"{name} grew by {growth}, and by {slurm_s_own} without a plugin")
    if ours.wrong_steps:
        faults.append(f"{ours.wrong_steps} steps were charged wrongly")
    print("", *faults or ["Every step was right, and nothing leaked."], sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
