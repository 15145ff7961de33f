//! Where the records come from: sacct itself, or files.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};

use super::sacct::{self, Needs, Record};
use crate::tool::period::Period;
use crate::tool::written::WrittenTime;
use crate::tool::{output, slurm_command};

/// Every state in which a run has ended. With these, sacct selects by the time of the end, so
/// that a job falls into one period only, however many it spans.
const ENDED: &str = "BF,CA,CD,DL,F,NF,OOM,PR,RQ,RS,TO";

type Take<'a> = &'a mut dyn FnMut(&Record) -> anyhow::Result<()>;

/// Passes on the jobs of a file, or of stdin if `path` is `-`. Returns what the user should know of it.
pub fn file(path: &Path, needs: &Needs, take: Take) -> anyhow::Result<Vec<String>> {
    if path == Path::new("-") {
        return named("stdin", io::stdin(), needs, take);
    }
    let name = path.display().to_string();
    named(&name, File::open(path).with_context(|| format!("cannot open {name}"))?, needs, take)
}

/// Passes on the jobs that ended in `period`, or with `overlapping` all that ran in it. Some others may come too.
pub fn sacct(period: Period, overlapping: bool, needs: &Needs, take: Take) -> anyhow::Result<Vec<String>> {
    let delimiter = slurm_command::secret_delimiter();
    // Steps are asked for too, because a requeued run's energy is only in its extern step.
    let mut child = Command::new("sacct")
        .args(["--allusers", "--duplicates", "--noconvert", "--parsable2"])
        .args([format!("--delimiter={delimiter}"), format!("--format={},JobName,Cluster", sacct::FORMAT)])
        .args((!overlapping).then(|| format!("--state={ENDED}")))
        .args(period.since.map(|since| format!("--starttime={}", for_sacct(since, -1))))
        .args(period.until.map(|until| format!("--endtime={}", for_sacct(until, 1))))
        .env("SLURM_TIME_FORMAT", "%s")
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()
        .map_err(|error| {
            anyhow::anyhow!("cannot run sacct: {error}; put it on PATH, or name a file of its output")
        })?;
    let notes = named("sacct's output", child.stdout.take().context("sacct has no stdout")?, needs, take);
    // The pipe is closed by now, so a sacct that has more to say ends by a signal, with no code.
    let status = child.wait()?;
    ensure!(status.success() || (notes.is_err() && status.code().is_none()), "sacct failed ({status})");
    notes
}

/// sacct takes only local times. One that comes twice is moved by `outwards` hours, so that no job is left out.
fn for_sacct(time: Timestamp, outwards: i64) -> String {
    let zone = TimeZone::system();
    let civil = zone.to_datetime(time.max(Timestamp::UNIX_EPOCH + SignedDuration::from_hours(24)));
    let [earlier, later] = WrittenTime { civil, offset: None }.instants(&zone);
    let civil = civil.saturating_add(SignedDuration::from_hours(if earlier == later { 0 } else { outwards }));
    civil.to_string().trim_end_matches("T00:00:00").to_owned()
}

fn named(name: &str, input: impl Read, needs: &Needs, take: Take) -> anyhow::Result<Vec<String>> {
    // A failure to write the report is not the input's, and must not be told as if it were.
    let mut failure = None;
    let notes = sacct::read(input, needs, |job| {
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
