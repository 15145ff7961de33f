"""Phases and `sjoule run` in the jobs of an ordinary user, with the manual's own examples."""

import json
import re
import time
from pathlib import Path

from .jobs import Job, Step, span_bounds
from .node import IDLE_WATTS, Node
from .records import record_lines, recording, whole_receipt
from .slurm import Cluster, wait_for

_MANUAL = Path(__file__).parents[3] / "docs/phases.md"
_AS_USER = "setpriv --reuid=65534 --regid=65534 --clear-groups"
#: Prints one line once it floods the sampler with marks, and with connections that say nothing.
_FLOOD = """
import itertools, socket
silent = []
for count in itertools.count():
    with socket.socket(socket.AF_UNIX) as sampler:
        sampler.connect("/run/sjoule/n1/marks.sock")
        sampler.sendall(b"mark %d\\n" % (count % 100))
        sampler.recv(99)
    silent = silent[-200:] + [socket.socket(socket.AF_UNIX)]
    silent[-1].connect("/run/sjoule/n1/marks.sock")
    if count == 500:
        print("flooding", flush=True)
"""


def _example(language: str) -> str:
    return str(re.findall(rf"```{language}\n(.*?)```", _MANUAL.read_text(), re.DOTALL)[0])


def _submit(slurm: Cluster, script: str, options: str = "--exclusive") -> str:
    """A batch job of an ordinary user, whose output is /tmp/ID.out."""
    slurm.sandbox.write(file := f"/tmp/script{time.monotonic_ns()}", script, 0o755)
    return slurm.run(f"{_AS_USER} sbatch --parsable --output=/tmp/%j.out {options} {file}")


def test_phases_of_the_manuals_script_span_two_nodes_and_a_crash_of_slurmd() -> None:
    with recording(first := Node("n1"), second := Node("n2")) as slurm:
        programs = {
            "prepare": "load load 100 sleep 2",
            "train": "load train 600 sh -c 'until [ -e /tmp/go ]; do sleep 0.1; done'",
            "save": "load save 300 sleep 2",
        }
        for name, program in programs.items():
            slurm.sandbox.write(f"/tmp/{name}", f"#!/bin/sh\n{program}\n", 0o755)
        began = time.monotonic()
        job = _submit(slurm, _example("sh"))
        wait_for("the training", lambda: all("train" in node.marks for node in (first, second)))
        slurm.stop_slurmd(first, "KILL")
        slurm.start_slurmd(first)
        wait_for("the new sampler", lambda: "not part of a job" in slurm.run("sjoule mark test", first.name))
        time.sleep(2)
        slurm.run("touch /tmp/go")
        found = whole_receipt(slurm, job, "COMPLETED")

        assert [phase["name"] for phase in found["phases"]][-3:] == ["load", "train", "save"], found
        assert sum(phase["joules"] for phase in found["phases"]) == found["joules"], found
        assert any("No marks were made on n2" in note for note in found["notes"]), found
        assert [step["name"] for step in found["steps"]] == ["batch", "extern", "train"], found
        assert json.loads(slurm.run(f"{_AS_USER} sjoule job --last --json 2>/dev/null"))["job"] == job
        assert json.loads(slurm.run(f"sjoule job {job}.0 --json 2>/dev/null"))["joules"] == found["steps"][2]["joules"]
        # The first node's own figures are exact.
        entries = [entry for line in record_lines(slurm) if line["node"] == "n1" for entry in line["jobs"]]
        sums: dict[str, int] = {}
        for phase in (phase for entry in entries for phase in entry.get("phases", [])):
            sums[phase["name"]] = sums.get(phase["name"], 0) + phase["joules"]
        works = [[began], *(first.marks[name] for name in ("load", "train", "save")), [time.monotonic()]]
        for name, before, own, after in zip(("load", "train", "save"), works, works[1:], works[2:], strict=False):
            bounds = span_bounds(first, (before[-1], after[0]), own)
            assert bounds.admit(sums[name]), f"{name} has {sums[name]} J for {bounds}"
        (train,) = (phase["joules"] for phase in found["phases"] if phase["name"] == "train")
        assert train - sums["train"] > 0.7 * second.power.between(*second.marks["train"]), found
        # The script's last line shows the job its own phases, before any record has the last.
        assert re.search(r"^  save .*J$", slurm.run(f"cat /tmp/{job}.out"), re.MULTILINE)


