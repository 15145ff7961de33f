"""Jobs and steps that load a node, with what Slurm charged them and what they truly used."""

from __future__ import annotations

import itertools
import re
import threading
import time
from collections.abc import Iterable
from typing import NamedTuple

from .bmc import TICK
from .node import IDLE_WATTS, Node
from .sandbox import Failure
from .slurm import Cluster, wait_for
from .work import Work

#: A step's command that lasts until `Step.finish`.
HOLD = "cat"
#: The same, with a processor kept busy.
SPIN = "sh -c 'while :; do :; done & cat; kill $!'"

#: The longest that Slurm may wait for a reading, and so the latest that a step's first one may be.
_PATIENCE = 0.25
_labels = (f"step{number}" for number in itertools.count(1))
_labels_lock = threading.Lock()


class Bounds(NamedTuple):
    """The joules that a right answer lies between."""

    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.low:.0f} to {self.high:.0f} J"

    @staticmethod
    def total(parts: Iterable[Bounds]) -> Bounds:
        return Bounds(*map(sum, zip(*parts, strict=True)))

    def widened(self, part: float) -> Bounds:
        return Bounds(self.low * (1 - part), self.high * (1 + part))

    def admit(self, joules: int | None) -> bool:
        return joules is not None and self.low <= joules <= self.high


def charges(cluster: Cluster, job_id: str, *names: str) -> dict[str, int | None]:
    """ConsumedEnergyRaw of a job and its steps by name, once the ends of `names` have reached the accounts."""

    def all_ended() -> dict[str, int | None] | None:
        fields = "JobID,JobName,State,TRESUsageInTot,ConsumedEnergyRaw"
        rows = cluster.run(f"sacct --noheader --parsable2 --format={fields} --jobs={job_id}")
        ended = {
            name: int(joules) if joules else None
            for number, name, state, usage, joules in (row.split("|") for row in rows.splitlines())
            # sacct shows a step as ended once its job is, which may be before the step's usage has come.
            if state not in ("PENDING", "RUNNING") and (usage or number == job_id)
        }
        return ended if ended.keys() >= set(names) else None

    return wait_for(f"{names[-1]} in sacct", all_ended)


class Job:
    """An allocation, by default of all of the cluster's nodes, whole."""

    def __init__(self, cluster: Cluster, *nodes: Node, options: str = "--exclusive") -> None:
        self.cluster, self.nodes = cluster, nodes or cluster.nodes
        names = ",".join(node.name for node in self.nodes)
        granted = cluster.run(f"salloc --no-shell --nodelist={names} --nodes={len(self.nodes)} {options}")
        self.id: str = re.findall(r"Granted job allocation (\d+)", granted)[0]

    def start(self, command: str = HOLD, watts: float = 800, options: str = "") -> Step:
        """Starts a step, and returns once its task runs on every node."""
        step = Step(self, command, watts, options)
        step.await_tasks()
        return step

    def run(self, seconds: float, watts: float = 800, options: str = "") -> Step:
        return Step(self, f"sleep {seconds}", watts, options).finish()

    def do(self, work: Work, seconds: float) -> Step:
        return Step(self, f"sleep {seconds}", 0, work=work).finish()

    def charges(self, steps: Iterable[Step]) -> dict[str, int | None]:
        return charges(self.cluster, self.id, *(step.label for step in steps))


class Step:
    """One srun, whose task on each node draws `watts`, and does `work`, while `command` runs."""

    def __init__(self, job: Job, command: str, watts: float, options: str = "", work: Work | None = None) -> None:
        self.job = job
        with _labels_lock:
            self.label = next(_labels)
        if work:
            for node in job.nodes:
                node.work[self.label] = work
        srun = f"srun --jobid={job.id} --job-name={self.label} --ntasks={len(job.nodes)} --overlap {options}"
        self.launched = time.monotonic()
        self._process = job.cluster.sandbox.spawn(f"exec {srun} load {self.label} {watts} {command}")
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def _watch(self) -> None:
        assert self._process.stdout
        with self._process.stdout as output:
            self.output = output.read()
        self._process.wait()
        self.returned = time.monotonic()

    def await_tasks(self) -> None:
        wait_for(f"{self.label} to start", lambda: all(self.label in node.marks for node in self.job.nodes), 120)

    def release(self) -> None:
        """Lets a task that holds or spins end."""
        assert self._process.stdin
        self._process.stdin.close()

    def finish(self, *, check: bool = True) -> Step:
        self.release()
        self._watcher.join(180)
        if self._watcher.is_alive():
            raise Failure(f"{self.label} does not end")
        if check and self._process.returncode:
            raise Failure(f"{self.label} ended with status {self._process.returncode}:\n{self.output}")
        return self

    def charge(self) -> int | None:
        return self.job.charges([self])[self.label]

    def truth(self) -> float:
        """The joules that its nodes used while its tasks ran."""
        return sum(node.power.between(*node.marks[self.label]) for node in self.job.nodes)

    def bounds(self, *nodes: Node, resolution: float = TICK, unseen: float = 0.0) -> Bounds:
        """For a finished step, on `nodes` or all of its own, whose meters move every `resolution` seconds.

        The figure may be off by the `unseen` part of the power, which no quick meter shows.
        """
        span = self.launched, self.returned
        return Bounds.total(
            span_bounds(node, span, node.marks[self.label], resolution) for node in nodes or self.job.nodes
        ).widened(unseen)

    def check(self, *nodes: Node, resolution: float = TICK, unseen: float = 0.0) -> None:
        """Finishes the step, and requires that sacct charges it the energy of its nodes."""
        bounds, charged = self.finish().bounds(*nodes, resolution=resolution, unseen=unseen), self.charge()
        assert bounds.admit(charged), f"sacct has {charged} J for {self.label}, which used {bounds}"


def check_shares(sleeping: Step, busy: Step, watts: float) -> None:
    """Finishes two jobs' steps on one node, of which `busy` began last and drew `watts`, and checks their shares."""
    (node,) = busy.job.nodes
    charged = {step: step.finish().charge() or 0 for step in (busy, sleeping)}
    whole = span_bounds(node, (sleeping.launched, sleeping.returned), node.marks[sleeping.label])
    assert whole.admit(sum(charged.values())), f"the shares are {list(charged.values())} J of {whole}"
    began, ended = node.marks[busy.label]
    seconds = ended - began - 1  # less the one-second intervals at its ends
    for step, fair in ((busy, (watts + IDLE_WATTS / 2) * seconds), (sleeping, IDLE_WATTS / 2 * seconds)):
        assert charged[step] >= fair, f"{step.label} has {charged[step]} J, and not {fair:.0f}"


def span_bounds(node: Node, outer: tuple[float, float], marks: list[float], resolution: float = TICK) -> Bounds:
    """Bounds from measured times alone, so that they hold on a loaded machine too.

    What was measured began and ended somewhere between the `outer` times and the first and last of `marks`.
    """
    began, ended = marks[0], marks[-1]
    first_reading = next((at for at in node.bmc.requests if at >= outer[0]), began)
    began = min(max(began, first_reading), began + _PATIENCE, ended)
    edges = 2 * resolution * node.power.peak(*outer) + 1  # and one joule of rounding
    return Bounds(max(node.power.between(began, ended) - edges, 1), node.power.between(*outer) + edges)
