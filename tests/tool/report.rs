use std::fs::{self, File};

use insta::assert_snapshot;
use serde_json::json;

use crate::support::Node;
use crate::{Ran, install_script, ran, sjoule};

/// Four jobs of 27.5 kWh in all, two with no energy, and two that other plugins left impossible.
const JOBS: &str = include_str!("../fixtures/sacct/jobs.txt");

fn node_with(jobs: &str) -> Node {
    let node = Node::new();
    node.write("jobs", jobs);
    node
}

#[test]
fn a_table_has_bars_and_counts_apart_what_it_cannot_sum() {
    let node = node_with(JOBS);
    assert_snapshot!("by_user", ran(&node, "report jobs --carbon-intensity 200 --price 0.3"));
    assert_snapshot!("by_job", ran(&node, "report jobs --by job"));
    assert_snapshot!("top_jobs", ran(&node, "report jobs --by job --top 2"));
}

#[test]
fn csv_and_json_have_every_row_and_leave_unknown_figures_empty() {
    let node = node_with(JOBS);
    assert_snapshot!("csv", ran(&node, "report jobs --by job --csv --price 0.3"));
    assert_snapshot!("json", ran(&node, "report jobs --by account --json --carbon-intensity 200"));
}

#[test]
fn the_total_is_the_same_by_job_user_and_account() {
    let node = node_with(JOBS);
    let total = json!({
        "jobs": 4, "joules": 99_000_000, "kwh": 27.5, "co2e_kg": 5.5, "cost": 8.25,
        "missing_jobs": 2, "impossible_jobs": 2,
        "facility_kwh": null, "estimated_joules": null, "idle_gpu_joules": null,
        "partial_joules": null, "overhead_kwh": null, "embodied_co2e_kg": null,
    });
    for by in ["job", "user", "account"] {
        let report =
            ran(&node, &format!("report jobs --json --carbon-intensity 200 --price 0.3 --by {by}")).json();
        assert_eq!(report["total"], total);
        let rows = report["rows"].as_array().unwrap();
        assert_eq!(rows.iter().filter_map(|row| row["joules"].as_u64()).sum::<u64>(), 99_000_000);
    }
    assert_eq!(ran(&node, "report jobs --json -A climate -u u1,u2").json()["total"]["kwh"], 20.0);
}

#[test]
fn a_spreadsheets_copy_on_stdin_gives_the_same_report() {
    let node = node_with(JOBS);
    let copy = node
        .write("copy.csv", format!("\u{feff}May;;\r\n\r\n{}", JOBS.replace('|', ";").replace('\n', "\r\n")));
    assert_eq!(
        Ran::of(sjoule(&node, "report -").stdin(File::open(copy).unwrap())),
        ran(&node, "report jobs")
    );
}

#[test]
fn names_stay_text_in_a_terminal() {
    let node = node_with(&JOBS.replace("ocean", "\x1b]0;x\x07").replace("u2", "u\u{202e}2"));
    for form in ["", "--csv"] {
        let report = Ran::of(sjoule(&node, &format!("report jobs --by job {form}")).env("NO_COLOR", "1"));
        report.ended(0, r"\u{1b}]0;x\u{7}");
        report.ended(0, r"u\u{202e}2");
    }
}

#[test]
fn a_bad_file_gets_its_name_line_and_cause_and_no_total() {
    let node = node_with(&JOBS.replace("5400000", "5,400"));
    assert_snapshot!("bad_file", ran(&node, "report jobs"));
    ran(&node, "report missing").ended(1, "cannot open missing: No such file");
    ran(&node, "report lib").ended(1, "lib: Is a directory");
    ran(&node, "report /dev/zero").ended(1, "/dev/zero: ");
}

#[test]
fn no_jobs_is_an_empty_report() {
    let node = node_with(JOBS.lines().next().unwrap());
    ran(&node, "report jobs").ended(0, "no job was found");
    let report = ran(&node, "report jobs --json").json();
    assert_eq!((&report["rows"], &report["total"]["kwh"]), (&json!([]), &json!(null)));
}

#[test]
fn sacct_is_asked_for_the_jobs_that_ended_in_the_period() {
    let node = node_with(JOBS);
    let sacct = r#"echo "$@" > asked; for word; do case $word in --delimiter=*) sed "s/|/${word#*=}/g" jobs; esac; done"#;
    install_script(&node, "sacct", sacct);
    let period = "--since 2025-05-01 --until 2025-06-01";
    assert_eq!(ran(&node, &format!("report {period}")), ran(&node, &format!("report jobs {period}")));
    let asked = fs::read_to_string(node.path("asked")).unwrap();
    assert!(
        asked.contains("--local --state=") && asked.contains("--starttime=2025-05-01 --endtime=2025-06-01"),
        "{asked}"
    );
}

#[test]
fn a_sacct_that_fails_midway_gives_no_total() {
    let node = node_with(JOBS);
    ran(&node, "report").ended(1, "cannot run sacct");
    install_script(&node, "sacct", "cat jobs; echo 'sacct: error: connection lost' >&2; exit 1");
    let failed = ran(&node, "report");
    failed.ended(1, "sacct failed (exit status: 1): sacct: error: connection lost");
    assert_eq!(failed.stdout, "");
}

#[test]
fn rows_without_ids_are_summed_with_a_warning() {
    let rows = "User|JobName|ElapsedRaw|NNodes|ConsumedEnergyRaw\n\
        u1|a|3600|1|3600000\n|batch|3600|1|3500000\nu1|a|3600|1|3600000\nu2|b|3600|1|\n|extern|3600|1|7200000\nTotal||||7\n";
    let report = ran(&node_with(rows), "report jobs --json");
    assert_eq!([&report.json()["total"]["jobs"], &report.json()["total"]["joules"]], [3, 14_400_000]);
    report.ended(0, "3 jobs had no JobID (line 2, line 4, line 5); repeated runs cannot be told apart");
    let steps = node_with("JobName|ConsumedEnergyRaw\na|5\nbatch|5\n");
    ran(&steps, "report jobs --by name").ended(1, "line 3: this looks like a step");
}

#[test]
fn an_endless_list_of_nodes_is_refused_and_a_malformed_one_is_told() {
    let with = |nodes: &str| {
        node_with(&format!(
            "JobID|User|NodeList|ConsumedEnergyRaw\n{}",
            format!("1|u|{nodes}|5\n").repeat(50)
        ))
    };
    ran(&with("n[1-999999]"), "report jobs")
        .ended(1, "line 2: the nodes are \"n[1-999999]\"; a list may have at most 200000");
    ran(&with("n[1-4,+"), "report jobs").ended(0, "some lists of nodes are malformed or cut short");
}
