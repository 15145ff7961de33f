//! What the nodes' records say of each job, in as little memory as a report allows.
//!
//! A day's files are read when a run first needs them. A job's power over time is priced at once, and
//! only its sum between two cuts of the calendar is kept.

use std::collections::{BTreeMap, HashMap};
use std::ops::{AddAssign, Range};
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use super::calendar::Calendar;
use crate::records::{Day, JobEntry, Line, Nodes, Problems, RecordDir, Span, Time};
use crate::tool::rates::{Charge, Rates};

/// sacct's times are whole seconds.
const ROUNDING: SignedDuration = SignedDuration::from_secs(2);
/// A short run may miss its records by this much, if the node's clock is off.
const CLOCK_SKEW: SignedDuration = SignedDuration::from_secs(30);
/// A line is filed under the day of its start, which is usually at most a quarter of an hour before.
const LINE_LEAD: Duration = Duration::from_secs(3600);
/// Records are not looked for further back than this from the end of a run or a period.
const LONGEST_SEARCH: Duration = Duration::from_secs(3650 * 86_400);

/// Some of a job's energy, from the records.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub joules: f64,
    pub estimated_joules: f64,
    pub idle_gpu_joules: f64,
    pub charge: Charge,
    /// The joules for which the rate files have no value. They are an error only if they are billed.
    pub unpriced_joules: f64,
    /// Whether the job was charged all of a node that it shared.
    pub is_overcharged: bool,
}

impl AddAssign for Usage {
    fn add_assign(&mut self, more: Self) {
        self.joules += more.joules;
        self.estimated_joules += more.estimated_joules;
        self.idle_gpu_joules += more.idle_gpu_joules;
        self.charge += more.charge;
        self.unpriced_joules += more.unpriced_joules;
        self.is_overcharged |= more.is_overcharged;
    }
}

/// A job's usage during a time that no cut of the calendar divides.
#[derive(Clone, Debug)]
pub struct Part {
    pub span: Range<Timestamp>,
    pub usage: Usage,
}

/// What the nodes used in the period.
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

pub struct Recorded<'a> {
    dir: RecordDir,
    calendar: &'a Calendar,
    rates: &'a Rates,
    /// The days whose files have been read.
    days: BTreeMap<Day, NodeSums>,
    /// By `JobIDRaw`. A part is removed when a run takes it, so none is billed twice.
    parts: HashMap<u32, Vec<Part>>,
    pub problems: Problems,
}

/// One node's day.
#[derive(Default)]
struct NodeDay {
    sums: NodeSums,
    parts: HashMap<u32, Vec<Part>>,
}

impl<'a> Recorded<'a> {
    pub fn new(dir: RecordDir, calendar: &'a Calendar, rates: &'a Rates) -> Self {
        Self {
            dir,
            calendar,
            rates,
            days: BTreeMap::new(),
            parts: HashMap::new(),
            problems: Problems::default(),
        }
    }

    /// Removes and returns the parts of the run of `job` that lasted for `run`, in the order of time.
    pub fn take(&mut self, job: u32, run: &Range<Timestamp>) -> Vec<Part> {
        self.load(run);
        let Some(parts) = self.parts.get_mut(&job) else { return Vec::new() };
        let length = |span: &Range<Timestamp>| span.end.duration_since(span.start);
        let fits = |part: &Part, margin: SignedDuration| {
            let overlap = length(&(part.span.start.max(run.start)..part.span.end.min(run.end)));
            // The runs of a requeued job may touch, so a mere touch is not enough.
            (overlap + margin) * 2 >= length(&part.span).min(length(run))
        };
        let margin = if parts.iter().any(|part| fits(part, ROUNDING)) { ROUNDING } else { CLOCK_SKEW };
        let (mut taken, left): (Vec<_>, _) = parts.drain(..).partition(|part| fits(part, margin));
        *parts = left;
        taken.sort_by_key(|part| part.span.start);
        taken
    }

    /// What the nodes used in `span`, and the time that this is for: where the period is open, it is whole days.
    /// Gives `None` if the records have nothing then.
    pub fn node_sums(&mut self, span: &Range<Timestamp>) -> Option<(NodeSums, Range<Timestamp>)> {
        self.load(span);
        let period = self.calendar.period;
        let first = (Time::from(span.start) - period.since.map_or(Duration::ZERO, |_| LINE_LEAD)).day();
        let last = Time::from(span.end).day();
        let mut total = NodeSums::default();
        self.days.range(first..=last).for_each(|(_, &sums)| total += sums);
        let span =
            period.since.unwrap_or(first.start().into())..period.until.unwrap_or(last.next().start().into());
        (total.joules > 0.0).then_some((total, span))
    }

    fn load(&mut self, span: &Range<Timestamp>) {
        let end = Time::from(span.end).min(Time::now() + LINE_LEAD);
        let mut day = (Time::from(span.start) - LINE_LEAD).max(end - LONGEST_SEARCH).day();
        while day.start() <= end {
            if !self.days.contains_key(&day) {
                self.load_day(day);
            }
            day = day.next();
        }
    }

