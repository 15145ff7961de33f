//! Dates and times as programs and spreadsheets write them in a table.

use jiff::civil::{Date, DateTime, Time};
use jiff::fmt::temporal::Pieces;
use jiff::tz::{Offset, TimeZone};
use jiff::{Timestamp, ToSpan};

/// The names of zones that European sources put after a time, with their hours east of UTC.
const ZONES: [(&str, i8); 9] = [
    ("UTC", 0),
    ("GMT", 0),
    ("WET", 0),
    ("BST", 1),
    ("WEST", 1),
    ("CET", 1),
    ("CEST", 2),
    ("EET", 2),
    ("EEST", 3),
];
/// Forms of a date that have one meaning. `%y` comes first, because `%Y` would read 25 as the year 25.
const DATES: [&str; 11] = [
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%d.%m.%y",
    "%d.%m.%Y",
    "%b %d, %Y",
    "%B %d, %Y",
    "%d %b %Y",
    "%d %B %Y",
    "%d-%b-%y",
    "%d-%b-%Y",
];
const DAY_FIRST: [&str; 3] = ["%d/%m/%y", "%d/%m/%Y", "%d-%m-%Y"];
const MONTH_FIRST: [&str; 3] = ["%m/%d/%y", "%m/%d/%Y", "%m-%d-%Y"];
const CLOCKS: [&str; 4] = ["%H:%M", "%H:%M:%S%.f", "%I:%M %p", "%I:%M:%S %p"];
/// A year outside these means that the text was misread.
const YEARS: std::ops::RangeInclusive<i16> = 1970..=2200;

/// A time on the clock, with its offset from UTC if the text gave one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WrittenTime {
    pub civil: DateTime,
    pub offset: Option<Offset>,
}

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum BadTime {
    #[error("it should be like 2025-05-31T23:00")]
    Unreadable,
    #[error("the day or the month could come first; write it like 2025-05-31T23:00")]
    DayOrMonth,
}

/// Reads the times of one file. A date such as 31/05/2025 shows how to read 01/06/2025 after it.
#[derive(Clone, Copy, Debug, Default)]
pub struct TimeReader {
    pub day_first: Option<bool>,
}

impl TimeReader {
    /// Reads a date with or without a time of day, or Unix seconds.
    pub fn read(&mut self, text: &str) -> Result<WrittenTime, BadTime> {
        let time = match iso(text).or_else(|| unix_seconds(text)) {
            Some(time) => time,
            None => self.read_other(text)?,
        };
        if YEARS.contains(&time.civil.year()) { Ok(time) } else { Err(BadTime::Unreadable) }
    }

    fn read_other(&mut self, text: &str) -> Result<WrittenTime, BadTime> {
        let named = ZONES.iter().find_map(|&(name, hours)| {
            let rest = text.trim_end_matches(')').strip_suffix(name)?;
            Some((rest.trim_end_matches(['(', ' ']), Some(Offset::constant(hours))))
        });
        let (text, offset) = named.unwrap_or((text, None));
        let Some(colon) = text.find(':') else {
            return Ok(WrittenTime { civil: self.date(text)?.into(), offset });
        };
        let (date, clock) = text.split_at(text[..colon].trim_end_matches(|c: char| c.is_ascii_digit()).len());
        let date = self.date(date.trim_end_matches([' ', 'T', ',']))?;
        let civil = match clock {
            "24:00" | "24:00:00" => DateTime::from(date).saturating_add(1.day()),
            clock => date.to_datetime(time_of_day(clock).ok_or(BadTime::Unreadable)?),
        };
        Ok(WrittenTime { civil, offset })
    }

    fn date(&mut self, text: &str) -> Result<Date, BadTime> {
        let read = |forms: &[&str]| {
            // A failed attempt is slow, so only the forms that have the text's separators are tried.
            let fits =
                |form: &&&str| ['/', '.', '-'].iter().all(|&mark| form.contains(mark) == text.contains(mark));
            let mut dates = forms.iter().filter(fits).filter_map(|form| Date::strptime(form, text).ok());
            dates.find(|date| YEARS.contains(&date.year()))
        };
        match (read(&DAY_FIRST), read(&MONTH_FIRST)) {
            (None, None) => {
                read(&DATES).or_else(|| format!("{text}-01").parse().ok()).ok_or(BadTime::Unreadable)
            }
            (Some(one), Some(other)) if one == other => Ok(one),
            (Some(one), Some(other)) => {
                Ok(if self.day_first.ok_or(BadTime::DayOrMonth)? { one } else { other })
            }
            (one, other) => {
                let agrees = *self.day_first.get_or_insert(one.is_some()) == one.is_some();
                one.or(other).filter(|_| agrees).ok_or(BadTime::DayOrMonth)
            }
        }
    }
}

