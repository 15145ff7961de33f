//! What a receipt says of a job's phases, steps, tasks and GPUs, and its other forms.

use std::fs;

use serde_json::{Value, json};

use crate::job::job;
use crate::support::Node;
use crate::{configure, install_script, on_terminal, ran};

/// When the fixture's job 21 starts: 2026-03-03 10:00 UTC. It runs for half an hour on n1, which marks, and on n2.
const START: i64 = 1_772_532_000;
const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/records-1-phases/2026-03-03");
const JOULES: u64 = 3_362_000;

/// A row of sacct for `seconds` from `start` on, which is relative to [`START`].
fn row(
    id: &str,
    raw: &str,
    name: &str,
    [start, seconds]: [i64; 2],
    nodes: &str,
    tres: &str,
    joules: u64,
) -> String {
    let (user, start) = (if id.contains('.') { "" } else { "ann" }, START + start);
    let times = format!("{start}|{start}|{}|{seconds}", start + seconds);
    format!("{id}|{raw}|{name}|{user}|COMPLETED|{times}|{nodes}|{tres}|{joules}|kestrel\n")
}

/// A login node whose sacct gives those of `rows` that begin with the job that it is asked for.
fn login_node(rows: &str) -> Node {
    let node = Node::new();
    configure(&node, &format!("EnergyRecordDir={}", node.path("records").display()));
    fs::create_dir(node.path("records")).unwrap();
    set_rows(&node, rows);
    let script = r#"for word; do case $word in --delimiter=*) mark=${word#*=};; --jobs=*) id=${word#*=};; esac; done
        grep "^JobID\|^$id" rows | sed "s/|/$mark/g""#;
    install_script(&node, "sacct", script);
    node
}

fn set_rows(node: &Node, rows: &str) {
    let header = "JobID|JobIDRaw|JobName|User|State|Submit|Start|End|ElapsedRaw|NodeList|AllocTRES|ConsumedEnergyRaw|Cluster";
    node.write("rows", format!("{header}\n{rows}"));
}

/// The fixture's job, with its records after `edit`.
fn job_21(edit: impl Fn(&str, String) -> String) -> Node {
    let tres = "cpu=64,gres/gpu:a100=4,gres/gpu=4,node=2";
    let node = login_node(
        &[
            row("21", "21", "finetune", [0, 1800], "n[1-2]", tres, JOULES),
            row("21.batch", "21.batch", "batch", [0, 1800], "n1", "", 1_451_500),
            row("21.extern", "21.extern", "extern", [0, 1800], "n[1-2]", "", JOULES),
            row("21.0", "21.0", "train.py", [240, 1440], "n[1-2]", "", 2_978_400),
        ]
        .concat(),
    );
    for name in ["n1", "n2"] {
        let lines = fs::read_to_string(format!("{FIXTURE}/{name}.jsonl")).unwrap();
        node.write(&format!("records/2026-03-03/{name}.jsonl"), edit(name, lines));
    }
    node
}

fn by_name(list: &Value, field: &str) -> Value {
    let pairs =
        list.as_array().unwrap().iter().map(|part| (part["name"].as_str().unwrap(), part[field].clone()));
    pairs.collect()
}

fn sum(list: &Value, field: &str) -> u64 {
    list.as_array().unwrap().iter().map(|part| part[field].as_u64().unwrap()).sum()
}

#[test]
fn a_receipt_lists_the_phases_and_steps_and_names_the_phases_on_its_timeline() {
    let node = job_21(|_, lines| lines);
    insta::assert_snapshot!(
        "phases",
        on_terminal(&node, "job 21 --price 0.3 --carbon-intensity 250 --pue 1.2")
    );
    insta::assert_snapshot!("step", on_terminal(&node, "job 21.0"));
    insta::assert_snapshot!("csv", job(&node, "21 --csv --price 0.3"));
    insta::assert_snapshot!(
        "cite",
        on_terminal(&node, "job 21 21.0 21 --cite --carbon-intensity 250 --pue 1.2")
    );
    assert!(on_terminal(&node, "job 21 21").contains("  train     "));
    job(&node, "21.7").ended(1, "sacct knows no step 21.7");
    job(&node, "21 --csv --json").ended(2, "cannot be used with");
}

