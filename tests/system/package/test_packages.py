"""Each package installs, measures a job, upgrades and goes again, by its own package manager."""

import platform
import shutil
import subprocess
from pathlib import Path

from cluster.jobs import Job
from cluster.node import Node
from cluster.root import slurm_root
from cluster.sandbox import Sandbox
from cluster.slurm import Cluster, Plugin

_DIST = Path(__file__).parents[3] / "dist"
_LEFT_BEHIND = "find /usr /etc -iname '*sjoule*'"


def root_with_rpm() -> Path:
    return slurm_root("rpm")


def _check(pattern: str, install: str, verify: str, remove: str, plugin_folder: str = "") -> None:
    packages = sorted(_DIST.glob(pattern), key=lambda file: file.stat().st_mtime)
    assert packages, f"there is no {_DIST / pattern}; run `make package` first"
    sandbox = Sandbox([node := Node()], root_with_rpm())
    try:
        shutil.copy(packages[-1], sandbox.path("/tmp/package"))
        sandbox.run(f"{install} /tmp/package")
        assert not sandbox.run(verify)
        assert sandbox.run("sjoule --version").split()[1] in packages[-1].name

        slurm = Cluster(sandbox, (node,), Plugin.SJOULE)
        slurm.configure("", {"PluginDir": plugin_folder + sandbox.run("echo /usr/lib/*/slurm-wlm")})
        slurm.start()
        step = Job(slurm).start()
        # From here on, the root looks as if systemd had booted it.
        sandbox.write("/usr/bin/systemctl", '#!/bin/sh\necho "$*" >>/run/systemd/system/calls\n', 0o755)
        sandbox.write("/run/systemd/system/calls", "")
        sandbox.run(f"{install} /tmp/package")
        assert sandbox.run("cat /run/systemd/system/calls") == "daemon-reload\ntry-restart sjoule-metrics.service"
        slurm.stop_slurmd(node)
        slurm.start_slurmd(node)
        step.check()

        limit = "sacctmgr -nP show association account=physics format=GrpJobs"
        sandbox.write("/etc/budgets.csv", "physics,0,2020-01-01,\n")
        sandbox.run("sacctmgr -i add account physics GrpJobs=7; sjoule budget --enforce --file /etc/budgets.csv")
        sandbox.run(f"{install} /tmp/package")
        assert sandbox.run(limit) == "0"
        sandbox.run(remove)
        assert sandbox.run(limit) == "7"
        assert sandbox.run("tail -n 1 /run/systemd/system/calls") == "disable sjoule-budget.timer"
        assert not sandbox.run(_LEFT_BEHIND), sandbox.run(_LEFT_BEHIND)
    finally:
        sandbox.close()


# The root is unpacked Debian, so neither package database knows its C library.


def test_the_rpm() -> None:
    install = "rpm --upgrade --replacepkgs --nodeps"
    pattern = f"sjoule-*.{platform.machine()}.rpm"
    _check(pattern, install, "rpm --verify --nodeps sjoule", "rpm --erase sjoule", "/usr/lib64/slurm:")


def test_the_deb() -> None:
    architecture = subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip()
    _check(f"sjoule_*_{architecture}.deb", "dpkg --force-depends --install", "dpkg --verify", "dpkg --purge sjoule")
