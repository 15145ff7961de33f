//! What each node used in a period.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use compact_str::CompactString;
use jiff::Timestamp;
use sjoule_node::records::{Covers, Line, MeterStatus};

use super::dir::Nodes;
use super::power::{ClusterPower, NodePower, PowerPoint};
use super::{Problems, RecordDir, TimeSet};
use crate::time::TimeRange;

/// A line that lies partly in the period counts in proportion, so the joules need not be whole.
#[derive(Debug, Default)]
pub struct RecordedNode {
    pub joules: f64,
    pub estimated_joules: f64,
    pub unallocated_joules: f64,
    /// The newest line that starts before the period's end. It may be from before the period.
    pub newest: Option<NewestLine>,
    /// The time for which the node's energy is known.
    metered: TimeSet,
}

#[derive(Debug)]
pub struct NewestLine {
    pub end: Timestamp,
    pub meter: Option<CompactString>,
    pub covers: Option<Covers>,
    pub status: MeterStatus,
}

impl RecordedNode {
    pub fn add(&mut self, line: &Line, period: &Range<Timestamp>) {
        let part = line.span().fraction_within(period);
        self.joules += line.joules as f64 * part;
        self.estimated_joules += line.estimated_joules as f64 * part;
        self.unallocated_joules += line.unallocated_joules as f64 * part;
        if line.is_metered() {
            self.metered.insert(line.span());
        }
        if line.start < period.end && self.newest.as_ref().is_none_or(|newest| newest.end <= line.end) {
            let meter = line.meter.as_deref().map(Into::into);
            self.newest = Some(NewestLine { end: line.end, meter, covers: line.covers, status: line.status });
        }
    }

    /// The time in `period` for which the node's energy is unknown.
    pub fn missing(&self, period: Range<Timestamp>) -> Duration {
        self.metered.missing_from(period)
    }
}

pub struct RecordedNodes {
    pub nodes: BTreeMap<String, RecordedNode>,
    /// Their summed power for each quarter of an hour in which it is known.
    pub power: Vec<PowerPoint>,
    pub problems: Problems,
}

impl RecordDir {
    /// Reads all nodes, or `only` those if there are any. `progress` gets the nodes that are done, and their number.
    pub fn node_totals(
        &self,
        period: &Range<Timestamp>,
        only: &BTreeSet<String>,
        progress: &(dyn Fn(usize, usize) + Sync),
    ) -> RecordedNodes {
        let power = ClusterPower::default();
        let add = |(totals, own): &mut (RecordedNode, NodePower), line: &Line| {
            totals.add(line, period);
            own.add(line, period, &power);
        };
        let nodes = if only.is_empty() { Nodes::All } else { Nodes::Among(only) };
        let (nodes, problems) = self.scan(period, nodes, progress, Default::default, add);
        let nodes = nodes.into_iter().filter_map(|(name, (totals, mut own))| {
            own.pass_on(&power);
            totals.newest.is_some().then_some((name, totals))
        });
        RecordedNodes { nodes: nodes.collect(), power: power.timeline(), problems }
    }
}
