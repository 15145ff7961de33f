//! `sjoule tune`: runs a command under several limits on its GPUs' power, and names the one that uses the least energy.

mod choice;
mod conditions;
mod display;
mod trial;

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, ensure};
use nix::unistd::{Whence, lseek};
use serde_json::json;
use sjoule_node::config;

use self::choice::{Choice, Run};
use self::conditions::Conditions;
use self::trial::Trial;
use super::run::measure::Measuring;
use crate::child::{self, Runner};
use crate::ui::{output, quantity};
use crate::{FAILURE, Outcome, SUCCESS, process, setup};

/// Each costs a whole run of the command.
const MOST_LIMITS: usize = 20;

const EXAMPLES: &str = "\
Examples:
  sjoule tune -- python train.py --steps 200
  sjoule tune --limits 700,550,400 --max-slowdown 5 -- ./solver small.dat
  sjoule tune --json --output tune.json -- ./solver small.dat

If the command fails, the tuning ends with its exit status. However it ends, the job has its own limit again.";

/// Find the limit on the GPUs' power under which a command uses the least energy
///
/// Run it inside a job of one node, with a command that does the same work each time, for a minute or
/// so. The energy is the job's, with the rest of the node. The result goes to stderr, so the command
/// keeps stdout. Each run reads a file on stdin anew, but a pipe, such as srun's, feeds only the first.
/// The site must have set EnergyGPULimits=yes.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// The watts to try for each GPU; by default five limits, from the GPU's own down to 40% of that
    #[arg(long, value_name = "W,…", value_delimiter = ',', value_parser = limit)]
    limits: Vec<u64>,
    /// Take no limit whose run is more than this much longer than that of the highest
    #[arg(long, value_name = "PERCENT", value_parser = percent)]
    max_slowdown: Option<f64>,
    /// Write the result to this file
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Write the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    state: setup::State,
    /// The command and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

fn limit(text: &str) -> Result<u64, String> {
    config::gpu_limit(text)
        .map(|limit| limit.whole())
        .ok_or_else(|| format!("it must be {}", config::GPU_LIMITS))
}

/// As a part of the whole.
fn percent(text: &str) -> Result<f64, &'static str> {
    let percent = text.trim().trim_end_matches('%').trim_end().parse::<f64>().ok();
    let percent = percent.filter(|percent| percent.is_finite() && *percent >= 0.0);
    percent.map(|percent| percent / 100.0).ok_or("it must be a percentage, such as 5")
}

pub fn run(arguments: &Arguments) -> Outcome {
    let (program, its_arguments) = arguments.command.split_first().context("there is no command")?;
    ensure!(arguments.limits.len() <= MOST_LIMITS, "--limits has more than {MOST_LIMITS} limits");
    let nodes =
        std::env::var("SLURM_JOB_NUM_NODES").ok().and_then(|count| count.parse().ok()).unwrap_or(1_u32);
    ensure!(
        nodes == 1,
        "this job has {nodes} nodes, and only this one's GPUs could be limited; tune in a job of one node"
    );
    let (settings, folder) = arguments.state.find()?;
    let folder = folder.filter(|folder| folder.has_sampler());
    let folder = folder
        .context("no slurmd with sjoule runs on this host; run this in a job, as `srun sjoule tune …`")?;
    let (limits, changes) = choice::limits_to_try(&arguments.limits, &Trial::begin(&folder, None)?.gpus)?;
    changes.iter().for_each(output::note);
    let mut out = output::beside_command(arguments.output.as_deref())?;

    let (mut runner, mut runs, conditions) = (Runner::new()?, Vec::new(), Conditions::default());
    let input_start = lseek(io::stdin(), 0, Whence::SeekCur);
    for (number, &wish) in (1..).zip(&limits) {
        let trial = Trial::begin(&folder, Some(wish))?;
        let limit_watts = choice::limit_in_force(wish, &trial.gpus);
        if limit_watts != wish {
            output::note(format_args!("the GPUs' driver has made {limit_watts} W of {wish} W"));
        }
        if runs.iter().any(|run: &Run| run.limit_watts == limit_watts) {
            continue;
        }
        let measuring = Measuring::start(&settings, Some(folder.clone()))?;
        let status = match runner.stopped_by()? {
            Some(_) => None,
            None => {
                output::note(format_args!("run {number} of {}, at {limit_watts} W", limits.len()));
                if let Ok(start) = input_start {
                    lseek(io::stdin(), start, Whence::SeekSet).context("cannot read the input again")?;
                } else {
                    conditions.look_at_pipe(io::stdin().as_fd());
                }
                conditions.begin_run(Instant::now());
                let tick = || {
                    measuring.tick();
                    folder.summary().iter().for_each(|summary| conditions.look(summary, Instant::now()));
                };
                match runner.run(Command::new(program).args(its_arguments), &tick) {
                    Ok(status) => Some(status),
                    Err(error) => return Ok(child::report_failure(program, &error)),
                }
            }
        };
        if let Some(signal) = runner.stopped_by()? {
            process::die_of(signal);
            return Ok(FAILURE);
        }
        if let Some(status) = status.filter(|status| !status.success()) {
            output::error(format_args!(
                "the command failed at {limit_watts} W ({status}), so no limit is chosen"
            ));
            return Ok(child::pass_on(status));
        }
        let (measured, summary) = (measuring.finish()?, folder.summary()?);
        trial.ensure_held(&summary)?;
        let joules = measured
            .joules
            .filter(|&joules| joules > 0.0)
            .context("the run was too short to measure; give the command a minute of work")?;
        conditions.look(&summary, Instant::now());
        let estimated_joules = measured.estimated_joules.unwrap_or_default();
        runs.push(Run { limit_watts, seconds: measured.seconds, joules, estimated_joules });
        output::note(format_args!("it took {:.1} s and {}", measured.seconds, quantity::joules(joules)));
    }

    ensure!(runs.len() > 1, "the GPUs' driver has made the same limit of each; give other --limits");
    let choice = Choice::of(&runs, arguments.max_slowdown).context("there is no run")?;
    let warnings = [choice.doubts(), conditions.doubts()].concat();
    let text = if arguments.json {
        let best = choice.best.limit_watts;
        serde_json::to_string_pretty(
            &json!({ "best_limit_watts": best, "runs": runs, "warnings": warnings }),
        )?
    } else {
        display::render(&choice, &warnings)
    };
    writeln!(out, "{text}").context("cannot write the result")?;
    Ok(SUCCESS)
}
