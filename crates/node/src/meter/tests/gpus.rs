//! The meters of AMD's and Intel's GPUs, on fixture trees.

use std::fs;

use sjoule_energy::testing::{joules, watts};
use sjoule_energy::{Attribution, Energy, Value};

use super::*;
use crate::gpu::fixture::{Device, kfd_node, kfd_queue, link, metrics_table};
use crate::testing::wait_until;

const MI100: u32 = 0x738C;
const MI210: u32 = 0x740F;
const MI250: u32 = 0x740C;
const MI300A: u32 = 0x74A0;
const MI300X: u32 = 0x74A1;

fn node() -> (TempDir, Hardware) {
    let root = tempdir().unwrap();
    let settings = Settings { attribution: Attribution::Share, ..Settings::default() };
    let hardware = Hardware { root: root.path().into(), ..Hardware::new(settings) };
    (root, hardware)
}

/// An AMD GPU that is up, with these files in hwmon.
fn amd(root: &Path, index: u8, model: u32, files: &[(&str, &str)]) -> Device {
    let device = Device::amd(root, 0x10 + index, model, 128 + index);
    device.chip(index, "amdgpu", files);
    device
}

fn value(meter: &mut Box<dyn Meter>) -> Result<Value, Fault> {
    meter.read()?.samples.remove(0).value
}

/// Each GPU as its name, its device number and its figure.
fn figures(gpus: Result<Gpus, Fault>) -> Vec<(String, u8, Value)> {
    let figure = |(name, mut meter): (String, Box<dyn Meter>)| match meter.read().unwrap() {
        Reading { coverage: Coverage::Gpu(Some(GpuDevice(minor))), mut samples, .. } => {
            (name, minor, samples.remove(0).value.unwrap())
        }
        other => panic!("{name}: {other:?}"),
    };
    gpus.unwrap().into_iter().map(figure).collect()
}

fn drawing(name: &str, minor: u8, power: u64) -> (String, u8, Value) {
    (name.into(), minor, Value::watts(watts(power)))
}

fn pids(gpus: &mut Gpus) -> Vec<Vec<u32>> {
    gpus.iter_mut().map(|(_, meter)| meter.read().unwrap().pids).collect()
}

#[test]
fn the_power_file_that_works_is_used() {
    let (root, hardware) = node();
    let device = amd(root.path(), 0, MI300X, &[("power1_input", "360000000")]);
    fs::create_dir(device.folder.join("hwmon/hwmon0/power1_average")).unwrap();
    amd(root.path(), 1, MI210, &[("power1_average", "0"), ("power1_input", "200000000")]);
    amd(root.path(), 2, MI210, &[("power1_average", "100000000"), ("power1_input", "7")]);
    let expected = [drawing("amdgpu0", 128, 360), drawing("amdgpu1", 129, 200), drawing("amdgpu2", 130, 100)];
    assert_eq!(figures(amdgpu::find(&hardware)), expected);
}

#[test]
fn a_gpu_that_sleeps_is_idle_and_is_not_woken() {
    let (root, hardware) = node();
    let device = amd(root.path(), 0, MI210, &[("power1_average", "300000000")]);
    device.put("gpu_busy_percent", 80);
    let mut gpu = amdgpu::find(&hardware).unwrap().remove(0).1;
    for (status, power, busy) in [("active", 300, 80), ("suspended", 0, 0), ("unsupported", 300, 80)] {
        device.put("power/runtime_status", status);
        assert_eq!(value(&mut gpu), Ok(Value::watts(watts(power))));
        assert_eq!(gpu.read().unwrap().busy.unwrap().percent(), busy);
    }
}

#[test]
fn a_file_that_is_missing_at_the_first_read_is_found_at_the_next() {
    let counter = Value::counter(Energy::from_micro(100_000_000));
    for (file, expected) in [("power1_average", Value::watts(watts(100))), ("energy1_input", counter)] {
        let (root, hardware) = node();
        let device = amd(root.path(), 0, MI210, &[(file, "1")]);
        let mut gpu = amdgpu::find(&hardware).unwrap().remove(0).1;
        fs::remove_dir_all(device.folder.join("hwmon")).unwrap();
        assert!(gpu.read().is_err());
        device.chip(0, "amdgpu", &[(file, "100000000")]);
        assert_eq!(value(&mut gpu), Ok(expected));
    }
}

