"""The benchmark's three experiments. Each runs the same work under several setups."""

import random
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from . import process
from .bmc import Kind
from .jobs import HOLD, Job, Step
from .node import IDLE_WATTS, Node
from .slurm import Cluster, Plugin, cluster, wait_for

STEP_WATTS = 500


class Setup(NamedTuple):
    name: str
    plugin: Plugin
    rapl: bool = False
    #: Seconds between the plugin's readings and between Slurm's samples of a task; 30 is the default of both.
    period: int | None = None

    @contextmanager
    def cluster(self, nodes: int = 1) -> Iterator[Cluster]:
        kind = None if self.rapl else Kind.XCC_COUNTER
        with cluster(
            *(Node(f"n{number + 1}", kind, rapl=self.rapl) for number in range(nodes)),
            plugin=self.plugin,
            acct_gather=f"EnergyIPMIFrequency={self.period}" if self.period else "",
            JobAcctGatherFrequency=f"task={self.period or 30}",
        ) as slurm:
            if self.plugin is Plugin.STOCK_XCC:  # it has nothing to say before its second reading
                wait_for("two readings", lambda: all(len(node.bmc.requests) >= 2 for node in slurm.nodes))
            yield slurm


NO_PLUGIN = Setup("no plugin", Plugin.NONE)
SJOULE = Setup("sjoule", Plugin.SJOULE)
SJOULE_RAPL = Setup("sjoule on RAPL", Plugin.SJOULE, rapl=True)
STOCK = Setup("stock xcc", Plugin.STOCK_XCC)
STOCK_TUNED = Setup("stock xcc, polled each second", Plugin.STOCK_XCC, period=1)


def step_errors(setup: Setup, lengths: Sequence[float], budget: float) -> dict[float, list[float]]:
    """The relative error of steps of each length, each length on a node of its own for `budget` seconds."""
    with setup.cluster(len(lengths)) as slurm, ThreadPoolExecutor(len(lengths)) as pool:

        def errors(node: Node, length: float) -> list[float]:
            job, chance = Job(slurm, node), random.Random(length)
            # Spread over the whole budget, so that steps meet every phase of a plugin's polling.
            count = max(1, min(20, int(budget / (length + 0.5))))
            steps = []
            for _ in range(count):
                time.sleep(chance.uniform(0, 2) * max(budget / count - length, 0.25))
                steps.append(job.run(length, STEP_WATTS - IDLE_WATTS))
            return [(step.charge() or 0) / step.truth() - 1 for step in steps]

        return dict(zip(lengths, pool.map(errors, slurm.nodes, lengths), strict=True))


class Overhead(NamedTuple):
    """Beyond the same step with no plugin."""

    milliseconds: float
    #: Half the width of the 95% confidence interval of that median.
    uncertainty: float
    private_kib: float


def step_overhead(setups: Sequence[Setup], rounds: int) -> dict[Setup, Overhead]:
    """Runs one step under each setup in turn, so that a change in the machine's load meets them all."""
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        everyone = (NO_PLUGIN, *setups)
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
        added = sorted(1000 * (ours - bare) for ours, bare in zip(seconds[setup], seconds[NO_PLUGIN], strict=True))
        rank = max(int(rounds / 2 - 0.98 * rounds**0.5), 0)  # the order statistics that enclose a median
        return Overhead(
            statistics.median(added), (added[-1 - rank] - added[rank]) / 2, memory[setup] - memory[NO_PLUGIN]
        )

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
