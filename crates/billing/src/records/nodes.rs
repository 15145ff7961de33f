//! What each node used in a period.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::de::IgnoredAny;

use super::spans::SpanSet;
use super::{Nodes, Problems, RecordDir};
use crate::records::{Line, Span};

/// A line that lies partly in the period counts in proportion, so the joules need not be whole.
#[derive(Debug, Default)]
pub struct NodeTotals {
    pub joules: f64,
    pub estimated_joules: f64,
    pub unallocated_joules: f64,
    /// The newest line that starts before the period's end. It may be from before the period.
    pub newest: Option<Line<()>>,
    /// The time for which the node's energy is known.
    metered: SpanSet,
}

impl NodeTotals {
    pub fn add<J>(&mut self, line: &Line<J>, period: Span) {
        let part = line.span().part_within(period);
        self.joules += line.joules as f64 * part;
        self.estimated_joules += line.estimated_joules as f64 * part;
        self.unallocated_joules += line.unallocated_joules as f64 * part;
        if line.is_metered() {
            self.metered.insert(line.span());
        }
        if line.start < period.end && self.newest.as_ref().is_none_or(|newest| newest.end <= line.end) {
            self.newest = Some(line.without_jobs());
        }
    }

    /// The time in `period` for which the node's energy is unknown.
    pub fn missing(&self, period: Span) -> Duration {
        self.metered.missing_from(period)
    }
}

impl RecordDir {
    /// `progress` gets the nodes that are done, and their number.
    pub fn node_totals(
        &self,
        period: Span,
        progress: &(dyn Fn(usize, usize) + Sync),
    ) -> (BTreeMap<String, NodeTotals>, Problems) {
        let add = |totals: &mut NodeTotals, line: Line<IgnoredAny>| totals.add(&line, period);
        let (mut nodes, problems) = self.scan(period, Nodes::All, progress, NodeTotals::default, add);
        nodes.retain(|_, totals| totals.newest.is_some());
        (nodes, problems)
    }
}
