//! Times the built `sjoule` command.
#![allow(dead_code, reason = "each benchmark uses a part of this")]

use std::error::Error;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Output};
use std::time::Instant;
use std::{fs, io};

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

pub type Outcome<T = ()> = Result<T, Box<dyn Error>>;

/// `cargo test` runs a benchmark too, at a small size, to show that it still works.
pub fn size<T>(in_benchmark: T, in_test: T) -> T {
    if std::env::args().any(|argument| argument == "--bench") { in_benchmark } else { in_test }
}

/// The tool, with an empty configuration in `folder` instead of this machine's Slurm's.
pub fn sjoule(folder: &Path) -> Outcome<Command> {
    ["slurm.conf", "acct_gather.conf"].iter().try_for_each(|name| fs::write(folder.join(name), ""))?;
    let mut command = Command::new(env!("CARGO_BIN_EXE_sjoule"));
    command.env("SLURM_CONF", folder.join("slurm.conf")).env_remove("SJOULE_RECORDS");
    Ok(command)
}

pub fn write_script(path: &Path, body: &str) -> io::Result<()> {
    fs::write(path, format!("#!/bin/sh\n{body}\n"))?;
    fs::set_permissions(path, fs::Permissions::from_mode(0o755))
}

/// A number that looks random, and is the same in every run.
pub fn scrambled(number: u64) -> u64 {
    number.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 20
}

/// Prints the median time of `runs` runs, and returns the output of the last.
pub fn measure(title: &str, command: &mut Command, runs: usize) -> Outcome<Output> {
    let cpu_seconds = || {
        let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
        nix::Result::Ok((usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e6)
    };
    let runs = size(runs, 1);
    let (mut seconds, mut last, cpu_before) = (Vec::new(), None, cpu_seconds()?);
    for _ in 0..runs {
        let began = Instant::now();
        let output = last.insert(command.output()?);
        seconds.push(began.elapsed().as_secs_f64());
        assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    }
    seconds.sort_by(f64::total_cmp);
    let (median, cpu) = (seconds[runs / 2], (cpu_seconds()? - cpu_before) / runs as f64);
    let mebibytes = getrusage(UsageWho::RUSAGE_CHILDREN)?.max_rss() as f64 / 1024.0;
    println!(
        "{title:<36} median of {runs}: {median:5.2} s, {cpu:5.2} s of CPU time; the most memory so far is {mebibytes:.0} MiB"
    );
    Ok(last.ok_or("there was no run")?)
}
