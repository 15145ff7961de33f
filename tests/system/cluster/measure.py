"""The benchmark's experiments. Each runs the same work under several setups."""

import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from . import process
from .bmc import SENSOR_RECORD
from .jobs import HOLD, Job, Step
from .node import IDLE_WATTS, Node
from .records import whole_receipt
from .slurm import SPANK_LINE, Cluster, Plugin, cluster, wait_for
from .work import LIGHT, TRAINING

STEP_WATTS = 500
#: Seconds for which a node is idle before its first step: the BMC's delay, and then a few of its readings.
_IDLE = 25


class Setup(NamedTuple):
    name: str
    plugin: Plugin
    node: Callable[[str], Node] = Node
    acct_gather: str = ""
    #: Seconds between the plugin's readings and between Slurm's samples of a task, where not the default.
    period: int | None = None
    has_spank_line: bool = False

    @contextmanager
    def cluster(self, nodes: int = 1, **slurm_conf: Any) -> Iterator[Cluster]:
        with cluster(
            *(self.node(f"n{number + 1}") for number in range(nodes)),
            plugin=self.plugin,
            acct_gather=self.acct_gather + (f"\nEnergyIPMIFrequency={self.period}" if self.period else ""),
            files=SPANK_LINE if self.has_spank_line else None,
            JobAcctGatherFrequency=f"task={self.period or 30}",
            **slurm_conf,
        ) as slurm:
            if self.plugin is Plugin.STOCK_IPMI:
                # Our nodes share /tmp, where FreeIPMI caches the SDR, and those that start together spoil it for
                # each other. Once it is written, they can all read it.
                for node in slurm.nodes:
                    slurm.stop_slurmd(node)
                    slurm.start_slurmd(node)
            if self.plugin in (Plugin.STOCK_XCC, Plugin.STOCK_IPMI):
                # They have nothing to say before their second reading.
                time.sleep((self.period or 30) + 1)
            yield slurm


# Driver 2 is the kernel's: FreeIPMI must not probe this machine's own ports for a BMC.
_IPMI = f"EnergyIPMIPowerSensors=Node={SENSOR_RECORD}\nEnergyIPMIDriverType=2\nEnergyIPMICalcAdjustment=yes"
_RECORDS = "EnergyRecordDir=/var/spool"

NO_PLUGIN = Setup("no plugin", Plugin.NONE)
USUAL = Setup("sjoule", Plugin.SJOULE, Node.usual)
USUAL_RECORDING = Setup("sjoule, with records", Plugin.SJOULE, Node.usual, _RECORDS)
USUAL_GPUS = Setup("sjoule, with records and 4 GPUs", Plugin.SJOULE, partial(Node.usual, gpus=4), _RECORDS)
USUAL_LIMITS = USUAL_GPUS._replace(
    name="the same, with GPU limits on", acct_gather=f"{_RECORDS}\nEnergyGPULimits=yes", has_spank_line=True
)
STOCK_IPMI = Setup("stock ipmi", Plugin.STOCK_IPMI, Node.usual, _IPMI)
STOCK_IPMI_TUNED = STOCK_IPMI._replace(name="stock ipmi, each second", period=1)
COUNTER = Setup("sjoule", Plugin.SJOULE)
STOCK_XCC = Setup("stock xcc", Plugin.STOCK_XCC)
STOCK_XCC_TUNED = STOCK_XCC._replace(name="stock xcc, each second", period=1)

#: For each length of step, the relative error of each step.
Errors = dict[float, list[float]]


def _on_a_node_each(setup: Setup, lengths: Sequence[float], work: Callable[[Job, float], list[Step]]) -> Errors:
    with setup.cluster(len(lengths)) as slurm, ThreadPoolExecutor(len(lengths)) as pool:

        def errors(node: Node, length: float) -> list[float]:
            steps = work(job := Job(slurm, node), length)
            charged = job.charges(steps)
            return [(charged[step.label] or 0) / step.truth() - 1 for step in steps]

        return dict(zip(lengths, pool.map(errors, slurm.nodes, lengths), strict=True))


def first_step_errors(setup: Setup, lengths: Sequence[float]) -> Errors:
    """Of a training loop that is the very first step on nodes that have only been idle."""

    def work(job: Job, length: float) -> list[Step]:
        with job.nodes[0].lagging_fans():
            time.sleep(_IDLE + lengths.index(length))  # apart, so that they do not start late for lack of CPU
            return [job.do(TRAINING, length)]

    return _on_a_node_each(setup, lengths, work)


