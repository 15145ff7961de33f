//! Finds the records of the runs that Slurm knows. Receipts and bills both get them here.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ops::Range;
use std::time::Duration;

use compact_str::CompactString;
use foldhash::fast::RandomState;
use jiff::Timestamp;
use jiff::civil::Date;
use sjoule_node::records::{Line, day_of};
use smallvec::SmallVec;

use super::dir::{Nodes, ONE_DAY, start_of};
use super::matching::{self, CLOCK_SKEW};
use super::node_day::{NodeDay, NodeSums};
use super::period::NOTABLE_GAP;
use super::recorded_run::{RecordedRun, RunOnNode};
use super::stay::Stay;
use super::waiting::WaitingStays;
use super::{JobTotals, Problems, RecordDir, TimeSet};
use crate::pricing::Pricing;
use crate::slurm::hostlist::{self, MOST_NAMES};
use crate::slurm::sacct::Run;
use crate::time::TimeRange;

/// sacct's times are whole seconds.
pub(super) const ROUNDING: Duration = Duration::from_secs(2);
/// A job's first step may start this long after the job, and its last may end this long before it.
pub(super) const SLURM_DELAY: Duration = Duration::from_secs(30);
/// A node has written its next line this long after a job's last step.
pub(super) const NEXT_LINE_DUE: Duration = Duration::from_secs(20 * 60);
/// A node that runs other jobs too has written a job's end after this time.
pub const END_WRITTEN: Duration = Duration::from_secs(90);
/// A line is filed under the day of its start. That is usually at most a quarter of an hour before a job's.
pub(super) const LINE_LEAD: Duration = Duration::from_secs(3600);
/// For a longer run or period, only the last ten years are searched.
const LONGEST_SEARCH: Duration = Duration::from_secs(3650 * 86_400);
/// A receipt keeps the times of about this many marks of its runs' first nodes, and as many of the others.
pub(super) const MOST_MARKS: usize = 100_000;

/// Reads a day's files when a run first needs them.
pub struct RunRecords<'a> {
    pub(super) dir: &'a RecordDir,
    pub(super) pricing: Pricing<'a>,
    only: Option<OneJob>,
    pub(super) now: Timestamp,
    /// The days that have been read. A stay is removed when a run takes it, so that none counts twice.
    pub(super) days: BTreeMap<Date, WaitingStays>,
    pub(super) nodes: HashMap<CompactString, NodeLines, RandomState>,
    /// The nodes on which Slurm measured a run that the records lack, each with the last end of such a run.
    pub(super) unrecorded: HashMap<CompactString, Timestamp, RandomState>,
    /// The names in Slurm of the nodes whose files have another.
    pub(super) aliased: HashSet<CompactString, RandomState>,
    pub problems: Problems,
}

/// Limits the reading to what one receipt needs, and keeps the details that it shows.
pub struct OneJob {
    /// The `JobIDRaw` of each part of the job.
    pub(super) numbers: BTreeSet<u32>,
    nodes: Vec<String>,
    /// The resolution of the timeline.
    resolution: Duration,
    /// The first node of each run, whose marks may be needed for the others.
    first_nodes: HashSet<String>,
    /// How many marks a stay keeps on a first node, and on another.
    most_marks: [usize; 2],
}

impl OneJob {
    pub fn of(runs: &[Run], resolution: Duration) -> Self {
        let nodes = BTreeSet::from_iter(runs.iter().flat_map(Run::node_names)).into_iter().collect();
        let first_nodes = runs.iter().filter_map(|run| run.node_names().into_iter().next()).collect();
        let days =
            |run: &Run| run.whole_span().map_or(0, |span| span.length().as_secs() / 86_400) as usize + 1;
        let stays =
            [runs.iter().map(days).sum(), runs.iter().map(|run| days(run) * run.node_names().len()).sum()];
        let most_marks = stays.map(|stays: usize| MOST_MARKS / stays.max(1));
        Self {
            numbers: runs.iter().filter_map(|run| run.number).collect(),
            nodes,
            resolution,
            first_nodes,
            most_marks,
        }
    }

    /// Empty totals for a stay on `node`.
    pub(super) fn totals_on(&self, node: &str) -> JobTotals {
        JobTotals::with_marks(self.resolution, self.most_marks[usize::from(!self.first_nodes.contains(node))])
    }
}

