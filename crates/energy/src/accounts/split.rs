//! Divides the node's energy among the jobs that run together.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::{Energy, Fraction, GpuDevice};

/// What the node used in a span.
#[derive(Clone, Debug)]
pub struct Amounts {
    pub node: Energy,
    /// What the node without its GPUs would have used if idle.
    pub idle: Energy,
    /// The part of `node` that each GPU used.
    pub gpus: Vec<(Option<GpuDevice>, Energy)>,
}

/// What a job had and did in an interval.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobActivity {
    /// Its part of the node's CPUs, where the kernel shows that.
    pub cpus: Option<Fraction>,
    /// `None` if it could not be read.
    pub cpu_time: Option<Duration>,
    pub gpus: Vec<GpuDevice>,
}

/// A job in one interval of a shared node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobInterval {
    pub activity: JobActivity,
    /// Its part of the node, where no survey covers the interval.
    pub assumed: Option<Fraction>,
}

/// Each job's part of each kind of energy. It holds for any span in which these jobs run, so one job's share of a
/// span can be found without looking at the others.
#[derive(Clone, Debug, Default)]
pub struct Split {
    jobs: Vec<JobParts>,
    /// How many jobs hold each GPU.
    holders: BTreeMap<GpuDevice, u64>,
    has_cpu_time: bool,
}

#[derive(Clone, Debug)]
struct JobParts {
    of_cpu_time: Fraction,
    of_cpus: Fraction,
    /// If set, the job pays this part of the whole node, and the other fields are not used.
    assumed: Option<Fraction>,
    gpus: Vec<GpuDevice>,
}

/// A span's energy, sorted by how it is divided.
#[derive(Clone, Debug)]
pub struct Pools {
    node: Energy,
    by_cpu_time: Energy,
    by_cpus: Energy,
    /// For each GPU that some job holds: its place in the list of GPUs, and what each of its holders pays.
    held: Vec<(usize, GpuDevice, Energy)>,
}

impl Split {
    /// The jobs keep their order, and are known by their index from here on.
    pub fn new(jobs: Vec<JobInterval>) -> Self {
        let (one, count) = (Fraction::ONE.billionths(), jobs.len() as u64);
        let all_known = jobs.iter().all(|job| job.activity.cpu_time.is_some());
        let cpu_time = |job: &JobInterval| {
            job.activity.cpu_time.filter(|_| all_known).map_or(1, |time| time.as_micros() as u64)
        };
        let all_cpu_time = jobs.iter().map(cpu_time).fold(0, u64::saturating_add);

        // Oversubscribed CPUs are scaled down, and the jobs with no known allocation divide what the others leave.
        let allocated: u64 = jobs.iter().filter_map(|job| job.activity.cpus).map(Fraction::billionths).sum();
        let unknown = jobs.iter().filter(|job| job.activity.cpus.is_none()).count() as u64;
        let of_the_rest = Fraction::new(one.saturating_sub(allocated), one * unknown);

        let equal = Fraction::new(1, count);
        let assumed = |job: &JobInterval| job.assumed.unwrap_or(equal).billionths();
        let is_assumed = jobs.iter().any(|job| job.assumed.is_some());
        let all_assumed = is_assumed.then(|| jobs.iter().map(assumed).sum::<u64>().max(one));

        let mut holders = BTreeMap::new();
        let parts = jobs.into_iter().map(|mut job| {
            job.activity.gpus.sort_unstable();
            job.activity.gpus.dedup();
            job.activity.gpus.iter().for_each(|&gpu| *holders.entry(gpu).or_default() += 1);
            let scaled = |cpus: Fraction| Fraction::new(cpus.billionths(), allocated.max(one));
            JobParts {
                of_cpu_time: Fraction::new(cpu_time(&job), all_cpu_time),
                of_cpus: job.activity.cpus.map_or(of_the_rest, scaled),
                assumed: all_assumed.map(|all| Fraction::new(assumed(&job), all)),
                gpus: job.activity.gpus,
            }
        });
        Self { jobs: parts.collect(), holders, has_cpu_time: all_cpu_time > 0 }
    }

    pub fn pools(&self, amounts: &Amounts) -> Pools {
        let node = amounts.node.max(Energy::ZERO);
        // Meters tick at different times, so in a short span the GPUs can read more than the node.
        let all_gpus: Energy = amounts.gpus.iter().map(|&(_, energy)| energy.max(Energy::ZERO)).sum();
        let fit = if all_gpus > node { node.of(all_gpus) } else { Fraction::ONE };
        let (mut without_gpus, mut unheld, mut held) = (node, Energy::ZERO, Vec::new());
        for (place, &(device, energy)) in amounts.gpus.iter().enumerate() {
            let energy = energy.max(Energy::ZERO) * fit;
            without_gpus -= energy;
            match device.and_then(|device| self.holders.get_key_value(&device)) {
                Some((&device, &holders)) => held.push((place, device, energy * Fraction::new(1, holders))),
                None => unheld += energy,
            }
        }
        let active = without_gpus - amounts.idle.max(Energy::ZERO).min(without_gpus);
        let by_cpu_time = if self.has_cpu_time { active } else { Energy::ZERO };
        Pools { node, by_cpu_time, by_cpus: without_gpus - by_cpu_time + unheld, held }
    }