def _pauses(seconds: float, most: int, budget: float) -> list[float]:
    """One for each run of `seconds` that fits into `budget`. They spread the runs over every phase of polling."""
    chance = random.Random(seconds)
    count = max(1, min(most, int(budget / (seconds + 0.5))))
    return [chance.uniform(0, 2) * max(budget / count - seconds, 0.25) for _ in range(count)]


def steady_step_errors(setup: Setup, lengths: Sequence[float], budget: float) -> Errors:
    """Of the steps at a constant power that fit into `budget` seconds."""

    def work(job: Job, length: float) -> list[Step]:
        steps = []
        for pause in _pauses(length, 20, budget):
            time.sleep(pause)
            steps.append(job.run(length, STEP_WATTS - IDLE_WATTS))
        return steps

    return _on_a_node_each(setup, lengths, work)


def restless_step_errors(setup: Setup, lengths: Sequence[float], budget: float, earlier: int) -> Errors:
    """Of light steps and training loops in turn, for about `budget` seconds after `earlier` seconds of loops.

    Each light step begins as soon as a loop has ended, while the BMC's watts and the fans are still high.
    """

    def work(job: Job, length: float) -> list[Step]:
        steps = []
        with job.nodes[0].lagging_fans():
            for start in range(0, earlier, 60):
                job.do(TRAINING, min(earlier - start, 60) + (0 if start else lengths.index(length)))  # apart, as above
            for pause in _pauses(2 * length, 10, budget):
                steps.append(job.do(LIGHT, length))
                time.sleep(pause)
                steps.append(job.do(TRAINING, length))
        return steps

    return _on_a_node_each(setup, lengths, work)


def phase_errors(setup: Setup, lengths: Sequence[float], budget: float, earlier: int) -> dict[str, Errors]:
    """Of light work and training loops in turn, after `earlier` seconds of loops. Each is a phase with one step."""
    with setup.cluster(len(lengths), PrologFlags="Contain") as slurm, ThreadPoolExecutor(len(lengths)) as pool:

        def errors(node: Node, length: float) -> list[list[float]]:
            labels = [f"part{number}" for number in range(2 * len(_pauses(2 * length, 10, budget)))]
            node.work = {label: (LIGHT, TRAINING)[number % 2] for number, label in enumerate(labels)}
            node.work["earlier"] = TRAINING
            script = f"#!/bin/sh\nload earlier 0 sleep {earlier + lengths.index(length)}\n"
            for label in labels:
                marked = f"sjoule mark {label}; load {label} 0 sleep {length}; sjoule mark between"
                script += f"srun --ntasks=1 --job-name={label} sh -c '{marked}'\n"
            slurm.sandbox.write(f"/tmp/{node.name}.sh", script)
            with node.lagging_fans():
                options = f"--parsable --exclusive --nodelist={node.name} --output=/dev/null"
                job = slurm.run(f"sbatch {options} /tmp/{node.name}.sh")
                wait_for("the work to end", lambda: len(node.marks.get(labels[-1], [])) == 2, earlier + 3 * budget + 99)
                receipt = whole_receipt(slurm, job, "COMPLETED")
            phases, steps = ({part["name"]: part["joules"] for part in receipt[key]} for key in ("phases", "steps"))
            truths = {label: node.power.between(*node.marks[label]) for label in labels}
            return [[joules[label] / truths[label] - 1 for label in labels] for joules in (phases, steps)]

        found = zip(("as a phase", "as a step"), zip(*pool.map(errors, slurm.nodes, lengths), strict=True), strict=True)
        return {name: dict(zip(lengths, by_length, strict=True)) for name, by_length in found}


_TIME_COMMANDS = """
import os, sys, time
for number in range(int(sys.argv[1])):
    for command in (["sjoule", "mark", f"phase{number % 2}"], ["true"]):
        time.sleep(0.06)  # within the limit, so that each mark gets its reading
        began = time.perf_counter()
        os.waitpid(os.posix_spawnp(command[0], command, os.environ), 0)
        print(1000 * (time.perf_counter() - began))
"""


def mark_milliseconds(setup: Setup, rounds: int) -> tuple[list[float], list[float]]:
    """The times of `sjoule mark` and of `true`, each as a whole process in a step."""
    with setup.cluster() as slurm:
        slurm.sandbox.write("/tmp/time.py", _TIME_COMMANDS)
        times = [float(line) for line in slurm.run(f"srun --ntasks=1 python3 /tmp/time.py {rounds}").splitlines()]
        return times[::2], times[1::2]


