//! The accelerators on the PCI bus. The kernel lists them whether or not a driver has taken them.

use std::path::{Path, PathBuf};

use crate::sysfs;

pub const NVIDIA: u32 = 0x10DE;
pub const AMD: u32 = 0x1002;
pub const INTEL: u32 = 0x8086;

/// Intel's processors keep their own GPU and NPU at these addresses. RAPL covers both.
const INTEL_INTEGRATED: [&str; 2] = ["0000:00:02.0", "0000:00:0b.0"];

pub struct Accelerator {
    pub address: String,
    pub vendor: u32,
    /// Its folder in sysfs.
    pub device: PathBuf,
}

pub fn folder(root: &Path) -> PathBuf {
    root.join("sys/bus/pci/devices")
}

/// In the order of their addresses. A virtual function is a part of another device, and is left out.
pub fn accelerators(root: &Path) -> Vec<Accelerator> {
    let bus = folder(root);
    let accelerator = |address: String| {
        let device = bus.join(&address);
        let class = id(&device, "class").filter(|class| matches!(class >> 16, 0x03 | 0x12))?;
        let vendor = id(&device, "vendor")?;
        // Class 0x12 is for accelerators. 0x03 is for displays, and every BMC has one of those.
        let computes = class >> 16 == 0x12 || class >> 8 == 0x0302 || [NVIDIA, AMD, INTEL].contains(&vendor);
        (computes && !is_integrated(vendor, &address) && !device.join("physfn").exists())
            .then_some(Accelerator { address, vendor, device })
    };
    sysfs::names(&bus).into_iter().filter_map(accelerator).collect()
}

pub fn is_integrated(vendor: u32, address: &str) -> bool {
    vendor == INTEL && INTEL_INTEGRATED.contains(&address)
}

/// A number such as `0x740c`, from a file of a device's folder.
pub fn id(device: &Path, file: &str) -> Option<u32> {
    u32::from_str_radix(sysfs::text(device.join(file))?.strip_prefix("0x")?, 16).ok()
}

/// The last part of the path that the link `path` leads to.
pub fn link_name(path: &Path) -> Option<String> {
    Some(path.canonicalize().ok()?.file_name()?.to_str()?.into())
}