    /// The share of the job at `index`. No share is negative, and together they are at most the node's energy.
    pub fn share(&self, pools: &Pools, index: usize) -> Energy {
        let job = &self.jobs[index];
        if let Some(part) = job.assumed {
            return pools.node * part;
        }
        let gpus: Energy = self.gpu_shares(pools, index).map(|(_, energy)| energy).sum();
        gpus + pools.by_cpu_time * job.of_cpu_time + pools.by_cpus * job.of_cpus
    }

    /// What that job pays for each GPU that it holds, by the GPU's place in the list.
    pub fn gpu_shares(&self, pools: &Pools, index: usize) -> impl Iterator<Item = (usize, Energy)> {
        let own = pools.held.iter().filter(move |(_, device, _)| self.jobs[index].gpus.contains(device));
        own.map(|&(place, _, energy)| (place, energy))
    }
}

impl Pools {
    /// The places of the GPUs that some job holds.
    pub fn held_gpus(&self) -> impl Iterator<Item = usize> {
        self.held.iter().map(|&(place, ..)| place)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::option::of;
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{joules, seeded};

    fn activity(cpus: Option<(u64, u64)>, cpu_seconds: u64, gpus: &[u8]) -> JobActivity {
        JobActivity {
            cpus: cpus.map(|(held, all)| Fraction::new(held, all)),
            cpu_time: Some(Duration::from_secs(cpu_seconds)),
            gpus: gpus.iter().copied().map(GpuDevice).collect(),
        }
    }

    fn split(amounts: &Amounts, activities: &[JobActivity]) -> Vec<Energy> {
        let split = Split::new(
            activities.iter().cloned().map(|activity| JobInterval { activity, assumed: None }).collect(),
        );
        let pools = split.pools(amounts);
        (0..activities.len()).map(|index| split.share(&pools, index)).collect()
    }

    fn shares(node: u64, idle: u64, gpus: &[u64], activities: &[JobActivity]) -> Vec<u64> {
        let gpus = (0..).zip(gpus).map(|(minor, &used)| (Some(GpuDevice(minor)), joules(used))).collect();
        let amounts = Amounts { node: joules(node), idle: joules(idle), gpus };
        split(&amounts, activities).into_iter().map(Energy::whole).collect()
    }

    #[test]
    fn the_worked_example_of_the_manual_adds_up() {
        let jobs = [activity(Some((32, 64)), 300, &[0]), activity(Some((16, 64)), 100, &[])];
        assert_eq!(shares(10_000, 2000, &[3400, 600], &jobs), [7700, 1650]);
    }

    #[test]
    fn seven_slices_of_a_gpu_divide_its_one_figure() {
        assert_eq!(shares(1750, 0, &[1750], &vec![activity(None, 1, &[0]); 7]), [250; 7]);
    }

    #[test]
    fn jobs_that_use_no_cpu_time_pay_by_allocation() {
        let jobs = [activity(Some((1, 4)), 0, &[]), activity(Some((2, 4)), 0, &[])];
        assert_eq!(shares(1000, 200, &[], &jobs), [250, 500]);
    }

    #[test]
    fn jobs_split_equally_where_one_cannot_be_read() {
        let jobs = [activity(None, 9, &[]), JobActivity { cpu_time: None, ..activity(None, 0, &[]) }];
        assert_eq!(shares(1000, 200, &[], &jobs), [500, 500]);
    }

    fn any_amounts() -> impl Strategy<Value = Amounts> {
        let energy = || (0..1u64 << 40).prop_map(|micro| Energy::from_micro(micro) - joules(1000));
        let gpus = vec((of((0..4u8).prop_map(GpuDevice)), energy()), 0..5);
        (energy(), energy(), gpus).prop_map(|(node, idle, gpus)| Amounts { node, idle, gpus })
    }

    fn activities() -> impl Strategy<Value = JobActivity> {
        (of(0..=64u64), of(prop_oneof![Just(0), 0..1_000_000_000u64]), vec(0..4u8, 0..3)).prop_map(
            |(cpus, micros, gpus)| JobActivity {
                cpu_time: micros.map(Duration::from_micros),
                ..activity(cpus.map(|held| (held, 64)), 0, &gpus)
            },
        )
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn shares_are_not_negative_and_add_up_to_at_most_the_node(amounts in any_amounts(), jobs in vec(activities(), 0..9)) {
            let shares = split(&amounts, &jobs);
            prop_assert!(shares.iter().all(|&share| share >= Energy::ZERO));
            prop_assert!(shares.into_iter().sum::<Energy>() <= amounts.node.max(Energy::ZERO));
        }

        #[test]
        fn the_order_of_jobs_does_not_matter(amounts in any_amounts(), mut jobs in vec(activities(), 1..9), turn in 0..9usize) {
            let mut shares = split(&amounts, &jobs);
            let turn = turn % jobs.len();
            jobs.rotate_left(turn);
            jobs.reverse();
            shares.rotate_left(turn);
            shares.reverse();
            prop_assert_eq!(split(&amounts, &jobs), shares);
        }

        #[test]
        fn an_exclusive_job_gets_everything(amounts in any_amounts(), job in activities(), confined: bool) {
            let job = JobActivity { cpus: confined.then_some(Fraction::ONE), ..job };
            prop_assert_eq!(split(&amounts, &[job])[0], amounts.node.max(Energy::ZERO));
        }
    }
}
