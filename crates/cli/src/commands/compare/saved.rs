//! A comparison's readings as a trace, in which the load is a step.

use std::fs::{File, Permissions};
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use nix::fcntl::OFlag;
use sjoule_energy::Moment;
use sjoule_node::config::Settings;
use sjoule_node::config::files::is_trusted_user;
use sjoule_node::trace::{self, Entry, Item, StepEvent};

use super::curve::Attempt;
use super::recorder::Attempts;

const STEP: &str = "load";
/// The step's end is written this many seconds late, so that it gets the next readings. Slurm waits about as long.
const LAST_READINGS: f64 = 0.2;

/// The file of `--trace`. What it held before is kept until `save`, in case the comparison is cut short.
pub struct TraceFile<'a> {
    file: File,
    path: &'a Path,
}

impl<'a> TraceFile<'a> {
    pub fn create(path: &'a Path) -> anyhow::Result<Self> {
        Ok(Self {
            file: open_private(path).with_context(|| format!("cannot write {}", path.display()))?,
            path,
        })
    }

    pub fn save(mut self, meters: &Attempts, load: &Range<f64>, settings: &Settings) -> anyhow::Result<()> {
        let mut write = || {
            if self.file.metadata()?.is_file() {
                self.file.set_len(0)?;
            }
            self.file.write_all(to_csv(meters, load, settings).as_bytes())
        };
        write().with_context(|| format!("cannot write {}", self.path.display()))
    }
}

fn to_csv(meters: &Attempts, load: &Range<f64>, settings: &Settings) -> String {
    let moment = |seconds| Moment::BOOT + Duration::from_secs_f64(seconds);
    let entry = |now, at, item| Entry { now: moment(now), at: moment(at), item };
    let mut entries: Vec<_> = trace::start(settings).into_iter().map(|item| entry(0.0, 0.0, item)).collect();
    for (meter, attempts) in meters {
        entries.extend(attempts.iter().map(|Attempt { at, outcome }| match outcome.clone() {
            Ok(reading) => entry(*at, *at, Item::Reading(meter.clone(), reading)),
            Err(fault) => entry(*at, *at, Item::Failure(meter.clone(), fault)),
        }));
    }
    if !load.is_empty() {
        entries.push(entry(load.start, load.start, Item::Step(STEP.into(), StepEvent::Begin)));
        entries.push(entry(load.end + LAST_READINGS, load.end, Item::Step(STEP.into(), StepEvent::End)));
    }
    entries.sort_by_key(|entry| entry.now);
    trace::header() + &trace::to_csv(&entries, Moment::BOOT)
}

/// Only its owner may read the file, because fine readings of power can show what a job computes. A link is
/// refused, because another user may have put it there.
fn open_private(path: &Path) -> anyhow::Result<File> {
    const MODE: u32 = 0o600;
    ensure!(path != Path::new("-"), "the comparison itself goes to stdout; name a file");
    let mut options = File::options();
    options.append(true).create(true).mode(MODE).custom_flags(OFlag::O_NOFOLLOW.bits());
    let file = match options.open(path) {
        Err(_) if path.is_symlink() => {
            bail!(
                "it is a symbolic link, which may lead to a file that others can read; name the file itself"
            )
        }
        opened => opened?,
    };
    // Opening an existing file changes neither its owner nor its mode. A device's mode must stay as it is.
    let metadata = file.metadata()?;
    ensure!(
        is_trusted_user(metadata.uid()) || metadata.file_type().is_char_device(),
        "it belongs to another user, who must not see fine readings; name a new file"
    );
    if metadata.is_file() {
        file.set_permissions(Permissions::from_mode(MODE))?;
    }
    Ok(file)
}
