"""The test cluster with one node, whose slurmd runs in the guest. The other daemons stay outside."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

from cluster.node import IDLE_WATTS, LOAD_SCRIPT, Node
from cluster.sandbox import Failure, Sandbox
from cluster.slurm import Cluster, Plugin, wait_for

from . import kcs
from .guest import CONSOLE, CPUS, Guest, guest_root

#: Emulation stretches every delay, so a step's edges are allowed this many seconds.
RESOLUTION = 0.25

# What systemd would have done, for each version of cgroups.
_MOUNT_CGROUPS = {
    1: """
        mount -t tmpfs cgroups /sys/fs/cgroup; cd /sys/fs/cgroup
        for controller in cpu,cpuacct cpuset devices freezer memory; do
            mkdir $controller; mount -t cgroup -o $controller $controller $controller
        done
        ln -s cpu,cpuacct cpu; ln -s cpu,cpuacct cpuacct
    """,
    2: """
        mount -t cgroup2 cgroups /sys/fs/cgroup; cd /sys/fs/cgroup
        mkdir -p system.slice/slurmd.service
        for folder in . system.slice; do echo +cpu +cpuset +memory +pids >$folder/cgroup.subtree_control; done
    """,
}
_AWAIT_SYSTEMD = "until systemctl --quiet is-active basic.target; do sleep 1; done"


class VmCluster(Cluster):
    """Configured but not started, so that a test can first add to it. Then `boot`, and `start`."""

    guest: Guest
    #: A unit of the test's own that runs slurmd.
    service: str | None = None

    def __init__(
        self, sandbox: Sandbox, node: Node, acct_gather: str, cgroups: int, systemd: bool, slurm_conf: dict[str, str]
    ) -> None:
        super().__init__(sandbox, (node,), Plugin.SJOULE)
        self.node, self._cgroups, self._systemd = node, cgroups, systemd
        plugins = {"ProctrackType": "proctrack/cgroup", "TaskPlugin": "task/cgroup"}
        self.configure(acct_gather, plugins | {"JobAcctGatherType": "jobacct_gather/cgroup"} | slurm_conf)
        self.install()
        self.edit("slurm.conf", r"CPUs=\d+", f"CPUs={CPUS}")
        sandbox.write("/etc/slurm/cgroup.conf", f"CgroupPlugin=cgroup/v{cgroups}\nIgnoreSystemd=yes\n")
        # Through 9p, opening the node's switch with `>` would truncate it, which it cannot do.
        sandbox.write("/usr/local/bin/load", LOAD_SCRIPT.replace(" >/dev/load", " >>/dev/load"), 0o755)

    def edit(self, file: str, pattern: str, replacement: str) -> None:
        """Changes one of Slurm's files, before `boot`."""
        path = self.sandbox.path(f"/etc/slurm/{file}")
        path.write_text(re.sub(pattern, replacement, path.read_text(), count=1))

    def boot(self, hardware: str | None = None) -> None:
        """Boots with qemu's options for some `hardware`, by default the node's BMC. No driver is loaded."""
        if hardware is None:
            kcs.serve(self.node.bmc, self.sandbox.path("/run/bmc"))
            hardware = self.kcs_to("path=/run/bmc")
        port = re.findall(r"NodeName=.* Port=(\d+)", self.sandbox.path("/etc/slurm/slurm.conf").read_text())[0]
        self.sandbox.write("/etc/machine-id", "")
        self.guest = Guest(self.sandbox, self.node.name, int(port), hardware, systemd=self._systemd)
        self.guest.run(_AWAIT_SYSTEMD if self._systemd else _MOUNT_CGROUPS[self._cgroups])

    def kcs_to(self, address: str) -> str:
        """qemu's options for a KCS interface to the BMC that listens at `address`."""
        # Without retries qemu connects before the interface exists, and crashes. 9.2 renamed their option.
        version = [
            int(part) for part in re.findall(r"\d+", self.run("qemu-system-x86_64 --version | cut -d ' ' -f 4"))[:2]
        ]
        retry = "reconnect-ms=1000" if version >= [9, 2] else "reconnect=1"
        devices = "-device ipmi-bmc-extern,id=bmc,chardev=wire -device isa-ipmi-kcs,bmc=bmc,irq=0"
        return f"-chardev socket,id=wire,{address},{retry} {devices}"

    def load_ipmi_driver(self) -> None:
        self.guest.modprobe("ipmi_si", "ipmi_devintf")
        self.guest.run("test -c /dev/ipmi0")

    def start_slurmd(self, *nodes: Node) -> None:
        slurmd = f"slurmd -N {self.node.name}"
        if self.service:
            slurmd = f"systemctl start {self.service}"
        elif self._systemd:
            slurmd = f"systemd-run --property=Delegate=yes {slurmd} -D"
        elif self._cgroups == 2:
            slurmd = f"echo $$ >/sys/fs/cgroup/system.slice/slurmd.service/cgroup.procs; {slurmd}"
        self.guest.run(
            "munged --force --key-file=/run/host/etc/munge/munge.key --log-file=/run/munge/log >/dev/null 2>&1\n"
            f"{slurmd} >>/var/log/slurmd.{self.node.name}.log 2>&1"
        )
        wait_for("the guest to register", lambda: self.node_field(self.node, "State") == "IDLE", 120)

    def guest_threads(self) -> str:
        """What each thread of the guest's programs waits for, which shows the cause of a hang."""
        try:
            return self.guest.run("ps -N --ppid 2 -L -o pid,stat,wchan:30,comm") if hasattr(self, "guest") else ""
        except (Failure, OSError) as error:
            return f"The guest does not list its threads: {error}"

    def await_watts(self, watts: float, within: float = 0.05) -> None:
        """Waits until `scontrol show node` is `within` a fraction of `watts`."""

        def shown() -> bool:
            field = self.node_field(self.node, "CurrentWatts")
            return field.isdigit() and abs(int(field) - watts) <= within * watts

        wait_for(f"scontrol to show {watts} W", shown, 120)


@contextmanager
def vm_cluster(
    acct_gather: str = "", cgroups: int = 2, *, systemd: bool = False, **slurm_conf: str
) -> Iterator[VmCluster]:
    node = Node()
    sandbox = Sandbox([node], guest_root())
    slurm = None
    try:
        slurm = VmCluster(sandbox, node, acct_gather, cgroups, systemd, {"AcctGatherNodeFreq": "1"} | slurm_conf)
        yield slurm
    except (Failure, AssertionError) as error:
        logs = sandbox.run(f"head -n 20 /var/log/qemu.log {CONSOLE}; tail -n 20 /var/log/slurm[cd]*.log", check=False)
        raise Failure(f"{error}\n{logs}\n{slurm.guest_threads() if slurm else ''}") from error
    finally:
        sandbox.close()


@contextmanager
def running_vm_cluster(acct_gather: str = "", cgroups: int = 2) -> Iterator[VmCluster]:
    """The usual case: the driver is loaded, and slurmd has measured the idle node."""
    with vm_cluster(acct_gather, cgroups) as slurm:
        slurm.boot()
        slurm.load_ipmi_driver()
        slurm.start()
        slurm.await_watts(IDLE_WATTS)
        yield slurm