#[test]
fn a_node_without_marks_is_split_at_the_first_nodes_times_and_the_phases_add_up() {
    let receipt = job(&job_21(|_, lines| lines), "21 --json").json();
    let phases = &receipt["phases"];
    // n1 draws 900 W while it trains, and n2 1235 W.
    assert!(by_name(phases, "joules")["train"].as_u64().unwrap().abs_diff(1320 * 2135) < 50, "{phases}");
    assert_eq!(
        by_name(phases, "seconds"),
        json!({"(start)": 2.0, "load": 238.0, "train": 1320.0, "evaluate": 120.0, "save": 120.0})
    );
    assert_eq!(sum(phases, "joules"), JOULES);
    assert!(sum(phases, "idle_gpu_joules").abs_diff(sum(&receipt["gpus"], "idle_joules")) < 50, "{phases}");
    assert_eq!(by_name(phases, "idle_gpu_seconds")["load"], 4.0 * 238.0);
    assert_eq!(receipt["marks"][3], json!({"time": (START + 900) as f64, "name": "evaluate"}));
    assert_eq!(by_name(&receipt["steps"], "id")["train.py"], "21.0");
}

#[test]
fn a_node_with_its_own_marks_keeps_them_and_lost_records_are_a_phase_of_their_own() {
    let own = fs::read_to_string(format!("{FIXTURE}/n1.jsonl"))
        .unwrap()
        .replace("n1", "n2")
        .replace("train", "serve");
    let node = job_21(|name, lines| if name == "n2" { own.lines().next().unwrap().into() } else { lines });
    let receipt = job(&node, "21 --json").json();
    let joules = by_name(&receipt["phases"], "joules");
    assert_eq!([&joules["train"], &joules["serve"]], [1320 * 900, 660 * 900]);
    assert_eq!(
        (&joules["(unknown)"], sum(&receipt["phases"], "joules")),
        (&receipt["unrecorded_joules"], JOULES)
    );
    let notes = receipt["notes"].to_string();
    assert!(!notes.contains("approximate") && !notes.contains("not marked"), "{notes}");
    let node = job_21(|name, lines| if name == "n2" { own.clone() } else { lines });
    job(&node, "21").ended(0, "were not marked on n2");
}

#[test]
fn a_total_that_slurm_added_up_from_steps_is_explained() {
    let node = job_21(|_, lines| lines);
    let notes = |joules, step: &str| {
        let rows = [("21", joules), (step, JOULES)]
            .map(|(id, joules)| row(id, id, "x", [0, 1800], "n[1-2]", "", joules));
        set_rows(&node, &rows.concat());
        job(&node, "21 --json").json()["notes"].to_string()
    };
    for joules in [2_978_400, 2 * JOULES] {
        assert!(notes(joules, "21.batch").contains("lacks PrologFlags=Contain"), "{joules}");
        assert!(!notes(joules, "21.extern").contains("PrologFlags"), "{joules}");
    }
    assert!(!notes(JOULES, "21.batch").contains("PrologFlags"));
}

