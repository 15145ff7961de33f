//! The GPUs as tables.

use comfy_table::Cell;
use sjoule_node::gpu::Description;

use crate::ui::output::{self, cell, known};
use crate::ui::quantity;

pub fn overview(gpus: &[Description]) -> String {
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

pub fn details(gpus: &[Description]) -> String {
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
