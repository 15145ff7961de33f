use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::Wrap;
use crate::testing::{at, joules, seeded, watts};

const LIMIT: Power = Power::from_whole(30_000);
const RAPL_RANGE: u64 = 262_143_328_850;

fn record(channel: &mut Channel, value: Value, seconds: f64) -> Result<Vec<EventKind>, Rejection> {
    let mut events = Vec::new();
    let recorded =
        channel.record(value, at(seconds), Context { limit: LIMIT, ..Context::default() }, &mut events);
    channel.missing_since = channel.missing_since.or(recorded.err().map(|_| at(seconds)));
    recorded.map(|()| events)
}

fn total(channel: &Channel) -> Energy {
    channel.history.last().unwrap_or_default().total
}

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

/// A channel that has been given `values`, `period` seconds apart.
fn after(period: f64, values: impl IntoIterator<Item = Value>) -> Channel {
    let mut channel = Channel::default();
    for (index, value) in values.into_iter().enumerate() {
        let _ = record(&mut channel, value, index as f64 * period);
    }
    channel
}

/// The joules that are counted from these raw values of an XCC counter, read `period` seconds apart.
fn counted(period: f64, raw: &[u64]) -> u64 {
    total(&after(period, raw.iter().copied().map(xcc))).whole()
}

#[test]
fn a_wrap_loses_nothing() {
    assert_eq!(counted(1.0, &[4_294_967_000, 4_294_967_200, 304]), 600);
    assert_eq!(counted(10.0, &[4_294_960_000, 4_294_967_000, 704, 1704]), 9000);
    assert_eq!(total(&after(1.0, [262_143_000_000, 671_150].map(rapl))), joules(1));
}

#[test]
fn a_counter_that_keeps_its_power_needs_no_second_reading_whatever_the_model_expects() {
    let is_held = |raw| {
        let mut channel = after(1.0, [1000, 2500, 4000].map(xcc));
        let context = Context { limit: LIMIT, expected: Some(joules(1000)), ..Context::default() };
        channel.record(xcc(raw), at(3.0), context, &mut Vec::new()).unwrap();
        channel.awaits_confirmation()
    };
    assert_eq!([5500, 6000].map(is_held), [false, true]);
}

#[test]
fn a_reset_is_believed_at_the_second_reading_and_its_gap_is_estimated() {
    assert_eq!(counted(1000.0, &[1_000_000, 1_500_000, 100]), 500_000);
    // 500 W for the gap, and then what the new counter counted.
    assert_eq!(counted(1000.0, &[1_000_000, 1_500_000, 100, 400_100]), 500_000 + 500_000 + 400_000);
}

#[test]
fn a_restarted_counters_value_is_a_lower_limit_for_its_gap() {
    assert_eq!(counted(10.0, &[1_000_000, 1_001_000, 8000, 9000]), 1000 + 8000 + 1000);
}

#[test]
fn a_rapl_reset_is_not_mistaken_for_a_wrap() {
    let micro = [200_000, 201_000, 500, 1500].map(|raw| rapl(raw * 1_000_000));
    assert_eq!(total(&after(10.0, micro)).whole(), 3000);
}

#[test]
fn a_single_impossible_reading_is_dropped_and_is_not_the_new_baseline() {
    for wrong in [0, 77, 3_000_000_000, u32::MAX.into()] {
        assert_eq!(counted(1.0, &[1_000_000, 1_000_300, wrong, 1_000_900]), 900, "{wrong}");
        assert_eq!(counted(1.0, &[1_000_000, 1_000_300, wrong, wrong, wrong, 1_001_500]), 1500, "{wrong}");
    }
}

#[test]
fn a_zero_is_not_mistaken_for_a_wrap() {
    assert_eq!(
        total(&after(10.0, [262_000, 262_050, 0, 262_100].map(|raw| rapl(raw * 1_000_000)))),
        joules(100)
    );
}

#[test]
fn a_spike_within_the_limit_is_dropped() {
    let channel = after(2.0, [1_000_000, 1_000_600, 1_020_000, 1_001_800].map(xcc));
    assert_eq!((total(&channel), channel.power), (joules(1800), Some(watts(300))));
}

#[test]
fn a_spike_right_after_a_reset_is_dropped() {
    assert_eq!(counted(1.0, &[1_000_000, 1_000_300, 100, 16_784, 700, 1000]), 1500);
}

#[test]
fn a_wrong_first_reading_adds_no_energy() {
    assert_eq!(counted(1.0, &[3_000_000_000, 1_000_000, 1_000_300]), 300);
}

#[test]
fn a_counter_that_fails_in_its_first_seconds_is_still_estimated() {
    let channel = after(1.0, [1000, 1300].map(xcc));
    assert_eq!(channel.total_at(at(10.0)), joules(3000));
}

