//! Where the records come from: sacct itself, or files.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufReader, Read};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};

use super::sacct::{self, Column, Record};
use crate::tool::output;

/// Every state in which a run has ended. With these, sacct selects by the time of the end, so
/// that a job falls into one period only, however many it spans.
const ENDED: &str = "BF,CA,CD,DL,F,NF,OOM,PR,RQ,RS,TO";

type Take<'a> = &'a mut dyn FnMut(&Record) -> anyhow::Result<()>;

/// Passes on the jobs of a file, or of stdin if `path` is `-`. Returns what the user should know of it.
pub fn file(path: &Path, needed: &[Column], take: Take) -> anyhow::Result<Vec<String>> {
    if path == Path::new("-") {
        return named("stdin", io::stdin(), needed, take);
    }
    let name = path.display().to_string();
    named(&name, File::open(path).with_context(|| format!("cannot open {name}"))?, needed, take)
}

/// Passes on the jobs that ended from `since` to `until`, which are in sacct's own forms of time.
pub fn sacct(since: &str, until: &str, take: Take) -> anyhow::Result<Vec<String>> {
    // sacct prints a job's name as it is. With a known delimiter, a name could forge whole records.
    let delimiter = format!("|{}|", RandomState::new().hash_one(()));
    let mut child = Command::new("sacct")
        .args(["--allusers", "--allocations", "--duplicates", "--noconvert", "--parsable2"])
        .args([format!("--delimiter={delimiter}"), format!("--format={},Cluster", sacct::FORMAT)])
        .args([format!("--state={ENDED}"), format!("--starttime={since}"), format!("--endtime={until}")])
        .env_remove("SLURM_TIME_FORMAT")
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()
        .map_err(|error| {
            anyhow::anyhow!("cannot run sacct: {error}; put it on PATH, or name a file of its output")
        })?;
    let notes = named("sacct's output", child.stdout.take().context("sacct has no stdout")?, &[], take);
    // The pipe is closed by now, so a sacct that has more to say ends by a signal, with no code.
    let status = child.wait()?;
    ensure!(status.success() || (notes.is_err() && status.code().is_none()), "sacct failed ({status})");
    notes
}

fn named(name: &str, input: impl Read, needed: &[Column], take: Take) -> anyhow::Result<Vec<String>> {
    // A failure to write the report is not the input's, and must not be told as if it were.
    let mut failure = None;
    let notes = sacct::read(BufReader::with_capacity(1 << 16, input), needed, |job| {
        take(job).map_err(|error| {
            failure = Some(error);
            anyhow::anyhow!("stopped")
        })
    });
    if let Some(error) = failure {
        return Err(error);
    }
    let notes = notes.with_context(|| output::printable(name).into_owned())?;
    Ok(notes.into_iter().map(|note| format!("{name}: {note}")).collect())
}
