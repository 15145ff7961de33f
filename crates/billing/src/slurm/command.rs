//! Runs Slurm's own commands.

use std::hash::{BuildHasher, RandomState};
use std::process::{Command, Stdio};

use anyhow::{anyhow, bail};

/// A delimiter for sacct's output. sacct prints a job's name as it is, so with a known delimiter a name
/// could forge whole records.
pub fn secret_delimiter() -> String {
    format!("|{}|", RandomState::new().hash_one(()))
}

/// What `program` prints, with its times in Unix seconds. If it fails, the error has its last message.
pub fn output(program: &str, arguments: &[&str]) -> anyhow::Result<String> {
    let output = Command::new(program)
        .args(arguments)
        .env("SLURM_TIME_FORMAT", "%s")
        .stdin(Stdio::null())
        .output()
        .map_err(|error| anyhow!("cannot run {program}: {error}; put it on PATH"))?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr);
        bail!("{program} failed ({}): {}", output.status, said.trim().lines().last().unwrap_or("no message"));
    }
    Ok(crate::text::decode(&output.stdout).into_owned())
}
