//! Short questions to sinfo and sstat.

use std::process::Command;

use super::command::{self, SHORT_TIMEOUT, USUAL_TIMEOUT};
use super::sacct::RunStep;

/// The name and the short host name of each node that should be on. Empty if sinfo does not answer.
pub(crate) fn powered_nodes() -> Vec<[String; 2]> {
    let mut sinfo = Command::new("sinfo");
    sinfo.args(["--all", "--local", "--Node", "--noheader", "--format=%N %n %T"]);
    let node = |line: &str| {
        let [name, host, state] = Vec::from_iter(line.split_whitespace())[..] else { return None };
        // Slurm marks a node that it has powered down with a tilde.
        let is_on = !state.contains('~') && !state.starts_with("future");
        is_on.then(|| [name, host.split('.').next().unwrap_or(host)].map(String::from))
    };
    command::output(&mut sinfo, SHORT_TIMEOUT).unwrap_or_default().lines().filter_map(node).collect()
}

/// The running steps of the jobs with these `numbers`, each with its job's ID and what it has used so far. Only their
/// owner and root may ask.
pub(crate) fn running_steps(numbers: &[u32]) -> anyhow::Result<Vec<(String, RunStep)>> {
    let numbers = Vec::from_iter(numbers.iter().map(u32::to_string));
    let mut sstat = Command::new("sstat");
    sstat.arg(format!("--jobs={}", numbers.join(",")));
    sstat.args([
        "--allsteps",
        "--noconvert",
        "--noheader",
        "--parsable2",
        "--format=JobID,ConsumedEnergyRaw",
    ]);
    Ok(command::output(&mut sstat, USUAL_TIMEOUT)?.lines().filter_map(running_step).collect())
}

/// Reads a line such as `17.batch|7100`.
fn running_step(line: &str) -> Option<(String, RunStep)> {
    let (id, joules) = line.split_once('|')?;
    let (job, name) = id.split_once('.')?;
    Some((job.into(), RunStep { name: name.into(), seconds: None, joules: joules.trim().parse().ok()? }))
}
