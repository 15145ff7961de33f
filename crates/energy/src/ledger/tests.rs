use std::time::Duration;

use super::Ledger;
use crate::meters::counter::CounterEvent;
use crate::testing::{as_stored, at, default_rules, joules, watts};
use crate::*;

/// A ledger, and shorthands for what happens to it at a given second.
struct TestNode {
    ledger: Ledger,
    /// What the jobs have used, for the next cut.
    job_uses: Option<Vec<JobUse>>,
}

/// The counters start here, far from zero, as real ones do.
const ORIGIN: u64 = 5_000_000;

fn counter(used: u64) -> Value {
    Value::counter(joules(ORIGIN + used))
}

impl TestNode {
    fn with(rules: Rules) -> Self {
        Self { ledger: Ledger::new(rules), job_uses: None }
    }

    /// An XCC at 100 W, last read at second 10.
    fn warm(rules: Rules) -> Self {
        let mut node = Self::with(rules);
        node.xcc(0.0, 0);
        node.xcc(10.0, 1000);
        node
    }

    fn record(&mut self, meter: &str, seconds: f64, reading: &Reading) {
        self.ledger.record(meter, reading, at(seconds), at(seconds));
        // The sampler reads a surprising value again at once.
        if self.ledger.meter(meter).unwrap().awaits_confirmation() {
            self.ledger.record(meter, reading, at(seconds), at(seconds));
        }
        if self.ledger.source() == Some(meter) {
            self.ledger.cut(at(seconds), self.job_uses.take().as_deref());
        }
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
        (0..3).for_each(|_| self.ledger.fail(meter, Fault::failing("it is busy"), at(seconds)));
    }

    fn begin(&mut self, job: JobId, seconds: f64) -> StepId {
        let id = StepId { pid: job, began: at(seconds) };
        self.ledger.open_account(&StepInfo::new(id, format!("{job}.0"), Some(job)), id.began);
        id
    }

    fn charge(&self, step: StepId, seconds: f64) -> u64 {
        self.ledger.statement(step, at(seconds)).unwrap().energy.whole()
    }

    fn total(&self, seconds: f64) -> u64 {
        self.ledger.total(at(seconds)).whole()
    }

    fn restart(&mut self, rules: &Rules, seconds: f64) {
        self.ledger = as_stored(&self.ledger).resume(rules.clone(), at(seconds));
    }

    /// Sets each job's CPU seconds since the last survey, and the GPUs that it uses. Each job has half of the CPUs.
    fn survey(&mut self, jobs: &[(JobId, u64, &[u8])]) {
        let usage = |&(job, cpu, gpus): &(JobId, u64, &[u8])| JobUse {
            job,
            cpus: Some(Fraction::new(1, 2)),
            cpu_time: Some(Duration::from_secs(cpu)),
            gpus: gpus.iter().copied().map(GpuDevice).collect(),
        };
        self.job_uses = Some(jobs.iter().map(usage).collect());
    }

    fn events(&mut self) -> Vec<EventKind> {
        let kinds = self.ledger.take_events().into_iter().map(|event| event.kind);
        kinds.filter(|kind| !matches!(kind, EventKind::AttemptFailed(_))).collect()
    }
}

fn shared(idle: Option<u64>) -> Rules {
    Rules { attribution: Attribution::Share, idle: idle.map(watts), ..default_rules() }
}

#[test]
fn a_step_is_measured_from_its_start_to_its_end() {
    let mut node = TestNode::warm(default_rules());
    let step = node.begin(1, 30.0);
    node.xcc(30.0, 3000);
    node.xcc(32.0, 3600);
    assert_eq!(node.charge(step, 32.0), 600);
}

#[test]
fn a_fresh_reading_is_carried_forward_to_the_start() {
    let mut node = TestNode::warm(default_rules());
    let step = node.begin(1, 10.04);
    node.xcc(20.04, 1004 + 9000);
    assert_eq!(node.charge(step, 20.04), 9000);
}

