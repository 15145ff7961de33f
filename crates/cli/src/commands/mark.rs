//! `sjoule mark`: starts a phase of the job that it runs in.

use std::ffi::OsString;
use std::io;

use anyhow::bail;
use sjoule_node::state::StateDir;
use sjoule_node::state::job_messages::{JobAnswer, JobRequest};

use crate::ui::output;
use crate::{Outcome, SUCCESS, setup};

const EXAMPLES: &str = "\
Examples:
  sjoule mark load     before the line of a batch script that loads the data
  sjoule mark train    this ends `load`; a name that comes again is summed

It never fails a job: outside one, or without slurmd, it warns and succeeds.";

/// Start a phase of this job on this node, and end the one before
///
/// `sjoule job` then shows what each phase used. A mark changes nothing of what the job is charged.
/// Whoever may read the site's records may read the names.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// The name of the phase, of up to 64 bytes
    #[arg(allow_hyphen_values = true)]
    name: Option<OsString>,
    /// More words of the name
    #[arg(allow_hyphen_values = true)]
    words: Vec<OsString>,
    #[command(flatten)]
    state: setup::State,
}

pub fn run(arguments: &Arguments) -> Outcome {
    match mark(arguments) {
        Ok(None) => {}
        Ok(Some(warning)) => output::note(format_args!("warning: {warning}")),
        Err(why) => output::note(format_args!("warning: no phase was started: {why:#}")),
    }
    Ok(SUCCESS)
}

/// Returns the sampler's warning, if it has one. Where a host runs several slurmds, the job's own takes the mark.
fn mark(Arguments { name, words, state }: &Arguments) -> anyhow::Result<Option<String>> {
    // An empty variable in a script must not fail the job, as wrong usage would.
    let Some(name) = name else { bail!("give it a name, as in `sjoule mark train`") };
    let words = [name].into_iter().chain(words);
    let request = JobRequest::Mark(Vec::from_iter(words.map(|word| word.to_string_lossy())).join(" "));
    let (dir, mut folders) = state.all_folders(&state.files.quiet_settings())?;
    folders.sort_by_key(|folder| std::env::var_os("SLURMD_NODENAME").as_deref() != folder.path().file_name());
    let mut refusal = None;
    for folder in folders {
        match folder.ask_as_job(&request) {
            Ok(JobAnswer::Ok(_)) => return Ok(None),
            Ok(JobAnswer::Warning(warning)) => return Ok(Some(warning)),
            Ok(JobAnswer::Error(why)) => refusal = Some(why),
            Err(error) => refusal = refusal.or_else(|| unanswered(&folder, &error)),
        }
    }
    match refusal {
        Some(why) => bail!(why),
        None => bail!("no slurmd with sjoule runs on this host, by the folder {}", dir.display()),
    }
}

/// Why the slurmd of `folder` gave no answer. `None` if it does not run.
fn unanswered(folder: &StateDir, error: &io::Error) -> Option<String> {
    folder.has_sampler().then(|| match error.kind() {
        io::ErrorKind::NotFound => "slurmd runs an earlier release of sjoule until it is restarted".into(),
        io::ErrorKind::WouldBlock => "slurmd did not answer within a second".into(),
        _ => format!("slurmd did not answer: {error}"),
    })
}
