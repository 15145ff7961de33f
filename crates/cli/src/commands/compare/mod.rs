//! `sjoule compare`: how each meter responds to a load, and which one to trust.

mod analysis;
mod curve;
mod display;
mod load;
mod recorder;
mod saved;
mod verdict;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};

use self::analysis::{Analysis, Recording};
use self::curve::Curve;
use self::load::Ending;
use self::recorder::{Attempts, Recorder};
use self::saved::TraceFile;
use self::verdict::Verdict;
use crate::ui::{output, quantity};
use crate::{FAILURE, Outcome, SUCCESS, child, process, setup};

const EXAMPLES: &str = "\
Examples:
  sjoule compare                   a minute, with 30 s of work on all CPUs
  sjoule compare -- ./gpu-program  also shows whether the node's meter covers the GPUs
  sjoule compare --load 300        for a meter that averages over minutes
  sjoule compare --trace t.csv     also save the readings, for `sjoule replay`

The exit status is 1 if no meter can give the node's total, or if the command fails.";

/// Read every meter while the node is idle and under load, and say which to trust
///
/// Run it as root, on a node that has no jobs. It needs no Slurm, and changes nothing. Ctrl-C ends the
/// load early, and shows what was measured.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// How long to read before the load; half as long follows it
    #[arg(long, value_name = "SECONDS", default_value = "20", value_parser = quantity::seconds)]
    idle: Duration,
    /// How long to keep all CPUs busy, if there is no command
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = quantity::seconds, conflicts_with = "command")]
    load: Duration,
    /// Also save all readings in FILE, for `sjoule replay`
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    files: setup::Files,
    /// A command that loads the node steadily, for 20 s or more
    #[arg(value_name = "CMD", trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

pub fn run(arguments: &Arguments) -> Outcome {
    if let Some(program) = arguments.command.first() {
        // Report a typing error now, and not after the idle time.
        let name = program.to_string_lossy();
        ensure!(child::find(program).is_some(), "cannot run {name}: there is no such program");
    }
    let trace_file = arguments.trace.as_deref().map(TraceFile::create).transpose()?;
    let settings = arguments.files.settings();
    let (recording, attempts, ending) = record(Recorder::start(&settings), arguments)?;
    let saved = trace_file.map(|file| file.save(&attempts, &recording.load, &settings));
    let analysis = Analysis::of(&recording);
    let verdict = Verdict::new(&analysis, &settings);
    if arguments.json {
        output::json(&verdict)?;
    } else {
        output::print(display::text(&recording, &analysis, &verdict))?;
    }
    // An error in saving comes last, so that the comparison is shown even on a full disk.
    saved.transpose()?;
    match ending {
        Ending::Done if verdict.recommended.is_some() => return Ok(SUCCESS),
        Ending::Done => {}
        Ending::Interrupted(signal) => process::die_of(signal),
        Ending::Failed(status) => output::error(format_args!(
            "the command failed ({status}), so the load may not be what you meant"
        )),
    }
    Ok(FAILURE)
}

fn record(recorder: Recorder, arguments: &Arguments) -> anyhow::Result<(Recording, Attempts, Ending)> {
    let idle_from = recorder.now();
    let (mut load, mut ending) = (idle_from..idle_from, Ending::Done);
    let working = recorder.working().join(", ");
    if !working.is_empty() {
        output::note(format_args!(
            "reading {working} for {} s while the node is idle",
            arguments.idle.as_secs_f64()
        ));
        std::thread::sleep(arguments.idle);
        load.start = recorder.now();
        ending = match arguments.command.split_first() {
            Some((program, rest)) => {
                let name = program.to_string_lossy();
                output::note(format_args!("running {name}"));
                load::run_command(program, rest).with_context(|| format!("cannot run {name}"))?
            }
            None => load::work_on_all_cpus(arguments.load).context("cannot start the load")?,
        };
        load.end = recorder.now();
        if matches!(ending, Ending::Done) {
            output::note(format_args!("reading for {} s more", (arguments.idle / 2).as_secs_f64()));
            ending = load::wait(arguments.idle / 2)?;
        }
    }
    let end = recorder.now();
    let attempts = recorder.stop();
    let curves = attempts.iter().map(|(name, list)| (name.clone(), Curve::new(list))).collect();
    Ok((Recording { curves, idle_from, load, end }, attempts, ending))
}

#[cfg(test)]
mod tests;
