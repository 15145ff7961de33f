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
#: Late watts are the mean over this many seconds, and are renewed as often.
WINDOW = 5.0
#: The SDR record of the sensor that shows late watts too.
SENSOR_RECORD = 1
_SENSOR_STEP = 4  # watts for each count of its one byte

# IANA enterprise numbers. The second is the one reserved for examples.
_LENOVO, _OTHER_MAKER = 19046, 32473

# Completion codes.
_OK, _BUSY, _UNKNOWN_COMMAND, _BAD_DATA, _STARTING = b"\x00", b"\xc0", b"\xc1", b"\xcc", b"\xd2"


class Kind(enum.Enum):
    """How a BMC reports power."""

    XCC_COUNTER = enum.auto()
    XCC_WATTS = enum.auto()
    DCMI = enum.auto()
    #: As most BMCs are. An SDR sensor has the same figure, since Slurm's ipmi plugin reads no DCMI before 23.02.
    LATE_DCMI = enum.auto()


class Reply(NamedTuple):
    """The completion code with its data, and the seconds that the transport must hold them back."""

    data: bytes
    delay: float
    #: It never arrives, and holds up no later request.
    is_lost: bool = False


class Bmc:
    """Reports `power`. The public attributes are its faults, and may be set at any time."""

    def __init__(self, power: Power, kind: Kind = Kind.XCC_COUNTER) -> None:
        #: Seconds that each reply takes. Raise it for a slow BMC.
        self.latency = 0.010
        #: Seconds more that the next reply alone takes.
        self.late = 0.0
        #: The next reply alone is lost.
        self.loses_next = False
        #: Answers nothing.
        self.mute = False
        #: Answers everything with "node busy".
        self.busy = False
        #: What the chassis does when power returns: 0 stays off, 1 as before, 2 turns on.
        self.restore_policy = 0
        #: When each request came, answered or not.
        self.requests: list[float] = []
        self._power, self._kind = power, kind
        self._is_xcc = kind in (Kind.XCC_COUNTER, Kind.XCC_WATTS)
        self._starting_until = -math.inf
        self.set_counter(5_000_000)

    def set_counter(self, joules: float) -> None:
        """Makes the counter read `joules` now. A little under `WRAP`, it soon wraps."""
        self._counter_offset = joules - self._power.joules(_last_tick())

    def counter(self) -> float:
        """The joules that the XCC would report now."""
        return max(self._power.joules(_last_tick()) + self._counter_offset, 0) % WRAP

    def watts(self, at: float) -> float:
        """The watts that DCMI would report at that time."""
        if self._kind is not Kind.LATE_DCMI:
            return self._power.watts(at)
        renewed = math.floor(at / WINDOW) * WINDOW
        return self._power.between(renewed - WINDOW, renewed) / WINDOW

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
        is_lost, self.loses_next = self.loses_next, False
        return Reply(self._serve(netfn, command, data), delay, is_lost)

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
            case 0x2C, 0x02 if not self._is_xcc:
                return self._dcmi_reading(data)
            case 0x3A, 0x32 if self._is_xcc:
                return self._xcc_reading(data)
            case (0x0A, 0x20 | 0x22 | 0x23) | (0x04, 0x2D) if self._kind is Kind.LATE_DCMI:
                return _OK + self._sensor(command, data)
        return _UNKNOWN_COMMAND

    def _device_id(self) -> bytes:
        maker = _LENOVO if self._is_xcc else _OTHER_MAKER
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
        watts = round(self.watts(time.monotonic()))
        # Minimum, maximum and average are unlike the current figure, to catch a reader that takes them.
        return _OK + struct.pack("<BHHHHIIB", 0xDC, watts, 11, 9999, 77, int(time.time()), 1000, 0x40)

    def _sensor(self, command: int, data: bytes) -> bytes:
        match command:
            case 0x20:  # the repository: its version, one record, no room, when it changed, it takes reservations
                return struct.pack("<BHHIIB", 0x51, 1, 0, 1000, 1000, 0x02)
            case 0x22:  # a reservation
                return struct.pack("<H", 7)
            case 0x23:  # that no record follows, and a part of this one
                return b"\xff\xff" + _sensor_record()[data[4] :][: data[5]]
        # The reading, that the sensor is being scanned, and that it has crossed no threshold.
        return bytes([min(round(self.watts(time.monotonic()) / _SENSOR_STEP), 255), 0xC0, 0])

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


def _sensor_record() -> bytes:
    """A Full Sensor Record: table 43-1 of IPMI 2.0."""
    name = b"System Power"
    key = bytes([0x20, 0, 1])  # the BMC's sensor 1
    kind = bytes([0x07, 1, 0x7F, 0x40, 0x0B, 0x01])  # on the system board; "other units"; it has thresholds
    scale = struct.pack("<6x BBB B B5x", 0, 6, 0, 0, _SENSOR_STEP)  # unsigned watts; linear; M
    body = key + kind + scale + bytes(17) + bytes([0xC0 | len(name)]) + name
    return struct.pack("<HBBB", SENSOR_RECORD, 0x51, 1, len(body)) + body


def _last_tick() -> float:
    return math.floor(time.monotonic() / TICK) * TICK
