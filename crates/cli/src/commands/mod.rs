//! A file or folder for each subcommand.

pub mod budget;
pub mod compare;
pub mod doctor;
pub mod generate;
pub mod gpus;
pub mod job;
pub mod mark;
pub mod metrics;
pub mod nodes;
pub mod power_restore;
pub mod probe;
pub mod replay;
pub mod report;
pub mod run;
pub mod savings;
pub mod top;
pub mod trace;
pub mod tune;
