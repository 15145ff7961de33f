"""Meters whose other end we did not write: OpenIPMI's simulator, and the kernel's ACPI driver."""

import re
import struct
from pathlib import Path

from cluster.jobs import Job
from cluster.node import IDLE_WATTS
from cluster.slurm import wait_for

from .slurm import RESOLUTION, VmCluster, vm_cluster

_PORT = 9002
_WATTS, _VOLTS = 6, 4


def _sensor(number: int, name: str, raw: int, *, unit: int = _WATTS, signed: bool = False, **factors: int) -> str:
    """ipmi_sim's commands for a sensor that reads (m * raw + b * 10^k1) * 10^k2, and for its full record."""
    m, b, k1, k2 = (factors.get(factor, 0) for factor in ("m", "b", "k1", "k2"))
    sensor_type = 3  # Current, as some BMCs call their power sensors
    record = (
        bytes([0x20, 0, number, 7, 1, 0x7F, 0x40, sensor_type, 1, *[0] * 6, 0x80 * signed, unit, 0, 0])
        + bytes([m & 0xFF, m >> 2 & 0xC0, b & 0xFF, b >> 2 & 0xC0, 0, k2 << 4 & 0xF0 | k1 & 0xF, *[0] * 17])
        + bytes([0xC0 | len(name)])
        + name.encode()
    )
    header = struct.pack("<HBBB", number, 0x51, 1, len(record))
    return (
        f"sensor_add 0x20 0 {number} {sensor_type} 1\n"
        f"sensor_set_event_support 0x20 0 {number} enable scanning per-state{' 000000000000000' * 4}\n"
        f"sensor_set_value 0x20 0 {number} {raw & 0xFF} 0\n"
        f"main_sdr_add 0x20 {' '.join(map(hex, header + record))}\n"
    )


def _start_ipmi_sim(slurm: VmCluster, sensors: list[str]) -> None:
    channel = f'name "bmc"\nset_working_mc 0x20\nserial 15 127.0.0.1 {_PORT} codec VM\n'
    bmc = "mc_setbmc 0x20\nmc_add 0x20 0 no-device-sdrs 1 1 0 0x9f 0x7ed9 1\n"
    slurm.sandbox.write("/etc/ipmi/bmc.conf", channel)
    slurm.sandbox.write("/etc/ipmi/bmc.emu", bmc + "".join(sensors) + "mc_enable 0x20\n")
    slurm.run("ipmi_sim -n -c /etc/ipmi/bmc.conf -f /etc/ipmi/bmc.emu -s /tmp >/var/log/ipmi_sim.log 2>&1 &")
    wait_for("ipmi_sim", lambda: slurm.sandbox.listens(_PORT))


def _check_a_step_at(slurm: VmCluster, watts: float) -> None:
    """For a meter that shows a constant, whatever the node's load."""
    slurm.node.power.add(watts - IDLE_WATTS)
    Job(slurm).run(4, watts=0).check(resolution=RESOLUTION)
    assert not slurm.errors(slurm.node)


def test_sdr_sensors_read_as_they_do_in_ipmitool() -> None:
    # Sensor numbers differ from record ids, which the BMC assigns.
    sensors = [
        _sensor(0x31, "12V", 200, unit=_VOLTS, m=6, k2=-2),
        _sensor(0x42, "Plain", 150, m=2),
        _sensor(0x43, "Wide M", 77, m=500, k2=-2),
        _sensor(0x44, "Negative B", 200, m=3, b=-128),
        _sensor(0x45, "Both exponents", 10, m=45, b=25, k1=2, k2=-1),
        _sensor(0x46, "Signed", -60, signed=True, m=-4, b=-7, k1=1),
    ]
    with vm_cluster("EnergyIPMIPowerSensors=Node=IDS") as slurm:
        _start_ipmi_sim(slurm, sensors)
        slurm.boot(slurm.kcs_to(f"host=127.0.0.1,port={_PORT}"))
        slurm.load_ipmi_driver()
        listing = slurm.guest.run("ipmitool -c sdr list; ipmitool sdr dump /run/host/tmp/sdr")
        watts = dict(re.findall(r"^([^,\n]+),([\d.]+),Watts", listing, re.MULTILINE))
        assert sorted(map(float, watts.values())) == [170, 295, 300, 385, 472], listing

        records, ids = slurm.sandbox.path("/tmp/sdr").read_bytes(), []
        while records:
            record, records = records[: 5 + records[4]], records[5 + records[4] :]
            if record[48:].decode() in watts:
                ids.append(str(int.from_bytes(record[:2], "little")))
        slurm.edit("acct_gather.conf", "IDS", ",".join(ids))
        slurm.start()
        total = sum(map(float, watts.values()))
        slurm.await_watts(total, within=0)
        _check_a_step_at(slurm, total)


def test_the_kernel_s_acpi_power_meter_is_found_and_read() -> None:
    with vm_cluster() as slurm:
        slurm.sandbox.write("/tmp/meter.asl", Path(__file__).with_name("power_meter.asl").read_text())
        slurm.run("iasl /tmp/meter.asl")
        slurm.boot("-acpitable file=/tmp/meter.aml")
        slurm.guest.modprobe("acpi_power_meter")
        slurm.start()
        slurm.await_watts(437, within=0)
        _check_a_step_at(slurm, 437)
