use std::collections::BTreeMap;
use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;

use super::NODE_ALLOWANCE;
use crate::accounts::Correction;
use crate::accounts::phases::{Limit, MOST_MARKS, MOST_NAMES, OTHER, START};
use crate::testing::{as_stored, at, default_rules, joules, seeded, watts};
use crate::*;

/// A node with a counter, RAPL and a GPU, which are read each second. At idle it draws 200 W, with 60 W for the GPU.
struct TestNode {
    ledger: Ledger,
    /// In hundredths of a second.
    tick: u32,
    /// The present watts above idle of the processors and of the GPU, and the hundredths of joules that they have used.
    load: [u64; 2],
    used: [u64; 2],
    /// The ticks of the last second in which the GPU worked.
    busy: Vec<u32>,
    /// Whether the node's counter gives no reading.
    is_silent: bool,
}

impl TestNode {
    /// The jobs from 1 to `jobs` begin at second 3.
    fn new(attribution: Attribution, jobs: JobId) -> Self {
        let mut ledger = Ledger::new(Rules { attribution, idle: Some(watts(140)), ..default_rules() });
        ledger.keep_periods(true, at(0.0));
        let mut node =
            Self { ledger, tick: 0, load: [0; 2], used: [0; 2], busy: Vec::new(), is_silent: false };
        node.pass(3.0);
        for job in 1..=jobs {
            let gpus = Vec::from_iter((job == 1).then_some(GpuDevice(0)));
            let info = StepInfo::new(StepId { pid: job, began: node.now() }, String::new(), Some(job));
            node.ledger.open_account(&StepInfo { gpus, is_confined: true, ..info }, node.now());
        }
        node
    }

    fn now(&self) -> Moment {
        at(f64::from(self.tick) / 100.0)
    }

    fn read(&mut self) {
        let (now, [cpu, gpu]) = (self.now(), self.used);
        let counter = |idle: u64, used: u64| {
            Value::counter(Energy::from_milli(9_000_000 + 10 * (idle * u64::from(self.tick) + used)))
        };
        let rapl =
            Reading::new(Coverage::Processors, vec![Sample::counted("p", Part::Cpu, Ok(counter(80, cpu)))]);
        let sample = Sample::counted("A", Part::Gpu("gpu0".into()), Ok(counter(60, gpu)));
        let busy = Some(Fraction::new(self.busy.len() as u64, 100));
        let gpu0 = Reading { busy, ..Reading::new(Coverage::Gpu(Some(GpuDevice(0))), vec![sample]) };
        for (meter, reading) in
            [("xcc", Reading::whole_node(counter(200, cpu + gpu))), ("rapl", rapl), ("gpu0", gpu0)]
        {
            if self.is_silent && meter == "xcc" {
                continue;
            }
            self.ledger.record(meter, &reading, now, now);
            if self.ledger.meter(meter).unwrap().awaits_confirmation() {
                self.ledger.record(meter, &reading, now, now);
            }
        }
    }

    fn pass(&mut self, seconds: f64) {
        for _ in 0..(seconds * 100.0).round() as u32 {
            self.tick += 1;
            self.used = [0, 1].map(|part| self.used[part] + self.load[part]);
            self.busy.extend((self.load[1] > 0).then_some(self.tick));
            self.busy.retain(|&tick| tick + 100 > self.tick);
            if self.tick % 100 == 0 {
                self.read();
                let usage = |(_, job): (StepId, Option<JobId>)| {
                    let job = job.unwrap();
                    JobUse {
                        job,
                        cpus: None,
                        cpu_time: Some(Duration::from_secs((job == 1).into())),
                        gpus: Vec::new(),
                    }
                };
                let uses = Vec::from_iter(self.ledger.steps().map(usage));
                self.ledger.cut(self.now(), Some(&uses));
            }
        }
    }

    /// Job 1 makes a mark, which gets its reading, and then draws `load` for `seconds`.
    fn phase(&mut self, name: &str, seconds: f64, load: [u64; 2]) {
        self.ledger.mark(1, name, self.now()).unwrap();
        self.read();
        self.load = load;
        self.pass(seconds);
    }

