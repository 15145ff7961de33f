//! What the records hold of one run, and how a node's live figures are added to that.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use compact_str::CompactString;
use jiff::Timestamp;
use sjoule_node::records::JobEntry;

use super::JobTotals;
use super::runs::{MOST_MARKS, NEXT_LINE_DUE, ROUNDING, SLURM_DELAY};
use super::stay::Stay;
use super::totals::scale_together;
use crate::pricing::{Pricing, Usage, UsageParts};
use crate::slurm::sacct::Run;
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
    /// Whether the last stay is live, and its phases are hidden.
    pub hides_phases: bool,
    /// For a step, whose stays have no energy: whether its job [had company](Self::has_company).
    pub(super) job_had_company: bool,
}

/// A job that runs on this host, as its slurmd has it now.
#[derive(Clone, Default)]
pub struct LiveJob {
    pub node: String,
    pub meter: Option<String>,
    pub is_partial: bool,
    /// Whether the node has shares, and how many jobs it runs.
    pub is_shared: bool,
    pub jobs: usize,
    /// Whether the job has phases that `entry` lacks, because this process may not see them.
    pub hides_phases: bool,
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

    /// Whether the run was charged the whole node while another job ran there too.
    pub fn has_company(&self) -> bool {
        self.job_had_company || self.stays.iter().any(Stay::has_company)
    }

    /// The time and the totals of each stay. Only a receipt has them.
    pub fn stays(&self) -> impl Iterator<Item = (&Range<Timestamp>, &JobTotals)> {
        self.stays.iter().filter_map(|stay| Some((&stay.span, stay.totals.as_deref()?)))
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
            node.stays().for_each(|(_, stay)| totals.merge(stay));
            totals.scale_to(joules);
            (name.as_str(), node, totals)
        })
    }

    /// What they show of a `step` of their run: its nodes' meters, and the run's power there meanwhile. They have no
    /// energy, because the records do not tell a job's steps apart.
    pub fn of_step(&self, step: &Run) -> Self {
        let (names, time) = (BTreeSet::from_iter(step.node_names()), step.span().unwrap_or_default());
        let (named, absent): (Vec<_>, Vec<_>) =
            names.into_iter().partition(|name| self.nodes.contains_key(name.as_str()));
        // sacct cuts the end to a whole second.
        let time = time.start..time.end + Duration::from_secs(1);
        let stay = |stay: &Stay| Stay {
            is_partial: stay.is_partial,
            totals: stay.totals.as_ref().map(|totals| totals.timeline_within(&time).into()),
            ..Stay::default()
        };
        let nodes = named.into_iter().map(|name| {
            let node = &self.nodes[name.as_str()];
            let (meter, stays) = (node.meter.clone(), node.stays.iter().map(stay).collect());
            (
                name.into(),
                RunOnNode { meter, stays, job_had_company: node.has_company(), ..RunOnNode::default() },
            )
        });
        Self { nodes: nodes.collect(), absent }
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
        let LiveJob { node, meter, is_partial, is_shared, jobs, hides_phases, entry, recent } = live;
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
        on_node.hides_phases = hides_phases;
        let mut totals = JobTotals::with_marks(resolution, MOST_MARKS);
        totals.is_shared = is_shared;
        totals.add_without_timeline(&entry, &span);
        if !recent.watts.is_empty() {
            totals.add_timeline(&recent, recorded_until);
        }
        let (joules, mut parts) = (entry.joules, UsageParts::new());
        let entry = JobEntry { start: span.start, end: span.end, watts: Vec::new(), ..entry };
        let excess = if is_shared { 0.0 } else { 1.0 - 1.0 / jobs.max(1) as f64 };
        pricing.add_parts(&entry, Usage::of(&entry, is_partial, excess), &mut parts);
        let mut stay =
            Stay { span, joules, is_partial, parts, totals: Some(totals.into()), ..Stay::default() };
        stay.add_candidates(&entry, is_shared);
        on_node.stays.push(stay);
    }
}
