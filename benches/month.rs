//! The time and the peak memory of a site's monthly work, on the records of 1000 nodes and a million jobs.
//!
//! The targets are 10 s and 200 MiB for each command, on two cores, and ten times the period may take ten times as
//! long. The records take 3.3 GB in the temporary folder.

mod support;

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::path::Path;

use serde_json::Value;
use sjoule_node::records::{Components, Covers, GpuEntry, JobEntry, Line, day_of, from_unix_millis};

use self::support::{Outcome, scrambled};

/// 2025-01-01 00:00 UTC. Times are in milliseconds.
const START: i64 = 1_735_689_600_000;
const DAY: i64 = 86_400_000;
const QUARTER: i64 = 900_000;
const DAYS: i64 = 30;
const IDLE_WATTS: i64 = 500;
const RUNS: usize = 3;
const ACCOUNTS: u64 = 500;

/// Nodes that run the same jobs, one after the other.
struct Group {
    nodes: Range<u32>,
    /// The numbers of its jobs. Each has an equal part of the month, and leaves some of it unused.
    jobs: Range<u32>,
}

/// A tenth of the nodes run jobs of two days, and a tenth run jobs on four nodes. The others run short jobs.
fn groups(nodes: u32, short_jobs: u32) -> Vec<Group> {
    let (mut groups, mut node, mut job) = (Vec::new(), 0, 1);
    while node < nodes {
        let (width, jobs) =
            [(1, 15), (4, short_jobs)].get((10 * node / nodes) as usize).copied().unwrap_or((1, short_jobs));
        groups.push(Group { nodes: node..node + width, jobs: job..job + jobs });
        (node, job) = (node + width, job + jobs);
    }
    groups
}

impl Group {
    fn span(&self, job: u32) -> Range<i64> {
        let (slot, mixed) = (DAYS * DAY / self.jobs.len() as i64, scrambled(job.into()) as i64);
        let start = START + slot * i64::from(job - self.jobs.start) + mixed % (slot / 10);
        start..start + slot / 2 + mixed / 7 % (slot * 4 / 10)
    }
}

fn watts(job: u32) -> i64 {
    1000 + (scrambled(job.into()) % 2000) as i64
}

/// Most jobs start soon, and one in a hundred waits for up to two weeks. sacct lists them by this time.
fn submitted(group: &Group, job: u32) -> i64 {
    group.span(job).start - scrambled(job.into()) as i64 % if job % 100 == 0 { 14 * DAY } else { DAY / 10 }
}

fn main() -> Outcome {
    let (groups, folder) = (support::size(groups(1000, 1211), groups(20, 3)), tempfile::tempdir()?);
    let folder = folder.path();
    let nodes = groups.iter().flat_map(|group| group.nodes.clone().map(move |node| (group, node)));
    nodes
        .take(support::size(usize::MAX, 2))
        .try_for_each(|(group, node)| write_records(folder, group, node))?;
    write_site(folder)?;
    for days in [DAYS / 10, DAYS] {
        let jobs = write_jobs(folder, &groups, days)?;
        println!(
            "{days} days of {} nodes, with {jobs} jobs",
            groups.last().map_or(0, |group| group.nodes.end)
        );
        measure_all(
            folder,
            &format!("-S 2025-01-01 -E {}", day_of(from_unix_millis(START + days * DAY))),
            jobs,
        )?;
    }
    Ok(())
}