    fn job(&self) -> JobSummary {
        self.ledger.job_views([1].into_iter(), self.now()).remove(&1).unwrap().job
    }

    fn joules(&self) -> BTreeMap<String, u64> {
        let phases = self.job().usage.phases.list.into_iter().filter(|phase| !phase.usage.time.is_zero());
        phases.map(|phase| (phase.name, phase.usage.energy.whole())).collect()
    }
}

fn named<const COUNT: usize>(joules: [(&str, u64); COUNT]) -> BTreeMap<String, u64> {
    joules.map(|(name, joules)| (name.into(), joules)).into()
}

#[test]
fn each_phase_gets_its_own_energy_and_those_of_one_name_are_summed() {
    let mut node = TestNode::new(Attribution::Node, 1);
    node.pass(4.5);
    node.phase("load", 1.2, [100, 0]);
    node.phase("train", 10.3, [0, 300]);
    node.phase("load", 5.0, [100, 0]);
    assert_eq!(node.joules(), named([(START, 900), ("load", 1860), ("train", 5150)]));
    let train = &node.job().usage.phases.list[3].usage;
    assert_eq!([train.cpu, train.gpus[0].energy].map(Energy::whole), [824, 3708]);
    assert!(train.gpus[0].idle < Duration::from_millis(250) && train.gpus[0].idle_energy <= joules(15));
}

#[test]
fn with_shares_a_phase_has_the_jobs_own_load_and_none_of_the_others_idle_energy() {
    let mut node = TestNode::new(Attribution::Share, 2);
    node.pass(0.5);
    node.phase("cpu", 2.0, [100, 0]);
    node.phase("gpu", 1.2, [0, 300]);
    node.phase("wait", 2.3, [0, 0]);
    // It pays for its GPU, and for half of the other 140 W.
    assert_eq!(node.joules(), named([(START, 65), ("cpu", 460), ("gpu", 516), ("wait", 299)]));
}

#[test]
fn a_late_correction_goes_to_the_phase_that_ran_then_also_after_its_line() {
    let mut node = TestNode::new(Attribution::Node, 1);
    node.phase("first", 5.0, [0; 2]);
    node.phase("second", 5.0, [0; 2]);
    node.ledger.close_period(node.now(), Duration::ZERO);
    node.ledger.correct_model(Correction::new(at(5.0), at(9.0), Energy::ZERO - joules(40)));
    node.pass(5.0);
    node.ledger.close_period(node.now(), Duration::ZERO);
    assert_eq!(node.joules(), named([("first", 970), ("second", 1990)]));
    let phases = &node.ledger.periods[1].jobs[0].usage.phases;
    assert_eq!(
        Vec::from_iter(phases.list.iter().map(|phase| phase.usage.energy.as_f64())),
        [0.0, 0.0, -30.0, 990.0]
    );
}

#[test]
fn a_measurement_has_its_own_time_and_no_correction_of_the_time_before() {
    let mut node = TestNode::new(Attribution::Share, 2);
    node.pass(5.3);
    assert!(node.ledger.begin_measurement(1, 77, node.now()));
    node.read();
    node.load = [0, 300];
    node.pass(4.4);
    node.ledger.correct_model(Correction::new(at(4.0), at(5.0), joules(500)));
    assert!(
        node.ledger.end_measurement(1, 77, node.now()) && !node.ledger.end_measurement(2, 77, node.now())
    );
    let ended = node.now();
    node.read();
    node.load = [0; 2];
    assert!(!node.ledger.knows_charges(ended));
    node.pass(0.3);
    let view = node.ledger.job_views([1].into_iter(), node.now()).remove(&1).unwrap();
    let Measured { energy, components, .. } = &view.measured[&77];
    assert_eq!((energy.whole(), &*components[1].name, components[1].energy.whole()), (1892, "gpu0", 1584));
    assert!(node.ledger.knows_charges(ended) && !view.job.has_marks);
}