#[test]
fn a_step_within_the_first_tick_of_a_new_counter_waits_for_it_to_move() {
    let mut node = TestNode::with(default_rules());
    node.xcc(0.0, 0);
    let step = node.begin(1, 0.01);
    node.xcc(0.05, 0);
    assert!(node.ledger.awaits_tick("xcc", at(0.04)));
    node.xcc(0.1, 100);
    assert_eq!((node.ledger.awaits_tick("xcc", at(0.04)), node.charge(step, 0.04)), (false, 30));
}

#[test]
fn a_step_that_ended_before_a_counters_first_reading_waits_for_the_power_that_follows() {
    let mut node = TestNode::with(default_rules());
    let step = node.begin(1, 0.0);
    node.xcc(0.05, 0);
    assert!(node.ledger.awaits_tick("xcc", at(0.04)));
    node.xcc(0.3, 250);
    assert_eq!((node.ledger.awaits_tick("xcc", at(0.04)), node.charge(step, 0.04)), (false, 40));
}

#[test]
fn no_step_waits_for_a_counter_that_has_a_power_or_that_stands_still() {
    let mut still = TestNode::with(default_rules());
    [0.0, 1.0].into_iter().for_each(|seconds| still.xcc(seconds, 0));
    for node in [still, TestNode::warm(default_rules())] {
        assert!(!node.ledger.awaits_tick("xcc", at(20.0)));
    }
}

#[test]
fn a_step_that_is_announced_after_a_later_reading_loses_nothing() {
    let mut node = TestNode::warm(default_rules());
    let step = node.begin(1, 9.97);
    node.xcc(12.0, 1200);
    assert_eq!(node.charge(step, 12.0), 203);
}

#[test]
fn a_time_before_the_last_reading_does_not_underflow() {
    let mut node = TestNode::warm(default_rules());
    let step = node.begin(1, 10.0);
    assert_eq!((node.charge(step, 3.0), node.total(3.0)), (0, 1000));
    node.xcc(12.0, 2800);
    assert_eq!(node.charge(step, 11.9), 1710);
}

#[test]
fn mean_power_is_weighted_by_time() {
    let mut node = TestNode::with(default_rules());
    for (seconds, used) in [(0.0, 0), (30.0, 6000), (30.5, 6500), (60.0, 12_000)] {
        node.xcc(seconds, used);
    }
    assert_eq!(node.ledger.mean_power(at(70.0)), Some(watts(200)));
}

#[test]
fn a_gap_is_estimated_and_then_replaced_by_the_counter() {
    for used in [200, 9000] {
        let mut node = TestNode::warm(default_rules());
        let step = node.begin(1, 10.0);
        node.fail("xcc", 11.0);
        node.fail("xcc", 20.0);
        assert_eq!((node.charge(step, 20.0), node.ledger.summary(at(20.0)).estimated), (1000, joules(900)));
        assert_eq!(node.events(), [EventKind::Failing(Fault::failing("it is busy"), Some(watts(100)))]);
        node.xcc(20.0, 1000 + used);
        assert_eq!((node.charge(step, 20.0), node.ledger.summary(at(20.0)).estimated), (used, Energy::ZERO));
        assert_eq!(node.total(20.0), 1000 + used.max(1000), "the node's total never falls");
        assert_eq!(node.events(), [EventKind::Recovered]);
    }
}

#[test]
fn each_fault_is_one_event() {
    let events = |raw: [u64; 2]| {
        let mut node = TestNode::warm(default_rules());
        for (seconds, raw) in [11.0, 12.0].into_iter().zip(raw) {
            node.record("xcc", seconds, &Reading::whole_node(Value::counter(joules(raw))));
        }
        node.events()
    };
    assert!(
        matches!(&events([7, ORIGIN + 1200])[..], [EventKind::DroppedReading(fault)] if fault.cause.contains("the counter went from"))
    );
    assert!(matches!(&events([7, 107])[..], [EventKind::Counter(CounterEvent::Restarted)]));
}

#[test]
fn without_extrapolation_a_gap_is_not_charged_until_it_is_measured() {
    let mut node = TestNode::warm(Rules { extrapolate: false, ..default_rules() });
    let step = node.begin(1, 10.0);
    assert_eq!(node.charge(step, 20.0), 5);
}