fn measure_all(folder: &Path, period: &str, jobs: usize) -> Outcome {
    let rates = "--pue 1.3 --price 0.28 --carbon-intensity 230";
    let hourly = "--prorate --pue 1.3 --price rates.csv --carbon-intensity rates.csv";
    let measure = |title: &str, arguments: String| {
        let mut command = support::sjoule(folder)?;
        command
            .args(arguments.split(' '))
            .args(["--json", "--records", "."])
            .current_dir(folder)
            .env("TZ", "UTC");
        let output = support::measure(
            title,
            command.env("PATH", format!("{}:/usr/bin:/bin", folder.display())),
            RUNS,
        )?;
        Outcome::Ok(serde_json::from_slice::<Value>(&output.stdout)?)
    };
    let nodes = measure("nodes --limit", format!("nodes {period} --limit 1kW"))?;
    let idle_kwh = nodes["total"]["unallocated_joules"].as_f64().ok_or("nodes has no total")? / 3.6e6;
    let is_all_idle_energy =
        |kwh: &Value| kwh.as_f64().is_some_and(|kwh| (kwh / idle_kwh - 1.0).abs() < 1e-6);
    assert!(nodes["power"]["over_limit"][0]["jobs"][0]["watts"].is_number());

    let savings = measure("savings", format!("savings {period} {rates} sacct.txt"))?;
    let mut kinds = savings["savings"].as_array().into_iter().flatten();
    assert!(kinds.any(|saving| saving["kind"] == "idle-nodes" && is_all_idle_energy(&saving["kwh"])));
    for (title, options) in [("report --overhead", rates), ("  prorated, at hourly rates", hourly)] {
        let report = measure(title, format!("report {period} --overhead --by account {options} sacct.txt"))?;
        assert!(is_all_idle_energy(&report["total"]["overhead_kwh"]), "{} for {idle_kwh}", report["total"]);
    }
    let statements = format!(
        "report {period} --overhead --by account {hourly} --embodied nodes.csv --html-dir out sacct.txt"
    );
    assert_eq!(measure("  with a statement for each account", statements)?["total"]["jobs"], jobs);

    let until = period.rsplit(' ').next().unwrap_or_default();
    let rows =
        String::from_iter((0..ACCOUNTS).map(|account| format!("project{account},3000,2025-01-01,{until}\n")));
    fs::write(folder.join("budgets.csv"), rows)?;
    fs::write(folder.join("calls"), "")?;
    let budgets = measure("budget, 500 accounts", "budget --file budgets.csv".into())?;
    assert_eq!(budgets["budgets"].as_array().map(Vec::len), Some(ACCOUNTS as usize));
    assert_eq!(
        fs::read_to_string(folder.join("calls"))?.lines().count(),
        support::size(RUNS, 1),
        "one sacct for each run"
    );
    Ok(())
}

/// A node writes a line at each quarter of an hour, and when a job ends. It has four GPUs.
fn write_records(folder: &Path, group: &Group, node: u32) -> io::Result<()> {
    let mut jobs = group.jobs.clone().map(|job| (job, group.span(job))).peekable();
    let (meter, covers) = (Some("dcmi".into()), Some(Covers::Node));
    let mut line = Line {
        format: 1,
        node: format!("n{node:03}"),
        boot: "3f9a6c01".into(),
        meter,
        covers,
        attribution: "node".into(),
        ..Line::default()
    };
    for midnight in (START..START + DAYS * DAY).step_by(DAY as usize) {
        let files = folder.join(day_of(from_unix_millis(midnight)).to_string());
        fs::create_dir_all(&files)?;
        let (mut file, mut start) =
            (BufWriter::new(File::create(files.join(format!("{}.jsonl", line.node)))?), midnight);
        while start < midnight + DAY {
            let end = jobs.peek().map_or(i64::MAX, |(_, span)| span.end).min((start / QUARTER + 1) * QUARTER);
            let running = jobs.peek().filter(|(_, span)| span.start < end);
            line.jobs = Vec::from_iter(
                running.map(|(job, span)| entry(*job, node, span.start.max(start)..end, span.end == end)),
            );
            let idle = running.map_or(end, |(_, span)| span.start.max(start)) - start;
            (line.start, line.end, line.uptime_ms) =
                (from_unix_millis(start), from_unix_millis(end), (start - START) as u64);
            line.unallocated_joules = (IDLE_WATTS * idle / 1000) as u64;
            line.joules = line.unallocated_joules + line.jobs.iter().map(|entry| entry.joules).sum::<u64>();
            serde_json::to_writer(&mut file, &line)?;
            writeln!(file)?;
            jobs.next_if(|(_, span)| span.end == end);
            start = end;
        }
        file.flush()?;
    }
    Ok(())
}

