use serde_json::json;

use crate::ran;
use crate::support::{BmcFault, Node};

#[test]
fn a_policy_is_checked_set_and_read_back_and_setting_it_twice_is_harmless() {
    let node = Node::new();
    let bmc = node.add_bmc(400);
    assert_eq!(ran(&node, "power-restore").stdout, "previous\n");
    assert_eq!(ran(&node, "power-restore always-off").stdout, "always-off\n");
    assert_eq!(
        ran(&node, "power-restore always-off --json").json(),
        json!({"policy": "always-off", "changed": false})
    );
    assert_eq!(bmc.requests(), ["00 01", "00 01", "00 06 03", "00 06 00", "00 01", "00 01"]);
    assert_eq!(
        ran(&node, "power-restore always-on --json").json(),
        json!({"policy": "always-on", "changed": true})
    );
    assert_eq!(bmc.policy(), 2);
}

#[test]
fn a_policy_that_the_bmc_lacks_is_not_sent() {
    let node = Node::new();
    let bmc = node.add_bmc(400);
    bmc.set("supported_policies", 0b110);
    ran(&node, "power-restore always-off")
        .ended(1, "does not support always-off; it supports previous and always-on");
    assert_eq!(bmc.requests(), ["00 01", "00 06 03"]);
}

#[test]
fn a_bmc_that_forgets_the_policy_is_an_error() {
    let node = Node::new();
    node.add_bmc(400).set("forgets_policy", 1);
    ran(&node, "power-restore always-on").ended(1, "accepted always-on, but its policy is still previous");
}

#[test]
fn a_missing_or_busy_bmc_is_named() {
    let node = Node::new();
    ran(&node, "power-restore").ended(1, "no IPMI device at /dev/ipmi0");
    node.add_bmc(400).set_fault(BmcFault::Busy);
    ran(&node, "power-restore").ended(1, "the BMC is busy (completion code 0xC0)");
}
