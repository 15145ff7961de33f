//! Divides one span of a node's energy among the jobs that ran in it.

use std::time::Duration;

use crate::energy::{Energy, Fraction, GpuDevice};

/// What the node used in a span.
#[derive(Clone, Debug)]
pub struct Amounts {
    pub node: Energy,
    /// What the node without its GPUs would have used if idle.
    pub idle: Energy,
    /// The part of `node` that each GPU used.
    pub gpus: Vec<(Option<GpuDevice>, Energy)>,
}

/// What a job had and did in a span.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tenant {
    /// Its part of the node's CPUs, where the kernel shows that.
    pub cpus: Option<Fraction>,
    /// `None` if it could not be read.
    pub cpu_time: Option<Duration>,
    pub gpus: Vec<GpuDevice>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Share {
    pub energy: Energy,
    /// The part of `energy` that is for each GPU that the job holds, by that GPU's place in the list.
    pub gpus: Vec<(usize, Energy)>,
}

/// Each tenant's share, in their order. No share is negative, and together they are at most the node's energy.
pub fn split(amounts: &Amounts, tenants: &[Tenant]) -> Vec<Share> {
    let node = amounts.node.max(Energy::ZERO);
    let mut shares = vec![Share::default(); tenants.len()];

    // Meters tick at different times, so in a short span the GPUs can read more than the node.
    let all_gpus: Energy = amounts.gpus.iter().map(|&(_, energy)| energy.max(Energy::ZERO)).sum();
    let fit = if all_gpus > node { node.of(all_gpus) } else { Fraction::ONE };
    let (mut left, mut unheld) = (node, Energy::ZERO);
    for (index, &(device, energy)) in amounts.gpus.iter().enumerate() {
        let energy = energy.max(Energy::ZERO) * fit;
        let holds = |tenant: &Tenant| device.is_some_and(|device| tenant.gpus.contains(&device));
        left -= energy;
        if !divide(energy, tenants.iter().map(|tenant| holds(tenant).into()), Some(index), &mut shares) {
            unheld += energy;
        }
    }

    let idle = amounts.idle.max(Energy::ZERO).min(left);
    let (active, mut by_allocation) = (left - idle, idle + unheld);
    let all_known = tenants.iter().all(|tenant| tenant.cpu_time.is_some());
    let weight =
        |tenant: &Tenant| tenant.cpu_time.filter(|_| all_known).map_or(1, |time| time.as_micros() as u64);
    if !divide(active, tenants.iter().map(weight), None, &mut shares) {
        by_allocation += active;
    }

    for (share, fraction) in shares.iter_mut().zip(allocations(tenants)) {
        share.energy += by_allocation * fraction;
    }
    shares
}

/// Adds `energy` to `shares` in proportion to `weights`. False if they are all zero.
fn divide(
    energy: Energy,
    weights: impl Iterator<Item = u64> + Clone,
    gpu: Option<usize>,
    shares: &mut [Share],
) -> bool {
    let total = weights.clone().fold(0, u64::saturating_add);
    for (share, weight) in shares.iter_mut().zip(weights).filter(|&(_, weight)| weight > 0) {
        let part = energy * Fraction::new(weight, total);
        share.energy += part;
        share.gpus.extend(gpu.map(|index| (index, part)));
    }
    total > 0
}

