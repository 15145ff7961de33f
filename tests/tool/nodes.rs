use std::fs;

use serde_json::{Value, json};

use crate::job::with_records;
use crate::office::{DAY, MAY_1, Site};
use crate::support::Node;
use crate::{Ran, install_script, on_terminal, sjoule};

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
    nodes(&with_records(), "n[1-999999]").ended(2, "a list may have at most 200000 nodes");
    nodes(&with_records(), &"n[1-99999] ".repeat(50)).ended(1, "a list may have at most 200000 nodes");
    nodes(&with_records(), "--limit 400kWh").ended(2, "give a power such as 400kW");
}

#[test]
fn the_time_above_a_limit_comes_with_the_jobs_that_drew_the_most() {
    let site = Site::usual();
    let power =
        |arguments: &str| nodes(&site.node, &format!("{DAY} --json {arguments}")).json()["power"].take();
    let all = power("--limit 3kW");
    assert_eq!(
        [&all["peak_watts"], &all["peak_at"], &all["seconds_over_limit"]],
        [6500.0, (MAY_1 + 12 * 3600) as f64, 3.0 * 3600.0]
    );
    let jobs = json!([{"job": 1, "joules": 21_600_000, "watts": 3000.0}, {"job": 2, "joules": 7_200_000, "watts": 1000.0}]);
    assert_eq!((&all["over_limit"][0]["jobs"], &all["over_limit"][1]["jobs"][0]["job"]), (&jobs, &json!(4)));
    let joules =
        all["timeline"].as_array().unwrap().iter().map(|point| point["watts"].as_f64().unwrap() * 900.0);
    assert_eq!(joules.sum::<f64>(), 37.0 * 3.6e6);

    let of_n2 = power("n2 --limit 1500");
    assert_eq!(
        (&of_n2["seconds_over_limit"], &of_n2["over_limit"][0]["jobs"][0]["job"]),
        (&json!(3600.0), &json!(2))
    );
    assert_eq!(
        (&power("--limit 6.5kW")["seconds_over_limit"], &power("")["seconds_over_limit"]),
        (&json!(0.0), &json!(null))
    );
}

#[test]
fn a_terminal_gets_one_line_for_many_healthy_nodes_and_csv_has_each() {
    let site = Site::usual();
    (3..=30)
        .for_each(|number| site.record(&format!("n{number}"), 0..if number == 3 { 20 } else { 24 }, "node"));
    insta::assert_snapshot!("terminal", on_terminal(&site.node, &format!("nodes {DAY} --limit 17kW")));
    assert!(on_terminal(&site.node, &format!("nodes {DAY} --all")).contains("\nn30 "));
    let csv = nodes(&site.node, &format!("{DAY} --csv")).stdout;
    let row = "\"n3\",\"xcc\",silent,36000000,10,0,36000000,500,14400,1746129600,1746057600,1746144000";
    assert_eq!((csv.lines().nth(1), csv.lines().count()), (Some(row), 31));
}
