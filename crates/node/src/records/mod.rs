//! The lasting records of nodes and jobs: `DIR/YYYY-MM-DD/NODE.jsonl`. `docs/records.md` has the format.
//!
//! The plugin writes them, and only the tool reads them.
#![forbid(unsafe_code)]
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports, reason = "only the tool reads records"))]

mod convert;
mod line;
#[cfg(feature = "cli")]
mod read;
mod time;
mod write;

pub use convert::BootTime;
pub use line::{Components, Covers, GpuEntry, JobEntry, Line, MeterStatus};
#[cfg(feature = "cli")]
pub use read::*;
pub use time::{Day, Span, Time};
pub use write::Recorder;
