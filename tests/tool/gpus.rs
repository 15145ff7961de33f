use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use insta::assert_snapshot;
use serde_json::{Value, json};

use crate::ran;
use crate::support::{Gpu, Node, NvmlStatus};

/// Three GPUs, whose minor numbers are not their indices.
fn three_gpus() -> (Node, [Gpu; 3]) {
    let node = Node::new();
    let gpus = [(60, 2), (250, 0), (390, 5)].map(|(watts, minor)| node.add_gpu_with_minor(watts, minor));
    (node, gpus)
}

fn column(listing: &Value, field: &str) -> Value {
    listing["gpus"].as_array().unwrap().iter().map(|gpu| gpu[field].clone()).collect()
}

#[test]
fn a_failing_gpu_is_reported_and_the_others_are_listed() {
    let (node, gpus) = three_gpus();
    gpus[1].lose();
    gpus[2].set_pids(&[4243, 4242]);
    let mut settings = insta::Settings::clone_current();
    settings.add_filter(r#""energy_joules": \d{4,},"#, r#""energy_joules": [5000 and rising],"#);
    settings.add_filter(r"[\d.]+ kJ", "[5 and rising] kJ");
    let _filtered = settings.bind_to_scope();
    assert_snapshot!("table", ran(&node, "gpus"));
    assert_snapshot!("json", ran(&node, "gpus --json"));
    assert_snapshot!("verbose", ran(&node, "gpus --pid 4242 --verbose"));
}

#[test]
fn what_a_gpu_does_not_report_is_null() {
    let (node, gpus) = three_gpus();
    for call in ["energy", "power", "ecc", "mig", "pids"] {
        gpus[0].fail(call, NvmlStatus::NotSupported);
    }
    let listing = ran(&node, "gpus --json").json();
    for field in ["error", "energy_joules", "power_watts", "ecc_enabled", "mig_enabled", "pids"] {
        assert_eq!(listing["gpus"][0].get(field), Some(&Value::Null), "{field}");
    }
}

#[test]
fn a_stuck_gpu_neither_hangs_the_tool_nor_hides_the_others() {
    let (node, gpus) = three_gpus();
    gpus[0].stick();
    gpus[1].stick_in("power");
    let listed = ran(&node, "gpus --json");
    listed.ended(0, "GPU 0 is failing: the GPU gave no answer in 10s");
    assert_eq!(column(&listed.json(), "minor"), json!([null, 0, 5]));
    assert_eq!(column(&listed.json(), "power_watts"), json!([null, null, 390.0]));
}

#[test]
fn a_node_without_gpus_has_an_empty_list_and_never_loads_nvml() {
    let node = Node::new();
    let listed = ran(&node, "gpus --json");
    assert_eq!((listed.status, listed.json()["gpus"].clone()), (Some(0), json!([])));
    ran(&node, "gpus --check").ended(0, "no NVIDIA GPU");
    ran(&node, "gpus --write-ecs-info ecs/info.json").ended(0, "nothing was written");
    assert!(!node.path("ecs").exists());
    assert_eq!(node.nvml_loads(), 0);
}

#[test]
fn a_driver_that_does_not_match_its_library_is_an_error() {
    let (node, _) = three_gpus();
    node.fail_nvml(Some(NvmlStatus::VersionMismatch));
    for arguments in ["gpus", "gpus --check", "gpus --write-ecs-info info.json"] {
        ran(&node, arguments).ended(1, "different versions");
    }
}

#[test]
fn a_process_is_found_on_its_gpus_and_never_guessed_onto_one() {
    let (node, gpus) = three_gpus();
    gpus[1].set("graphics_pids", 4242);
    gpus[2].set_pids(&[4242]);
    gpus[0].set("mps_pids", 77);
    assert_eq!(column(&ran(&node, "gpus --pid 77 --json").json(), "index"), json!([0]));
    assert_eq!(column(&ran(&node, "gpus --pid 4242 --json").json(), "index"), json!([1, 2]));
    let idle = ran(&node, "gpus --pid 1 --json");
    idle.ended(1, "process 1 uses no GPU");
    assert_eq!(idle.json()["gpus"], json!([]));
    ran(&node, "gpus --pid 4194305").ended(1, "there is no process 4194305");
}

#[test]
fn the_check_gives_each_gpu_a_verdict_and_a_reason() {
    let (node, gpus) = three_gpus();
    ran(&node, "gpus --check --expect 3").ended(0, "PASS  GPU 2");
    gpus[1].lose();
    gpus[2].set("uncorrected_errors", 2);
    assert_snapshot!("check", ran(&node, "gpus --check --expect 4"));
    assert_eq!(column(&ran(&node, "gpus --check --json").json(), "passed"), json!([true, false, false]));
}

#[test]
fn the_ecs_file_is_private_lists_the_usable_gpus_and_is_replaced_whole() {
    let (node, gpus) = three_gpus();
    let (write, path) = ("gpus --write-ecs-info ecs/gpu/info.json", node.path("ecs/gpu/info.json"));
    ran(&node, write).ended(0, "wrote 3 GPUs");
    let first = fs::File::open(&path).unwrap();

    gpus[1].lose();
    ran(&node, write).ended(0, "skipping GPU 1");
    let written = json!({"DriverVersion": "550.54.15", "GPUIDs": [gpus[0].uuid(), gpus[2].uuid()]});
    assert_eq!(serde_json::from_slice::<Value>(&fs::read(&path).unwrap()).unwrap(), written);
    assert_ne!(first.metadata().unwrap().ino(), path.metadata().unwrap().ino());
    for private in [&path, &node.path("ecs/gpu")] {
        assert_eq!(private.metadata().unwrap().permissions().mode() & 0o777, 0o700);
    }

    gpus.iter().for_each(Gpu::lose);
    ran(&node, write).ended(1, "no usable GPU");
    assert_eq!(serde_json::from_slice::<Value>(&fs::read(&path).unwrap()).unwrap(), written);
    assert_eq!(fs::read_dir(node.path("ecs/gpu")).unwrap().count(), 1);
}

const MI210: (u16, u16) = (0x1002, 0x740F);

#[test]
fn amds_and_intels_gpus_are_listed_and_checked_as_nvidias_are() {
    let node = Node::new();
    node.add_gpu(60);
    let amd = [
        ("product_name", "AMD Instinct MI210"),
        ("unique_id", "5d3a1c9e22f0b471"),
        ("drm/renderD128/dev", "226:128"),
        ("mem_info_vram_total", "68702699520"),
        ("mem_info_vram_used", "1073741824"),
        ("pp_dpm_sclk", "0: 500Mhz\n1: 1700Mhz *"),
        ("pp_dpm_mclk", "0: 400Mhz\n3: 1600Mhz *"),
        ("ras/umc_err_count", "ue: 2\nce: 9"),
        ("hwmon/power1_average", "291000000"),
        ("hwmon/power1_cap", "300000000"),
        ("hwmon/freq1_input", "1650000000"),
        ("hwmon/freq2_input", "1600000000"),
    ];
    node.add_card(0x43, MI210, "amdgpu", &amd);
    node.write("/sys/class/kfd/kfd/topology/nodes/2/gpu_id", "7\n");
    node.write("/sys/class/kfd/kfd/topology/nodes/2/properties", "drm_render_minor 128\n");
    node.write("/sys/class/kfd/kfd/proc/4242/queues/0/gpuid", "7");
    let intel = [("drm/card1/gt_RP0_freq_mhz", "1550"), ("hwmon/energy1_input", "2800000000")];
    node.add_card(0x9A, (0x8086, 0x0BD5), "i915", &intel);

    assert_snapshot!("makers", ran(&node, "gpus"));
    assert_snapshot!("amd", ran(&node, "gpus --pid 4242 --verbose"));
    let listing = ran(&node, "gpus --json").json();
    assert_eq!(column(&listing, "vendor"), json!(["nvidia", "amd", "intel"]));
    assert_eq!(column(&listing, "meter"), json!(["gpu0", "amdgpu0", "intelgpu0"]));
    assert_eq!(column(&listing, "max_clock_mhz"), json!([1410, 1700, 1550]));
    assert_eq!(listing["gpus"][2]["energy_joules"], 2800);
    ran(&node, "gpus --check --expect 3").ended(1, "FAIL  GPU 1  2 uncorrected memory errors");
    ran(&node, "gpus --write-ecs-info info.json").ended(0, "wrote 1 GPU ");
    assert_eq!(
        node.path("").metadata().unwrap().permissions().mode() & 0o777,
        0o755,
        "the folder is the user's"
    );
}

#[test]
fn amdgpus_errors_tell_a_sleeping_gpu_from_a_broken_one() {
    use nix::errno::Errno::{EBUSY, EIO, EOPNOTSUPP, EPERM};
    let node = Node::new();
    let cases = [
        (EOPNOTSUPP, Some(("hwmon/power1_input", "360000000")), "now 360 W"),
        (EIO, Some(("hwmon/power1_input", "360000000")), "now 360 W"),
        (EPERM, None, "now 0 W"),
        (EBUSY, None, "now 0 W"),
        (EPERM, Some(("power/runtime_status", "active")), "cannot read"),
        (EIO, None, "cannot read"),
        (EOPNOTSUPP, None, "gives no power"),
    ];
    for (bus, (error, other, _)) in (1..).zip(cases) {
        let average = format!("errno {}", error as i32);
        let files: Vec<_> = other.into_iter().chain([("hwmon/power1_average", &*average)]).collect();
        node.add_card(bus, MI210, "amdgpu", &files);
    }
    let probed = ran(&node, "probe --json").json();
    for (index, (.., expected)) in cases.into_iter().enumerate() {
        let gpu =
            probed["gpus"].as_array().unwrap().iter().find(|gpu| gpu["name"] == format!("amdgpu{index}"));
        assert!(gpu.unwrap()["reason"].as_str().unwrap().contains(expected), "{gpu:?}");
    }
    let passed = column(&ran(&node, "gpus --check --json").json(), "passed");
    assert_eq!(passed, json!([true, true, true, true, false, false, true]));
}

#[test]
fn probe_and_doctor_name_an_accelerator_that_no_meter_reads() {
    let node = Node::new();
    node.add_bmc(400);
    node.add_card(0x40, (0x1002, 0x74A1), "vfio-pci", &[]);
    assert_eq!(ran(&node, "probe --json").json()["unmetered"][0]["name"], "0000:40:00.0");
    ran(&node, "probe").ended(0, "AMD accelerator 1002:74a1: sjoule cannot read its driver, vfio-pci");
    let findings = ran(&node, "doctor --json").json().to_string();
    assert!(findings.contains("no meter reads the AMD accelerator 1002:74a1 at 0000:40:00.0"), "{findings}");
}
