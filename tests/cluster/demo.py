"""Runs a few jobs in real Slurm on a simulated node, and shows what they were charged beside what they used."""

import signal
import sys
import time
from collections.abc import Callable

from .bmc import WRAP
from .jobs import Job, charges
from .node import IDLE_WATTS, Node
from .slurm import Cluster, cluster

_ROW = "{:<5} {:<38} {:>14}  {:>11}  {:>6}"


def _job(
    slurm: Cluster, name: str, watts: int, seconds: int, trial: str, midway: Callable[[], None] | None = None
) -> bool:
    """Prints the row of a job with one step. True if its energy is right."""
    job = Job(slurm, options=f"--exclusive --job-name={name}")
    step = job.start(watts=watts - IDLE_WATTS)
    time.sleep(seconds / 2)
    if midway:
        midway()
    time.sleep(seconds / 2)
    charged, truth = step.finish().charge() or 0, step.truth()
    slurm.run(f"scancel {job.id}")
    charges(slurm, job.id, "extern", name)  # waits for the job's total, which the report needs
    what = f"{watts} W for {seconds} s{trial}"
    print(_ROW.format(f"{job.id}.0", what, f"{charged} J", f"{truth:.0f} J", f"{charged / truth - 1:+.1%}"), flush=True)
    return step.bounds().admit(charged)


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

        def restart() -> None:
            slurm.stop_slurmd(node, "KILL")
            slurm.start_slurmd(node)

        print(_ROW.format("Step", "Work", "ConsumedEnergy", "True energy", "Error"))
        right = [
            _job(slurm, "wrap", 700, 4, ", across a counter's wrap"),
            _job(slurm, "short", 450, 2, ""),
            _job(slurm, "reconfigure", 900, 4, ", across a reconfigure", slurm.reconfigure),
            _job(slurm, "restart", 600, 4, ", across a killed slurmd", restart),
        ]
        for command in ("sjoule probe", "sjoule doctor", "sjoule report --by job --carbon-intensity 250 --price 0.30"):
            print(f"\n$ {command}\n{slurm.run(command, node.name)}", flush=True)
    return 0 if all(right) else 1


if __name__ == "__main__":
    sys.exit(main())