def test_phases_from_python_and_a_measured_command_get_the_jobs_share() -> None:
    with recording(node := Node(), acct_gather=f"EnergyAttribution=share\nEnergyIdleWatts={IDLE_WATTS}") as slurm:
        other = Job(slurm, options="--ntasks=1 --mem=100").start(watts=0)
        stubs = "import time\nload_data = train_one_epoch = evaluate = lambda: time.sleep(1)\nepochs = 2\n"
        slurm.sandbox.write("/tmp/train.py", stubs + _example("python"))
        script = "#!/bin/sh\npython3 /tmp/train.py\nsjoule mark last\nsjoule run --json --output /tmp/run -- sleep 3\n"
        job = _submit(slurm, script, "--ntasks=1 --mem=100")
        found = whole_receipt(slurm, job, "COMPLETED")
        other.finish()

        phases = {phase["name"]: phase for phase in found["phases"]}
        assert list(phases)[-4:] == ["load", "train", "evaluate", "last"] and phases["train"]["seconds"] >= 2, found
        measured = json.loads(slurm.run("cat /tmp/run"))
        assert measured["attribution"] == "share" and measured["joules"] == round(measured["joules"]), measured
        # The two jobs halve the idle node. A counter's tick can move a little of that by their CPU time.
        for part in (phases["train"], phases["evaluate"], measured):
            assert 0.3 < part["joules"] / part["seconds"] / IDLE_WATTS < 0.7, f"{part} in {found}"
        assert not slurm.errors(node)


def test_the_first_marks_of_many_steps_that_start_at_once_are_all_taken() -> None:
    with recording(Node()) as slurm:
        job = Job(slurm)
        steps = [Step(job, f"sjoule mark part{number}", 0) for number in range(20)]
        assert [step.finish().output for step in steps] == [""] * 20
        slurm.run(f"scancel {job.id}")
        names = {phase["name"] for phase in whole_receipt(slurm, job.id, "CANCELLED")["phases"]}
        # A phase that the next mark ends within a millisecond is not listed.
        assert names & {f"part{number}" for number in range(20)}, names


def test_a_user_marks_only_her_own_job_and_her_flood_of_marks_changes_no_step() -> None:
    with recording(node := Node()) as slurm:
        victim = Job(slurm, options="--ntasks=1 --mem=100")
        step = victim.start()
        posing = f"SLURM_JOB_ID={victim.id} {_AS_USER} sjoule mark stolen"
        assert "not part of a job" in slurm.run(posing, node.name)
        slurm.sandbox.write("/tmp/flood.py", _FLOOD)
        job = _submit(slurm, f"#!/bin/sh\nSLURM_JOB_ID={victim.id} nice python3 /tmp/flood.py", "--ntasks=1 --mem=100")
        wait_for("the flood", lambda: "flooding" in slurm.run(f"cat /tmp/{job}.out", check=False))
        began = time.monotonic()
        victim.run(2).check()
        seconds, readings = time.monotonic() - began, sum(at > began for at in node.bmc.requests)
        # Besides the users' ten, there are the periodic readings and those for the step's edges.
        assert readings <= 11 * (seconds + 1) + 4, f"{readings} readings in {seconds:.1f} s"
        step.check()
        slurm.run(f"scancel {job} {victim.id}")

        assert whole_receipt(slurm, victim.id, "CANCELLED")["phases"] == []
        assert len(whole_receipt(slurm, job, "CANCELLED")["phases"]) <= 66
        assert max(len(json.dumps(line)) for line in record_lines(slurm)) < 16_000