#[test]
fn the_dies_of_an_mi250_each_get_half_of_its_figure() {
    let (root, hardware) = node();
    let first = amd(root.path(), 0, MI250, &[("power1_average", "500000000")]);
    amd(root.path(), 1, MI250, &[("power1_average", "0")]);
    amd(root.path(), 2, MI250, &[("power1_average", "90000000")]);
    amd(root.path(), 3, MI250, &[]);
    let expected = [("amdgpu0", 128, 250), ("amdgpu1", 129, 250), ("amdgpu2", 130, 45), ("amdgpu3", 131, 45)];
    assert_eq!(
        figures(amdgpu::find(&hardware)),
        expected.map(|(name, minor, power)| drawing(name, minor, power))
    );

    first.chip(0, "amdgpu", &[("power1_average", "broken")]);
    assert!(amdgpu::find(&hardware).unwrap()[..2].iter_mut().all(|(_, die)| die.read().is_err()));
}

#[test]
fn a_card_that_comes_up_later_is_found_and_renames_no_other() {
    let (root, hardware) = node();
    let late = Device::amd(root.path(), 0x10, MI210, 129);
    assert!(amdgpu::find(&hardware).is_err_and(|fault| fault.is_absence()));
    Device::amd(root.path(), 0x20, MI210, 128).chip(0, "amdgpu", &[("power1_average", "100000000")]);
    assert_eq!(figures(amdgpu::find(&hardware)), [drawing("amdgpu1", 128, 100)]);
    late.chip(1, "amdgpu", &[("power1_average", "200000000")]);
    assert_eq!(
        figures(amdgpu::find(&hardware)),
        [drawing("amdgpu0", 129, 200), drawing("amdgpu1", 128, 100)]
    );
}

#[test]
fn a_meter_stays_with_its_card_when_a_reload_of_the_driver_renumbers_hwmon() {
    let (root, hardware) = node();
    let cards = [0, 1].map(|index| amd(root.path(), index, MI210, &[("power1_average", "1")]));
    let intel = Device::intel(root.path(), 0x30, 130);
    intel.chip(2, "i915", &[("energy1_input", "1")]);
    let mut gpus: Vec<_> =
        [amdgpu::find, intelgpu::find].iter().flat_map(|find| find(&hardware).unwrap()).collect();
    cards.iter().chain([&intel]).for_each(|card| fs::remove_dir_all(card.folder.join("hwmon")).unwrap());
    assert!(gpus.iter_mut().all(|(_, gpu)| gpu.read().is_err()));

    cards[0].chip(1, "amdgpu", &[("power1_average", "100000000")]);
    cards[1].chip(0, "amdgpu", &[("power1_average", "200000000")]);
    intel.chip(3, "i915_gt0", &[("energy1_input", "1000000")]);
    intel.chip(4, "i915", &[("energy1_input", "5000000")]);
    let values: Vec<_> = gpus.iter_mut().map(|(_, gpu)| value(gpu).unwrap()).collect();
    assert_eq!(values, [Value::watts(watts(100)), Value::watts(watts(200)), Value::counter(joules(5))]);
}

/// Reads `gpu` until `done`, while the counter of `device` follows 400 W.
fn run_counter(device: &Device, gpu: &mut Box<dyn Meter>, mut done: impl FnMut(Value, Energy) -> bool) {
    wait_until("the counter is judged", || {
        std::thread::sleep(std::time::Duration::from_millis(50));
        let energy = watts(400) * crate::os::now().since(sjoule_energy::Moment::BOOT);
        let table = metrics_table(3, 24, (energy.as_f64() * 65536.0) as u64);
        fs::write(device.folder.join("gpu_metrics"), table).unwrap();
        done(value(gpu).unwrap(), energy)
    });
}

#[test]
fn a_counter_is_used_while_it_agrees_with_the_watts() {
    let (root, hardware) = node();
    let device = amd(root.path(), 0, MI250, &[("power1_average", "400000000")]);
    amd(root.path(), 1, MI250, &[("power1_average", "0")]);
    let second_die = || amdgpu::find(&hardware).unwrap().remove(1).1;
    run_counter(
        &device,
        &mut second_die(),
        |value, energy| matches!(value, Value::Counter(half) if (half.energy.as_f64() - energy.as_f64() / 2.0).abs() < 0.01),
    );

    // What was learned of the counter outlasts the meter.
    fs::write(device.folder.join("gpu_metrics"), metrics_table(3, 24, 1 << 55)).unwrap();
    let reading = second_die().read().unwrap();
    assert_eq!(reading.samples[0].value, Ok(Value::watts(watts(200))));
    assert_eq!(reading.warning.unwrap(), "its energy counter jumped, so its watts are used");
}

#[test]
fn the_counter_of_an_mi100_is_never_used() {
    let (root, hardware) = node();
    let device = amd(root.path(), 0, MI100, &[("power1_average", "400000000")]);
    let mut values = Vec::new();
    run_counter(&device, &mut amdgpu::find(&hardware).unwrap().remove(0).1, |value, _| {
        values.push(value);
        values.len() == 4
    });
    assert_eq!(values, [Value::watts(watts(400)); 4]);
}

