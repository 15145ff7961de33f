"""Runs the tests in test_*.py, several at a time, each in a cluster of its own."""

import argparse
import importlib
import pkgutil
import signal
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from .root import slurm_root

Test = Callable[[], None]


def _find_tests(package: str) -> list[Test]:
    names = [module.name for module in pkgutil.iter_modules(importlib.import_module(package).__path__)]
    modules = [importlib.import_module(f"{package}.{name}") for name in names if name.startswith("test_")]
    return [test for module in modules for name, test in vars(module).items() if name.startswith("test_")]


def _attempt(test: Test) -> tuple[bool, str]:
    began = time.monotonic()
    try:
        test()
    except Exception:
        return False, f"FAILED  {test.__name__}\n{traceback.format_exc()}"
    return True, f"ok      {test.__name__} ({time.monotonic() - began:.0f} s)"


def main(package: str | None = None, root: Callable[[], Path] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the tests that have one of these in their name")
    parser.add_argument("--jobs", type=int, default=3, help="clusters at a time (default: %(default)s)")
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
    passed = 0
    with ThreadPoolExecutor(options.jobs) as pool:
        for attempt in as_completed([pool.submit(_attempt, test) for test in tests]):
            succeeded, report = attempt.result()
            passed += succeeded
            print(report, flush=True)
    print(f"{passed} passed, {len(tests) - passed} failed")
    return 0 if passed == len(tests) else 1


if __name__ == "__main__":
    sys.exit(main())
