"""A throwaway Slurm cluster with accounting: its configuration and its daemons."""

from __future__ import annotations

import enum
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from .node import LOAD_SCRIPT, Node
from .root import DATABASE
from .sandbox import HEAD, Failure, Sandbox

BUILD = Path(os.environ.get("SJOULE_TEST_BUILD") or Path(__file__).parents[3] / "target/release")
PLUGIN_FILE = "libacct_gather_energy_sjoule.so"
CPUS = 256
#: For the `files` of a cluster.
SPANK_LINE = {"plugstack.conf": "optional acct_gather_energy_sjoule.so\n"}
_PLUGIN_FOLDER = "/usr/local/lib/slurm"
_MARIADB_PORT, _SLURMDBD_PORT, _SLURMCTLD_PORT, _FIRST_SLURMD_PORT = 3306, 6819, 6817, 7001

T = TypeVar("T")


class Plugin(enum.Enum):
    SJOULE = enum.auto()
    #: sjoule, installed under the name of the stock plugin.
    DROP_IN = enum.auto()
    STOCK_XCC = enum.auto()
    STOCK_IPMI = enum.auto()
    NONE = enum.auto()

    @property
    def slurm_name(self) -> str:
        return {Plugin.SJOULE: "sjoule", Plugin.STOCK_IPMI: "ipmi", Plugin.NONE: "none"}.get(self, "xcc")


