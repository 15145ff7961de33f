//! The watts of Ampere's processors, through the xgene_hwmon driver.

use sjoule_energy::{Coverage, Fault, Part};

use super::{Hwmon, Input, labelled};
use crate::meter::{Hardware, Opened};
use crate::sysfs;

/// Each socket is a chip, and its power is that of its cores plus that of the rest of the processor.
pub fn open(hardware: &Hardware) -> Opened {
    let mut inputs = Vec::new();
    for (socket, chip) in sysfs::hwmon_chips(&hardware.root, "apm_xgene").iter().enumerate() {
        let rails = labelled(chip, "power")
            .into_iter()
            .filter(|(label, _)| ["CPU power", "IO power"].contains(&&**label));
        inputs.extend(
            rails.map(|(label, file)| Input::new(format!("socket{socket} {label}"), Part::Cpu, file)),
        );
    }
    Hwmon::new(Coverage::Processors, inputs)
        .ok_or_else(|| Fault::absent("hwmon has no apm_xgene, which is for Ampere processors"))?
        .unless_rapl_is_better(hardware)
}
