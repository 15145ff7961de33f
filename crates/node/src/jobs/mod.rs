//! What each job uses, as the kernel shows it: by its cgroup, else by its processes.
//!
//! Everything starts from the process id of a slurmstepd, which runs as root. Nothing that a job
//! controls, such as its environment or its CPU affinity, is read.

pub mod caller;
pub mod cgroup;
pub mod devices;
pub mod tree;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use sjoule_energy::{GpuDevice, JobId, JobUse, Ledger};

use self::cgroup::JobCgroup;
use self::tree::Tree;

/// The jobs to survey.
pub struct RunningJobs {
    /// The slurmstepds of each job.
    pub steps: BTreeMap<JobId, Vec<u32>>,
    pub gpu_pids: BTreeMap<GpuDevice, Vec<u32>>,
}

impl RunningJobs {
    pub fn of(ledger: &Ledger, gpu_pids: BTreeMap<GpuDevice, Vec<u32>>) -> Self {
        let mut steps = BTreeMap::<JobId, Vec<u32>>::new();
        for (step, job) in ledger.steps().filter_map(|(step, job)| Some((step, job?))) {
            steps.entry(job).or_default().push(step.pid);
        }
        Self { steps, gpu_pids }
    }
}

pub struct Surveyor {
    /// The folder that holds `proc` and `sys`.
    root: PathBuf,
    /// The job in which slurmd itself runs, if any. Its cgroup would pass for every job's.
    own_job: Option<String>,
    cgroups: BTreeMap<JobId, JobCgroup>,
    tree: Tree,
}

impl Surveyor {
    pub fn new(root: PathBuf) -> Self {
        Self { own_job: None, root, cgroups: BTreeMap::new(), tree: Tree::default() }
    }

    /// What each job has used since the last survey.
    pub fn survey(&mut self, running: &RunningJobs) -> Vec<JobUse> {
        // A job that was requeued to this node has a new cgroup, and the old one is gone.
        self.cgroups.retain(|job, cgroup| running.steps.contains_key(job) && !cgroup.is_gone);
        let mut uses = Vec::with_capacity(running.steps.len());
        let mut by_tree = Vec::new();
        for (&job, steps) in &running.steps {
            // slurmstepd joins its job's cgroup only after the step has begun.
            if !self.cgroups.contains_key(&job) {
                self.own_job = self.own_job.take().or_else(|| cgroup::job_of(&self.root, "self"));
                let path = steps.iter().find_map(|pid| cgroup::job_of(&self.root, pid));
                let path = path.filter(|path| Some(path) != self.own_job.as_ref());
                self.cgroups.extend(path.map(|path| (job, JobCgroup::new(&self.root, path))));
            }
            let (cpus, cpu_time) =
                self.cgroups.get_mut(&job).map_or((None, None), |cgroup| cgroup.survey(&self.root));
            if cpu_time.is_none() {
                by_tree.push((uses.len(), steps));
            }
            uses.push(JobUse { job, cpus, cpu_time, gpus: Vec::new() });
        }

        let by_step =
            self.tree.survey(&self.root, by_tree.iter().flat_map(|(_, steps)| *steps).copied().collect());
        for (index, steps) in by_tree {
            // A slurmstepd that has just ended counts as zero, so that the job's other steps still count.
            let times = steps
                .iter()
                .filter_map(|pid| by_step.as_ref().map(|times| times.get(pid).copied().unwrap_or_default()));
            uses[index].cpu_time = times.reduce(Duration::saturating_add);
        }

        for (&gpu, pids) in &running.gpu_pids {
            for job in pids.iter().filter_map(|&pid| self.job_of(pid, running)) {
                uses.iter_mut()
                    .filter(|usage| usage.job == job && !usage.gpus.contains(&gpu))
                    .for_each(|usage| usage.gpus.push(gpu));
            }
        }
        uses
    }

    fn job_of(&self, pid: u32, running: &RunningJobs) -> Option<JobId> {
        let path = cgroup::job_of(&self.root, pid);
        let by_cgroup = self.cgroups.iter().find(|(_, cgroup)| Some(&cgroup.path) == path.as_ref());
        by_cgroup.map(|(&job, _)| job).or_else(|| {
            let mut ancestors = self.tree.step_of(pid).into_iter().chain(tree::ancestors(&self.root, pid));
            ancestors.find_map(|pid| {
                running.steps.iter().find(|(_, steps)| steps.contains(&pid)).map(|(&job, _)| job)
            })
        })
    }
}

/// Reads a small file of the kernel's with one call.
fn read(path: &std::path::Path) -> Option<String> {
    let mut bytes = [0; 4096];
    let length = std::io::Read::read(&mut std::fs::File::open(path).ok()?, &mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes[..length]).into())
}

#[cfg(test)]
mod tests;
