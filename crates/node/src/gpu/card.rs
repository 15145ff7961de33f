//! A GPU that the kernel's own drivers show in sysfs: AMD's or Intel's.

use std::path::{Path, PathBuf};

use sjoule_energy::GpuDevice;

use super::pci;
use crate::sysfs;

#[derive(Clone, Debug)]
pub struct Card {
    /// The name of its meter, such as `amdgpu0`.
    pub name: String,
    /// Its PCI address, or its name where that is unknown.
    pub key: String,
    /// The folder of its PCI device.
    pub device: PathBuf,
    /// Its hwmon folder, once the driver has brought it up.
    pub chip: Option<PathBuf>,
}

impl Card {
    /// The cards of a maker, or none until one of `drivers` has brought up at least one. This touches no GPU.
    ///
    /// They are numbered by their place on the bus, so a card that comes up late renames no other.
    pub(super) fn list(root: &Path, vendor: u32, drivers: &[&str], prefix: &str) -> Vec<Self> {
        let chips: Vec<_> = drivers.iter().flat_map(|driver| sysfs::hwmon_chips(root, driver)).collect();
        if chips.is_empty() {
            return Vec::new();
        }
        let on_bus = pci::accelerators(root).into_iter().filter(|found| found.vendor == vendor);
        let mut cards: Vec<_> = on_bus.map(|found| (Some(found.address), found.device, None)).collect();
        // Links are resolved, because after a reload of the driver `hwmonN` can be another card's.
        for chip in chips.iter().filter_map(|chip| chip.canonicalize().ok()) {
            let device = chip.join("device");
            let address = pci::link_name(&device).filter(|name| name.contains(':'));
            match cards.iter_mut().find(|(known, ..)| address.is_some() && *known == address) {
                Some((.., place)) => *place = Some(chip),
                None if address.as_ref().is_some_and(|address| pci::is_integrated(vendor, address)) => {}
                None => cards.push((address, device.canonicalize().unwrap_or(device), Some(chip))),
            }
        }
        let card = |(index, (address, device, chip)): (usize, (Option<String>, _, _))| {
            let name = format!("{prefix}{index}");
            Self { key: address.unwrap_or_else(|| name.clone()), name, device, chip }
        };
        cards.into_iter().enumerate().map(card).collect()
    }

    /// Its PCI device id.
    pub fn model(&self) -> Option<u32> {
        pci::id(&self.device, "device")
    }

    /// The N of its /dev/dri/renderDN.
    pub fn render_node(&self) -> Option<GpuDevice> {
        render_node_of(&self.device)
    }

    /// The path of a file in its hwmon folder.
    pub fn chip_file(&self, name: &str) -> PathBuf {
        self.chip.as_ref().map_or_else(|| self.device.join("hwmon").join(name), |chip| chip.join(name))
    }

    /// Looks for its hwmon folder again, which a reload of the driver renames. True if that has changed.
    pub(super) fn find_chip_again(&mut self) -> bool {
        let Some(driver_chips) = self.device.join("hwmon").canonicalize().ok() else { return false };
        if self.chip.as_ref().is_some_and(|chip| chip.exists()) {
            return false;
        }
        let mut chips = sysfs::names(&driver_chips).into_iter().map(|chip| driver_chips.join(chip));
        // i915 also makes a folder for each tile, such as `i915_gt0`.
        let whole =
            chips.find(|chip| sysfs::text(chip.join("name")).is_some_and(|name| !name.contains("_gt")));
        whole.map(|chip| self.chip = Some(chip)).is_some()
    }
}

/// The render node of the PCI device in this folder.
pub fn render_node_of(device: &Path) -> Option<GpuDevice> {
    let nodes = sysfs::names(&device.join("drm"));
    nodes.iter().find_map(|node| node.strip_prefix("renderD")?.parse().ok()).map(GpuDevice)
}
