use std::fs;

use serde_json::{Value, json};

use crate::job::with_records;
use crate::support::Node;
use crate::{Ran, install_script, sjoule};

/// All that the fixture covers.
const FIXTURE: &str = "--since 2026-03-01T23:30 --until 2026-03-02T00:15";

fn nodes(node: &Node, arguments: &str) -> Ran {
    Ran::of(sjoule(node, &format!("nodes {arguments}")).env("TZ", "UTC"))
}

fn statuses(overview: &Value) -> Vec<String> {
    let nodes = overview["nodes"].as_array().unwrap().iter();
    nodes.map(|node| format!("{} {}", node["name"], node["status"]).replace('"', "")).collect()
}

#[test]
fn the_nodes_that_need_attention_come_first() {
    let node = with_records();
    insta::assert_snapshot!("table", nodes(&node, &format!("{FIXTURE} n[1-3]")));
    insta::assert_snapshot!("json", nodes(&node, &format!("{FIXTURE} --json")));
    assert_eq!(statuses(&nodes(&node, &format!("{FIXTURE} --json --problems")).json()), ["n2 failing"]);
}

#[test]
fn a_status_is_that_of_the_periods_end() {
    let node = with_records();
    assert_eq!(statuses(&nodes(&node, "--json --until 2026-03-02").json()), ["n2 partial", "n1 ok"]);
    let later = nodes(&node, "--json --until 2026-03-05");
    later.ended(0, "has no records for 2026-03-04 (UTC)");
    assert_eq!(statuses(&later.json()), ["n1 silent", "n2 silent"]);
    let n1 = &later.json()["nodes"][0];
    assert_eq!((&n1["joules"], &n1["last_seen"]), (&json!(null), &json!(1_772_410_500.0)));
}

#[test]
fn a_total_with_a_line_missing_does_not_look_complete() {
    let node = with_records();
    let total = || nodes(&node, &format!("{FIXTURE} n1 --json")).json()["total"].take();
    assert_eq!((&total()["joules"], &total()["complete"]), (&json!(1_620_000), &json!(true)));
    let file = node.path("records/2026-03-01/n1.jsonl");
    fs::write(&file, fs::read_to_string(&file).unwrap().replacen(r#""format":1"#, r#""format":2"#, 1))
        .unwrap();
    assert_eq!((&total()["missing_seconds"], &total()["complete"]), (&json!(900), &json!(false)));
    nodes(&node, &format!("{FIXTURE} n1")).ended(0, "Incomplete  time is missing on 1 node");
}

#[test]
fn a_node_that_only_slurm_knows_is_silent() {
    let node = with_records();
    install_script(&node, "sinfo", "printf 'n1 n1 idle\nalias n2.example idle\nn3 n3 mixed\nn4 n4 idle~\n'");
    let overview = nodes(&node, "--json --since 2026-03-01 --until 2199-01-01").json();
    assert_eq!(statuses(&overview), ["n2 silent", "n1 silent", "n3 silent"]);
}

#[test]
fn what_cannot_be_shown_gets_a_reason() {
    nodes(&Node::new(), "").ended(1, "set EnergyRecordDir");
    nodes(&with_records(), "--until 2020-01-01").ended(1, "has no records of that period");
    nodes(&with_records(), "--since 2026-03-02 --until 2026-03-01").ended(1, "is empty");
    nodes(&with_records(), "n[1").ended(2, "give nodes such as");
}