    fn load_day(&mut self, day: Day) {
        let span = Span { start: day.start(), end: day.next().start() };
        let (calendar, rates) = (self.calendar, self.rates);
        let add = |node: &mut NodeDay, line: Line| node.add(&line, calendar, rates);
        let (nodes, problems) = self.dir.scan(span, Nodes::Except(&[]), &|_, _| (), NodeDay::default, add);
        self.problems.merge(problems);
        let mut sums = NodeSums::default();
        for node in nodes.into_values() {
            sums += node.sums;
            for (job, parts) in node.parts {
                let known = self.parts.entry(job).or_default();
                parts.into_iter().for_each(|part| merge_across_nodes(known, part, calendar));
            }
        }
        self.days.insert(day, sums);
    }
}

/// A job has nearly the same parts on each of its nodes.
fn merge_across_nodes(known: &mut Vec<Part>, part: Part, calendar: &Calendar) {
    let near = |one: Timestamp, other: Timestamp| one.duration_since(other).abs() <= ROUNDING;
    let is_twin = |other: &&mut Part| {
        near(other.span.start, part.span.start)
            && near(other.span.end, part.span.end)
            && calendar.next_cut(other.span.start) == calendar.next_cut(part.span.start)
    };
    match known.iter_mut().rev().find(is_twin) {
        Some(twin) => twin.usage += part.usage,
        None => {
            known.reserve_exact(1);
            known.push(part);
        }
    }
}

impl NodeDay {
    fn add(&mut self, line: &Line, calendar: &Calendar, rates: &Rates) {
        let inside =
            calendar.parts(instants(line.span())).filter(|(part, _)| calendar.period.contains(part.start));
        let fraction: f64 = inside.map(|(_, fraction)| fraction).sum();
        self.sums.joules += line.joules as f64 * fraction;
        self.sums.unallocated_joules += line.unallocated_joules as f64 * fraction;
        let charged: u64 = line.jobs.iter().map(|entry| entry.joules).sum();
        // Each figure is rounded to a joule, and an estimate may be corrected in a later line.
        let exceeds_node = line.attribution != "share"
            && charged > line.joules.saturating_sub(line.unallocated_joules) + line.jobs.len() as u64;
        for entry in &line.jobs {
            let shares_with = |other: &JobEntry| {
                other.job != entry.job
                    && other.joules > 0
                    && other.span().within(entry.span()).length() > ROUNDING.unsigned_abs()
            };
            let is_overcharged = exceeds_node && entry.joules > 0 && line.jobs.iter().any(shares_with);
            self.add_entry(entry, is_overcharged, calendar, rates);
        }
    }

    fn add_entry(&mut self, entry: &JobEntry, is_overcharged: bool, calendar: &Calendar, rates: &Rates) {
        let weighted =
            entry.power().map(|(span, watts)| (span, f64::from(watts) * span.length().as_secs_f64()));
        let mut shape: Vec<_> = weighted.collect();
        let is_divided = calendar.parts(instants(entry.span())).nth(1).is_some();
        if !(is_divided || rates.vary()) || shape.iter().all(|&(_, weight)| weight == 0.0) {
            shape = vec![(entry.span(), 1.0)];
        }
        let all: f64 = shape.iter().map(|(_, weight)| weight).sum();
        let idle_gpu_joules = idle_gpu_joules(entry);
        let parts = self.parts.entry(entry.job).or_default();
        for (span, weight) in shape {
            for (span, fraction) in calendar.parts(instants(span)) {
                let fraction = fraction * weight / all;
                let joules = entry.joules as f64 * fraction;
                let charge = if rates.vary() {
                    rates.charge_if_covered(joules, &span)
                } else {
                    Some(Charge::default())
                };
                let usage = Usage {
                    joules,
                    estimated_joules: entry.estimated_joules as f64 * fraction,
                    idle_gpu_joules: idle_gpu_joules * fraction,
                    charge: charge.unwrap_or_default(),
                    unpriced_joules: if charge.is_none() { joules } else { 0.0 },
                    is_overcharged,
                };
                if calendar.period.contains(span.start) {
                    self.sums.job_joules += joules;
                }
                extend(parts, Part { span, usage }, calendar);
            }
        }
    }
}

/// Joins `part` to the last of `parts` if it goes on from there.
fn extend(parts: &mut Vec<Part>, part: Part, calendar: &Calendar) {
    let goes_on = |last: &&mut Part| {
        // Within a run, entries meet to the millisecond. The next run of a requeued job starts later.
        let gap = part.span.start.duration_since(last.span.end).abs();
        gap < SignedDuration::from_millis(500)
            && calendar.next_cut(last.span.start).is_none_or(|cut| part.span.start < cut)
    };
    match parts.last_mut().filter(goes_on) {
        Some(last) => {
            last.span.end = last.span.end.max(part.span.end);
            last.usage += part.usage;
        }
        None => parts.push(part),
    }
}

/// What the job's GPUs used while idle. Where a line does not say, it is in proportion to their idle time.
fn idle_gpu_joules(entry: &JobEntry) -> f64 {
    let seconds = entry.span().length().as_secs_f64().max(1e-3);
    entry.gpus.iter().fold(0.0, |sum, gpu| {
        let by_time = gpu.joules as f64 * (gpu.idle_seconds / seconds).min(1.0);
        sum + gpu.idle_joules.map_or(by_time, |joules| joules.min(gpu.joules) as f64)
    })
}

fn instants(span: Span) -> Range<Timestamp> {
    span.start.into()..span.end.into()
}
