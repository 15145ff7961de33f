use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use proptest::prelude::*;

use super::WAITS;
use crate::testing::{as_stored, at, default_rules, joules, seeded, watts};
use crate::*;

/// The node's power, and that of its processors and its GPU.
const WATTS: [u64; 3] = [1200, 400, 200];

/// A job, and the seconds in which it has a step on the node.
type Run = (JobId, Range<u32>);

/// How a node differs from one that is read each second, and that hears of each step at once.
#[derive(Clone, Debug, Default)]
struct Trouble {
    /// The seconds without a reading or a cut that follow each with one.
    skipped: u32,
    /// The seconds after which every other step is first heard, unless it ends before.
    delay: u32,
    /// The node's meter fails in these seconds. It then shows that the node drew three times as much.
    gap: Range<u32>,
}

/// A node that closes each period when it is due.
struct TestNode {
    ledger: Ledger,
    trouble: Trouble,
    runs: Vec<Run>,
    /// The next second to pass.
    second: u32,
    /// What Slurm was given for each run that has ended, by its place in `runs`.
    charges: BTreeMap<usize, Energy>,
}

impl TestNode {
    fn new(attribution: Attribution, runs: impl IntoIterator<Item = Run>) -> Self {
        let mut ledger = Ledger::new(Rules { attribution, idle: Some(watts(300)), ..default_rules() });
        ledger.keep_periods(true, at(0.0));
        let (runs, trouble) = (runs.into_iter().collect(), Trouble::default());
        Self { ledger, trouble, runs, second: 0, charges: BTreeMap::new() }
    }

    fn pass_through(&mut self, last: u32) -> &mut Self {
        for second in std::mem::replace(&mut self.second, last + 1)..=last {
            let now = at(second.into());
            let is_read = second % (self.trouble.skipped + 1) == 0;
            if is_read {
                self.read(second);
            }
            let step = |place: usize| {
                let (job, time) = &self.runs[place];
                StepInfo::new(
                    StepId { pid: place as u32, began: at(time.start.into()) },
                    String::new(),
                    Some(*job),
                )
            };
            let times = self.runs.iter().map(|(_, time)| time).enumerate();
            for (place, _) in times.clone().filter(|(_, time)| time.end == second) {
                self.ledger.open_account(&step(place), now);
                self.charges.insert(place, self.ledger.statement(step(place).id, now).unwrap().energy);
                self.ledger.close_account(step(place).id, now);
            }
            for (place, time) in times.filter(|(_, time)| second < time.end) {
                if second == time.start + self.trouble.delay * (place as u32 % 2) {
                    self.ledger.open_account(&step(place), now);
                }
            }
            self.ledger.take_ends();
            if self.ledger.period_due().is_some_and(|due| due <= now) {
                self.ledger.close_period(now, Duration::ZERO);
            }
        }
        self
    }

    fn read(&mut self, second: u32) {
        let now = at(second.into());
        let gap = &self.trouble.gap;
        let counter =
            |watts: u64, seconds: u32| Value::counter(joules(5_000_000 + watts * u64::from(seconds)));
        let node = counter(WATTS[0], second + 2 * (second.clamp(gap.start, gap.end) - gap.start));
        let [cpu, gpu] = [WATTS[1], WATTS[2]].map(|watts| counter(watts, second));
        let cpu = Reading::new(Coverage::Processors, vec![Sample::counted("p", Part::Cpu, Ok(cpu))]);
        let gpu = Sample::counted("A", Part::Gpu("gpu0".into()), Ok(gpu));
        let gpu = Reading::new(Coverage::Gpu(Some(GpuDevice(0))), vec![gpu]);
        for (meter, reading) in [("xcc", Reading::whole_node(node)), ("rapl", cpu), ("gpu0", gpu)] {
            match meter == "xcc" && gap.contains(&second) {
                true => self.ledger.fail(meter, Fault::failing("it is busy"), now),
                false => _ = self.ledger.record(meter, &reading, now, now),
            }
        }
        let running = self.runs.iter().filter(|(_, time)| time.start < second && second <= time.end);
        let uses = Vec::from_iter(running.map(|&(job, _)| JobUse {
            job,
            cpus: Some(Fraction::new(1, 256)),
            cpu_time: Some(Duration::from_millis(100 + u64::from(job % 4) * 300)),
            gpus: Vec::new(),
        }));
        self.ledger.cut(now, Some(&uses));
    }