#[test]
fn names_beyond_the_limits_go_into_one_last_phase() {
    let mut node = TestNode::new(Attribution::Node, 1);
    (0..MOST_NAMES).for_each(|number| node.phase(&format!("{number:064}"), 1.0, [0; 2]));
    for (name, limit) in [("\u{1}".repeat(11), Limit::LengthOfName), ("b".into(), Limit::Names(MOST_NAMES))] {
        assert_eq!(node.ledger.mark(1, &name, node.now()).unwrap().beyond, Some(limit));
        node.pass(1.0);
    }
    node.phase(START, 1.0, [0; 2]);
    assert_eq!((node.joules().len(), node.joules()[OTHER]), (MOST_NAMES + 1, 600));
    assert_eq!(node.ledger.mark(9, "a", node.now()), None);
}

#[test]
fn the_jobs_of_a_crowded_node_divide_its_allowance() {
    let mut node = TestNode::new(Attribution::Node, 128);
    let now = node.now();
    let names =
        (0..99).filter(|name| node.ledger.mark(1, &name.to_string(), now).unwrap().beyond.is_none()).count();
    let measurements = (0..99).filter(|&pid| node.ledger.begin_measurement(1, pid, now)).count();
    assert_eq!([names, measurements], [NODE_ALLOWANCE / 128; 2]);
}

#[test]
fn a_long_loop_keeps_its_sums_and_a_line_keeps_the_times_of_the_longest_phases() {
    let mut node = TestNode::new(Attribution::Node, 1);
    node.phase("load", 20.0, [0; 2]);
    for _ in 0..200 {
        node.phase("forward", 0.2, [0; 2]);
        node.phase("backward", 0.3, [0; 2]);
    }
    node.phase("save", 10.0, [0; 2]);
    assert_eq!(
        node.joules(),
        named([("load", 4000), ("forward", 8000), ("backward", 12_000), ("save", 2000)])
    );
    node.ledger.close_period(node.now(), Duration::ZERO);
    let phases = &node.ledger.periods[0].jobs[0].usage.phases;
    let name = |place: usize| &*phases.list[usize::from(phases.marks[place].phase)].name;
    assert_eq!((phases.marks.len(), name(0), name(MOST_MARKS - 1)), (MOST_MARKS, "load", "save"));
}

#[test]
fn a_loop_keeps_its_sums_while_a_silent_meter_keeps_the_time_open() {
    let mut node = TestNode::new(Attribution::Node, 128);
    node.is_silent = true;
    for _ in 0..40 {
        node.phase("forward", 0.4, [0; 2]);
        node.phase("backward", 0.6, [0; 2]);
    }
    assert!(node.ledger.settled <= at(3.0));
    assert_eq!(node.joules(), named([("forward", 3200), ("backward", 4800)]));
}

#[test]
fn steps_that_end_again_and_again_fill_no_line_and_one_jobs_take_no_phase_from_another() {
    // The last step is of a new job. Those before it are all of one job, or each of its own.
    for (is_one_job, kept) in [(true, MOST_NAMES), (false, 8)] {
        let mut node = TestNode::new(Attribution::Node, 1);
        for pid in 2..=200 {
            let job = if is_one_job && pid < 200 { 2 } else { pid };
            let step = StepInfo::new(StepId { pid, began: node.now() }, String::new(), Some(job));
            node.ledger.open_account(&step, node.now());
            for name in 0..MOST_NAMES {
                node.ledger.mark(job, &name.to_string(), node.now());
                node.pass(0.05);
            }
            node.ledger.close_account(step.id, node.now());
            node.pass(0.01);
        }
        node.pass(2.0);
        let entries = || node.ledger.waiting.iter().map(|waiting| &waiting.entry.usage);
        assert!(
            entries().map(|usage| usage.phases.own_names()).sum::<usize>() < 2 * NODE_ALLOWANCE + 9 * 200
        );
        let last = entries().next_back().unwrap();
        let sum: Energy = last.phases.list.iter().map(|phase| phase.usage.energy).sum();
        assert_eq!((last.phases.own_names(), sum), (kept, last.energy));
    }
}