def slurmd_cpu_share(setup: Setup, seconds: float) -> float:
    """The part of a core that slurmd uses while a step runs. NVML's child process is not counted."""
    with setup.cluster() as slurm:
        step, slurmd = Job(slurm).start(), slurm.slurmd(slurm.nodes[0])
        time.sleep(5)
        before = process.cpu_seconds(slurmd)
        time.sleep(seconds)
        used = process.cpu_seconds(slurmd) - before
        step.finish()
        return used / seconds


class Overhead(NamedTuple):
    """Beyond the same step with no plugin."""

    milliseconds: float
    #: Half the width of the 95% confidence interval of that median.
    uncertainty: float
    private_kib: float


def added_milliseconds(ours: Sequence[float], bare: Sequence[float]) -> tuple[float, float]:
    """The median difference of paired seconds, and half the width of its 95% confidence interval."""
    added = sorted(1000 * (one - other) for one, other in zip(ours, bare, strict=True))
    rank = max(int(len(added) / 2 - 0.98 * len(added) ** 0.5), 0)  # the order statistics that enclose a median
    return statistics.median(added), (added[-1 - rank] - added[rank]) / 2


def step_overhead(setups: Sequence[Setup], rounds: int) -> dict[Setup, Overhead]:
    """Runs one step under each setup in turn, so that a change in the machine's load meets them all."""
    everyone = (NO_PLUGIN, *setups)
    with ExitStack() as stack, ThreadPoolExecutor(len(everyone)) as pool:
        started = pool.map(lambda setup: Job(stack.enter_context(setup.cluster())), everyone)
        jobs = dict(zip(everyone, started, strict=True))
        memory = {setup: statistics.median(_step_kib(job) for _ in range(5)) for setup, job in jobs.items()}
        seconds: dict[Setup, list[float]] = {setup: [] for setup in everyone}
        chance = random.Random(0)
        for _ in range(rounds):
            for setup in chance.sample(everyone, len(everyone)):
                step = jobs[setup].run(0.1)  # long enough for its end to need a reading of its own
                seconds[setup].append(step.returned - step.launched)

    def overhead(setup: Setup) -> Overhead:
        return Overhead(*added_milliseconds(seconds[setup], seconds[NO_PLUGIN]), memory[setup] - memory[NO_PLUGIN])

    return {setup: overhead(setup) for setup in setups}


def _step_kib(job: Job) -> int:
    wait_for("earlier steps to end", lambda: not job.cluster.run("pgrep slurmstepd", check=False))
    step = job.start()
    time.sleep(0.2)  # past the first get
    kib = process.private_kib(job.cluster.sandbox.path(f"/proc/{job.cluster.run('pgrep --newest slurmstepd')}"))
    step.finish()
    return kib


class Crowd(NamedTuple):
    """From the first launch to the last exit."""

    right: int
    requests: int
    #: BMC requests in the busiest second.
    peak_rate: int
    seconds: float
    slurmd_cpu_ms: float


def crowds(slurm: Cluster, sizes: Sequence[int], seconds: float) -> dict[int, Crowd]:
    """Starts that many steps at once, lets them all run for `seconds`, and ends them at once."""
    job, (node,) = Job(slurm), slurm.nodes
    job.run(0.1)  # slurmd loads libraries on its first step

    def crowd(size: int) -> Crowd:
        cpu, began = process.cpu_seconds(slurm.slurmd(node)), time.monotonic()
        steps = [Step(job, HOLD, (STEP_WATTS - IDLE_WATTS) / size) for _ in range(size)]
        for step in steps:
            step.await_tasks()
        time.sleep(seconds)
        for step in steps:
            step.release()
        ended = max(step.finish().returned for step in steps)
        cpu = process.cpu_seconds(slurm.slurmd(node)) - cpu
        charged = job.charges(steps)
        requests = [at for at in node.bmc.requests if began <= at <= ended]
        return Crowd(
            right=sum(step.bounds().admit(charged[step.label]) for step in steps),
            requests=len(requests),
            peak_rate=max((sum(start <= at < start + 1 for at in requests) for start in requests), default=0),
            seconds=ended - began,
            slurmd_cpu_ms=1000 * cpu,
        )

    return {size: crowd(size) for size in sizes}
