//! GPUs in a test's own sysfs.

use std::fmt::Display;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use super::pci;
use crate::testing::put;

/// A PCI device, with the kernel's links.
pub struct Device {
    root: PathBuf,
    pub folder: PathBuf,
}

impl Device {
    pub fn add(root: &Path, address: &str, vendor: u32, model: u32, class: u32) -> Self {
        let device = Self { root: root.into(), folder: root.join("sys/devices/pci0000:00").join(address) };
        for (file, id) in [("vendor", vendor), ("device", model), ("class", class)] {
            device.put(file, format_args!("{id:#06x}"));
        }
        link(&device.folder, &pci::folder(root).join(address));
        device
    }

    pub fn amd(root: &Path, bus: u8, model: u32, render_node: u8) -> Self {
        Self::gpu(root, bus, pci::AMD, model, render_node)
    }

    pub fn intel(root: &Path, bus: u8, render_node: u8) -> Self {
        Self::gpu(root, bus, pci::INTEL, 0x0BD5, render_node)
    }

    fn gpu(root: &Path, bus: u8, vendor: u32, model: u32, render_node: u8) -> Self {
        let device = Self::add(root, &format!("0000:{bus:02x}:00.0"), vendor, model, 0x038000);
        for node in [format!("card{}", render_node - 128), format!("renderD{render_node}")] {
            device.put(&format!("drm/{node}/dev"), "");
            link(&device.folder, &root.join("sys/class/drm").join(&node).join("device"));
            put(&root.join("dev/dri"), &node, "");
        }
        device
    }

    pub fn put(&self, file: &str, content: impl Display) {
        put(&self.folder, file, content);
    }

    pub fn driver(&self, name: &str) {
        let driver = self.root.join("sys/bus/pci/drivers").join(name);
        fs::create_dir_all(&driver).unwrap();
        link(&driver, &self.folder.join("driver"));
    }

    /// Makes or changes its folder `hwmon{number}`, and returns that.
    pub fn chip(&self, number: u8, name: &str, files: &[(&str, &str)]) -> PathBuf {
        let chip = self.folder.join(format!("hwmon/hwmon{number}"));
        files.iter().chain([&("name", name)]).for_each(|(file, content)| put(&chip, file, content));
        link(&self.folder, &chip.join("device"));
        link(&chip, &self.root.join(format!("sys/class/hwmon/hwmon{number}")));
        chip
    }
}

/// Adds a node to KFD's topology. A partition has its number in the last bits of its location.
pub fn kfd_node(root: &Path, id: u32, bus: u32, partition: u32, render_node: u8) {
    let node = root.join(format!("sys/class/kfd/kfd/topology/nodes/{id}"));
    put(&node, "gpu_id", id);
    let location = bus << 8 | partition;
    put(
        &node,
        "properties",
        format!("simd_count 304\nlocation_id {location}\ndomain 0\ndrm_render_minor {render_node}"),
    );
}

/// Adds a queue, such as `41/queues/0`, on the GPU with this id. The kernel ends that with no newline.
pub fn kfd_queue(root: &Path, queue: &str, id: u32) {
    let folder = root.join("sys/class/kfd/kfd/proc").join(queue);
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join("gpuid"), id.to_string()).unwrap();
}

pub fn link(target: &Path, link: &Path) {
    fs::create_dir_all(link.parent().unwrap()).unwrap();
    let _ = fs::remove_file(link);
    symlink(target, link).unwrap();
}

/// A `gpu_metrics` of format 1, whose other fields are unfilled.
pub fn metrics_table(revision: u8, offset: usize, counter: u64) -> Vec<u8> {
    let mut table = [&[120, 0, 1, revision][..], &[0xFF; 116]].concat();
    table[offset..offset + 8].copy_from_slice(&counter.to_le_bytes());
    table
}
