//! Finds the records of the runs that Slurm knows.
//!
//! A job's number does not name a run: a requeued job keeps it, and it comes round again. So a job's
//! entries on a node are first joined into stays by the monotonic clock. Each stay then goes to the run
//! that it overlaps most, which also holds if the wall clock was set while the job ran.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::spans::SpanSet;
use super::{JobTotals, Nodes, Problems, RecordDir};
use crate::records::{Covers, JobEntry, Line, Span, Time};

/// How far a node's clock may be from slurmctld's. MUNGE refuses more.
const CLOCK_SKEW: Duration = Duration::from_secs(300);
/// sacct's times are whole seconds.
const ROUNDING: Duration = Duration::from_secs(2);
/// Two processes may give one moment times on the wall clock that differ by this.
const CLOCK_READS: Duration = Duration::from_millis(300);
/// A job's first step may start this long after the job, and its last may end this long before it.
const SLURM_DELAY: Duration = Duration::from_secs(30);
/// By then a node has written the line that follows a job's last step.
const NEXT_LINE_DUE: Duration = Duration::from_secs(20 * 60);

/// One run of a job, as sacct has it.
#[derive(Clone, Debug)]
pub struct Run {
    /// `JobIDRaw`.
    pub job: u32,
    /// Up to now, if it still runs.
    pub span: Span,
    pub nodes: Vec<String>,
}

/// What the records hold of one run.
#[derive(Debug, Default)]
pub struct RunRecords {
    /// By the name of the file, which is the host's where that differs from Slurm's name for the node.
    pub nodes: BTreeMap<String, RunOnNode>,
    /// The run's nodes of which no file was found.
    pub absent: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct RunOnNode {
    pub totals: JobTotals,
    /// The meter of the last line that has the job.
    pub meter: Option<String>,
    /// Whether a meter covered only a part of the node.
    pub is_partial: bool,
    /// The run's time for which the node has no lines, or had no meter.
    pub missing: Duration,
    /// When each stay's last entry ends, and its figures.
    stays: Vec<(Time, JobTotals)>,
}

/// A job's entries on a node that follow one another without a break.
struct Stay {
    on_node: RunOnNode,
    boot: String,
    /// The monotonic clock at the end of the last entry.
    uptime: Duration,
    /// When the job left the node, if it did.
    ended: Option<Time>,
}

#[derive(Default)]
struct NodeStays {
    metered: SpanSet,
    meter: Option<String>,
    by_job: BTreeMap<u32, Vec<Stay>>,
}

impl RecordDir {
    /// The records of each of `runs`, with timelines of `resolution`. `others` are the other runs that had the
    /// same numbers: their records are kept apart. It reads only the runs' days and nodes, unless a node has
    /// no file. Then it looks for the job under the other names too.
    pub fn runs(&self, runs: &[Run], others: &[Run], resolution: Duration) -> (Vec<RunRecords>, Problems) {
        let mut found = Vec::from_iter(runs.iter().map(|_| RunRecords::default()));
        let (start, end) =
            (runs.iter().map(|run| run.span.start).min(), runs.iter().map(|run| run.span.end).max());
        let Some((start, end)) = start.zip(end) else { return (found, Problems::default()) };
        let span = Span { start, end }.widened(CLOCK_SKEW);
        let mut numbered: BTreeMap<u32, Vec<(usize, &Run)>> = BTreeMap::new();
        runs.iter()
            .chain(others)
            .enumerate()
            .for_each(|run| numbered.entry(run.1.job).or_default().push(run));
        let scan = |nodes| {
            self.scan(span, nodes, &|_, _| (), NodeStays::default, |stays, line: Line| {
                stays.add(&line, |job| numbered.contains_key(&job), resolution);
            })
        };

        let names =
            Vec::from_iter(BTreeSet::from_iter(runs.iter().flat_map(|run| &run.nodes)).into_iter().cloned());
        let (mut nodes, problems) = scan(Nodes::Named(&names));
        if nodes.len() < names.len() {
            // What is wrong with these files concerns other jobs, or shows as missing time.
            nodes.extend(scan(Nodes::Except(&names)).0);
        }
        for (name, node) in &nodes {
            for (job, stays) in &node.by_job {
                for (index, stays) in
                    assign(stays, &numbered[job]).into_iter().filter(|(index, _)| *index < runs.len())
                {
                    found[index].nodes.insert(name.clone(), node.sum(&stays, runs[index].span, resolution));
                }
            }
        }
        for (run, records) in runs.iter().zip(&mut found) {
            let under_other_names = records.nodes.len()
                - run.nodes.iter().filter(|name| records.nodes.contains_key(*name)).count();
            for name in &run.nodes {
                match nodes.get(name) {
                    Some(node) => {
                        _ = records
                            .nodes
                            .entry(name.clone())
                            .or_insert_with(|| node.sum(&[], run.span, resolution))
                    }
                    None => records.absent.push(name.clone()),
                }
            }
            if under_other_names >= records.absent.len() {
                records.absent.clear();
            }
        }
        (found, problems)
    }
}

/// The stays of each run. One that overlaps no run goes to a run nearby that has no other.
fn assign<'a>(stays: &'a [Stay], runs: &[(usize, &Run)]) -> BTreeMap<usize, Vec<&'a Stay>> {
    let fit = |stay: &Stay, run: &Run| {
        let spans = &stay.on_node.totals.spans;
        let distance = spans.iter().map(|span| span.distance_to(run.span)).min().unwrap_or(Duration::MAX);
        (distance, std::cmp::Reverse(spans.within(run.span).map(Span::length).sum::<Duration>()))
    };
    let nearest = |stay: &'a Stay| {
        let ((distance, _), index) = runs.iter().map(|&(index, run)| (fit(stay, run), index)).min()?;
        Some((distance, index, stay)).filter(|_| distance <= CLOCK_SKEW)
    };
    let nearest: Vec<_> = stays.iter().filter_map(nearest).collect();
    let overlapped: BTreeSet<_> =
        nearest.iter().filter(|found| found.0 <= ROUNDING).map(|found| found.1).collect();
    let mut assigned: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (distance, index, stay) in nearest {
        if distance <= ROUNDING || !overlapped.contains(&index) {
            assigned.entry(index).or_default().push(stay);
        }
    }
    assigned
}

