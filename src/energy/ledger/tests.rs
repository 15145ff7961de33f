use std::time::Duration;

use super::*;
use crate::config::Settings;
use crate::energy::{Fraction, GpuDevice, JobId, JobUse, Part, Sample, Status, Value};
use crate::testing::{at, joules, watts};

/// A ledger, and shorthands for what happens to it at a given second.
pub struct Node(pub Ledger);

/// Far from zero, as a real counter is.
const ORIGIN: u64 = 5_000_000;

fn counter(used: u64) -> Value {
    Value::counter(joules(ORIGIN + used))
}

impl Node {
    pub fn with(settings: Settings) -> Self {
        Self(Ledger::new(settings.rules()))
    }

    /// An XCC at 100 W, last read at second 10.
    fn warm(settings: Settings) -> Self {
        let mut node = Self::with(settings);
        node.xcc(0.0, 0);
        node.xcc(10.0, 1000);
        node
    }

    fn record(&mut self, meter: &str, seconds: f64, reading: &Reading) {
        self.0.record(meter, reading, at(seconds), at(seconds));
        self.0.cut(at(seconds));
    }

    fn xcc(&mut self, seconds: f64, used: u64) {
        self.record("xcc", seconds, &Reading::whole_node(counter(used)));
    }

    fn rapl(&mut self, seconds: f64, used: u64) {
        self.record(
            "rapl",
            seconds,
            &Reading::new(Coverage::Processors, vec![Sample::counted("p", Part::Cpu, Ok(counter(used)))]),
        );
    }

    fn gpu(&mut self, index: u8, uuid: &str, seconds: f64, used: u64) {
        let name = format!("gpu{index}");
        let sample = Sample::counted(uuid, Part::Gpu(name.clone()), Ok(counter(used)));
        self.record(&name, seconds, &Reading::new(Coverage::Gpu(Some(GpuDevice(index))), vec![sample]));
    }

    fn fail(&mut self, meter: &str, seconds: f64) {
        (0..3).for_each(|_| self.0.fail(meter, Fault::failing("it is busy"), at(seconds)));
    }

    pub fn begin(&mut self, job: JobId, seconds: f64) -> StepId {
        let id = StepId { pid: job, began: at(seconds) };
        self.0.open_account(&StepInfo::new(id, format!("{job}.0"), Some(job)));
        id
    }

    fn charge(&self, step: StepId, seconds: f64) -> u64 {
        self.0.statement(step, at(seconds)).unwrap().energy.whole()
    }

    fn total(&self, seconds: f64) -> u64 {
        self.0.total(at(seconds)).whole()
    }

    fn restart(&mut self, settings: &Settings, seconds: f64) {
        let stored = borsh::to_vec(&self.0).unwrap();
        self.0 = borsh::from_slice::<Ledger>(&stored).unwrap().resume(settings.rules(), at(seconds));
    }

    /// Each job's CPU seconds since the last survey, on half of the CPUs each.
    fn survey(&mut self, seconds: f64, jobs: &[(JobId, u64, &[u8])]) {
        let usage = |&(job, cpu, gpus): &(JobId, u64, &[u8])| JobUse {
            job,
            cpus: Some(Fraction::new(1, 2)),
            cpu_time: Some(Duration::from_secs(cpu)),
            gpus: gpus.iter().copied().map(GpuDevice).collect(),
        };
        self.0.observe(at(seconds), &jobs.iter().map(usage).collect::<Vec<_>>());
    }

    fn logged(&mut self, level: Level) -> Vec<String> {
        self.0
            .take_notices()
            .into_iter()
            .filter(|notice| notice.level == level)
            .map(|notice| notice.text)
            .collect()
    }
}

fn shared(idle: Option<u64>) -> Settings {
    Settings { attribution: Attribution::Share, idle: idle.map(watts), ..Settings::default() }
}

