//! The GPUs that Slurm's `ConstrainDevices` gives to the job of this slurmstepd.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;

use nix::libc;
use nix::unistd::{AccessFlags, access};
use sjoule_energy::GpuDevice;

use super::{cgroup, read};
use crate::gpu::amd::kfd;
use crate::{logging, sysfs};

/// The GPUs that this process may open. `None` if its job's devices are not constrained, or the node has no GPU.
///
/// `access` asks the devices cgroup just as `open` does. Opening could take seconds, to wake the GPU.
pub fn held_gpus(root: &Path) -> Option<Vec<GpuDevice>> {
    let may_open = |path: &Path| access(path, AccessFlags::R_OK | AccessFlags::W_OK).is_ok();
    // The constraint is looked for first. One that came after the files were tried would give the job every GPU.
    let gpus = held(root, is_constrained(root, has_device_filter), may_open)?;
    logging::write(
        log::Level::Debug,
        format_args!(
            "ConstrainDevices gives the job the GPUs {:?}",
            Vec::from_iter(gpus.iter().map(|gpu| gpu.0))
        ),
    );
    Some(gpus)
}

fn held(root: &Path, is_constrained: bool, may_open: impl Fn(&Path) -> bool) -> Option<Vec<GpuDevice>> {
    let (dev, dri) = (root.join("dev"), root.join("dev/dri"));
    let numbered = |folder: &Path, prefix: &'static str| {
        sysfs::names(folder)
            .into_iter()
            .filter_map(move |name| Some((name.strip_prefix(prefix)?.parse().ok()?, name)))
    };
    let nvidia = numbered(&dev, "nvidia").map(|(minor, name)| (GpuDevice(minor), may_open(&dev.join(name))));
    let others = numbered(&dri, "renderD").map(|(minor, name)| {
        // gres.conf may name a GPU's `cardN` and not its `renderDN`.
        let nodes = sysfs::names(&root.join(format!("sys/class/drm/{name}/device/drm")));
        let mut files = nodes.iter().chain([&name]).map(|node| dri.join(node)).filter(|file| file.exists());
        (GpuDevice(minor), files.all(|file| may_open(&file)))
    });
    let (open, closed): (Vec<_>, Vec<_>) = nvidia.chain(others).partition(|&(_, is_open)| is_open);
    if closed.is_empty() && (open.is_empty() || !is_constrained) {
        return None;
    }
    let partitions = kfd::partitions(root);
    let whole = |node| partitions.iter().find(|part| part.render_node == node).map_or(node, |part| part.gpu);
    let mut gpus: Vec<_> = open.into_iter().map(|(node, _)| whole(node)).collect();
    gpus.sort_unstable();
    gpus.dedup();
    Some(gpus)
}

/// Only with `ConstrainDevices` does a job get a devices cgroup under v1, or a filter on its cgroup under v2.
fn is_constrained(root: &Path, has_filter: impl Fn(&Path) -> bool) -> bool {
    let memberships = read(&root.join("proc/self/cgroup")).unwrap_or_default();
    memberships.lines().any(|line| match (line.split(':').nth(1), cgroup::job_path(line)) {
        (Some(""), Some(job)) => has_filter(&root.join("sys/fs/cgroup").join(job)),
        (Some(controllers), Some(_)) => controllers.split(',').any(|name| name == "devices"),
        _ => false,
    })
}

/// Whether an eBPF devices filter is attached to this very cgroup. One above it, such as systemd's, does not count.
#[allow(unsafe_code)]
fn has_device_filter(cgroup: &Path) -> bool {
    const BPF_PROG_QUERY: libc::c_int = 16;
    const BPF_CGROUP_DEVICE: u32 = 6;
    /// The `query` member of `union bpf_attr`. Newer kernels write to fields after `prog_cnt`, whatever
    /// size they are given, so there is room for those.
    #[derive(Default)]
    #[repr(C)]
    struct Query {
        target_fd: u32,
        attach_type: u32,
        query_flags: u32,
        attach_flags: u32,
        prog_ids: u64,
        prog_cnt: u32,
        later_fields: [u32; 25],
    }
    let Ok(folder) = File::open(cgroup) else { return false };
    let mut query =
        Query { target_fd: folder.as_raw_fd() as u32, attach_type: BPF_CGROUP_DEVICE, ..Query::default() };
    // SAFETY: the kernel writes only within the struct, since `prog_ids` is null.
    let status = unsafe { libc::syscall(libc::SYS_bpf, BPF_PROG_QUERY, &raw mut query, size_of::<Query>()) };
    status == 0 && query.prog_cnt > 0
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::fixture::{Device, kfd_node};
    use crate::testing::put;

    fn held_without(root: &Path, denied: &[&str], is_constrained: bool) -> Vec<u8> {
        let may_open = |path: &Path| !denied.iter().any(|name| path.ends_with(name));
        held(root, is_constrained, may_open).into_iter().flatten().map(|gpu| gpu.0).collect()
    }

    #[test]
    fn a_constrained_job_holds_the_gpus_that_it_may_open_also_if_those_are_all() {
        let root = tempfile::tempdir().unwrap();
        ["nvidia0", "nvidia3", "nvidiactl"].iter().for_each(|name| put(&root.path().join("dev"), name, ""));
        Device::amd(root.path(), 0x10, 0x740F, 128);
        Device::intel(root.path(), 0x20, 129);
        assert_eq!(held_without(root.path(), &[], true), [0, 3, 128, 129]);
        assert_eq!(held_without(root.path(), &[], false), [0; 0]);
        // A GPU that is denied shows the constraint by itself.
        assert_eq!(held_without(root.path(), &["nvidia0", "renderD128"], false), [3, 129]);
        assert_eq!(held_without(root.path(), &["card1"], true), [0, 3, 128]);
        assert_eq!(held_gpus(root.path()), None);
        assert_eq!(held(root.path(), true, |_| false), Some(Vec::new()));
        assert_eq!(held(&root.path().join("no-gpus"), true, |_| true), None);
    }

    #[test]
    fn a_job_with_a_partition_of_an_mi300_holds_that_gpu() {
        let root = tempfile::tempdir().unwrap();
        Device::amd(root.path(), 0x10, 0x74A1, 128);
        Device::amd(root.path(), 0x20, 0x74A1, 136);
        put(root.path(), "dev/dri/renderD139", "");
        kfd_node(root.path(), 7, 0x20, 3, 139);
        assert_eq!(held_without(root.path(), &["renderD128", "renderD136"], true), [136]);
    }

    #[test]
    fn the_constraint_is_read_from_the_jobs_own_cgroup() {
        let root = tempfile::tempdir().unwrap();
        let shows = |memberships: &str, filtered: &str| {
            put(root.path(), "proc/self/cgroup", memberships);
            is_constrained(root.path(), |cgroup| cgroup.ends_with(filtered))
        };
        let v2 = "0::/system.slice/slurmstepd.scope/job_7/step_0/slurm";
        assert!(shows(v2, "job_7"));
        assert!(!shows(v2, "slurmstepd.scope"));
        assert!(shows("5:devices:/slurm/uid_0/job_7/step_0\n0::/", "none"));
        assert!(!shows(
            "6:freezer:/slurm/uid_0/job_7/step_0\n5:devices:/system.slice/slurmd.service",
            "none"
        ));
    }
}
