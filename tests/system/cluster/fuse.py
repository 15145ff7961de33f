"""Just enough of the kernel's FUSE protocol (<linux/fuse.h>, 7.26) to play sysfs and a device file.

The product then runs as it is shipped, with real system calls and real permission checks.
"""

import errno
import heapq
import itertools
import os
import select
import stat
import struct
import threading
import time
from collections.abc import Callable, Mapping
from enum import IntEnum
from pathlib import PurePosixPath
from typing import NamedTuple


class Handle:
    """One open file. Each method may raise OSError."""

    #: Call this when `readable` turns true.
    wake_pollers: Callable[[], None] = staticmethod(lambda: None)

    def read(self, offset: int) -> bytes:
        """The contents from `offset` on."""
        raise OSError(errno.EINVAL, "not for reading")

    def write(self, data: bytes) -> None:
        raise OSError(errno.EINVAL, "not for writing")

    def ioctl(self, caller: int, request: int, argument: int) -> None:
        raise OSError(errno.ENOTTY, "not a device")

    def readable(self) -> bool:
        return True


class File(NamedTuple):
    permissions: int
    open: Callable[[], Handle]


class _Op(IntEnum):
    LOOKUP = 1
    FORGET = 2
    GETATTR = 3
    OPEN = 14
    READ = 15
    WRITE = 16
    RELEASE = 18
    INIT = 26
    OPENDIR = 27
    READDIR = 28
    RELEASEDIR = 29
    INTERRUPT = 36
    IOCTL = 39
    POLL = 40
    BATCH_FORGET = 42


_REQUEST = struct.Struct("<IIQQIII4x")  # length, operation, serial, inode, uid, gid, pid
_ATOMIC_O_TRUNC, _DIRECT_IO, _NOTIFY_POLL = 1 << 3, 1, 1
_CACHE_SECONDS = 3600  # names and modes never change


class Server:
    """Serves a fixed tree from one thread, until it is unmounted."""

    def __init__(self) -> None:
        self.descriptor = os.open("/dev/fuse", os.O_RDWR)
        self._serials = itertools.count(1)
        self._handles: dict[int, Handle] = {}
        self._timers: list[tuple[float, int, Callable[[], None]]] = []

    @property
    def mount_options(self) -> str:
        return f"fd={self.descriptor},rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions"

    def serve(self, files: Mapping[str, File]) -> None:
        """Starts serving, once `descriptor` is mounted. Folders are implied by the files' absolute paths."""
        self._files = {PurePosixPath(path): file for path, file in files.items()}
        # An inode's number is its place here, from 1. The root sorts first, as FUSE requires.
        self._paths = sorted({path for file in self._files for path in (file, *file.parents)})
        threading.Thread(target=self._run, daemon=True).start()

    def call_at(self, when: float, action: Callable[[], None]) -> None:
        """Runs `action` in the server's thread. Only handles and other actions may call this."""
        heapq.heappush(self._timers, (when, next(self._serials), action))

    def _run(self) -> None:
        os.set_blocking(self.descriptor, False)
        while True:
            while self._timers and self._timers[0][0] <= time.monotonic():
                heapq.heappop(self._timers)[2]()
            pause = max(self._timers[0][0] - time.monotonic(), 0) if self._timers else None
            select.select([self.descriptor], [], [], pause)  # poll would round the pause up to a millisecond
            try:
                self._dispatch(os.read(self.descriptor, 16384))
            except BlockingIOError:
                pass
            except OSError as error:
                if error.errno not in (errno.ENODEV, errno.ECONNABORTED):
                    raise
                os.close(self.descriptor)
                return

    def _dispatch(self, request: bytes) -> None:
        _, operation, serial, inode, _, _, caller = _REQUEST.unpack_from(request)
        if operation in (_Op.FORGET, _Op.BATCH_FORGET, _Op.INTERRUPT):
            return
        try:
            code, reply = 0, self._perform(operation, self._paths[inode - 1], caller, request[_REQUEST.size :])
        except OSError as error:
            code, reply = -(error.errno or errno.EIO), b""
        self._send(code, serial, reply)

    def _send(self, code: int, serial: int, body: bytes) -> None:
        try:
            os.write(self.descriptor, struct.pack("<IiQ", 16 + len(body), code, serial) + body)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENODEV):  # the caller or the mount has gone
                raise

    def _perform(self, operation: int, path: PurePosixPath, caller: int, body: bytes) -> bytes:
        match operation:
            case _Op.INIT:
                return struct.pack("<IIII4xI40x", 7, 26, 0, _ATOMIC_O_TRUNC, 4096)
            case _Op.LOOKUP:
                child = path / os.fsdecode(body.rstrip(b"\0"))
                if child not in self._paths:
                    raise OSError(errno.ENOENT, "no such file")
                return struct.pack("<Q8xQQ8x", self._inode(child), _CACHE_SECONDS, _CACHE_SECONDS) + self._stat(child)
            case _Op.GETATTR:
                return struct.pack("<Q8x", _CACHE_SECONDS) + self._stat(path)
            case _Op.OPENDIR:
                return bytes(16)
            case _Op.READDIR:
                return self._list(path, *struct.unpack_from("<8xQ", body))
            case _Op.RELEASEDIR:
                return b""
            case _Op.OPEN:
                number = next(self._serials)
                self._handles[number] = self._files[path].open()
                return struct.pack("<QI4x", number, _DIRECT_IO)
            case _Op.RELEASE:
                del self._handles[struct.unpack_from("<Q", body)[0]]
                return b""
            case _Op.READ | _Op.WRITE | _Op.IOCTL | _Op.POLL:
                return self._use(operation, self._handles[struct.unpack_from("<Q", body)[0]], caller, body)
        raise OSError(errno.ENOSYS, "not simulated")

    def _use(self, operation: int, handle: Handle, caller: int, body: bytes) -> bytes:
        match operation:
            case _Op.READ:
                offset, size = struct.unpack_from("<8xQI", body)
                return handle.read(offset)[:size]
            case _Op.WRITE:
                handle.write(body[40:])
                return struct.pack("<I4x", len(body) - 40)
            case _Op.IOCTL:
                handle.ioctl(caller, *struct.unpack_from("<12xIQ", body))
                return bytes(16)
            case _:
                handle.wake_pollers = lambda: self._send(_NOTIFY_POLL, 0, body[8:16])
                return struct.pack("<I4x", select.POLLIN if handle.readable() else 0)

    def _inode(self, path: PurePosixPath) -> int:
        return self._paths.index(path) + 1

    def _mode(self, path: PurePosixPath) -> int:
        return stat.S_IFREG | self._files[path].permissions if path in self._files else stat.S_IFDIR | 0o755

    def _stat(self, path: PurePosixPath) -> bytes:
        return struct.pack("<QQ44xII20x", self._inode(path), 4096, self._mode(path), 1)

    def _list(self, folder: PurePosixPath, start: int) -> bytes:
        listing = b""
        children = [path for path in self._paths[1:] if path.parent == folder]
        for following, child in enumerate(children[start:], start + 1):
            name = child.name.encode()
            listing += struct.pack("<QQII", self._inode(child), following, len(name), self._mode(child) >> 12)
            listing += name + bytes(-len(name) % 8)
        return listing
