//! The wall clock, as the records use it.

use std::fmt;
use std::ops::{Add, Sub};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

const MILLIS_IN_A_DAY: i64 = 86_400_000;

/// Milliseconds since the Unix epoch, up to the year 9998. A record has it in seconds, with three decimals.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time(i64);

impl Time {
    pub const EPOCH: Self = Self(0);
    /// 9999-01-01. Every later date is taken for this one, so that each `Time` has a date in each zone.
    pub const LAST: Self = Self(253_370_764_800_000);

    pub fn now() -> Self {
        Self::EPOCH + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
    }

    pub fn from_millis(millis: i64) -> Self {
        Self(millis.clamp(0, Self::LAST.0))
    }

    pub fn from_seconds(seconds: i64) -> Self {
        Self::from_millis(seconds.saturating_mul(1000))
    }

    pub fn millis(self) -> i64 {
        self.0
    }

    /// The time that has passed since `earlier`; zero if that is in fact later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis((self.0 - earlier.0).max(0) as u64)
    }

    pub fn day(self) -> Day {
        Day(self.0 / MILLIS_IN_A_DAY)
    }
}

fn millis(span: Duration) -> i64 {
    span.as_millis().min(Time::LAST.0 as u128) as i64
}

impl Add<Duration> for Time {
    type Output = Self;
    fn add(self, span: Duration) -> Self {
        Self::from_millis(self.0 + millis(span))
    }
}

impl Sub<Duration> for Time {
    type Output = Self;
    fn sub(self, span: Duration) -> Self {
        Self::from_millis(self.0 - millis(span))
    }
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_f64(self.0 as f64 / 1000.0)
    }
}

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let millis = (f64::deserialize(deserializer)? * 1000.0).round();
        if !(0.0..=Self::LAST.0 as f64).contains(&millis) {
            return Err(de::Error::custom("a time is out of range"));
        }
        Ok(Self(millis as i64))
    }
}

#[cfg(feature = "cli")]
impl From<jiff::Timestamp> for Time {
    fn from(timestamp: jiff::Timestamp) -> Self {
        Self::from_millis(timestamp.as_millisecond())
    }
}

#[cfg(feature = "cli")]
impl From<Time> for jiff::Timestamp {
    fn from(time: Time) -> Self {
        Self::from_millisecond(time.0).unwrap_or(Self::MAX)
    }
}

/// The time from `start` up to `end`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span {
    pub start: Time,
    pub end: Time,
}

#[cfg(feature = "cli")]
impl Span {
    pub fn length(self) -> Duration {
        self.end.since(self.start)
    }

    /// The part of this span that lies in `other`. It may have no length.
    pub fn within(self, other: Self) -> Self {
        let start = self.start.max(other.start);
        Self { start, end: self.end.min(other.end).max(start) }
    }

    /// What part of this span lies in `other`, from 0 to 1. An instant lies in it or does not.
    pub fn part_within(self, other: Self) -> f64 {
        if self.length().is_zero() {
            return f64::from((other.start..other.end).contains(&self.start));
        }
        self.within(other).length().div_duration_f64(self.length())
    }

    /// The time between this span and `other`; zero if they touch.
    pub fn distance_to(self, other: Self) -> Duration {
        self.start.since(other.end).max(other.start.since(self.end))
    }

    pub fn widened(self, margin: Duration) -> Self {
        Self { start: self.start - margin, end: self.end + margin }
    }
}

/// A day in UTC, counted from the epoch. It is shown as `YYYY-MM-DD`, which is the name of its folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Day(i64);

#[cfg(feature = "cli")]
impl Day {
    pub fn from_folder_name(name: &str) -> Option<Self> {
        let midnight = format!("{name}T00:00Z").parse::<jiff::Timestamp>().ok()?;
        Some(Time::from(midnight).day()).filter(|day| day.to_string() == name)
    }

    pub fn start(self) -> Time {
        Time::from_millis(self.0 * MILLIS_IN_A_DAY)
    }

    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

/// Written out here so that the plugin needs no calendar library.
impl fmt::Display for Day {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Years are counted from March, which puts the leap day last. The calendar repeats after 400 years.
        const DAYS_IN_400_YEARS: i64 = 146_097;
        const MARCH_OF_YEAR_0_TO_EPOCH: i64 = 719_468;
        let days = self.0 + MARCH_OF_YEAR_0_TO_EPOCH;
        let (era, day) = (days / DAYS_IN_400_YEARS, days % DAYS_IN_400_YEARS);
        let year = (day - day / 1460 + day / 36_524 - day / 146_096) / 365;
        let day = day - (365 * year + year / 4 - year / 100);
        let month = (5 * day + 2) / 153;
        let day = day - (153 * month + 2) / 5 + 1;
        write!(f, "{:04}-{:02}-{day:02}", era * 400 + year + month / 10, (month + 2) % 12 + 1)
    }
}

#[cfg(all(test, feature = "cli"))]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_time_keeps_its_milliseconds_and_has_the_calendars_date(millis in 0..=Time::LAST.0) {
            let time = Time::from_millis(millis);
            prop_assert_eq!(serde_json::from_str::<Time>(&serde_json::to_string(&time)?)?, time);
            let date = jiff::Timestamp::from(time).strftime("%F").to_string();
            prop_assert_eq!(&time.day().to_string(), &date);
            prop_assert_eq!(Day::from_folder_name(&date), Some(time.day()));
        }
    }

    #[test]
    fn only_a_plain_date_names_a_day() {
        for name in ["20260301", "2026-03-01T00:00", "2026-02-30", "1969-12-31", "lost+found"] {
            assert_eq!(Day::from_folder_name(name), None, "{name}");
        }
        assert!(Day::from_folder_name("2028-02-29").is_some());
    }
}
