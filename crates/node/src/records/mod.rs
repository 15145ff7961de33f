//! The records of nodes and jobs, in `DIR/YYYY-MM-DD/NODE.jsonl`. `docs/records.md` has the format.
//!
//! The plugin writes them, and only the tool reads them.
#![forbid(unsafe_code)]

mod convert;
mod line;
mod time;
mod write;

pub use convert::BootTime;
pub use line::{Components, Covers, FORMAT, GpuEntry, JobEntry, Line, MeterStatus, PhaseEntry};
pub use time::{LATEST, day_of, from_unix_millis, unix_seconds};
pub use write::Recorder;
