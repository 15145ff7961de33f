//! Energy accounting for Slurm clusters: the `acct_gather_energy/sjoule` plugin and the `sjoule` tool.
//!
//! The plugin's interface is its C exports, and the tool's is its command line. This library offers
//! Rust programs nothing but the tool's entry point. `docs/architecture.md` explains the structure.

mod config;
mod energy;
mod gpu;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals;
mod ipmi;
mod jobs;
mod meter;
mod os;
mod plugin;
mod records;
mod redfish;
mod sampler;
mod slurm;
mod state;
mod step;
mod sysfs;
#[cfg(test)]
mod testing;
mod text;
#[cfg(feature = "cli")]
mod tool;
mod trace;

#[cfg(feature = "cli")]
pub use tool::main as tool_main;
