"""NVIDIA GPUs for a simulated node, through the stand-in NVML of tests/support/nvml.c."""

import subprocess
import time
from pathlib import Path

from .power import Power

#: Where the stand-in reads its settings. It is under /dev because each node has a /dev of its own.
SETTINGS = "/dev/gpus"
LIBRARY = "/usr/lib/libnvidia-ml.so.1"
GPU_IDLE_WATTS = 50
#: The range of an A100's power limit. It starts at the top.
LEAST_LIMIT, DEFAULT_LIMIT = 100, 400


def build_library(file: Path) -> None:
    source = Path(__file__).parents[2] / "support/nvml.c"
    subprocess.run(["cc", "-shared", "-fPIC", f'-DSTAND_IN_NODE="{SETTINGS}"', source, "-o", file], check=True)


class Gpu:
    """An A100 with an energy counter, which keeps its settings in a folder under `settings`."""

    def __init__(self, settings: Path, index: int, minor: int, watts: int = GPU_IDLE_WATTS) -> None:
        self.power = Power(watts)
        self._folder = settings / f"gpu{index}"
        uuid = f"GPU-{0xA0000000 + index:08x}-1111-2222-3333-444455556666"
        identity = {"index": index, "minor": minor, "uuid": uuid, "name": "NVIDIA A100", "pci": f"0:{index + 1}:0"}
        for name, value in (identity | {"energy": "", "power": "", "pids": ""}).items():
            _write(self._folder / name, value)
        self.set("limit_range", f"{1000 * LEAST_LIMIT} {1000 * DEFAULT_LIMIT}")
        self.set("limits_set", "")
        self.limit = DEFAULT_LIMIT
        _write(settings / "nvml/driver", "550.54.15")
        _write(settings / "nvml/count", index + 1)
        self.publish(time.monotonic())

    @property
    def limit(self) -> int:
        """In watts."""
        return int((self._folder / "limit_milliwatts").read_text()) // 1000

    @limit.setter
    def limit(self, watts: int) -> None:
        self.set("limit_milliwatts", 1000 * watts)

    @property
    def limits_set(self) -> list[int]:
        """All that NVML has been given."""
        return [int(line) // 1000 for line in (self._folder / "limits_set").read_text().split()]

    @property
    def limit_changed(self) -> float:
        """When, on the clock of `time.monotonic`."""
        return (self._folder / "limit_milliwatts").stat().st_mtime - time.time() + time.monotonic()

    def set(self, name: str, value: object) -> None:
        _write(self._folder / name, value)

    def publish(self, now: float) -> None:
        """Tells the stand-in the present power."""
        watts = self.power.watts(now)
        _write(self._folder / "load", f"{watts:.0f} {1000 * self.power.joules(now):.0f} {1e6 * now:.0f}")
        _write(self._folder / "utilization", "95 40" if watts > GPU_IDLE_WATTS else "0 0")


def _write(file: Path, value: object) -> None:
    """Replaces the file whole, so that the stand-in never sees half of it."""
    file.parent.mkdir(parents=True, exist_ok=True)
    file.with_suffix(".new").write_text(str(value))
    file.with_suffix(".new").rename(file)