    fn crash(&mut self) {
        self.ledger = as_stored(&self.ledger).resume(self.ledger.rules.clone(), at(self.second.into()));
        self.ledger.keep_periods(true, at(self.second.into()));
    }

    fn period_ends(&self) -> Vec<Moment> {
        self.ledger.periods.iter().map(|period| period.to).collect()
    }

    fn entries(&self) -> impl Iterator<Item = &JobPeriod> {
        self.ledger.periods.iter().flat_map(|period| &period.jobs)
    }
}

#[test]
fn a_rare_end_and_the_last_one_are_recorded_at_once_and_those_between_share_a_period() {
    let ends = [30, 32, 35, 60, 62];
    let mut node = TestNode::new(Attribution::Node, ends.map(|end| (end, 5..end)));
    assert_eq!(node.pass_through(35).ledger.period_due(), Some(at(40.0)));
    assert_eq!(node.pass_through(100).period_ends(), [30.0, 40.0, 60.0, 62.0].map(at));
    assert_eq!((node.ledger.period_due(), node.ledger.accounts.jobs.len()), (None, 0));
}

#[test]
fn each_run_of_a_job_in_one_period_has_an_entry_with_its_own_times_and_figures() {
    let mut node = TestNode::new(Attribution::Node, [(1, 1..30), (2, 2..4), (2, 5..6), (2, 7..9)]);
    let entries = Vec::from_iter(node.pass_through(10).entries().filter(|entry| entry.id == 2));
    assert_eq!(entries.len(), 3);
    for (entry, (start, seconds)) in entries.into_iter().zip([(2, 2), (5, 1), (7, 2)]) {
        let JobPeriod { from, to, ended, usage, .. } = entry;
        assert_eq!((*from, *to, *ended), (at(start as f64), at((start + seconds) as f64), true));
        let energies = [usage.energy, usage.cpu.unwrap(), usage.gpus[0].energy];
        assert_eq!(energies, WATTS.map(|watts| joules(watts * seconds)));
        assert_eq!((usage.peak, usage.gpus[0].idle.as_secs()), (Some(watts(WATTS[0])), seconds));
        let timeline: Energy = usage.timeline.iter().map(|span| span.power * span.to.since(span.from)).sum();
        assert_eq!(timeline, usage.energy);
    }
}

#[test]
fn the_live_figure_of_a_job_begins_with_the_run_whose_entry_waited_also_once_that_is_recorded() {
    let mut node = TestNode::new(Attribution::Node, [(1, 1..40), (2, 1..11), (2, 14..15), (2, 18..40)]);
    node.pass_through(10).ledger.close_period(at(10.0), Duration::ZERO);
    for (second, periods) in [(19, 1), (25, 2)] {
        let job = &node.pass_through(second).ledger.summary(at(second.into())).jobs[1];
        assert_eq!((node.ledger.periods.len(), job.began), (periods, at(1.0)));
        let energies = [job.energy, job.usage.cpu.unwrap(), job.usage.gpus[0].energy];
        assert_eq!(energies, WATTS.map(|watts| joules(watts * u64::from(10 + 1 + second - 18))));
    }
}

