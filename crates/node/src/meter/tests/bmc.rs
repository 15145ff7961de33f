//! Each meter, from its probe to the ledger's total.

mod probes;

use std::path::Path;

use tempfile::{TempDir, tempdir};

use super::*;
use crate::config::PowerSensors;
use crate::energy::{Coverage, EventKind, GpuDevice, Ledger, Status};
use crate::ipmi::Request;
use crate::testing::{at, hardware, put, sdr_record, xcc_counter, xcc_watts};

const LENOVO: u32 = 19046;
const OTHER_MAKER: u32 = 10876;

/// The meter that `auto` chose, and what it made of two readings 10 s apart.
#[derive(Debug, PartialEq)]
struct Measured {
    active: String,
    joules: u64,
    components: String,
    warnings: Vec<String>,
}

fn measure(hardware: &Hardware, between: impl FnOnce()) -> Measured {
    let works = |name: &str| Some((name.to_owned(), (source(name)?.open)(hardware).ok()?));
    let mut ledger = Ledger::new(hardware.settings.rules());
    let mut record = |(name, meter): &mut (String, Box<dyn Meter>), seconds| {
        meter.read().is_ok_and(|reading| ledger.record(name, &reading, at(seconds), at(seconds)))
    };
    let mut candidates = hardware.settings.order().into_iter().filter_map(works);
    let mut meters =
        vec![candidates.find_map(|mut meter| record(&mut meter, 0.0).then_some(meter)).expect("a meter")];
    for mut gpu in amdgpu::find(hardware).unwrap_or_default() {
        assert!(record(&mut gpu, 0.0));
        meters.push(gpu);
    }
    between();
    assert!(meters.iter_mut().all(|meter| record(meter, 10.0)));
    let summary = ledger.summary(at(10.0));
    let components: Vec<_> =
        summary.components.iter().map(|part| format!("{}={}", part.name, part.energy.whole())).collect();
    let mut warnings: Vec<_> = ledger
        .take_events()
        .into_iter()
        .filter_map(|event| match event.kind {
            EventKind::Warning(text) => Some(text),
            EventKind::ChannelSkipped(fault) | EventKind::DroppedReading(fault) => Some(fault.to_string()),
            _ => None,
        })
        .collect();
    warnings.dedup();
    Measured {
        active: summary.active.unwrap(),
        joules: summary.energy.whole(),
        components: components.join(" "),
        warnings,
    }
}

fn clean(active: &str, joules: u64, components: &str) -> Measured {
    Measured { active: active.into(), joules, components: components.into(), warnings: Vec::new() }
}

fn on_bmc(maker: u32, mut answer: impl FnMut(u8, u8, &[u8]) -> Option<Vec<u8>> + Send + 'static) -> Hardware {
    hardware(Path::new("/nonexistent"), maker, move |request| {
        Some((0, answer(request.netfn, request.command, &request.data)?))
    })
}

fn with_sensors(mut hardware: Hardware, sensors: &str) -> Hardware {
    hardware.settings.sensors = PowerSensors::parse(sensors);
    hardware
}

fn reason(hardware: &Hardware, name: &str) -> Fault {
    (source(name).unwrap().open)(hardware).and_then(|mut meter| meter.read()).unwrap_err()
}

fn dcmi_reply(power: u16, state: u8) -> Vec<u8> {
    [&[0xDC][..], &power.to_le_bytes().repeat(4), &[0; 8], &[state]].concat()
}

#[test]
fn xcc_in_its_three_forms() {
    let mut millijoules = (1..).map(|count| count * 3_000_000);
    let counter = on_bmc(LENOVO, move |netfn, _, data| {
        (netfn == 0x3A && data[1] == 2).then(|| xcc_counter(millijoules.next().unwrap()))
    });
    assert_eq!(measure(&counter, || ()), clean("xcc", 3000, ""));
    let v2 = on_bmc(LENOVO, |netfn, _, data| (netfn == 0x3A && data[1] == 2).then(|| xcc_watts(100, 35_000)));
    assert_eq!(measure(&v2, || ()), clean("xcc", 3500, ""));
    let tray = on_bmc(LENOVO, |_, _, data| {
        Some(if data[1] == 8 { vec![0, 0, 0, 0, 0, 0, 181, 0, 5, 1, 25, 0, 0, 0] } else { xcc_watts(1, 181) })
    });
    assert_eq!(measure(&tray, || ()), clean("xcc", 4420, "gpus=2610"));
}

