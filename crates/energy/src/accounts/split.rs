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

/// Sums over the jobs that run together. With them, one job's share is found without looking at the others.
#[derive(Clone, Debug, Default)]
pub struct Split {
    jobs: i64,
    cpu_micros: Sum,
    /// In billionths, as is `assumed`.
    cpus: Sum,
    assumed: Sum,
    /// How many jobs hold each GPU.
    holders: BTreeMap<GpuDevice, i64>,
}

/// The sum of a figure over the jobs that have it, and the number of those that do not.
#[derive(Clone, Copy, Debug, Default)]
struct Sum {
    known: i128,
    unknown: i64,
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

impl Sum {
    fn add(&mut self, figure: Option<u64>, sign: i64) {
        self.known += i128::from(figure.unwrap_or(0)) * i128::from(sign);
        self.unknown += i64::from(figure.is_none()) * sign;
    }

    fn known(self) -> u64 {
        self.known.try_into().unwrap_or(u64::MAX)
    }
}

impl Split {
    /// Adds a job if `sign` is 1, and removes it again if it is -1. The job must list no GPU twice.
    pub fn count(&mut self, JobInterval { activity, assumed }: &JobInterval, sign: i64) {
        self.jobs += sign;
        self.cpu_micros.add(activity.cpu_time.map(|time| time.as_micros() as u64), sign);
        self.cpus.add(activity.cpus.map(Fraction::billionths), sign);
        self.assumed.add(assumed.map(Fraction::billionths), sign);
        activity.gpus.iter().for_each(|&gpu| *self.holders.entry(gpu).or_default() += sign);
    }

    pub fn is_empty(&self) -> bool {
        self.jobs == 0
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
                Some((&device, &holders @ 1..)) => {
                    held.push((place, device, energy * Fraction::new(1, holders as u64)))
                }
                _ => unheld += energy,
            }
        }
        let active = without_gpus - amounts.idle.max(Energy::ZERO).min(without_gpus);
        let has_cpu_time = self.cpu_micros.known > 0 || self.cpu_micros.unknown > 0;
        let by_cpu_time = if has_cpu_time { active } else { Energy::ZERO };
        Pools { node, by_cpu_time, by_cpus: without_gpus - by_cpu_time + unheld, held }
    }

    /// The share of a job that was counted. No share is negative, and together they are at most the node's energy.
    pub fn share(&self, pools: &Pools, JobInterval { activity, assumed }: &JobInterval) -> Energy {
        let (one, equal) = (Fraction::ONE.billionths(), || Fraction::new(1, self.jobs as u64));
        if self.assumed.unknown < self.jobs {
            let all = self.assumed.known() + self.assumed.unknown as u64 * equal().billionths();
            return pools.node * Fraction::new(assumed.unwrap_or_else(equal).billionths(), all.max(one));
        }
        let cpu_time = activity.cpu_time.filter(|_| self.cpu_micros.unknown == 0);
        let of_cpu_time = cpu_time
            .map_or_else(equal, |time| Fraction::new(time.as_micros() as u64, self.cpu_micros.known()));
        // Oversubscribed CPUs are scaled down, and the jobs with no known allocation divide what the others leave.
        let of_cpus = match activity.cpus {
            Some(cpus) => Fraction::new(cpus.billionths(), self.cpus.known().max(one)),
            None => Fraction::new(one.saturating_sub(self.cpus.known()), one * self.cpus.unknown as u64),
        };
        let gpus: Energy = pools.gpu_shares(&activity.gpus).map(|(_, energy)| energy).sum();
        gpus + pools.by_cpu_time * of_cpu_time + pools.by_cpus * of_cpus
    }
}

impl Pools {
    /// What a job pays for each of the `gpus` that it holds, by the GPU's place in the list.
    pub fn gpu_shares(&self, gpus: &[GpuDevice]) -> impl Iterator<Item = (usize, Energy)> {
        let own = self.held.iter().filter(|(_, device, _)| gpus.contains(device));
        own.map(|&(place, _, energy)| (place, energy))
    }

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
    use proptest::sample::subsequence;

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
        let job = |activity: &JobActivity| JobInterval { activity: activity.clone(), assumed: None };
        let (jobs, mut split) = (Vec::from_iter(activities.iter().map(job)), Split::default());
        // A job that has come and gone must leave no trace.
        let gone = job(&JobActivity { cpu_time: None, ..activity(None, 0, &[0, 1]) });
        split.count(&gone, 1);
        jobs.iter().for_each(|job| split.count(job, 1));
        split.count(&gone, -1);
        let pools = split.pools(amounts);
        jobs.iter().map(|job| split.share(&pools, job)).collect()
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
        (of(0..=64u64), of(prop_oneof![Just(0), 0..1_000_000_000u64]), subsequence(vec![0, 1, 2, 3], 0..3))
            .prop_map(|(cpus, micros, gpus)| JobActivity {
                cpu_time: micros.map(Duration::from_micros),
                ..activity(cpus.map(|held| (held, 64)), 0, &gpus)
            })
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
