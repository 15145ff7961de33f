use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::energy::Wrap;
use crate::testing::{at, joules, seeded, watts};

const LIMIT: Power = Power::from_whole(30_000);
const RAPL_RANGE: u64 = 262_143_328_850;

fn xcc(raw: u64) -> Value {
    Value::Counter(Counter {
        energy: joules(raw),
        wrap: Some(Wrap { range: joules(1 << 32), ceiling: None }),
    })
}

fn rapl(micro: u64) -> Value {
    let wrap = Wrap { range: Energy::from_micro(RAPL_RANGE), ceiling: Some(watts(2500)) };
    Value::Counter(Counter { energy: Energy::from_micro(micro % RAPL_RANGE), wrap: Some(wrap) })
}

/// The tally after samples that lie `period` seconds apart.
fn after(period: f64, values: impl IntoIterator<Item = Value>) -> Integrator {
    let mut tally = Integrator::default();
    for (index, value) in values.into_iter().enumerate() {
        let _ = tally.record(value, at(index as f64 * period), LIMIT);
    }
    tally
}

fn counted(period: f64, raw: &[u64]) -> u64 {
    after(period, raw.iter().copied().map(xcc)).total.whole()
}

#[test]
fn a_wrap_loses_nothing() {
    assert_eq!(counted(1.0, &[4_294_967_000, 4_294_967_200, 304]), 600);
    assert_eq!(counted(10.0, &[4_294_960_000, 4_294_967_000, 704, 1704]), 9000);
    assert_eq!(after(1.0, [262_143_000_000, 671_150].map(rapl)).total, joules(1));
}

#[test]
fn a_reset_is_believed_at_the_second_reading_and_its_gap_is_estimated() {
    assert_eq!(counted(1000.0, &[1_000_000, 1_500_000, 100]), 500_000);
    // 500 W for the gap, and then what the new counter counted.
    assert_eq!(counted(1000.0, &[1_000_000, 1_500_000, 100, 400_100]), 500_000 + 500_000 + 400_000);
}

#[test]
fn a_restarted_counter_shows_the_least_that_its_gap_used() {
    assert_eq!(counted(10.0, &[1_000_000, 1_001_000, 8000, 9000]), 1000 + 8000 + 1000);
}

#[test]
fn a_rapl_reset_does_not_pass_for_a_wrap() {
    let micro = [200_000, 201_000, 500, 1500].map(|raw| rapl(raw * 1_000_000));
    assert_eq!(after(10.0, micro).total.whole(), 3000);
}

#[test]
fn a_single_impossible_reading_is_dropped_and_is_not_the_new_baseline() {
    for lie in [0, 77, 3_000_000_000, u32::MAX.into()] {
        assert_eq!(counted(1.0, &[1_000_000, 1_000_300, lie, 1_000_900]), 900, "{lie}");
        assert_eq!(counted(1.0, &[1_000_000, 1_000_300, lie, lie, lie, 1_001_500]), 1500, "{lie}");
    }
}

#[test]
fn a_zero_is_no_wrap() {
    assert_eq!(
        after(10.0, [262_000, 262_050, 0, 262_100].map(|raw| rapl(raw * 1_000_000))).total,
        joules(100)
    );
}

#[test]
fn a_spike_within_the_limit_is_taken_back() {
    let tally = after(2.0, [1_000_000, 1_000_600, 1_020_000, 1_001_800].map(xcc));
    assert_eq!((tally.total, tally.power), (joules(1800), Some(watts(300))));
}

#[test]
fn a_first_reading_that_lied_invents_nothing() {
    assert_eq!(counted(1.0, &[3_000_000_000, 1_000_000, 1_000_300]), 300);
}

#[test]
fn a_counter_that_stands_still_is_estimated_whether_or_not_it_catches_up() {
    assert_eq!(counted(3.0, &[1000, 1300, 1300, 1300, 1300, 2500]), 1500);
    assert_eq!(counted(3.0, &[1000, 1300, 1300, 1300, 1300, 1600]), 1500);
    let mut tally = after(3.0, [1000, 1300].map(xcc));
    assert_eq!(tally.record(xcc(1300), at(6.0), LIMIT), Err(Rejection::Standstill(joules(1300))));
}

