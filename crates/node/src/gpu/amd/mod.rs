//! AMD's GPUs, through the files of the amdgpu driver.

mod counter_check;
pub mod kfd;
pub mod metrics;
mod sensor;

use std::path::Path;

pub use sensor::Sensor;

use super::{Card, pci};
use crate::sysfs;

/// PCI device ids. The MI100's energy counter is unreliable.
const MI100: [u32; 3] = [0x7388, 0x738C, 0x738E];
/// The MI250 and MI250X. Each of their two dies is a PCI device, and one of them reports for both.
const MI250: [u32; 2] = [0x7408, 0x740C];
const MI300A: u32 = 0x74A0;

/// All of AMD's GPUs, with APUs and those that the driver has not brought up yet.
pub fn cards(root: &Path) -> Vec<Card> {
    Card::list(root, pci::AMD, &["amdgpu"], "amdgpu")
}

/// The boards that have a meter, each as a list of its dies. The dies of an MI250 follow each other on the bus.
pub fn boards(root: &Path) -> Vec<Vec<Card>> {
    let cards = cards(root).into_iter().filter(|card| !is_apu(card));
    let (mut dies, single): (Vec<_>, Vec<_>) =
        cards.partition(|card| card.model().is_some_and(|model| MI250.contains(&model)));
    dies.sort_by(|a, b| a.key.cmp(&b.key));
    let boards = dies.chunks(2).map(Vec::from).chain(single.into_iter().map(|card| vec![card]));
    boards.filter(|dies| dies.iter().any(Sensor::exists_on)).collect()
}

pub fn is_mi300a(card: &Card) -> bool {
    card.model() == Some(MI300A)
}

/// An APU's figure covers its processor too. Only an APU has a northbridge rail.
pub fn is_apu(card: &Card) -> bool {
    is_mi300a(card) || sysfs::text(card.chip_file("in1_label")).as_deref() == Some("vddnb")
}
