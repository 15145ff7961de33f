"""A private root filesystem with the distribution's Slurm, munge and MariaDB.

The packages are only downloaded and unpacked, with a package database of their own. None of their
scripts runs, so nothing on this machine is installed, upgraded or started.
"""

import fcntl
import hashlib
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

CACHE = Path(os.environ.get("SJOULE_TEST_CACHE") or "/var/cache/sjoule-test")
#: A file of apt sources to use instead of this machine's, for another release of Slurm.
_SOURCES = os.environ.get("SJOULE_TEST_SOURCES")

#: Raise this when a root that is already cached would no longer do.
_RECIPE = 2
# Older releases have all of Slurm's plugins in one package, hence the pattern.
_PACKAGES = (
    "?essential",
    "busybox",
    "hdf5-tools",
    "mariadb-server",
    "mount",
    "munge",
    "procps",
    "python3-minimal",
    "slurm-client",
    "slurmctld",
    "slurmd",
    "slurmdbd",
    '?name("^slurm-wlm-(basic|hdf5|ipmi|mysql)-plugins?$") !?virtual',
)

#: MariaDB's options for the data folder that the root holds.
DATABASE = "--no-defaults --user=root --datadir=/var/lib/mysql --innodb-log-file-size=8M"


def slurm_root(*extra_packages: str) -> Path:
    """The root, built on first use. It is shared: mount it read-only or under an overlay.

    It has an empty database for `mariadbd DATABASE`, the stock users, and no configuration.
    """
    if os.geteuid() != 0:
        sys.exit("the test cluster needs root for its namespaces; run it through make, which uses sudo")
    os.umask(0o022)  # sudo keeps the caller's, and the root has users other than root
    packages = (*_PACKAGES, *extra_packages)
    origin = Path(_SOURCES).read_text() if _SOURCES else platform.freedesktop_os_release()["PRETTY_NAME"]
    root = CACHE / f"root-{hashlib.sha256(repr((_RECIPE, origin, packages)).encode()).hexdigest()[:12]}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with root.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not root.exists():
            print(f"Unpacking Slurm, munge and MariaDB into {root} (once)", file=sys.stderr)
            scratch = root.with_suffix(".partial")
            shutil.rmtree(scratch, ignore_errors=True)  # of a run that was interrupted
            _unpack(_download(packages, scratch), scratch / "root")
            _set_up(scratch / "root")
            (scratch / "root").rename(root)
            shutil.rmtree(scratch)
    return root


def _download(packages: tuple[str, ...], scratch: Path) -> list[Path]:
    for folder in ("lists/partial", "archives/partial"):
        (scratch / folder).mkdir(parents=True)
    (scratch / "status").touch()
    # Read after the machine's own settings: its mirrors and keys apply, its hooks do not.
    settings = scratch / "apt.conf"
    settings.write_text(
        f'Dir::State::status "{scratch}/status"; Dir::State::lists "{scratch}/lists";\n'
        f'Dir::State::extended_states "{scratch}/states"; Dir::Cache "{scratch}";\n'
        'APT::Sandbox::User "root"; Acquire::Languages "none"; Debug::NoLocking "true";\n'
        "#clear APT::Update;\n#clear DPkg;\n"
        + (f'Dir::Etc::sourcelist "{Path(_SOURCES).resolve()}"; Dir::Etc::sourceparts "-";\n' if _SOURCES else "")
    )
    # A third party's broken repository need not matter; the download says so if it does.
    _run("apt-get", "-c", settings, "update", check=False)
    _run("apt-get", "-c", settings, "install", "--yes", "--download-only", "--no-install-recommends", *packages)
    return sorted((scratch / "archives").glob("*.deb"))


def _unpack(archives: list[Path], root: Path) -> None:
    for folder in ("bin", "sbin", "lib", "lib64"):
        (root / "usr" / folder).mkdir(parents=True)
        (root / folder).symlink_to(f"usr/{folder}")
    script = 'dpkg-deb --fsys-tarfile "$1" | tar -xC "$2" --keep-directory-symlink --exclude=./usr/share/doc'
    for archive in archives:
        _run("bash", "-o", "pipefail", "-c", script, "unpack", archive, root)
    root.chmod(0o755)


def _set_up(root: Path) -> None:
    """The little of the packages' own scripts that the daemons need."""
    for table in ("passwd", "group"):
        shutil.copy(root / f"usr/share/base-passwd/{table}.master", root / "etc" / table)
    (root / "usr/bin/awk").symlink_to("busybox")
    for program in list(root.glob("usr/*bin/*-wlm")):
        program.with_name(program.name.removesuffix("-wlm")).symlink_to(program.name)
    inside = f"ldconfig && mariadb-install-db {DATABASE} --skip-test-db --skip-name-resolve --force"
    script = 'mount --rbind /dev "$1/dev" && exec chroot "$1" env -i PATH=/usr/sbin:/usr/bin sh -c "$2"'
    _run("unshare", "--mount", "--net", "--pid", "--kill-child", "sh", "-c", script, "set-up", root, inside)
    # slurmdbd would make its database, but MariaDB's client 3.4.10 is unusable after the first, failed connect.
    (root / "var/lib/mysql/slurm_acct_db").mkdir()


def _run(*command: str | Path, check: bool = True) -> None:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    if check and done.returncode:
        sys.exit(f"cannot build the test cluster's root, because {command[0]} failed:\n{done.stdout[-2000:]}")
