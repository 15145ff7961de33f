use std::fs;
use std::process::Command;

use serde_json::json;

use crate::support::Node;
use crate::{Ran, configure, install_script, ran, sjoule};

/// When the fixture's job 17 starts: 2026-03-01 23:35 UTC. It runs for half an hour on n1 and n2.
const START: i64 = 1_772_408_100;
const JOULES: u64 = 1_980_000;

/// A login node with a copy of the fixture's records.
pub fn with_records() -> Node {
    let node = Node::new();
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/records-1");
    assert!(Command::new("cp").args(["-r", fixture]).arg(node.path("records")).status().unwrap().success());
    configure(&node, &format!("EnergyRecordDir={}", node.path("records").display()));
    node
}

/// A row of sacct for half an hour from `start`.
fn row(id: &str, raw: u32, state: &str, start: i64, nodes: &str, joules: &str) -> String {
    let end = if state == "RUNNING" { "Unknown".into() } else { (start + 1800).to_string() };
    format!("{id}|{raw}|train|ann|{state}|{start}|{start}|{end}|1800|{nodes}|{joules}\n")
}

fn job_17(joules: &str) -> String {
    row("17", 17, "COMPLETED", START, "n[1-2]", joules)
}

/// A sacct that has `rows` for `id`. For a period, it gives those of job 17.
fn sacct_has(node: &Node, id: &str, rows: &str) {
    node.write(
        "sacct/header",
        "JobID|JobIDRaw|JobName|User|State|Submit|Start|End|ElapsedRaw|NodeList|ConsumedEnergyRaw\n",
    );
    node.write(&format!("sacct/{id}"), rows);
    let script = r#"for word; do case $word in --jobs=*) id=${word#*=};; --delimiter=*) mark=${word#*=};; esac; done
        cat sacct/header "sacct/${id:-17}" 2>/dev/null | sed "s/|/$mark/g""#;
    install_script(node, "sacct", script);
}

pub fn job(node: &Node, arguments: &str) -> Ran {
    Ran::of(sjoule(node, &format!("job {arguments}")).env("TZ", "UTC").env_remove("SLURM_JOB_ID"))
}

#[test]
fn a_receipt_fits_80_columns_and_is_plain_in_a_pipe() {
    let node = with_records();
    sacct_has(&node, "17", &job_17("1980000"));
    let shown = job(&node, "17 --price 0.3 --carbon-intensity 250 --pue 1.2");
    assert!(shown.stdout.lines().all(|line| line.chars().count() <= 80));
    insta::assert_snapshot!("receipt", shown);
}

#[test]
fn the_json_has_every_figure() {
    let node = with_records();
    sacct_has(&node, "17", &job_17("1980000"));
    let mut receipt = job(&node, "17 --json --price 0.2 --carbon-intensity 100").json();
    let timeline = receipt["timeline"].take();
    let energy =
        |point: &serde_json::Value| point["watts"].as_f64().unwrap() * point["seconds"].as_f64().unwrap();
    assert_eq!(timeline.as_array().unwrap().iter().map(energy).sum::<f64>(), JOULES as f64);
    insta::assert_snapshot!("json", format!("{receipt:#}"));
}

#[test]
fn several_jobs_stand_side_by_side() {
    let node = with_records();
    sacct_has(&node, "17", &job_17("1980000"));
    sacct_has(&node, "9", &row("9", 9, "TIMEOUT", START - 900_000, "n1", "2500000"));
    insta::assert_snapshot!("side_by_side", job(&node, "17 9 --price 0.3"));
    let list = job(&node, "17,9 --json").json();
    assert_eq!((&list[0]["joules"], &list[1]["joules"]), (&json!(JOULES), &json!(2_500_000)));
}