#[test]
fn a_step_is_measured_from_its_start_to_its_end() {
    let mut node = Node::warm(Settings::default());
    let step = node.begin(1, 30.0);
    node.xcc(30.0, 3000);
    node.xcc(32.0, 3600);
    assert_eq!(node.charge(step, 32.0), 600);
}

#[test]
fn a_fresh_reading_is_carried_forward_to_the_start() {
    let mut node = Node::warm(Settings::default());
    let step = node.begin(1, 10.04);
    node.xcc(20.04, 1004 + 9000);
    assert_eq!(node.charge(step, 20.04), 9000);
}

#[test]
fn a_claim_that_comes_after_a_reading_loses_nothing() {
    let mut node = Node::warm(Settings::default());
    let step = node.begin(1, 9.97);
    node.xcc(12.0, 1200);
    assert_eq!(node.charge(step, 12.0), 203);
}

#[test]
fn a_time_before_the_last_reading_does_not_underflow() {
    let mut node = Node::warm(Settings::default());
    let step = node.begin(1, 10.0);
    assert_eq!((node.charge(step, 3.0), node.total(3.0)), (0, 1000));
    node.xcc(12.0, 2800);
    assert_eq!(node.charge(step, 11.9), 1800);
}

#[test]
fn mean_power_is_weighted_by_time() {
    let mut node = Node::with(Settings::default());
    for (seconds, used) in [(0.0, 0), (30.0, 6000), (30.5, 6500), (60.0, 12_000)] {
        node.xcc(seconds, used);
    }
    assert_eq!(node.0.mean_power(at(70.0)), Some(watts(200)));
}

#[test]
fn a_gap_is_estimated_and_then_replaced_by_the_counter() {
    for used in [200, 9000] {
        let mut node = Node::warm(Settings::default());
        let step = node.begin(1, 10.0);
        node.fail("xcc", 11.0);
        node.fail("xcc", 20.0);
        assert_eq!((node.charge(step, 20.0), node.0.summary(at(20.0)).estimated), (1000, joules(1000)));
        assert_eq!(node.logged(Level::Error), ["xcc: it is busy; estimating from 100 W until it answers"]);
        node.xcc(20.0, 1000 + used);
        assert_eq!((node.charge(step, 20.0), node.0.summary(at(20.0)).estimated), (used, Energy::ZERO));
        assert_eq!(node.total(20.0), 1000 + used.max(1000), "the node's total never falls");
        assert_eq!(node.logged(Level::Info), ["xcc: the meter works again"]);
    }
}

#[test]
fn each_fault_gets_one_line() {
    let warnings = |raw: [u64; 2]| {
        let mut node = Node::warm(Settings::default());
        for (seconds, raw) in [11.0, 12.0].into_iter().zip(raw) {
            node.record("xcc", seconds, &Reading::whole_node(Value::counter(joules(raw))));
        }
        node.logged(Level::Warn)
    };
    assert!(
        matches!(&warnings([7, ORIGIN + 1200])[..], [one] if one.contains("dropped a reading: the counter went from"))
    );
    assert!(matches!(&warnings([7, 107])[..], [one] if one.contains("the counter restarted")));
}

#[test]
fn without_adjustment_a_gap_is_not_charged_until_it_is_measured() {
    let mut node = Node::warm(Settings { extrapolate: false, ..Settings::default() });
    let step = node.begin(1, 10.0);
    assert_eq!(node.charge(step, 20.0), 5);
}

#[test]
fn a_step_that_begins_in_a_gap_pays_for_its_own_load_and_not_for_what_came_before() {
    // From second 10 to 20 the node draws `earlier`, and then the step draws `own`.
    for (earlier, own) in [(900, 100), (100, 900), (50, 50)] {
        let mut node = Node::warm(Settings::default());
        node.fail("xcc", 11.0);
        let step = node.begin(1, 20.0);
        node.xcc(25.0, 1000 + 10 * earlier + 5 * own);
        assert!(node.charge(step, 25.0) <= 5 * own);
        node.xcc(30.0, 1000 + 10 * earlier + 10 * own);
        assert_eq!(node.charge(step, 30.0), 10 * own);
    }
}

