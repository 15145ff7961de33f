use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, symlink};

use insta::assert_snapshot;
use serde_json::json;

use crate::support::{Node, NvmlStatus};
use crate::{Ran, configure, install, install_script, ran, sjoule, sjoule_unprivileged};

const MINIMAL: &str = include_str!("../fixtures/traces/minimal.csv");

#[test]
fn anyone_sees_the_meters_beside_the_result() {
    let node = Node::new();
    node.write("trace.csv", MINIMAL);
    let ended = Ran::of(&mut sjoule_unprivileged(&node, "replay trace.csv"));
    ended.ended(0, "using xcc");
    assert_snapshot!("picture", ended.stdout.split_once("LEARNED").unwrap().0);
}

#[test]
fn a_program_gets_json_from_a_trace_on_stdin_and_warnings_stay_out_of_it() {
    let node = Node::new();
    let trace =
        node.write("trace.csv", format!("{MINIMAL}13,fan_rpm,fan0,9000\n13,failure,dcmi,it is busy\n"));
    let ended = Ran::of(sjoule(&node, "replay --json -").stdin(File::open(trace).unwrap()));
    ended.ended(0, "warning: skipped what this release does not know: the kind `fan_rpm` (line ");
    let found = ended.json();
    // The counter has 3400 J, and its 200 W go on until the last row.
    assert_eq!(found["joules"], 3575);
    assert_eq!(found["learned"]["gives_total"], false);
    assert_eq!(found["steps"], json!([{"name": "17.0", "joules": 2000, "began": 4.125, "ended": 9.125}]));
    assert_eq!(found["events"][1], json!({"seconds": 13.0, "level": "error", "message": "dcmi: it is busy"}));
}

#[test]
fn a_damaged_or_missing_trace_gives_no_result() {
    let node = Node::new();
    node.write("damaged.csv", MINIMAL.replace("90200.250", "9O200"));
    node.write("packed.csv", [0x1f, 0x8b, 8, 0]);
    for (file, message) in [
        ("damaged.csv", "damaged.csv: line 11: the column `value` has \"9O200\""),
        ("packed.csv", "packed.csv: it is compressed; unpack it"),
        ("missing.csv", "cannot read missing.csv"),
    ] {
        let ended = ran(&node, &format!("replay --json {file}"));
        ended.ended(1, message);
        assert_eq!(ended.stdout, "");
    }
}

#[test]
fn a_comparison_is_not_saved_where_others_could_read_it_and_a_failed_one_keeps_the_earlier_trace() {
    let node = Node::new();
    node.add_bmc(400);
    ran(&node, "compare --idle 80000 --trace missing/t.csv").ended(1, "cannot write missing/t.csv");
    ran(&node, "compare --idle 80000 --trace -").ended(1, "the comparison itself goes to stdout");
    let earlier = node.write("t.csv", "kept");
    symlink(&earlier, node.path("link.csv")).unwrap();
    ran(&node, "compare --idle 80000 --trace link.csv")
        .ended(1, "cannot write link.csv: it is a symbolic link");
    if nix::unistd::geteuid().is_root() {
        let foreign = node.write("foreign.csv", "kept");
        std::os::unix::fs::chown(&foreign, Some(65534), None).unwrap();
        ran(&node, "compare --idle 80000 --trace foreign.csv").ended(1, "it belongs to another user");
        assert_eq!(fs::read_to_string(foreign).unwrap(), "kept");
    }
    install(&node, &node.write("drafts/broken", "#!/missing\n"), "broken");
    ran(&node, "compare --idle 1 --trace t.csv -- broken").ended(1, "cannot run broken");
    assert_eq!(fs::read_to_string(&earlier).unwrap(), "kept");
}

#[test]
fn a_comparison_is_saved_with_its_load_as_a_step() {
    let node = Node::new();
    node.add_bmc(400);
    let gpu = node.add_gpu(50);
    // Steady watts give the same figure however late a reading is. A counter does not.
    configure(&node, "EnergySource=dcmi");
    gpu.fail("energy", NvmlStatus::NotSupported);
    node.write("t.csv", "kept");
    install_script(&node, "load", "sleep 1");
    ran(&node, "compare --idle 1 --trace t.csv -- load");
    assert_eq!(fs::metadata(node.path("t.csv")).unwrap().mode() & 0o777, 0o600);
    let trace = fs::read_to_string(node.path("t.csv")).unwrap();
    for row in [",node_joules,xcc,", ",node_watts,dcmi,400,", ",gpu_watts,gpu0,50,"] {
        assert!(trace.contains(row), "no {row} in {trace}");
    }
    assert!(!trace.contains(&gpu.uuid()) && !trace.contains("kept"));

    let step = &ran(&node, "replay --json t.csv").json()["steps"][0];
    let [joules, began, ended] = ["joules", "began", "ended"].map(|field| step[field].as_f64().unwrap());
    assert!(step["name"] == "load" && (joules / (ended - began) / 400.0 - 1.0).abs() < 0.01, "{step}");
}
