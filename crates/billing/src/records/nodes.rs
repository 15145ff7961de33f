//! What each node used in a period.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use jiff::Timestamp;
use serde::de::IgnoredAny;
use sjoule_node::records::Line;

use super::dir::Nodes;
use super::{Problems, RecordDir, TimeSet};
use crate::time::TimeRange;

/// A line that lies partly in the period counts in proportion, so the joules need not be whole.
#[derive(Debug, Default)]
pub struct RecordedNode {
    pub joules: f64,
    pub estimated_joules: f64,
    pub unallocated_joules: f64,
    /// The newest line that starts before the period's end. It may be from before the period.
    pub newest: Option<Line<IgnoredAny>>,
    /// The time for which the node's energy is known.
    metered: TimeSet,
}

impl RecordedNode {
    pub fn add(&mut self, line: Line<IgnoredAny>, period: &Range<Timestamp>) {
        let part = line.span().fraction_within(period);
        self.joules += line.joules as f64 * part;
        self.estimated_joules += line.estimated_joules as f64 * part;
        self.unallocated_joules += line.unallocated_joules as f64 * part;
        if line.is_metered() {
            self.metered.insert(line.span());
        }
        if line.start < period.end && self.newest.as_ref().is_none_or(|newest| newest.end <= line.end) {
            self.newest = Some(line);
        }
    }

    /// The time in `period` for which the node's energy is unknown.
    pub fn missing(&self, period: Range<Timestamp>) -> Duration {
        self.metered.missing_from(period)
    }
}

impl RecordDir {
    /// `progress` gets the nodes that are done, and their number.
    pub fn node_totals(
        &self,
        period: &Range<Timestamp>,
        progress: &(dyn Fn(usize, usize) + Sync),
    ) -> (BTreeMap<String, RecordedNode>, Problems) {
        let add = |totals: &mut RecordedNode, line: Line<IgnoredAny>| totals.add(line, period);
        let (mut nodes, problems) = self.scan(period, Nodes::All, progress, RecordedNode::default, add);
        nodes.retain(|_, totals| totals.newest.is_some());
        (nodes, problems)
    }
}
