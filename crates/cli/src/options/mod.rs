//! Options that several subcommands share.

pub mod rates;
pub mod record_dir;
