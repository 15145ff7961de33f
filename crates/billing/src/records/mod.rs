//! Reads the nodes' records. It reads them as a stream, so that memory does not grow with the period.
//!
//! Nothing in the folder is trusted. What cannot be read is skipped, and noted in [`Problems`].

mod dir;
mod file;
mod matching;
mod nodes;
mod problems;
mod recorded_run;
mod runs;
mod stay;
#[cfg(test)]
pub(crate) mod tests;
mod time_set;
mod totals;

pub use dir::RecordDir;
pub use file::NodeReader;
pub use nodes::RecordedNode;
pub use problems::Problems;
pub use recorded_run::LiveJob;
pub(crate) use recorded_run::RecordedRun;
pub(crate) use runs::{NodeSums, OneJob, RunRecords};
pub(crate) use time_set::TimeSet;
pub use totals::JobTotals;
