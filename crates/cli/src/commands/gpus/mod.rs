//! `sjoule gpus`: the NVIDIA, AMD and Intel GPUs of this node.

mod cards;
mod check;
mod ecs;
mod inventory;

use std::path::{Path, PathBuf};
use std::time::Duration;

use comfy_table::Cell;

use self::inventory::Inventory;
use super::output::{self, cell, known};
use super::{FAILURE, Outcome, SUCCESS, quantity};
use crate::gpu::{Description, Vendor};

const EXAMPLES: &str = "\
Examples:
  sjoule gpus --verbose           all that each GPU reports
  sjoule gpus --pid 4242          the GPUs that process 4242 uses
  sjoule gpus --check --expect 8  for a node health check
  sjoule gpus --write-ecs-info    before the Amazon ECS agent starts

A list ends with status 0, even if it is empty or a GPU is failing. The status is 1 if the driver \
fails, if a check fails, or if the process uses no GPU.";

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
    /// How long to wait for the driver, and for a GPU
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = quantity::seconds)]
    timeout: Duration,
    /// Show all that each GPU reports
    #[arg(short, long, conflicts_with_all = ["json", "check", "write_ecs_info"])]
    verbose: bool,
    /// Print JSON
    #[arg(long, conflicts_with = "write_ecs_info")]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Outcome {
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
                .map(|version| output::printable(version.as_deref().unwrap_or("unknown")));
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

fn overview(gpus: &[Description]) -> String {
    let titles = [">GPU", ">MINOR", "NAME", "PCI ADDRESS", ">MEMORY", ">POWER", "PIDS"];
    let rows = gpus.iter().map(|gpu| {
        [
            cell(gpu.index),
            known(gpu.minor),
            if gpu.error.is_some() { output::bad("failing") } else { known(gpu.name.as_ref()) },
            known(gpu.pci_address.as_ref()),
            known(gpu.memory_bytes.map(gibibytes)),
            known(gpu.power_watts.map(quantity::watts)),
            known(gpu.pids.as_deref().map(list)),
        ]
    });
    output::table(&titles, rows)
}

fn details(gpus: &[Description]) -> String {
    let megahertz = |clock: Option<u32>| known(clock.map(|clock| format!("{clock} MHz")));
    let switch = |enabled: Option<bool>| known(enabled.map(|enabled| if enabled { "on" } else { "off" }));
    let blocks = gpus.iter().map(|gpu| {
        let rows: [(_, Cell); 23] = [
            ("State", gpu.error.as_deref().map_or_else(|| output::good("ok"), output::bad)),
            ("Name", known(gpu.name.as_ref())),
            ("Meter", cell(&gpu.meter)),
            ("UUID", known(gpu.uuid.as_ref())),
            ("Minor number", known(gpu.minor)),
            ("PCI address", known(gpu.pci_address.as_ref())),
            ("Memory", known(gpu.memory_bytes.map(gibibytes))),
            ("Memory used", known(gpu.memory_used_bytes.map(gibibytes))),
            ("Compute capability", known(gpu.compute_capability.as_ref())),
            ("Cores", known(gpu.cores)),
            ("Clock", megahertz(gpu.clock_mhz)),
            ("Highest clock", megahertz(gpu.max_clock_mhz)),
            ("Memory clock", megahertz(gpu.memory_clock_mhz)),
            ("Highest memory clock", megahertz(gpu.max_memory_clock_mhz)),
            ("ECC", switch(gpu.ecc_enabled)),
            ("Uncorrected errors", known(gpu.ecc_uncorrected_errors)),
            ("Compute mode", known(gpu.compute_mode.as_ref())),
            ("MIG", switch(gpu.mig_enabled)),
            ("Power", known(gpu.power_watts.map(quantity::watts))),
            ("Power limit", known(gpu.power_limit_watts.map(quantity::watts))),
            ("Energy", known(gpu.energy_joules.map(|joules| quantity::joules(joules as f64)))),
            ("Processes", known(gpu.pids.as_deref().map(list))),
            ("Peer access to", known(gpu.peers.as_deref().map(list))),
        ];
        output::table(&[&format!("GPU {}", gpu.index), ""], rows.map(|(label, value)| [cell(label), value]))
    });
    blocks.collect::<Vec<_>>().join("\n\n")
}

fn gibibytes(bytes: u64) -> String {
    format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30))
}

fn list(numbers: &[u32]) -> String {
    if numbers.is_empty() {
        return "none".to_owned();
    }
    numbers.iter().map(u32::to_string).collect::<Vec<_>>().join(" ")
}
