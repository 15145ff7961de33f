"""Runs a few jobs in real Slurm on a simulated node, and shows what they were charged beside what they used."""

import signal
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial

from .bmc import WINDOW
from .jobs import HOLD, Job, Step, charges
from .node import FANS, OVERHEAD, Node
from .slurm import Cluster, cluster, wait_for
from .work import LIGHT, TRAINING, Work

_ROW = "{:<4} {:<40} {:>11}  {:>9} {:>7}  {:>13}"
_RECORDS = "/var/spool/energy"
_RATES = "--carbon-intensity 250 --price 0.30"
_ACCOUNT = "physics"
_BUDGETS = "/etc/slurm/budgets.csv"
_GPU_TRAINING = Work(350, gpu=0)


def _error_of_the_bmc_alone(node: Node, step: Step) -> float:
    """If the step were charged the BMC's watts, as they were shown while it ran."""
    began, ended = node.marks[step.label]
    mean = sum(node.bmc.watts(began + (ended - began) * part / 100) for part in range(100)) / 100
    return mean * (ended - began) / step.truth() - 1


def _job(slurm: Cluster, works: Mapping[str, Callable[[Job], Step]]) -> tuple[str, bool]:
    """Runs a job with one step right after the other, and prints their rows. Returns its id, and if all are right."""
    (node,) = slurm.nodes
    job = Job(slurm, options=f"--exclusive --job-name=demo --account={_ACCOUNT}")
    steps = {what: work(job) for what, work in works.items()}
    charged = job.charges(steps.values())
    slurm.run(f"scancel {job.id}")
    charges(slurm, job.id, "extern", "demo")  # waits for the job's total, which the report needs
    for what, step in steps.items():
        joules, truth = charged[step.label] or 0, step.truth()
        errors = f"{joules / truth - 1:+.1%}", f"{_error_of_the_bmc_alone(node, step):+.0%}"
        print(_ROW.format(job.id, what, f"{truth:.0f} J", f"{joules} J", *errors), flush=True)
    return job.id, all(step.bounds(unseen=OVERHEAD + FANS).admit(charged[step.label]) for step in steps.values())


def _do(work: Work, seconds: float) -> Callable[[Job], Step]:
    return partial(Job.do, work=work, seconds=seconds)


def _train_while_slurmd_is_killed(job: Job) -> Step:
    step = Step(job, HOLD, 0, work=TRAINING)
    step.await_tasks()
    time.sleep(3)
    job.cluster.stop_slurmd(job.nodes[0], "KILL")
    job.cluster.start_slurmd(job.nodes[0])
    time.sleep(3)
    return step.finish()


def _show(slurm: Cluster, command: str) -> None:
    print(f"\n$ {command}\n{slurm.run(command, slurm.nodes[0].name)}", flush=True)


def _show_a_budget(slurm: Cluster) -> None:
    """The jobs so far have used more than the account may."""
    slurm.sandbox.write(_BUDGETS, f"account,kwh,since,until\n{_ACCOUNT},0.005,{time.strftime('%Y')}-01-01,\n")
    _show(slurm, f"cat {_BUDGETS}")
    _show(slurm, f"sjoule budget --file {_BUDGETS} --enforce")
    wait_for("slurmctld to know", lambda: "GrpJobs=0(" in slurm.run(f"scontrol show assoc_mgr account={_ACCOUNT}"))
    slurm.run(f"sbatch --account={_ACCOUNT} --job-name=next --output=/dev/null --wrap=true")
    wait_for("the next job to wait", lambda: "AssocGrpJobsLimit" in slurm.run("squeue"), 120)
    _show(slurm, "squeue --Format=JobID:7,Name:7,Account:9,State:9,Reason")
    _show(slurm, "sjoule budget --release")


def main() -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the cluster ends with this process
    node = Node.usual(gpus=2)
    print("Starting munge, MariaDB and Slurm in private namespaces", flush=True)
    records = f"EnergyRecordDir={_RECORDS}"
    started = cluster(node, acct_gather=records, PrologFlags="Contain", AccountingStorageEnforce="limits")
    with started as slurm, node.lagging_fans():
        slurm.run(
            f"mkdir -p {_RECORDS}; sacctmgr -i add account {_ACCOUNT}; sacctmgr -i add user root account={_ACCOUNT}"
        )
        wait_for("the account", lambda: _ACCOUNT in slurm.run("scontrol show assoc_mgr user=root flags=assoc"))
        print(
            f"Slurm {slurm.release} runs sjoule on a simulated node with two GPUs. Its BMC gives only a {WINDOW:.0f} s"
            f" mean of the\nwatts, every {WINDOW:.0f} s. RAPL and the GPUs are quick, but the node draws"
            f" {OVERHEAD:.0%} more than they show,\nand its fans lag behind. sjoule learns that from any work."
            f" A training loop works for\n{TRAINING.duty:.0%} of each {TRAINING.period} s, with noise."
            " This takes about two minutes.\n"
        )
        print(_ROW.format("Job", "Step", "True energy", "In sacct", "Error", "The BMC alone"), flush=True)
        on_gpu = {"60 s of training on one of two GPUs": _do(_GPU_TRAINING, 60)}
        on_cpus = {"20 s of training on the processors": _do(TRAINING, 20)}
        light = {"3 s of light work, right after that": _do(LIGHT, 3)}
        jobs = [
            _job(slurm, {"2 s of training, as the node's first job": _do(TRAINING, 2)}),
            _job(slurm, on_gpu | light),
            _job(slurm, on_cpus | light),
            _job(slurm, {"6 s of training, while slurmd is killed": _train_while_slurmd_is_killed}),
        ]
        gpu_job = jobs[1][0]
        _show(slurm, "sjoule probe")
        _show(slurm, f"sjoule report --by job {_RATES}")
        wait_for("the job's record", lambda: '"uuid"' in slurm.run(f"sjoule job --json {gpu_job}", check=False))
        _show(slurm, f"sjoule job {gpu_job} {_RATES}")
        _show_a_budget(slurm)
    return 0 if all(is_right for _, is_right in jobs) else 1


if __name__ == "__main__":
    sys.exit(main())
