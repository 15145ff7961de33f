//! A period of time, and its ends as sacct's `--starttime` and `--endtime` take them.

use std::ops::Range;

use anyhow::ensure;
use jiff::civil::{Date, Time};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};

use super::written::{TimeReader, WrittenTime, shown, time_of_day};

const UNITS: [(&str, i64); 5] =
    [("seconds", 1), ("minutes", 60), ("hours", 3600), ("days", 86_400), ("weeks", 7 * 86_400)];
const NAMED_HOURS: [(&str, i8); 6] =
    [("today", 0), ("midnight", 0), ("elevenses", 11), ("noon", 12), ("fika", 15), ("teatime", 16)];

/// It includes its start and not its end. An end that is not set is open.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Period {
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
}

impl Period {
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

    /// Whether any of `span` is in the period. A span of no length is an instant.
    pub fn overlaps(self, span: &Range<Timestamp>) -> bool {
        self.contains(span.start) || self.since.is_some_and(|since| span.start < since && since < span.end)
    }

    /// The first end of the period that comes after `time`.
    pub fn next_end(self, time: Timestamp) -> Option<Timestamp> {
        [self.since, self.until].into_iter().flatten().find(|&end| end > time)
    }
}

/// The end of this second, so that a period up to now has all that Slurm has stamped so far.
pub fn now() -> Timestamp {
    Timestamp::from_second(Timestamp::now().as_second() + 1).unwrap_or(Timestamp::MAX)
}

/// Reads `--since` or `--until` from the command line.
pub fn time(text: &str) -> Result<Timestamp, String> {
    time_at(&text.trim().to_lowercase(), now(), &TimeZone::system()).ok_or_else(|| {
        "give a time such as 2025-05-01, 2025-05-01T08:00, 08:00, today or now-7days".to_owned()
    })
}

fn time_at(text: &str, now: Timestamp, zone: &TimeZone) -> Option<Timestamp> {
    if let Some(shift) = text.strip_prefix("now") {
        let (count, unit) = shift.split_at(shift.find(|c: char| c.is_alphabetic()).unwrap_or(shift.len()));
        let count = if shift.is_empty() { 0 } else { count.trim().parse::<i32>().ok()? };
        let (_, seconds) = UNITS.iter().find(|(name, _)| name.starts_with(unit))?;
        let time = now.checked_add(SignedDuration::from_secs(i64::from(count) * seconds)).ok();
        return time.filter(|_| !shift.starts_with(|c: char| c.is_ascii_digit()));
    }
    let today = zone.to_datetime(now).date();
    let local = |date: Date, time: Time| WrittenTime { civil: date.to_datetime(time), offset: None };
    let written = if text == "tomorrow" {
        local(today.tomorrow().ok()?, Time::midnight())
    } else if let Some(&(_, hour)) = NAMED_HOURS.iter().find(|(name, _)| *name == text) {
        local(today, Time::new(hour, 0, 0, 0).ok()?)
    } else if let Some(time) = clock(text) {
        local(today, time)
    } else if text.as_bytes().get(4) == Some(&b'-') && text.as_bytes().get(7).is_none_or(|&byte| byte == b'-')
    {
        TimeReader::default().read(&text.to_uppercase()).ok()?
    } else {
        let (date, time) =
            text.split_once('-').map_or((text, Some(Time::midnight())), |(date, time)| (date, clock(time)));
        local(month_and_day(date, today)?, time?)
    };
    Some(written.instants(zone)[0])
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
        time_at(text, "2025-06-10T12:00:00Z".parse().unwrap(), &zone)
            .map(|time| time.strftime("%F %T").to_string())
    }

    #[test]
    fn each_of_saccts_forms_of_time_is_read() {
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
        ] {
            assert_eq!(read(text).as_deref(), Some(utc), "{text}");
        }
        for text in
            ["", "now5", "now-1fortnight", "now-2000000000weeks", "31.05.2025", "2025-02-30", "2025", "may"]
        {
            assert_eq!(read(text), None, "{text}");
        }
    }
}
