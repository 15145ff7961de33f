"""A simulated compute node: its power, the files through which its meters show it, and its load."""

from __future__ import annotations

import math
import os
import stat
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from .bmc import Bmc, Kind
from .fuse import File, Handle, Server
from .gpu import GPU_IDLE_WATTS, SETTINGS, Gpu
from .ipmi_driver import Driver
from .power import Power
from .work import Run, Work

IDLE_WATTS = 200
#: What a usual node's supplies and regulators add to the power that RAPL and the GPUs show.
OVERHEAD = 0.10
#: What fans that follow the load add in the end, as a part of the power above idle.
FANS = 0.05
#: The fans' time constant, and the time between their changes of speed, in seconds.
_FAN_LAG, _FAN_PERIOD = 20.0, 0.5
#: For each of a socket's zones: what ends its folder's name, its own name, and its part of all that RAPL shows.
_RAPL_ZONES = ("", "package-{}", 0.42), (":0", "dram", 0.08)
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
    """Has a BMC of `kind` unless that is None. With `rapl`, two sockets draw all but the GPUs' power and `overhead`."""

    def __init__(
        self,
        name: str = "n1",
        kind: Kind | None = Kind.XCC_COUNTER,
        *,
        rapl: bool = False,
        overhead: float = 0.0,
        gpus: int = 0,
    ) -> None:
        self.name = name
        #: Of the whole node.
        self.power = Power(IDLE_WATTS + gpus * GPU_IDLE_WATTS * (1 + overhead))
        self.bmc = Bmc(self.power, kind or Kind.XCC_COUNTER)
        #: For each label given to `load`, when its commands began and ended.
        self.marks: dict[str, list[float]] = {}
        #: For some labels, the work that goes on between those two times.
        self.work: dict[str, Work] = {}
        self._runs: dict[str, Run] = {}
        self._fans = Power(0)
        self._idle_watts = self.power.watts(time.monotonic())
        self.gpu_count = gpus
        #: What follows the GPUs in its `Gres`, such as ",shard:2".
        self.other_gres = ""
        self.gpus: list[Gpu] = []
        self._has_bmc, self._has_rapl, self._overhead = kind is not None, rapl, overhead

    @staticmethod
    def usual(name: str = "n1", gpus: int = 0) -> Node:
        """The kind that most sites have: late watts for the whole node, and RAPL for a part of it."""
        return Node(name, Kind.LATE_DCMI, rapl=True, overhead=OVERHEAD, gpus=gpus)

    def files(self, server: Server) -> dict[str, File]:
        files = {"/dev/load": File(0o666, lambda: _Switch(self))}
        if self._has_bmc:
            files["/dev/ipmi0"] = File(0o600, Driver(self.bmc, server).open)
        for socket in range(2 if self._has_rapl else 0):
            for suffix, name, part in _RAPL_ZONES:
                zone = f"/sys/class/powercap/intel-rapl:{socket}{suffix}"
                files[f"{zone}/name"] = _attribute(0o444, name.format(socket))
                files[f"{zone}/max_energy_range_uj"] = _attribute(0o444, _RAPL_RANGE)
                files[f"{zone}/energy_uj"] = File(0o400, partial(_Attribute, partial(self._rapl_microjoules, part)))
        return files

    def fit_gpus(self, root: Path) -> None:
        """Adds the GPUs' files to the node's view, which this process finds at `root`."""
        self.gpus = [Gpu(root / SETTINGS.lstrip("/"), index, index) for index in range(self.gpu_count)]
        for name, minor in (("ctl", 0xFF), *((index, index) for index in range(self.gpu_count))):
            # Slurm wants devices. This major number is kept for local use, so none of them is a real GPU.
            os.mknod(root / f"dev/nvidia{name}", stat.S_IFCHR | 0o666, os.makedev(60, minor))

    def load_gpu(self, index: int, watts: int) -> None:
        """That GPU draws `watts` more from now on (less, if negative)."""
        self.power.add(watts * (1 + self._overhead))
        self.gpus[index].publish(self.gpus[index].power.add(watts))

    def switch(self, label: str, watts: float) -> None:
        """Notes that a command under `label` begins or ends, and starts or stops its work."""
        run = self._runs.pop(label, None)
        if run:
            run.stop()
        self.marks.setdefault(label, []).append(self.power.add(watts))
        if not run and (work := self.work.get(label)):
            add = self.power.add if work.gpu is None else partial(self.load_gpu, work.gpu)
            if work.gpu is not None:
                work = work._replace(watts=min(work.watts, self.gpus[work.gpu].limit - GPU_IDLE_WATTS))
            self._runs[label] = Run(work, add, label)

    @contextmanager
    def lagging_fans(self) -> Iterator[None]:
        """Meanwhile the fans follow the load, late. Only the BMC sees their power."""
        stopped = threading.Event()

        def follow() -> None:
            while not stopped.wait(_FAN_PERIOD):
                now = time.monotonic()
                fans = self._fans.watts(now)
                load = self.power.between(now - _FAN_PERIOD, now) / _FAN_PERIOD - fans - self._idle_watts
                change = (FANS * load - fans) * -math.expm1(-_FAN_PERIOD / _FAN_LAG)
                self.power.add(change)
                self._fans.add(change)

        thread = threading.Thread(target=follow, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()

    def _rapl_microjoules(self, part: float) -> int:
        now = time.monotonic()
        seen = (self.power.joules(now) - self._fans.joules(now)) / (1 + self._overhead)
        joules = seen - sum(gpu.power.joules(now) for gpu in self.gpus)
        return int(joules * part * 1e6) % _RAPL_RANGE


class _Switch(Handle):
    def __init__(self, node: Node) -> None:
        self._node = node

    def write(self, data: bytes) -> None:
        label, watts = data.decode().split()
        self._node.switch(label, float(watts))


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
