//! How one file writes numbers and times.

use jiff::Timestamp;
use jiff::tz::TimeZone;
use sjoule_node::text::shortened;

use super::layout::{Cells, Column, Layout};
use super::values;
use crate::input::decode;
use crate::input::written::TimeReader;

/// A date such as `2025-05-31`.
type DateText = [u8; 10];

#[derive(Clone)]
pub struct Style {
    pub thousands: Option<char>,
    times: TimeReader,
    zone: TimeZone,
    /// The Unix time at which some recent dates began, unless the clocks changed on that date. Rows have few
    /// different dates, and reading each time in full would take a sixth of a report's time.
    midnights: [(DateText, Option<i64>); 32],
}

impl Style {
    pub fn new() -> Self {
        Self {
            thousands: None,
            times: TimeReader::default(),
            zone: TimeZone::system(),
            midnights: Default::default(),
        }
    }

    /// Learns from the `cells` of a line. This is done before reading, so that it also helps with earlier lines.
    pub fn learn(&mut self, cells: &Cells, layout: &Layout) {
        let cell = |column| Some(decode(cells.get(layout.place(column)?)?.trim_ascii()));
        if cells.len() == layout.width {
            let energy = cell(Column::ConsumedEnergyRaw).or_else(|| cell(Column::ConsumedEnergy));
            self.thousands = self.thousands.or_else(|| values::thousands_separator(&energy?));
            [Column::Start, Column::End]
                .into_iter()
                .filter_map(cell)
                .for_each(|time| _ = self.times.read(&time));
        }
    }

    /// The earliest and the latest instant that `text` can mean.
    pub fn instants(&mut self, what: &str, text: &str) -> Result<Option<[Timestamp; 2]>, String> {
        if let Some(time) = self.on_ordinary_day(text) {
            return Ok(Some([time; 2]));
        }
        if !text.starts_with(|first: char| first.is_ascii_digit()) && values::is_unknown(text) {
            return Ok(None);
        }
        let time = self
            .times
            .read(text)
            .map_err(|why| format!("the {what} is \"{}\"; {why}", shortened(text, 40)))?;
        Ok(Some(time.instants(&self.zone)))
    }

    /// Reads sacct's own form, `2025-05-31T23:00:00`, if the clocks did not change on that date.
    fn on_ordinary_day(&mut self, text: &str) -> Option<Timestamp> {
        let (date, &[b'T', h0, h1, b':', m0, m1, b':', s0, s1]) =
            text.as_bytes().split_first_chunk::<10>()?
        else {
            return None;
        };
        let number = |[tens, ones]: [u8; 2], limit: u8| {
            let (tens, ones) = (char::from(tens).to_digit(10)?, char::from(ones).to_digit(10)?);
            Some(i64::from(10 * tens + ones)).filter(|&number| number < limit.into())
        };
        let seconds = 3600 * number([h0, h1], 24)? + 60 * number([m0, m1], 60)? + number([s0, s1], 60)?;
        let (known, midnight) = &mut self.midnights[number([date[8], date[9]], 32)? as usize];
        if known != date {
            let at = |clock| {
                let time = TimeReader::default().read(&format!("{}T{clock}", text.get(..10)?)).ok()?;
                Some(time.instants(&self.zone).map(Timestamp::as_second))
            };
            let ends = at("00:00:00").zip(at("23:59:59"));
            let ordinary =
                ends.filter(|&(first, last)| first[0] == first[1] && last == [first[0] + 86_399; 2]);
            (*known, *midnight) = (*date, ordinary.map(|(first, _)| first[0]));
        }
        Timestamp::from_second((*midnight)? + seconds).ok()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(sjoule_energy::testing::seeded())]

        /// The clocks change on 30 March and on 26 October.
        #[test]
        fn remembering_dates_changes_no_time(
            times in prop::collection::vec("2025-(03|10)-(2[5-7]|3[0-2])T(0[0-3]|2[34]):[056][09]:[05]9", 1..20),
        ) {
            let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
            let mut style = Style { zone: zone.clone(), ..Style::new() };
            for text in times {
                let in_full = TimeReader::default().read(&text).ok().map(|time| time.instants(&zone));
                prop_assert_eq!(style.instants("start", &text).ok().flatten(), in_full);
            }
        }
    }
}
