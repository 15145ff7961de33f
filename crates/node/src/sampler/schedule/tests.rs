use proptest::collection::vec;
use proptest::prelude::*;
use sjoule_energy::testing::{at, joules, seeded, watts};
use sjoule_energy::{Counter, Fault, Wrap};

use super::*;

const TIMEOUT: Duration = Duration::from_secs(10);
const IDLE: Demand = Demand { edge: None, is_busy: false, confirm: false };
const BUSY: Demand = Demand { is_busy: true, ..IDLE };

fn counter() -> Reading {
    Reading::whole_node(Value::counter(joules(1)))
}

fn edge(seconds: f64) -> Demand {
    Demand { edge: Some(at(seconds)), ..BUSY }
}

/// A meter that was asked at second 0, and answered after `latency` seconds.
fn read(mut schedule: Schedule, reading: &Reading, latency: f64) -> (Schedule, Health) {
    let mut health = Health::default();
    schedule.ask(at(0.0), TIMEOUT);
    assert!(schedule.answer(at(0.0), at(latency), Some((reading, 1))));
    health.succeed(at(0.0));
    (schedule, health)
}

fn on_bmc(latency: f64) -> (Schedule, Health) {
    read(Schedule::new(Link::Ipmi, None, false), &counter(), latency)
}

fn due((schedule, health): &(Schedule, Health), demand: Demand) -> f64 {
    schedule.due(health, demand).0.since(at(0.0)).as_secs_f64()
}

fn is_awaited((schedule, health): &(Schedule, Health), seconds: f64) -> bool {
    schedule.is_awaited(health, edge(seconds), at(seconds), at(seconds))
}

#[test]
fn a_meter_is_read_each_second_on_a_busy_node_and_seldom_on_an_empty_one() {
    let seven = Some(Duration::from_secs(7));
    for (link, period, idle, busy) in [
        (Link::Ipmi, None, 30.0, 1.0),
        (Link::Ipmi, seven, 7.0, 7.0),
        (Link::Kernel, seven, 30.0, 1.0),
        (Link::Network, None, 30.0, 5.0),
    ] {
        let meter = read(Schedule::new(link, period, false), &counter(), 0.01);
        assert_eq!((due(&meter, IDLE), due(&meter, BUSY)), (idle, busy), "{meter:?}");
    }
}

#[test]
fn a_counter_is_read_well_inside_its_wrap_time() {
    let wrap = Some(Wrap { range: joules(50_000), ceiling: Some(watts(2500)) });
    let reading = Reading::whole_node(Value::Counter(Counter { energy: joules(1), wrap }));
    assert_eq!(due(&read(Schedule::new(Link::Kernel, None, false), &reading, 0.0), IDLE), 10.0);
}

#[test]
fn edges_share_a_fresh_reading_and_cause_at_most_twenty_a_second() {
    let meter = on_bmc(0.01);
    assert_eq!((due(&meter, edge(0.04)), due(&meter, edge(0.06))), (1.0, 0.05));
    assert_eq!([0.04, 0.06].map(|seconds| is_awaited(&meter, seconds)), [false, true]);
}

#[test]
fn marks_move_no_periodic_reading_and_leave_a_step_its_own() {
    for (mut meter, between) in [(rapl(), 0.003), (on_bmc(0.0), 0.051)] {
        let mut readings = 0;
        for now in (1..=6).map(|count| at(0.5 + f64::from(count) * between)) {
            let (schedule, health) = &mut meter;
            if schedule.needs_reading_for_mark(now, now) {
                schedule.ask_for_mark(now, TIMEOUT);
                schedule.answer(now, now, Some((&counter(), 1)));
                health.succeed(now);
                readings += 1;
            }
        }
        // The last mark took the BMC's reading of this tick. RAPL is read anew, and at once.
        let step = 0.5 + 6.0 * between + 0.004;
        assert_eq!((due(&meter, BUSY), due(&meter, edge(step)) <= step), (1.0, between < 0.01));
        assert_eq!(readings, if between < 0.01 { 3 } else { 6 });
    }
}

#[test]
fn a_slow_counter_is_read_for_one_mark_a_second() {
    let (mut schedule, _) = on_bmc(0.12);
    assert!(schedule.needs_reading_for_mark(at(0.2), at(0.2)));
    schedule.ask_for_mark(at(0.2), TIMEOUT);
    schedule.answer(at(0.2), at(0.32), Some((&counter(), 1)));
    assert_eq!([0.9, 1.2].map(|now| schedule.needs_reading_for_mark(at(now), at(now))), [false, true]);
}

