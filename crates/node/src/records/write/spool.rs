//! The lines that wait for the shared folder. They are kept in memory, and in a file of the state folder.
//!
//! The file is a [`Header`] as JSON, padded to [`HEADER_SIZE`], and then the lines. New lines are written
//! first and the header last, so a crash leaves either the old spool or the new one.

use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use jiff::Timestamp;
use jiff::civil::Date;
use serde::{Deserialize, Serialize};
use sjoule_energy::{Moment, Period};

use crate::records::{BootTime, Line, day_of, from_unix_millis, unix_seconds};
use crate::state::{StateDir, envelope};

const FILE: &str = "records";
const HEADER_SIZE: usize = 256;
/// The most bytes that may wait. Later lines are dropped.
pub const LIMIT: usize = 16 << 20;
/// The two clocks are not read at quite the same instant. Only a larger change means that one was set.
const CLOCK_JITTER_MS: u64 = 250;

#[derive(Debug, Default, Deserialize, Serialize)]
struct Header {
    /// The boot ID for which the next two fields are valid.
    boot: String,
    /// The monotonic microseconds at which the newest period began and ended.
    newest: Option<(u64, u64)>,
    /// The [`BootTime`]. It changes only when the clock is set, so each line starts exactly where the last ended.
    boot_time_ms: i64,
    /// The bytes of the lines that have reached the shared folder.
    written: usize,
    /// The bytes of all the lines.
    length: usize,
}

pub struct Spool {
    state: StateDir,
    header: Header,
    lines: Vec<u8>,
    /// How much of `lines` the file has.
    saved: usize,
    is_full: bool,
}

/// The oldest lines that belong in one day's file.
pub struct Batch {
    /// `None` for lines that were damaged in the spool.
    pub day: Option<Date>,
    pub lines: Vec<u8>,
}

impl Spool {
    /// Starts with the lines that an earlier slurmd left, even before a reboot.
    pub fn load(state: StateDir) -> Self {
        let (mut header, lines) = read(&state).unwrap_or_else(|error| {
            if error.kind() != io::ErrorKind::NotFound {
                log::error!(
                    "replacing {}/{FILE}, and any records that waited in it: {error}",
                    state.path().display()
                );
            }
            Default::default()
        });
        let boot: String = envelope::boot_id()[..4].iter().map(|byte| format!("{byte:02x}")).collect();
        if header.boot != boot {
            header = Header { boot, newest: None, ..header };
        }
        (header.written, header.length) = (header.written.min(lines.len()), lines.len());
        Self { state, header, saved: lines.len(), lines, is_full: false }
    }

    /// Adds the line of `period`, unless it has been added before.
    pub fn push(&mut self, period: &Period, node: &str) -> io::Result<()> {
        let micros = |moment: Moment| moment.since(Moment::BOOT).as_micros() as u64;
        let moments = Some((micros(period.from), micros(period.to)));
        if moments > self.header.newest {
            let boot_time = BootTime::of(period.to, from_unix_millis(period.wall_to.as_millis() as i64)).0;
            if boot_time.abs_diff(self.header.boot_time_ms) > CLOCK_JITTER_MS {
                self.header.boot_time_ms = boot_time;
            }
            let line = Line::of(period, node, &self.header.boot, BootTime(self.header.boot_time_ms));
            let line = serde_json::to_string(&line)? + "\n";
            let was_full = self.is_full;
            self.is_full |= self.lines.len() + line.len() > LIMIT;
            if !self.is_full {
                self.lines.extend(line.as_bytes());
            } else if !was_full {
                log::error!(
                    "{} MiB of records wait for EnergyRecordDir; new ones are lost until it works",
                    LIMIT >> 20
                );
            }
            self.header.newest = moments;
        }
        self.save()
    }

    pub fn next_batch(&self) -> Option<Batch> {
        let mut lines = self.lines[self.header.written..].split_inclusive(|&byte| byte == b'\n').peekable();
        let day = day_of_line(lines.peek()?);
        Some(Batch {
            day,
            lines: lines.take_while(|line| day_of_line(line) == day).flatten().copied().collect(),
        })
    }

    /// Forgets the batch that [`Self::next_batch`] gave last.
    pub fn remove(&mut self, batch: &Batch) {
        self.header.written += batch.lines.len();
        if self.header.written == self.lines.len() {
            (self.lines, self.header.written, self.saved, self.is_full) = (Vec::new(), 0, 0, false);
        }
        // If this fails, the next slurmd finds the lines in the shared folder and does not write them again.
        let _ = self.save();
    }

    fn save(&mut self) -> io::Result<()> {
        let file = self.state.writable(FILE, 0o600)?;
        if file.metadata()?.len() < (HEADER_SIZE + self.saved) as u64 {
            // The state folder has been emptied.
            self.saved = 0;
        }
        file.write_all_at(&self.lines[self.saved..], (HEADER_SIZE + self.saved) as u64)?;
        self.header.length = self.lines.len();
        let header = format!("{:<1$}\n", serde_json::to_string(&self.header)?, HEADER_SIZE - 1);
        file.write_all_at(header.as_bytes(), 0)?;
        self.saved = self.lines.len();
        file.set_len((HEADER_SIZE + self.saved) as u64)
    }
}

fn read(state: &StateDir) -> io::Result<(Header, Vec<u8>)> {
    let mut bytes = Vec::new();
    state.open_for_reading(FILE)?.take((HEADER_SIZE + LIMIT) as u64).read_to_end(&mut bytes)?;
    if bytes.first().is_none_or(|&byte| byte == 0) {
        // The first header was never written.
        return Ok(Default::default());
    }
    let mut lines = bytes.split_off(HEADER_SIZE.min(bytes.len()));
    let header: Header = serde_json::from_slice(&bytes)?;
    lines.truncate(header.length);
    lines.truncate(lines.iter().rposition(|&byte| byte == b'\n').map_or(0, |newline| newline + 1));
    Ok((header, lines))
}

fn day_of_line(line: &[u8]) -> Option<Date> {
    #[derive(Deserialize)]
    struct Start {
        #[serde(with = "unix_seconds")]
        start: Timestamp,
    }
    serde_json::from_slice(line).ok().map(|Start { start }| day_of(start))
}
