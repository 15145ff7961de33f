//! Energy accounting for Slurm clusters: the `acct_gather_energy/sjoule` plugin and the `sjoule` tool.
//!
//! The plugin's interface is its C exports, and the tool's is its command line. This library offers
//! Rust programs nothing but the tool's entry point. `docs/architecture.md` explains the structure.
#![warn(missing_docs)]

mod plugin;
mod slurm;

#[cfg(feature = "cli")]
pub use sjoule_cli::main as tool_main;