#[test]
fn no_oem_command_goes_to_another_makers_bmc_unless_the_site_asks() {
    let mut hardware = on_bmc(OTHER_MAKER, |netfn, _, _| panic!("netfn {netfn:#x} was sent"));
    assert!(
        ["xcc", "dell"]
            .iter()
            .all(|name| matches!(reason(&hardware, name), Fault { kind: FaultKind::Unsupported, .. }))
    );
    hardware = on_bmc(OTHER_MAKER, |_, command, _| (command == 0xB3).then(|| vec![200, 0]));
    hardware.settings.sources = Some(vec!["dell"]);
    assert_eq!(measure(&hardware, || ()), clean("dell", 2000, ""));
}

#[test]
fn aem_falls_back_to_ibms_id_and_to_the_dc_counter() {
    let mut millijoules = (1..).map(|count: u64| count * 2_500_000);
    let hardware = on_bmc(2, move |netfn, command, data| match (netfn, command, data) {
        (0x2E, 0x82, [0x4D, 0x4F, 0, ..]) => Some(vec![0x4D, 0x4F, 0, 1, 2, 0, 9]),
        (0x2E, 0x81, [0x4D, 0x4F, 0, 9, 1, 0x82, 0, 8]) => {
            Some([&data[..3], &millijoules.next()?.to_be_bytes()].concat())
        }
        _ => None,
    });
    assert_eq!(measure(&hardware, || ()), clean("aem", 2500, ""));
}

#[test]
fn dcmi_that_calls_itself_inactive_is_used_if_it_gives_watts() {
    let answering =
        |power| on_bmc(OTHER_MAKER, move |netfn, _, _| (netfn == 0x2C).then(|| dcmi_reply(power, 0)));
    let measured = measure(&answering(319), || ());
    assert_eq!((&*measured.active, measured.joules), ("dcmi", 3190));
    assert!(matches!(&measured.warnings[..], [one] if one.contains("inactive")));
    assert!(matches!(reason(&answering(0), "dcmi"), Fault { kind: FaultKind::Unsupported, .. }));
}

#[test]
fn enhanced_dcmi_asks_for_the_shortest_period() {
    let hardware = on_bmc(OTHER_MAKER, |_, command, data| match (command, data) {
        (1, [0xDC, 5]) => Some(vec![0xDC, 1, 5, 2, 2, 0x41, 0x05]),
        (2, [0xDC, 2, 0x05, 0]) => Some(dcmi_reply(410, 0x40)),
        _ => None,
    });
    assert_eq!(measure(&with_sensors(hardware, "Node=DCMI_ENHANCED"), || ()), clean("dcmi", 4100, ""));
}

/// Serves `records` as a repository, in parts, and cancels the first reservation.
fn repository(records: &[Vec<u8>], request: &Request, reservations: &mut u8) -> Option<(u8, Vec<u8>)> {
    match (request.netfn, request.command, &request.data[..]) {
        (0x0A, 0x22, _) => {
            *reservations += 1;
            Some((0, vec![*reservations, 0]))
        }
        (0x0A, 0x23, [1, _, _, _, 5..=255, _]) => Some((0xC5, vec![])),
        (0x0A, 0x23, &[_, _, id, _, offset, count]) if count <= 16 => {
            let Some(index) = records.iter().position(|record| record[0] == id || id == 0) else {
                return Some((0xCB, vec![]));
            };
            let next = records.get(index + 1).map_or([0xFF; 2], |next| [next[0], 0]);
            Some((
                0,
                next.into_iter()
                    .chain(records[index].iter().copied().skip(offset.into()).take(count.into()))
                    .collect(),
            ))
        }
        _ => None,
    }
}

