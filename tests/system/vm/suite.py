"""Runs the tests in test_*.py, each in a guest of its own."""

import sys

from cluster import suite

from .guest import guest_root

if __name__ == "__main__":
    sys.exit(suite.main("vm", guest_root))
