//! The `sjoule` command.

mod child;
mod commands;
mod findings;
mod hardware;
mod options;
mod process;
mod runs;
#[cfg(test)]
mod samples;
mod setup;
mod ui;
mod watch;

use std::io;

use clap::{CommandFactory, Parser, Subcommand};

pub use self::commands::replay;
use self::commands::{
    budget, compare, doctor, generate, gpus, job, mark, metrics, nodes, power_restore, probe, report, run,
    savings, top, trace, tune,
};
use self::ui::output;

/// The exit status of a request that was met, or a check that passed.
const SUCCESS: u8 = 0;
/// The exit status of a failed request or check.
const FAILURE: u8 = 1;
/// The exit status of wrong usage. clap uses the same.
const WRONG_USAGE: u8 = 2;

/// What a subcommand ends with: its exit status, or why it could not do its work.
type Outcome = anyhow::Result<u8>;

const EXAMPLES: &str = "\
Examples:
  sjoule compare              which of this node's meters can be trusted?
  sjoule doctor               why is a job's energy zero?
  sjoule top                  what does this node draw now?
  sjoule run -- ./solver      what does this command use?
  sjoule job 17               what did this job use?
  sjoule mark train           in a job: what does this part of it use?
  sjoule tune -- ./train      in a job: which GPU power limit saves?
  sjoule report --by account  who used the cluster's energy?
  sjoule budget               will this project's allowance last?
  sjoule savings              what should we change first?

The exit status is 0 for success, 1 for a failed request or check, and 2 for wrong usage.";

/// See, check and report the energy of Slurm nodes and jobs
#[derive(Parser)]
#[command(name = "sjoule", version, arg_required_else_help = true, max_term_width = 100)]
#[command(after_help = EXAMPLES)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Probe(probe::Arguments),
    Compare(compare::Arguments),
    Doctor(doctor::Arguments),
    Run(run::Arguments),
    Top(top::Arguments),
    Job(job::Arguments),
    Mark(mark::Arguments),
    Tune(tune::Arguments),
    Nodes(nodes::Arguments),
    Metrics(metrics::Arguments),
    Report(report::Arguments),
    Budget(budget::Arguments),
    Savings(savings::Arguments),
    Trace(trace::Arguments),
    Replay(replay::Arguments),
    Gpus(gpus::Arguments),
    PowerRestore(power_restore::Arguments),
    #[command(hide = true)]
    Generate(generate::Arguments),
}

/// Runs the `sjoule` command with this process's arguments, and ends the process.
pub fn main() -> ! {
    let outcome = match Arguments::parse().command {
        Command::Probe(arguments) => probe::run(&arguments),
        Command::Compare(arguments) => compare::run(&arguments),
        Command::Doctor(arguments) => doctor::run(&arguments),
        Command::Run(arguments) => run::run(&arguments),
        Command::Top(arguments) => top::run(&arguments),
        Command::Job(arguments) => job::run(&arguments),
        Command::Mark(arguments) => mark::run(&arguments),
        Command::Tune(arguments) => tune::run(&arguments),
        Command::Nodes(arguments) => nodes::run(&arguments),
        Command::Metrics(arguments) => metrics::run(&arguments),
        Command::Report(arguments) => report::run(&arguments),
        Command::Budget(arguments) => budget::run(&arguments),
        Command::Savings(arguments) => savings::run(&arguments),
        Command::Trace(arguments) => trace::run(&arguments),
        Command::Replay(arguments) => replay::run(&arguments),
        Command::Gpus(arguments) => gpus::run(&arguments),
        Command::PowerRestore(arguments) => power_restore::run(&arguments),
        Command::Generate(arguments) => generate::run(&arguments, &Arguments::command()),
    };
    process::exit(outcome.unwrap_or_else(|error| {
        let cause = error.downcast_ref::<io::Error>().map(io::Error::kind);
        if cause == Some(io::ErrorKind::BrokenPipe) {
            return SUCCESS;
        }
        let hint = if cause == Some(io::ErrorKind::PermissionDenied) { process::root_hint() } else { "" };
        output::error(format_args!("{error:#}{hint}"));
        FAILURE
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_examples_and_they_parse() {
        let tool = Arguments::command();
        for command in tool.get_subcommands().filter(|command| !command.is_hide_set()).chain([&tool]) {
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            let examples: Vec<_> = help.lines().filter_map(|line| line.strip_prefix("  sjoule ")).collect();
            assert!(!examples.is_empty(), "{} has no example", command.get_name());
            for example in examples {
                let words = example.split("  ").next().unwrap().split(' ');
                let parsed = Arguments::try_parse_from(["sjoule"].into_iter().chain(words));
                assert!(parsed.is_ok(), "sjoule {example}");
            }
        }
    }
}
