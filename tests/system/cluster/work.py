"""Work that is never steady, as real work is not."""

import math
import random
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

#: Seconds between the changes of the noise, and its standard deviation as a part of the load.
_NOISE_PERIOD, _NOISE = 0.25, 0.1


class Work(NamedTuple):
    """Draws about `watts` for the first `duty` of each `period` of seconds, on that GPU or else on the processors."""

    watts: int
    period: float = 2.5
    duty: float = 0.7
    gpu: int | None = None


#: A training loop computes, and then waits for its next batch.
TRAINING = Work(500)
#: Such as copying the results.
LIGHT = Work(40, duty=1.0)


class Run:
    """Does `work` from now until `stop`, by calling `add` with each change of its watts."""

    def __init__(self, work: Work, add: Callable[[int], object], seed: str) -> None:
        self._work, self._add, self._chance = work, add, random.Random(seed)
        self._began, self._watts = time.monotonic(), 0
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(self._change(),), daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()
        self._add(-self._watts)

    def _run(self, pause: float) -> None:
        while not self._stopped.wait(pause):
            pause = self._change()

    def _change(self) -> float:
        """Sets the present watts, and returns the seconds until the next change."""
        work = self._work
        phase, busy = math.fmod(time.monotonic() - self._began, work.period), work.duty * work.period
        watts = max(round(work.watts * self._chance.gauss(1, _NOISE)), 0) if phase < busy else 0
        self._add(watts - self._watts)
        self._watts = watts
        return min(busy - phase, _NOISE_PERIOD) if phase < busy else work.period - phase
