//! What `probe`, `doctor` and `compare` all say about the meters that they find.

use std::path::Path;

use sjoule_energy::{Coverage, Reading, Value};
use sjoule_node::config::Settings;
use sjoule_node::gpu;
use sjoule_node::meter::Probe;

/// The meter that the plugin would take for the node's total.
pub fn selected(probes: &[Probe], settings: &Settings) -> Option<&'static str> {
    let working = || probes.iter().filter(|probe| probe.outcome.is_ok());
    let meter = settings.order().into_iter().find(|name| working().any(|probe| probe.name == *name));
    meter.or(settings.gpus_alone().filter(|_| working().any(|probe| probe.is_gpu)))
}

/// Whether a meter gives only watts, which must be sampled, and no counter.
pub fn is_watts_only(reading: &Reading) -> bool {
    reading.samples.iter().any(|sample| sample.counted && matches!(sample.value, Ok(Value::Watts(..))))
}

/// The word for what a meter covers, in tables and in JSON.
pub fn coverage_name(coverage: Coverage) -> &'static str {
    match coverage {
        Coverage::WholeNode => "node",
        Coverage::Processors => "processors",
        Coverage::Gpu(_) => "gpu",
    }
}

/// Such as "counts the energy of the whole node".
pub fn what_it_measures(coverage: Coverage, watts_only: bool) -> String {
    let covered = match coverage {
        Coverage::WholeNode => "the whole node",
        Coverage::Processors => "the processors, not the whole node",
        Coverage::Gpu(_) => "one GPU",
    };
    format!("{} {covered}", if watts_only { "gives the power of" } else { "counts the energy of" })
}

/// Whether the node has GPUs. It loads no driver, so `EnergyGPUs=ignore` allows it.
pub fn has_gpus() -> bool {
    gpu::nvml::has_device_files(Path::new("/dev")) || !gpu::pci::accelerators(Path::new("/")).is_empty()
}
