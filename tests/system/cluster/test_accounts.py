"""On healthy hardware, each place where Slurm shows energy has the true figure."""

import re
import time

from .bmc import Kind
from .jobs import SPIN, Job, charges, check_shares, span_bounds
from .node import IDLE_WATTS, Node
from .slurm import Plugin, cluster, wait_for


def test_steps_are_right_however_short() -> None:
    with cluster(node := Node()) as slurm:
        job = Job(slurm)
        for seconds in (0.2, 0.5, 2):
            job.run(seconds).check()
        assert not slurm.errors(node)


def test_slurm_s_own_plugin_reads_the_simulated_bmc_as_sjoule_does() -> None:
    """An independent reader, so that the simulation and sjoule cannot share a mistake about the wire."""
    node, often = Node(), "EnergyIPMIFrequency=1"
    with cluster(node, plugin=Plugin.STOCK_XCC, acct_gather=often, JobAcctGatherFrequency="task=1") as slurm:
        wait_for("two readings", lambda: len(node.bmc.requests) >= 2)
        Job(slurm).run(10).check(resolution=1.5)


def test_steps_that_overlap_are_each_right() -> None:
    with cluster(Node()) as slurm:
        job = Job(slurm)
        steps = [job.start(watts=50) for _ in range(12)]
        time.sleep(1)
        for step in steps:
            step.release()
        for step in steps:
            step.check()


def test_each_node_of_a_mixed_cluster_finds_its_own_meter() -> None:
    resolutions = {
        Node("watts", Kind.XCC_WATTS): 1.0,
        Node("dcmi", Kind.DCMI): 1.0,
        Node("rapl", None, rapl=True): 0.05,
    }
    with cluster(*resolutions) as slurm:
        steps = {Job(slurm, node).start(): resolution for node, resolution in resolutions.items()}
        time.sleep(6)
        for step, resolution in steps.items():
            step.check(resolution=resolution)
        assert not any(map(slurm.errors, resolutions))


def test_a_contained_job_counts_its_parallel_steps_once() -> None:
    with cluster(node := Node(), PrologFlags="Contain") as slurm:
        slurm.sandbox.write("/tmp/job", "#!/bin/sh\nfor _ in 1 2; do srun -n1 --overlap sleep 3 & done; wait\n", 0o755)
        submitted = time.monotonic()
        job = slurm.run("sbatch --parsable --exclusive --job-name=whole --wrap='load whole 800 /tmp/job'")
        charged = charges(slurm, job, "batch", "extern", "whole")["whole"]
        bounds = span_bounds(node, (submitted, time.monotonic()), node.marks["whole"])
        assert bounds.admit(charged), f"sacct has {charged} J for a job that used {bounds}"


def test_sstat_shows_a_running_step_s_energy_so_far() -> None:
    with cluster(node := Node()) as slurm:
        job = Job(slurm)
        step = job.start()
        for _ in range(2):
            time.sleep(1)
            asked = time.monotonic()
            shown = int(slurm.run(f"sstat --noheader --parsable2 --format=ConsumedEnergyRaw --jobs={job.id}.0"))
            bounds = span_bounds(node, (step.launched, time.monotonic()), [*node.marks[step.label], asked])
            assert bounds.admit(shown), f"sstat shows {shown} J for {bounds}"
        step.check()


def test_scontrol_shows_the_node_s_watts() -> None:
    with cluster(node := Node(), acct_gather="EnergyIPMIFrequency=1", AcctGatherNodeFreq="1") as slurm:

        def shows(watts: int) -> bool:
            shown = slurm.node_field(node, "CurrentWatts")
            return shown.isdigit() and abs(int(shown) - watts) <= 0.05 * watts  # two ticks in 2 s

        wait_for("the idle power", lambda: shows(IDLE_WATTS))
        node.power.add(800)
        wait_for("the power under load", lambda: shows(IDLE_WATTS + 800))
        assert IDLE_WATTS < int(slurm.node_field(node, "AveWatts")) < IDLE_WATTS + 800


def test_the_settings_are_shown_but_never_a_password() -> None:
    settings = "EnergyIPMIFrequency=17\nEnergyIPMIUsername=USERID\nEnergyIPMIPassword=hunter2\nEnergyIPMIk_g=sesame"
    with cluster(node := Node(), acct_gather=settings, SlurmdDebug="debug2") as slurm:
        Job(slurm).run(0.5).check()
        shown = slurm.run("scontrol show config")
        assert re.search(r"^EnergyIPMIFrequency\s*= 17", shown, re.MULTILINE), shown
        everything = shown + slurm.log(node) + slurm.run("cat /var/log/slurmctld.log")
        assert "hunter2" not in everything
        assert "sesame" not in everything


def test_the_hdf5_profile_follows_the_step() -> None:
    hdf5 = "acct_gather_profile/hdf5"
    with cluster(node := Node(), acct_gather="ProfileHDF5Dir=/tmp/profile", AcctGatherProfileType=hdf5) as slurm:
        job = Job(slurm)
        step = job.run(6, options="--profile=energy --acctg-freq=energy=1")
        step.check()
        wait_for("the profile to be closed", lambda: not slurm.run("pgrep slurmstepd", check=False))
        dump = slurm.run(f"h5dump --noindex --dataset=/{node.name}/Energy /tmp/profile/root/{job.id}_0_{node.name}.h5")
        header, _, data = dump.partition("DATA {")
        columns = re.findall(r'"(\w+)";', header)
        rows = [dict(zip(columns, map(int, row.split(",")), strict=True)) for row in re.findall(r"{([\d\s,]+)}", data)]
        assert len(rows) >= 3, dump
        # Rows are stamped in whole seconds, and the first may come a period after the task's start.
        covered = rows[-1]["ElapsedTime"] - rows[0]["ElapsedTime"] - 1
        watts = IDLE_WATTS + 800
        assert (covered - 0.5) * watts <= sum(row["Energy"] for row in rows) <= step.bounds().high, rows
        assert any(abs(row["CurrPower"] - watts) <= 0.05 * watts for row in rows), rows


def test_it_works_under_the_name_of_the_stock_plugin() -> None:
    with cluster(node := Node(), plugin=Plugin.DROP_IN, acct_gather="EnergyIPMIFrequency=30") as slurm:
        Job(slurm).run(1).check()
        assert "sjoule:" in slurm.log(node)


def test_a_busy_job_and_a_sleeping_one_share_their_node_by_use() -> None:
    with cluster(Node(), acct_gather=f"EnergyAttribution=share\nEnergyIdleWatts={IDLE_WATTS}") as slurm:
        jobs = [Job(slurm, options="--ntasks=128 --mem=100") for _ in range(2)]
        sleeping, busy = jobs[0].start(watts=0), jobs[1].start(SPIN, watts=800)
        time.sleep(5)
        check_shares(sleeping, busy, 800)


def test_an_exclusive_job_s_share_is_its_whole_node() -> None:
    with cluster(Node(), acct_gather="EnergyAttribution=share") as slurm:
        Job(slurm).run(2).check()