#[test]
fn a_restart_of_slurmd_loses_nothing() {
    let readings = |seconds: u64| [counter(500 * seconds), Value::watts(watts(500))].map(Reading::whole_node);
    for kind in 0..2 {
        let mut node = Node::with(Settings::default());
        let step = node.begin(1, 0.0);
        for seconds in (0..=60).chain(70..=120) {
            if seconds == 70 {
                node.restart(&Settings::default(), 70.0);
            }
            node.record("xcc", seconds as f64, &readings(seconds)[kind]);
        }
        assert_eq!(node.charge(step, 120.0), 60_000);
    }
}

#[test]
fn a_step_whose_ledger_was_lost_goes_on_from_what_it_was_told() {
    let mut node = Node::with(Settings::default());
    let id = StepId { pid: 1, began: at(-1000.0) };
    node.0.open_account(&StepInfo {
        known: (joules(70_000), at(0.0)),
        ..StepInfo::new(id, "1.0".into(), Some(1))
    });
    node.xcc(20.0, 0);
    node.xcc(30.0, 3000);
    assert_eq!(node.charge(id, 30.0), 70_000 + 9000);
}

#[test]
fn a_restart_shows_no_estimate_that_the_counter_is_about_to_replace() {
    let mut node = Node::warm(Settings::default());
    node.restart(&Settings::default(), 3600.0);
    node.rapl(3600.0, 0);
    node.xcc(3600.0, 2000);
    assert_eq!(node.total(3600.0), 2000);
}

#[test]
fn a_change_of_meter_leaves_what_a_step_has_used() {
    let mut node = Node::warm(Settings::default());
    let step = node.begin(1, 10.0);
    node.xcc(1010.0, 901_000);
    node.restart(&Settings { sources: Some(vec!["rapl"]), ..Settings::default() }, 1010.0);
    node.rapl(1010.0, 0);
    node.rapl(1020.0, 500);
    assert_eq!(node.charge(step, 1020.0), 900_500);
}

#[test]
fn a_spike_at_a_steps_start_is_not_taken_from_that_step() {
    let mut node = Node::warm(Settings::default());
    let (earlier, step) = (node.begin(1, 10.0), node.begin(2, 40.0));
    node.xcc(40.0, 104_000);
    node.xcc(50.0, 5000);
    assert_eq!([earlier, step].map(|step| node.charge(step, 50.0)), [4000, 1000]);
}

#[test]
fn a_better_meter_is_no_stand_in_for_a_lesser_one_that_stumbled() {
    let mut node = Node::with(Settings::default());
    let step = node.begin(1, 0.0);
    node.rapl(0.0, 0);
    node.0.fail("rapl", Fault::failing("once"), at(0.0));
    node.xcc(0.0, 0);
    node.xcc(100.0, 10_000);
    node.fail("xcc", 101.0);
    node.rapl(160.0, 70);
    assert_eq!((node.0.active(), node.charge(step, 160.0)), (Some("rapl"), 16_000));
}

#[test]
fn gpus_are_counted_exactly_once() {
    use GpuPolicy::{Auto, Included, Separate};
    for (meter, gpus, expected) in
        [("rapl", Auto, 1300), ("rapl", Included, 1000), ("xcc", Auto, 1000), ("xcc", Separate, 1300)]
    {
        let mut node = Node::with(Settings { gpus, ..Settings::default() });
        let step = node.begin(1, 0.0);
        for (seconds, hundreds) in [(0.0, 0), (5.0, 1)] {
            node.gpu(0, "A", seconds, 100 * hundreds);
            (if meter == "xcc" { Node::xcc } else { Node::rapl })(&mut node, seconds, 1000 * hundreds);
            node.gpu(1, "B", seconds, 200 * hundreds);
        }
        assert_eq!((node.charge(step, 5.0), node.total(5.0)), (expected, expected), "{meter} {gpus:?}");
    }
}

