//! The time and the peak memory of `sjoule report` on a million jobs. The targets are 3 s and 50 MiB.

use std::error::Error;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

const JOBS: u64 = 1_000_000;
const RUNS: usize = 5;

fn main() -> Result<(), Box<dyn Error>> {
    // `cargo test --all-targets` runs this too, on a debug build, where the figures would mean nothing.
    if !std::env::args().any(|argument| argument == "--bench") {
        return Ok(());
    }
    let folder = tempfile::tempdir()?;
    let input = folder.path().join("sacct.txt");
    write_jobs(&input)?;

    println!("sjoule report on {JOBS} jobs, the median of {RUNS} runs");
    for options in ["--by user", "--by job", "--by job --csv", "--by job --json"] {
        let (mut seconds, cpu_before) = (Vec::new(), cpu_seconds_of_runs()?);
        for _ in 0..RUNS {
            let began = Instant::now();
            let status = Command::new(env!("CARGO_BIN_EXE_sjoule"))
                .args(["report", "--price", "0.28", "--carbon-intensity", "230"])
                .args(options.split(' '))
                .arg(&input)
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .status()?;
            assert!(status.success(), "sjoule report {options}: {status}");
            seconds.push(began.elapsed().as_secs_f64());
        }
        seconds.sort_by(f64::total_cmp);
        let cpu = (cpu_seconds_of_runs()? - cpu_before) / RUNS as f64;
        println!("{options:<16} {:.2} s, and a mean of {cpu:.2} s of CPU time", seconds[RUNS / 2]);
    }
    let kibibytes = getrusage(UsageWho::RUSAGE_CHILDREN)?.max_rss();
    println!("peak memory of any run: {:.1} MiB", kibibytes as f64 / 1024.0);
    Ok(())
}

fn cpu_seconds_of_runs() -> nix::Result<f64> {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
    Ok((usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e6)
}

/// Jobs of 2000 users and 150 accounts. One in 50 has no energy, and one in 5000 an impossible one.
fn write_jobs(path: &Path) -> io::Result<()> {
    let mut file = BufWriter::new(File::create(path)?);
    writeln!(file, "JobID|JobName|User|Account|Start|ElapsedRaw|NNodes|ConsumedEnergyRaw")?;
    for id in 1..=JOBS {
        let mixed = id.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 20;
        let (user, seconds, nodes) = (mixed % 2000, mixed % 86_399, 1 + mixed % 7);
        let joules = match id {
            _ if id % 5000 == 0 => u64::MAX - mixed,
            _ if id % 50 == 0 => 0,
            _ => seconds * nodes * (200 + mixed % 601),
        };
        let account = user % 150;
        writeln!(
            file,
            "{id}|case-{mixed:x}|user{user}|project{account}|2025-05-01T12:00:00|{seconds}|{nodes}|{joules}"
        )?;
    }
    file.flush()
}