def wait_for(what: str, find: Callable[[], T | None], seconds: float = 60) -> T:
    """The first true value of `find`."""
    deadline, pause = time.monotonic() + seconds, 0.01
    while not (found := find()):
        if time.monotonic() > deadline:
            raise Failure(f"waited {seconds:.0f} s in vain for {what}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.25)
    return found


@contextmanager
def cluster(
    *nodes: Node,
    plugin: Plugin = Plugin.SJOULE,
    plugin_from: Path = BUILD,
    acct_gather: str = "",
    files: Mapping[str, str] | None = None,
    **slurm_conf: str,
) -> Iterator[Cluster]:
    """A running cluster of `nodes`, with `files` beside slurm.conf. A failure gains the ends of the daemons' logs."""
    sandbox = Sandbox(nodes)
    try:
        running = Cluster(sandbox, nodes, plugin)
        running.configure(acct_gather, slurm_conf)
        for name, text in (files or {}).items():
            sandbox.write(f"/etc/slurm/{name}", text)
        if plugin in (Plugin.SJOULE, Plugin.DROP_IN):
            running.install(plugin_from)
        running.start()
        yield running
    except (Failure, AssertionError) as error:
        raise Failure(f"{error}\n{sandbox.run('tail -n 15 /var/log/slurm*.log', check=False)}") from error
    finally:
        sandbox.close()


class Cluster:
    def __init__(self, sandbox: Sandbox, nodes: tuple[Node, ...], plugin: Plugin) -> None:
        self.sandbox, self.nodes, self.plugin = sandbox, nodes, plugin
        self.run = sandbox.run
        #: Such as "22.05.8".
        self.release = self.run("slurmd -V").split()[-1]

    def configure(self, acct_gather: str, slurm_conf: dict[str, str]) -> None:
        stock_plugins = self.run("echo /usr/lib/*/slurm-wlm")
        settings = {
            "ClusterName": "sim",
            "SlurmctldHost": HEAD,
            "SlurmUser": "root",
            "StateSaveLocation": "/var/spool/slurmctld",
            "SlurmctldLogFile": "/var/log/slurmctld.log",
            "SlurmdSpoolDir": "/var/spool/slurmd.%n",
            "SlurmdLogFile": "/var/log/slurmd.%n.log",
            "SlurmdPidFile": "/run/slurmd.%n.pid",
            "SlurmdParameters": "config_overrides",  # believe CPUS, whatever this machine has
            "MessageTimeout": "60",
            "MailProg": "/bin/true",
            "MpiDefault": "none",
            "ProctrackType": "proctrack/linuxproc",
            "TaskPlugin": "task/none",
            "SelectType": "select/cons_tres",
            "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
            "ReturnToService": "2",
            "AccountingStorageType": "accounting_storage/slurmdbd",
            "JobAcctGatherType": "jobacct_gather/linux",
            "PluginDir": f"{_PLUGIN_FOLDER}:{stock_plugins}",
            "AcctGatherEnergyType": f"acct_gather_energy/{self.plugin.slurm_name}",
            "AcctGatherNodeFreq": "30",
        }
        if any(node.gpu_count for node in self.nodes):
            settings |= {"GresTypes": "gpu", "AccountingStorageTRES": "gres/gpu"}
        settings |= slurm_conf
        lines = [f"{key}={value}" for key, value in settings.items()]
        for port, node in enumerate(self.nodes, _FIRST_SLURMD_PORT):
            gpus = f" Gres=gpu:{node.gpu_count}{node.other_gres}" if node.gpu_count else ""
            lines.append(f"NodeName={node.name} NodeHostname={HEAD} Port={port} CPUs={CPUS} RealMemory=1000{gpus}")
        lines.append("PartitionName=all Nodes=ALL Default=YES\n")

        write = self.sandbox.write
        write("/etc/slurm/slurm.conf", "\n".join(lines))
        with_gpus = (node for node in self.nodes if node.gpu_count)
        gres = (f"NodeName={node.name} Name=gpu File=/dev/nvidia[0-{node.gpu_count - 1}]\n" for node in with_gpus)
        write("/etc/slurm/gres.conf", "".join(gres))
        if self.plugin is Plugin.STOCK_XCC:
            # Without this key, Slurm's xcc plugin decides by an uninitialised variable whether to fake its readings.
            acct_gather += "\nEnergyXCCFake=no"
        write("/etc/slurm/acct_gather.conf", acct_gather + "\n")
        # The sandbox has no cgroups. Before "disabled" existed, v1 was the choice that minded least.
        write("/etc/slurm/cgroup.conf", f"CgroupPlugin={'disabled' if self.release >= '24.05' else 'cgroup/v1'}\n")
        write(
            "/etc/slurm/slurmdbd.conf",
            f"DbdHost={HEAD}\nSlurmUser=root\nLogFile=/var/log/slurmdbd.log\n"
            "StorageType=accounting_storage/mysql\nStorageHost=127.0.0.1\nStorageUser=root\n",
            0o600,
        )
        write("/usr/local/bin/load", LOAD_SCRIPT, 0o755)
        self.run(f"mkdir -p {_PLUGIN_FOLDER} /run/munge /etc/munge /var/log/munge /var/spool/slurmctld")
        self.run(f"rm -f {stock_plugins}/mpi_pmix*")  # without their library they only fill the logs

    def install(self, plugin_from: Path = BUILD) -> None:
        """Puts the plugin and the tool in place as a package does: as new files, not over the old ones' bytes."""
        for built, installed in (
            (plugin_from / PLUGIN_FILE, f"{_PLUGIN_FOLDER}/acct_gather_energy_{self.plugin.slurm_name}.so"),
            (BUILD / "sjoule", "/usr/local/bin/sjoule"),
        ):
            if not built.exists():
                raise Failure(f"there is no {built}; run `make build` first")
            staged = self.sandbox.path(f"{installed}.new")
            shutil.copyfile(built, staged)
            staged.chmod(0o755)
            staged.rename(self.sandbox.path(installed))

    def start(self) -> None:
        self.run(f"mariadbd {DATABASE} --skip-grant-tables --socket=/run/mariadb.sock >/var/log/mariadb.log 2>&1 &")
        self.run("umask 077; head -c 128 /dev/urandom >/etc/munge/munge.key; munged --force >/dev/null 2>&1")
        self._await_port("MariaDB", _MARIADB_PORT)
        for daemon, port in (("slurmdbd", _SLURMDBD_PORT), ("slurmctld", _SLURMCTLD_PORT)):
            self.run(f"{daemon} -D >/dev/null 2>&1 &")
            self._await_port(daemon, port)
        self.start_slurmd(*self.nodes)

    def start_slurmd(self, *nodes: Node) -> None:
        """Starts them as forking daemons, the harder case for a plugin with threads."""
        for node in nodes:
            self.run(f"mkdir -p /var/spool/slurmd.{node.name}; slurmd -N {node.name} >/dev/null 2>&1", node.name)
        for node in nodes:
            self._await_slurmd(node)

    def _await_slurmd(self, node: Node) -> None:
        self._await_port(f"slurmd on {node.name}", _FIRST_SLURMD_PORT + self.nodes.index(node))
        wait_for(f"{node.name} to register", lambda: self.node_field(node, "State") in ("IDLE", "MIXED", "ALLOCATED"))

    def _await_port(self, daemon: str, port: int) -> None:
        wait_for(daemon, lambda: self.sandbox.listens(port))

    def reconfigure(self) -> None:
        """Returns when every slurmd has read its configuration again."""

        def readings(node: Node) -> int:
            # Old releases log the first line each time. New ones start afresh, and log the second.
            return len(re.findall("configuration differs from hardware|slurmd started on", self.log(node)))

        before = {node: readings(node) for node in self.nodes}
        self.run("scontrol reconfigure")
        wait_for("slurmd to reconfigure", lambda: all(readings(node) > before[node] for node in self.nodes))

    def stop_slurmd(self, node: Node, signal: str = "TERM") -> None:
        process = self.slurmd(node)
        self.run(f"kill -{signal} {process.name}")
        wait_for(f"slurmd on {node.name} to end", lambda: not process.exists())

    def cut_power(self, node: Node) -> None:
        """Kills every process of the node at once: those that have its view as their root."""
        select = (
            'for p in /proc/[0-9]*; do [ $p != /proc/$$ ] && [ $p/root/dev -ef /dev ] && all="$all ${p#/proc/}"; done'
        )
        slurmd = self.slurmd(node)
        self.run(f"{select}; kill -STOP $all; kill -KILL $all", node.name, check=False)  # some end by themselves
        wait_for(f"{node.name} to die", lambda: not slurmd.exists())

    def slurmd(self, node: Node) -> Path:
        """Its folder in /proc."""
        pid = wait_for("slurmd's pid", lambda: self.sandbox.path(f"/run/slurmd.{node.name}.pid").read_text().strip())
        return self.sandbox.path(f"/proc/{pid}")

    def log(self, node: Node) -> str:
        """What slurmd and its steps have logged."""
        return self.sandbox.path(f"/var/log/slurmd.{node.name}.log").read_text(errors="replace")

    def errors(self, node: Node) -> list[str]:
        """The plugin's errors in that log."""
        return re.findall(r"error: .*?(sjoule: .*)", self.log(node))

    def node_field(self, node: Node, name: str) -> str:
        return self.run(f"scontrol show node {node.name}").partition(f" {name}=")[2].split()[0]