#[test]
fn the_laps_of_a_counter_that_went_unread_are_estimated() {
    let mut tally = after(10.0, [0, 3_500_000_000].map(rapl));
    let (stretch, motion) = tally.record(rapl(3_500_000_000 + 700_000_000_000), at(2010.0), LIMIT).unwrap();
    assert_eq!((stretch.unwrap().energy, motion), (joules(700_000), CounterEvent::Lapped));
}

#[test]
fn a_counters_watts_are_taken_over_two_seconds() {
    assert_eq!(after(0.5, [10, 20, 30, 40].map(xcc)).power, None);
    // Ticks make single intervals read 200 W and 400 W.
    assert_eq!(after(0.5, [100, 200, 400, 500, 700, 800].map(xcc)).power, Some(watts(300)));
}

#[test]
fn a_counter_that_fails_in_its_first_seconds_is_still_bridged() {
    let mut tally = after(1.0, [1000, 1300].map(xcc));
    tally.interrupt();
    assert_eq!(tally.total_at(at(10.0)), joules(3000));
}

#[test]
fn a_reset_does_not_become_a_wrap_by_waiting() {
    let mut tally = after(1.0, [4_294_000_000, 4_294_000_300, 4_294_000_600, 100].map(xcc));
    tally.record(xcc(100 + 18_000), at(63.0), LIMIT).unwrap();
    assert_eq!(tally.total, joules(63 * 300));
}

#[test]
fn watts_are_integrated_and_impossible_ones_dropped() {
    let total = |period, readings: &[u64]| {
        after(period, readings.iter().map(|&power| Value::watts(watts(power)))).total
    };
    assert_eq!(total(30.0, &[350, 350]), joules(10_500));
    assert_eq!(total(1.0, &[100, 300, 65_000, 300]), joules(200 + 600));
}

#[test]
fn a_coarse_counter_bounds_the_estimate_of_a_gap() {
    let dell = |power, hours: u64| {
        Value::Watts(watts(power), Some(Odometer { energy: joules(hours * 3600), resolution: joules(3600) }))
    };
    for (hours, expected) in [(1100, 360_000 - 3600), (1010, 36_000), (3, 36_000)] {
        let mut tally = after(1.0, [dell(100, 1000)]);
        tally.interrupt();
        tally.record(dell(100, hours), at(360.0), LIMIT).unwrap();
        assert_eq!(tally.total.whole(), expected);
    }
}

#[test]
fn a_reading_from_before_the_last_adds_no_time() {
    let mut tally = after(10.0, [100, 100].map(|power| Value::watts(watts(power))));
    tally.record(Value::watts(watts(100)), at(5.0), LIMIT).unwrap();
    assert_eq!(tally.total, joules(1000));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn an_honest_counter_is_followed_exactly(start in 0..RAPL_RANGE, legs in vec((1..60u64, 1..2000u64), 1..60)) {
        let (mut tally, mut seconds, mut used) = (after(1.0, [rapl(start)]), 0, 0);
        for (time, power) in legs {
            (seconds, used) = (seconds + time, used + time * power);
            tally.record(rapl(start + used * 1_000_000), at(seconds as f64), LIMIT).unwrap();
        }
        prop_assert_eq!(tally.total, joules(used));
    }

    #[test]
    fn whatever_a_meter_says_the_total_stays_within_the_limit(samples in vec((0..3u8, any::<u64>(), 0..64u32), 1..50)) {
        let value = |&(kind, raw, shift): &(u8, u64, u32)| match kind {
            0 => xcc((raw >> shift) % (1 << 32)),
            1 => Value::counter(Energy::from_micro(raw >> shift)),
            _ => Value::watts(Power::from_micro(raw >> shift)),
        };
        let tally = after(10.0, samples.iter().map(value));
        prop_assert!((Energy::ZERO..=LIMIT * Duration::from_secs(11 * samples.len() as u64)).contains(&tally.total));
    }
}
