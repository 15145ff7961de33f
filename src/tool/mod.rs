//! The `sjoule` command: a file for each subcommand.

use std::process::ExitCode;

use clap::Parser;

/// Energy accounting for Slurm clusters.
#[derive(Parser)]
#[command(name = "sjoule", version, arg_required_else_help = true)]
struct Arguments {}

/// Runs the `sjoule` command with this process's arguments.
pub fn main() -> ExitCode {
    Arguments::parse();
    ExitCode::SUCCESS
}
