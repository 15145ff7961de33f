"""A BMC as a function from requests to replies. It knows no transport and never sleeps."""

import enum
import math
import struct
import time
from typing import NamedTuple

from .power import Power

#: Seconds between the moves of the XCC's counter.
TICK = 0.05
#: The counter's joules are 32 bits wide.
WRAP = 2**32

# IANA enterprise numbers. The second is the one reserved for examples.
_LENOVO, _OTHER_MAKER = 19046, 32473

# Completion codes.
_OK, _BUSY, _UNKNOWN_COMMAND, _BAD_DATA, _STARTING = b"\x00", b"\xc0", b"\xc1", b"\xcc", b"\xd2"


class Kind(enum.Enum):
    """The one way in which a BMC reports power."""

    XCC_COUNTER = enum.auto()
    XCC_WATTS = enum.auto()
    DCMI = enum.auto()


class Reply(NamedTuple):
    """The completion code with its data, and the seconds that the transport must hold them back."""

    data: bytes
    delay: float


class Bmc:
    """Reports `power`. The public attributes are its faults, and may be set at any time."""

    def __init__(self, power: Power, kind: Kind = Kind.XCC_COUNTER) -> None:
        #: Seconds that each reply takes. Raise it for a slow BMC.
        self.latency = 0.010
        #: Seconds more that the next reply alone takes.
        self.late = 0.0
        #: Answers nothing.
        self.mute = False
        #: Answers everything with "node busy".
        self.busy = False
        #: What the chassis does when power returns: 0 stays off, 1 as before, 2 turns on.
        self.restore_policy = 0
        #: When each request came, answered or not.
        self.requests: list[float] = []
        self._power, self._kind = power, kind
        self._starting_until = -math.inf
        self.set_counter(5_000_000)

    def set_counter(self, joules: float) -> None:
        """Makes the counter read `joules` now. A little under `WRAP`, it soon wraps."""
        self._counter_offset = joules - self._power.joules(_last_tick())

    def counter(self) -> float:
        """The joules that the XCC would report now."""
        return max(self._power.joules(_last_tick()) + self._counter_offset, 0) % WRAP

    def reset(self, seconds: float = 0.0) -> None:
        """Restarts: refuses requests for `seconds`, and counts from zero."""
        self._starting_until = time.monotonic() + seconds
        self.set_counter(0)

    def answer(self, netfn: int, command: int, data: bytes) -> Reply | None:
        """Serves a request with the readings of this moment. None means that no reply comes."""
        self.requests.append(time.monotonic())
        if self.mute:
            return None
        delay, self.late = self.latency + self.late, 0.0
        return Reply(self._serve(netfn, command, data), delay)

    def _serve(self, netfn: int, command: int, data: bytes) -> bytes:
        if time.monotonic() < self._starting_until:
            return _STARTING
        if self.busy:
            return _BUSY
        match netfn, command:
            case 0x06, 0x01:
                return _OK + self._device_id()
            case 0x00, 0x01:
                return _OK + bytes([self.restore_policy << 5 | 1, 0, 0])
            case 0x00, 0x06:
                return self._set_restore_policy(data)
            case 0x2C, 0x02 if self._kind is Kind.DCMI:
                return self._dcmi_reading(data)
            case 0x3A, 0x32 if self._kind is not Kind.DCMI:
                return self._xcc_reading(data)
        return _UNKNOWN_COMMAND

    def _device_id(self) -> bytes:
        maker = _OTHER_MAKER if self._kind is Kind.DCMI else _LENOVO
        # Device 0x20, revision 1, firmware 1.00, IPMI 2.0, a chassis device; then maker and product.
        return bytes([0x20, 1, 1, 0, 0x02, 0x80]) + maker.to_bytes(3, "little") + b"\x01\x00"

    def _set_restore_policy(self, data: bytes) -> bytes:
        if len(data) != 1 or data[0] > 3:
            return _BAD_DATA
        if data[0] != 3:  # 3 only asks which policies there are
            self.restore_policy = data[0]
        return _OK + bytes([0b111])

    def _dcmi_reading(self, data: bytes) -> bytes:
        if data != b"\xdc\x01\x00\x00":
            return _BAD_DATA
        watts = round(self._power.watts(time.monotonic()))
        # Minimum, maximum and average are unlike the current figure, to catch a reader that takes them.
        return _OK + struct.pack("<BHHHHIIB", 0xDC, watts, 11, 9999, 77, int(time.time()), 1000, 0x40)

    def _xcc_reading(self, data: bytes) -> bytes:
        if data != b"\x04\x02\x00\x00\x00":
            return _BAD_DATA
        tick = _last_tick()
        clock = struct.pack("<IH", *divmod(int((time.time() - time.monotonic() + tick) * 1000), 1000))
        if self._kind is Kind.XCC_WATTS:
            samples = 20
            return _OK + struct.pack("<HIH24x", samples, round(samples * self._power.watts(tick)), 0) + clock
        fifo_index = round(tick / TICK) % 2**16
        return _OK + struct.pack("<HIH", fifo_index, *divmod(int(self.counter() * 1000), 1000)) + clock


def _last_tick() -> float:
    return math.floor(time.monotonic() / TICK) * TICK
