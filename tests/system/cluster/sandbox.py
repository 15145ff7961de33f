"""Private namespaces over a throwaway copy of the root, with one view of it for each node.

Everything that is written lives in memory, in mounts that only these namespaces see. Their first
process ends when its pipe from this one closes, and the kernel then ends the others and drops the
mounts. So nothing is left behind, however this process ends.
"""

import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from . import gpu
from .fuse import Server
from .node import Node
from .root import CACHE, slurm_root

#: The host name of every view, and the name of the one without a node's hardware.
HEAD = "head"

_SCRATCH = CACHE / "mnt"
_ENVIRONMENT = {
    "PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "HOME": "/root",
    "LANG": "C.UTF-8",
    "MARIADB_TLS_DISABLE_PEER_VERIFICATION": "1",  # the database is on a private loopback, without TLS
}

_MOUNT_ROOT = """
mount -nt tmpfs -o mode=755 scratch "$1"; cd "$1"
mkdir upper work root
mount -nt overlay -o "lowerdir=$2,upperdir=upper,workdir=work" root root
mount -nt proc proc root/proc
mount -nt tmpfs -o mode=755 run root/run
"""
# Of the real /sys a view gets only the processors, read-only: no cgroups and no real meter.
_MOUNT_VIEW = """
cd "$1"; mkdir "$2" "$2.hardware"
mount -n --rbind root "$2"; cd "$2"
mount -nt tmpfs -o mode=755 dev dev
mount -nt tmpfs -o mode=755 sys sys
mkdir -p dev/shm sys/class sys/fs/cgroup sys/devices/system
for device in null zero random urandom; do cp -aL "/dev/$device" dev/; done
ln -s /proc/self/fd dev/fd
mount -n --bind -o ro /sys/devices/system sys/devices/system
"""
_FIT_HARDWARE = """
cd "$1/$2.hardware"
for file in dev/*; do touch "../$2/$file"; mount -n --bind "$file" "../$2/$file"; done
[ ! -d sys/class ] || mount -n --bind sys/class "../$2/sys/class"
"""


class Failure(Exception):
    """A command failed, or something that was awaited did not happen."""


class Sandbox:
    def __init__(self, nodes: Sequence[Node], root: Path | None = None) -> None:
        #: Of the scripts that are started from now on.
        self.environment = dict(_ENVIRONMENT)
        root = root or slurm_root()
        if not Path("/dev/fuse").exists():
            raise Failure("there is no /dev/fuse; load it with `modprobe fuse`, or make the container privileged")
        _SCRATCH.mkdir(exist_ok=True)
        namespaces = ["--mount", "--net", "--pid", "--uts", "--ipc"]
        # With SIGCHLD ignored, the kernel reaps the daemons that the first process inherits.
        first = ["sh", "-c", "echo; exec env --ignore-signal=CHLD cat"]
        self._holder = subprocess.Popen(
            ["unshare", *namespaces, "--kill-child", *first],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        if not (self._holder.stdout and self._holder.stdout.readline()):
            raise Failure("cannot make namespaces; in a container, the test cluster needs --privileged")
        self._proc = Path(f"/proc/{self._holder.pid}")
        self._enter_mounts = [shutil.which("nsenter") or "nsenter", f"--target={self._holder.pid}", "--mount"]
        self._enter = [*self._enter_mounts, "--net", "--uts", "--ipc", f"--pid={self._proc}/ns/pid_for_children"]

        self._on_host(_MOUNT_ROOT, str(root))
        self._on_host(_MOUNT_VIEW, HEAD)
        if any(node.gpu_count for node in nodes):
            gpu.build_library(self.path(gpu.LIBRARY))
        for node in nodes:
            self._fit(node)
        self.write("/etc/hosts", f"127.0.0.1 localhost {HEAD}\n")
        # getaddrinfo finds nothing on a machine whose only address is 127.0.0.1.
        self.run(f"hostname {HEAD} && busybox ip link set lo up && busybox ip address add 127.0.0.2/8 dev lo")

    def close(self) -> None:
        self._holder.communicate()

    def path(self, inside: str, on: str = HEAD) -> Path:
        """Where this process finds a file of the sandbox. It must not pass through an absolute link."""
        return Path(f"{self._proc}/root{_SCRATCH.resolve()}/{on}{inside}")

    def write(self, inside: str, text: str, permissions: int = 0o644) -> None:
        file = self.path(inside)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        file.chmod(permissions)

    def spawn(self, script: str, on: str = HEAD) -> subprocess.Popen[str]:
        """Starts a shell script in a view, with one pipe to it and one from its stdout and stderr."""
        view = self.path("/", on)
        return subprocess.Popen(
            [*self._enter, f"--root={view}", f"--wd={view}/tmp", "sh", "-c", script],
            env=self.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def run(self, script: str, on: str = HEAD, *, check: bool = True) -> str:
        process = self.spawn(script, on)
        output = process.communicate(timeout=120)[0].rstrip()
        if check and process.returncode:
            raise Failure(f"`{script}` ended with status {process.returncode}:\n{output}")
        return output

    def listens(self, port: int) -> bool:
        sockets = map(str.split, (self._proc / "net/tcp").read_text().splitlines())
        return any(fields[1].endswith(f":{port:04X}") and fields[3] == "0A" for fields in sockets)

    def _fit(self, node: Node) -> None:
        self._on_host(_MOUNT_VIEW, node.name)
        if node.gpu_count:
            node.fit_gpus(self.path("/", node.name))
        server = Server()
        # Mounted from this process's pid namespace, in which FUSE will then name its callers.
        mount = ["mount", "-nic", "-t", "fuse", "-o", server.mount_options, "hardware"]
        subprocess.run(
            [*self._enter_mounts, *mount, _SCRATCH.resolve() / f"{node.name}.hardware"],
            pass_fds=[server.descriptor],
            check=True,
        )
        server.serve(node.files(server))
        self._on_host(_FIT_HARDWARE, node.name)

    def _on_host(self, script: str, argument: str) -> None:
        """Runs the machine's own tools inside the namespaces."""
        subprocess.run([*self._enter, "sh", "-ec", script, "sandbox", _SCRATCH.resolve(), argument], check=True)