/// Each tenant's part of the CPUs. Oversubscribed ones are scaled down, and those with no known
/// allocation divide what the others leave.
fn allocations(tenants: &[Tenant]) -> impl Iterator<Item = Fraction> {
    let all = Fraction::ONE.billionths();
    let known: u64 = tenants.iter().filter_map(|tenant| tenant.cpus).map(Fraction::billionths).sum();
    let unknown = tenants.iter().filter(|tenant| tenant.cpus.is_none()).count() as u64;
    tenants.iter().map(move |tenant| match tenant.cpus {
        Some(cpus) => Fraction::new(cpus.billionths(), known.max(all)),
        None => Fraction::new(all.saturating_sub(known), all * unknown),
    })
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::option::of;
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{joules, seeded};

    fn tenant(cpus: Option<(u64, u64)>, cpu_seconds: u64, gpus: &[u8]) -> Tenant {
        Tenant {
            cpus: cpus.map(|(held, all)| Fraction::new(held, all)),
            cpu_time: Some(Duration::from_secs(cpu_seconds)),
            gpus: gpus.iter().copied().map(GpuDevice).collect(),
        }
    }

    fn shares(node: u64, idle: u64, gpus: &[u64], tenants: &[Tenant]) -> Vec<u64> {
        let gpus = (0..).zip(gpus).map(|(minor, &used)| (Some(GpuDevice(minor)), joules(used))).collect();
        let amounts = Amounts { node: joules(node), idle: joules(idle), gpus };
        split(&amounts, tenants).into_iter().map(|share| share.energy.whole()).collect()
    }

    #[test]
    fn the_worked_example_of_the_manual_adds_up() {
        let jobs = [tenant(Some((32, 64)), 300, &[0]), tenant(Some((16, 64)), 100, &[])];
        assert_eq!(shares(10_000, 2000, &[3400, 600], &jobs), [7700, 1650]);
    }

    #[test]
    fn seven_slices_of_a_gpu_divide_its_one_figure() {
        assert_eq!(shares(1750, 0, &[1750], &vec![tenant(None, 1, &[0]); 7]), [250; 7]);
    }

    #[test]
    fn jobs_that_use_no_cpu_time_pay_by_allocation() {
        let jobs = [tenant(Some((1, 4)), 0, &[]), tenant(Some((2, 4)), 0, &[])];
        assert_eq!(shares(1000, 200, &[], &jobs), [250, 500]);
    }

    #[test]
    fn jobs_split_equally_where_one_cannot_be_read() {
        let jobs = [tenant(None, 9, &[]), Tenant { cpu_time: None, ..tenant(None, 0, &[]) }];
        assert_eq!(shares(1000, 200, &[], &jobs), [500, 500]);
    }

    fn any_amounts() -> impl Strategy<Value = Amounts> {
        let energy = || (0..1u64 << 40).prop_map(|micro| Energy::from_micro(micro) - joules(1000));
        let gpus = vec((of((0..4u8).prop_map(GpuDevice)), energy()), 0..5);
        (energy(), energy(), gpus).prop_map(|(node, idle, gpus)| Amounts { node, idle, gpus })
    }

    fn tenants() -> impl Strategy<Value = Tenant> {
        (of(0..=64u64), of(prop_oneof![Just(0), 0..1_000_000_000u64]), vec(0..4u8, 0..3)).prop_map(
            |(cpus, micros, gpus)| Tenant {
                cpu_time: micros.map(Duration::from_micros),
                ..tenant(cpus.map(|held| (held, 64)), 0, &gpus)
            },
        )
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn shares_are_not_negative_and_add_up_to_at_most_the_node(amounts in any_amounts(), jobs in vec(tenants(), 0..9)) {
            let shares = split(&amounts, &jobs);
            prop_assert!(shares.iter().all(|share| share.energy >= Energy::ZERO));
            prop_assert!(shares.iter().map(|share| share.energy).sum::<Energy>() <= amounts.node.max(Energy::ZERO));
        }

        #[test]
        fn the_order_of_jobs_does_not_matter(amounts in any_amounts(), mut jobs in vec(tenants(), 1..9), turn in 0..9usize) {
            let mut shares = split(&amounts, &jobs);
            let turn = turn % jobs.len();
            jobs.rotate_left(turn);
            jobs.reverse();
            shares.rotate_left(turn);
            shares.reverse();
            prop_assert_eq!(split(&amounts, &jobs), shares);
        }

        #[test]
        fn an_exclusive_job_gets_everything(amounts in any_amounts(), job in tenants(), confined: bool) {
            let job = Tenant { cpus: confined.then_some(Fraction::ONE), ..job };
            prop_assert_eq!(split(&amounts, &[job])[0].energy, amounts.node.max(Energy::ZERO));
        }
    }
}
