//! The time and the peak memory of `sjoule nodes` on the records of 1000 nodes.
//!
//! The targets are 6 s and 100 MiB for 30 days. The records take
//! 100 MB a day in the temporary folder. `SJOULE_BENCH_DAYS=300` measures a longer period.

mod support;

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;

use jiff::Timestamp;

use self::support::Outcome;

const DAY: i64 = 86_400;
const QUARTER: i64 = 900;
/// 2025-01-01 00:00 UTC.
const START: i64 = 1_735_689_600;
const WATTS: i64 = 2000;
const RUNS: usize = 3;

fn main() -> Outcome {
    let nodes = support::size(1000, 2);
    let days: i64 = std::env::var("SJOULE_BENCH_DAYS").map_or(Ok(30), |days| days.parse())?;
    let folder = tempfile::tempdir()?;
    for day in 0..days {
        let files = folder.path().join(date(day)?);
        fs::create_dir(&files)?;
        (0..nodes).try_for_each(|node| write_day(&files, node, day))?;
    }
    let bytes = folder.path().join(date(0)?).join("n000.jsonl").metadata()?.len();
    println!("a node with four GPUs and a job writes {:.0} kB a day", bytes as f64 / 1000.0);

    println!("the records of {nodes} nodes");
    for period in [days / 10, days] {
        let arguments = ["nodes", "--since", &date(0)?, "--until", &date(period)?];
        measure(&format!("nodes, {period} days"), folder.path(), &arguments, nodes * period)?;
    }
    Ok(())
}

fn date(day: i64) -> Outcome<String> {
    Ok(Timestamp::from_second(START + day * DAY)?.strftime("%F").to_string())
}

/// Runs the tool, and requires the energy of `node_days` in its output.
fn measure(title: &str, folder: &Path, arguments: &[&str], node_days: i64) -> Outcome {
    let mut command = support::sjoule(folder)?;
    command.args(arguments).args(["--json", "--records"]).arg(folder).env("PATH", folder).env("TZ", "UTC");
    let output = support::measure(title, &mut command, RUNS)?;
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    let result: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    assert_eq!(result.pointer("/total/joules"), Some(&(node_days * DAY * WATTS).into()));
    Ok(())
}

/// Each day has one job, on all nodes.
fn write_day(folder: &Path, node: i64, day: i64) -> io::Result<()> {
    let mut file = BufWriter::new(File::create(folder.join(format!("n{node:03}.jsonl")))?);
    let gpus = Vec::from_iter((0..4).map(|gpu| {
        let uuid = format!("GPU-5f2c1a90-77d3-4b81-8e02-{node:011}{gpu}");
        format!(
            r#"{{"name":"gpu{gpu}","uuid":"{uuid}","joules":270000,"idle_seconds":12.25,"idle_joules":735}}"#
        )
    }));
    let (gpus, watts, joules) = (gpus.join(","), vec![WATTS.to_string(); 15].join(","), WATTS * QUARTER);
    for quarter in day * DAY / QUARTER..(day + 1) * DAY / QUARTER {
        let (start, end, uptime) =
            (START + quarter * QUARTER, START + (quarter + 1) * QUARTER, quarter * QUARTER);
        let (job, ended, times) = (day + 1, end % DAY == 0, format!(r#""start":{start}.0,"end":{end}.0"#));
        write!(
            file,
            r#"{{"format":1,"node":"n{node:03}",{times},"boot":"3f9a6c01","uptime_ms":{uptime}000"#,
            uptime = uptime + 1
        )?;
        write!(
            file,
            r#","meter":"dcmi","covers":"node","status":"ok","attribution":"node","joules":{joules}"#
        )?;
        write!(
            file,
            r#","estimated_joules":0,"unallocated_joules":0,"jobs":[{{"job":{job},{times},"ended":{ended}"#
        )?;
        write!(file, r#","joules":{joules},"estimated_joules":0,"cpu":360000,"memory":60000,"gpu":1080000"#)?;
        writeln!(
            file,
            r#","other":300000,"gpus":[{gpus}],"peak_watts":2240,"interval":60,"watts":[{watts}]}}]}}"#
        )?;
    }
    file.flush()
}
