"""A job's limit on the power of its GPUs holds while it runs, and is put back however it ends."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .gpu import DEFAULT_LIMIT, LEAST_LIMIT, SETTINGS
from .jobs import Job
from .node import Node
from .records import FOLDER, whole_receipt
from .slurm import SPANK_LINE, Cluster, cluster, wait_for

#: The site's own limit of the first GPU, which is not the driver's default.
OWN = 350
ON = "EnergyGPULimits=yes"
SHOW = f"cat {SETTINGS}/gpu0/limit_milliwatts"
USER = "setpriv --reuid=nobody --regid=nogroup --clear-groups"


@contextmanager
def _limiting(node: Node, acct_gather: str = ON, gres: str = "", **slurm_conf: Any) -> Iterator[Cluster]:
    files = SPANK_LINE | ({"gres.conf": gres} if gres else {})
    settings = f"EnergyRecordDir={FOLDER}\n{acct_gather}"
    slurm_conf |= {"PrologFlags": "Contain", "SelectTypeParameters": "CR_CPU"}
    with cluster(node, acct_gather=settings, files=files, **slurm_conf) as slurm:
        slurm.run(f"mkdir -p {FOLDER}; chmod 1777 /tmp")
        slurm.run(f"chmod -R a+rX {SETTINGS}", node.name)
        node.gpus[0].limit = OWN
        yield slurm


def _start(slurm: Cluster, options: str = "--gres=gpu:1 --gpu-power-limit=250") -> str:
    """Returns a batch job's id once its script runs."""
    job = slurm.run(f"sbatch --parsable --output=/tmp/%j.out {options} --wrap '{SHOW}; echo; echo runs; sleep 600'")
    wait_for(f"job {job}", lambda: "runs" in _output(slurm, job))
    return job


def _output(slurm: Cluster, job: str) -> str:
    return slurm.run(f"cat /tmp/{job}.out", check=False)


def _await_end(slurm: Cluster) -> None:
    """Returns when the last epilog has ended."""
    wait_for("the jobs to end", lambda: not slurm.run("squeue --noheader --states=RUNNING,SUSPENDED,COMPLETING"))


def _await_limit(node: Node, watts: int) -> None:
    wait_for(f"a limit of {watts} W", lambda: node.gpus[0].limit == watts)


def _findings(slurm: Cluster) -> list[str]:
    report = json.loads(slurm.run("sjoule doctor --local --json", slurm.nodes[0].name, check=False))
    return [finding["check"] for finding in report["findings"] if re.match("gpu-limit|plugstack", finding["check"])]


def test_a_limit_outlasts_a_suspension_and_is_back_after_a_cancel_a_time_limit_and_a_requeue() -> None:
    with _limiting(node := Node(gpus=2)) as slurm:
        job = _start(slurm)
        assert _output(slurm, job).split() == ["250000", "runs"]
        slurm.run(f"scontrol suspend {job}; scontrol resume {job}")
        wait_for("the metric", lambda: 'limit_watts{gpu="gpu0"} 250' in slurm.run("sjoule metrics", node.name))
        slurm.run(f"scontrol requeuehold {job}")
        _await_end(slurm)
        assert node.gpus[0].limits_set == [250, OWN]
        time.sleep(3)  # Slurm runs no prolog for a run that begins in the second in which the last ended
        slurm.run(f"rm /tmp/{job}.out; scontrol release {job}; scontrol update JobId={job} StartTime=now")
        wait_for("the second run", lambda: "runs" in _output(slurm, job), 150)
        slurm.run(f"scancel {job}")
        _await_end(slurm)
        gpus = whole_receipt(slurm, job, "CANCELLED", runs=2)["gpus"]
        assert [(gpu["name"], gpu["power_limit_watts"]) for gpu in gpus] == [("gpu0", 250)], gpus
        assert node.gpus[0].limits_set == [250, OWN] * 2

        job = _start(slurm, "--gres=gpu:1 --gpu-power-limit=200 --time=1")
        slurm.run(f"scontrol update JobId={job} TimeLimit=0:0:1 || true; scontrol update JobId={job} EndTime=now+1")
        _await_end(slurm)
        assert "TIME LIMIT" in _output(slurm, job) and node.gpus[0].limits_set[4:] == [200, OWN]
        assert not node.gpus[1].limits_set and not slurm.errors(node) and not _findings(slurm)
        wait_for("NVML to be closed", lambda: not slurm.run("pgrep -x sjoule-nvml", check=False))


