//! The counters of AMD's processors, through the amd_energy driver.

use std::path::Path;

use sjoule_energy::{Coverage, Part};

use super::{Hwmon, Input, labelled};
use crate::sysfs;

/// The cores lie within the sockets.
pub(super) fn find(root: &Path) -> Option<Hwmon> {
    let chip = sysfs::hwmon_chips(root, "amd_energy").into_iter().next()?;
    let sockets = labelled(&chip, "energy").into_iter().filter(|(label, _)| label.starts_with("Esocket"));
    Hwmon::new(
        Coverage::Processors,
        sockets.map(|(label, file)| Input::new(label, Part::Cpu, file)).collect(),
    )
}
