"""The records that slurmds write into one folder, and the receipts that `sjoule job` makes of them."""

import itertools
import json
import re
import time
from typing import Any

from .bmc import Kind
from .jobs import Job, charges, span_bounds
from .node import Node
from .records import FOLDER, record_lines, recording, whole_receipt
from .slurm import Cluster, cluster, wait_for


def _in_sacct(slurm: Cluster, job: str, runs: int = 1) -> int:
    """The sum of the job's extern steps, once each has its energy."""

    def each_run() -> list[int] | None:
        rows = slurm.run(f"sacct -nP --duplicates --format=JobName,ConsumedEnergyRaw --jobs={job}").splitlines()
        joules = [int(row.split("|")[1] or 0) for row in rows if row.startswith("extern|")]
        return joules if len(joules) == runs and all(joules) else None

    return sum(wait_for(f"the energy of job {job} in sacct", each_run))


def _assert_agrees(slurm: Cluster, receipt: dict[str, Any]) -> int:
    """Requires that the receipt and the job's records agree with sacct, and returns the records' joules."""
    in_sacct = _in_sacct(slurm, receipt["job"], receipt["runs"])
    jobs = slurm.run(f"sacct -nXP --format=JobIDRaw --jobs={receipt['job']}").split()
    lines = record_lines(slurm)
    recorded: int = sum(entry["joules"] for line in lines for entry in line["jobs"] if str(entry["job"]) in jobs)
    # A job leaves a node a moment after Slurm has taken its extern step's last figure.
    moment = 0.5 * receipt["peak_watts"] * receipt["runs"]
    assert receipt["complete"] and max(abs(joules - in_sacct) for joules in (receipt["joules"], recorded)) <= moment, (
        f"sacct has {in_sacct} J, and the records {recorded} J: {receipt}"
    )
    return recorded


def test_records_of_four_slurmds_add_up_to_the_jobs_figure() -> None:
    nodes = [Node(f"n{number}") for number in range(1, 5)]
    for number, node in enumerate(nodes):
        node.power.add(500 * 2**number)
    with recording(*nodes) as slurm:
        began = time.monotonic()
        job = Job(slurm)
        step = job.run(4)
        slurm.run(f"scancel {job.id}")
        receipt = whole_receipt(slurm, job.id, "CANCELLED")
        in_records = _assert_agrees(slurm, receipt)
        for node, recorded in zip(nodes, receipt["nodes"], strict=True):
            bounds = span_bounds(node, (began, time.monotonic()), node.marks[step.label])
            assert recorded["name"] == node.name and bounds.admit(recorded["joules"]), f"{recorded} for {bounds}"

        overview = json.loads(slurm.run("sjoule nodes --json"))
        assert [(node["name"], node["status"]) for node in overview["nodes"]] == [(node.name, "ok") for node in nodes]
        allocated = overview["total"]["joules"] - overview["total"]["unallocated_joules"]
        assert abs(allocated - in_records) <= 4 * len(nodes), f"{overview} for {in_records} J"


def test_records_of_an_array_and_of_a_heterogeneous_job_add_up() -> None:
    with recording(Node("n1"), Node("n2")) as slurm:
        script = "load task 300 sleep 2; sjoule job --json >/tmp/task$SLURM_ARRAY_TASK_ID"
        array = slurm.run(f"sbatch --parsable --exclusive --array=0-1 --output=/dev/null --wrap='{script}'")
        whole = whole_receipt(slurm, array, "COMPLETED", runs=2)
        _assert_agrees(slurm, whole)
        tasks = [whole_receipt(slurm, f"{array}_{task}", "COMPLETED") for task in range(2)]
        assert sum(task["joules"] for task in tasks) == whole["joules"]
        assert [task["id"] for task in whole_receipt(slurm, f"{array}_[1-5]", "COMPLETED")["tasks"]] == [f"{array}_1"]
        for number, task in enumerate(tasks):
            live = json.loads(slurm.run(f"cat /tmp/task{number}"))
            assert live["job"] == task["job"] and 900 <= live["joules"] <= task["joules"] + 1, f"{live} before {task}"

        slurm.run("salloc --job-name=both --exclusive -N1 : --exclusive -N1 srun sleep 2 : sleep 2")
        both = wait_for("its ID", lambda: slurm.run("sacct -nXP --name=both --format=JobID").partition("+")[0])
        receipt = whole_receipt(slurm, both, "COMPLETED", runs=2)
        _assert_agrees(slurm, receipt)
        assert [len(found["nodes"]) for found in (receipt, whole_receipt(slurm, f"{both}+1", "COMPLETED"))] == [2, 1]


