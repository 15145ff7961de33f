"""The truth that every simulated meter reports: power that changes in steps, and its integral."""

import threading
import time
from bisect import bisect_right
from typing import NamedTuple


class _Level(NamedTuple):
    since: float
    watts: float
    joules_before: float


class Power:
    """A power draw with its whole history. Times are those of `time.monotonic`."""

    def __init__(self, watts: float) -> None:
        self._levels = [_Level(time.monotonic(), watts, 0.0)]
        self._lock = threading.Lock()

    def add(self, watts: float) -> float:
        """Draws `watts` more from now on (less, if negative), and returns the time of the change."""
        with self._lock:
            now = time.monotonic()
            self._levels.append(_Level(now, self.watts(now) + watts, self.joules(now)))
            return now

    def watts(self, at: float) -> float:
        return self._level(at).watts

    def joules(self, at: float) -> float:
        """Energy since this object was made; negative for earlier times."""
        level = self._level(at)
        return level.joules_before + level.watts * (at - level.since)

    def between(self, start: float, end: float) -> float:
        return self.joules(end) - self.joules(start)

    def peak(self, start: float, end: float) -> float:
        """The most watts drawn in a span."""
        return max([self.watts(start), *(level.watts for level in self._levels if start <= level.since <= end)])

    def _level(self, at: float) -> _Level:
        return self._levels[max(bisect_right(self._levels, at, key=lambda level: level.since) - 1, 0)]
