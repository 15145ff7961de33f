"""Installs this machine's packages from dist/, each in a clean root of its own."""

import sys

from cluster import suite

from .test_packages import root_with_rpm

if __name__ == "__main__":
    sys.exit(suite.main("package", root_with_rpm))