impl NodeStays {
    fn add(&mut self, line: &Line, is_wanted: impl Fn(u32) -> bool, resolution: Duration) {
        if line.is_metered() {
            self.metered.insert(line.span());
        }
        self.meter.clone_from(&line.meter);
        let uptime = |time: Time| Duration::from_millis(line.uptime_ms) + time.since(line.start);
        for entry in line.jobs.iter().filter(|entry| is_wanted(entry.job)) {
            let stays = self.by_job.entry(entry.job).or_default();
            let goes_on = |stay: &&Stay| {
                stay.ended.is_none()
                    && stay.boot == line.boot
                    && stay.uptime.abs_diff(uptime(entry.start)) <= ROUNDING
            };
            match stays.last().filter(goes_on).and_then(|stay| stay.on_node.totals.spans.extent()) {
                // If the wall clock was set forward between two entries, no time is missing there.
                Some(so_far) if line.is_metered() => {
                    self.metered.insert(Span { start: so_far.end.min(entry.start), end: entry.start })
                }
                Some(_) => {}
                None => stays.push(Stay::new(line, resolution)),
            }
            if let Some(stay) = stays.last_mut() {
                stay.add(line, entry, uptime(entry.end));
            }
        }
    }

    fn sum(&self, stays: &[&Stay], run: Span, resolution: Duration) -> RunOnNode {
        let mut sum = RunOnNode::new(self.meter.clone(), resolution);
        for Stay { on_node, .. } in stays {
            sum.stays.extend(on_node.totals.spans.extent().map(|stay| (stay.end, on_node.totals.figures())));
            sum.totals.merge(&on_node.totals);
            sum.meter.clone_from(&on_node.meter);
            sum.is_partial |= on_node.is_partial;
        }
        let end = match stays.last().and_then(|stay| stay.ended) {
            Some(ended) => ended.max((run.end - SLURM_DELAY).min(Time::now() - NEXT_LINE_DUE)),
            None => run.end,
        };
        sum.missing = self.metered.missing_from(Span { start: run.start + ROUNDING, end });
        if stays.last().is_some_and(|stay| stay.ended.is_none())
            && self.metered.extent().is_none_or(|all| all.end <= run.end + ROUNDING)
        {
            // The job was still on the node when its last line was written.
            sum.missing = sum.missing.max(Duration::from_secs(1));
        }
        sum
    }
}

impl RunOnNode {
    pub fn new(meter: Option<String>, resolution: Duration) -> Self {
        Self {
            totals: JobTotals::new(resolution),
            meter,
            is_partial: false,
            missing: Duration::ZERO,
            stays: Vec::new(),
        }
    }

    /// Takes out of the live `entry` what these records already have of it. The ledger may keep counting a
    /// job from one stay to the next, and from one run to the next.
    pub fn deduct_from(&self, entry: &mut JobEntry) {
        let live_since = entry.start + CLOCK_READS;
        self.stays
            .iter()
            .filter(|(end, _)| *end > live_since)
            .for_each(|(_, figures)| figures.deduct_from(entry));
    }

    /// Brings the figures up to now. `entry` is what no record has yet. `recent` has the timeline since the
    /// last line.
    pub fn add_live(&mut self, run: Span, entry: &JobEntry, recent: &JobEntry) {
        let recorded_until = self.totals.spans.extent().map_or(Time::EPOCH, |all| all.end);
        self.totals.add_without_timeline(entry);
        if !recent.watts.is_empty() {
            self.totals.add_timeline(recent, recorded_until);
        }
        let not_yet_recorded = entry.end.since(recorded_until.max(entry.start));
        let missing = self.missing.saturating_sub(not_yet_recorded).min(entry.start.since(run.start));
        self.missing = if missing > SLURM_DELAY { missing } else { Duration::ZERO };
    }
}

impl Stay {
    fn new(line: &Line, resolution: Duration) -> Self {
        Self {
            on_node: RunOnNode::new(None, resolution),
            boot: line.boot.clone(),
            uptime: Duration::ZERO,
            ended: None,
        }
    }

    fn add(&mut self, line: &Line, entry: &JobEntry, uptime: Duration) {
        self.on_node.totals.add(entry);
        self.on_node.meter.clone_from(&line.meter);
        self.on_node.is_partial |= line.covers == Some(Covers::Part);
        (self.uptime, self.ended) = (uptime, entry.ended.then_some(entry.end));
    }
}
