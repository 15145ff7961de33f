//! Finds the records of the runs that Slurm knows. Receipts and bills both get them here.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::{AddAssign, Range};
use std::time::Duration;

use compact_str::CompactString;
use jiff::Timestamp;
use jiff::civil::Date;
use sjoule_node::records::{JobEntry, Line, day_of};

use super::dir::{Nodes, ONE_DAY, start_of};
use super::matching::{self, CLOCK_SKEW};
use super::recorded_run::{RecordedRun, RunOnNode};
use super::stay::{self, Stay};
use super::{Problems, RecordDir, TimeSet};
use crate::pricing::Pricing;
use crate::slurm::sacct::Run;
use crate::time::TimeRange;

/// sacct's times are whole seconds.
const ROUNDING: Duration = Duration::from_secs(2);
/// A job's first step may start this long after the job, and its last may end this long before it.
pub(super) const SLURM_DELAY: Duration = Duration::from_secs(30);
/// A node has written its next line this long after a job's last step.
const NEXT_LINE_DUE: Duration = Duration::from_secs(20 * 60);
/// A line is filed under the day of its start. That is usually at most a quarter of an hour before a job's.
const LINE_LEAD: Duration = Duration::from_secs(3600);
/// For a longer run or period, only the last ten years are searched.
const LONGEST_SEARCH: Duration = Duration::from_secs(3650 * 86_400);

/// Reads a day's files when a run first needs them.
pub struct RunRecords<'a> {
    dir: &'a RecordDir,
    pricing: Pricing<'a>,
    only: Option<OneJob>,
    /// The days that have been read.
    days: BTreeMap<Date, NodeSums>,
    nodes: HashMap<CompactString, NodeLines>,
    /// By `JobIDRaw`. A stay is removed when a run takes it, so that none counts twice.
    stays: HashMap<u32, Vec<Stay>>,
    pub problems: Problems,
}

/// Limits the reading to what one receipt needs, and keeps the details that it shows.
pub struct OneJob {
    /// The `JobIDRaw` of each part of the job.
    numbers: BTreeSet<u32>,
    nodes: Vec<String>,
    /// The resolution of the timeline.
    resolution: Duration,
}

impl OneJob {
    pub fn of(runs: &[Run], resolution: Duration) -> Self {
        let nodes = BTreeSet::from_iter(runs.iter().flat_map(Run::node_names)).into_iter().collect();
        Self { numbers: runs.iter().filter_map(|run| run.number).collect(), nodes, resolution }
    }
}

/// What the nodes used in the billing period.
#[derive(Clone, Copy, Debug, Default)]
pub struct NodeSums {
    pub joules: f64,
    pub unallocated_joules: f64,
    pub job_joules: f64,
}

impl AddAssign for NodeSums {
    fn add_assign(&mut self, more: Self) {
        self.joules += more.joules;
        self.unallocated_joules += more.unallocated_joules;
        self.job_joules += more.job_joules;
    }
}

/// What a node's lines show apart from its jobs.
#[derive(Default)]
struct NodeLines {
    days: BTreeSet<Date>,
    /// The time for which the node's energy is known.
    metered: TimeSet,
    meter: Option<CompactString>,
}

/// One file.
#[derive(Default)]
struct NodeDay {
    sums: NodeSums,
    lines: NodeLines,
    stays: HashMap<u32, Vec<Stay>>,
}

impl<'a> RunRecords<'a> {
    pub fn new(dir: &'a RecordDir, pricing: Pricing<'a>, only: Option<OneJob>) -> Self {
        let (days, nodes, stays, problems) = Default::default();
        Self { dir, pricing, only, days, nodes, stays, problems }
    }

