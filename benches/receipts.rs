//! The time and the peak memory of `sjoule job`, for a large job with phases and for a large array.
//!
//! The targets are 2 s and 150 MiB for each.

mod support;

use std::fmt::Write as _;
use std::fs;
use std::path::Path;

use sjoule_node::records::{
    Components, Covers, GpuEntry, JobEntry, Line, PhaseEntry, day_of, from_unix_millis,
};

use self::support::Outcome;

const QUARTER: u64 = 900;
/// 2025-01-01 00:00 UTC.
const START: u64 = 1_735_689_600;
const WATTS: u64 = 2000;
const GPUS: usize = 4;
const PHASES: [&str; 3] = ["load", "train", "evaluate"];
const RUNS: usize = 3;

fn main() -> Outcome {
    let (nodes, tasks) = support::size((1000, 10_000), (2, 16));
    let on_all = format!("n[000-{:03}]", nodes - 1);
    for (title, marking) in [("a day on all nodes, one marks", 1), ("a day on all nodes, all mark", nodes)] {
        let folder = tempfile::tempdir()?;
        (0..nodes).try_for_each(|node| write_day(folder.path(), node, node < marking, &[(1, 0..96)]))?;
        let joules = nodes * 96 * QUARTER * WATTS;
        measure(title, folder.path(), &rows("1", 1, 0..96, &on_all, joules), joules)?;
    }

    // Each node runs eight tasks at a time, for two hours each.
    let (folder, nodes, mut all_rows) = (tempfile::tempdir()?, u64::div_ceil(tasks, 96), String::new());
    let task = |number: u64| (number as u32 + 1, number % 96 / 8 * 8..number % 96 / 8 * 8 + 8);
    for node in 0..nodes {
        write_day(
            folder.path(),
            node,
            true,
            &Vec::from_iter((96 * node..tasks.min(96 * node + 96)).map(task)),
        )?;
    }
    let joules = 8 * QUARTER * WATTS;
    for (number, (raw, quarters)) in (0..tasks).map(|number| (number, task(number))) {
        all_rows += &rows(&format!("1_{number}"), raw, quarters, &format!("n{:03}", number / 96), joules);
    }
    measure(&format!("an array of {tasks}, all mark"), folder.path(), &all_rows, tasks * joules)
}

type Quarters = std::ops::Range<u64>;

/// sacct's rows of a job and of its three steps.
fn rows(id: &str, raw: u32, quarters: Quarters, nodes: &str, joules: u64) -> String {
    let ([start, end], mut rows) =
        ([quarters.start, quarters.end].map(|at| START + at * QUARTER), String::new());
    for (step, user) in [("", "ann"), (".batch", ""), (".extern", ""), (".0", "")] {
        let times = format!("{start}|{start}|{end}|{}", end - start);
        let _ = writeln!(
            rows,
            "{id}{step}|{raw}{step}|train|{user}|COMPLETED|{times}|{nodes}|gres/gpu=4000|{joules}"
        );
    }
    rows
}

/// Runs the tool for JSON and a page, and requires `joules` in the job and in its phases.
fn measure(title: &str, folder: &Path, rows: &str, joules: u64) -> Outcome {
    let header =
        "JobID|JobIDRaw|JobName|User|State|Submit|Start|End|ElapsedRaw|NodeList|AllocTRES|ConsumedEnergyRaw";
    fs::write(folder.join("rows"), format!("{header}\n{rows}"))?;
    let script = r#"for word; do case $word in --delimiter=*) mark=${word#*=};; esac; done; /bin/sed "s/|/$mark/g" rows"#;
    support::write_script(&folder.join("sacct"), script)?;
    let mut command = support::sjoule(folder)?;
    command.args(["job", "1", "--json", "--html", "page.html", "--records", "."]);
    let output = support::measure(title, command.current_dir(folder).env("PATH", folder), RUNS)?;
    let receipt: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    let phases =
        receipt["phases"].as_array().into_iter().flatten().filter_map(|phase| phase["joules"].as_u64());
    assert_eq!(
        (receipt["joules"].as_u64(), phases.sum(), &receipt["unrecorded_joules"]),
        (Some(joules), joules, &0.into())
    );
    Ok(())
}

/// A line for each quarter of an hour. If the node `marks`, each job goes through its phases three times in each.
fn write_day(folder: &Path, node: u64, marks: bool, jobs: &[(u32, Quarters)]) -> Outcome {
    let (joules, mut text) = (WATTS * QUARTER, Vec::new());
    let time = |quarter: u64| from_unix_millis(1000 * (START + quarter * QUARTER) as i64);
    let gpus = Vec::from_iter((0..GPUS).map(|gpu| GpuEntry {
        power_limit_watts: Some(400),
        name: format!("gpu{gpu}"),
        uuid: format!("GPU-5f2c1a90-77d3-4b81-8e02-{node:011}{gpu}"),
        joules: 270_000,
        idle_seconds: 12.75,
        idle_joules: Some(735),
        held: None,
    }));
    let phases = Vec::from_iter((0..).zip(PHASES).filter(|_| marks).map(|(place, name)| PhaseEntry {
        name: name.into(),
        seconds: 300.0,
        joules: joules as i64 / 3,
        cpu: Some(120_000),
        memory: Some(20_000),
        gpu: Some(360_000),
        idle_seconds: vec![4.25; GPUS],
        idle_joules: vec![245; GPUS],
        starts: [0, 300, 600].map(|round| f64::from(round + 100 * place)).into(),
    }));
    for quarter in 0..96 {
        let (start, end) = (time(quarter), time(quarter + 1));
        let entry = |(job, quarters): &(u32, Quarters)| JobEntry {
            job: *job,
            start,
            end,
            ended: quarters.end == quarter + 1,
            joules,
            estimated_joules: 0,
            components: Components {
                cpu: Some(360_000),
                memory: Some(60_000),
                gpu: Some(1_080_000),
                other: Some(300_000),
            },
            gpus: gpus.clone(),
            peak_watts: 2240,
            interval: 60,
            watts: vec![WATTS as u32; 15],
            phases: phases.clone(),
        };
        let line = Line {
            format: 1,
            node: format!("n{node:03}"),
            start,
            end,
            uptime_ms: 1000 * (1 + quarter * QUARTER),
            meter: Some("dcmi".into()),
            covers: Some(Covers::Node),
            attribution: "node".into(),
            joules,
            jobs: jobs.iter().filter(|(_, quarters)| quarters.contains(&quarter)).map(entry).collect(),
            ..Line::default()
        };
        serde_json::to_writer(&mut text, &line)?;
        text.push(b'\n');
    }
    let day = folder.join(day_of(time(0)).to_string());
    fs::create_dir_all(&day)?;
    Ok(fs::write(day.join(format!("n{node:03}.jsonl")), text)?)
}
