//! What the records say of a billing period as a whole: the nodes' sums, and what is missing.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};
use std::time::Duration;

use compact_str::CompactString;
use jiff::Timestamp;
use jiff::civil::Date;
use sjoule_node::records::day_of;

use super::dir::{LATE_CLOSE, ONE_DAY, start_of};
use super::runs::{LINE_LEAD, NEXT_LINE_DUE};
use super::{NodeSums, RunRecords};
use crate::time::TimeRange;

/// A node that reboots has a shorter gap than this, which gets no warning.
pub(super) const NOTABLE_GAP: Duration = Duration::from_secs(3600);

#[derive(Debug)]
pub struct RecordedPeriod {
    /// The time that the sums are for. At an open end of the billing period, it is rounded to a whole day.
    pub span: Range<Timestamp>,
    pub sums: NodeSums,
    /// The nodes that used energy, by name.
    pub nodes: BTreeMap<String, NodeInPeriod>,
    /// By node.
    pub gaps: BTreeMap<String, Gaps>,
    /// When the site's first record starts, if that is notably later than the period.
    pub late_start: Option<Timestamp>,
    /// The days whose files are summed.
    pub(super) days: RangeInclusive<Date>,
}

#[derive(Debug)]
pub struct NodeInPeriod {
    pub sums: NodeSums,
    pub meter: Option<String>,
}

/// The time for which a node has no records, or had no meter.
#[derive(Debug, Default)]
pub struct Gaps {
    pub length: Duration,
    /// In UTC, like the folders.
    pub days: Vec<RangeInclusive<Date>>,
}

impl RunRecords<'_> {
    /// Sums up `span`, which is the billing period with its open ends closed. Call it when all runs have been taken.
    pub fn period(&mut self, span: &Range<Timestamp>) -> RecordedPeriod {
        self.load(span);
        let period = self.pricing.calendar.period;
        let days = day_of(span.start - period.since.map_or(Duration::ZERO, |_| LINE_LEAD))..=day_of(span.end);
        let nodes = self.nodes.iter().map(|(name, lines)| {
            let mut sums = NodeSums::default();
            lines
                .days
                .iter()
                .zip(&lines.sums)
                .filter(|(day, _)| days.contains(day))
                .for_each(|(_, &day)| sums += day);
            (name.to_string(), NodeInPeriod { sums, meter: lines.meter.as_deref().map(String::from) })
        });
        let nodes = BTreeMap::from_iter(nodes.filter(|(_, node)| node.sums.joules > 0.0));
        let mut sums = NodeSums::default();
        nodes.values().for_each(|node| sums += node.sums);
        let due = self.first_record(span).max(span.start)..span.end.min(self.now - NEXT_LINE_DUE);
        let summed = period.since.unwrap_or(start_of(*days.start()))
            ..period.until.unwrap_or(start_of(*days.end()) + ONE_DAY);
        RecordedPeriod {
            sums,
            nodes,
            gaps: self.gaps(&due, *days.start()..=day_of(span.end - Duration::from_millis(1))),
            late_start: Some(due.start).filter(|&start| (span.start..start).length() >= NOTABLE_GAP),
            span: summed,
            days,
        }
    }

    /// No record is missing before this, because the site had not begun to keep any.
    fn first_record(&self, span: &Range<Timestamp>) -> Timestamp {
        let first_line = self.nodes.values().filter_map(|node| node.metered.start()).min();
        match self.dir.first_day() {
            Some(day) if day < day_of(span.start) => span.start,
            _ => first_line.unwrap_or(span.end),
        }
    }

    /// The gaps of each node that has a file on one of `days` or on both sides of them, or that ran a job. Others were not part of the cluster.
    fn gaps(&self, due: &Range<Timestamp>, days: RangeInclusive<Date>) -> BTreeMap<String, Gaps> {
        let with_file = self
            .nodes
            .iter()
            .filter(|(_, lines)| lines.days.iter().any(|day| days.contains(day)))
            .map(|(name, _)| name);
        let with_job = self
            .unrecorded
            .iter()
            .filter(|&(name, &end)| end > due.start && !self.aliased.contains(name))
            .map(|(name, _)| name);
        let around = Vec::from_iter(self.dir.nodes_around(&days).into_iter().map(CompactString::from));
        let gaps = with_file.chain(with_job).chain(&around).map(|name| {
            let gaps = self
                .nodes
                .get(name)
                .map_or_else(|| Gaps::of([due.clone()]), |lines| Gaps::of(lines.metered.gaps(due.clone())));
            (name.to_string(), gaps)
        });
        gaps.filter(|(_, gaps)| !gaps.days.is_empty()).collect()
    }
}

impl Gaps {
    fn of(gaps: impl IntoIterator<Item = Range<Timestamp>>) -> Self {
        let mut all = Self::default();
        for gap in gaps.into_iter().filter(|gap| gap.length() >= NOTABLE_GAP) {
            all.length += gap.length();
            let (first, last) = (day_of(gap.start + LATE_CLOSE), day_of(gap.end - LATE_CLOSE));
            match all.days.last_mut().filter(|days| first <= *days.end() + ONE_DAY) {
                Some(days) => *days = *days.start()..=last,
                None => all.days.push(first..=last),
            }
        }
        all
    }
}
