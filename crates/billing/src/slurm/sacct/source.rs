//! Where sacct's output comes from: sacct itself, or a file.
//!
//! Each function passes the runs on as they are read, and returns what the user should know about the input.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read};
use std::path::Path;
use std::process::Command;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::Context;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use sjoule_node::text::printable;

use super::{FORMAT, Needs, Run};
use crate::input::written::WrittenTime;
use crate::slurm::command;
use crate::time::BillingPeriod;

/// Every state in which a run has ended. With these, sacct selects by the time of the end. So a job falls
/// into only one period, however long it ran.
const ENDED: &str = "BF,CA,CD,DL,F,NF,OOM,PR,RQ,RS,TO";
/// sacct prints nothing until slurmdbd has found all the jobs. For a long period, that takes a long time.
const PERIOD_TIMEOUT: Duration = Duration::from_secs(3600);
const JOB_TIMEOUT: Duration = Duration::from_secs(300);
/// How many runs go from the reader's thread to the caller's at once.
const BATCH: usize = 128;
const WAITING_BATCHES: usize = 4;

type Take<'a> = &'a mut dyn FnMut(&Run) -> anyhow::Result<()>;

/// The runs in a file, or on stdin if `path` is `-`.
pub fn of_file(path: &Path, needs: &Needs, take: Take) -> anyhow::Result<Vec<String>> {
    if path == Path::new("-") {
        return read_on_thread("stdin", io::stdin(), needs, take);
    }
    let name = path.display().to_string();
    read_on_thread(&name, File::open(path).with_context(|| format!("cannot open {name}"))?, needs, take)
}

/// The runs that ended in `period`, or with `overlapping` all that ran in it. Some others may come too.
pub fn of_period(
    period: BillingPeriod,
    overlapping: bool,
    needs: &Needs,
    take: Take,
) -> anyhow::Result<Vec<String>> {
    let options = [
        Some("--allusers".to_owned()),
        // In a federation with `fed_display`, sacct would add the other clusters' jobs.
        Some("--local".to_owned()),
        (!overlapping).then(|| format!("--state={ENDED}")),
        period.since.map(|since| format!("--starttime={}", for_sacct(since, -1))),
        period.until.map(|until| format!("--endtime={}", for_sacct(until, 1))),
    ];
    ask(options.into_iter().flatten(), PERIOD_TIMEOUT, needs, take)
}

/// The runs of every job that has had this `id`. Several may be joined with commas.
pub fn of_job(id: &str, take: Take) -> anyhow::Result<Vec<String>> {
    let needs = Needs { start: true, end: true, details: true, ..Needs::default() };
    ask([format!("--jobs={id}")], JOB_TIMEOUT, &needs, take)
}

/// The runs of the user `uid` since a time, without their steps.
pub fn of_user(uid: u32, since: Timestamp, take: Take) -> anyhow::Result<Vec<String>> {
    let options =
        [format!("--user={uid}"), "--allocations".into(), format!("--starttime={}", for_sacct(since, -1))];
    ask(options, JOB_TIMEOUT, &Needs::default(), take)
}

fn ask(
    options: impl IntoIterator<Item = String>,
    timeout: Duration,
    needs: &Needs,
    take: Take,
) -> anyhow::Result<Vec<String>> {
    // sacct prints a job's name as it is. If users knew the delimiter, a name could forge whole rows.
    let delimiter = format!("--delimiter=|{}|", RandomState::new().hash_one(()));
    // JobName is not the last field, so that the reader notices a line break in it.
    let format = format!("--format={FORMAT},Submit,JobName,Cluster");
    let mut sacct = Command::new("sacct");
    sacct.args(["--duplicates", "--noconvert", "--parsable2", &delimiter, &format]).args(options);
    let (notes, messages) =
        command::stream(&mut sacct, timeout, |output| read_on_thread("sacct's output", output, needs, take))?;
    Ok([messages, notes].concat())
}

/// sacct takes only local times, in whole seconds. When clocks go back, a time comes twice. Such a time is moved by
/// `outwards` hours, so that no job is left out.
fn for_sacct(time: Timestamp, outwards: i64) -> String {
    let zone = TimeZone::system();
    let time = Timestamp::from_second(time.as_second()).unwrap_or(time);
    let civil = zone.to_datetime(time.max(Timestamp::UNIX_EPOCH + SignedDuration::from_hours(24)));
    let [earlier, later] = WrittenTime { civil, offset: None }.instants(&zone);
    let civil = civil.saturating_add(SignedDuration::from_hours(if earlier == later { 0 } else { outwards }));
    civil.to_string().trim_end_matches("T00:00:00").to_owned()
}

/// Reads `input` on a second thread, because reading a run takes about as long as billing it.
fn read_on_thread(
    name: &str,
    input: impl Read + Send,
    needs: &Needs,
    take: Take,
) -> anyhow::Result<Vec<String>> {
    let (sender, batches) = mpsc::sync_channel(WAITING_BATCHES);
    let read = move || {
        let mut batch = Vec::new();
        let notes = super::read(input, needs, |run| {
            batch.push(run);
            if batch.len() == BATCH {
                sender.send(std::mem::replace(&mut batch, Vec::with_capacity(BATCH)))?;
            }
            Ok(())
        });
        sender.send(batch)?;
        notes
    };
    let notes = thread::scope(|scope| {
        let reader = thread::Builder::new().spawn_scoped(scope, read).context("cannot start a thread")?;
        // An error here drops the channel, which stops the reader.
        batches.into_iter().try_for_each(|batch| batch.iter().try_for_each(&mut *take))?;
        let notes = reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        notes.with_context(|| printable(name).into_owned())
    })?;
    Ok(notes.into_iter().map(|note| format!("{name}: {note}")).collect())
}
