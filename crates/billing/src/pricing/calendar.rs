//! Where a bill cuts time: at the ends of its period, at local midnights, and where it is asked to.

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
    /// Further cuts, in order.
    pub cuts: Vec<Timestamp>,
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
        let cuts = [midnight, self.period.since, self.period.until, self.further_cut(time)];
        cuts.into_iter().flatten().filter(|&cut| cut > time).min()
    }

    /// The first of the further cuts after `time`.
    pub fn further_cut(&self, time: Timestamp) -> Option<Timestamp> {
        self.cuts.get(self.cuts.partition_point(|&cut| cut <= time)).copied()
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

    /// The part of `span` that lies in the period, and its fraction of the whole.
    pub fn in_period(&self, span: &Range<Timestamp>) -> (Range<Timestamp>, f64) {
        let period = self.period.since.unwrap_or(Timestamp::MIN)..self.period.until.unwrap_or(Timestamp::MAX);
        (span.within(&period), span.fraction_within(&period))
    }
}
