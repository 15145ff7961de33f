//! What the records hold of one run, and how a node's live figures are added to that.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use compact_str::CompactString;
use jiff::Timestamp;
use sjoule_node::records::JobEntry;

use super::JobTotals;
use super::runs::{NEXT_LINE_DUE, ROUNDING, SLURM_DELAY};
use super::stay::Stay;
use super::totals::scale_together;
use crate::pricing::{Pricing, Usage, UsageParts};
use crate::time::TimeRange;

/// Two processes may turn one moment into times on the wall clock that differ by this much.
const CLOCK_JITTER: Duration = Duration::from_millis(300);

#[derive(Debug, Default)]
pub struct RecordedRun {
    /// By the name of the node's files.
    pub nodes: BTreeMap<CompactString, RunOnNode>,
    /// The run's nodes of which no file was found.
    pub absent: Vec<String>,
}

#[derive(Debug, Default)]
pub struct RunOnNode {
    pub meter: Option<CompactString>,
    /// The run's time for which the node has no lines, or had no meter.
    pub missing: Duration,
    /// In the order of their starts.
    pub(super) stays: Vec<Stay>,
}

/// A job that runs on this host, as its slurmd has it now.
#[derive(Clone)]
pub struct LiveJob {
    pub node: String,
    pub meter: Option<String>,
    pub is_partial: bool,
    /// All that the job has used on this node. That can include its earlier runs.
    pub entry: JobEntry,
    /// Only its timeline is used. That goes back to the node's last line.
    pub recent: JobEntry,
}

impl RunOnNode {
    pub fn joules(&self) -> u64 {
        self.stays.iter().map(|stay| stay.joules).fold(0, u64::saturating_add)
    }

    /// Whether a meter covered only a part of the node.
    pub fn is_partial(&self) -> bool {
        self.stays.iter().any(|stay| stay.is_partial)
    }
}

impl RecordedRun {
    pub fn joules(&self) -> u64 {
        self.nodes.values().map(RunOnNode::joules).fold(0, u64::saturating_add)
    }

    /// Whether the records hold all of the run.
    pub fn is_complete(&self) -> bool {
        self.absent.is_empty() && self.nodes.values().all(|node| node.missing.is_zero()) && self.joules() > 0
    }

    /// The same for a run that has gone on for `span`, apart from what its nodes have not written yet.
    pub fn is_up_to_date(&self, span: &Range<Timestamp>) -> bool {
        let is_up_to_date = |node: &RunOnNode| {
            let unwritten = node.stays.last().map_or(NEXT_LINE_DUE, |last| {
                let since = (last.span.end..span.end).length();
                // A node that the job has left may be off.
                if last.has_ended { since } else { since.min(NEXT_LINE_DUE) }
            });
            node.missing <= unwritten + ROUNDING
        };
        span.length() <= NEXT_LINE_DUE || self.absent.is_empty() && self.nodes.values().all(is_up_to_date)
    }

    /// The energy over time, in the order of the parts' starts.
    pub fn parts(&self) -> UsageParts {
        let stays = self.nodes.values().flat_map(|node| &node.stays);
        let mut parts = UsageParts::from_iter(stays.flat_map(|stay| &stay.parts).cloned());
        parts.sort_by_key(|part| part.span.start);
        parts
    }

    /// The totals of each node, scaled so that they add up to `joules`.
    pub fn totals(
        &self,
        joules: u64,
        resolution: Duration,
    ) -> impl Iterator<Item = (&str, &RunOnNode, JobTotals)> {
        let mut by_node = Vec::from_iter(self.nodes.values().map(RunOnNode::joules));
        scale_together(by_node.iter_mut(), joules as f64 / self.joules().max(1) as f64);
        self.nodes.iter().zip(by_node).map(move |((name, node), joules)| {
            let mut totals = JobTotals::new(resolution);
            node.stays.iter().flat_map(|stay| &stay.totals).for_each(|stay| totals.merge(stay));
            totals.scale_to(joules);
            (name.as_str(), node, totals)
        })
    }

    /// Subtracts from `live` what these records already have of it.
    pub fn deduct_from(&self, live: &mut LiveJob) {
        let since = live.entry.start + CLOCK_JITTER;
        let stays = self.nodes.get(live.node.as_str()).into_iter().flat_map(|node| &node.stays);
        let counted = stays.filter(|stay| stay.span.end > since).flat_map(|stay| &stay.totals);
        counted.for_each(|totals| totals.deduct_from(&mut live.entry));
    }

    /// Adds `live`, from which all records have been deducted, to the run that lasts for `run`.
    pub fn add_live(
        &mut self,
        live: LiveJob,
        run: &Range<Timestamp>,
        pricing: &Pricing,
        resolution: Duration,
    ) {
        let LiveJob { node, meter, is_partial, entry, recent } = live;
        // If only one node is absent, it is this one, even if Slurm has another name for it.
        if self.absent.len() == 1 && !self.nodes.contains_key(node.as_str()) {
            self.absent.clear();
        }
        self.absent.retain(|name| *name != node);
        let on_node = self.nodes.entry(node.into()).or_default();
        let recorded_until = on_node.stays.last().map_or(Timestamp::UNIX_EPOCH, |stay| stay.span.end);
        let span = entry.span().within(&(recorded_until..entry.end));

        let missing = on_node.missing.saturating_sub(span.length()).min((run.start..entry.start).length());
        on_node.missing = if missing > SLURM_DELAY { missing } else { Duration::ZERO };
        on_node.meter = meter.map(Into::into);
        let mut totals = JobTotals::new(resolution);
        totals.add_without_timeline(&entry);
        if !recent.watts.is_empty() {
            totals.add_timeline(&recent, recorded_until);
        }
        let (joules, mut parts) = (entry.joules, UsageParts::new());
        let entry = JobEntry { start: span.start, end: span.end, watts: Vec::new(), ..entry };
        pricing.add_parts(&entry, Usage::of(&entry, is_partial, 0.0), &mut parts);
        on_node.stays.push(Stay {
            span,
            joules,
            is_partial,
            parts,
            totals: Some(totals.into()),
            ..Stay::default()
        });
    }
}
