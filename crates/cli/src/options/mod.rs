//! Options that several subcommands share.

pub mod cluster;
pub mod jobs;
pub mod rates;
pub mod record_dir;
pub mod site;
