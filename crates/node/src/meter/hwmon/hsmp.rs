//! The watts of AMD's EPYC processors, through their Host System Management Port.

use sjoule_energy::{Coverage, Fault, Part};

use super::{Hwmon, Input};
use crate::meter::{Hardware, Opened};
use crate::sysfs;

/// Each socket is a chip of its own.
pub fn open(hardware: &Hardware) -> Opened {
    let chips = sysfs::hwmon_chips(&hardware.root, "amd_hsmp_hwmon").into_iter().enumerate();
    let sockets =
        chips.map(|(index, chip)| Input::new(format!("socket{index}"), Part::Cpu, chip.join("power1_input")));
    Hwmon::new(Coverage::Processors, sockets.collect())
        .ok_or_else(|| Fault::absent("hwmon has no amd_hsmp_hwmon, which is for AMD EPYC processors"))?
        .unless_rapl_is_better(hardware)
}