#[test]
fn a_flood_of_marks_does_not_grow_the_ledger_or_spoil_the_next_phase() {
    let mut node = TestNode::new(Attribution::Node, 1);
    for count in 0..50_000_u32 {
        node.ledger.mark(
            1,
            ["a", "b"][count as usize % 2],
            node.now() + Duration::from_micros((count % 100).into()),
        );
        node.pass(if count % 100 == 99 { 0.01 } else { 0.0 });
    }
    node.phase("train", 1.0, [0; 2]);
    node.phase("save", 9.0, [0; 2]);
    assert!(node.ledger.accounts.jobs[&1].usage.phases.marks.len() <= MOST_MARKS + 2 * MOST_NAMES);
    assert!(node.joules()[OTHER] > 0 && node.joules()["train"] == 200, "{:?}", node.joules());
}

#[test]
fn an_entry_that_ends_after_its_period_gives_each_line_its_own_phases() {
    let mut node = TestNode::new(Attribution::Node, 1);
    node.phase("first", 2.0, [0; 2]);
    node.phase("second", 4.0, [0; 2]);
    node.ledger.close_account(StepId { pid: 1, began: at(3.0) }, node.now());
    node.pass(1.0);
    [6.0, 10.0].into_iter().for_each(|second| node.ledger.close_period(at(second), Duration::ZERO));
    let joules = node.ledger.periods.iter().map(|period| {
        Vec::from_iter(period.jobs[0].usage.phases.list[2..].iter().map(|phase| phase.usage.energy.whole()))
    });
    assert_eq!(Vec::from_iter(joules), [[400, 200], [0, 600]]);
}

#[test]
fn other_users_see_no_name_and_whole_joules() {
    let mut node = TestNode::new(Attribution::Node, 1);
    node.phase("secret", 1.37, [33, 0]);
    let job = &node.ledger.summary(node.now()).jobs[0];
    assert!(job.has_marks && job.usage.phases.is_empty());
    assert!(
        node.job().usage.phases.list.iter().all(|phase| phase.usage.energy == phase.usage.energy.rounded())
    );
}

proptest! {
    #![proptest_config(ProptestConfig { cases: seeded().cases / 4, ..seeded() })]

    #[test]
    fn marks_change_no_charge_and_their_phases_add_up_across_lines_and_restarts(
        phases in vec((0..5_u8, 1..300_u32, 0..400_u64, 0..400_u64, 0..6_u8), 1..20),
        is_shared: bool,
    ) {
        let attribution = if is_shared { Attribution::Share } else { Attribution::Node };
        let [marked, only_read, plain] = [(true, true), (false, true), (false, false)].map(|(marks, reads)| {
            let mut node = TestNode::new(attribution, 2);
            for &(name, ticks, cpu, gpu, event) in &phases {
                if marks {
                    node.ledger.mark(1, &name.to_string(), node.now());
                    node.ledger.begin_measurement(2, name.into(), node.now());
                }
                if reads {
                    node.read();
                }
                node.load = [cpu, gpu];
                node.pass(f64::from(ticks) / 100.0);
                match event {
                    0 => node.ledger.close_period(node.now(), Duration::ZERO),
                    1 => node.ledger = as_stored(&node.ledger).resume(node.ledger.rules.clone(), node.now()),
                    _ => {}
                }
            }
            node.pass(4.0);
            node.ledger.close_period(node.now(), Duration::ZERO);
            node.ledger
        });
        let charges = |ledger: &Ledger| {
            let jobs = ledger.accounts.jobs.values().map(|job| (job.usage.energy, job.usage.gpus.clone(), job.share.clone()));
            (Vec::from_iter(jobs), ledger.accounts.steps.clone(), ledger.accounts.node, ledger.open.clone())
        };
        prop_assert_eq!(charges(&marked), charges(&only_read));
        // Nor do their readings change a charge.
        let joules = |ledger: &Ledger| Vec::from_iter(ledger.accounts.jobs.values().map(|job| job.usage.energy.whole()));
        prop_assert!(joules(&marked).iter().zip(joules(&plain)).all(|(one, other)| one.abs_diff(other) <= 1));
        let entries = || marked.periods.iter().map(|period| &period.jobs[0].usage);
        let in_phases: Energy = entries().flat_map(|usage| &usage.phases.list).map(|phase| phase.usage.energy).sum();
        // Each phase is rounded to a joule.
        prop_assert!(in_phases.whole().abs_diff(entries().map(|usage| usage.energy.whole()).sum()) <= 3);
    }
}