#[test]
fn node_manager_is_found_where_the_repository_says() {
    let (records, mut reservations) =
        ([vec![4, 0, 0x51, 0xC0, 11, 0x57, 1, 0, 0x0D, 1, 0x2E, 0x30, 0, 0, 0, 0]], 0);
    let hardware = hardware(Path::new("/nonexistent"), OTHER_MAKER, move |request| {
        match (request.command, request.target.bridge) {
            (0xC8, Some((0x2E, 3))) => Some((
                0,
                [&[0x57, 1, 0, [250, 140, 30][usize::from(request.data[4])], 0][..], &[0; 14], &[0x50]]
                    .concat(),
            )),
            _ => repository(&records, request, &mut reservations),
        }
    });
    assert_eq!(measure(&hardware, || ()), clean("nm", 2500, "cpu=1400 memory=300"));
}

#[test]
fn dell_gives_watts_and_says_when_it_has_no_licence() {
    let idrac = on_bmc(674, |netfn, command, _| {
        (netfn == 0x30).then(|| if command == 0xB3 { vec![44, 1] } else { vec![7; 8] })
    });
    assert_eq!(measure(&idrac, || ()), clean("dell", 3000, ""));
    let unlicensed = hardware(Path::new("/nonexistent"), 674, |_| Some((0x6F, vec![])));
    assert!(
        matches!(reason(&unlicensed, "dell"), Fault { kind: FaultKind::Unsupported, cause: text, .. } if text.contains("licence"))
    );
}

/// Sensor N reads `readings[N]`, or is unavailable.
fn with_records(records: Vec<Vec<u8>>, readings: &'static [(u8, u8)]) -> Hardware {
    let mut reservations = 0;
    hardware(Path::new("/nonexistent"), OTHER_MAKER, move |request| match request.command {
        0x2D => Some((
            0,
            readings
                .iter()
                .find(|(id, _)| *id == request.data[0])
                .map_or(vec![0, 0x60], |&(_, raw)| vec![raw, 0x40]),
        )),
        _ => repository(&records, request, &mut reservations),
    })
}

fn supplies() -> Vec<Vec<u8>> {
    let (malformed, volts) = (
        sdr_record(3, 7, "System Power")[..20].to_vec(),
        [&sdr_record(5, 7, "Total")[..21], &[4; 32]].concat(),
    );
    let named = [
        (16, 3, "CPU0 Power"),
        (29, 10, "PS1 Input"),
        (30, 10, "PS1 Output"),
        (32, 10, "PS2 Input"),
        (33, 10, "PS3 Input"),
    ];
    [malformed, volts]
        .into_iter()
        .chain(named.map(|(id, entity, name)| sdr_record(id, entity, name)))
        .collect()
}

#[test]
fn named_sdr_sensors_are_summed_and_labels_become_components() {
    let hardware = || with_records(supplies(), &[(16, 90), (29, 200), (32, 180)]);
    assert_eq!(
        measure(&with_sensors(hardware(), "Node=29,32;Socket0=16"), || ()),
        clean("sdr", 3800, "Socket0=900")
    );
    let bad_label = measure(&with_sensors(hardware(), "Node=29;Fans=99"), || ());
    assert!(
        bad_label.joules == 2000
            && bad_label.warnings[0].contains("Fans is left out: SDR record 99 does not exist")
    );
    for (ids, cause) in [("29,3", "record 3 is cut short"), ("5", "record 5 does not read watts")] {
        assert!(
            matches!(reason(&with_sensors(hardware(), &format!("Node={ids}")), "sdr"), Fault { kind: FaultKind::Failing, cause: text, .. } if text.contains(cause))
        );
    }
}

#[test]
fn unnamed_sdr_sensors_are_the_whole_nodes_or_else_the_supplies_inputs() {
    let readings = &[(16, 90), (29, 200), (30, 170), (32, 180), (40, 240)];
    assert_eq!(measure(&with_records(supplies(), readings), || ()), clean("sdr", 3800, ""));
    let with_total = [&supplies()[..4], &[sdr_record(40, 7, "Pwr Consumption")]].concat();
    assert_eq!(measure(&with_records(with_total, readings), || ()).joules, 2400);
    let only_a_part = with_records(vec![sdr_record(16, 3, "CPU0 Power")], readings);
    assert!(reason(&only_a_part, "sdr").to_string().contains("16 \"CPU0 Power\""));
}

fn tree() -> (TempDir, Hardware) {
    let root = tempdir().unwrap();
    let hardware = hardware(root.path(), OTHER_MAKER, |_| None);
    (root, hardware)
}

