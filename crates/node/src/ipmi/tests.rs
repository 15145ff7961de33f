use proptest::collection::vec;
use proptest::prelude::*;
use sjoule_energy::testing::{seeded, watts};
use sjoule_energy::{Energy, Power, Value};

use super::sdr::Sensor;
use super::testing::{sdr_record, xcc_counter, xcc_watts};
use super::*;

#[test]
fn xcc_watts_are_the_sum_over_the_count_and_a_count_of_0_is_an_error() {
    assert_eq!(xcc::decode_energy(&xcc_watts(100, 35_000)).unwrap(), Value::watts(watts(350)));
    assert!(matches!(xcc::decode_energy(&xcc_watts(0, 35_000)), Err(Error::Nonsense("no samples"))));
}

#[test]
fn xcc_zeros_ones_and_short_replies_are_errors() {
    for reply in [&[0; 14][..], &[0xFF; 14], &[0xFF; 38], &[1, 2], &[1; 20]] {
        assert!(xcc::decode_energy(reply).is_err(), "{reply:?}");
    }
}

#[test]
fn dcmi_lists_its_periods_in_mixed_units() {
    assert_eq!(dcmi::decode_shortest_period(&[0xDC, 1, 5, 2, 3, 0x41, 0x3F, 0x81]).unwrap(), Some(0x41));
}

#[test]
fn a_busy_bmc_is_asked_three_times() {
    for (busy, answered) in [(2, true), (3, false)] {
        let mut codes = std::iter::repeat_n(0xC0, busy).chain([0]);
        let bmc = Bmc::over(move |_: &Request| Ok((codes.next().unwrap(), vec![])));
        assert_eq!(bmc.ask_with_retries(&Request::new(6, 1, &[]), |_| Ok(())).is_ok(), answered);
    }
}

fn converted(edit: impl FnOnce(&mut [u8]), raw: u8) -> Option<Power> {
    let mut record = sdr_record(1, 7, "x");
    edit(&mut record);
    Sensor::decode(&record).unwrap().decode_reading(&[raw, 0x40]).unwrap()
}

#[test]
fn sdr_factors_are_signed() {
    assert_eq!(converted(|record| record[26..28].copy_from_slice(&[0x80, 0xC0]), 200), Some(watts(72)));
    // M = -2 on a two's complement -100, and then 10 to the power of -1.
    let edit =
        |record: &mut [u8]| (record[20], record[24], record[25], record[29]) = (0x80, 0xFE, 0xC0, 0xF0);
    assert_eq!(converted(edit, 0x9C), Some(watts(20)));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn the_xcc_counter_reads_back(millijoules in 1..(1u64 << 32) * 1000) {
        let Value::Counter(counter) = xcc::decode_energy(&xcc_counter(millijoules)).unwrap() else { panic!() };
        prop_assert_eq!(counter.energy, Energy::from_milli(millijoules));
    }

    #[test]
    fn the_aem_counter_is_big_endian(millijoules in 1..1u64 << 50) {
        let reply = [&aem::IDS[0][..], &millijoules.to_be_bytes()].concat();
        prop_assert_eq!(aem::decode_energy(aem::IDS[0], &reply).unwrap(), Energy::from_milli(millijoules));
        prop_assert!(aem::decode_energy(aem::IDS[1], &reply).is_err());
    }

    #[test]
    fn watts_are_read_only_from_a_complete_reply(power in 0..u16::MAX, cut in 1..18usize) {
        let [low, high] = power.to_le_bytes();
        let expected = Some(watts(power.into()));
        let dcmi = [&[0xDC, low, high][..], &[9; 14], &[0x40]].concat();
        prop_assert_eq!(dcmi::decode_power(&dcmi).ok().map(|(power, _)| power), expected);
        prop_assert!(dcmi::decode_power(&dcmi[..dcmi.len() - cut]).is_err());
        let nm = [&[0x57, 1, 0, low, high][..], &[9; 14], &[0x50]].concat();
        prop_assert_eq!(nm::decode_power(&nm).ok(), expected);
        prop_assert!(nm::decode_power(&nm[..nm.len() - cut]).is_err());
        prop_assert_eq!(dell::decode_power(&[low, high, 1, 2]).ok(), expected);
    }

    #[test]
    fn a_mangled_sdr_record_is_refused_or_gives_watts_that_are_not_negative(
        edits in vec((0..50usize, any::<u8>()), 0..12), length in 0..60usize, reply in vec(any::<u8>(), 0..4),
    ) {
        let mut record = sdr_record(1, 7, "System Power");
        edits.into_iter().for_each(|(index, byte)| record[index] = byte);
        record.truncate(length);
        let power = Sensor::decode(&record).ok().and_then(|sensor| sensor.decode_reading(&reply).ok()?);
        prop_assert!(power.is_none_or(|power| power >= Power::ZERO && record.len() >= 30));
    }
}
