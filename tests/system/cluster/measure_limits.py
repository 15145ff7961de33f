"""The benchmark's experiments on the line in plugstack.conf, and on a job's limit on GPU power."""

import random
import re
import time
from datetime import datetime
from functools import partial
from typing import NamedTuple

from .gpu import DEFAULT_LIMIT
from .measure import USUAL_GPUS, USUAL_LIMITS
from .slurm import Cluster, wait_for

_TIME_COMMAND = """
import os, random, sys, time
quiet = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_WRONLY, 0) for stream in (1, 2)]
for _ in range(int(sys.argv[1])):
    seconds = {}
    for conf in random.sample(["slurm.conf", "bare.conf"], 2):
        environment, began = os.environ | {"SLURM_CONF": f"/etc/slurm/{conf}"}, time.perf_counter()
        assert os.waitpid(os.posix_spawnp(sys.argv[2], sys.argv[2:], environment, file_actions=quiet), 0)[1] == 0
        seconds[conf] = time.perf_counter() - began
    print(seconds["slurm.conf"], seconds["bare.conf"])
"""


def command_seconds(commands: list[str], rounds: int) -> dict[str, list[tuple[float, ...]]]:
    """For each command, its times with the line, and those without."""
    with USUAL_LIMITS.cluster() as slurm:
        slurm.run("cd /etc/slurm; (cat slurm.conf; echo PlugStackConfig=/dev/null) >bare.conf")
        slurm.sandbox.write("/tmp/time.py", _TIME_COMMAND)
        outputs = {command: slurm.run(f"python3 /tmp/time.py {rounds} {command}") for command in commands}
    pairs = {command: [map(float, line.split()) for line in text.splitlines()] for command, text in outputs.items()}
    return {command: list(zip(*pairs[command], strict=True)) for command in commands}


class JobTimes(NamedTuple):
    """In seconds. The first three are from Slurm's allocation of a batch job to its first process."""

    without_line: list[float]
    unlimited: list[float]
    limited: list[float]
    #: From the end of a limited job's last process to the old limit.
    to_restore: list[float]


def _run(slurm: Cluster, options: str = "") -> tuple[float, float]:
    """Runs a job on an empty node, where NVML is closed. Returns the time to its start, and when it ended."""
    (node,) = slurm.nodes
    wait_for("an empty node", lambda: not slurm.run("squeue --noheader; pgrep -x sjoule-nvml", check=False))
    # srun would hide the prolog's time, since it asks only now and then whether that has ended.
    job = slurm.run(f"sbatch --parsable --gres=gpu:{node.gpu_count} {options} --wrap 'load job 0 sleep 0.1'")
    wait_for("the job", lambda: len(node.marks.get("job", [])) == 2)
    began, ended = node.marks.pop("job")
    logged = re.findall(
        rf"\[(\S+)\] sched\S* .*(?:Allocate|Started) JobId={job} ", slurm.run("cat /var/log/slurmctld.log")
    )
    allocated = datetime.fromisoformat(f"{logged[0]}+00:00").timestamp() - time.time() + time.monotonic()
    return began - allocated, ended


def job_seconds(rounds: int) -> JobTimes:
    times, chance = JobTimes([], [], [], []), random.Random(0)
    with USUAL_GPUS.cluster(PrologFlags="Contain") as bare, USUAL_LIMITS.cluster(PrologFlags="Contain") as slurm:
        gpus = slurm.nodes[0].gpus
        kinds = [
            (partial(_run, bare), times.without_line),
            (partial(_run, slurm), times.unlimited),
            (partial(_run, slurm, "--gpu-power-limit=250"), times.limited),
        ]
        for _ in range(rounds):
            for run, results in chance.sample(kinds, len(kinds)):
                to_start, ended = run()
                results.append(to_start)
                if results is times.limited:
                    wait_for("the old limits", lambda: all(gpu.limit == DEFAULT_LIMIT for gpu in gpus))
                    times.to_restore.append(max(gpu.limit_changed for gpu in gpus) - ended)
        assert all(gpu.limits_set == [250, DEFAULT_LIMIT] * rounds for gpu in gpus)
    return times