    /// Removes and returns the records of `run`. `None` if the run lacks its number or its times.
    pub fn take(&mut self, run: &Run) -> Option<RecordedRun> {
        let (number, span) = run.number.zip(run.whole_span())?;
        let days = self.load(&(span.start..span.end + CLOCK_SKEW));
        let stays = self.stays.remove(&number).unwrap_or_default();
        let (mut near, mut left): (Vec<_>, Vec<_>) =
            stays.into_iter().partition(|stay| matching::is_near(stay, &span));
        if near.is_empty() && self.only.is_none() {
            // A bill need not know which nodes lack the run, and listing them is slow.
            self.add_stays(number, left);
            return Some(RecordedRun::default());
        }
        near.sort_by(|one, other| {
            (&one.node, &one.boot, one.uptime_ms.start).cmp(&(
                &other.node,
                &other.boot,
                other.uptime_ms.start,
            ))
        });

        let listed = BTreeSet::from_iter(run.node_names());
        let has_file = |name: &&String| {
            self.nodes.get(name.as_str()).is_some_and(|node| node.days.range(days.clone()).next().is_some())
        };
        let (with_file, mut absent): (Vec<_>, Vec<_>) = listed.iter().partition(has_file);
        // A node's files have its host's name, which can differ from its name in Slurm.
        let chosen = matching::choose(&near, &span, &listed, !absent.is_empty(), run.was_interrupted());

        let mut nodes: BTreeMap<CompactString, RunOnNode> =
            with_file.iter().map(|name| (name.as_str().into(), RunOnNode::default())).collect();
        for (stay, is_chosen) in near.into_iter().zip(chosen) {
            if is_chosen { &mut nodes.entry(stay.node.clone()).or_default().stays } else { &mut left }
                .push(stay);
        }
        for (name, on_node) in &mut nodes {
            on_node.stays.sort_by_key(|stay| stay.span.start);
            on_node.missing = self.nodes[name].missing(&span, on_node.stays.last());
            // A nearby stay that was not chosen may still be this run's, on a node whose clock is wrong.
            let is_doubtful = |stay: &Stay| stay.node == name && matching::is_near(stay, &span);
            if run.was_interrupted() && on_node.stays.is_empty() && left.iter().any(is_doubtful) {
                on_node.missing = span.length();
            }
            on_node.meter = on_node.stays.last().map_or(&self.nodes[name].meter, |stay| &stay.meter).clone();
        }
        self.add_stays(number, left);
        if nodes.len() >= listed.len() {
            // Each absent node was found under another name.
            absent.clear();
        }
        Some(RecordedRun { nodes, absent: absent.into_iter().cloned().collect() })
    }

    /// Shows the records of `run` to `read`, and keeps them.
    pub fn peek<T>(&mut self, run: &Run, read: impl FnOnce(&RecordedRun) -> T) -> T {
        let recorded = self.take(run).unwrap_or_default();
        let result = read(&recorded);
        if let Some(number) = run.number {
            self.add_stays(number, recorded.nodes.into_values().flat_map(|node| node.stays).collect());
        }
        result
    }

    fn add_stays(&mut self, number: u32, mut stays: Vec<Stay>) {
        if !stays.is_empty() {
            self.stays.entry(number).and_modify(|known| known.append(&mut stays)).or_insert(stays);
        }
    }

    /// What the nodes used in `span`, and the time that this is for. At an open end of the billing period, that
    /// time is rounded to a whole day. `None` if the records have no energy then.
    pub fn node_sums(&mut self, span: &Range<Timestamp>) -> Option<(NodeSums, Range<Timestamp>)> {
        self.load(span);
        let period = self.pricing.calendar.period;
        let first = day_of(span.start - period.since.map_or(Duration::ZERO, |_| LINE_LEAD));
        let last = day_of(span.end);
        let mut total = NodeSums::default();
        self.days.range(first..=last).for_each(|(_, &sums)| total += sums);
        let span = period.since.unwrap_or(start_of(first))..period.until.unwrap_or(start_of(last) + ONE_DAY);
        (total.joules > 0.0).then_some((total, span))
    }

    /// Reads the days that can have lines of `span`, and returns them.
    fn load(&mut self, span: &Range<Timestamp>) -> Range<Date> {
        let end = span.end.min(Timestamp::now() + LINE_LEAD);
        let first = day_of((span.start - LINE_LEAD).max(end - LONGEST_SEARCH));
        let mut day = first;
        while day <= day_of(end) {
            if !self.days.contains_key(&day) {
                self.load_day(day);
            }
            day += ONE_DAY;
        }
        first..day
    }

