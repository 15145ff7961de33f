"""What a process of the sandbox uses, from its folder in /proc."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path


def private_kib(process: Path) -> int:
    """Its anonymous memory, counted page by page: what it shares with no file."""
    return int(re.findall(r"^Anonymous:\s+(\d+)", (process / "smaps_rollup").read_text(), re.MULTILINE)[0])


def count(process: Path, what: str) -> int:
    """Of "fd" or "task"."""
    return len(os.listdir(process / what))


def cpu_seconds(process: Path) -> float:
    """To the nanosecond, and with its threads that have ended; /proc/PID/stat has only hundredths."""
    # The clock that clock_getcpuclockid(3) would give, which Python lacks.
    return time.clock_gettime(~_outer_pid(process) << 3 | 2)


def _outer_pid(process: Path) -> int:
    namespace = (process / "ns/pid").readlink()
    for candidate in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has ended
            if (candidate / "ns/pid").readlink() != namespace:
                continue
            if re.search(rf"^NSpid:.*\t{process.name}$", (candidate / "status").read_text(), re.MULTILINE):
                return int(candidate.name)
    raise ProcessLookupError(process)
