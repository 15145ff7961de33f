//! Carries out what [`sjoule_energy::limits`] decides: on the GPUs, and in the state folder.
#![forbid(unsafe_code)]

mod control;
pub mod file;
pub mod folder;
pub mod messages;
mod restore;

pub use control::Control;
pub use restore::restore_all;