#[test]
fn a_step_that_begins_in_a_gap_pays_for_its_own_load_and_not_for_what_came_before() {
    // From second 10 to 20 the node draws `earlier`, and then the step draws `own`.
    for (earlier, own) in [(900, 100), (100, 900), (50, 50)] {
        let mut node = TestNode::warm(default_rules());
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
        let mut node = TestNode::with(default_rules());
        let step = node.begin(1, 0.0);
        for seconds in (0..=60).chain(70..=120) {
            if seconds == 70 {
                node.restart(&default_rules(), 70.0);
            }
            node.record("xcc", seconds as f64, &readings(seconds)[kind]);
        }
        assert_eq!(node.charge(step, 120.0), 60_000);
    }
}

#[test]
fn a_step_whose_ledger_was_lost_goes_on_from_its_last_statement() {
    let mut node = TestNode::with(default_rules());
    let id = StepId { pid: 1, began: at(-1000.0) };
    node.ledger.open_account(
        &StepInfo { known: (joules(70_000), at(0.0)), ..StepInfo::new(id, "1.0".into(), Some(1)) },
        at(0.0),
    );
    node.xcc(20.0, 0);
    node.xcc(30.0, 3000);
    assert_eq!(node.charge(id, 30.0), 70_000 + 9000);
}

#[test]
fn a_restart_shows_no_estimate_that_the_counter_is_about_to_replace() {
    let mut node = TestNode::warm(default_rules());
    node.restart(&default_rules(), 3600.0);
    node.rapl(3600.0, 0);
    node.xcc(3600.0, 2000);
    assert_eq!(node.total(3600.0), 2000);
}

#[test]
fn a_step_keeps_its_energy_when_the_settings_change_the_meter() {
    let mut node = TestNode::warm(default_rules());
    let step = node.begin(1, 10.0);
    node.xcc(1010.0, 901_000);
    node.restart(&Rules { order: vec!["rapl".into()], ..default_rules() }, 1030.0);
    // The load falls while slurmd is down, which only one more reading of the old meter can tell.
    node.rapl(1030.0, 0);
    node.xcc(1030.0, 903_000);
    node.rapl(1040.0, 500);
    assert_eq!((node.ledger.active(), node.charge(step, 1040.0)), (Some("rapl"), 902_500));
}

#[test]
fn a_spike_at_a_steps_start_is_not_subtracted_from_that_step() {
    let mut node = TestNode::warm(default_rules());
    let (earlier, step) = (node.begin(1, 10.0), node.begin(2, 40.0));
    node.ledger.record("xcc", &Reading::whole_node(counter(104_000)), at(40.0), at(40.0));
    node.xcc(50.0, 5000);
    assert_eq!([earlier, step].map(|step| node.charge(step, 50.0)), [4000, 1000]);
}

#[test]
fn a_lesser_meter_that_failed_once_at_the_start_later_takes_over_without_a_jump() {
    let mut node = TestNode::with(default_rules());
    let step = node.begin(1, 0.0);
    node.rapl(0.0, 0);
    node.ledger.fail("rapl", Fault::failing("once"), at(0.0));
    node.xcc(0.0, 0);
    node.xcc(100.0, 10_000);
    node.fail("xcc", 101.0);
    node.rapl(160.0, 70);
    assert_eq!((node.ledger.active(), node.charge(step, 160.0)), (Some("rapl"), 16_000));
}

#[test]
fn gpus_are_counted_exactly_once() {
    use GpuPolicy::{Auto, Included, Separate};
    for (meter, gpus, expected) in
        [("rapl", Auto, 1300), ("rapl", Included, 1000), ("xcc", Auto, 1000), ("xcc", Separate, 1300)]
    {
        let mut node = TestNode::with(Rules { gpus, ..default_rules() });
        let step = node.begin(1, 0.0);
        for (seconds, hundreds) in [(0.0, 0), (5.0, 1)] {
            node.gpu(0, "A", seconds, 100 * hundreds);
            (if meter == "xcc" { TestNode::xcc } else { TestNode::rapl })(
                &mut node,
                seconds,
                1000 * hundreds,
            );
            node.gpu(1, "B", seconds, 200 * hundreds);
        }
        assert_eq!((node.charge(step, 5.0), node.total(5.0)), (expected, expected), "{meter} {gpus:?}");
    }
}

