//! All that two processes or two releases share: the state folder, its files, and the steps' messages.
#![forbid(unsafe_code)]

pub mod dir;
pub mod format;
pub mod protocol;

pub use dir::StateDir;