#[test]
fn a_lost_counter_is_back_once_its_increase_is_confirmed_even_a_second_later() {
    let mut channel = after(1.0, [1000, 2200].map(xcc));
    channel.lost_at = Some(at(61.0));
    (100..102).for_each(|second| _ = record(&mut channel, xcc(1000 + 1200 * second), second as f64).unwrap());
    assert_eq!((total(&channel), channel.lost_at), (joules(1200 * 101), None));
}

#[test]
fn a_reset_is_not_mistaken_for_a_wrap_when_the_next_reading_comes_late() {
    let mut channel = after(1.0, [4_294_000_000, 4_294_000_300, 4_294_000_600, 100].map(xcc));
    record(&mut channel, xcc(100 + 18_000), 63.0).unwrap();
    assert_eq!(total(&channel), joules(63 * 300));
}

#[test]
fn an_odometer_limits_the_estimate_of_a_gap() {
    let dell = |power, hours: u64| {
        Value::Watts(watts(power), Some(Odometer { energy: joules(hours * 3600), resolution: joules(3600) }))
    };
    for (hours, expected) in [(1100, 360_000 - 3600), (1010, 36_000), (3, 36_000)] {
        let mut channel = after(1.0, [dell(100, 1000)]);
        channel.missing_since = Some(at(1.0));
        record(&mut channel, dell(100, hours), 360.0).unwrap();
        assert_eq!(total(&channel).whole(), expected);
    }
}

#[test]
fn a_reading_from_before_the_last_adds_no_time() {
    let mut channel = after(10.0, [100, 100].map(|power| Value::watts(watts(power))));
    record(&mut channel, Value::watts(watts(100)), 5.0).unwrap();
    assert_eq!(total(&channel), joules(1000));
}

#[test]
fn a_spike_that_the_next_reading_repeats_is_taken_back() {
    assert_eq!(counted(1.0, &[1_000_000, 1_000_300, 1_016_984, 1_017_284, 1_001_200, 1_001_500]), 1500);
}

#[test]
fn a_long_spike_is_taken_back_at_slow_polls_and_also_after_a_low_glitch() {
    let off = |period: f64, offsets: [i64; 8]| {
        let raw =
            (0..).zip(offsets).map(|(index, off)| (1_000_000 + 300 * index * period as i64 + off) as u64);
        counted(period, &Vec::from_iter(raw)) as i64 - 7 * 300 * period as i64
    };
    assert_eq!(off(1.0, [0, 0, 0, 8000, 8000, -9000, 0, 0]), 0);
    assert_eq!(off(2.0, [0, 0, 4000, 4000, 4000, 0, 0, 0]), 0);
}

#[test]
fn a_zero_drops_the_value_that_waits_for_confirmation() {
    assert!(!after(1.0, [1000, 1300, 9000, 0].map(xcc)).awaits_confirmation());
}

#[test]
fn a_young_counter_that_restarts_keeps_its_energy_and_one_that_spiked_does_not() {
    let gpu =
        |period, raw: [u64; 6]| total(&after(period, raw.map(|raw| Value::counter(joules(raw))))).whole();
    // The gap is estimated at the 300 W from before it, whatever the load does afterwards.
    assert_eq!(gpu(1.0, [100, 400, 700, 1000, 250, 550]), 900 + 300 + 300);
    assert_eq!(gpu(1.0, [100, 400, 700, 1000, 250, 310]), 900 + 300 + 60);
    assert_eq!(gpu(30.0, [100, 9100, 18_100, 27_100, 8000, 17_000]), 27_000 + 9000 + 9000);
    assert_eq!(gpu(1.0, [100, 400, 17_000, 17_300, 1300, 1600]), 1500);
}

#[test]
fn a_surprising_reading_changes_neither_the_total_nor_the_power_until_it_is_confirmed() {
    let counter = [1000, 1150, 2050, 2950].map(xcc);
    let power = [150, 150, 900, 900].map(|power| Value::watts(watts(power)));
    for (values, confirmed) in [(counter, 1950), (power, 150 + 525 + 900)] {
        let held = after(1.0, values.into_iter().take(3));
        assert_eq!((held.total_at(at(2.0)), held.power), (joules(300), Some(watts(150))));
        assert_eq!(total(&after(1.0, values)), joules(confirmed));
    }
}

#[test]
fn a_counter_that_moves_every_few_seconds_is_coarse_and_nothing_is_added_to_it() {
    for tick in [2, 5, 15] {
        // 900 W and 150 W in turn, for 7 s each.
        let used = |second: u64| {
            (0..second / tick * tick).map(|at| if at / 7 % 2 == 0 { 900 } else { 150 }).sum::<u64>()
        };
        let mut channel = Channel::default();
        (0..=121)
            .for_each(|second| _ = record(&mut channel, xcc(1000 + used(second)), second as f64).unwrap());
        assert_eq!((total(&channel), channel.counter.unwrap().tick.as_secs()), (joules(used(120)), tick));
    }
}