    fn load_day(&mut self, day: Date) {
        let span = start_of(day)..start_of(day) + ONE_DAY;
        let add = |file: &mut NodeDay, line: Line| file.add(&line, &self.pricing, self.only.as_ref());
        let scan = |nodes| self.dir.scan(&span, nodes, &|_, _| (), NodeDay::default, add);
        let (mut files, problems) =
            scan(self.only.as_ref().map_or(Nodes::Except(&[]), |job| Nodes::Named(&job.nodes)));
        if let Some(job) = self.only.as_ref().filter(|job| files.len() < job.nodes.len()) {
            // The job may be under another name. Problems in these files concern other jobs, or show as missing time.
            files.extend(scan(Nodes::Except(&job.nodes)).0);
        }
        self.problems.merge(problems);
        let mut sums = NodeSums::default();
        for (name, file) in files {
            sums += file.sums;
            let node = self.nodes.entry(name.into()).or_default();
            node.days.insert(day);
            node.metered.merge(&file.lines.metered);
            node.meter = file.lines.meter;
            file.stays.into_iter().for_each(|(job, stays)| self.add_stays(job, stays));
        }
        self.days.insert(day, sums);
    }
}

impl NodeLines {
    /// The time in `run` for which the node has no lines, or had no meter. `last` is the run's last stay.
    fn missing(&self, run: &Range<Timestamp>, last: Option<&Stay>) -> Duration {
        let end = match last.filter(|stay| stay.has_ended) {
            Some(stay) => stay.span.end.max((run.end - SLURM_DELAY).min(Timestamp::now() - NEXT_LINE_DUE)),
            None => run.end,
        };
        let has_later_line = self.metered.within(run.end + ROUNDING..run.end + CLOCK_SKEW).next().is_some();
        let lacks_its_end = last.is_some_and(|stay| !stay.has_ended) && !has_later_line;
        self.metered.missing_from(run.start + ROUNDING..end).max(Duration::from_secs(lacks_its_end.into()))
    }
}

impl NodeDay {
    fn add(&mut self, line: &Line, pricing: &Pricing, only: Option<&OneJob>) {
        let fraction = pricing.calendar.fraction_in_period(&line.span());
        self.sums.joules += line.joules as f64 * fraction;
        self.sums.unallocated_joules += line.unallocated_joules as f64 * fraction;
        self.lines.meter = line.meter.as_deref().map(Into::into);
        if line.is_metered() {
            self.lines.metered.insert(line.span());
        }
        let is_overcharged = overcharged(line);
        for entry in line.jobs.iter().filter(|entry| only.is_none_or(|job| job.numbers.contains(&entry.job)))
        {
            let stays = self.stays.entry(entry.job).or_insert_with(|| Vec::with_capacity(1));
            match stays.last().filter(|stay| stay.goes_on_at(&line.boot, stay::uptime_ms(line, entry).start))
            {
                // If the wall clock was set forward between two entries, no time is missing there.
                Some(stay) if line.is_metered() => {
                    self.lines.metered.insert(stay.span.end.min(entry.start)..entry.start)
                }
                Some(_) => {}
                None => stays.push(Stay::new(line, entry, only.map(|job| job.resolution))),
            }
            if let Some(stay) = stays.last_mut() {
                stay.add(line, entry);
                self.sums.job_joules += pricing.add_parts(entry, is_overcharged(entry), &mut stay.parts);
            }
        }
    }
}

/// Tells for an entry of `line` whether its job was charged the whole node while another job ran there too.
fn overcharged(line: &Line) -> impl Fn(&JobEntry) -> bool {
    let charged: u64 = line.jobs.iter().map(|entry| entry.joules).sum();
    // Each entry is rounded to a joule.
    let allocated = line.joules.saturating_sub(line.unallocated_joules) + line.jobs.len() as u64;
    let exceeds_node = line.attribution != "share" && charged > allocated;
    move |entry| {
        let ran_beside = |other: &JobEntry| {
            other.job != entry.job
                && other.joules > 0
                && other.span().within(&entry.span()).length() > ROUNDING
        };
        exceeds_node && entry.joules > 0 && line.jobs.iter().any(ran_beside)
    }
}