fn entry(job: u32, node: u32, span: Range<i64>, ended: bool) -> JobEntry {
    let (millis, watts) = (span.end - span.start, watts(job));
    let joules = (watts * millis / 1000) as u64;
    let gpu = |gpu| GpuEntry {
        power_limit_watts: Some(400),
        held: None,
        name: format!("gpu{gpu}"),
        uuid: format!("GPU-5f2c1a90-77d3-4b81-8e02-{node:011}{gpu}"),
        joules: joules / 8,
        idle_seconds: (millis / 9) as f64 / 1000.0,
        idle_joules: Some(joules / 300),
    };
    let [cpu, memory, gpus] = [joules / 5, joules / 30, joules / 8 * 4];
    JobEntry {
        phases: Vec::new(),
        job,
        start: from_unix_millis(span.start),
        end: from_unix_millis(span.end),
        ended,
        joules,
        estimated_joules: 0,
        components: Components {
            cpu: Some(cpu),
            memory: Some(memory),
            gpu: Some(gpus),
            other: Some(joules - cpu - memory - gpus),
        },
        gpus: (0..4).map(gpu).collect(),
        peak_watts: watts as u64,
        interval: 60,
        watts: vec![watts as u32; (millis as usize).div_ceil(60_000)],
    }
}

/// The jobs that started in the first `days`, of 2000 users. One in ten fails. Returns their number.
fn write_jobs(folder: &Path, groups: &[Group], days: i64) -> io::Result<usize> {
    let group = |job: u32| &groups[groups.partition_point(|group| group.jobs.end <= job)];
    let mut jobs = Vec::from_iter(groups.iter().flat_map(|group| group.jobs.clone()));
    jobs.retain(|&job| group(job).span(job).start < START + days * DAY);
    jobs.sort_unstable_by_key(|&job| submitted(group(job), job));
    let mut file = BufWriter::new(File::create(folder.join("sacct.txt"))?);
    writeln!(
        file,
        "JobID|JobIDRaw|User|Account|Partition|QOS|State|Start|End|ElapsedRaw|NNodes|AllocCPUS|AllocTRES|NodeList|ConsumedEnergyRaw"
    )?;
    for &job in &jobs {
        let (Range { start: first, end: beyond }, span, user) =
            (group(job).nodes.clone(), group(job).span(job), scrambled(job.into()) % 2000);
        let (nodes, millis, state) =
            (beyond - first, span.end - span.start, if job % 10 == 0 { "FAILED" } else { "COMPLETED" });
        let list =
            if nodes == 1 { format!("n{first:03}") } else { format!("n[{first:03}-{:03}]", beyond - 1) };
        let [start, end] = [span.start, span.end].map(|time| from_unix_millis(time).strftime("%FT%T"));
        let (account, joules) = (user % ACCOUNTS, i64::from(nodes) * watts(job) * millis / 1000);
        write!(
            file,
            "{job}|{job}|user{user}|project{account}|batch|normal|{state}|{start}|{end}|{}",
            millis / 1000
        )?;
        // Every other job has only half of its nodes' GPUs, and the records do not say which.
        let (cpus, gpus) = (64 * nodes, nodes * if job % 2 == 0 { 4 } else { 2 });
        writeln!(file, "|{nodes}|{cpus}|cpu={cpus},gres/gpu={gpus},node={nodes}|{list}|{joules}")?;
    }
    file.flush().map(|()| jobs.len())
}

/// The files of rates and embodied emissions, and stand-ins for Slurm's commands.
fn write_site(folder: &Path) -> io::Result<()> {
    let hours = (START..START + (DAYS + 1) * DAY).step_by(4 * QUARTER as usize);
    let rates = hours.map(|time| {
        format!("{},0.{},{}\n", time / 1000, 10 + scrambled(time as u64) % 30, 50 + time / 1000 % 397)
    });
    fs::write(folder.join("rates.csv"), format!("time,price,intensity\n{}", String::from_iter(rates)))?;
    fs::write(folder.join("nodes.csv"), "n[000-999],64,3700,6\n")?;
    support::write_script(&folder.join("sacct"), "echo >> calls; exec cat sacct.txt")?;
    let listing = format!("seq -f 'c|project%g|root|' 0 {ACCOUNTS}");
    support::write_script(&folder.join("sacctmgr"), &format!("case $* in *ParentName*) {listing}; esac"))?;
    support::write_script(&folder.join("scontrol"), "")
}
