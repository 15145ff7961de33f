//! The ACPI power meter, and NVIDIA Grace's meters, which use the same driver.

use std::path::{Path, PathBuf};

use sjoule_energy::{Coverage, Part};

use super::{Hwmon, Input};
use crate::sysfs::{self, Attribute};

const AVERAGE: &str = "power1_average";

pub(super) fn find(root: &Path) -> Option<Hwmon> {
    let label = |meter: &Path| sysfs::text(meter.join("power1_oem_info")).unwrap_or_default();
    let meters: Vec<_> = folders(root).into_iter().map(|meter| (label(&meter), meter)).collect();
    let of_kind = |kind: &'static str| meters.iter().filter(move |(label, _)| label.starts_with(kind));
    let inputs = |kind, part: Part| {
        of_kind(kind).map(move |(label, meter)| Input::new(label, part.clone(), meter.join(AVERAGE)))
    };
    let with_interval = |coverage, inputs, meter: &Path| {
        let interval = Some(Attribute::new(meter.join("power1_average_interval")));
        Some(Hwmon { interval, ..Hwmon::new(coverage, inputs)? })
    };
    // Each of Grace's meters lies within the one before: module, Grace, CPU.
    for (kind, coverage) in [("Module Power", Coverage::WholeNode), ("Grace Power", Coverage::Processors)] {
        if let Some((_, first)) = of_kind(kind).next() {
            let cpus = inputs("CPU Power", Part::Cpu).map(Input::detail);
            return with_interval(coverage, inputs(kind, Part::Whole).chain(cpus).collect(), first);
        }
    }
    // Nothing says whether several plain meters overlap, so only the first is used.
    let (_, plain) = meters.iter().find(|(label, _)| !label.contains("Power Socket"))?;
    with_interval(Coverage::WholeNode, vec![Input::new("node", Part::Whole, plain.join(AVERAGE))], plain)
}

/// Some kernels give a meter no entry under hwmon, and show it only as its driver's device.
fn folders(root: &Path) -> Vec<PathBuf> {
    let driver = root.join("sys/bus/acpi/drivers/power_meter");
    let devices = sysfs::names(&driver).into_iter().map(|device| driver.join(device));
    let has_watts = |meter: &PathBuf| meter.join(AVERAGE).exists();
    let chips: Vec<_> = sysfs::hwmon_chips(root, "power_meter").into_iter().filter(has_watts).collect();
    if chips.is_empty() { devices.filter(has_watts).collect() } else { chips }
}
