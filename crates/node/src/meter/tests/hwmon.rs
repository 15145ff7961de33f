//! The meters in the hwmon class, on fixture trees.

use std::time::Duration;

use sjoule_energy::{Sample, Value};

use super::*;
use crate::meter::hwmon::{self, hsmp};

fn chip(root: &TempDir, folder: &str, files: &[(&str, &str)]) {
    files.iter().for_each(|(file, content)| put(&root.path().join("sys").join(folder), file, content));
}

/// What `auto` reads: the source, what it covers, and its samples, with `+` before those that count.
fn automatic(root: &TempDir) -> (&'static str, Coverage, String, Option<Duration>) {
    let hardware = hardware(root.path(), 0, |_| None);
    let read = |name| Some((name, source(name)?.open(&hardware).ok()?.read().ok()?));
    let (name, reading) = hardware.settings.order().into_iter().find_map(read).unwrap();
    let describe = |sample: &Sample| {
        let figure = match sample.value.as_ref().unwrap() {
            Value::Counter(counter) => format!("{}J", counter.energy.whole()),
            Value::Watts(power, _) => format!("{}W", power.whole()),
        };
        format!("{}{}={figure}", if sample.counted { "+" } else { "" }, sample.part.name().unwrap_or("node"))
    };
    (
        name,
        reading.coverage,
        reading.samples.iter().map(describe).collect::<Vec<_>>().join(" "),
        reading.window,
    )
}

#[test]
fn an_acpi_meter_with_no_entry_under_hwmon_is_found_and_states_its_window() {
    let root = tempdir().unwrap();
    chip(&root, "bus/acpi/drivers/power_meter", &[("bind", ""), ("ACPI000D:00/power1_average", "320000000")]);
    for (interval, window) in [("300000", Some(Duration::from_secs(300))), ("0", None), ("4294967295", None)]
    {
        chip(&root, "bus/acpi/drivers/power_meter/ACPI000D:00", &[("power1_average_interval", interval)]);
        assert_eq!(automatic(&root), ("hwmon", Coverage::WholeNode, "+node=320W".into(), window));
    }
}

#[test]
fn hsmp_adds_up_its_sockets_and_ampere_its_rails() {
    let root = tempdir().unwrap();
    let rails = [("power1_label", "CPU power"), ("power1_input", "90000000"), ("power2_label", "IO power")];
    chip(&root, "class/hwmon/hwmon0", &rails);
    chip(&root, "class/hwmon/hwmon0", &[("name", "apm_xgene"), ("power2_input", "30000000")]);
    assert_eq!(automatic(&root), ("ampere", Coverage::Processors, "+cpu=90W +cpu=30W".into(), None));
    for (folder, power) in [("class/hwmon/hwmon0", "200000000"), ("class/hwmon/hwmon1", "210000000")] {
        chip(
            &root,
            folder,
            &[("name", "amd_hsmp_hwmon"), ("power1_input", power), ("power1_cap", "400000000")],
        );
    }
    assert_eq!(automatic(&root), ("hsmp", Coverage::Processors, "+cpu=200W +cpu=210W".into(), None));
}

#[test]
fn a_meter_of_the_processors_alone_gives_way_to_rapl_unless_it_is_named() {
    let root = tempdir().unwrap();
    chip(&root, "class/hwmon/hwmon0", &[("name", "amd_hsmp_hwmon"), ("power1_input", "200000000")]);
    chip(
        &root,
        "class/hwmon/hwmon1",
        &[("name", "amd_energy"), ("energy1_label", "Esocket0"), ("energy1_input", "7")],
    );
    assert_eq!(automatic(&root).0, "hwmon");
    let zone = [("name", "package-0"), ("energy_uj", "9"), ("max_energy_range_uj", "65712999613")];
    chip(&root, "class/powercap/intel-rapl:0", &zone);
    assert_eq!(automatic(&root).0, "rapl");
    let mut hardware = hardware(root.path(), 0, |_| None);
    assert!(hsmp::open(&hardware).is_err_and(|fault| fault.is_absence()));
    hardware.settings.sources = Some(vec!["hsmp"]);
    assert!(hsmp::open(&hardware).is_ok());
}

#[test]
fn power9_counts_the_system_or_else_its_chips_and_prefers_counters() {
    let root = tempdir().unwrap();
    let sensor = |name: &str, label, figure: u64| {
        let (label_file, input, micro) =
            (format!("{name}_label"), format!("{name}_input"), (figure * 1_000_000).to_string());
        chip(&root, "class/hwmon/hwmon0", &[("name", "ibmpowernv"), (&label_file, label), (&input, &micro)]);
    };
    sensor("power1", "Chip 0 ", 120);
    sensor("power2", "Chip 0 Vdd", 60);
    sensor("power3", "Chip 0 Memory", 25);
    sensor("power4", "Chip 0 GPU", 500);
    sensor("power5", "APSS 3 ", 40);
    assert_eq!(automatic(&root), ("powernv", Coverage::Processors, "+cpu=120W +memory=25W".into(), None));
    sensor("power6", "System", 900);
    sensor("energy6", "System", 0);
    assert_eq!(automatic(&root).2, "+node=900W cpu=120W memory=25W");
    sensor("energy6", "System", 77_000);
    assert_eq!(
        automatic(&root),
        ("powernv", Coverage::WholeNode, "+node=77000J cpu=120W memory=25W".into(), None)
    );
}

fn acpi(root: &TempDir, index: usize, label: &str, power: u64) {
    let files =
        [("name", "power_meter"), ("power1_oem_info", label), ("power1_average", &format!("{power}000000"))];
    chip(root, &format!("class/hwmon/hwmon{index}/device"), &files);
}

#[test]
fn the_acpi_meter_covers_the_node_unless_it_measures_nothing() {
    let (root, hardware) = tree();
    chip(&root, "class/hwmon/hwmon0", &[("name", "coretemp")]);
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
            "class/hwmon/hwmon0",
            &[("name", "amd_energy"), ("energy1_label", "Ecore000"), ("energy1_input", &micro)],
        );
        chip(&root, "class/hwmon/hwmon0", &[("energy2_label", "Esocket0"), ("energy2_input", &micro)]);
    };
    write(7);
    // The two dies of an MI250, an APU, and a GPU that has no meter.
    chip(
        &root,
        "class/hwmon/hwmon1",
        &[("name", "amdgpu"), ("power1_average", "89000000"), ("device/drm/renderD129/dev", "")],
    );
    chip(&root, "class/hwmon/hwmon2", &[("name", "amdgpu"), ("power1_input", "0")]);
    chip(
        &root,
        "class/hwmon/hwmon3",
        &[("name", "amdgpu"), ("power1_input", "45000000"), ("in1_label", "vddnb")],
    );
    chip(&root, "class/hwmon/hwmon4", &[("name", "amdgpu")]);
    assert_eq!(measure(&hardware, || write(1507)), clean("hwmon", 2390, "cpu=1500 amdgpu0=890 amdgpu1=0"));
    assert_eq!(
        amdgpu::find(&hardware).unwrap()[0].1.read().unwrap().coverage,
        Coverage::Gpu(Some(GpuDevice(129)))
    );
}
