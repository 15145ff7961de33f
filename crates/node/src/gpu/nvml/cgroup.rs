//! Takes the child out of the cgroup of slurmd's service, where it could block a restart of that service.
//!
//! From 25.11.3, slurmd moves into a cgroup below its service's, and enables controllers for it. No process can
//! enter the service's own cgroup after that. systemd makes it anew for a restart, but only if it is empty, and
//! under `KillMode=process` it does not wait for that. A child can take seconds to close the driver, or never
//! finish, and a process that has begun to exit cannot be moved. So the child leaves when it starts.

use std::fs::{self, File};
use std::io::{self, Write};

use nix::sched::{sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

/// Moves this process to the root cgroup, if it is in the cgroup that slurmd has made below its service.
pub fn leave_service() -> io::Result<()> {
    if is_below_service(&fs::read_to_string("/proc/self/cgroup")?) {
        // The move resets the CPUs, and a site may keep slurmd off those of the jobs.
        let this = Pid::from_raw(0);
        let cpus = sched_getaffinity(this);
        File::options().write(true).open("/sys/fs/cgroup/cgroup.procs")?.write_all(b"0")?;
        sched_setaffinity(this, &cpus?)?;
    }
    Ok(())
}

/// A container may lie below a service too, and its limits must go on holding for the child.
fn is_below_service(memberships: &str) -> bool {
    let unified = memberships.lines().find_map(|line| line.strip_prefix("0::/"));
    let names: Vec<_> = unified.unwrap_or_default().split('/').collect();
    let [slices @ .., unit, "slurmd"] = &names[..] else { return false };
    unit.starts_with("slurmd")
        && unit.ends_with(".service")
        && slices.iter().all(|name| name.ends_with(".slice"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_cgroup_of_slurmds_own_service_is_left() {
        assert!(is_below_service("1:freezer:/\n0::/system.slice/slurmd.service/slurmd\n"));
        assert!(is_below_service("0::/system.slice/slurmd-test.service/slurmd"));
        for other in [
            "0::/system.slice/containerd.service/kubepods-pod1.slice:cri-containerd:1f",
            "0::/system.slice/docker.service/slurmd",
            "0::/system.slice/slurmd.service/libpod-payload-1f",
            "0::/machine.slice/systemd-nspawn@n1.service/payload/system.slice/slurmd.service/slurmd",
            "0::/system.slice/slurmd.service",
            "0::/system.slice/slurmstepd.scope/job_7/step_0/user/task_0",
            "0::/user.slice/user-0.slice/user@0.service/app.slice/terminal.scope",
            "0::/",
            "1:cpu:/system.slice/slurmd.service/slurmd",
        ] {
            assert!(!is_below_service(other), "{other}");
        }
    }
}