#[test]
fn a_torn_line_is_made_up_from_slurms_figure_or_else_the_sum_is_marked() {
    let node = with_records();
    let file = node.path("records/2026-03-02/n1.jsonl");
    let text = fs::read_to_string(&file).unwrap();
    fs::write(&file, &text[100..]).unwrap();
    sacct_has(&node, "17", &job_17("1980000"));
    let shown = job(&node, "17 --json");
    shown.ended(0, "n1.jsonl, line 1: it is ");
    let receipt = shown.json();
    assert_eq!(
        [&receipt["joules"], &receipt["unrecorded_joules"], &receipt["complete"]],
        [&json!(JOULES), &json!(240_000), &json!(true)]
    );

    sacct_has(&node, "17", &job_17(""));
    assert_eq!(job(&node, "17 --json").json()["complete"], false);
    job(&node, "17").ended(0, "over 0.483 kWh");
    job(&node, "17").ended(0, "Up to 5 min of the job are missing from the records of n1.");
}

#[test]
fn a_receipt_and_a_bill_have_one_figure_and_say_where_it_is_from() {
    let node = with_records();
    let step = |name: &str, joules| {
        job_17(joules).replace("17|17|train|ann", &format!("17.{name}|17.{name}|{name}|"))
    };
    for (rows, records, joules, source) in [
        (job_17("1979900"), "records", 1_979_900, "slurm"),
        (job_17("") + &step("extern", "1979900"), "records", 1_979_900, "slurm"),
        (job_17("1440000"), "records", JOULES, "records"),
        (job_17("4294967294"), "records", JOULES, "records"),
        (job_17("0").replace("COMPLETED", "NODE_FAIL"), "records", JOULES, "records"),
        (job_17("0") + &step("batch", "1440000"), "records", JOULES, "records"),
        (job_17("0") + &step("batch", "1440000"), "nowhere", 1_440_000, "steps"),
    ] {
        sacct_has(&node, "17", &rows);
        let receipt = job(&node, &format!("17 --json --records {records}")).json();
        let bill = ran(&node, &format!("report -S 2026-03-01 --json --records {records}")).json();
        assert_eq!([&receipt["joules"], &bill["total"]["joules"]], [joules; 2], "{rows}");
        assert_eq!(receipt["sources"], json!([source]), "{rows}");
    }
    sacct_has(&node, "17", &job_17("4294967294"));
    job(&node, "17 --records nowhere").ended(1, "Slurm has an impossible energy for job 17");
}

#[test]
fn a_job_that_changed_its_size_counts_once() {
    let node = with_records();
    let (resized, end) = (START + 1799, START + 1800);
    let (all, n1) = ("1980000", "1440000");
    for (last_row, extern_row) in [(all, all), (all, ""), ("", all), ("", ""), (n1, n1)] {
        let rows = format!(
            "17|17|train|ann|RESIZING|{START}|{START}|{resized}|1799|n[1-2]|0\n\
             17.extern|17.extern|extern||COMPLETED|{START}|{START}|{end}|1800|n[1-2]|{extern_row}\n\
             17|17|train|ann|COMPLETED|{resized}|{resized}|{end}|1|n1|{last_row}\n"
        );
        sacct_has(&node, "17", &rows);
        let (receipt, bill) =
            (job(&node, "17 --json").json(), ran(&node, "report -S 2026-03-01 --json").json());
        assert_eq!(
            [&receipt["joules"], &bill["total"]["joules"], &receipt["seconds"]],
            [JOULES, JOULES, 1800]
        );
    }
}

