"""A simulated compute node: its power, the files through which its meters show it, and its load."""

import time
from collections.abc import Callable

from .bmc import Bmc, Kind
from .fuse import File, Handle, Server
from .ipmi_driver import Driver
from .power import Power

IDLE_WATTS = 200
_RAPL_RANGE = 262_143_328_850  # microjoules, as on Intel's servers

#: Installed as `load`: the node draws WATTS more while COMMAND runs, and notes both times under LABEL.
LOAD_SCRIPT = """\
#!/bin/sh
# usage: load LABEL WATTS COMMAND...
label=$1 watts=$2
shift 2
echo "$label $watts" >/dev/load
"$@"
status=$?
echo "$label -$watts" >/dev/load
exit $status
"""


class Node:
    """Has a BMC of `kind` unless that is None. With `rapl`, two packages draw all of its power."""

    def __init__(self, name: str = "n1", kind: Kind | None = Kind.XCC_COUNTER, *, rapl: bool = False) -> None:
        self.name = name
        self.power = Power(IDLE_WATTS)
        self.bmc = Bmc(self.power, kind or Kind.XCC_COUNTER)
        #: For each label given to `load`, when its commands began and ended.
        self.marks: dict[str, list[float]] = {}
        self._has_bmc, self._has_rapl = kind is not None, rapl

    def files(self, server: Server) -> dict[str, File]:
        files = {"/dev/load": File(0o666, lambda: _Switch(self))}
        if self._has_bmc:
            files["/dev/ipmi0"] = File(0o600, Driver(self.bmc, server).open)
        for package in range(2 if self._has_rapl else 0):
            zone = f"/sys/class/powercap/intel-rapl:{package}"
            files[f"{zone}/name"] = _attribute(0o444, f"package-{package}")
            files[f"{zone}/max_energy_range_uj"] = _attribute(0o444, _RAPL_RANGE)
            files[f"{zone}/energy_uj"] = File(0o400, lambda: _Attribute(self._package_microjoules))
        return files

    def _package_microjoules(self) -> int:
        return int(self.power.joules(time.monotonic()) / 2 * 1e6) % _RAPL_RANGE


class _Switch(Handle):
    def __init__(self, node: Node) -> None:
        self._node = node

    def write(self, data: bytes) -> None:
        label, watts = data.decode().split()
        changed = self._node.power.add(float(watts))
        self._node.marks.setdefault(label, []).append(changed)


class _Attribute(Handle):
    def __init__(self, value: Callable[[], object]) -> None:
        self._value = value
        self._text = b""

    def read(self, offset: int) -> bytes:
        # As in sysfs, a read from the start takes a new value, and the rest of it follows.
        if offset == 0:
            self._text = f"{self._value()}\n".encode()
        return self._text[offset:]


def _attribute(permissions: int, constant: object) -> File:
    return File(permissions, lambda: _Attribute(lambda: constant))