#[test]
fn an_mi300a_takes_the_place_of_rapl_and_is_not_a_gpu_to_add() {
    let (root, hardware) = node();
    amd(root.path(), 0, MI300A, &[("power1_input", "300000000")]);
    let late = Device::amd(root.path(), 0x20, MI300A, 136);
    assert!(mi300a::open(&hardware).is_err_and(|fault| fault.cause.contains("0000:20:00.0")));
    late.chip(1, "amdgpu", &[("power1_input", "500000000")]);

    let reading = mi300a::open(&hardware).unwrap().read().unwrap();
    let counted: Vec<_> = reading.samples.into_iter().map(|sample| (sample.counted, sample.value)).collect();
    assert_eq!(counted, [300, 500].map(|power| (true, Ok(Value::watts(watts(power))))));
    assert_eq!(reading.coverage, Coverage::Processors);
    assert!(amdgpu::find(&hardware).is_err_and(|fault| fault.is_absence()));
    let rank = |name| SOURCES.iter().position(|source| source.name == name).unwrap();
    assert!(rank("mi300a") < rank("rapl"));
}

#[test]
fn an_amd_gpu_lists_the_processes_that_have_queues_on_it_or_its_partitions() {
    let (root, mut hardware) = node();
    for index in 0..3 {
        amd(root.path(), index, MI300X, &[("power1_input", "1")]);
        kfd_node(root.path(), 500 + u32::from(index), 0x10 + u32::from(index), 0, 128 + index);
    }
    kfd_node(root.path(), 600, 0x11, 5, 140);
    for (queue, gpu) in
        [("41/queues/0", 500), ("41/queues/1", 500), ("42/queues/0", 600), ("43/queues/3", 501)]
    {
        kfd_queue(root.path(), queue, gpu);
    }
    assert_eq!(pids(&mut amdgpu::find(&hardware).unwrap()), [&[41][..], &[42, 43], &[]]);
    hardware.settings.attribution = Attribution::default();
    assert!(pids(&mut amdgpu::find(&hardware).unwrap()).concat().is_empty());
}

#[test]
fn an_intel_card_counts_once_and_an_integrated_gpu_not_at_all() {
    let (root, hardware) = node();
    Device::add(root.path(), "0000:00:02.0", 0x8086, 0x46A6, 0x030000).chip(
        9,
        "i915",
        &[("energy1_input", "9")],
    );
    let max = Device::intel(root.path(), 0x10, 128);
    max.chip(0, "i915_gt0", &[("energy1_input", "1000000000")]);
    max.chip(1, "i915", &[("energy1_input", "2800000000")]);
    let package = [("energy2_label", "pkg"), ("energy2_input", "70000000")];
    let card = [("energy1_label", "card"), ("energy1_input", "90000000")];
    Device::intel(root.path(), 0x20, 129).chip(2, "xe", &[package, card].concat());
    Device::intel(root.path(), 0x30, 130).chip(3, "xe", &package);
    let expected = [("intelgpu0", 128, 2800), ("intelgpu1", 129, 90), ("intelgpu2", 130, 70)]
        .map(|(name, minor, energy)| (name.to_owned(), minor, Value::counter(joules(energy))));
    assert_eq!(figures(intelgpu::find(&hardware)), expected);
}

#[test]
fn an_intel_gpu_lists_the_processes_that_it_works_for() {
    let (root, hardware) = node();
    for index in 0..2 {
        Device::intel(root.path(), 0x10 + index, 128 + index).chip(index, "xe", &[("energy1_input", "1")]);
    }
    let open = |pid: u32, minor: u8, info: &str| {
        link(
            Path::new(&format!("/dev/dri/renderD{minor}")),
            &root.path().join(format!("proc/{pid}/fd/{minor}")),
        );
        put(root.path(), &format!("proc/{pid}/fdinfo/{minor}"), format_args!("pos:\t0\n{info}"));
    };
    open(41, 128, "drm-cycles-ccs:\t900\ndrm-total-cycles-ccs:\t5000");
    open(41, 129, "drm-cycles-ccs:\t0\ndrm-total-cycles-ccs:\t5000\ndrm-engine-capacity-ccs:\t4");
    open(42, 129, "drm-engine-compute:\t77 ns");
    open(43, 129, "");
    let mut gpus = intelgpu::find(&hardware).unwrap();
    assert_eq!(gpus[1].1.read().unwrap().pids, [42, 43]);
    assert_eq!(intelgpu::find(&hardware).unwrap()[0].1.read().unwrap().pids, [41]);

    let clients =
        format!("{:>20}  tgid dev\n{:>20}    42 129\n{:>20}    41 128", "command", "a 43 b", "python");
    put(root.path(), "sys/kernel/debug/dri/129/clients", clients);
    assert_eq!(intelgpu::find(&hardware).unwrap()[1].1.read().unwrap().pids, [42]);
}
