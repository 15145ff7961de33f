use std::path::Path;

use sjoule_energy::Fraction;
use tempfile::tempdir;

use super::*;
use crate::testing::put;

/// Jobs 1 and 2, whose slurmstepds are processes 10 and 20.
fn running(gpu_pids: &[u32]) -> RunningJobs {
    RunningJobs {
        steps: [(1, vec![10]), (2, vec![20])].into(),
        gpu_pids: [(GpuDevice(3), gpu_pids.into())].into(),
    }
}

fn process(root: &Path, pid: u32, parent: u32, own_ticks: u64, children_ticks: u64) {
    let stat = format!(
        "{pid} (a) R 1 (b) S {parent} 0 0 0 0 0 0 0 0 0 {own_ticks} 0 0 {children_ticks} 20 0 1 0 {pid}00 0"
    );
    put(root, &format!("proc/{pid}/stat"), stat);
}

fn milliseconds(uses: &[JobUse]) -> Vec<Option<u128>> {
    uses.iter().map(|usage| usage.cpu_time.map(|time| time.as_millis())).collect()
}

#[test]
fn cgroup_v2_gives_cpu_time_allocation_and_the_owner_of_a_process() {
    let root = tempdir().unwrap();
    let (root, scope) = (root.path(), "system.slice/slurmstepd.scope");
    put(root, "sys/devices/system/cpu/online", "0-15");
    put(root, "proc/77/cgroup", format!("0::/{scope}/sFNA2K/step_0/user/task_0"));
    let mut surveyor = Surveyor::new(root.into());
    let mut survey = |seconds: u64| {
        for (pid, job, cpus) in [(10, "job_1", "0-3,8-11"), (20, "sFNA2K", "")] {
            put(root, &format!("proc/{pid}/cgroup"), format!("0::/{scope}/{job}/step_0/slurm"));
            put(
                root,
                &format!("sys/fs/cgroup/{scope}/{job}/cpu.stat"),
                format!("usage_usec {}\nuser_usec 1", seconds * pid * 100_000),
            );
            put(root, &format!("sys/fs/cgroup/{scope}/{job}/cpuset.cpus"), cpus);
        }
        surveyor.survey(&running(&[77]))
    };
    survey(5);
    let uses = survey(6);
    assert_eq!(milliseconds(&uses), [Some(1000), Some(2000)]);
    assert_eq!((uses[0].cpus, uses[1].cpus), (Some(Fraction::new(1, 2)), None));
    assert_eq!((&uses[0].gpus[..], &uses[1].gpus[..]), (&[][..], &[GpuDevice(3)][..]));
}

#[test]
fn an_allocation_that_slurm_sets_late_is_seen_at_once_and_so_is_the_next_runs() {
    let root = tempdir().unwrap();
    let (root, mut surveyor) = (root.path(), Surveyor::new(root.path().into()));
    put(root, "sys/devices/system/cpu/online", "0-3");
    for (folder, cpus, count) in [("first", "0-1", 2), ("second", "3", 1)] {
        let put_own = |file, text| put(root, &format!("sys/fs/cgroup/{folder}/{file}"), text);
        put(root, "proc/10/cgroup", format!("0::/{folder}/step_0/slurm"));
        put_own("cpu.stat", "usage_usec 1");
        put_own("cpuset.cpus", "");
        assert!((0..10).map(|_| surveyor.survey(&running(&[]))).skip(1).all(|uses| uses[0].cpus.is_none()));
        put_own("cpuset.cpus", cpus);
        assert_eq!(surveyor.survey(&running(&[]))[0].cpus, Some(Fraction::new(count, 4)));
        // The kernel fails a read from a removed cgroup. A removed fixture file could still be read.
        put_own("cpu.stat", "");
    }
}

#[test]
fn cgroup_v1_falls_back_to_processes_where_it_has_no_cpu_accounting() {
    let root = tempdir().unwrap();
    let root = root.path();
    put(root, "sys/devices/system/cpu/online", "0-7");
    let mut surveyor = Surveyor::new(root.into());
    let mut survey = |seconds: u64| {
        for (pid, job) in [(10, "slurm/uid_5/job_1"), (20, "slurm/uid_5/job_2")] {
            put(
                root,
                &format!("proc/{pid}/cgroup"),
                format!("4:cpu,cpuacct:/system.slice\n3:freezer:/{job}\n0::/"),
            );
            put(root, &format!("sys/fs/cgroup/cpuset/{job}/cpuset.cpus"), "2-3");
            process(root, pid, 1, 0, 30 * seconds);
        }
        put(root, "sys/fs/cgroup/cpu,cpuacct/slurm/uid_5/job_1/cpuacct.usage", seconds * 700_000_000);
        surveyor.survey(&running(&[]))
    };
    survey(5);
    let uses = survey(6);
    assert_eq!(milliseconds(&uses), [Some(700), Some(300)]);
    assert!(uses.iter().all(|usage| usage.cpus == Some(Fraction::new(1, 4))));
}

#[test]
fn without_cgroups_short_lived_children_and_daemons_count() {
    let root = tempdir().unwrap();
    let root = root.path();
    let mut surveyor = Surveyor::new(root.into());
    let mut survey = |processes: &[(u32, u32, u64, u64)]| {
        let _ = std::fs::remove_dir_all(root.join("proc"));
        processes.iter().for_each(|&(pid, parent, own, children)| process(root, pid, parent, own, children));
        surveyor.survey(&running(&[22]))
    };
    survey(&[
        (1, 0, 0, 0),
        (10, 1, 0, 0),
        (11, 10, 0, 0),
        (12, 11, 50, 0),
        (20, 1, 0, 0),
        (21, 20, 0, 0),
        (22, 21, 40, 0),
    ]);
    // 12 ends at 60 ticks, children that were never seen used 200, and 22 leaves its parent.
    let uses = survey(&[
        (1, 0, 0, 0),
        (10, 1, 9, 0),
        (11, 10, 0, 260),
        (20, 1, 0, 0),
        (21, 20, 0, 0),
        (22, 1, 140, 0),
    ]);
    assert_eq!((milliseconds(&uses), &uses[1].gpus[..]), (vec![Some(2100), Some(1000)], &[GpuDevice(3)][..]));
    // When the daemon ends, its time goes to init, and must not be taken from the job.
    let uses = survey(&[(1, 0, 0, 140), (10, 1, 9, 0), (11, 10, 0, 260), (20, 1, 0, 0), (21, 20, 7, 0)]);
    assert_eq!(milliseconds(&uses), [Some(0), Some(70)]);
}

#[test]
fn use_that_cannot_be_read_is_unknown_and_not_zero() {
    let root = tempdir().unwrap();
    assert_eq!(milliseconds(&Surveyor::new(root.path().into()).survey(&running(&[]))), [None, None]);
}

#[test]
fn a_slurmd_that_itself_runs_in_a_job_does_not_take_that_for_its_jobs() {
    let root = tempdir().unwrap();
    for pid in ["self", "10", "20"] {
        put(root.path(), &format!("proc/{pid}/cgroup"), "0::/job_9/step_0/user");
    }
    let mut surveyor = Surveyor::new(root.path().into());
    surveyor.survey(&running(&[]));
    assert!(surveyor.cgroups.is_empty());
}
