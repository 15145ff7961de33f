"""Linux's /dev/ipmi0 (<linux/ipmi.h>) in front of a simulated BMC."""

import ctypes
import errno
import time
from collections import deque
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

from .bmc import Bmc, Reply
from .fuse import Handle, Server

#: What the real driver makes of a BMC that stays silent: "timeout", after 4 s.
_TIMED_OUT = Reply(b"\xc3", 4.0)
_RESPONSE = 1


class _Request(ctypes.Structure):
    _fields_ = (
        ("address", ctypes.c_size_t),
        ("address_length", ctypes.c_uint),
        ("message_id", ctypes.c_long),
        ("netfn", ctypes.c_ubyte),
        ("command", ctypes.c_ubyte),
        ("data_length", ctypes.c_ushort),
        ("data", ctypes.c_size_t),
    )


class _Receipt(ctypes.Structure):
    _fields_ = (("type", ctypes.c_int), ("message", _Request))


class _Message(NamedTuple):
    address: bytes
    id: int
    netfn: int
    command: int
    data: bytes


class Driver:
    """Passes the BMC one request at a time, so that a slow one holds up every user, as over KCS."""

    def __init__(self, bmc: Bmc, server: Server) -> None:
        self._bmc, self._server = bmc, server
        self._queue: deque[tuple[_Message, Callable[[_Message], None]]] = deque()

    def open(self) -> Handle:
        return _User(self)

    def submit(self, request: _Message, deliver: Callable[[_Message], None]) -> None:
        self._queue.append((request, deliver))
        if len(self._queue) == 1:
            self._begin()

    def _begin(self) -> None:
        request, deliver = self._queue[0]
        reply = self._bmc.answer(request.netfn, request.command, request.data) or _TIMED_OUT

        def finish() -> None:
            self._queue.popleft()
            if not reply.is_lost:
                deliver(request._replace(netfn=request.netfn | 1, data=reply.data))
            if self._queue:
                self._begin()

        self._server.call_at(time.monotonic() + reply.delay, finish)


class _User(Handle):
    """The ioctls hold pointers, which FUSE does not follow, so this works on the caller's memory."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._inbox: deque[_Message] = deque()

    def readable(self) -> bool:
        return bool(self._inbox)

    def ioctl(self, caller: int, request: int, argument: int) -> None:
        with open(f"/proc/{caller}/mem", "r+b", buffering=0) as memory:
            match chr(request >> 8 & 0xFF), request & 0xFF:
                case "i", 11 | 12:  # RECEIVE_MSG_TRUNC, RECEIVE_MSG
                    self._receive(memory, argument)
                case "i", 13 | 21:  # SEND_COMMAND, SEND_COMMAND_SETTIME
                    self._send(memory, argument)
                case "i", 16 | 17:  # SET_GETS_EVENTS_CMD, SET_MY_ADDRESS_CMD
                    pass
                case "i", 18:  # GET_MY_ADDRESS_CMD
                    _poke(memory, argument, bytes(ctypes.c_uint(0x20)))
                case _:
                    super().ioctl(caller, request, argument)

    def _send(self, memory: BinaryIO, at: int) -> None:
        sent = _Request.from_buffer_copy(_peek(memory, at, ctypes.sizeof(_Request)))
        address = _peek(memory, sent.address, sent.address_length)
        data = _peek(memory, sent.data, sent.data_length)
        self._driver.submit(_Message(address, sent.message_id, sent.netfn, sent.command, data), self._deliver)

    def _deliver(self, reply: _Message) -> None:
        self._inbox.append(reply)
        self.wake_pollers()

    def _receive(self, memory: BinaryIO, at: int) -> None:
        if not self._inbox:
            raise OSError(errno.EAGAIN, "no reply yet")
        room = _Receipt.from_buffer_copy(_peek(memory, at, ctypes.sizeof(_Receipt))).message
        reply = self._inbox.popleft()
        address, data = reply.address[: room.address_length], reply.data[: room.data_length]
        _poke(memory, room.address, address)
        _poke(memory, room.data, data)
        filled = _Request(room.address, len(address), reply.id, reply.netfn, reply.command, len(data), room.data)
        _poke(memory, at, bytes(_Receipt(_RESPONSE, filled)))
        if data != reply.data:
            raise OSError(errno.EMSGSIZE, "the reply was cut short")


def _peek(memory: BinaryIO, at: int, size: int) -> bytes:
    memory.seek(at)
    return memory.read(size)


def _poke(memory: BinaryIO, at: int, data: bytes) -> None:
    memory.seek(at)
    memory.write(data)