#[test]
fn gpus_count_alone_where_the_node_has_no_meter_unless_the_site_named_one() {
    for (sources, expected) in [(None, Some((600, watts(60)))), (Some(vec!["xcc"]), None)] {
        let mut node = Node::with(Settings { sources, ..Settings::default() });
        node.gpu(0, "A", 0.0, 0);
        let step = node.begin(1, 0.0);
        node.gpu(0, "A", 10.0, 600);
        let summary = node.0.summary(at(10.0));
        assert_eq!(summary.power.map(|power| (node.charge(step, 10.0), power)), expected);
        assert_eq!(summary.active.as_deref(), expected.map(|_| "gpus"));
    }
}

#[test]
fn a_lost_gpu_is_estimated_for_a_minute_and_affects_only_itself() {
    let mut node = Node::with(Settings::default());
    for seconds in 0..=200 {
        node.rapl(seconds as f64, 100 * seconds);
        if seconds <= 10 {
            node.gpu(0, "A", seconds as f64, 50 * seconds)
        } else {
            node.fail("gpu0", seconds as f64)
        }
    }
    assert_eq!(node.total(200.0), 100 * 200 + 50 * 71);
}

#[test]
fn a_gpu_keeps_its_totals_when_its_index_changes() {
    let mut node = Node::with(Settings::default());
    node.rapl(0.0, 0);
    node.gpu(0, "A", 0.0, 0);
    node.gpu(1, "B", 0.0, 4000);
    node.restart(&Settings::default(), 10.0);
    node.gpu(0, "B", 10.0, 4700);
    node.gpu(1, "A", 10.0, 200);
    assert_eq!(node.total(10.0), 900);
}

#[test]
fn a_lesser_meter_stands_in_and_hands_back_with_no_jump() {
    let mut node = Node::warm(Settings::default());
    let whole = node.begin(1, 10.0);
    let (mut late, mut before) = (None, node.total(10.0));
    // The node goes on at 100 W, of which RAPL sees 40 and a GPU's meter 20.
    for seconds in 11..=700 {
        let time = seconds as f64;
        late = late.or_else(|| (seconds == 80).then(|| node.begin(2, time)));
        node.rapl(time, 40 * seconds);
        node.gpu(0, "A", time, 20 * seconds);
        if seconds < 100 {
            node.fail("xcc", time)
        } else {
            node.xcc(time, 100 * seconds)
        }
        assert_eq!(
            node.0.active(),
            Some(if (70..100).contains(&seconds) { "rapl" } else { "xcc" }),
            "{seconds}"
        );
        // The estimate begins to show once the gap is two seconds old.
        assert!(seconds <= 13 || (60..=110).contains(&(node.total(time) - before)), "{seconds}");
        before = node.total(time);
    }
    assert_eq!((node.charge(whole, 700.0), node.total(700.0)), (69_000, 70_000));
    assert_eq!(node.charge(late.unwrap(), 700.0), 20 * 60 + 600 * 100);
}

#[test]
fn a_lesser_meter_stands_in_at_once_where_there_is_no_recent_power() {
    let mut node = Node::with(Settings::default());
    node.xcc(0.0, 0);
    node.rapl(0.0, 0);
    node.fail("xcc", 1.0);
    assert_eq!((node.0.active(), node.0.health("xcc").status()), (Some("rapl"), Status::Failing));
}

#[test]
fn unknown_power_is_not_zero() {
    let mut node = Node::warm(Settings::default());
    node.fail("xcc", 11.0);
    assert_eq!([20.0, 80.0].map(|seconds| node.0.power(at(seconds))), [Some(watts(100)), None]);
    assert_eq!(Node::with(Settings::default()).0.power(at(0.0)), None);
}

