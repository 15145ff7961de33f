//! All that two processes or two releases share: the state folder, its files, and the steps' messages.
//!
//! Steps keep the plugin that they started with, so releases that are years apart can meet here. Two rules hold
//! for all time: never write over what you could not fully read, and answer an unknown message with "unsupported".
#![forbid(unsafe_code)]

pub(crate) mod codec;
pub mod dir;
pub mod envelope;
pub mod format1;
pub mod job_messages;
pub mod ledger_file;
mod lock;
pub mod protocol;
mod published;
mod release02;
mod schema;
pub mod step_file;
pub mod trace_messages;

pub use dir::StateDir;
pub use lock::Lock;

#[cfg(test)]
pub mod tests;
