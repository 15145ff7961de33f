//! `sjoule compare`: how each meter responds to a load, and which one to trust.

mod analysis;
mod display;
mod load;
mod recorder;
mod saved;
mod trace;
mod verdict;

use std::ffi::OsString;
use std::fs::{File, Permissions};
use std::io::Write;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use nix::fcntl::OFlag;

use self::analysis::{Analysis, Recording};
use self::load::Ending;
use self::recorder::Recorder;
use self::trace::{Attempt, Trace};
use self::verdict::Verdict;
use super::{FAILURE, Outcome, SUCCESS, child, output, process, quantity, setup};
use crate::config::files::is_trusted_user;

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
        // A typing error should not be found only after the idle time.
        ensure!(
            child::find(program).is_some(),
            "cannot run {}: there is no such program",
            program.to_string_lossy()
        );
    }
    let cannot_write = |path: &PathBuf| format!("cannot write {}", path.display());
    let create = |path| {
        create_private(PathBuf::as_path(path)).map(|file| (file, path)).with_context(|| cannot_write(path))
    };
    let trace_file = arguments.trace.as_ref().map(create).transpose()?;
    let settings = arguments.files.settings();
    let recorder = Recorder::start(&settings);
    let (recording, attempts, ending) = record(recorder, arguments)?;
    let saved = trace_file.map(|(mut file, path)| {
        let csv = saved::to_csv(&attempts, &recording.load, &settings);
        replace_content(&mut file, &csv).with_context(|| cannot_write(path))
    });
    let analysis = Analysis::of(&recording);
    let verdict = Verdict::new(&analysis, &settings);
    if arguments.json {
        output::json(&verdict)?;
    } else {
        output::print(display::text(&recording, &analysis, &verdict))?;
    }
    // A full disk does not cost the comparison.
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

/// Fine readings of power can show what a job computes. And root may write in a folder where others can put a link.
fn create_private(path: &Path) -> anyhow::Result<File> {
    const MODE: u32 = 0o600;
    ensure!(path != Path::new("-"), "the comparison itself goes to stdout; name a file");
    let mut options = File::options();
    options.append(true).create(true).mode(MODE).custom_flags(OFlag::O_NOFOLLOW.bits());
    let file = match options.open(path) {
        Err(_) if path.is_symlink() => {
            bail!(
                "it is a symbolic link, which may lead to a file that others can read; name the file itself"
            )
        }
        opened => opened?,
    };
    // A file that was there keeps its owner and its mode. A device should.
    let metadata = file.metadata()?;
    ensure!(
        is_trusted_user(metadata.uid()) || metadata.file_type().is_char_device(),
        "it belongs to another user, who must not see fine readings; name a new file"
    );
    if metadata.is_file() {
        file.set_permissions(Permissions::from_mode(MODE))?;
    }
    Ok(file)
}

/// An earlier trace is kept until now, in case the comparison is cut short.
fn replace_content(file: &mut File, csv: &str) -> std::io::Result<()> {
    if file.metadata()?.is_file() {
        file.set_len(0)?;
    }
    file.write_all(csv.as_bytes())
}

/// Each meter's name, and its attempts.
type Attempts = Vec<(String, Vec<Attempt>)>;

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
    let traces = attempts.iter().map(|(name, list)| (name.clone(), Trace::new(list))).collect();
    Ok((Recording { traces, idle_from, load, end }, attempts, ending))
}

#[cfg(test)]
mod tests;
