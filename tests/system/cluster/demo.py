"""Runs a few jobs in real Slurm on a simulated node, and shows what they were charged beside what they used."""

import signal
import sys
import time
from typing import NamedTuple

from .bmc import WINDOW
from .gpu import DEFAULT_LIMIT, SETTINGS
from .jobs import charges, span_bounds
from .node import FANS, OVERHEAD, Node
from .records import whole_receipt
from .slurm import SPANK_LINE, Cluster, cluster, wait_for
from .work import LIGHT, TRAINING, Work

_ROW = "{:<4} {:<40} {:>11}  {:>9} {:>7}  {:>13}"
_RECORDS = "/var/spool/energy"
_RATES = "--carbon-intensity 250 --price 0.30"
_ACCOUNT = "physics"
_BUDGETS = "/etc/slurm/budgets.csv"
_GPU_TRAINING = Work(350, gpu=0)
#: Slurm may begin a step this many seconds before its task, and end it as long after.
_LAUNCH = 0.25


class Part(NamedTuple):
    """A phase of a job, with one step."""

    name: str
    what: str
    work: Work
    seconds: float


def _error_of_the_bmc_alone(node: Node, began: float, ended: float) -> float:
    """If a step were charged the BMC's watts, as they were shown while it ran."""
    mean = sum(node.bmc.watts(began + (ended - began) * part / 100) for part in range(100)) / 100
    return mean * (ended - began) / node.power.between(began, ended) - 1


def _job(slurm: Cluster, *parts: Part, kills_slurmd: bool = False) -> tuple[str, bool]:
    """Runs a batch job, and prints the rows of its steps. Returns its id, and if all are right."""
    (node,) = slurm.nodes
    script = "#!/bin/sh\n"
    for name, _, work, seconds in parts:
        node.marks.pop(name, None)
        node.work[name] = work
        script += f"sjoule mark {name}\nsrun --ntasks=1 --job-name={name} load {name} 0 sleep {seconds}\n"
    slurm.sandbox.write("/tmp/demo.sh", script)
    options = f"--exclusive --gres=gpu:{node.gpu_count} --job-name=demo --account={_ACCOUNT} --output=/dev/null"
    job = slurm.run(f"sbatch --parsable {options} /tmp/demo.sh")
    if kills_slurmd:
        wait_for("the step", lambda: parts[0].name in node.marks)
        time.sleep(2)
        slurm.stop_slurmd(node, "KILL")
        slurm.start_slurmd(node)
    wait_for("the job to end", lambda: not slurm.run(f"squeue --noheader --jobs={job}"), 180)
    charged, are_right = charges(slurm, job, *(part.name for part in parts), "extern", "demo"), True
    for name, what, *_ in parts:
        began, ended = node.marks[name]
        joules, truth = charged[name] or 0, node.power.between(began, ended)
        errors = f"{joules / truth - 1:+.1%}", f"{_error_of_the_bmc_alone(node, began, ended):+.0%}"
        print(_ROW.format(job, what, f"{truth:.0f} J", f"{joules} J", *errors), flush=True)
        bounds = span_bounds(node, (began - _LAUNCH, ended + _LAUNCH), [began, ended])
        are_right &= bounds.widened(OVERHEAD + FANS).admit(joules)
    return job, are_right


def _show(slurm: Cluster, command: str) -> str:
    output = slurm.run(command, slurm.nodes[0].name)
    print(f"\n$ {command}\n{output}", flush=True)
    return output


def _show_a_limit(slurm: Cluster) -> None:
    """Runs the same work without a limit and with one. As in published traces, 70% of the power is 6% slower."""
    (node,) = slurm.nodes
    node.work["steady"] = Work(DEFAULT_LIMIT, duty=1.0, gpu=0)
    seconds = f"python3 -c 'print(15 * ({DEFAULT_LIMIT}e3 / int(input())) ** 0.16)' <{SETTINGS}/gpu0/limit_milliwatts"
    slurm.sandbox.write("/tmp/train.sh", f"#!/bin/sh\n#SBATCH -o /dev/null\nload steady 0 sleep $({seconds})\n")
    jobs = []
    for options in ("-J unlimited", "-J limited --gpu-power-limit=280"):
        jobs.append(_show(slurm, f"sbatch -A {_ACCOUNT} --gres=gpu:1 {options} train.sh").split()[-1])
        whole_receipt(slurm, jobs[-1], "COMPLETED")
    _show(slurm, f"sjoule job {' '.join(jobs)}")
    _show(slurm, f"grep -o 'sjoule: /dev.*' /var/log/slurmd.{node.name}.log")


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
    settings = f"EnergyRecordDir={_RECORDS}\nEnergyGPULimits=yes"
    started = cluster(
        node, acct_gather=settings, files=SPANK_LINE, PrologFlags="Contain", AccountingStorageEnforce="limits"
    )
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
            " This takes about three minutes.\n"
        )
        print(_ROW.format("Job", "Step", "True energy", "In sacct", "Error", "The BMC alone"), flush=True)
        load = Part("load", "6 s of loading data", Work(150, duty=1.0), 6)
        on_gpu = Part("train", "55 s of training on one of two GPUs", _GPU_TRAINING, 55)
        light = Part("save", "3 s of light work, right after that", LIGHT, 3)
        jobs = [
            _job(slurm, Part("train", "2 s of training, as the node's first job", TRAINING, 2)),
            _job(slurm, load, on_gpu, light),
            _job(slurm, Part("train", "20 s of training on the processors", TRAINING, 20), light),
            _job(slurm, Part("train", "6 s of training, while slurmd is killed", TRAINING, 6), kills_slurmd=True),
        ]
        gpu_job = jobs[1][0]
        _show(slurm, "sjoule probe")
        _show(slurm, f"sjoule report --by job {_RATES}")
        whole_receipt(slurm, gpu_job, "COMPLETED")
        _show(slurm, f"sjoule job {gpu_job} {_RATES}")
        _show(slurm, f"sjoule job {gpu_job} --cite --carbon-intensity 250 --pue 1.2 | fold -s")
        _show_a_limit(slurm)
        _show_a_budget(slurm)
    return 0 if all(is_right for _, is_right in jobs) else 1


if __name__ == "__main__":
    sys.exit(main())