/// What a node's lines show apart from its jobs.
#[derive(Default)]
pub(super) struct NodeLines {
    /// The days on which it has a file, and its sums on each.
    pub days: Vec<Date>,
    pub sums: Vec<NodeSums>,
    /// The time for which the node's energy is known.
    pub metered: TimeSet,
    pub meter: Option<CompactString>,
}

/// Where a stay waits: its day, and its place there.
type Place = (Date, usize);

impl<'a> RunRecords<'a> {
    pub fn new(dir: &'a RecordDir, pricing: Pricing<'a>, only: Option<OneJob>) -> Self {
        let (days, nodes, unrecorded, aliased, problems) = Default::default();
        Self { dir, pricing, only, now: Timestamp::now(), days, nodes, unrecorded, aliased, problems }
    }

    /// Removes and returns the records of `run`. `None` if the run lacks its number or its times.
    pub fn take(&mut self, run: &Run) -> Option<RecordedRun> {
        let (mut recorded, places) = self.find(run)?;
        let stays = recorded.nodes.values_mut().flat_map(|node| &mut node.stays);
        for (stay, (day, place)) in stays.zip(&places) {
            stay.totals = self.days.get_mut(day)?.take(*place);
        }
        for (day, _) in &places {
            self.days.get_mut(day)?.tidy();
        }
        Some(recorded)
    }

    /// The records of `run`, which stay where they are.
    pub fn peek(&mut self, run: &Run) -> RecordedRun {
        self.find(run).map(|(recorded, _)| recorded).unwrap_or_default()
    }

    /// The records of `run`, and the places of their stays in the same order.
    fn find(&mut self, run: &Run) -> Option<(RecordedRun, SmallVec<[Place; 4]>)> {
        let (number, span) = run.number.zip(run.whole_span())?;
        let days = self.load(&(span.start..span.end + CLOCK_SKEW));
        let mut near = SmallVec::<[(Place, Stay); 2]>::new();
        for (&day, waiting) in self.days.range(days.clone()) {
            let stays = waiting.of_job(number).filter(|(_, stay)| matching::is_near(stay, &span));
            near.extend(stays.map(|(place, stay)| ((day, place), stay)));
        }
        if near.is_empty() && self.only.is_none() {
            // A bill needs no entry for each node of such a run, and making them is slow.
            let _ = hostlist::for_each(&run.first_row().node_list, |name| self.note_unrecorded(name, run));
            return Some(Default::default());
        }
        near.sort_by(|(_, one), (_, other)| {
            (&one.node, &one.boot, one.uptime_ms.start).cmp(&(
                &other.node,
                &other.boot,
                other.uptime_ms.start,
            ))
        });
        let (places, near): (SmallVec<[_; 4]>, SmallVec<[_; 2]>) = near.into_iter().unzip();

        let listed = BTreeSet::from_iter(run.node_names());
        let has_file = |name: &&String| {
            self.nodes.get(name.as_str()).is_some_and(|node| node.days.iter().any(|day| days.contains(day)))
        };
        let (with_file, mut absent): (SmallVec<[_; 4]>, SmallVec<[_; 4]>) = listed.iter().partition(has_file);
        // A node's files have its host's name, which can differ from its name in Slurm.
        let flags = matching::choose(&near, &span, &listed, !absent.is_empty(), run.was_interrupted());
        let (mut chosen, mut left) = (SmallVec::<[_; 2]>::new(), Vec::new());
        for (found, is_chosen) in places.into_iter().zip(near).zip(flags) {
            if is_chosen { chosen.push(found) } else { left.push(found) }
        }
        chosen.sort_by(|(_, one), (_, other)| {
            (&one.node, one.span.start).cmp(&(&other.node, other.span.start))
        });

        let mut nodes = BTreeMap::<CompactString, RunOnNode>::new();
        nodes.extend(with_file.iter().map(|name| (name.as_str().into(), RunOnNode::default())));
        let places = chosen.iter().map(|(place, _)| *place).collect();
        chosen.into_iter().for_each(|(_, stay)| nodes.entry(stay.node.clone()).or_default().stays.push(stay));
        for (name, on_node) in &mut nodes {
            let lines = &self.nodes[name];
            on_node.missing = lines.missing(&span, on_node.stays.last(), self.now);
            // A nearby stay that was not chosen may still be this run's, on a node whose clock is wrong.
            if run.was_interrupted()
                && on_node.stays.is_empty()
                && left.iter().any(|(_, stay)| stay.node == name)
            {
                on_node.missing = span.length();
            }
            on_node.meter = on_node.stays.last().map_or(&lines.meter, |stay| &stay.meter).clone();
        }
        nodes
            .iter()
            .filter(|(_, node)| node.missing >= NOTABLE_GAP)
            .for_each(|(name, _)| self.note_unrecorded(name, run));
        if nodes.len() >= listed.len() {
            // Each absent node was found under another name.
            self.aliased.extend(absent.drain(..).map(CompactString::from));
        } else if nodes.len() == with_file.len() {
            absent.iter().for_each(|name| self.note_unrecorded(name, run));
        }
        Some((RecordedRun { nodes, absent: absent.into_iter().cloned().collect() }, places))
    }