#[test]
fn gpus_count_alone_where_the_node_has_no_meter_unless_the_site_named_one() {
    for (order, expected) in [(default_rules().order, Some((600, watts(60)))), (vec!["xcc".into()], None)] {
        let mut node = TestNode::with(Rules { order, ..default_rules() });
        node.gpu(0, "A", 0.0, 0);
        let step = node.begin(1, 0.0);
        node.gpu(0, "A", 10.0, 600);
        let summary = node.ledger.summary(at(10.0));
        assert_eq!(summary.power.map(|power| (node.charge(step, 10.0), power)), expected);
        assert_eq!(summary.active.as_deref(), expected.map(|_| "gpus"));
    }
}

#[test]
fn a_lost_gpu_is_estimated_for_a_minute_and_affects_only_itself() {
    let mut node = TestNode::with(default_rules());
    for seconds in 0..=200 {
        node.rapl(seconds as f64, 100 * seconds);
        if seconds <= 10 {
            node.gpu(0, "A", seconds as f64, 50 * seconds)
        } else {
            node.fail("gpu0", seconds as f64)
        }
    }
    assert_eq!(node.total(200.0), 100 * 200 + 50 * 70);
}

#[test]
fn a_gpu_keeps_its_totals_when_its_index_changes() {
    let mut node = TestNode::with(default_rules());
    node.rapl(0.0, 0);
    node.gpu(0, "A", 0.0, 0);
    node.gpu(1, "B", 0.0, 4000);
    node.restart(&default_rules(), 10.0);
    node.rapl(10.0, 100);
    node.gpu(0, "B", 10.0, 4700);
    node.gpu(1, "A", 10.0, 200);
    assert_eq!(node.total(10.0), 1000);
}