/// Zones as folder, name, joules at first, and watts.
fn rapl(zones: &[(&str, &str, u64, u64)], spoil: impl FnOnce(&Path)) -> Measured {
    let (root, hardware) = tree();
    let class = root.path().join("sys/class/powercap");
    let write = |seconds: u64| {
        for (folder, name, start, power) in zones {
            put(&class.join(folder), "name", name);
            put(&class.join(folder), "max_energy_range_uj", 262_143_328_850_u64);
            put(&class.join(folder), "energy_uj", (start + power * seconds) * 1_000_000 % 262_143_328_850);
        }
    };
    write(0);
    measure(&hardware, || {
        write(10);
        spoil(&class);
    })
}

#[test]
fn rapl_adds_packages_and_memory_once_each() {
    let zones = [
        ("intel-rapl:0", "package-0", 262_000, 100),
        ("intel-rapl:0:0", "core", 5, 70),
        ("intel-rapl:0:1", "dram", 5, 10),
        ("intel-rapl:0/intel-rapl:0:1", "dram", 5, 10),
        ("intel-rapl:1", "psys", 5, 400),
        ("intel-rapl/intel-rapl:a", "package-1", 262_000, 100),
        ("intel-rapl/intel-rapl:a/intel-rapl:a:0", "dram", 5, 10),
        ("intel-rapl-mmio:0", "package-0", 9, 101),
        ("intel-rapl-mmio:0:0", "dram", 9, 11),
    ];
    assert_eq!(rapl(&zones, |_| ()), clean("rapl", 2200, "cpu=2000 memory=200"));
}

#[test]
fn rapl_dies_that_mirror_one_counter_are_counted_once() {
    let dies = |second| {
        [("intel-rapl:0", "package-0-die-0", 500, 68), ("intel-rapl:1", "package-0-die-1", second, 68)]
    };
    let mirrored = rapl(&dies(500), |_| ());
    assert_eq!(
        (mirrored.joules, &*mirrored.warnings[0]),
        (680, "package-0-die-1 mirrors package-0-die-0, and is counted once")
    );
    assert_eq!(rapl(&dies(900), |_| ()).joules, 1360);
}

#[test]
fn rapl_without_its_range_is_read_across_a_wrap_and_a_low_reading() {
    use crate::energy::Ledger;
    use crate::testing::at;

    for values in [[41000, 41100, 41200, 41300, 41, 41500, 41600], [3950, 4050, 4150, 4250, 55, 155, 255]] {
        let (root, hardware) = tree();
        let zone = root.path().join("sys/class/powercap/intel-rapl:0");
        put(&zone, "name", "package-0");
        put(&zone, "energy_uj", 1);
        let mut meter = (source("rapl").unwrap().open)(&hardware).unwrap();
        let mut ledger = Ledger::new(hardware.settings.rules());
        for (second, value) in (10..).zip(values) {
            put(&zone, "energy_uj", value * 1_000_000_u64);
            let (reading, now) = (meter.read().unwrap(), at(f64::from(second)));
            assert!(reading.warning.as_ref().unwrap().starts_with("max_energy_range_uj cannot be read"));
            ledger.record("rapl", &reading, now, now);
            ledger.cut(now, Some(&[]));
        }
        assert_eq!(ledger.total(at(16.0)).rounded().whole(), 600, "{values:?}");
    }
}

#[test]
fn a_half_written_file_costs_only_its_own_zone() {
    let zones = [("intel-rapl:0", "package-0", 500, 100), ("intel-rapl:1", "package-1", 500, 100)];
    for content in ["", "15", "x\n"] {
        let measured =
            rapl(&zones, |class| std::fs::write(class.join("intel-rapl:1/energy_uj"), content).unwrap());
        assert!(
            measured.joules == 1000 && measured.warnings[0].contains("intel-rapl:1/energy_uj holds"),
            "{measured:?}"
        );
    }
}

#[test]
fn cray_with_and_without_timestamps() {
    let (root, hardware) = tree();
    let write = |scale: u64| {
        for (file, power, stamp) in [
            ("energy", 900, " 17 us"),
            ("cpu_energy", 200, ""),
            ("accel0_energy", 500, ""),
            ("cpu0_energy", 1, ""),
        ] {
            put(
                root.path(),
                &format!("sys/cray/pm_counters/{file}"),
                format!("{} J{stamp}", 1_360_621_494 + power * scale),
            );
        }
    };
    write(0);
    assert_eq!(measure(&hardware, || write(10)), clean("cray", 9000, "cpu=2000 accel0=5000"));
}