#[test]
fn a_job_that_starts_again_does_not_hold_the_gpus_of_its_earlier_run() {
    let mut node = TestNode::new(Attribution::Share, [(1, 1..30), (2, 1..3), (2, 7..9)]);
    node.pass_through(1).ledger.accounts.jobs.get_mut(&2).unwrap().share.confined_to = vec![GpuDevice(0)];
    let entries = node.pass_through(10).entries().filter(|entry| entry.id == 2);
    let of_gpus = entries.map(|entry| Vec::from_iter(entry.usage.gpus.iter().map(|gpu| gpu.energy.whole())));
    assert_eq!(Vec::from_iter(of_gpus), [vec![2 * WATTS[2]], vec![]]);
}

#[test]
fn an_entry_that_ends_after_its_period_is_divided_between_two() {
    let mut node = TestNode::new(Attribution::Node, [(1, 1..30), (2, 1..5), (2, 6..8)]);
    node.pass_through(6).ledger.close_period(at(4.0), Duration::ZERO);
    let entries = Vec::from_iter(node.pass_through(30).entries().filter(|entry| entry.id == 2));
    assert_eq!(entries.len(), 3);
    for (entry, (start, end, ended)) in entries.into_iter().zip([(1, 4, false), (4, 5, true), (6, 8, true)]) {
        assert_eq!((entry.from, entry.to, entry.ended), (at(start as f64), at(end as f64), ended));
        let usage = &entry.usage;
        let energies = [usage.energy, usage.cpu.unwrap(), usage.gpus[0].energy];
        assert_eq!(energies, WATTS.map(|watts| joules(watts * (end - start))));
        let timeline: Energy = usage.timeline.iter().map(|span| span.power * span.to.since(span.from)).sum();
        assert_eq!((timeline, usage.gpus[0].idle.as_secs()), (usage.energy, end - start));
    }
}

#[test]
fn an_entry_that_waits_while_a_counter_returns_is_the_same_as_one_that_is_written_at_once() {
    for attribution in [Attribution::Node, Attribution::Share] {
        let [mut waiting, mut at_once] = [(); 2].map(|()| {
            let mut node = TestNode::new(attribution, [(1, 1..60), (2, 22..27)]);
            node.trouble.gap = 21..28;
            node.pass_through(21).ledger.close_period(at(21.0), Duration::ZERO);
            node.pass_through(27);
            node
        });
        at_once.ledger.close_period(at(27.0), Duration::ZERO);
        let entry = waiting.pass_through(31).entries().find(|entry| entry.id == 2).cloned().unwrap();
        assert_eq!(Some(&entry), at_once.entries().find(|entry| entry.id == 2));
        assert_eq!([entry.usage.energy, entry.usage.estimated], [waiting.charges[&1].rounded(); 2]);
    }
}

#[test]
fn a_stream_of_short_jobs_adds_few_entries_for_the_long_jobs_beside_it() {
    let (long, short) = (200, 150);
    let stream = (0..short).map(|job| (1000 + job, job + 1..job + 2));
    let mut node = TestNode::new(Attribution::Node, (0..long).map(|job| (job, 1..short + 1)).chain(stream));
    let count = node.pass_through(short + 1).entries().count() as u32;
    // Each job has its last entry, and there are four more for each second.
    assert!(count <= long + short + 4 * short, "{count} entries");
}

/// Up to 60 jobs, each with up to three runs.
fn runs() -> impl Strategy<Value = Vec<Run>> {
    let pauses_and_lengths = prop::collection::vec((1..12_u32, 1..20_u32), 1..=3);
    prop::collection::vec(pauses_and_lengths, 1..=60).prop_map(|jobs| {
        let of_job = |(job, runs): (JobId, Vec<(u32, u32)>)| {
            runs.into_iter().scan(0, move |end, (pause, length)| {
                *end += pause + length;
                Some((job, *end - length..*end))
            })
        };
        (1..).zip(jobs).flat_map(of_job).collect()
    })
}

fn attributions() -> impl Strategy<Value = Attribution> {
    prop::sample::select(vec![Attribution::Node, Attribution::Share])
}

