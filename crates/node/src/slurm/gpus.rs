//! Slurm's own list of this node's GPUs, and which of them a prolog means.
//!
//! A prolog names GPUs by their positions in that list. Their order depends on gres.conf, on the types in slurm.conf
//! and on `AutoDetect`, so slurmd is asked for the list, and no file is read for it.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::sys::stat::makedev;
use sjoule_energy::GpuDevice;
use sjoule_energy::limits::Grant;

use crate::gpu::amd::{self, kfd};
use crate::gpu::render_node_of;
use crate::sysfs;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SlurmGpus {
    pub files: Vec<GpuFile>,
    /// Slurm 20.11 names position N by the number in the name of its Nth file.
    pub uses_file_numbers: bool,
    /// Whether it has shards or MPS, and so can give one GPU to several jobs.
    pub are_shared: bool,
}

/// A device file of the GPU at `position`. One position can have several, and the slices of a GPU all have its file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GpuFile {
    pub position: u32,
    /// The number at the end of its name.
    pub number: u32,
    pub major: u32,
    pub minor: u32,
}

/// Those of Slurm's GPUs that sjoule knows.
#[derive(Debug)]
pub struct GpuMap {
    /// What the prolog calls each position, unless that is the position itself.
    names: Option<Vec<u32>>,
    entries: Vec<Entry>,
}

#[derive(Debug)]
struct Entry {
    position: u32,
    gpu: GpuDevice,
    /// The GPU that has its limit.
    board: GpuDevice,
}

struct DeviceFile {
    id: u64,
    /// The number at the end of its name.
    number: u32,
    gpu: GpuDevice,
}

fn device_files(root: &Path) -> Vec<DeviceFile> {
    let kinds = [("dev", "nvidia"), ("dev/dri", "renderD"), ("dev/dri", "card")];
    let of_kind = |(folder, prefix): (&'static str, &'static str)| {
        sysfs::names(&root.join(folder)).into_iter().filter_map(move |name| {
            let number: u32 = name.strip_prefix(prefix)?.parse().ok()?;
            let gpu = match prefix {
                "card" => render_node_of(&root.join("sys/class/drm").join(&name).join("device"))?,
                _ => GpuDevice(number.try_into().ok()?),
            };
            Some(DeviceFile { id: root.join(folder).join(name).metadata().ok()?.rdev(), number, gpu })
        })
    };
    kinds.into_iter().flat_map(of_kind).collect()
}

fn only<T>(mut items: impl Iterator<Item = T>) -> Option<T> {
    items.next().filter(|_| items.next().is_none())
}

impl GpuMap {
    /// `None` if none of Slurm's files is a GPU's. This touches no GPU.
    pub fn new(root: &Path, slurm: &SlurmGpus) -> Option<Self> {
        (!slurm.files.is_empty()).then_some(())?;
        let (devices, partitions, boards) = (device_files(root), kfd::partitions(root), amd::boards(root));
        let entry = |file: &GpuFile| {
            // The device numbers find a file that gres.conf names through a link. Only in a simulation do several match.
            let id = makedev(file.major.into(), file.minor.into());
            let same = devices.iter().filter(|device| device.id == id);
            let node =
                only(same.clone()).or_else(|| only(same.filter(|device| device.number == file.number)))?.gpu;
            let gpu = partitions.iter().find(|part| part.render_node == node).map_or(node, |part| part.gpu);
            let dies = boards.iter().find(|dies| dies.iter().any(|die| die.render_node() == Some(gpu)));
            let board = dies.and_then(|dies| dies.first()?.render_node()).unwrap_or(gpu);
            Some(Entry { position: file.position, gpu, board })
        };
        let names = slurm.uses_file_numbers.then(|| slurm.files.iter().map(|file| file.number).collect());
        Some(Self { names, entries: slurm.files.iter().filter_map(entry).collect() })
            .filter(|map| !map.entries.is_empty())
    }

    /// The GPUs whose limits apply to `gpus`.
    pub fn boards_of(&self, gpus: &[GpuDevice]) -> Vec<GpuDevice> {
        self.entries.iter().filter(|entry| gpus.contains(&entry.gpu)).map(|entry| entry.board).collect()
    }