fn chip(root: &TempDir, folder: &str, files: &[(&str, &str)]) {
    files
        .iter()
        .for_each(|(file, content)| put(root.path(), &format!("sys/class/hwmon/{folder}/{file}"), content));
}

fn acpi(root: &TempDir, index: usize, label: &str, power: u64) {
    let files =
        [("name", "power_meter"), ("power1_oem_info", label), ("power1_average", &format!("{power}000000"))];
    chip(root, &format!("hwmon{index}/device"), &files);
}

#[test]
fn the_acpi_meter_covers_the_node_unless_it_measures_nothing() {
    let (root, hardware) = tree();
    chip(&root, "hwmon0", &[("name", "coretemp")]);
    acpi(&root, 1, "", 320);
    assert_eq!(measure(&hardware, || ()), clean("hwmon", 3200, ""));
    acpi(&root, 1, "", 0);
    assert_eq!(
        probe::probe_all(&hardware).iter().find(|probe| probe.name == "hwmon").unwrap().status(),
        Status::Failing
    );
}

#[test]
fn a_grace_module_covers_its_gpu_and_grace_alone_does_not() {
    let (root, hardware) = tree();
    let coverage = || hwmon::open(&hardware).unwrap().read().unwrap().coverage;
    for (index, (kind, power)) in [("SysIO", 5), ("CPU", 70), ("Grace", 100)].into_iter().enumerate() {
        (0..2).for_each(|socket| {
            acpi(&root, 2 * index + socket, &format!("{kind} Power Socket {socket}"), power)
        });
    }
    assert_eq!(
        (measure(&hardware, || ()), coverage()),
        (clean("hwmon", 2000, "cpu=1400"), Coverage::Processors)
    );
    (0..2).for_each(|socket| acpi(&root, 10 + socket, &format!("Module Power Socket {socket}"), 600));
    assert_eq!(
        (measure(&hardware, || ()), coverage()),
        (clean("hwmon", 12_000, "cpu=1400"), Coverage::WholeNode)
    );
}

#[test]
fn amd_sockets_and_gpus_add_up_without_cores_or_apus() {
    let (root, hardware) = tree();
    let write = |joules: u64| {
        let micro = format!("{joules}000000");
        chip(
            &root,
            "hwmon0",
            &[("name", "amd_energy"), ("energy1_label", "Ecore000"), ("energy1_input", &micro)],
        );
        chip(&root, "hwmon0", &[("energy2_label", "Esocket0"), ("energy2_input", &micro)]);
    };
    write(7);
    // The two dies of an MI250, an APU, and a GPU that has no meter.
    chip(
        &root,
        "hwmon1",
        &[("name", "amdgpu"), ("power1_average", "89000000"), ("device/drm/renderD129/dev", "")],
    );
    chip(&root, "hwmon2", &[("name", "amdgpu"), ("power1_input", "0")]);
    chip(&root, "hwmon3", &[("name", "amdgpu"), ("power1_input", "45000000"), ("in1_label", "vddnb")]);
    chip(&root, "hwmon4", &[("name", "amdgpu")]);
    assert_eq!(measure(&hardware, || write(1507)), clean("hwmon", 2390, "cpu=1500 amdgpu0=890 amdgpu1=0"));
    assert_eq!(
        amdgpu::find(&hardware).unwrap()[0].1.read().unwrap().coverage,
        Coverage::Gpu(Some(GpuDevice(129)))
    );
}

#[test]
fn on_a_bare_machine_every_meter_is_absent_and_says_why() {
    let root = tempdir().unwrap();
    let settings = Settings { device: Some(root.path().join("ipmi0")), ..Settings::default() };
    let probes = probe::probe_all(&Hardware { root: root.path().into(), ..Hardware::new(settings) });
    // All but the fake one.
    assert_eq!(probes.len(), SOURCES.len() - 1 + GPU_FAMILIES.len());
    assert!(probes.iter().all(|probe| probe.status() == Status::Absent));
    assert!(probes[0].outcome.as_ref().unwrap_err().to_string().contains("modprobe -a ipmi_si ipmi_devintf"));
}
