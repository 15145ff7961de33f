//! Reads the nodes' records. It reads them as a stream, so that memory does not grow with the period.
//!
//! Nothing in the folder is trusted. What cannot be read is skipped, and noted in [`Problems`].

mod dir;
mod file;
mod matching;
mod node_day;
mod nodes;
mod own_gpus;
mod period;
mod phases;
mod power;
mod problems;
mod quick;
mod recorded_run;
mod runs;
mod stay;
#[cfg(test)]
pub(crate) mod tests;
mod time_set;
mod totals;
mod unlisted;
mod waiting;

pub use dir::RecordDir;
pub use file::NodeReader;
pub use node_day::NodeSums;
pub use nodes::{RecordedNode, RecordedNodes};
pub use own_gpus::GpuChoice;
pub(crate) use own_gpus::TakenGpus;
pub use period::{Gaps, RecordedPeriod};
pub use power::{PowerPoint, mean_watts};
pub use problems::Problems;
pub use recorded_run::LiveJob;
pub(crate) use recorded_run::{RecordedRun, RunOnNode};
pub use runs::END_WRITTEN;
pub(crate) use runs::{OneJob, RunRecords};
pub(crate) use time_set::TimeSet;
pub use totals::JobTotals;
pub(crate) use totals::scale_together;
