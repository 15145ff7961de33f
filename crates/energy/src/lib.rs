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
//! The [`Ledger`] holds all of these. It keeps the last few seconds open, and also any gap in the readings, because a
//! later reading can change the energy of that time. Older time is settled into the accounts.
//!
//! Fields are public so that `sjoule_node::state` can store them.
#![forbid(unsafe_code)]

pub mod accounts;
pub mod estimator;
mod fault;
pub mod ledger;
pub mod limits;
pub mod meters;
pub mod model;
pub mod node;
mod reading;
mod rules;
#[cfg(any(test, feature = "testing"))]
pub mod simulation;
mod step_figure;
mod summary;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
mod units;

use std::time::Duration;

pub use accounts::usage::{GpuUsage, JobPeriod, JobUsage, Period, PowerSpan, UsualLimit};
pub use accounts::{JobId, JobUse, Pause, StepId, StepInfo};
pub use estimator::learned::{Fit, Gain, Response};
pub use fault::{Fault, FaultKind};
pub use ledger::Ledger;
pub use meters::event::{Event, EventKind};
pub use meters::health::{Health, Status};
pub use reading::{Counter, Coverage, GpuDevice, Odometer, Part, Reading, Sample, Value, Wrap};
pub use rules::{Attribution, GPUS_ALONE, GpuPolicy, Rules};
pub use step_figure::{Statement, StepFigure};
pub use summary::{Component, JobSummary, Measured, MeterSummary, ModelSummary, StepSummary, Summary};
pub use units::{Energy, Fraction, Moment, Power};

/// A reading younger than this counts as current. It is one tick of the XCC counter.
pub const FRESH: Duration = Duration::from_millis(50);

/// A counter's power is averaged over about this long, so that its ticks do not show as noise.
pub const POWER_WINDOW: Duration = Duration::from_secs(2);

/// How long a silent meter's last power counts as recent.
pub const RECENT: Duration = Duration::from_secs(60);
