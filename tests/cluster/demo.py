"""Runs a few jobs in real Slurm on a simulated node, and shows what they were charged beside what they used."""

import signal
import sys
import time
from collections.abc import Callable

from .bmc import WRAP
from .jobs import Job, Step
from .node import IDLE_WATTS, Node
from .slurm import Cluster, cluster

_ROW = "{:<46} {:>14} {:>12} {:>8}"


def _show(what: str, step: Step) -> bool:
    charged, truth = step.finish().charge() or 0, step.truth()
    print(_ROW.format(what, f"{charged} J", f"{truth:.0f} J", f"{charged / truth - 1:+.1%}"), flush=True)
    return step.bounds().admit(charged)


def _in_own_job(slurm: Cluster, what: str, watts: float, meanwhile: Callable[[], object]) -> bool:
    job = Job(slurm)
    step = job.start(watts=watts - IDLE_WATTS)
    meanwhile()
    right = _show(f"{watts} W, {what}", step)
    slurm.run(f"scancel {job.id}")
    return right


def main() -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the cluster ends with this process
    node = Node()
    # The counter wraps during the first job: it stands still until then.
    node.bmc.set_counter(WRAP - 1000)
    node.power.add(-IDLE_WATTS)
    print("Starting munge, MariaDB and Slurm in private namespaces", flush=True)
    with cluster(node, PrologFlags="Contain") as slurm:
        node.power.add(IDLE_WATTS)
        print(f"Slurm {slurm.release} runs sjoule on a simulated Lenovo node that idles at {IDLE_WATTS} W.\n")

        def halfway(action: Callable[[], object]) -> Callable[[], object]:
            return lambda: (time.sleep(2), action(), time.sleep(2))  # type: ignore[func-returns-value]

        def restart() -> None:
            slurm.stop_slurmd(node, "KILL")
            slurm.start_slurmd(node)

        print(_ROW.format("Step", "ConsumedEnergy", "True energy", "Error"))
        right = [
            _in_own_job(slurm, "4 s, while the BMC's counter wraps", 700, lambda: time.sleep(4)),
            _in_own_job(slurm, "2 s", 450, lambda: time.sleep(2)),
            _in_own_job(slurm, "4 s, across `scontrol reconfigure`", 900, halfway(slurm.reconfigure)),
            _in_own_job(slurm, "4 s, across a killed slurmd", 600, halfway(restart)),
        ]
        for command in ("sjoule probe", "sjoule doctor", "sjoule report --carbon-intensity 250 --price 0.30"):
            print(f"\n$ {command}\n{slurm.run(command, node.name)}", flush=True)
    return 0 if all(right) else 1


if __name__ == "__main__":
    sys.exit(main())