#[test]
fn a_short_job_beside_a_long_one_pays_only_for_its_own_time() {
    let mut node = Node::warm(shared(Some(100)));
    let long = node.begin(1, 10.0);
    node.survey(20.0, &[(1, 0, &[])]);
    let short = node.begin(2, 20.0);
    node.xcc(20.0, 2000);
    node.survey(22.0, &[(1, 0, &[]), (2, 2, &[])]);
    node.xcc(22.0, 2000 + 1400);
    assert_eq!(node.charge(short, 22.0), 100 + 1200);
    node.0.close_account(short, at(22.0));
    node.xcc(30.0, 3400 + 800);
    assert_eq!(node.charge(long, 30.0), 1000);
    assert_eq!(node.0.summary(at(30.0)).unattributed.map(Energy::whole), Some(4200 - 1300 - 1000));
}

#[test]
fn the_steps_of_one_job_count_as_one_job_and_shares_survive_a_restart() {
    let mut node = Node::warm(shared(Some(100)));
    let (first, other) = (node.begin(1, 10.0), node.begin(2, 10.0));
    let second = StepId { pid: 3, ..first };
    node.0.open_account(&StepInfo::new(second, "1.1".into(), Some(1)));
    node.survey(20.0, &[(1, 3, &[]), (2, 1, &[])]);
    node.xcc(20.0, 1000 + 5000);
    node.restart(&shared(Some(100)), 30.0);
    node.survey(30.0, &[(1, 0, &[]), (2, 0, &[])]);
    node.xcc(30.0, 1000 + 10_000);
    assert_eq!([first, second, other].map(|step| node.charge(step, 30.0)), [7000, 7000, 3000]);
}

#[test]
fn a_gpu_is_held_until_another_job_uses_it() {
    let mut node = Node::with(shared(Some(100)));
    let steps = [node.begin(1, 0.0), node.begin(2, 0.0)];
    let users: [[&[u8]; 2]; 4] = [[&[], &[]], [&[0], &[]], [&[], &[]], [&[], &[0]]];
    for (tens, [first, second]) in (0..).zip(users) {
        let seconds = 10.0 * tens as f64;
        node.survey(seconds, &[(1, 0, first), (2, 0, second)]);
        node.gpu(0, "A", seconds, 3000 * tens);
        node.xcc(seconds, 4000 * tens);
    }
    assert_eq!(steps.map(|step| node.charge(step, 30.0)), [1500 + 6000, 1500 + 3000]);
}

#[test]
fn idle_power_is_learned_while_the_node_is_empty_and_outlives_a_reboot() {
    let mut node = Node::warm(shared(None));
    node.begin(1, 10.0);
    node.xcc(20.0, 10_000);
    let rebooted = node.0.after_reboot(shared(None).rules());
    assert_eq!(
        (rebooted.summary(at(0.0)).idle_power, rebooted.total(at(0.0))),
        (Some(watts(100)), Energy::ZERO)
    );
}

#[test]
fn a_change_of_attribution_holds_only_from_then_on() {
    let mut node = Node::warm(Settings::default());
    let step = node.begin(1, 10.0);
    node.restart(&shared(Some(100)), 20.0);
    for seconds in [20, 30] {
        node.survey(seconds as f64, &[(1, 0, &[])]);
        node.xcc(seconds as f64, 100 * seconds);
    }
    assert_eq!(node.charge(step, 30.0), 1000 + 500);
}

#[test]
fn the_public_summary_has_whole_joules_only() {
    let mut node = Node::with(shared(None));
    node.begin(1, 0.0);
    for (seconds, micro) in [(0.0, 1), (3.0, 1_234_567)] {
        let sample = Sample::counted("p", Part::Cpu, Ok(Value::counter(Energy::from_micro(micro))));
        node.record("rapl", seconds, &Reading::new(Coverage::Processors, vec![sample]));
    }
    let text = format!("{:?}", node.0.summary(at(3.0)).coarse());
    let figures: Vec<_> = ["Energy(", "Power("].iter().flat_map(|kind| text.split(kind).skip(1)).collect();
    assert!(
        figures.len() > 8
            && figures.iter().all(|rest| rest.starts_with("0)") || rest.starts_with("1000000)")),
        "{text}"
    );
}