fn troubles() -> impl Strategy<Value = Trouble> {
    (0..3_u32, 0..6_u32, 5..40_u32, 0..15_u32).prop_map(|(skipped, delay, start, length)| Trouble {
        skipped,
        delay,
        gap: start..start + length,
    })
}

/// No run of [`runs`] ends later.
const LAST_SECOND: u32 = 90;

proptest! {
    #![proptest_config(ProptestConfig { cases: seeded().cases / 8, ..seeded() })]

    #[test]
    fn each_run_is_recorded_once_and_whole_across_a_crash(
        runs in runs(), attribution in attributions(), crash in 0..LAST_SECOND,
    ) {
        let mut node = TestNode::new(attribution, runs.clone());
        node.pass_through(crash).crash();
        node.pass_through(LAST_SECOND);
        prop_assert_eq!(node.entries().filter(|entry| entry.ended).count(), runs.len());
        for (place, (job, time)) in runs.iter().enumerate() {
            let (start, end) = (at(time.start.into()), at(time.end.into()));
            let (mut reached, mut energy) = (start, Energy::ZERO);
            for period in node.ledger.periods.iter().filter(|period| period.from < end && start < period.to) {
                let entry = period.jobs.iter().find(|entry| entry.id == *job && entry.from == reached).unwrap();
                prop_assert_eq!((entry.to, entry.ended), (end.min(period.to), end <= period.to));
                (reached, energy) = (entry.to, energy + entry.usage.energy);
            }
            prop_assert_eq!(reached, end);
            prop_assert!(energy.whole().abs_diff(node.charges[&place].whole()) <= 1, "run {}", place);
        }
        let (periods, seconds) = (&node.ledger.periods, runs.iter().map(|(_, time)| time.end).max().unwrap());
        prop_assert!(periods.windows(2).all(|pair| pair[0].to == pair[1].from));
        prop_assert_eq!(periods.iter().map(|period| period.energy).sum::<Energy>(), joules(WATTS[0] * u64::from(seconds)));
        for period in periods.iter().filter(|_| attribution == Attribution::Share) {
            let sum = period.unallocated + period.jobs.iter().map(|entry| entry.usage.energy).sum();
            // Each figure is rounded to a joule.
            prop_assert!(sum.whole().abs_diff(period.energy.whole()) <= 1 + period.jobs.len() as u64);
        }
    }

    #[test]
    fn entries_grow_with_the_runs_and_their_time_and_no_end_waits_long(runs in runs()) {
        let mut node = TestNode::new(Attribution::Node, runs.clone());
        let most: u64 = runs.iter().map(|(_, time)| 1 + (time.len() as u64).div_ceil(WAITS[0].as_secs())).sum();
        prop_assert!(node.pass_through(LAST_SECOND).entries().count() as u64 <= most);
        for period in &node.ledger.periods {
            let running = runs.iter().filter(|(_, time)| at(time.end.into()) >= period.from).count() as u64;
            let longest = WAITS[0].max(Duration::from_secs(running.div_ceil(4)));
            prop_assert!(period.jobs.iter().all(|entry| period.to.since(entry.to) <= longest));
        }
    }

    #[test]
    fn records_change_no_charge_and_keep_no_account(
        runs in runs(), attribution in attributions(), trouble in troubles(),
    ) {
        let node = |()| TestNode { trouble: trouble.clone(), ..TestNode::new(attribution, runs.clone()) };
        let [mut with, mut without] = [(); 2].map(node);
        without.ledger.keep_periods(false, at(0.0));
        for second in 0..=LAST_SECOND {
            let [with, without] = [&mut with, &mut without].map(|node| {
                let accounts = &node.pass_through(second).ledger.accounts;
                let jobs = accounts.jobs.iter().map(|(&id, job)| (id, job.usage.energy, job.share.clone()));
                (Vec::from_iter(jobs), accounts.steps.clone(), accounts.node)
            });
            prop_assert_eq!(with, without, "after {} s", second);
        }
        prop_assert_eq!(&with.charges, &without.charges);
    }
}
