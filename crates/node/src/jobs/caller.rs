//! The job of a process that has connected to the sampler.

use std::path::Path;

use sjoule_energy::{JobId, Moment, StepId};

use super::{cgroup, read, tree};

/// The process and the effective user at the other end of a socket, as the kernel gave them when it connected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Caller {
    pub pid: u32,
    pub uid: u32,
}

impl Caller {
    /// The job of the slurmstepd in `steps` that it descends from, or whose cgroup it has. `root` holds `proc`.
    pub fn job(self, root: &Path, steps: &[(StepId, JobId)]) -> Option<JobId> {
        // The id of a slurmstepd that has just ended may be another process's by now.
        let is_alive = |(step, _): &&(StepId, JobId)| tree::has_run_since(root, step.pid, step.began);
        let by_parents = tree::ancestors(root, self.pid)
            .find_map(|pid| steps.iter().filter(|(step, _)| step.pid == pid).find(is_alive));
        let by_cgroup = || {
            // If slurmd itself runs in a job, that cgroup would pass for every job's.
            let path = cgroup::job_of(root, self.pid)
                .filter(|path| cgroup::job_of(root, "self").as_ref() != Some(path))?;
            steps
                .iter()
                .filter(|(step, _)| cgroup::job_of(root, step.pid).as_ref() == Some(&path))
                .find(is_alive)
        };
        // So may the caller's own id, if it has passed the socket on and ended.
        by_parents.or_else(by_cgroup).filter(|_| self.is_its_user(root)).map(|&(_, job)| job)
    }

    /// Whether it descends from a slurmstepd that began after `since`. Any process can take that name.
    pub fn has_new_step(self, root: &Path, since: Moment) -> bool {
        tree::ancestors(root, self.pid).any(|pid| {
            read(&root.join(format!("proc/{pid}/comm"))).is_some_and(|name| name == "slurmstepd\n")
                && !tree::has_run_since(root, pid, since)
        })
    }

    fn is_its_user(self, root: &Path) -> bool {
        let status = read(&root.join(format!("proc/{}/status", self.pid))).unwrap_or_default();
        let uids = status.lines().find_map(|line| line.strip_prefix("Uid:"));
        uids.and_then(|uids| uids.split_whitespace().nth(1)?.parse().ok()) == Some(self.uid)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::testing::put;

    /// A process that started at tick `started`, in the cgroup of `job` unless that is 0.
    fn add(root: &Path, pid: u32, parent: u32, started: u64, uid: u32, job: JobId) {
        put(
            root,
            &format!("proc/{pid}/stat"),
            format!("{pid} (a) S {parent}{} {started} 0", " 0".repeat(17)),
        );
        put(root, &format!("proc/{pid}/status"), format!("Name:\ta\nUid:\t{uid}\t{uid}\t{uid}\t{uid}\n"));
        let cgroup = if job == 0 { "user.slice".into() } else { format!("slurm/job_{job}/step_0/user") };
        put(root, &format!("proc/{pid}/cgroup"), format!("0::/{cgroup}\n"));
    }

    #[test]
    fn a_caller_has_the_job_of_its_slurmstepd_or_its_cgroup_and_no_other() {
        let root = tempfile::tempdir().unwrap();
        let (root, began) = (root.path(), Moment::BOOT + Duration::from_secs(1));
        let steps = [(10, 7), (20, 8), (30, 9)].map(|(pid, job)| (StepId { pid, began }, job));
        let job = |pid, uid| Caller { pid, uid }.job(root, &steps);
        add(root, 10, 1, 90, 0, 0);
        add(root, 11, 10, 200, 500, 0);
        add(root, 12, 11, 300, 500, 0);
        assert_eq!(job(12, 500), Some(7));
        put(root, "proc/10/comm", "slurmstepd");
        assert_eq!(
            [Moment::BOOT, began].map(|since| Caller { pid: 12, uid: 500 }.has_new_step(root, since)),
            [true, false]
        );
        // A daemon has left its parents, and is still in its job's cgroup.
        add(root, 20, 1, 90, 0, 8);
        add(root, 21, 1, 200, 501, 8);
        assert_eq!(job(21, 501), Some(8));
        add(root, 40, 1, 200, 500, 0);
        assert_eq!([job(40, 500), job(99, 500)], [None; 2]);
        // The ids of the caller, of its parent and of a slurmstepd have passed to other processes.
        assert_eq!(job(12, 501), None);
        add(root, 41, 12, 250, 501, 0);
        assert_eq!(job(41, 501), None);
        add(root, 30, 1, 400, 501, 0);
        assert_eq!(job(30, 501), None);
    }
}
