"""slurmd as a service of the distribution's systemd."""

from cluster import gpu
from cluster.jobs import Job
from cluster.slurm import wait_for

from .slurm import vm_cluster

# The unit is as Slurm's own. The script does what slurmd does by itself from 25.11.3.
_UNIT = "[Service]\\nExecStart=/opt/slurmd\\nKillMode=process\\nDelegate=yes\\n"
_SLURMD = """#!/bin/sh -e
cd /sys/fs/cgroup/system.slice/slurmd-test.service
mkdir -p slurmd
echo $$ >slurmd/cgroup.procs
echo +memory >cgroup.subtree_control
exec slurmd -D -N n1
"""
# ptrace(PTRACE_SEIZE, PID, 0, PTRACE_O_TRACEEXIT). Once killed, it stays in its cgroup, as if stuck in the driver.
_HOLD_AT_EXIT = "syscall(101, 0x4206, 0 + shift, 0, 0x40) == 0 or die; sleep"
# An older slurmd finds no controllers after that move.
_WITHOUT_CGROUPS = {
    "ProctrackType": "proctrack/linuxproc",
    "TaskPlugin": "task/none",
    "JobAcctGatherType": "jobacct_gather/linux",
}


def test_slurmd_restarts_while_its_nvml_child_cannot_exit() -> None:
    with vm_cluster("EnergyGPUs=separate", 2, systemd=True, **_WITHOUT_CGROUPS) as slurm:
        gpu.build_library(slurm.sandbox.path(gpu.LIBRARY))
        gpu.Gpu(slurm.sandbox.path("/opt/gpus"), 0, 0)
        slurm.sandbox.write("/opt/gpus/gpu0/load", "100 0 0")
        slurm.sandbox.write("/opt/slurmd", _SLURMD, 0o755)
        slurm.boot()
        guest = slurm.guest
        guest.run(f"cp -r /opt/gpus {gpu.SETTINGS}; touch /dev/nvidia0 /dev/nvidiactl")
        guest.run(f"printf '{_UNIT}' >/run/systemd/system/slurmd-test.service; systemctl daemon-reload")
        slurm.service = "slurmd-test"
        slurm.start()
        step = Job(slurm).start(watts=0)
        slurm.await_watts(100)
        # Slurm's cgroup plugin would have moved the step out of the service.
        guest.run(
            "cd /sys/fs/cgroup; for pid in $(cat system.slice/slurmd-test.service/slurmd/cgroup.procs); do\n"
            "grep -qxE 'slurmd|sjoule-nvml' /proc/$pid/comm || echo $pid >cgroup.procs; done"
        )

        child = wait_for("the child", lambda: guest.run("pgrep -x sjoule-nvml || true"))
        guest.run(f"perl -e '{_HOLD_AT_EXIT}' {child} >/dev/null 2>&1 &")
        wait_for("the tracer", lambda: guest.run(f"grep TracerPid /proc/{child}/status").split()[1] != "0")
        guest.run("systemctl restart slurmd-test")

        def has_started() -> bool:
            status = guest.run("systemctl show --value --property=ExecMainStatus slurmd-test")
            assert status == "0", f"slurmd did not start: status {status}"
            return slurm.log(slurm.node).count("slurmd started on") == 2

        wait_for("the next slurmd", has_started, 120)
        assert "tracing stop" in guest.run(f"grep State /proc/{child}/status")
        step.finish()
