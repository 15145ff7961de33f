//! `sjoule run`: the energy that the node uses while a command runs.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::Command;
use std::time::Instant;

use anyhow::Context;
use serde::{Serialize, Serializer};

use super::output::{self, cell};
use super::{FAILURE, Outcome, child, figures, setup};
use crate::energy::{Energy, Summary};
use crate::tool::watch::{Usage, Watch};

/// What shells exit with for a command that they cannot run, and for one that they cannot find.
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

const EXAMPLES: &str = "\
Examples:
  sjoule run -- ./solver input.dat
  sjoule run --json --output energy.json -- make -j8

The exit status is the command's: 126 if it cannot be run, and 127 if it is not found.";

/// Measure the energy that the node uses while a command runs
///
/// The summary goes to stderr, so the command keeps stdout. Signals and the exit status pass through.
/// It needs no Slurm, but where no slurmd runs the plugin, most meters need root. Without a meter the
/// command still runs, and its energy is unknown.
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
    files: setup::Files,
    #[command(flatten)]
    state: setup::State,
    /// The command and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

/// The names of the fields are those of `sjoule run --json`.
#[derive(Default, Serialize)]
struct Measurement {
    joules: Option<f64>,
    seconds: f64,
    /// The meter that gave `joules`.
    source: Option<String>,
    /// The part of `joules` that bridges a gap in the readings.
    estimated_joules: Option<f64>,
    /// The joules of each, by name.
    #[serde(serialize_with = "as_object")]
    components: Vec<(String, f64)>,
}

fn as_object<S: Serializer>(pairs: &[(String, f64)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(pairs.iter().map(|(name, value)| (name, value)))
}

impl Measurement {
    fn of(usage: Usage, before: &Summary) -> Self {
        let estimated = (usage.summary.estimated - before.estimated).min(usage.energy).max(Energy::ZERO);
        Self {
            joules: Some(usage.energy.as_f64()),
            seconds: usage.time.as_secs_f64(),
            source: usage.summary.active.or_else(|| before.active.clone()),
            estimated_joules: Some(estimated.as_f64()),
            components: usage.components.into_iter().map(|part| (part.name, part.energy.as_f64())).collect(),
        }
    }
}

pub fn run(arguments: &Arguments) -> Outcome {
    let (program, its_arguments) = arguments.command.split_first().context("there is no command")?;
    let (settings, folder) = arguments.state.find(&arguments.files)?;
    // Opened first, so that a wrong name is not found out after hours of work.
    let mut out: Box<dyn Write> = match &arguments.output {
        Some(path) => {
            Box::new(File::create(path).with_context(|| format!("cannot write {}", path.display()))?)
        }
        None => Box::new(anstream::stderr()),
    };

    let mut ended = None;
    let work = |tick: &dyn Fn()| {
        let began = Instant::now();
        (child::run(Command::new(program).args(its_arguments), tick), began.elapsed())
    };
    let measured = Watch::open(&settings, folder).and_then(|watch| {
        let before = watch.summary()?;
        if let Some(why) = figures::why_unmetered(&watch, &before) {
            return Err(io::Error::other(why));
        }
        let ((), usage) = watch.measure(&settings, |tick| ended = Some(work(tick)))?;
        figures::faults(&usage.summary).for_each(output::note);
        let is_measured = |name: &String| usage.components.iter().any(|part| part.name == *name);
        if figures::unread_gpus(&usage.summary).any(|name| !is_measured(name)) {
            output::note(
                "the GPUs were not read, because no job runs on this node; run this in a job, or as root",
            );
        }
        Ok(Measurement::of(usage, &before))
    });
    // Whatever is wrong with the meters, the user's work gets done.
    let measured = measured.map_err(|why| output::note(format_args!("the energy is unknown: {why}")));
    let (status, time) = ended.unwrap_or_else(|| work(&|| ()));
    let status = match status {
        Ok(status) => status,
        Err(error) => {
            output::error(format_args!("cannot run {}: {error}", program.to_string_lossy()));
            return Ok(if error.kind() == io::ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN });
        }
    };

    let measurement =
        measured.unwrap_or_else(|()| Measurement { seconds: time.as_secs_f64(), ..Measurement::default() });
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
    let Measurement { joules, seconds, source, estimated_joules, components } = measurement;
    let line = |joules: f64, what: String| {
        [cell(format!("{joules:.1} J")), cell(format!("{:.1} W", joules / seconds.max(1e-6))), cell(what)]
    };
    let mut rows = vec![match joules.zip(source.as_ref()) {
        Some((joules, source)) => line(joules, format!("node, by {source}")),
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
    format!("\n Energy of the node during '{}':\n\n    {table}\n", output::printable(&words.join(" ")))
}
