use super::*;
use crate::energy::{Counter, Wrap};
use crate::testing::{at, joules, watts};

const TIMEOUT: Duration = Duration::from_secs(10);
const IDLE: Demand = Demand { edge: None, steps_run: false, jobs_share: false };
const BUSY: Demand = Demand { steps_run: true, ..IDLE };

fn counter() -> Reading {
    Reading::whole_node(Value::counter(joules(1)))
}

/// A meter that was asked at second 0, and answered after `latency` seconds.
fn read(mut schedule: Schedule, reading: &Reading, latency: f64) -> (Schedule, Health) {
    let mut health = Health::default();
    schedule.ask(at(0.0), TIMEOUT);
    assert!(schedule.answer(at(0.0), at(latency), Some((reading, 1))));
    health.succeed(at(0.0));
    (schedule, health)
}

fn due((schedule, health): &(Schedule, Health), demand: Demand) -> f64 {
    schedule.due(health, true, demand).0.since(at(0.0)).as_secs_f64()
}

#[test]
fn a_meter_is_read_as_seldom_as_accuracy_allows() {
    let power = Reading::whole_node(Value::watts(watts(1)));
    let seven = Some(Duration::from_secs(7));
    for (on_bmc, period, reading, latency, idle, busy) in [
        (true, None, counter(), 0.01, 30.0, 30.0),
        (true, None, counter(), 0.3, 30.0, 1.0),
        (true, None, power.clone(), 0.01, 30.0, 1.0),
        (true, seven, power, 0.01, 7.0, 7.0),
        (false, seven, counter(), 0.0, 30.0, 1.0),
    ] {
        let meter = read(Schedule::new(on_bmc, period), &reading, latency);
        assert_eq!((due(&meter, IDLE), due(&meter, BUSY)), (idle, busy), "{meter:?}");
    }
    assert_eq!(
        due(&read(Schedule::new(true, None), &counter(), 0.01), Demand { jobs_share: true, ..BUSY }),
        1.0
    );
}

#[test]
fn a_counter_is_read_well_inside_its_wrap_time() {
    let wrap = Some(Wrap { range: joules(50_000), ceiling: Some(watts(2500)) });
    let reading = Reading::whole_node(Value::Counter(Counter { energy: joules(1), wrap }));
    assert_eq!(due(&read(Schedule::new(false, None), &reading, 0.0), IDLE), 10.0);
}

#[test]
fn edges_share_a_fresh_reading_and_cause_at_most_twenty_a_second() {
    let meter = read(Schedule::new(true, None), &counter(), 0.01);
    let edge = |seconds| Demand { edge: Some(at(seconds)), ..BUSY };
    assert_eq!((due(&meter, edge(0.04)), due(&meter, edge(0.06))), (30.0, 0.05));
    assert_eq!(
        [0.04, 0.06].map(|seconds| meter.0.is_awaited(&meter.1, at(seconds), at(seconds))),
        [false, true]
    );
}

#[test]
fn nothing_waits_for_a_meter_that_is_overdue_or_has_timed_out() {
    let (mut schedule, mut health) = read(Schedule::new(true, None), &counter(), 0.01);
    schedule.ask(at(5.0), TIMEOUT);
    assert_eq!(
        [5.1, 5.3].map(|seconds| schedule.is_awaited(&health, at(seconds), at(seconds))),
        [true, false]
    );
    assert!(schedule.answer(at(5.0), at(15.0), None));
    health.fail(Fault::failing("timed out"));
    assert!(!schedule.is_awaited(&health, at(15.1), at(15.1)));
}

#[test]
fn a_late_answer_is_discarded_and_the_meter_is_read_again() {
    for abandoned in [false, true] {
        let mut meter = read(Schedule::new(true, None), &counter(), 0.01);
        meter.0.ask(at(5.0), TIMEOUT);
        if abandoned {
            meter.0.abandon(at(5.0), TIMEOUT);
        }
        assert!(!meter.0.answer(at(5.0), at(if abandoned { 5.0 } else { 9.0 }), Some((&counter(), 1))));
        assert_eq!(due(&meter, IDLE), 5.05);
        assert!(meter.0.answer(at(9.0), at(if abandoned { 9.0 } else { 13.0 }), Some((&counter(), 1))));
    }
}
