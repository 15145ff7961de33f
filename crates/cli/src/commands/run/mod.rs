//! `sjoule run`: the energy that the node uses while a command runs.

pub mod measure;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::Command;
use std::time::Instant;

use anyhow::Context;
use sjoule_node::text::printable;

use self::measure::{Measurement, Measuring};
use crate::child::Runner;
use crate::ui::output::{self, cell};
use crate::{FAILURE, Outcome, child, setup};

const EXAMPLES: &str = "\
Examples:
  sjoule run -- ./solver input.dat
  sjoule run --json --output energy.json -- make -j8

The exit status is the command's: 126 if it cannot be run, and 127 if it is not found.";

/// Measure the energy that the node uses while a command runs
///
/// The summary goes to stderr, so the command keeps stdout. Signals and the exit status pass through.
/// It needs no Slurm, but where no slurmd runs the plugin, most meters need root. Without a meter the
/// command still runs, and its energy is unknown. Inside a job, at a site that splits shared nodes, it
/// gives that job's share.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Write the summary to this file
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Write the summary as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    state: setup::State,
    /// The command and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

pub fn run(arguments: &Arguments) -> Outcome {
    let (program, its_arguments) = arguments.command.split_first().context("there is no command")?;
    let (settings, folder) = arguments.state.find()?;
    let mut out = output::beside_command(arguments.output.as_deref())?;

    // The command runs even if the meters do not work.
    let note_unknown = |why| output::note(format_args!("the energy is unknown: {why}"));
    let measuring = Measuring::start(&settings, folder).map_err(note_unknown).ok();
    let began = Instant::now();
    let status = Runner::new().and_then(|mut runner| {
        runner.run(Command::new(program).args(its_arguments), &|| measuring.iter().for_each(Measuring::tick))
    });
    let unknown =
        Measurement { seconds: began.elapsed().as_secs_f64(), attribution: "node", ..Measurement::default() };
    let status = match status {
        Ok(status) => status,
        Err(error) => return Ok(child::report_failure(program, &error)),
    };
    let measured = measuring.and_then(|measuring| measuring.finish().map_err(note_unknown).ok());
    let measurement = measured.unwrap_or(unknown);
    let text = if arguments.json {
        serde_json::to_string_pretty(&measurement)?
    } else {
        summary(&arguments.command, &measurement)
    };
    if let Some(error) =
        writeln!(out, "{text}").err().filter(|error| error.kind() != io::ErrorKind::BrokenPipe)
    {
        output::error(format_args!("cannot write the summary: {error}"));
        if status.success() {
            return Ok(FAILURE);
        }
    }
    Ok(child::pass_on(status))
}

fn summary(command: &[OsString], measurement: &Measurement) -> String {
    let Measurement { joules, seconds, source, attribution, estimated_joules, components } = measurement;
    let (title, whole) =
        if *attribution == "share" { ("This job's share", "share") } else { ("Energy", "node") };
    let line = |joules: f64, what: String| {
        [cell(format!("{joules:.1} J")), cell(format!("{:.1} W", joules / seconds.max(1e-6))), cell(what)]
    };
    let mut rows = vec![match joules.zip(source.as_ref()) {
        Some((joules, source)) => line(joules, format!("{whole}, by {source}")),
        None => [cell("unknown"), cell(""), cell("node")],
    }];
    rows.extend(components.iter().map(|(name, joules)| line(*joules, format!("  {name}"))));
    let estimated = estimated_joules.filter(|&joules| joules >= 0.05);
    rows.extend(estimated.map(|joules| {
        [cell(format!("{joules:.1} J")), cell(""), cell("of it is estimated, for a gap in the readings")]
    }));
    rows.push([cell(format!("{seconds:.3} s")), cell(""), cell("elapsed")]);

    let words: Vec<_> = command.iter().map(|word| word.to_string_lossy()).collect();
    let table = output::table(&[">", ">", ""], rows).replace('\n', "\n    ");
    format!("\n {title} of the node during '{}':\n\n    {table}\n", printable(&words.join(" ")))
}