def test_a_limit_outlasts_slurmd_and_is_back_when_all_is_killed_or_limits_are_turned_off() -> None:
    with _limiting(node := Node(gpus=2)) as slurm:
        job = _start(slurm, "--gres=gpu:1 --gpu-power-limit=250 --no-requeue")
        slurm.reconfigure()
        slurm.install()
        slurm.stop_slurmd(node, "KILL")
        assert _findings(slurm) == ["gpu-limit-left"]
        slurm.start_slurmd(node)
        # This step waits until the new sampler has settled the job's limit.
        assert slurm.run(f"srun --jobid={job} --overlap {SHOW}") == "250000"
        assert node.gpus[0].limits_set == [250]
        slurm.stop_slurmd(node)
        node.gpus[0].limit = DEFAULT_LIMIT  # as a driver without persistence mode does when it is closed
        slurm.start_slurmd(node)
        _await_limit(node, 250)
        slurm.cut_power(node)
        slurm.start_slurmd(node)
        _await_limit(node, OWN)
        slurm.run("scancel --user=root")
        _await_end(slurm)

        job = _start(slurm)
        slurm.sandbox.write("/etc/slurm/acct_gather.conf", "EnergyStateDir=/run/elsewhere\n")
        slurm.stop_slurmd(node)
        slurm.start_slurmd(node)
        _await_limit(node, OWN)
        before = [gpu.limits_set for gpu in node.gpus]
        told = slurm.run("srun --gres=gpu:1 --gpu-power-limit=250 true")
        assert "has not turned on EnergyGPULimits" in told and before == [gpu.limits_set for gpu in node.gpus], told


def test_a_gpu_that_refuses_or_hangs_costs_no_job_and_its_users_are_told() -> None:
    with _limiting(node := Node(gpus=2), f"{ON}\nEnergyIPMITimeout=1") as slurm:
        gpu, srun = node.gpus[0], "srun --gres=gpu:1"
        refusal = slurm.run("sbatch --gpu-power-limit=lots --wrap true || echo refused")
        assert "=lots is not valid" in refusal and refusal.endswith("refused"), refusal
        assert "--gpu-power-limit=W" in slurm.run("salloc --help")
        told = slurm.run(f"{srun} --gpu-power-limit=20 {SHOW}")
        assert f"limit of {LEAST_LIMIT} W, the lowest" in told and told.endswith(f"{LEAST_LIMIT}000"), told
        assert "named no GPU" in slurm.run("srun --gpu-power-limit=250 true")
        _await_end(slurm)

        for fault, cause in (("error 3", "does not take a limit"), ("stuck", "answer")):
            gpu.set("set_limit", fault)
            told = slurm.run(f"{srun} --gpu-power-limit=250 echo ran")
            assert cause in told and told.endswith("ran"), told
            _await_end(slurm)
        # A job without a limit waits only a moment for slurmd's answer.
        wait_for(
            "the next job to be told", lambda: "may still have a power limit of 250 W" in slurm.run(f"{srun} true")
        )
        gpu.set("set_limit", "")  # the stuck write is made now, unless its process has been killed
        wait_for("the limit to be settled", lambda: not _findings(slurm))
        assert gpu.limit == OWN

        job = _start(slurm)
        gpu.set("set_limit", "error 999")
        slurm.run(f"scancel {job}")
        _await_end(slurm)
        assert _findings(slurm) == ["gpu-limit-left"] and "cannot restore" in slurm.errors(node)[-1]
        assert slurm.node_field(node, "State") == "IDLE"
        slurm.stop_slurmd(node)
        restore = "sjoule gpus --restore-limits"
        assert slurm.run(f"{restore} || echo failed", node.name).endswith("failed")
        gpu.set("set_limit", "")
        assert slurm.run(restore, node.name).endswith("no longer holds on /dev/nvidia0.")
        assert gpu.limit == OWN and not _findings(slurm)


