//! A job's unbroken time on one node.

use std::ops::Range;

use compact_str::CompactString;
use jiff::Timestamp;
use sjoule_node::records::{Covers, JobEntry, Line};

use super::JobTotals;
use super::own_gpus::Candidates;
use crate::pricing::UsageParts;
use crate::time::TimeRange;

/// A shorter gap on the monotonic clock does not end a stay.
const LONGEST_GAP_MS: u64 = 2000;

/// A job's entries in one file that follow each other with no gap. It ends at midnight in UTC at the latest.
#[derive(Debug, Default)]
pub struct Stay {
    pub node: CompactString,
    pub boot: CompactString,
    /// On the node's wall clock, which may be wrong, or may have been set during the stay.
    pub span: Range<Timestamp>,
    /// On the monotonic clock.
    pub uptime_ms: Range<u64>,
    /// Whether the job left the node at the end.
    pub has_ended: bool,
    /// Whether other jobs ran on after it.
    pub left_others: bool,
    pub joules: u64,
    /// Whether a meter covered only a part of the node.
    pub is_partial: bool,
    /// The meter of the last entry.
    pub meter: Option<CompactString>,
    /// The energy over time, for pricing.
    pub parts: UsageParts,
    /// The node's GPUs, if the entries do not say which were the job's.
    pub candidates: Candidates,
    /// Only a receipt keeps these.
    pub totals: Option<Box<JobTotals>>,
}

/// When `entry` started and ended on the monotonic clock.
pub fn uptime_ms(line: &Line, entry: &JobEntry) -> Range<u64> {
    let at = |time| line.uptime_ms.saturating_add((line.start..time).length().as_millis() as u64);
    at(entry.start)..at(entry.end)
}

impl Stay {
    /// An empty stay that starts with `entry`. It adds to the empty `totals` if it gets them.
    pub fn new(line: &Line, entry: &JobEntry, totals: Option<JobTotals>) -> Self {
        Self {
            node: line.node.as_str().into(),
            boot: line.boot.as_str().into(),
            span: entry.span(),
            uptime_ms: uptime_ms(line, entry),
            totals: totals.map(Box::new),
            ..Self::default()
        }
    }

    /// Whether the job stayed on the node until `uptime_ms` of `boot`.
    pub fn goes_on_at(&self, boot: &str, uptime_ms: u64) -> bool {
        !self.has_ended && self.boot == boot && self.uptime_ms.end.abs_diff(uptime_ms) <= LONGEST_GAP_MS
    }

    /// Adds the entry's joules and times. The caller adds its priced parts.
    pub fn add(&mut self, line: &Line, entry: &JobEntry, end_uptime_ms: u64) {
        self.span.end = entry.end;
        self.uptime_ms.end = end_uptime_ms;
        self.has_ended = entry.ended;
        self.left_others = entry.ended && line.jobs.iter().any(|other| !other.ended);
        self.joules = self.joules.saturating_add(entry.joules);
        self.is_partial |= line.covers == Some(Covers::Part);
        if self.meter.as_deref() != line.meter.as_deref() {
            self.meter = line.meter.as_deref().map(Into::into);
        }
        self.add_candidates(entry, line.has_shares());
        if let Some(totals) = &mut self.totals {
            totals.add(entry);
            totals.is_shared = line.has_shares();
        }
    }

    /// Whether the job was charged the whole node while another job ran there too.
    pub fn has_company(&self) -> bool {
        self.parts.iter().any(|part| part.usage.breakdown.excess_joules > 0.0)
    }
}
