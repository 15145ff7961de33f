//! Short questions to sinfo and sstat.

use std::process::Command;

use super::command::{self, SHORT_TIMEOUT, USUAL_TIMEOUT};
use super::sacct::{Run, RunStep};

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

/// Adds the running steps of `runs`, with what they have used so far. Only their owner and root may ask.
pub(crate) fn add_running_steps(runs: &mut [&mut Run]) -> anyhow::Result<()> {
    let numbers = Vec::from_iter(runs.iter().filter_map(|run| run.number).map(|number| number.to_string()));
    let mut sstat = Command::new("sstat");
    sstat.arg(format!("--jobs={}", numbers.join(",")));
    sstat.args([
        "--allsteps",
        "--noconvert",
        "--noheader",
        "--parsable2",
        "--format=JobID,ConsumedEnergyRaw",
    ]);
    for line in command::output(&mut sstat, USUAL_TIMEOUT)?.lines() {
        let Some((job, step)) = running_step(line) else { continue };
        match runs.iter_mut().find(|run| run.id == job || run.number == job.parse().ok()) {
            Some(run) if step.name == "extern" => run.joules = Some(step.joules),
            Some(run) => {
                run.steps.retain(|known| known.name != step.name);
                run.steps.push(step);
            }
            None => {}
        }
    }
    Ok(())
}

/// Reads a line such as `17.batch|7100`.
fn running_step(line: &str) -> Option<(&str, RunStep)> {
    let (id, joules) = line.split_once('|')?;
    let (job, name) = id.split_once('.')?;
    Some((job, RunStep { name: name.into(), seconds: None, joules: joules.trim().parse().ok()? }))
}
