//! What KFD, the compute part of amdgpu, shows: its processes, and the partitions of each GPU.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use sjoule_energy::GpuDevice;

use crate::gpu::card::render_node_of;
use crate::gpu::process_list::Pids;
use crate::gpu::{ProcessList, pci};
use crate::sysfs;

const KFD: &str = "sys/class/kfd/kfd";

/// A whole GPU, or a part of an MI300 that has a render node of its own.
pub struct Partition {
    id: u64,
    pub render_node: GpuDevice,
    /// The render node by which the whole GPU, and so its meter, is known.
    pub gpu: GpuDevice,
}

/// The partitions that this process may open. The kernel hides the others.
pub fn partitions(root: &Path) -> Vec<Partition> {
    let nodes = root.join(KFD).join("topology/nodes");
    let partition = |node: PathBuf| {
        let id = sysfs::number(node.join("gpu_id")).filter(|&id| id != 0)?;
        let properties = sysfs::text(node.join("properties"))?;
        let property = |name| -> Option<u32> {
            properties.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
        };
        let render_node = GpuDevice(property("drm_render_minor")?.try_into().ok()?);
        // The location is the bus, the device and the function. For a partition, the function is its number.
        let address = property("domain").zip(property("location_id")).map(|(domain, location)| {
            format!("{domain:04x}:{:02x}:{:02x}.0", location >> 8 & 0xFF, location >> 3 & 0x1F)
        });
        let whole = address.and_then(|address| render_node_of(&pci::folder(root).join(address)));
        Some(Partition { id, render_node, gpu: whole.unwrap_or(render_node) })
    };
    sysfs::names(&nodes).into_iter().filter_map(|node| partition(nodes.join(node))).collect()
}

/// A process uses the GPUs on which it has a queue. Its open files do not tell, because it opens every GPU that it may.
pub fn processes(root: &Path) -> ProcessList {
    let (root, mut gpus) = (root.to_owned(), BTreeMap::new());
    ProcessList::new(move || {
        let (folder, mut found) = (root.join(KFD).join("proc"), Pids::new());
        let mut queues_seen = Vec::new();
        for pid in sysfs::names(&folder).iter().filter_map(|name| name.parse::<u32>().ok()) {
            let queues = folder.join(format!("{pid}/queues"));
            let ids = sysfs::names(&queues)
                .into_iter()
                .filter_map(|queue| sysfs::number(queues.join(queue).join("gpuid")));
            queues_seen.extend(ids.map(|id| (pid, id)));
        }
        if queues_seen.iter().any(|(_, id)| !gpus.contains_key(id)) {
            gpus = partitions(&root).into_iter().map(|partition| (partition.id, partition.gpu)).collect();
        }
        for (pid, gpu) in queues_seen.into_iter().filter_map(|(pid, id)| Some((pid, *gpus.get(&id)?))) {
            found.entry(gpu).or_default().insert(pid);
        }
        found
    })
}
