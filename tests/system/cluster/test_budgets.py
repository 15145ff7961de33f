"""Slurm enforces a budget, and a bill has each job once."""

import json

from .jobs import Job, charges
from .node import Node
from .slurm import Cluster, cluster, wait_for

_ENFORCE = "sjoule budget --enforce --file /etc/budgets.csv"


def _state(slurm: Cluster, job: str) -> str:
    return slurm.run(f"squeue --noheader --jobs={job} --format='%t %r'")


def test_a_spent_budget_holds_new_jobs_until_it_is_raised() -> None:
    with cluster(Node(), PrologFlags="Contain", AccountingStorageEnforce="limits") as slurm:
        slurm.run(
            "sacctmgr -i add account physics GrpJobs=7; sacctmgr -i add account astro parent=physics;"
            "sacctmgr -i add user root account=astro"
        )
        submit = "sbatch --parsable --account=astro --ntasks=1 --mem=10 --output=/dev/null"
        spender = wait_for(
            "the account", lambda: slurm.run(f"{submit} -J spend --wrap='sleep 1' 2>/dev/null", check=False)
        )
        charges(slurm, spender, "extern", "spend")
        running = slurm.run(f"{submit} --wrap='sleep 1000'")
        wait_for("a job to run", lambda: _state(slurm, running).startswith("R "))

        slurm.sandbox.write("/etc/budgets.csv", "physics,0.000001,2020-01-01,\n")
        slurm.run(f"{_ENFORCE} & {_ENFORCE} && wait $!")
        wait_for("slurmctld to know", lambda: "GrpJobs=0(" in slurm.run("scontrol show assoc_mgr account=physics"))
        held = slurm.run(f"{submit} --wrap='sleep 1000'")
        wait_for("the next job to wait", lambda: _state(slurm, held) == "PD AssocGrpJobsLimit", 120)
        assert _state(slurm, running).startswith("R ")
        assert "because its budget is spent" in slurm.run("sjoule budget --file /etc/budgets.csv")

        slurm.sandbox.write("/etc/budgets.csv", "physics,100,2020-01-01,\n")
        slurm.run(_ENFORCE)
        assert slurm.run("sacctmgr -nP show association account=physics format=GrpJobs") == "7"
        wait_for("the held job to run", lambda: _state(slurm, held).startswith("R "), 120)


def test_a_job_that_gives_up_a_node_is_billed_once() -> None:
    with cluster(kept := Node("kept"), Node("left"), PrologFlags="Contain") as slurm:
        job = Job(slurm, options="--exclusive --job-name=shrinks")
        job.run(2)
        slurm.run(f"cd /tmp; scontrol update JobId={job.id} NodeList={kept.name}")
        job.nodes = (kept,)
        job.run(2)
        slurm.run(f"scancel {job.id}")
        rows = f"sacct --noheader --parsable2 --duplicates --jobs={job.id} --format=State,ConsumedEnergyRaw"
        wait_for("the job to end", lambda: "CANCELLED" in (shown := slurm.run(rows)) and "RUNNING" not in shown)

        def agreed() -> bool:
            total = json.loads(slurm.run("sjoule report --json 2>/dev/null"))["total"]
            receipt = slurm.run(f"sjoule job --json {job.id} 2>/dev/null", check=False) or "{}"
            return bool((total["jobs"], total["joules"]) == (1, json.loads(receipt).get("joules")))

        wait_for("a bill with one job, as on its receipt", agreed)
        assert "RESIZING" in slurm.run(rows)
        # By this, a bill knows that a row at the start of its period may have earlier ones.
        submit, start = slurm.run(f"sacct -nPXD -j {job.id} -o Submit,Start").split()[-1].split("|")
        assert submit == start
