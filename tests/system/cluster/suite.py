"""Runs the tests in test_*.py, several at a time, each in a cluster of its own."""

import argparse
import importlib
import pkgutil
import signal
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from unittest import SkipTest

from .root import slurm_root

Test = Callable[[], None]


def _find_tests(package: str) -> list[Test]:
    names = [module.name for module in pkgutil.iter_modules(importlib.import_module(package).__path__)]
    modules = [importlib.import_module(f"{package}.{name}") for name in names if name.startswith("test_")]
    return [test for module in modules for name, test in vars(module).items() if name.startswith("test_")]


def _attempt(test: Test) -> tuple[str, str]:
    """The outcome, and what to say about it."""
    began = time.monotonic()
    try:
        test()
    except SkipTest as reason:
        return "skipped", f"{test.__name__}: {reason}"
    except Exception:
        return "FAILED", f"{test.__name__}\n{traceback.format_exc()}"
    return "ok", f"{test.__name__} ({time.monotonic() - began:.0f} s)"


def main(package: str | None = None, root: Callable[[], Path] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the tests that have one of these in their name")
    parser.add_argument("--jobs", type=int, default=4, help="clusters at a time (default: %(default)s)")
    options = parser.parse_args()
    tests = [
        test
        for test in _find_tests(package or __package__)
        if any(word in test.__name__ for word in options.words or [""])
    ]
    if not tests:
        parser.error("no test has such a name")
    (root or slurm_root)()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the clusters end with this process
    outcomes: Counter[str] = Counter()
    with ThreadPoolExecutor(options.jobs) as pool:
        for attempt in as_completed([pool.submit(_attempt, test) for test in tests]):
            outcome, report = attempt.result()
            outcomes[outcome] += 1
            print(f"{outcome:<8}{report}", flush=True)
    print(f"{outcomes['ok']} passed, {outcomes['FAILED']} failed, {outcomes['skipped']} skipped")
    return 1 if outcomes["FAILED"] else 0


if __name__ == "__main__":
    sys.exit(main())
