//! IBM POWER9's On-Chip Controller, through the ibmpowernv driver.
//!
//! The firmware labels its sensors `System`, `Chip 0`, `Chip 0 Memory` and so on. Others, such as
//! `Chip 0 Vdd` and `APSS 3`, lie within those. Boards without the measuring circuit have no `System`.

use std::path::PathBuf;

use sjoule_energy::{Coverage, Fault, Part};

use super::{Hwmon, Input, labelled};
use crate::meter::{Hardware, Opened};
use crate::sysfs::{self, Attribute};

pub fn open(hardware: &Hardware) -> Opened {
    let absent = || Fault::absent("hwmon has no ibmpowernv with power sensors, which is for IBM POWER9");
    let chip = sysfs::hwmon_chips(&hardware.root, "ibmpowernv").into_iter().next().ok_or_else(absent)?;
    // A counter is better than the watts of the same name.
    let mut sensors: Vec<(String, PathBuf)> = Vec::new();
    for (label, file) in labelled(&chip, "energy").into_iter().chain(labelled(&chip, "power")) {
        // A sensor that reads 0 is not wired up. One that fails just now is kept, or the total would be too low.
        let is_wired = || Attribute::new(file.clone()).number() != Ok(0);
        if sensors.iter().all(|(other, _)| *other != label) && is_wired() {
            sensors.push((label, file));
        }
    }
    let system = sensors.iter().find(|(label, _)| label == "System");
    let parts = sensors.iter().filter_map(|(label, file)| {
        let part = match label.split_whitespace().collect::<Vec<_>>()[..] {
            ["Chip", _] => Part::Cpu,
            ["Chip", _, "Memory"] => Part::Memory,
            _ => return None,
        };
        Some(Input::new(label, part, file.clone()))
    });
    let meter = match system {
        Some((_, file)) => {
            let node = Input::new("node", Part::Whole, file.clone());
            Hwmon::new(Coverage::WholeNode, [node].into_iter().chain(parts.map(Input::detail)).collect())
        }
        None => Hwmon::new(Coverage::Processors, parts.collect()),
    };
    meter.ok_or_else(absent)?.unless_rapl_is_better(hardware)
}
