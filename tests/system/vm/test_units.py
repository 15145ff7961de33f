"""The units of plugin-conf/, started by the distribution's systemd as the guest's first process."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cluster.node import IDLE_WATTS
from cluster.slurm import BUILD, wait_for

from .slurm import VmCluster, vm_cluster

_RESTORE = "sjoule-power-restore.service"


@contextmanager
def _booted() -> Iterator[VmCluster]:
    with vm_cluster(systemd=True) as slurm:
        where = {"DESTDIR": str(slurm.sandbox.path("/")), "SLURM_PLUGIN_DIR": "/usr/local/lib/slurm"}
        repository = Path(__file__).parents[3]
        subprocess.run(
            ["packaging/files", "install", BUILD],
            cwd=repository,
            env=os.environ | where,
            check=True,
            capture_output=True,
        )
        slurm.sandbox.write("/opt/after-upgrade", (repository / "packaging/after-upgrade").read_text(), 0o755)
        slurm.boot()
        yield slurm


def _override(slurm: VmCluster, unit: str, lines: str) -> None:
    """Does what `systemctl edit` does."""
    folder = f"/run/systemd/system/{unit}.d"
    slurm.guest.run(f"mkdir -p {folder}; printf '{lines}\\n' >{folder}/override.conf; systemctl daemon-reload")


def _property(slurm: VmCluster, unit: str, name: str) -> str:
    return slurm.guest.run(f"systemctl show --value --property={name} {unit}")


def test_the_power_restore_unit_tries_again_until_the_bmc_is_there() -> None:
    with _booted() as slurm:
        slurm.node.bmc.restore_policy = 2
        slurm.guest.run(f"systemctl start {_RESTORE}")
        wait_for("the first try to fail", lambda: _property(slurm, _RESTORE, "SubState") == "auto-restart")
        slurm.load_ipmi_driver()
        wait_for("the next try to succeed", lambda: _property(slurm, _RESTORE, "SubState") == "exited", 90)
        assert slurm.node.bmc.restore_policy == 0

        # With no pause between them, its tries can be counted.
        _override(slurm, _RESTORE, "[Service]\\nRestartSec=0\\nEnvironment=POLICY=always-on")
        slurm.guest.run(f"rm /dev/ipmi0; systemctl reset-failed {_RESTORE}; systemctl restart {_RESTORE}")
        wait_for("it to give up", lambda: _property(slurm, _RESTORE, "ActiveState") == "failed", 120)
        tries = int(_property(slurm, _RESTORE, "NRestarts"))
        assert (tries - 1) * 30 >= 600, f"it gave up after {tries} tries"


def test_the_metrics_unit_serves_without_privilege_and_the_outage_timer_powers_off() -> None:
    with _booted() as slurm:
        slurm.load_ipmi_driver()
        slurm.start()
        slurm.await_watts(IDLE_WATTS)
        unit = "sjoule-metrics.service"
        slurm.guest.run("/opt/after-upgrade")
        assert _property(slurm, unit, "ActiveState") == "inactive"

        def server() -> str:
            """Its process, once it serves the node's power."""
            scrape = "busybox wget -qO- http://127.0.0.1:9877/metrics 2>&1 | grep '^sjoule_node_power_watts' || true"
            watts = float(wait_for("the metrics", lambda: slurm.guest.run(scrape)).split()[-1])
            assert abs(watts - IDLE_WATTS) < 0.1 * IDLE_WATTS, watts
            return _property(slurm, unit, "MainPID")

        slurm.guest.run(f"systemctl start {unit}")
        first = server()
        assert slurm.guest.run(f"stat --format=%u /proc/{first}") != "0"
        slurm.guest.run("/opt/after-upgrade")
        assert server() != first

        # As it is installed, the timer's date is past.
        timer = "sjoule-outage.timer"
        slurm.guest.run(f"systemctl start {timer}")
        assert _property(slurm, timer, "SubState") == "elapsed"
        soon = slurm.guest.run("date --date='45 seconds' '+%F %T'")
        _override(slurm, timer, f"[Timer]\\nOnCalendar=\\nOnCalendar={soon}\\nRandomizedDelaySec=2s")
        slurm.guest.run(f"systemctl restart {timer}")
        wait_for("the guest to power off", slurm.guest.has_powered_off, 180)