#[test]
fn a_coarse_counter_is_quick_again_after_four_quick_changes() {
    let mut channel = after(0.5, (0..12).map(|index| xcc(1000 + index / 2 * 100)));
    let is_coarse = (0..5u32).map(|index| {
        record(&mut channel, xcc(1600 + u64::from(index) * 20), 6.0 + f64::from(index) * 0.2).unwrap();
        channel.counter.unwrap().is_coarse()
    });
    assert_eq!(is_coarse.collect::<Vec<_>>(), [true, true, true, true, false]);
}

#[test]
fn a_step_is_not_charged_for_energy_from_before_its_start_however_recent_the_last_reading_is() {
    let mut channel = after(1.0, [0, 200_000_000].map(rapl));
    let context = Context { limit: LIMIT, edges: &[at(1.04)], ..Context::default() };
    // The power has risen from 200 W to 700 W.
    channel.record(rapl(228_700_000), at(1.041), context, &mut Vec::new()).unwrap();
    assert_eq!(channel.total_at(at(1.04)), joules(228));
}

#[test]
fn watts_close_the_edge_that_a_counter_left_open() {
    let mut channel = after(1.0, [1000, 1100].map(xcc));
    let context = Context { limit: LIMIT, edges: &[at(1.5)], ..Context::default() };
    channel.record(xcc(1200), at(2.0), context, &mut Vec::new()).unwrap();
    assert!(channel.history.open_edge.is_some());
    record(&mut channel, Value::watts(watts(100)), 3.0).unwrap();
    assert_eq!((channel.history.open_edge, total(&channel)), (None, joules(300)));
}

#[test]
fn a_counter_that_stands_still_for_long_is_broken_and_is_estimated_whether_or_not_it_catches_up() {
    for last in [2300 + 40 * 100, 2300 + 1000] {
        assert_eq!(counted(10.0, &[1300, 2300, 2300, 2300, 2300, last]), 5000);
    }
    let mut channel = after(10.0, [1000, 1300, 1300].map(xcc));
    assert_eq!(record(&mut channel, xcc(1300), 27.0), Err(Rejection::Standstill(joules(1300))));
}

#[test]
fn the_missed_wraps_of_an_unread_counter_are_estimated() {
    let mut channel = after(10.0, [1, 3_500_000_001].map(rapl));
    let events = record(&mut channel, rapl(703_500_000_001), 2010.0).unwrap();
    assert_eq!((total(&channel), events), (joules(703_500), vec![EventKind::Counter(CounterEvent::Lapped)]));
}

#[test]
fn a_counters_watts_are_taken_over_two_seconds() {
    assert_eq!(after(0.2, [10, 20, 30].map(xcc)).power, None);
    // Ticks make single intervals read 200 W and 400 W.
    assert_eq!(after(0.5, [100, 200, 400, 500, 700, 800].map(xcc)).power, Some(watts(300)));
}

#[test]
fn watts_are_integrated_and_impossible_or_unconfirmed_ones_dropped() {
    let used = |period, readings: &[u64]| {
        total(&after(period, readings.iter().map(|&power| Value::watts(watts(power)))))
    };
    assert_eq!(used(30.0, &[350, 350]), joules(10_500));
    for wrong in [65_000, 16_684, 44] {
        assert_eq!(used(1.0, &[200, 300, wrong, 300]), joules(250 + 600), "{wrong}");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_correct_counter_is_followed_exactly(start in 0..RAPL_RANGE, phases in vec((1..60u64, 1..2000u64), 1..60)) {
        let (mut channel, mut seconds, mut used) = (after(1.0, [rapl(start)]), 0, 0);
        for (time, power) in phases {
            (seconds, used) = (seconds + time, used + time * power);
            record(&mut channel, rapl(start + used * 1_000_000), seconds as f64).unwrap();
        }
        record(&mut channel, rapl(start + used * 1_000_000), seconds as f64).unwrap();
        prop_assert_eq!(total(&channel), joules(used));
    }

    #[test]
    fn whatever_a_meter_says_the_total_stays_within_the_limit(samples in vec((0..3u8, any::<u64>(), 0..64u32), 1..50)) {
        let value = |&(kind, raw, shift): &(u8, u64, u32)| match kind {
            0 => xcc((raw >> shift) % (1 << 32)),
            1 => Value::counter(Energy::from_micro(raw >> shift)),
            _ => Value::watts(Power::from_micro(raw >> shift)),
        };
        let channel = after(10.0, samples.iter().map(value));
        prop_assert!((Energy::ZERO..=LIMIT * Duration::from_secs(11 * samples.len() as u64)).contains(&total(&channel)));
    }
}