    fn note_unrecorded(&mut self, node: &str, run: &Run) {
        if let Some(end) = run.end.filter(|_| run.joules > Some(0) && self.unrecorded.len() < MOST_NAMES) {
            self.unrecorded.entry(node.into()).and_modify(|last| *last = end.max(*last)).or_insert(end);
        }
    }

    /// Reads the days that can have lines of `span`, and returns them.
    pub(super) fn load(&mut self, span: &Range<Timestamp>) -> Range<Date> {
        let end = span.end.min(self.now + LINE_LEAD);
        let (first, last) = (day_of((span.start - LINE_LEAD).max(end - LONGEST_SEARCH)), day_of(end));
        let mut day = first;
        while day <= last {
            if !self.days.contains_key(&day) {
                self.load_day(day);
            }
            day = day.tomorrow().unwrap_or(Date::MAX);
        }
        first..day
    }

    fn load_day(&mut self, day: Date) {
        let span = start_of(day)..start_of(day) + ONE_DAY;
        let add = |file: &mut NodeDay, line: &Line| file.add(line, &self.pricing, self.only.as_ref());
        let scan = |nodes| self.dir.scan(&span, nodes, &|_, _| (), NodeDay::default, add);
        let (mut files, problems) =
            scan(self.only.as_ref().map_or(Nodes::Except(&[]), |job| Nodes::Named(&job.nodes)));
        if let Some(job) = self.only.as_ref().filter(|job| files.len() < job.nodes.len()) {
            // The job may be under another name. Problems in these files concern other jobs, or show as missing time.
            files.extend(scan(Nodes::Except(&job.nodes)).0);
        }
        self.problems.merge(problems);
        let mut stays = Vec::new();
        for (name, file) in &mut files {
            let node = self.nodes.entry(name.as_str().into()).or_default();
            node.days.push(day);
            node.sums.push(file.sums);
            node.metered.merge(&file.metered);
            node.meter = file.meter.take();
            stays.extend(file.stays.iter_mut().map(|(job, stay)| (*job, stay)));
        }
        self.days.insert(day, WaitingStays::new(stays));
    }
}

impl NodeLines {
    /// The time in `run` for which the node has no lines, or had no meter. `last` is the run's last stay.
    fn missing(&self, run: &Range<Timestamp>, last: Option<&Stay>, now: Timestamp) -> Duration {
        let end = match last.filter(|stay| stay.has_ended) {
            // A later step's end may still wait for its line.
            Some(stay) if stay.left_others && (run.end..now).length() < END_WRITTEN => {
                stay.span.end.max(run.end - ROUNDING)
            }
            Some(stay) => stay.span.end.max((run.end - SLURM_DELAY).min(now - NEXT_LINE_DUE)),
            None => run.end,
        };
        let has_later_line = self.metered.within(run.end + ROUNDING..run.end + CLOCK_SKEW).next().is_some();
        let lacks_its_end = last.is_some_and(|stay| !stay.has_ended) && !has_later_line;
        self.metered.missing_from(run.start + ROUNDING..end).max(Duration::from_secs(lacks_its_end.into()))
    }
}