#[test]
fn names_stay_text_in_every_form() {
    let name = "=1+1\u{1b}[2J<script>\"計算計算計算計算計算計算計算計算";
    let node = job_21(|_, lines| lines.replace("\"train\"", &json!(name).to_string()));
    assert!(by_name(&job(&node, "21 --json").json()["phases"], "joules")[name].is_u64());
    assert!(job(&node, "21 --csv").stdout.contains(r#","'=1+1\u{1b}[2J<script>""計算"#));
    let shown = job(&node, "21 --html page.html").stdout + &job(&node, "21 21").stdout;
    let width = |line: &str| line.chars().count() + line.matches(['計', '算']).count();
    assert!(shown.lines().all(|line| width(line) <= 80 && !line.contains('\u{1b}')), "{shown}");
    let page = fs::read_to_string(node.path("page.html")).unwrap();
    assert!(
        page.contains("<svg")
            && page.contains("script&#62;")
            && !page.contains("<script")
            && !page.contains('\u{1b}')
    );
}

/// A line of n1 for `seconds` at 500 W. Each of `jobs` is charged all of that from the start on, for its own seconds.
/// `busy` is the part of the time in which each GPU works at 300 W. An idle one draws 50 W.
fn write_line(node: &Node, seconds: u64, jobs: &[(u32, u64)], busy: &[f64]) {
    let entry = |&(job, seconds): &(u32, u64)| {
        let gpus = busy.iter().enumerate().map(|(index, busy)| {
            let idle = seconds as f64 * (1.0 - busy);
            json!({"name": format!("gpu{index}"), "uuid": format!("GPU-{index}"), "idle_seconds": idle,
                "joules": (50.0 * idle + 300.0 * (seconds as f64 - idle)) as u64, "idle_joules": (50.0 * idle) as u64})
        });
        json!({"job": job, "start": START, "end": START + seconds as i64, "ended": true, "joules": 500 * seconds,
            "estimated_joules": 0, "other": 500 * seconds, "gpus": Vec::from_iter(gpus), "peak_watts": 500,
            "interval": 10, "watts": vec![500; seconds as usize / 10]})
    };
    let line = json!({"format": 1, "node": "n1", "start": START, "end": START + seconds as i64, "meter": "xcc",
        "covers": "node", "status": "ok", "attribution": "node", "joules": 500 * seconds, "estimated_joules": 0,
        "unallocated_joules": 0, "jobs": Vec::from_iter(jobs.iter().map(entry))});
    node.write("records/2026-03-03/n1.jsonl", format!("{line}\n"));
}

#[test]
fn a_job_is_told_and_billed_only_of_gpus_that_it_was_given_or_used() {
    let node = login_node("");
    for (tres, is_alone, listed, idle_joules, note) in [
        ("cpu=2", false, &[][..], 0, "Slurm shows no GPU"),
        ("cpu=2", true, &["gpu1"], 3750, "only those that worked"),
        ("cpu=2,gres/gpu=1", true, &["gpu1"], 3750, "the nodes' other GPUs"),
        ("cpu=2,gres/gpu=1", false, &["gpu1"], 3750, "do not say which"),
        ("cpu=2,gres/gpu=2", true, &["gpu0", "gpu1"], 8750, "do not say which"),
        ("cpu=2,gres/gpu=3", false, &["gpu0", "gpu1", "gpu2"], 13_750, "Each was charged the whole node"),
    ] {
        set_rows(&node, &row("5", "5", "a", [0, 100], "n1", tres, 50_000));
        write_line(&node, 100, &[(5, 100), (6, 100)][..if is_alone { 1 } else { 2 }], &[0.0, 0.25, 0.0]);
        let (receipt, bill) =
            (job(&node, "5 --json").json(), ran(&node, "report -S 2026-03-03 --json").json());
        let names = Vec::from_iter(receipt["gpus"].as_array().unwrap().iter().map(|gpu| &gpu["name"]));
        assert_eq!(names, listed, "{tres}");
        let figures =
            [sum(&receipt["gpus"], "idle_joules"), bill["total"]["idle_gpu_joules"].as_u64().unwrap()];
        assert!(
            figures == [idle_joules; 2] && receipt["notes"].to_string().contains(note),
            "{tres}: {receipt}"
        );
    }
    set_rows(&node, &row("5", "5", "a", [0, 100], "n1", "", 50_000));
    ran(&node, "report -S 2026-03-03").ended(0, "for lack of AllocTRES");
}

#[test]
fn a_gpu_that_was_barely_used_is_taken_before_one_that_was_not() {
    let node = login_node(&row("5", "5", "a", [0, 900], "n1", "gres/gpu=1", 450_000));
    write_line(&node, 900, &[(5, 900)], &[0.0, 0.008]);
    // It stays awake, and so wastes more than the other.
    let path = "records/2026-03-03/n1.jsonl";
    let line = fs::read_to_string(node.path(path)).unwrap();
    node.write(path, line.replace("45000,", "13500,").replace("45000}", "13500}"));
    assert_eq!(by_name(&job(&node, "5 --json").json()["gpus"], "idle_joules"), json!({"gpu1": 44_640}));
}

#[test]
fn the_records_word_on_a_gpu_counts_before_saccts() {
    let node = job_21(|_, lines| lines.replace(r#""held":true}]"#, r#""held":false}]"#));
    let (receipt, bill) = (job(&node, "21 --json").json(), ran(&node, "report -S 2026-03-03 --json").json());
    assert_eq!(by_name(&receipt["gpus"], "node"), json!({"gpu0": "n2"}));
    // On each node, that GPU is idle for 498 s at 50 W.
    assert_eq!(
        [&json!(sum(&receipt["gpus"], "idle_joules")), &bill["total"]["idle_gpu_joules"]],
        [49_800; 2]
    );
}

/// An array on n1 whose task `n` runs for 10 `n` seconds.
fn array(tasks: u32) -> Node {
    let seconds = |task: u32| 10 * u64::from(task);
    let task = |task: u32| {
        let raw = (30 + task).to_string();
        row(
            &format!("30_{task}"),
            &raw,
            "sweep",
            [0, seconds(task) as i64],
            "n1",
            "cpu=1",
            500 * seconds(task),
        )
    };
    let node = login_node(&String::from_iter((1..=tasks).map(task)));
    write_line(
        &node,
        seconds(tasks),
        &Vec::from_iter((1..=tasks).map(|task| (30 + task, seconds(task)))),
        &[],
    );
    node
}

#[test]
fn an_array_on_one_node_ranks_its_tasks_and_counts_the_nodes_power_once() {
    let node = array(12);
    insta::assert_snapshot!("array", on_terminal(&node, "job 30"));
    let receipt = job(&node, "30 --json").json();
    assert_eq!(
        [&receipt["peak_watts"], &receipt["joules"], &receipt["tasks"][0]["joules"]],
        [500, 390_000, 60_000]
    );
    assert!(on_terminal(&node, "job 30 --all").contains("30_6 "));
    job(&node, "30 --cite").ended(0, "and used 0.0167 kWh.");
    job(&node, "30 --cite --pue 2 --carbon-intensity 300").ended(0, "that is 10.0 g CO2e");
    job(&node, "30 --cite --records nowhere").ended(0, "may be counted several times");
    job(&node, "30 --records nowhere").ended(0, "Unless the site has set EnergyAttribution=share");

    let some = job(&node, "30_[1-2,4],30_[12] --json").json();
    let ids = Vec::from_iter(some[0]["tasks"].as_array().unwrap().iter().map(|task| &task["id"]));
    assert_eq!(
        (ids, &some[1]["joules"]),
        (["30_4", "30_2", "30_1"].map(Value::from).iter().collect(), &json!(60_000))
    );
    job(&node, "30_[13-20]").ended(1, "sacct knows no job 30_[13-20]");
}

#[test]
fn a_sum_that_counts_a_node_once_keeps_what_the_records_lack() {
    let node = array(2);
    let rows = fs::read_to_string(node.path("rows")).unwrap();
    node.write("rows", rows + &row("7", "7", "a", [0, 3600], "n2", "", 36_000_000));
    job(&node, "7 30 --cite").ended(0, "and used 10.0 kWh.");
    job(&node, "7 30 --cite").ended(0, "except in the 10.0 kWh");
}

#[test]
fn tasks_that_run_together_are_each_taken_to_have_another_gpu() {
    let task = |task: u32| {
        row(&format!("30_{task}"), &(30 + task).to_string(), "a", [0, 100], "n1", "gres/gpu=1", 50_000)
    };
    let node = login_node(&String::from_iter((1..=3).map(task)));
    write_line(&node, 100, &[(31, 100), (32, 100), (33, 100)], &[1.0, 0.0, 0.5]);
    let gpus = &job(&node, "30 --json").json()["gpus"];
    assert_eq!(by_name(gpus, "idle_joules"), json!({"gpu0": 0, "gpu1": 5000, "gpu2": 2500}));
}

#[test]
fn a_step_has_its_own_power_and_its_jobs_caveats() {
    let rows = [("5", 100), ("5.0", 10), ("5.1", 2)]
        .map(|(id, seconds)| row(id, id, "a", [0, seconds], "n1", "", 500 * seconds as u64));
    let node = login_node(&rows.concat());
    write_line(&node, 100, &[(5, 100), (6, 100)], &[]);
    job(&node, "5.0").ended(0, "Power     500 W ");
    job(&node, "5.0").ended(0, "Other jobs ran on n1 too");
    job(&node, "5.0 5.1 --cite").ended(0, "These steps overlap");
    job(&node, "5.0 5.1 --cite").ended(0, "and used 0.00167 kWh.");
    assert!(!job(&node, "5.1").stdout.contains("on average"));
}

#[test]
fn the_last_job_is_the_one_submitted_last_that_has_started() {
    let node = login_node("");
    job(&node, "--last").ended(1, "no job of yours");
    let pending = format!("9|9|c|ann|PENDING|{}|Unknown|Unknown|0|None assigned|||kestrel\n", START + 99);
    let rows =
        [row("8_1", "7", "b", [50, 9], "n1", "", 70), row("4", "4", "a", [0, 90], "n1", "", 50), pending];
    set_rows(&node, &rows.concat());
    let receipt = job(&node, "--last --json").json();
    assert_eq!((&receipt["job"], &receipt["joules"]), (&json!("8"), &json!(70)));
}

#[test]
fn each_gpu_has_the_limit_that_it_had_for_most_of_the_job_and_savings_names_the_job() {
    // The job has two entries on each node. One GPU of n1 is limited in both.
    let node = job_21(|name, lines| match name {
        "n1" => lines.replace(r#""name":"gpu0","#, r#""name":"gpu0","power_limit_watts":250,"#),
        _ => lines,
    });
    let gpus = job(&node, "21 --json").json()["gpus"].clone();
    assert_eq!(crate::office::fields(&gpus, &["power_limit_watts"]), json!([[250], [null], [null], [null]]));
    assert!(
        on_terminal(&node, "job 21")
            .lines()
            .any(|line| line.contains("gpu0") && line.contains("  limit 250 W  "))
    );
    job(&node, "21 --csv").ended(0, ",24900,,,,true,250\n");

    let savings = on_terminal(&node, "savings rows -S 2026-03-03 -E 2026-03-04");
    insta::assert_snapshot!(
        "to_tune",
        savings[savings.find("Worth tuning").unwrap()..].split("\n\nPeriod").next().unwrap()
    );
}
