//! Reads the records as a stream, so that memory does not grow with the period.
//!
//! Nothing in the folder is trusted. What cannot be read is skipped and noted in [`Problems`].

mod dir;
mod file;
mod jobs;
mod nodes;
mod problems;
mod runs;
mod spans;
#[cfg(test)]
mod tests;

pub use dir::{Nodes, RecordDir};
#[cfg(feature = "internals")]
pub use file::fuzz;
pub use jobs::{JobTotals, Point};
pub use nodes::NodeTotals;
pub use problems::Problems;
pub use runs::{Run, RunOnNode, RunRecords};
pub use spans::SpanSet;