fn rapl() -> (Schedule, Health) {
    let source = crate::meter::source("rapl").unwrap();
    read(Schedule::new(source.link, None, source.is_exact), &counter(), 0.0)
}

#[test]
fn rapl_is_read_anew_for_a_step_that_begins_just_after_another_has_ended() {
    let meter = rapl();
    assert_eq!((due(&meter, edge(0.001)), due(&meter, edge(0.03))), (1.0, 0.0));
    assert_eq!([0.001, 0.03].map(|seconds| is_awaited(&meter, seconds)), [false, true]);
    assert_eq!(due(&meter, Demand { confirm: true, ..IDLE }), 0.05);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_edges_get_a_fresh_reading_of_rapl_soon_and_cause_at_most_twenty_a_second(
        gaps in vec(prop_oneof![9 => 0.0..0.02, 1 => 0.0..0.4], 1..200),
    ) {
        let ((mut schedule, mut health), mut reads, mut now) = (rapl(), vec![at(0.0)], at(0.0));
        for gap in gaps {
            now = now + Duration::from_secs_f64(gap);
            let (edge, demand) = (now, Demand { edge: Some(now), ..BUSY });
            let due = schedule.due(&health, demand).0;
            if due <= now || schedule.is_awaited(&health, demand, edge, now) {
                now = now.max(due);
                schedule.ask(now, TIMEOUT);
                prop_assert!(schedule.is_awaited(&health, demand, edge, now), "its own reading is not awaited");
                schedule.answer(now, now, Some((&counter(), 1)));
                health.succeed(now);
                reads.push(now);
            }
            prop_assert!(reads[reads.len() - 1] + FRESH >= edge && now <= edge + PACE - FRESH);
        }
        prop_assert!(reads.windows(21).all(|reads| reads[20].since(reads[0]) > Duration::from_secs(1)));
    }
}

#[test]
fn a_meter_on_the_network_is_neither_read_nor_awaited_for_an_edge() {
    let meter = read(Schedule::new(Link::Network, None, false), &counter(), 0.01);
    assert_eq!((due(&meter, edge(4.9)), is_awaited(&meter, 4.9)), (5.0, false));
}

#[test]
fn a_surprising_reading_or_a_lost_reply_is_followed_by_another_request_at_once() {
    let mut meter = on_bmc(0.01);
    assert_eq!(due(&meter, Demand { confirm: true, ..IDLE }), 0.05);
    meter.0.ask(at(5.0), TIMEOUT);
    meter.0.answer(at(5.0), at(6.0), None);
    meter.1.fail(Fault::failing("timed out"));
    assert_eq!(due(&meter, IDLE), 6.025);
}

#[test]
fn nothing_waits_for_a_meter_that_is_slow_overdue_or_has_timed_out() {
    assert!(!is_awaited(&on_bmc(0.3), 5.0));
    let mut meter = on_bmc(0.01);
    meter.0.ask(at(5.0), TIMEOUT);
    assert_eq!([5.1, 5.3].map(|seconds| is_awaited(&meter, seconds)), [true, false]);
    assert!(meter.0.answer(at(5.0), at(15.0), None));
    meter.1.fail(Fault::failing("timed out"));
    assert!(!is_awaited(&meter, 15.1));
}

#[test]
fn a_late_answer_is_discarded_and_the_meter_is_read_again() {
    for abandoned in [false, true] {
        let mut meter = on_bmc(0.01);
        meter.0.ask(at(5.0), TIMEOUT);
        if abandoned {
            meter.0.abandon(at(5.0), TIMEOUT);
        }
        assert!(!meter.0.answer(at(5.0), at(if abandoned { 5.0 } else { 9.0 }), Some((&counter(), 1))));
        assert_eq!(due(&meter, IDLE), 5.05);
        assert!(meter.0.answer(at(9.0), at(if abandoned { 9.0 } else { 13.0 }), Some((&counter(), 1))));
    }
}

#[test]
fn a_step_is_the_first_after_the_samplers_start_or_after_the_node_was_empty_for_15_s() {
    let mut activity = Activity::new(at(0.0));
    let first_steps = [3.0, 4.0, 18.0, 33.0, 34.0].map(|seconds| {
        activity.note_steps(at(seconds));
        activity.first_step
    });
    assert_eq!(first_steps, [3.0, 3.0, 3.0, 33.0, 33.0].map(|seconds| Some(at(seconds))));
}