fn iso(text: &str) -> Option<WrittenTime> {
    // Without this, a number of eight digits would be a date.
    if text.as_bytes().get(4) != Some(&b'-') {
        return None;
    }
    let pieces = Pieces::parse(text).ok()?;
    let civil = pieces.date().to_datetime(pieces.time().unwrap_or_default());
    Some(WrittenTime { civil, offset: pieces.to_numeric_offset() })
}

fn unix_seconds(text: &str) -> Option<WrittenTime> {
    let digits = Some(text.strip_suffix(".0").unwrap_or(text)).filter(|digits| digits.len() == 10)?;
    let time = Timestamp::from_second(digits.parse::<u32>().ok()?.into()).ok()?;
    Some(WrittenTime { civil: Offset::UTC.to_datetime(time), offset: Some(Offset::UTC) })
}

/// Reads `23:00`, `23:00:00` or `11:00 PM`.
pub fn time_of_day(text: &str) -> Option<Time> {
    CLOCKS.iter().find_map(|form| Time::strptime(form, text).ok())
}

impl WrittenTime {
    /// The earliest and the latest instant that this can mean in `zone`. They differ only in the hour
    /// that comes twice when clocks go back. A time in the hour that clocks skip is moved forward.
    pub fn instants(self, zone: &TimeZone) -> [Timestamp; 2] {
        let (first, last) = match self.offset {
            Some(offset) => (offset.to_timestamp(self.civil), offset.to_timestamp(self.civil)),
            None => {
                let candidates = zone.to_ambiguous_timestamp(self.civil);
                (candidates.compatible(), candidates.later())
            }
        };
        // These fail only for years that `read` refuses.
        [first.unwrap_or_default(), last.unwrap_or_default()]
    }

    /// Whether the clocks of `zone` skipped this time.
    pub fn is_skipped(self, zone: &TimeZone) -> bool {
        self.offset.is_none() && zone.to_datetime(self.instants(zone)[0]) != self.civil
    }
}

/// "2025-06-01 00:00 +02:00", with the seconds if there are any.
pub fn shown(time: Timestamp, zone: &TimeZone) -> String {
    let clock = if time.as_second() % 60 == 0 { "%F %H:%M" } else { "%F %T" };
    let offset = if zone.to_offset(time) == Offset::UTC { "UTC" } else { "%:z" };
    time.to_zoned_datetime(zone.clone()).strftime(&format!("{clock} {offset}")).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn utc(reader: &mut TimeReader, text: &str) -> Result<String, BadTime> {
        Ok(reader.read(text)?.instants(&TimeZone::UTC)[0].to_string())
    }

    #[test]
    fn one_instant_is_read_from_all_its_spellings() {
        for text in [
            "2025-05-31T23:00Z",
            "2025-05-31 23:00:00",
            "2025-06-01T01:00:00+02:00",
            "2025/05/31 23:00",
            "31.05.2025 23:00",
            "31.05.25 23:00:00",
            "5/31/2025 11:00:00 PM",
            "31/05/25 23:00",
            "01.06.2025 01:00:00 (CEST)",
            "2025-05-31 23:00 UTC",
            "May 31, 2025 11:00 PM",
            "1748732400",
        ] {
            assert_eq!(
                utc(&mut TimeReader::default(), text).as_deref(),
                Ok("2025-05-31T23:00:00Z"),
                "{text}"
            );
        }
    }

    #[test]
    fn the_order_of_day_and_month_is_learned_and_never_guessed() {
        let mut reader = TimeReader::default();
        assert_eq!(utc(&mut reader, "01/06/2025"), Err(BadTime::DayOrMonth));
        utc(&mut reader, "31/05/2025").unwrap();
        assert_eq!(utc(&mut reader, "01/06/2025 0:00").unwrap(), "2025-06-01T00:00:00Z");
        assert_eq!(utc(&mut reader, "06/30/2025"), Err(BadTime::DayOrMonth));
    }

    #[test]
    fn a_number_is_not_a_time() {
        for text in ["45808.958", "20250531", "2025", "23:00", "0.30", "", "-123456789"] {
            assert_eq!(TimeReader::default().read(text), Err(BadTime::Unreadable), "{text}");
        }
    }
}