def test_a_job_limits_only_the_gpus_that_slurm_gave_it_alone() -> None:
    node = Node(gpus=3)
    node.other_gres = ",shard:6"
    gres = "".join(f"Name=gpu File=/dev/nvidia{n}\n" for n in (2, 0, 1)) + "Name=shard Count=6\n"
    settings = f"{ON}\nEnergyGPUDefaultLimit=300\nEnergyAttribution=share\nEnergyStateDir=/run/elsewhere"
    with _limiting(node, settings, gres, GresTypes="gpu,shard") as slurm:
        whole = _start(slurm, "--gres=gpu:1")
        wait_for("the default", lambda: [gpu.limit for gpu in node.gpus] == [OWN, DEFAULT_LIMIT, 300])
        _start(slurm, "--gres=shard:1 --gpu-power-limit=250")
        assert [gpu.limit for gpu in node.gpus] == [250, DEFAULT_LIMIT, 300]
        second = _start(slurm, "--gres=shard:1 --gpu-power-limit=200")
        assert "while another job has it too" in _output(slurm, second)
        _await_limit(node, OWN)
        assert "only when a job begins" in slurm.run(f"srun --jobid={whole} --overlap --gpu-power-limit=200 true")
        assert "/dev/nvidia2" in slurm.run("sjoule gpus --restore-limits", node.name)
        assert node.gpus[2].limits_set == [300, DEFAULT_LIMIT] and not node.gpus[1].limits_set
        # It had no process on its GPU, and the kernel shows nothing.
        slurm.run("scancel --user=root")
        assert [gpu["name"] for gpu in whole_receipt(slurm, whole, "CANCELLED")["gpus"]] == ["gpu2"]


def test_a_limit_follows_a_new_gres_conf_is_not_inherited_and_yields_to_the_sites_prolog() -> None:
    with _limiting(node := Node(gpus=2), Prolog="/tmp/prolog") as slurm:
        slurm.sandbox.write("/tmp/prolog", "#!/bin/sh\n", 0o755)
        slurm.sandbox.write("/etc/slurm/gres.conf", "Name=gpu File=/dev/nvidia1\nName=gpu File=/dev/nvidia0\n")
        wait_for("the first sampler", lambda: "sjoule: using" in slurm.log(node))
        slurm.reconfigure()
        wait_for("the new sampler", lambda: slurm.log(node).count("sjoule: using") >= 2)
        inner = "sbatch --wait --output=/dev/null --gres=gpu:1 --wrap true"
        slurm.run(f"salloc --gres=gpu:1 --gpu-power-limit=250 {inner}")
        _await_end(slurm)
        assert [gpu.limits_set for gpu in node.gpus] == [[], [250, DEFAULT_LIMIT]]

        limit = f"{SETTINGS}/gpu1/limit_milliwatts"
        slurm.sandbox.write("/tmp/prolog", f"#!/bin/sh\necho 380000 >{limit}.new; /bin/mv {limit}.new {limit}\n", 0o755)
        assert "has been taken back" in slurm.run("srun --gres=gpu:1 --gpu-power-limit=250 true")
        _await_end(slurm)
        assert node.gpus[1].limit == 380


def test_tune_tries_each_limit_and_leaves_the_jobs_own_however_it_ends() -> None:
    with _limiting(node := Node(gpus=2)) as slurm:
        job = Job(slurm, options="--gres=gpu:1 --gpu-power-limit=300")
        srun = f"srun --jobid={job.id} --overlap {USER}"
        # The node draws far more at any other limit than 200 W.
        work = f"read watts; [ $({SHOW}) = 200000 ] && watts=0; load tune $watts sleep 1"
        slurm.sandbox.write("/tmp/work", f"#!/bin/sh\n{work}\n", 0o755)
        slurm.sandbox.write("/tmp/watts", "9000\n")
        slurm.run(f"{srun} sh -c 'sjoule tune --json -o /tmp/tune.json --limits 900,200,100 -- /tmp/work </tmp/watts'")
        found = json.loads(slurm.run("cat /tmp/tune.json"))
        assert [run["limit_watts"] for run in found["runs"]] == [OWN, 200, 100] and found["warnings"], found
        assert found["best_limit_watts"] == 200, found
        _await_limit(node, 300)

        tune = "sjoule tune --limits 150,120 --"
        endings = {
            "sh -c 'exit 7'": "failed at 150 W",
            "sh -c 'trap \"echo stopped; exit\" INT; (kill -INT $PPID); while sleep 0.1; do :; done'": "stopped",
            f"sh -c '{tune} true'": "another `sjoule tune`",
            # The command lives on until the job's own limit is back.
            f"sh -c 'kill -KILL $PPID; until [ $({SHOW}) = 300000 ]; do sleep 0.1; done; echo back'": "back",
        }
        for command, message in endings.items():
            slurm.sandbox.write("/tmp/tune", f"({tune} {command} || echo ended early) 2>&1 | cat")
            told = slurm.run(f"{srun} sh /tmp/tune")
            assert all(words in told for words in ("run 1 of 2, at 150 W", message, "ended early")), told
            _await_limit(node, 300)
            assert node.gpus[0].limits_set[-2:] == [150, 300]
        assert "not part of a job" in slurm.run(f"{USER} {tune} true", node.name, check=False)
        assert 120 not in node.gpus[0].limits_set and not node.gpus[1].limits_set
