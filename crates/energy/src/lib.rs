//! The rules of accounting, as functions of readings and times. Nothing here does I/O or reads a clock.
//!
//! ```text
//! Reading ─▶ meters ─────────▶ node ──────────────▶ accounts ─▶ Statement, Summary, Period
//!            each channel's    the node's energy    each step's
//!            recent totals     in any recent span   and job's part
//!                 │                ▲                    ▲
//!                 └──▶ estimator ──┴─the model          │
//!                          └─────────corrections────────┘
//! ```
//!
//! The [`Ledger`] holds them all. It keeps the last few seconds open, and any gap in the readings, because
//! a later reading can change what is known about them. Older time is settled into the accounts.
//!
//! Fields are public so that `state::schema` can store them.
#![forbid(unsafe_code)]

pub mod accounts;
pub mod estimator;
mod event;
mod fault;
pub mod ledger;
pub mod meters;
pub mod node;
mod reading;
mod rules;
#[cfg(any(test, feature = "internals"))]
pub mod simulation;
mod step_figure;
mod summary;
mod units;
mod usage;

use std::time::Duration;

pub use accounts::{JobId, JobUse, Pause, StepId, StepInfo};
pub use estimator::learned::{Fit, Gain, Response};
pub use event::{Event, EventKind};
pub use fault::{Fault, FaultKind};
pub use ledger::Ledger;
pub use meters::health::{Health, Status};
pub use reading::{Counter, Coverage, GpuDevice, Odometer, Part, Reading, Sample, Value, Wrap};
pub use rules::{Attribution, GPUS_ALONE, GpuPolicy, Rules};
pub use step_figure::{Statement, StepFigure};
pub use summary::{Component, JobSummary, MeterSummary, ModelSummary, StepSummary, Summary};
pub use units::{Energy, Fraction, Moment, Power};
pub use usage::{GpuUsage, JobPeriod, JobUsage, Period, PowerSpan};

/// A reading younger than this serves as a reading of now. It is one tick of the XCC counter.
pub const FRESH: Duration = Duration::from_millis(50);

/// A counter's watts are taken over about this long, so that its ticks do not show as noise.
pub const POWER_WINDOW: Duration = Duration::from_secs(2);

/// How long a silent meter's last power counts as recent.
pub const RECENT: Duration = Duration::from_secs(60);