#[test]
fn the_total_does_not_jump_when_a_lesser_meter_takes_over_or_hands_back() {
    let mut node = TestNode::warm(Rules { fusion: false, ..default_rules() });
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
            node.ledger.active(),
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
fn a_lesser_meter_takes_over_at_once_if_there_is_no_recent_power() {
    let mut node = TestNode::with(default_rules());
    node.xcc(0.0, 0);
    node.rapl(0.0, 0);
    node.fail("xcc", 1.0);
    assert_eq!((node.ledger.active(), node.ledger.health("xcc").status()), (Some("rapl"), Status::Failing));
}

#[test]
fn unknown_power_is_not_zero() {
    let mut node = TestNode::warm(default_rules());
    node.fail("xcc", 11.0);
    assert_eq!([20.0, 80.0].map(|seconds| node.ledger.power(at(seconds))), [Some(watts(100)), None]);
    assert_eq!(TestNode::with(default_rules()).ledger.power(at(0.0)), None);
}

#[test]
fn a_short_job_beside_a_long_one_pays_only_for_its_own_time() {
    let mut node = TestNode::warm(shared(Some(100)));
    let long = node.begin(1, 10.0);
    node.survey(&[(1, 0, &[])]);
    let short = node.begin(2, 20.0);
    node.xcc(20.0, 2000);
    node.survey(&[(1, 0, &[]), (2, 2, &[])]);
    node.xcc(22.0, 2000 + 1400);
    assert_eq!(node.charge(short, 22.0), 100 + 1200);
    node.ledger.close_account(short, at(22.0));
    node.survey(&[(1, 0, &[])]);
    node.xcc(30.0, 3400 + 800);
    assert_eq!(node.charge(long, 30.0), 1000);
    assert_eq!(node.ledger.summary(at(30.0)).unattributed.map(Energy::whole), Some(4200 - 1300 - 1000));
}

#[test]
fn the_steps_of_one_job_count_as_one_job_and_shares_survive_a_restart() {
    let mut node = TestNode::warm(shared(Some(100)));
    let (first, other) = (node.begin(1, 10.0), node.begin(2, 10.0));
    let second = StepId { pid: 3, ..first };
    node.ledger.open_account(&StepInfo::new(second, "1.1".into(), Some(1)), at(10.0));
    node.survey(&[(1, 3, &[]), (2, 1, &[])]);
    node.xcc(20.0, 1000 + 5000);
    node.restart(&shared(Some(100)), 30.0);
    node.survey(&[(1, 0, &[]), (2, 0, &[])]);
    node.xcc(30.0, 1000 + 10_000);
    assert_eq!([first, second, other].map(|step| node.charge(step, 30.0)), [7000, 7000, 3000]);
}

#[test]
fn a_summary_says_up_to_when_its_total_is_counted_also_if_the_meter_fails() {
    let mut node = TestNode::warm(default_rules());
    let counted = |summary: Summary| (summary.counted_to, summary.energy);
    assert_eq!(counted(node.ledger.summary(at(10.5))), (Some(at(10.0)), joules(1000)));
    node.fail("xcc", 11.0);
    assert_eq!(counted(node.ledger.summary(at(20.0))), (Some(at(20.0)), joules(2000)));
}

#[test]
fn a_job_pays_in_full_for_a_gpu_that_it_is_confined_to_and_uses() {
    let mut node = TestNode::with(shared(Some(100)));
    let steps = [node.begin(1, 0.0), node.begin(2, 0.0)];
    let confined = StepInfo { gpus: vec![GpuDevice(0)], ..StepInfo::new(steps[0], "1.0".into(), Some(1)) };
    node.ledger.open_account(&confined, at(0.0));
    for tens in 0..2 {
        node.survey(&[(1, 0, &[0]), (2, 0, &[])]);
        node.gpu(0, "A", 10.0 * tens as f64, 3000 * tens);
        node.xcc(10.0 * tens as f64, 4000 * tens);
    }
    assert_eq!(steps.map(|step| node.charge(step, 10.0)), [500 + 3000, 500]);
}

#[test]
fn a_gpu_is_held_until_another_job_uses_it() {
    let mut node = TestNode::with(shared(Some(100)));
    let steps = [node.begin(1, 0.0), node.begin(2, 0.0)];
    let users: [[&[u8]; 2]; 4] = [[&[], &[]], [&[0], &[]], [&[], &[]], [&[], &[0]]];
    for (tens, [first, second]) in (0..).zip(users) {
        let seconds = 10.0 * tens as f64;
        node.survey(&[(1, 0, first), (2, 0, second)]);
        node.gpu(0, "A", seconds, 3000 * tens);
        node.xcc(seconds, 4000 * tens);
    }
    assert_eq!(steps.map(|step| node.charge(step, 30.0)), [1500 + 6000, 1500 + 3000]);
}

#[test]
fn idle_power_is_learned_while_the_node_is_empty_and_outlives_a_reboot() {
    let mut node = TestNode::warm(shared(None));
    node.begin(1, 10.0);
    node.xcc(20.0, 10_000);
    let rebooted = node.ledger.clone().after_reboot(shared(None));
    assert_eq!(
        (rebooted.summary(at(0.0)).idle_power, rebooted.total(at(0.0))),
        (Some(watts(100)), Energy::ZERO)
    );
}

#[test]
fn a_change_of_attribution_holds_only_from_then_on() {
    let mut node = TestNode::warm(default_rules());
    let step = node.begin(1, 10.0);
    node.restart(&shared(Some(100)), 20.0);
    for seconds in [20, 30] {
        node.survey(&[(1, 0, &[])]);
        node.xcc(seconds as f64, 100 * seconds);
    }
    assert_eq!(node.charge(step, 30.0), 1000 + 500);
}

#[test]
fn the_public_summary_has_whole_joules_only() {
    let mut node = TestNode::with(shared(None));
    node.begin(1, 0.0);
    for (seconds, micro) in [(0.0, 1), (3.0, 1_234_567)] {
        let sample = Sample::counted("p", Part::Cpu, Ok(Value::counter(Energy::from_micro(micro))));
        node.record("rapl", seconds, &Reading::new(Coverage::Processors, vec![sample]));
    }
    let text = format!("{:?}", node.ledger.summary(at(3.0)).coarse());
    let figures: Vec<_> = ["Energy(", "Power("].iter().flat_map(|kind| text.split(kind).skip(1)).collect();
    assert!(
        figures.len() > 8
            && figures.iter().all(|rest| rest.starts_with("0)") || rest.starts_with("1000000)")),
        "{text}"
    );
}

#[test]
fn a_suspended_job_is_charged_nothing_and_its_neighbour_pays() {
    for (settings, expected) in [(default_rules(), [2000, 12_000]), (shared(Some(100)), [1000, 10_500])] {
        let mut node = TestNode::warm(settings);
        let steps = [node.begin(1, 10.0), node.begin(2, 10.0)];
        // Only the batch step is told of the suspension, but the job's other step must not pay either.
        let mut batch = StepInfo::new(StepId { pid: 3, began: at(10.0) }, "1.batch".into(), Some(1));
        for (seconds, used, pause) in
            [(20.0, 2000, None), (30.0, 12_000, Some(None)), (40.0, 13_000, Some(Some(at(30.0))))]
        {
            batch.pause = pause.map(|to| Pause { from: at(20.0), to });
            node.ledger.open_account(&batch, at(seconds - 10.0));
            node.survey(&[(1, 0, &[]), (2, 1, &[])]);
            node.xcc(seconds, used);
        }
        assert_eq!(steps.map(|step| node.charge(step, 40.0)), expected);
    }
}

#[test]
fn calibration_scales_the_total_and_every_step() {
    let mut node = TestNode::warm(Rules { calibration: 1.25, ..default_rules() });
    let step = node.begin(1, 10.0);
    node.xcc(20.0, 2000);
    assert_eq!(
        (node.charge(step, 20.0), node.total(20.0), node.ledger.power(at(20.0))),
        (1250, 2500, Some(watts(125)))
    );
}

#[test]
fn a_gpu_that_is_found_again_a_second_after_a_steps_start_is_charged_from_that_start() {
    for (restarts, others_used) in [(false, 0), (false, 9000), (true, 0)] {
        let mut node = TestNode::with(default_rules());
        (0..3).for_each(|second| node.gpu(0, "A", second as f64, 60 * second));
        node.ledger.release_gpus();
        let step = node.begin(1, 100.0);
        for second in 1..=4 {
            let raw = 560 * second + if restarts { 0 } else { ORIGIN + 6000 + others_used };
            let sample = Sample::counted("A", Part::Gpu("gpu0".into()), Ok(Value::counter(joules(raw))));
            node.record("gpu0", 100.0 + second as f64, &Reading::new(Coverage::Gpu(None), vec![sample]));
        }
        assert_eq!(node.charge(step, 104.0), 4 * 560, "{restarts} {others_used}");
    }
}

#[test]
fn a_job_that_was_overestimated_in_a_gap_does_not_make_the_shares_exceed_the_node() {
    let mut node = TestNode::warm(shared(Some(0)));
    let long = node.begin(1, 10.0);
    node.fail("xcc", 11.0);
    let short = node.begin(2, 12.0);
    let told = node.charge(short, 20.0);
    node.ledger.close_account(short, at(20.0));
    // The node drew 20 W, and not the 100 W of the estimate.
    [30, 40, 50].into_iter().for_each(|second| node.xcc(second as f64, 1000 + 20 * (second - 10)));
    assert_eq!((told, told + node.charge(long, 50.0)), (400, 800));
}

#[test]
fn a_period_has_each_jobs_components_and_idle_gpus_and_the_next_begins_where_it_ends() {
    let mut node = TestNode::with(default_rules());
    node.ledger.keep_periods(true, at(0.0));
    let mut step = None;
    for second in 0..=30u64 {
        let (time, worked) = (second as f64, second.clamp(10, 20) - 10);
        step = step.or_else(|| (second == 10).then(|| node.begin(7, time)));
        node.rapl(time, 80 * second);
        node.gpu(0, "A", time, 60 * second);
        node.gpu(1, "B", time, 60 * second + 500 * worked);
        node.xcc(time, 270 * second + 500 * worked);
        step.iter().filter(|_| second == 20).for_each(|&step| node.ledger.close_account(step, at(time)));
        if second == 15 || node.ledger.period_due() == Some(at(time)) || second == 30 {
            node.ledger.close_period(at(time), Duration::ZERO);
        }
    }
    let node_figures = node
        .ledger
        .periods
        .iter()
        .map(|period| (period.from, period.energy.whole(), period.unallocated.whole()));
    assert_eq!(
        node_figures.collect::<Vec<_>>(),
        [(at(0.0), 6550, 2700), (at(15.0), 3850, 0), (at(20.0), 2700, 2700)]
    );
    let [JobPeriod { id: 7, ended: true, usage, .. }] = &node.ledger.periods[1].jobs[..] else {
        panic!("{:?}", node.ledger.periods)
    };
    let gpus: Vec<_> = usage
        .gpus
        .iter()
        .map(|gpu| (&*gpu.key, gpu.energy.whole(), gpu.idle.as_secs(), gpu.idle_energy.whole()))
        .collect();
    assert_eq!(
        (usage.energy, usage.cpu, usage.memory, usage.peak),
        (joules(3850), Some(joules(400)), None, Some(watts(770)))
    );
    assert_eq!(gpus, [("A", 300, 5, 300), ("B", 2800, 0, 0)]);
    assert!(usage.timeline.len() == 5 && usage.timeline.iter().all(|span| span.power == watts(770)));
    assert!(node.ledger.accounts.jobs.is_empty());
}

/// The highest power in the records of a job that draws 890 W for `length` ms from `start` on, on a counter that ticks
/// every 50 ms. Another job's end closes a period `closing` ms after the start.
fn highest_power(start: u64, length: u64, closing: u64) -> u64 {
    let mut node = TestNode::with(default_rules());
    node.ledger.keep_periods(true, at(0.0));
    let (end, closing, mut step) = (start + length, start + closing, None);
    let mut times: Vec<_> = (0..end).step_by(1007).chain([start, closing, end]).collect();
    times.sort();
    times.dedup();
    for time in times {
        let seconds = time as f64 / 1000.0;
        step = step.or_else(|| (time == start).then(|| node.begin(1, seconds)));
        let energy = joules(ORIGIN) + Energy::from_milli(890 * (time / 50 * 50));
        node.record("xcc", seconds, &Reading::whole_node(Value::counter(energy)));
        step.iter().filter(|_| time == end).for_each(|&step| node.ledger.close_account(step, at(seconds)));
        if time == closing || time == end {
            node.ledger.close_period(at(seconds), Duration::ZERO);
        }
    }
    let usages = node.ledger.periods.iter().flat_map(|period| &period.jobs).map(|job| &job.usage);
    let powers = usages.flat_map(|usage| usage.timeline.iter().map(|span| span.power).chain(usage.peak));
    powers.max().unwrap().whole()
}

#[test]
fn a_counters_ticks_do_not_raise_the_peak_of_a_steady_job() {
    for start in (5000..5050).step_by(7) {
        for (length, closing) in [(20_000, 20_000), (20_210, 20_000), (20_003, 20_000), (20_000, 210)] {
            let peak = highest_power(start, length, closing);
            assert!(peak.abs_diff(890) <= 3, "{peak} W for {start}, {length}, {closing}");
        }
    }
}

#[test]
fn a_short_burst_is_the_peak_of_a_job() {
    let mut node = TestNode::warm(default_rules());
    node.ledger.keep_periods(true, at(10.0));
    node.begin(1, 10.0);
    (11..=30u64).for_each(|second| node.xcc(second as f64, 100 * second + 790 * (second.clamp(20, 22) - 20)));
    node.ledger.close_period(at(30.0), Duration::ZERO);
    assert_eq!(node.ledger.periods[0].jobs[0].usage.peak, Some(watts(890)));
}

#[test]
fn a_meter_that_the_bmc_lacks_stays_absent_when_the_bmc_stops_answering() {
    let mut node = TestNode::with(default_rules());
    node.ledger.fail("xcc", Fault::unsupported("another maker"), at(0.0));
    node.record("dcmi", 0.0, &Reading::whole_node(Value::watts(watts(100))));
    node.restart(&default_rules(), 10.0);
    for meter in ["xcc", "dcmi", "dcmi", "dcmi"] {
        node.ledger.fail(meter, Fault::unreachable("no answer"), at(11.0));
    }
    assert_eq!(
        ["xcc", "dcmi"].map(|meter| node.ledger.health(meter).status()),
        [Status::Absent, Status::Failing]
    );
}
