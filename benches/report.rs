//! The time and the peak memory of `sjoule report`. The targets for a million jobs, prorated over a year of
//! quarter-hour prices and intensities, are 2 s and 100 MiB, on two cores. Ten million may take ten times as long.

mod support;

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::process::Stdio;

use jiff::Timestamp;
use jiff::tz::TimeZone;

use self::support::{Outcome, scrambled};

const ZONE: &str = "CET-1CEST,M3.5.0,M10.5.0/3";
/// 2025-01-01 00:00 in that zone.
const NEW_YEAR: u64 = 1_735_686_000;
const DAY: u64 = 86_400;
const PRORATED: &str =
    "--prorate -S 2025-01-01 -E 2026-01-01 --pue 1.3 --price prices.csv --carbon-intensity carbon.csv";

fn main() -> Outcome {
    let jobs = support::size(1_000_000, 1000);
    let folder = tempfile::tempdir()?;
    let (folder, zone) = (folder.path(), TimeZone::posix(ZONE)?);
    write_rates(folder, &zone)?;

    write_jobs(folder, jobs, &zone)?;
    println!("sjoule report on {jobs} jobs");
    measure(folder, "flat rates", "--price 0.28 --carbon-intensity 230 --by user", 3)?;
    for by in ["user", "account,month", "day", "job --csv", "job --json"] {
        measure(folder, "prorated", &format!("{PRORATED} --by {by}"), 3)?;
    }
    write_jobs(folder, 10 * jobs, &zone)?;
    println!("sjoule report on {} jobs", 10 * jobs);
    measure(folder, "prorated", &format!("{PRORATED} --by user"), 1)
}

fn measure(folder: &Path, name: &str, options: &str, runs: usize) -> Outcome {
    let mut command = support::sjoule(folder)?;
    command.args(["report", "sacct.txt"]).args(options.split(' ')).current_dir(folder).env("TZ", ZONE);
    let by = options.rsplit_once("--by ").map_or("", |(_, by)| by);
    support::measure(&format!("{name}, --by {by}"), command.stdout(Stdio::null()), runs).map(drop)
}

fn instant(second: u64) -> Timestamp {
    Timestamp::from_second(second as i64).unwrap_or_default()
}

/// A year of quarter hours, as ENTSO-E and Electricity Maps write them.
fn write_rates(folder: &Path, zone: &TimeZone) -> io::Result<()> {
    let mut prices = BufWriter::new(File::create(folder.join("prices.csv"))?);
    let mut carbon = BufWriter::new(File::create(folder.join("carbon.csv"))?);
    writeln!(prices, r#""MTU (CET/CEST)","Day-ahead Price [EUR/MWh]","Currency","BZN|DE-LU""#)?;
    writeln!(
        carbon,
        "Datetime (UTC),Zone id,Carbon intensity gCO₂eq/kWh (direct),Carbon intensity gCO₂eq/kWh (Life cycle)"
    )?;
    for start in (NEW_YEAR..NEW_YEAR + 365 * DAY).step_by(900) {
        let [from, to] =
            [start, start + 900].map(|time| zone.to_datetime(instant(time)).strftime("%d.%m.%Y %H:%M"));
        writeln!(
            prices,
            r#""{from} - {to}","{:.2}","EUR""#,
            (scrambled(start) % 30_000) as f64 / 100.0 - 20.0
        )?;
        let grams = scrambled(start) % 500;
        writeln!(carbon, "{},DE,{grams},{}", instant(start).strftime("%F %T"), grams + 40)?;
    }
    prices.flush()?;
    carbon.flush()
}

/// A year's jobs of up to a day each, of 2000 users and 150 accounts, in the columns that the manual asks for.
/// One in 50 has its energy only in its extern step, and one in 5000 an impossible one.
fn write_jobs(folder: &Path, jobs: u64, zone: &TimeZone) -> io::Result<()> {
    let mut file = BufWriter::new(File::create(folder.join("sacct.txt"))?);
    writeln!(
        file,
        "JobID|JobIDRaw|User|Account|Partition|State|Start|End|ElapsedRaw|NNodes|NodeList|ConsumedEnergyRaw"
    )?;
    for id in 1..=jobs {
        let mixed = scrambled(id);
        let (user, seconds, nodes, node) = (mixed % 2000, mixed % 86_399, 1 + mixed % 23 / 20, mixed % 4001);
        let joules = if id % 4999 == 0 { u64::MAX - mixed } else { seconds * nodes * (200 + mixed % 601) };
        let start = NEW_YEAR + id * 365 * DAY / jobs;
        let [start, end] = [start, start + seconds].map(|time| zone.to_datetime(instant(time)));
        let list = if nodes == 1 { format!("n{node:04}") } else { format!("n[{node:04}-{:04}]", node + 1) };
        let (account, times) = (user % 150, format!("{start}|{end}|{seconds}|{nodes}|{list}"));
        if id % 50 == 0 {
            writeln!(file, "{id}|{id}|user{user}|project{account}|batch|REQUEUED|{times}|")?;
            writeln!(file, "{id}.extern|{id}.extern||project{account}||COMPLETED|{times}|{joules}")?;
        } else {
            writeln!(file, "{id}|{id}|user{user}|project{account}|batch|COMPLETED|{times}|{joules}")?;
        }
    }
    file.flush()
}
