//! The rules of accounting, as functions of readings and times. Nothing here does I/O or reads a clock.
//!
//! A [`Reading`] advances a `Tally` for each of a meter's channels. The [`Ledger`] credits what they
//! gained to the node and to each running step, and `sharing` divides that among jobs.
//!
//! Every type that derives `BorshSerialize` is part of a stored format: see `state::format`.
#![forbid(unsafe_code)]

mod account;
mod counter;
mod fault;
mod health;
mod ledger;
mod reading;
mod sharing;
mod split;
mod summary;
mod tally;
mod units;
#[allow(dead_code, reason = "the ledger does not fill these yet")]
mod usage;

use std::time::Duration;

pub use fault::{Fault, FaultKind};
pub use health::{Health, Status};
pub use ledger::{Attribution, GPUS_ALONE, GpuPolicy, Ledger, Notice, Rules, Statement, StepId, StepInfo};
pub use reading::{Counter, Coverage, GpuDevice, Odometer, Part, Reading, Sample, Value, Wrap};
pub use sharing::{JobId, JobUse};
#[cfg(feature = "cli")]
pub use summary::MeterSummary;
pub use summary::{Component, Summary};
#[cfg(all(test, feature = "cli"))]
pub use summary::{JobSummary, StepSummary};
pub use units::{Energy, Fraction, Moment, Power};
#[allow(unused_imports, reason = "the ledger does not fill these yet")]
pub use usage::{GpuUsage, JobPeriod, JobUsage, Period, PowerSpan};

/// A reading younger than this serves as a reading of now. It is one tick of the XCC counter.
pub const FRESH: Duration = Duration::from_millis(50);

/// A counter's watts are taken over at least this long, so that its ticks do not show as noise.
pub const POWER_WINDOW: Duration = Duration::from_secs(2);

/// How long a silent meter's last power counts as recent.
pub const RECENT: Duration = Duration::from_secs(60);
