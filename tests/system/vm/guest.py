"""The distribution's kernel under qemu, inside the sandbox and with the sandbox's files as its root."""

import platform
import queue
import shlex
import threading
from pathlib import Path

from cluster.root import slurm_root
from cluster.sandbox import Failure, Sandbox

CPUS = 4
CONSOLE = "/var/log/console.log"

_END = "end of command with status"


def guest_root() -> Path:
    """The cluster's root, with the kernel and qemu besides. Neither is installed on this machine."""
    ubuntu = "ubuntu" in platform.freedesktop_os_release()["ID"]
    kernel = "linux-image-generic" if ubuntu else "linux-image-amd64"
    return slurm_root(kernel, "qemu-system-x86", "ipmitool", "openipmi", "kmod", "acpica-tools", "zstd", "systemd")


class Guest:
    """Boots in the sandbox's `view`, whose TCP `port` then leads to its own. It ends with the sandbox."""

    def __init__(self, sandbox: Sandbox, view: str, port: int, hardware: str, *, systemd: bool = False) -> None:
        here = Path(__file__).parent
        sandbox.write("/boot/guest/init", (here / "init").read_text(), 0o755)
        sandbox.run((here / "make-initramfs").read_text())
        share = "-virtfs local,path=/,security_model=none,multidevs=remap,mount_tag"
        # Always emulated, so that it needs no KVM and runs alike everywhere.
        self._qemu = sandbox.spawn(
            f"exec qemu-system-x86_64 -accel tcg -smp {CPUS} -m 1200 -nodefaults -display none -no-reboot"
            " -kernel /boot/kernel -initrd /boot/initramfs"
            f" -append 'console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests with_systemd={systemd}'"
            f" -serial file:{CONSOLE} {share}=cached {share}=live"
            f" -netdev user,id=net,hostfwd=tcp:127.0.0.1:{port}-:{port} -device virtio-net-pci,netdev=net,romfile="
            " -chardev stdio,id=shell,signal=off -device virtio-serial -device virtserialport,chardev=shell"
            f" {hardware} 2>/var/log/qemu.log",
            view,
        )
        self._console = sandbox.path(CONSOLE)
        self._lines: queue.Queue[str | None] = queue.Queue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        assert self._qemu.stdout
        for line in self._qemu.stdout:
            self._lines.put(line)
        self._lines.put(None)

    def run(self, script: str) -> str:
        """Runs a shell script as the guest's root. What it leaves running must not keep its output."""
        assert self._qemu.stdin
        self._qemu.stdin.write(f"sh -ec {shlex.quote(script)} </dev/null 2>&1; printf '\\n{_END} %s\\n' $?\n")
        self._qemu.stdin.flush()
        output = ""
        try:
            while (line := self._lines.get(timeout=180)) and not line.startswith(_END):
                output += line
        except queue.Empty:
            line = None
        if line != f"{_END} 0\n":
            outcome = line or f"no answer (qemu's exit status is {self._qemu.poll()})"
            raise Failure(f"in the guest, `{script}` gave {outcome}\n{output}")
        return output.strip()

    def has_powered_off(self) -> bool:
        return self._qemu.poll() is not None and "Power down" in self._console.read_text(errors="replace")

    def modprobe(self, *modules: str) -> None:
        self.run(f"modprobe --dirname /boot/guest --all {' '.join(modules)}")
