"""Runs the tests in test_*.py, each in a guest of its own."""

import sys
from unittest import mock

from cluster import suite

from .guest import guest_root

if __name__ == "__main__":
    # The cluster's runner, pointed at this folder and at the guest's root.
    with mock.patch.multiple(suite, __file__=__file__, __package__=__package__, slurm_root=guest_root):
        sys.exit(suite.main())