    /// What a job has whose prolog names these GPUs. `None` if a name could mean several positions, or none.
    pub fn grant(&self, named: &[u32]) -> Option<Grant> {
        let count = self.entries.iter().map(|entry| entry.position).max()? + 1;
        let position = |&name: &u32| {
            let Some(names) = &self.names else { return Some(name) };
            only((0..count).zip(names).filter(|&(_, &other)| other == name)).map(|(position, _)| position)
        };
        let positions: Vec<_> = named.iter().map(position).collect::<Option<_>>()?;
        let (own, others): (Vec<_>, Vec<_>) =
            self.entries.iter().partition(|entry| positions.contains(&entry.position));
        let sorted = |mut gpus: Vec<GpuDevice>| {
            gpus.sort_unstable();
            gpus.dedup();
            gpus
        };
        let runs_under = sorted(own.iter().map(|entry| entry.board).collect());
        let may_limit = runs_under
            .iter()
            .copied()
            .filter(|&board| others.iter().all(|other| other.board != board))
            .collect();
        Some(Grant {
            gpus: sorted(own.iter().map(|entry| entry.gpu).collect()),
            runs_under,
            may_limit,
            ..Grant::default()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::fixture::{Device, kfd_node, link};
    use crate::testing::put;

    /// Each file is given by its position and number. Returns a job's GPUs, those it runs under, and those it may limit.
    fn grant(root: &Path, files: &[(u32, u32)], is_old: bool, named: &[u32]) -> Option<[Vec<u8>; 3]> {
        let files = files.iter().map(|&(position, number)| GpuFile { position, number, major: 0, minor: 0 });
        let slurm = SlurmGpus { files: files.collect(), uses_file_numbers: is_old, are_shared: false };
        let Grant { gpus, runs_under, may_limit, .. } = GpuMap::new(root, &slurm)?.grant(named)?;
        Some([gpus, runs_under, may_limit].map(|gpus| gpus.iter().map(|gpu| gpu.0).collect()))
    }

    fn nvidia_node() -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        (0..4).for_each(|minor| put(root.path(), &format!("dev/nvidia{minor}"), ""));
        root
    }

    #[test]
    fn a_prolog_names_positions_and_in_the_oldest_slurm_the_numbers_of_files() {
        let (root, files) = (nvidia_node(), [(0, 3), (1, 0), (2, 1)]);
        assert_eq!(grant(root.path(), &files, false, &[0, 2]).unwrap()[0], [1, 3]);
        assert_eq!(grant(root.path(), &files, true, &[0]).unwrap()[2], [0]);
        assert_eq!(grant(root.path(), &files, false, &[]), Some([vec![], vec![], vec![]]));
        assert_eq!(grant(root.path(), &[(0, 0), (1, 0), (2, 1)], true, &[0]), None);
    }

    #[test]
    fn a_file_is_known_by_its_device_numbers_whatever_its_name() {
        let root = nvidia_node();
        link(Path::new("/dev/zero"), &root.path().join("dev/nvidia2"));
        let gpus = |major, minor| {
            let files = vec![GpuFile { position: 0, number: 0, major, minor }];
            Some(GpuMap::new(root.path(), &SlurmGpus { files, ..SlurmGpus::default() })?.grant(&[0])?.gpus)
        };
        assert_eq!([gpus(1, 5), gpus(4, 0)], [Some(vec![GpuDevice(2)]), None]);
    }

    #[test]
    fn only_a_job_with_every_slice_of_a_gpu_may_limit_it() {
        let (root, files) = (nvidia_node(), [(0, 0), (0, 30), (1, 0), (1, 39), (2, 1)]);
        assert_eq!(grant(root.path(), &files, false, &[1, 2]), Some([vec![0, 1], vec![0, 1], vec![1]]));
        assert_eq!(grant(root.path(), &files, false, &[0, 1]), Some([vec![0], vec![0], vec![0]]));
    }

    #[test]
    fn the_dies_of_an_mi250_and_the_partitions_of_an_mi300_have_one_limit() {
        let root = tempfile::tempdir().unwrap();
        for (chip, bus, model, node) in
            [(0, 0x10, 0x740C, 128), (1, 0x11, 0x740C, 129), (2, 0x20, 0x74A1, 130)]
        {
            Device::amd(root.path(), bus, model, node).chip(chip, "amdgpu", &[("power1_input", "1")]);
        }
        kfd_node(root.path(), 7, 0x20, 1, 131);
        put(root.path(), "dev/dri/renderD131", "");
        // The second die is listed by its `card1`.
        let files = [(0, 128), (1, 1), (2, 130), (3, 131)];
        assert_eq!(
            grant(root.path(), &files, false, &[1, 3]),
            Some([vec![129, 130], vec![128, 130], vec![]])
        );
        assert_eq!(grant(root.path(), &files, false, &[0, 1, 2, 3]).unwrap()[2], [128, 130]);
    }
}
