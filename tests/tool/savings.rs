//! `sjoule savings`.

use serde_json::{Value, json};

use crate::office::{DAY, Job, Site, fields};
use crate::{configure, on_terminal};

fn kinds(site: &Site, more: &str) -> Value {
    fields(
        &site.ran(&format!("savings jobs {DAY} --json --price 0.5 {more}")).json()["savings"],
        &["kind", "kwh", "cost"],
    )
}

#[test]
fn the_kinds_are_ranked_and_the_gpus_of_a_failed_job_count_once() {
    let site = Site::usual();
    assert_eq!(
        kinds(&site, ""),
        json!([["idle-nodes", 21.0, 10.5], ["failed-jobs", 4.0, 2.0], ["idle-gpus", 0.3, 0.15]])
    );
    assert_eq!(kinds(&site, "-A bio"), json!([["failed-jobs", 2.0, 1.0], ["idle-gpus", 0.1, 0.05]]));
    let found = site.ran(&format!("savings jobs {DAY} --json --top 1")).json();
    assert_eq!(fields(&found["savings"][2]["cases"], &["job", "user", "kwh"]), json!([["1", "u1", 0.2]]));
    assert!(found["savings"][0]["advice"].to_string().contains("SuspendTime"));
    let rates = "--pue 1.3 --price 0.28 --carbon-intensity 230";
    insta::assert_snapshot!("terminal", on_terminal(&site.node, &format!("savings jobs {DAY} {rates}")));
}

#[test]
fn a_node_that_two_jobs_each_paid_for_is_saved_once() {
    let site = Site::of(vec![
        Job::new(1, "a", "NODE_FAIL", "n1", 0..24, 1000),
        Job::new(2, "a", "OUT_OF_MEMORY", "n1", 0..24, 1000),
    ]);
    assert_eq!(
        kinds(&site, "--prorate"),
        json!([["failed-jobs", 24.0, 12.0], ["idle-nodes", 12.0, 6.0], ["idle-gpus", 0.0, 0.0]])
    );
}

#[test]
fn idle_gpus_are_unknown_if_a_job_cannot_be_found_in_the_records() {
    let site = Site::usual();
    let rows = std::fs::read_to_string(site.node.path("jobs")).unwrap();
    site.node.write("jobs", rows.replace("JobIDRaw", "Other").replace("\n1|", "\n1_1|"));
    assert_eq!(kinds(&site, ""), json!([["idle-nodes", 21.0, 10.5], ["failed-jobs", 4.0, 2.0]]));
    site.ran("savings jobs").ended(0, "Left out: idle-gpus, because some jobs cannot be found");
    site.ran("savings jobs")
        .ended(0, "the idle energy is from 2025-05-01 00:00 UTC up to 2025-05-02 00:00 UTC");
}

#[test]
fn without_records_only_failed_jobs_are_known() {
    let site = Site::usual();
    configure(&site.node, "");
    assert_eq!(kinds(&site, ""), json!([["failed-jobs", 4.0, 2.0]]));
    site.ran("savings jobs").ended(0, "Left out: idle-nodes, because it needs the nodes' records");
    site.node.write("jobs", "JobID|ConsumedEnergyRaw\n1|5\n");
    site.ran("savings jobs").ended(1, "there is no State column");
}
