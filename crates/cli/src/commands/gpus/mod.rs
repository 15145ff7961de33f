//! `sjoule gpus`: the NVIDIA, AMD and Intel GPUs of this node.

mod cards;
mod check;
mod display;
mod ecs;
mod inventory;
mod restore;

use std::path::{Path, PathBuf};
use std::time::Duration;

use sjoule_node::gpu::Vendor;
use sjoule_node::text::printable;

use self::display::{details, overview};
use self::inventory::Inventory;
use crate::ui::{output, quantity};
use crate::{FAILURE, Outcome, SUCCESS, setup};

const EXAMPLES: &str = "\
Examples:
  sjoule gpus --verbose           all that each GPU reports
  sjoule gpus --pid 4242          the GPUs that process 4242 uses
  sjoule gpus --check --expect 8  for a node health check
  sjoule gpus --restore-limits    take back the jobs' power limits
  sjoule gpus --write-ecs-info    before the Amazon ECS agent starts

A list ends with status 0, even if it is empty or a GPU is failing. The status is 1 if the driver \
fails, if a check fails, if a limit cannot be restored, or if the process uses no GPU.";

/// List or check the GPUs
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// List only the physical GPUs that this process uses
    #[arg(long, value_name = "N", group = "mode")]
    pid: Option<u32>,
    /// Say PASS or FAIL for each GPU
    #[arg(long, group = "mode")]
    check: bool,
    /// Fail the check unless there are this many GPUs
    #[arg(long, value_name = "N", requires = "check", conflicts_with_all = ["pid", "write_ecs_info"])]
    expect: Option<usize>,
    /// Write the file that the Amazon ECS agent reads, by default /var/lib/ecs/gpu/nvidia-gpu-info.json
    #[arg(long, value_name = "PATH", group = "mode", num_args = 0..=1, default_missing_value = ecs::DEFAULT_PATH)]
    write_ecs_info: Option<PathBuf>,
    /// Put back each power limit that was set for a job, with or without slurmd. This needs root
    #[arg(long, group = "mode", conflicts_with_all = ["verbose", "json", "expect"])]
    restore_limits: bool,
    /// How long to wait for the driver, and for a GPU
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = quantity::seconds)]
    timeout: Duration,
    /// Show all that each GPU reports
    #[arg(short, long, conflicts_with_all = ["json", "check", "write_ecs_info"])]
    verbose: bool,
    /// Print JSON
    #[arg(long, conflicts_with = "write_ecs_info")]
    json: bool,
    #[command(flatten, next_help_heading = "With --restore-limits")]
    state: setup::State,
}

pub fn run(arguments: &Arguments) -> Outcome {
    if arguments.restore_limits {
        return restore::run(&arguments.state, arguments.timeout);
    }
    let root = Path::new("/");
    if let Some(path) = &arguments.write_ecs_info {
        return ecs::run(Inventory::of_nvidia(root, arguments.timeout)?.as_ref(), path);
    }
    let found = Inventory::take(root, arguments.timeout);
    if arguments.check {
        return check::run(found, arguments.expect, arguments.json);
    }
    let mut inventory = found?;
    for gpu in &inventory.gpus {
        match (&gpu.error, arguments.pid) {
            (Some(error), _) => output::note(format_args!("GPU {} is failing: {error}", gpu.index)),
            (None, Some(_)) if gpu.pids.is_none() => {
                output::note(format_args!("GPU {} does not list its processes", gpu.index));
            }
            (None, _) => {}
        }
    }
    if let Some(pid) = arguments.pid {
        inventory.gpus.retain(|gpu| gpu.pids.as_ref().is_some_and(|pids| pids.contains(&pid)));
    }
    if arguments.json {
        output::json(&inventory)?;
    } else if !inventory.gpus.is_empty() {
        let gpus = if arguments.verbose { details(&inventory.gpus) } else { overview(&inventory.gpus) };
        if inventory.gpus.iter().any(|gpu| gpu.vendor == Vendor::Nvidia) {
            let [driver, cuda] = [&inventory.driver_version, &inventory.cuda_version]
                .map(|version| printable(version.as_deref().unwrap_or("unknown")));
            output::print(format_args!("Driver {driver}, CUDA {cuda}\n\n{gpus}"))?;
        } else {
            output::print(gpus)?;
        }
    }
    match arguments.pid {
        _ if !inventory.gpus.is_empty() => return Ok(SUCCESS),
        Some(pid) if Path::new(&format!("/proc/{pid}")).exists() => {
            output::note(format_args!("process {pid} uses no GPU"));
        }
        Some(pid) => output::note(format_args!("there is no process {pid}")),
        None => output::note("this node has no NVIDIA GPU, and none of AMD or Intel"),
    }
    Ok(if arguments.pid.is_some() { FAILURE } else { SUCCESS })
}
