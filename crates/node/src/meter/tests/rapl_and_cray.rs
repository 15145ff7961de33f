//! RAPL and Cray's counters, on fixture trees.

use super::*;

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
    for values in [[41000, 41100, 41200, 41300, 41, 41500, 41600], [3950, 4050, 4150, 4250, 55, 155, 255]] {
        let (root, hardware) = tree();
        let zone = root.path().join("sys/class/powercap/intel-rapl:0");
        put(&zone, "name", "package-0");
        put(&zone, "energy_uj", 1);
        let mut meter = source("rapl").unwrap().open(&hardware).unwrap();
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
fn crays_counters_are_read_with_and_without_timestamps() {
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
