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
    settings.add_filter(r#""energy_joules": \d{4,5},"#, r#""energy_joules": [5000 and rising],"#);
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

#[test]
fn a_folder_that_the_user_named_keeps_its_mode() {
    let (node, _) = three_gpus();
    ran(&node, "gpus --write-ecs-info info.json").ended(0, "wrote 3 GPUs");
    assert_eq!(node.path("").metadata().unwrap().permissions().mode() & 0o777, 0o755);
}
