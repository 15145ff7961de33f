//! Ranges of time, and times as the command line takes them.

use std::ops::Range;
use std::time::Duration;

use anyhow::ensure;
use jiff::civil::{Date, DateTime, Time};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Span, Timestamp};
use sjoule_node::records::LATEST;

use crate::input::written::{TimeReader, WrittenTime, shown, time_of_day};

const UNITS: [(&str, i64); 5] =
    [("seconds", 1), ("minutes", 60), ("hours", 3600), ("days", 86_400), ("weeks", 7 * 86_400)];
const NAMED_HOURS: [(&str, i8); 6] =
    [("today", 0), ("midnight", 0), ("elevenses", 11), ("noon", 12), ("fika", 15), ("teatime", 16)];

pub trait TimeRange {
    /// Zero if it ends before it starts.
    fn length(&self) -> Duration;

    /// The part that lies in `other`. It may have no length.
    fn within(&self, other: &Self) -> Self;

    /// The fraction that lies in `other`. For a range of no length, that is 0 or 1.
    fn fraction_within(&self, other: &Self) -> f64;

    /// `count` parts of equal length.
    fn columns(&self, count: usize) -> impl Iterator<Item = Self>;
}

impl TimeRange for Range<Timestamp> {
    #[inline]
    fn length(&self) -> Duration {
        if self.is_empty() {
            Duration::ZERO
        } else {
            self.end.as_duration().saturating_sub(self.start.as_duration()).unsigned_abs()
        }
    }

    fn within(&self, other: &Self) -> Self {
        let start = self.start.max(other.start);
        start..self.end.min(other.end).max(start)
    }

    fn fraction_within(&self, other: &Self) -> f64 {
        if self.is_empty() {
            return f64::from(other.contains(&self.start));
        }
        if other.start <= self.start && self.end <= other.end {
            return 1.0;
        }
        self.within(other).length().div_duration_f64(self.length())
    }

    fn columns(&self, count: usize) -> impl Iterator<Item = Self> {
        let edge = move |index: usize| self.start + self.length().mul_f64(index as f64 / count as f64);
        (0..count).map(move |index| edge(index)..edge(index + 1))
    }
}

/// The time that a bill is for. It includes `since` and not `until`. An end that is not set is open.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct BillingPeriod {
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
}

impl BillingPeriod {
    pub fn new(since: Option<Timestamp>, until: Option<Timestamp>, zone: &TimeZone) -> anyhow::Result<Self> {
        if let Some((since, until)) = since.zip(until) {
            let [from, to] = [since, until].map(|time| shown(time, zone));
            ensure!(since < until, "the period from {from} to {to} is empty; give a --since before --until");
        }
        Ok(Self { since, until })
    }

    pub fn contains(self, time: Timestamp) -> bool {
        self.since.is_none_or(|since| since <= time) && self.until.is_none_or(|until| time < until)
    }

    /// The period of the same length that ends where this one starts. Months and days are those of the calendar.
    pub fn previous(self, zone: &TimeZone) -> Option<Self> {
        let (since, until) = self.since.zip(self.until)?;
        let [first, last] = [since, until].map(|time| zone.to_datetime(time));
        let month = |time: DateTime| i64::from(time.year()) * 12 + i64::from(time.month());
        let earlier = |span: Span| zone.to_timestamp(first.checked_sub(span).ok()?).ok();
        let start = match (first.time() == last.time(), first.day() == last.day()) {
            (true, true) => earlier(Span::new().try_months(month(last) - month(first)).ok()?),
            (true, false) => earlier(Span::new().try_days(last.duration_since(first).as_hours() / 24).ok()?),
            (false, _) => since.checked_sub(until.duration_since(since)).ok(),
        };
        Some(Self { since: start.map(|start| start.max(Timestamp::UNIX_EPOCH)), until: Some(since) })
            .filter(|previous| previous.since.is_some_and(|start| start < since))
    }

    /// Whether any of `span` is in the period. A span of no length is an instant.
    pub(crate) fn overlaps(self, span: &Range<Timestamp>) -> bool {
        self.contains(span.start) || self.since.is_some_and(|since| span.start < since && since < span.end)
    }
}

/// The end of this second, so that a period up to now includes the jobs that have just ended.
pub fn now() -> Timestamp {
    Timestamp::from_second(Timestamp::now().as_second() + 1).unwrap_or(LATEST)
}

/// Reads the value of `--since` or `--until`.
pub fn parse(text: &str) -> Result<Timestamp, &'static str> {
    parse_at(text.trim(), now(), &TimeZone::system())
        .ok_or("give a time such as 2025-05-01, 2025-05-01T08:00, 08:00, today or now-7days")
}

/// Reads the value of `--before`. Unlike [`parse`], it reads a date with a two-digit year day first, as in a file.
pub fn parse_day_first(text: &str) -> Result<Timestamp, &'static str> {
    let written = TimeReader::default().read(text);
    written.map(|time| time.instants(&TimeZone::system())[0]).or_else(|_| parse(text))
}

/// sacct's own forms come first, so `05.01.25` is in May, as it is for sacct.
fn parse_at(text: &str, now: Timestamp, zone: &TimeZone) -> Option<Timestamp> {
    let lower_case = text.to_lowercase();
    if let Some(shift) = lower_case.strip_prefix("now") {
        return shifted(now, shift);
    }
    let local = sacct_form(&lower_case, zone.to_datetime(now).date());
    let written = match local {
        Some((date, time)) => WrittenTime { civil: date.to_datetime(time), offset: None },
        // Refuse `31.05.25`. A user who writes it also means 1 May by `01.05.25`, which is read as 5 January.
        None if text.split(|letter: char| !letter.is_ascii_digit()).all(|number| number.len() < 4) => {
            return None;
        }
        None => TimeReader::default().read(&text.to_uppercase()).ok()?,
    };
    Some(written.instants(zone)[0])
}

