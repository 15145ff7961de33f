//! Where a bill cuts time: at the ends of its period, and at local midnights.

use std::ops::Range;

use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::TimeZone;

use crate::time::{BillingPeriod, TimeRange};

pub struct Calendar {
    pub period: BillingPeriod,
    pub zone: TimeZone,
    /// Whether the bill needs to know each day's energy.
    pub has_days: bool,
}

impl Calendar {
    /// The local day of `time`, if days matter.
    pub fn day(&self, time: Timestamp) -> Option<Date> {
        self.has_days.then(|| self.zone.to_datetime(time).date())
    }

    /// The first cut after `time`, if there is one.
    pub fn next_cut(&self, time: Timestamp) -> Option<Timestamp> {
        let midnight =
            self.day(time).and_then(|day| self.zone.to_timestamp(day.tomorrow().ok()?.into()).ok());
        [midnight, self.period.since, self.period.until].into_iter().flatten().filter(|&cut| cut > time).min()
    }

    /// `span` in parts that no cut divides, each with its fraction of the whole. An instant is one part.
    pub fn parts(&self, span: Range<Timestamp>) -> impl Iterator<Item = (Range<Timestamp>, f64)> {
        let Range { start, end } = span;
        let part = move |start| start..self.next_cut(start).map_or(end, |cut| cut.min(end));
        let parts =
            std::iter::successors(Some(part(start)), move |last| (last.end < end).then(|| part(last.end)));
        parts.map(move |part| {
            let fraction = if part == span { 1.0 } else { span.fraction_within(&part) };
            (part, fraction)
        })
    }

    /// The fraction of `span` that lies in the period.
    pub fn fraction_in_period(&self, span: &Range<Timestamp>) -> f64 {
        let BillingPeriod { since, until } = self.period;
        span.fraction_within(&(since.unwrap_or(Timestamp::MIN)..until.unwrap_or(Timestamp::MAX)))
    }
}