#[test]
fn a_heterogeneous_job_is_the_sum_of_its_components() {
    let node = with_records();
    for day in ["01", "02"] {
        let file = node.path(&format!("records/2026-03-{day}/n2.jsonl"));
        fs::write(&file, fs::read_to_string(&file).unwrap().replace(r#""job":17"#, r#""job":18"#)).unwrap();
    }
    let second = row("17+1", 18, "COMPLETED", START, "n2", "540000");
    sacct_has(&node, "17", &(row("17+0", 17, "COMPLETED", START, "n1", "1440000") + &second));
    sacct_has(&node, "17+1", &second);
    let list = job(&node, "17 17+1 --json").json();
    assert_eq!([&list[0]["joules"], &list[0]["seconds"], &list[1]["joules"]], [JOULES, 1800, 540_000]);
}

#[test]
fn a_number_that_came_round_again_means_the_latest_job() {
    let node = with_records();
    sacct_has(&node, "17", &(job_17("1980000") + &row("17", 17, "FAILED", START + 9_000_000, "n1", "500")));
    job(&node, "17").ended(0, "Another job had this number on 2026-03-01 23:35 UTC");
    assert_eq!(job(&node, "17 --json").json()["joules"], 500);
    for date in ["2026-04-01", "01.04.2026", "01.04.26", "04/01/26"] {
        assert_eq!(job(&node, &format!("17 --json --before {date}")).json()["joules"], JOULES);
    }
}

#[test]
fn prices_that_vary_are_applied_by_the_timeline() {
    let node = with_records();
    sacct_has(&node, "17", &job_17("1980000"));
    node.write("prices.csv", "time,price\n2026-03-01T23:00Z,0\n2026-03-02T00:00Z,36\n");
    let cost = job(&node, "17 --json --price prices.csv").json()["cost"].as_f64().unwrap();
    assert!((cost - 3.3).abs() < 1e-9, "{cost}");
    node.write("prices.csv", "time,price\n2026-03-01T22:00Z,1\n2026-03-01T23:00Z,1\n");
    let without_price = job(&node, "17 --price prices.csv --carbon-intensity 200 --json");
    without_price.ended(1, "job 17 has no cost: prices.csv has no price from 2026-03-02 00:00 UTC");
    assert_eq!(without_price.json()["cost"], json!(null));
    assert!((without_price.json()["co2e_kg"].as_f64().unwrap() - 0.11).abs() < 1e-9);
    job(&node, "17 --carbon-intensity 0.38").ended(0, "if it is in kg");
}

#[test]
fn without_records_it_shows_what_sacct_and_sstat_know() {
    let node = Node::new();
    sacct_has(&node, "17", &job_17("1980000"));
    insta::assert_snapshot!("no_records", job(&node, "17"));
    sacct_has(&node, "17", &row("17", 17, "RUNNING", START, "n1", "0"));
    for (extern_joules, expected) in [(7200, json!([7200, true])), (0, json!([7100, false]))] {
        let steps = format!("17.extern|{extern_joules}\n17.batch|7100\n17.0|7000\n17.1|7000");
        install_script(&node, "sstat", &format!("echo '{steps}'"));
        let receipt = job(&node, "17 --json").json();
        assert_eq!(json!([receipt["joules"], receipt["complete"]]), expected);
    }
}

#[test]
fn the_folder_is_asked_of_slurmctld_if_the_file_does_not_name_it() {
    let node = with_records();
    configure(&node, "");
    sacct_has(&node, "17", &job_17(""));
    install_script(&node, "scontrol", "echo \"EnergyRecordDir         = $PWD/records\"");
    assert_eq!(job(&node, "17 --json").json()["joules"], JOULES);
}

#[test]
fn what_cannot_be_shown_gets_a_reason() {
    let node = with_records();
    job(&node, "17").ended(1, "cannot run sacct");
    sacct_has(&node, "5", "5|5|wait|ann|PENDING|1772408100|Unknown|Unknown|0|None assigned|\n");
    sacct_has(&node, "6", &row("6", 6, "COMPLETED", START, "n1", "0"));
    job(&node, "4").ended(1, "sacct knows no job 4");
    job(&node, "5").ended(1, "job 5 has not run; it is PENDING");
    job(&node, "6").ended(1, "has any energy of job 6");
    job(&node, "6 --records nowhere").ended(1, "cannot read the records in nowhere");
    job(&node, "17_x").ended(2, "give a job such as 17");
    job(&node, "").ended(2, "name a job");
    install_script(&node, "sacct", "echo 'sacct: error: Connection refused' >&2; exit 1");
    job(&node, "17").ended(1, "Connection refused");
}

#[test]
fn long_and_odd_names_neither_widen_the_page_nor_reach_the_terminal() {
    let node = with_records();
    sacct_has(&node, "17", &job_17("1").replace("train", &"\x1b[2J\nname".repeat(20)));
    let shown = [job(&node, "17").stdout, job(&node, "17 17 17 17").stdout].concat();
    assert!(shown.lines().all(|line| line.chars().count() <= 80 && !line.contains('\x1b')), "{shown}");
}
