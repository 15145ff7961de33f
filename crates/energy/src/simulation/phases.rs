//! A phase must be as exact as a step of the same length.

use proptest::collection::vec;
use proptest::prelude::*;

use super::*;

/// The largest relative error of these works, one right after the other: as steps of one job, or as its phases.
fn worst_error(mut world: World, works: &[(f64, Work)], as_phases: bool) -> f64 {
    let (job, mut results) = (world.begin(1, Work::NONE), Vec::new());
    world.pass(1.3);
    for (number, &(seconds, work)) in (2..).zip(works) {
        if as_phases {
            world.mark(&number.to_string());
            let began = world.now;
            world.node.draw(began, work);
            world.pass(seconds);
            world.node.draw(world.now, work * -1.0);
            results.push((0.0, world.truth(world.now) - world.truth(began)));
        } else {
            let step = world.begin(number, work);
            world.pass(seconds);
            results.push(world.end(step));
        }
    }
    if as_phases {
        world.mark("last");
        let phases =
            world.ledger.job_views([1].into_iter(), at(world.now)).remove(&1).unwrap().job.usage.phases;
        results
            .iter_mut()
            .zip(&phases.list[2..])
            .for_each(|(result, phase)| result.0 = phase.usage.energy.as_f64());
    }
    world.end(job);
    results.into_iter().map(|result| error(result).abs()).fold(0.0, f64::max)
}

impl World {
    /// As the sampler does, it reads only the counters, and makes no cut.
    fn mark(&mut self, name: &str) {
        let now = at(self.now);
        self.ledger.mark(1, name, now);
        let bmc = (self.meter, self.node.bmc(self.now).ok());
        for (meter, reading) in [("rapl", self.node.rapl(self.now)), ("gpu0", self.node.gpu(self.now)), bmc] {
            let is_read = self.ledger.needs_at_edges(meter)
                && self.ledger.meter(meter).is_some_and(|meter| meter.is_counter());
            reading
                .iter()
                .filter(|_| is_read)
                .for_each(|reading| _ = self.ledger.record(meter, reading, now, now));
        }
    }
}

proptest! {
    #![proptest_config(few_cases())]

    #[test]
    fn a_phase_of_a_second_or_more_is_as_exact_as_a_step(
        bmc in prop_oneof![Just(Bmc::COUNTER), (1.0..5.0, 1.0..5.0).prop_map(|(window, refresh)| Bmc::watts(window, refresh, 1.0))],
        works in vec((1.0..8.0, 0.0..900.0, 0.0..900.0), 8),
    ) {
        let works = Vec::from_iter(works.into_iter().map(|(seconds, cpu, gpu)| (seconds, Work::cpu(cpu) + Work::gpu(gpu))));
        let [steps, phases] = [false, true].map(|as_phases| worst_error(World::trained(bmc, true, 0.1), &works, as_phases));
        prop_assert!(phases <= steps + 0.01, "phases are off by {:.3}, and steps by {:.3}", phases, steps);
    }
}
