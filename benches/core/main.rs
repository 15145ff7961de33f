//! The plugin's own costs: a cached get, a round of readings, the estimator, and a round of shares.
#![allow(missing_docs, reason = "criterion's macros make public functions")]

#[allow(unused, reason = "only a get is timed")]
#[path = "../../src/plugin/mod.rs"]
mod plugin;
mod work;

use std::time::Duration;

use criterion::{BenchmarkId, Criterion, SamplingMode, criterion_group, criterion_main};
use tempfile::TempDir;

/// In memory, as sysfs, cgroups and /run are.
fn scratch() -> TempDir {
    tempfile::tempdir_in("/dev/shm").expect("/dev/shm is writable")
}

fn private_kib() -> u64 {
    let totals = std::fs::read_to_string("/proc/self/smaps_rollup").expect("/proc is mounted");
    let kib = |line: &str| line.strip_prefix("Anonymous:")?.trim().strip_suffix(" kB")?.parse().ok();
    totals.lines().find_map(kib).expect("smaps_rollup has a line for anonymous memory")
}

/// It runs first, while the allocator has no spare memory that would hide the sampler's.
fn round(criterion: &mut Criterion) {
    let (root, before) = (scratch(), private_kib());
    let rounds = work::Rounds::start(root.path());
    (0..20).for_each(|_| _ = rounds.time_one());
    println!(
        "The sampler of two sockets and eight GPUs adds {} KiB of private memory.",
        private_kib() - before
    );
    criterion
        .benchmark_group("round")
        .sampling_mode(SamplingMode::Flat)
        .sample_size(50)
        .bench_function("CPU time, two sockets and eight GPUs", |bencher| {
            bencher.iter_custom(|count| (0..count).map(|_| rounds.time_one()).sum())
        });
}

fn cached_get(criterion: &mut Criterion) {
    let root = scratch();
    let [mut slurmd, mut slurmstepd] = work::gets(root.path());
    criterion.bench_function("cached get/slurmd", |bencher| bencher.iter(&mut slurmd));
    criterion.bench_function("cached get/slurmstepd", |bencher| bencher.iter(&mut slurmstepd));
}

fn estimator(criterion: &mut Criterion) {
    println!("The error of restless steps after a node's first ten minutes:\n\n{}", work::restless_days());
    let mut read = work::estimator();
    criterion.bench_function("estimator/one reading", |bencher| bencher.iter(&mut read));
}

fn shares(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("shares");
    group.sampling_mode(SamplingMode::Flat).sample_size(30);
    for jobs in [256, 1024, 2560] {
        let root = scratch();
        let mut round = work::shares(root.path(), jobs);
        // A job's first 64 rounds also read its cpuset. With many jobs, criterion's warm-up has fewer rounds.
        (0..64).for_each(|_| round());
        group.bench_function(BenchmarkId::new("jobs", jobs), |bencher| bencher.iter(&mut round));
    }
    group.bench_function("256 jobs end within a second", |bencher| bencher.iter(|| work::ends(256)));
}

criterion_group! {
    name = benches;
    config = Criterion::default().warm_up_time(Duration::from_secs(1)).measurement_time(Duration::from_secs(3));
    targets = round, cached_get, estimator, shares
}
criterion_main!(benches);