def test_records_of_a_requeued_job_hold_both_runs() -> None:
    with recording(node := Node()) as slurm:
        work = "load run${SLURM_RESTART_COUNT:-0} 500 sleep 2; sjoule job --json >/tmp/live"
        script = f'{work}; [ -n "$SLURM_RESTART_COUNT" ] || sleep 600'
        job = slurm.run(f"sbatch --parsable --requeue --exclusive --output=/dev/null --wrap='{script}'")
        wait_for("the first run's work", lambda: len(node.marks.get("run0", [])) == 2)
        slurm.run(f"scontrol requeue {job}")
        wait_for("the job to wait", lambda: slurm.run(f"squeue -h -j {job} -o %T") == "PENDING")
        time.sleep(3)  # Slurm starts no extern step for a run that begins in the second in which the last ended
        slurm.run(f"scontrol update JobId={job} StartTime=now")
        receipt = whole_receipt(slurm, job, "COMPLETED", runs=2)
        _assert_agrees(slurm, receipt)
        assert receipt["joules"] >= 0.95 * sum(node.power.between(*node.marks[run]) for run in ("run0", "run1"))
        live = json.loads(slurm.run("cat /tmp/live"))
        assert node.power.between(*node.marks["run1"]) < live["joules"] <= receipt["joules"] + 2, (
            f"{live} for {receipt}"
        )


def test_jobs_that_end_beside_another_share_lines_and_survive_a_crash_of_slurmd() -> None:
    with recording(node := Node()) as slurm:
        running = Job(slurm, options="--ntasks=1 --mem=100")
        ending: list[Job] = []

        def ends_in_records() -> list[str]:
            return [str(entry["job"]) for line in record_lines(slurm) for entry in line["jobs"] if entry["ended"]]

        def stored_jobs() -> set[str]:
            return set(re.findall(r'slurm_job="(\d+)"', slurm.run("sjoule metrics", node.name)))

        def crash_after_two_ends() -> bool:
            """Whether an end waited at the crash. On a busy machine, its line may come first."""
            jobs = [Job(slurm, options="--ntasks=1 --mem=100") for _ in range(2)]
            ending.extend(jobs)
            for job in jobs:
                job.run(0.2)
            for job in jobs:
                slurm.run(f"scancel {job.id}")
            for job in jobs:
                _in_sacct(slurm, job.id)
            wait_for("the ledger to have the ends", lambda: stored_jobs() == {running.id})
            slurm.stop_slurmd(node, "KILL")
            has_waited = len(ends_in_records()) < len(ending)
            slurm.start_slurmd(node)
            for job in jobs:
                _assert_agrees(slurm, whole_receipt(slurm, job.id, "CANCELLED"))
            return has_waited

        wait_for("a crash while an end waits", crash_after_two_ends, seconds=300)

        lines, ended = record_lines(slurm), ends_in_records()
        assert sorted(ended) == sorted(job.id for job in ending), lines
        assert all(one["end"] == next["start"] for one, next in itertools.pairwise(lines)), lines
        is_at_a_quarter = [abs((line["end"] + 450) % 900 - 450) < 1 for line in lines]
        lengths = [line["end"] - line["start"] for line in lines]
        assert all(length > 9.99 or is_cut for length, is_cut in zip(lengths, is_at_a_quarter, strict=True)), lines


def test_records_of_a_suspended_job_leave_out_the_pause() -> None:
    with recording(node := Node()) as slurm:
        began = time.monotonic()
        job = Job(slurm)
        step = job.start()
        slurm.run(f"scontrol suspend {job.id}")
        time.sleep(4)  # Slurm gives the tasks two seconds to stop
        paused = time.monotonic()
        time.sleep(4)
        pause = node.power.between(paused, time.monotonic())
        slurm.run(f"scontrol resume {job.id}")
        step.finish()
        slurm.run(f"scancel {job.id}")
        charges(slurm, job.id, "extern")
        receipt = whole_receipt(slurm, job.id, "CANCELLED")
        _assert_agrees(slurm, receipt)
        assert receipt["joules"] <= node.power.between(began, time.monotonic()) - pause
        assert any(point["watts"] == 0 for point in receipt["timeline"]), receipt


def test_the_record_of_a_job_that_ends_without_slurmd_stops_there_while_another_reads_on() -> None:
    with cluster(node := Node(kind=Kind.DCMI), acct_gather=f"EnergyRecordDir={FOLDER}") as slurm:
        slurm.run(f"mkdir -p {FOLDER}")
        ending, running = (Job(slurm, options="--ntasks=1 --mem=100").start(watts=0) for _ in range(2))

        def await_requests(count: int) -> None:
            enough = len(node.bmc.requests) + count
            wait_for("readings", lambda: len(node.bmc.requests) >= enough)

        await_requests(3)
        slurm.stop_slurmd(node, "KILL")
        ending.release()
        wait_for("the task to end", lambda: len(node.marks[ending.label]) == 2)
        await_requests(15)
        slurm.start_slurmd(node)
        running.finish()

        def recorded() -> int | None:
            found = json.loads(slurm.run(f"sjoule job --json {ending.job.id} 2>/dev/null || echo null"))
            return found["nodes"][0]["joules"] if found and found["nodes"] else None

        ending.finish()
        slurm.run(f"scancel {ending.job.id}")
        marks = node.marks[ending.label]
        bounds = span_bounds(node, (ending.launched, marks[-1]), marks, resolution=2)
        assert bounds.admit(joules := wait_for("its record", recorded)), f"the record has {joules} J, not {bounds}"
