use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use insta::assert_snapshot;

use crate::slurm::{Get, Set, Slurm};
use crate::support::{BmcFault, Node, wait_until};
use crate::{Ran, configure, ran, sjoule_unprivileged};

#[test]
fn every_meter_is_listed_with_a_reason() {
    let node = Node::new();
    node.add_bmc(400);
    node.add_gpu(250);
    node.add_gpu(250).lose();
    assert_snapshot!("table", ran(&node, "probe"));
}

#[test]
fn the_selected_meter_is_the_one_that_the_plugin_would_take() {
    let node = Node::new();
    node.add_bmc(400);
    let listing = ran(&node, "probe --json").json();
    assert_eq!([&listing["selected"], &listing["sources"][0]["covers"]], ["xcc", "node"]);
    configure(&node, "energysource=RAPL,dcmi\r");
    assert_eq!(ran(&node, "probe --json").json()["selected"], "dcmi");
    configure(&node, "EnergySource=cray");
    ran(&node, "probe").ended(1, "no meter that the settings allow (cray) is usable");
}

#[test]
fn a_node_with_no_meter_selects_none() {
    let probed = ran(&Node::new(), "probe --json");
    probed.ended(1, "no meter can give this node's total");
    assert!(probed.json()["selected"].is_null());
    let sources = probed.json()["sources"].as_array().unwrap().clone();
    assert_eq!(sources.len(), 14);
    assert!(sources.iter().all(|source| source["available"] == false && source["reason"] != ""));
}

#[test]
fn a_bmc_that_is_silent_or_stuck_does_not_hang_the_tool() {
    for fault in [BmcFault::Mute, BmcFault::Stuck] {
        let node = Node::new();
        node.add_bmc(400).set_fault(fault);
        configure(&node, "EnergyIPMITimeout=1");
        ran(&node, "probe").ended(1, "did not answer");
        ran(&node, "power-restore").ended(1, "did not answer");
        ran(&node, "doctor").ended(1, "did not answer");
    }
}

#[test]
fn what_needs_root_says_so() {
    let node = Node::new();
    node.add_bmc(400);
    // Whoever runs the tests owns the device, so its mode must shut out the owner too.
    fs::set_permissions(node.path("/dev/ipmi0"), Permissions::from_mode(0o000)).unwrap();
    for arguments in ["probe", "compare", "power-restore always-off", "metrics"] {
        Ran::of(&mut sjoule_unprivileged(&node, arguments)).ended(1, "root");
    }
}

#[test]
fn probe_doctor_and_the_metrics_show_what_the_last_slurmd_learned() {
    let slurm = Slurm::new(&[]);
    let node = &slurm.node;
    node.add_bmc(400);
    node.add_gpu(250);
    assert!(ran(node, "probe --json").json()["learned"].is_null());
    let slurmd = slurm.slurmd_at(400);
    let mut step = slurm.slurmstepd(&slurmd);
    step.set(Set::StepPtr);
    wait_until("slurmd has a model", || {
        step.get(Get::NodeEnergyUp);
        ran(node, "metrics").stdout.contains("\nsjoule_model_active ")
    });
    drop((step, slurmd));

    let learned = &ran(node, "probe --json").json()["learned"];
    assert!(learned["rest_watts"].is_number() && learned["cpu_gain"].is_null(), "{learned}");
    assert_eq!(learned, &ran(node, "doctor --json").json()["learned"]);
    ran(node, "probe").ended(0, "\n\nLEARNED\n");
    ran(node, "doctor").ended(1, "\n\nLEARNED\n");
    ran(node, "probe --node other").ended(0, "cannot show what was learned: no slurmd called other");
}
