//! Where a report cuts time: at the ends of its period, and at local midnights.

use std::ops::Range;

use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::TimeZone;

use crate::tool::period::Period;

#[derive(Clone)]
pub struct Calendar {
    pub period: Period,
    pub zone: TimeZone,
    /// Whether the report needs to know each day's energy.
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
        midnight.filter(|&midnight| midnight > time).into_iter().chain(self.period.next_end(time)).min()
    }

    /// `span` in parts that no cut divides, each with its fraction of the whole. An instant is one part.
    pub fn parts(&self, span: Range<Timestamp>) -> impl Iterator<Item = (Range<Timestamp>, f64)> {
        let length = span.end.duration_since(span.start);
        let part = move |start| start..self.next_cut(start).map_or(span.end, |cut| cut.min(span.end));
        let parts = std::iter::successors(Some(part(span.start)), move |last| {
            (last.end < span.end).then(|| part(last.end))
        });
        parts.map(move |part| {
            let fraction = if length.is_zero() {
                1.0
            } else {
                part.end.duration_since(part.start).div_duration_f64(length)
            };
            (part, fraction)
        })
    }
}
