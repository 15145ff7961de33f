"""Connects the simulated BMC to qemu's KCS interface, in the framing of its `ipmi-bmc-extern` device."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from cluster.bmc import Bmc

_END_OF_MESSAGE, _END_OF_COMMAND, _ESCAPE = 0xA0, 0xA1, 0xAA
_ESCAPED_BIT = 0x10
_REPLY_BIT = 1 << 2  # the lowest of the network function, above the unit's two


def serve(bmc: Bmc, path: Path) -> None:
    """Listens at `path`, and answers qemu from a thread until it hangs up."""
    listener = socket.socket(socket.AF_UNIX)
    # Through a descriptor, because the whole path may be too long for a socket's address.
    folder = os.open(path.parent, os.O_PATH)
    listener.bind(f"/proc/self/fd/{folder}/{path.name}")
    os.close(folder)
    listener.listen()
    threading.Thread(target=_answer, args=(bmc, listener), daemon=True).start()


def _answer(bmc: Bmc, listener: socket.socket) -> None:
    with listener, listener.accept()[0] as qemu, contextlib.suppress(ConnectionError):
        for sequence, function, command, *data, _checksum in _messages(qemu):
            if reply := bmc.answer(function >> 2, command, bytes(data)):
                time.sleep(reply.delay)
                qemu.sendall(_frame(bytes([sequence, function | _REPLY_BIT, command]) + reply.data))


def _messages(qemu: socket.socket) -> Iterator[bytes]:
    message, escaped = bytearray(), False
    while received := qemu.recv(256):
        for byte in received:
            if byte == _END_OF_MESSAGE:
                yield bytes(message)
            if byte in (_END_OF_MESSAGE, _END_OF_COMMAND):
                message.clear()
            elif byte != _ESCAPE:
                message.append(byte & ~_ESCAPED_BIT if escaped else byte)
            escaped = byte == _ESCAPE


def _frame(message: bytes) -> bytes:
    special = (_END_OF_MESSAGE, _END_OF_COMMAND, _ESCAPE)
    checked = message + bytes([-sum(message) % 256])
    escaped = (bytes([_ESCAPE, byte | _ESCAPED_BIT] if byte in special else [byte]) for byte in checked)
    return b"".join(escaped) + bytes([_END_OF_MESSAGE])