/// `shift` is empty, or like `-7days`.
fn shifted(now: Timestamp, shift: &str) -> Option<Timestamp> {
    if shift.starts_with(|first: char| first.is_ascii_digit()) {
        return None;
    }
    let (count, unit) = shift.split_at(shift.find(char::is_alphabetic).unwrap_or(shift.len()));
    let count = if shift.is_empty() { 0 } else { count.trim().parse::<i32>().ok()? };
    let (_, seconds) = UNITS.iter().find(|(name, _)| name.starts_with(unit))?;
    let time = now.checked_add(SignedDuration::from_secs(i64::from(count) * seconds)).ok()?;
    Some(time.clamp(Timestamp::UNIX_EPOCH, LATEST))
}

fn sacct_form(text: &str, today: Date) -> Option<(Date, Time)> {
    if text == "tomorrow" {
        return Some((today.tomorrow().ok()?, Time::midnight()));
    }
    if let Some(&(_, hour)) = NAMED_HOURS.iter().find(|(name, _)| *name == text) {
        return Some((today, Time::new(hour, 0, 0, 0).ok()?));
    }
    match (clock(text), text.split_once('-')) {
        (Some(time), _) => Some((today, time)),
        (None, Some((date, time))) => month_and_day(date, today).zip(clock(time)),
        (None, None) => Some((month_and_day(text, today)?, Time::midnight())),
    }
}

fn clock(text: &str) -> Option<Time> {
    time_of_day(&text.replace(' ', "").replace("am", " am").replace("pm", " pm"))
}

/// Slurm's `MMDD[YY]`, `MM/DD[/YY]` and `MM.DD[.YY]`. A month that has not yet come is last year's.
fn month_and_day(text: &str, today: Date) -> Option<Date> {
    let with_year = |text: &str| {
        ["%m/%d/%y", "%m.%d.%y", "%m%d%y"].iter().find_map(|form| Date::strptime(form, text).ok())
    };
    let separator = ["/", "."].into_iter().find(|separator| text.contains(separator)).unwrap_or_default();
    let has_year = if separator.is_empty() { text.len() != 4 } else { text.matches(separator).count() > 1 };
    if has_year {
        return with_year(text).filter(|_| !separator.is_empty() || text.len() == 6);
    }
    let in_year = |year: i16| with_year(&format!("{text}{separator}{:02}", year % 100));
    in_year(today.year()).filter(|date| date.month() <= today.month()).or_else(|| in_year(today.year() - 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Option<String> {
        let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        parse_at(text, "2025-06-10T12:00:00Z".parse().unwrap(), &zone)
            .map(|time| time.strftime("%F %T").to_string())
    }

    #[test]
    fn the_previous_period_has_as_many_months_or_days_or_seconds() {
        let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let at = |text| parse_at(text, Timestamp::UNIX_EPOCH, &zone);
        for (since, until, earlier) in [
            ("2025-03-01", "2025-04-01", "2025-02-01"),
            ("2025-01-01", "2025-04-01", "2024-10-01"),
            ("2025-03-31", "2025-04-07", "2025-03-24"),
            ("2025-05-01T00:00", "2025-05-01T04:00", "2025-04-30T20:00"),
        ] {
            let previous = BillingPeriod { since: at(since), until: at(until) }.previous(&zone);
            assert_eq!(previous, Some(BillingPeriod { since: at(earlier), until: at(since) }), "{since}");
        }
        assert_eq!(BillingPeriod { since: at("2025-03-01"), until: None }.previous(&zone), None);
    }

    #[test]
    fn saccts_forms_of_time_and_those_of_spreadsheets_are_read() {
        for (text, utc) in [
            ("now", "2025-06-10 12:00:00"),
            ("now-90", "2025-06-10 11:58:30"),
            ("now-1hours", "2025-06-10 11:00:00"),
            ("now+2day", "2025-06-12 12:00:00"),
            ("today", "2025-06-09 22:00:00"),
            ("teatime", "2025-06-10 14:00:00"),
            ("8:30pm", "2025-06-10 18:30:00"),
            ("2025-01", "2024-12-31 23:00:00"),
            ("2025-05-01", "2025-04-30 22:00:00"),
            ("2025-05-01t08:00", "2025-05-01 06:00:00"),
            ("2025-05-01t08:00z", "2025-05-01 08:00:00"),
            ("0501", "2025-04-30 22:00:00"),
            ("050124", "2024-04-30 22:00:00"),
            ("12/24", "2024-12-23 23:00:00"),
            ("05/01/25-08:00", "2025-05-01 06:00:00"),
            ("05.01", "2025-04-30 22:00:00"),
            ("05.01.25", "2025-04-30 22:00:00"),
            ("01.05.2025 08:00", "2025-05-01 06:00:00"),
            ("May 31, 2025 11:00 pm", "2025-05-31 21:00:00"),
            ("2025/05/31 23:00 UTC", "2025-05-31 23:00:00"),
            ("1748732400", "2025-05-31 23:00:00"),
        ] {
            assert_eq!(read(text).as_deref(), Some(utc), "{text}");
        }
        for text in [
            "",
            "now5",
            "now-1fortnight",
            "now-2000000000weeks",
            "01/06/2025",
            "31.05.25",
            "31/05/25",
            "2025-02-30",
            "2025",
            "may",
        ] {
            assert_eq!(read(text), None, "{text}");
        }
    }
}
