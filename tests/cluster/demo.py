"""Runs a few jobs in real Slurm on a simulated node, and shows what they were charged beside what they used."""

import signal
import sys
import time
from collections.abc import Callable

from .bmc import WINDOW
from .jobs import Job, Step, charges
from .measure import STEADY
from .node import OVERHEAD, Node
from .slurm import Cluster, cluster, wait_for

_ROW = "{:<4} {:<40} {:>11}  {:>9} {:>7}  {:>13}"
_RECORDS = "/var/spool/energy"
_RATES = "--carbon-intensity 250 --price 0.30"


def _error_of_the_bmc_alone(node: Node, step: Step) -> float:
    """If the step were charged the BMC's watts, as they were shown while it ran."""
    began, ended = node.marks[step.label]
    mean = sum(node.bmc.watts(began + (ended - began) * part / 100) for part in range(100)) / 100
    return mean * (ended - began) / step.truth() - 1


def _job(slurm: Cluster, what: str, watts: int, work: Callable[[], None]) -> tuple[str, bool]:
    """Runs a job with one step that lasts while `work` runs, and prints its row. Returns its id, and if it is right."""
    (node,) = slurm.nodes
    job = Job(slurm, options="--exclusive --job-name=demo")
    step = job.start(watts=watts)
    work()
    charged, truth = step.finish().charge() or 0, step.truth()
    slurm.run(f"scancel {job.id}")
    charges(slurm, job.id, "extern", "demo")  # waits for the job's total, which the report needs
    errors = f"{charged / truth - 1:+.1%}", f"{_error_of_the_bmc_alone(node, step):+.0%}"
    print(_ROW.format(job.id, what, f"{truth:.0f} J", f"{charged} J", *errors), flush=True)
    return job.id, step.bounds(unseen=OVERHEAD).admit(charged)


def _show(slurm: Cluster, command: str) -> None:
    print(f"\n$ {command}\n{slurm.run(command, slurm.nodes[0].name)}", flush=True)


def main() -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the cluster ends with this process
    node = Node.usual(gpus=2)
    print("Starting munge, MariaDB and Slurm in private namespaces", flush=True)
    with cluster(node, acct_gather=f"EnergyRecordDir={_RECORDS}", PrologFlags="Contain") as slurm:
        slurm.run(f"mkdir -p {_RECORDS}")
        print(
            f"Slurm {slurm.release} runs sjoule on a simulated node with two GPUs. Its BMC gives only a {WINDOW:.0f} s"
            f" mean of the\nwatts, every {WINDOW:.0f} s. RAPL and the GPUs are quick, but the node draws"
            f" {OVERHEAD:.0%} more than they show.\nsjoule learns that from the first long jobs."
            " This takes about two minutes.\n"
        )

        def wait(seconds: float) -> Callable[[], None]:
            return lambda: time.sleep(seconds)

        def restart_slurmd() -> None:
            time.sleep(3)
            slurm.stop_slurmd(node, "KILL")
            slurm.start_slurmd(node)
            time.sleep(3)

        def use_one_gpu() -> None:
            for _ in range(3):
                time.sleep(2)
                node.load_gpu(0, 300)
                time.sleep(5)
                node.load_gpu(0, -300)

        print(_ROW.format("Job", "Work", "True energy", "In sacct", "Error", "The BMC alone"))
        jobs = [
            _job(slurm, "2 s of work, as the node's first job", 500, wait(2)),
            _job(slurm, f"{STEADY} s of sleep", 0, wait(STEADY)),
            _job(slurm, f"{STEADY} s of work", 700, wait(STEADY)),
            _job(slurm, "2 s of sleep, right after that", 0, wait(2)),
            _job(slurm, "2 s of work again", 500, wait(2)),
            _job(slurm, "6 s of work, while slurmd is killed", 500, restart_slurmd),
            _job(slurm, "21 s on one of its two GPUs", 100, use_one_gpu),
        ]
        gpu_job = jobs[-1][0]
        _show(slurm, "sjoule probe")
        _show(slurm, f"sjoule report --by job {_RATES}")
        wait_for("the job's record", lambda: '"uuid"' in slurm.run(f"sjoule job --json {gpu_job}", check=False))
        _show(slurm, f"sjoule job {gpu_job} {_RATES}")
    return 0 if all(is_right for _, is_right in jobs) else 1


if __name__ == "__main__":
    sys.exit(main())
