//! A job's receipt: the sum of its runs, from the records, this node's live figures and Slurm's own.
//!
//! The names of the fields are those of `sjoule job --json`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;

use super::slurm::SlurmRun;
use crate::records::{Components, JobTotals, RunRecords, Span, SpanSet, Time};
use crate::tool::output::counted;
use crate::tool::quantity;
use crate::tool::rates::{Charge, JOULES_PER_KWH, Rates};

/// The seconds for each point of the timeline: the first that gives no more than a day has minutes.
const RESOLUTIONS: [u64; 8] = [1, 2, 5, 10, 60, 300, 900, 3600];
const MOST_POINTS: u64 = 1500;
/// Notes name this many nodes.
const NAMED: usize = 3;

#[derive(Debug, Serialize)]
pub struct Receipt {
    pub job: String,
    pub name: String,
    pub user: String,
    pub state: String,
    pub start: Time,
    pub end: Time,
    /// The time in which any of it ran.
    pub seconds: u64,
    /// The array's tasks, or the heterogeneous job's components; else 1.
    pub parts: usize,
    pub runs: usize,
    pub joules: u64,
    /// Whether `joules` is all that the job has used. If not, it has used more.
    pub complete: bool,
    /// The part of `joules` that only Slurm knows of. The components, nodes and timeline lack it.
    pub unrecorded_joules: u64,
    /// `None` where nothing but Slurm's figure is known.
    pub estimated_joules: Option<u64>,
    pub slurm_joules: Option<u64>,
    pub kwh: f64,
    pub facility_kwh: Option<f64>,
    pub co2e_kg: Option<f64>,
    pub cost: Option<f64>,
    pub peak_watts: Option<u64>,
    pub components: Components,
    pub nodes: Vec<Node>,
    pub gpus: Vec<Gpu>,
    pub timeline: Vec<Point>,
    /// What is missing or doubtful.
    pub notes: Vec<String>,
}

#[derive(Debug, Default, Serialize)]
pub struct Node {
    pub name: String,
    pub meter: Option<String>,
    /// `None` if nothing is known of the job on this node.
    pub joules: Option<u64>,
    pub estimated_joules: u64,
    /// Whether the meter covers only a part of the node.
    pub partial: bool,
    /// The job's time for which the node has no records.
    pub missing_seconds: u64,
}

#[derive(Debug, Default, Serialize)]
pub struct Gpu {
    pub node: String,
    pub name: String,
    pub uuid: String,
    pub joules: u64,
    pub idle_seconds: f64,
    /// How long the job had it.
    pub seconds: f64,
}

#[derive(Debug, Serialize)]
pub struct Point {
    pub time: Time,
    pub seconds: f64,
    pub watts: f64,
}

impl Gpu {
    pub fn idle_part(&self) -> f64 {
        if self.seconds > 0.0 { (self.idle_seconds / self.seconds).min(1.0) } else { 0.0 }
    }

    pub fn is_mostly_idle(&self) -> bool {
        self.idle_part() > 0.5
    }
}

/// The resolution of the timeline of a job with these runs.
pub fn resolution(runs: &[SlurmRun]) -> Duration {
    let seconds = busy_time(runs).as_secs();
    let fine_enough = RESOLUTIONS.into_iter().find(|resolution| seconds <= resolution * MOST_POINTS);
    Duration::from_secs(fine_enough.unwrap_or(seconds / MOST_POINTS))
}

fn busy_time(runs: &[SlurmRun]) -> Duration {
    let mut spans = SpanSet::default();
    runs.iter().for_each(|run| spans.insert(run.run.span));
    spans.iter().map(Span::length).sum()
}

/// Whether the records, with the live figures, hold all of a run.
pub fn is_recorded(records: &RunRecords) -> bool {
    records.absent.is_empty()
        && records.nodes.values().all(|node| node.missing.is_zero())
        && records.nodes.values().any(|node| node.totals.joules > 0)
}

impl Receipt {
    /// `runs` are in the order of their starts, and there is at least one. The receipt has no cost or CO2e
    /// if a file of rates does not cover the job, and then comes with that error.
    pub fn new(
        id: &str,
        runs: &[SlurmRun],
        records: &[RunRecords],
        rates: &Rates,
    ) -> (Self, Option<anyhow::Error>) {
        let resolution = resolution(runs);
        let (mut all, mut unrecorded, mut complete) = (JobTotals::new(resolution), 0_u64, true);
        let mut charge = Ok(Charge::default());
        for (run, records) in runs.iter().zip(records) {
            let mut totals = JobTotals::new(resolution);
            records.nodes.values().for_each(|node| totals.merge(&node.totals));
            let rest = if is_recorded(records) {
                0
            } else {
                run.joules().unwrap_or(0).saturating_sub(totals.joules)
            };
            let slurm_has_all =
                run.has_final_joules() && run.joules() >= Some(totals.joules - totals.joules / 100);
            // A run that was requeued at once has no energy anywhere.
            complete &= is_recorded(records) || slurm_has_all || run.run.span.length().is_zero();
            unrecorded = unrecorded.saturating_add(rest);
            charge = charge.and_then(|mut sum| {
                sum += charge_for(&totals, rest, run.run.span, rates)?;
                Ok(sum)
            });
            all.merge(&totals);
        }
        let (charge, uncovered) =
            charge.map_or_else(|error| (Charge::default(), Some(error)), |charge| (charge, None));
        let joules = all.joules.saturating_add(unrecorded);
        let timeline = Vec::from_iter(all.timeline().map(|point| Point {
            time: point.span.start,
            seconds: point.span.length().as_secs_f64(),
            watts: point.watts.round(),
        }));
        // The nodes' own peaks need not have come at one time, so they are not added.
        let peak = timeline.iter().map(|point| point.watts as u64).fold(all.peak_watts, u64::max);
        let parts = BTreeSet::from_iter(runs.iter().map(|run| run.run.job)).len();
        let last = &runs[runs.len() - 1];
        let receipt = Self {
            job: if parts == 1 && !id.contains(['_', '+']) && !last.id.starts_with(id) {
                last.id.clone()
            } else {
                id.into()
            },
            name: last.name.clone(),
            user: last.user.clone(),
            state: state(runs),
            start: runs[0].run.span.start,
            end: runs.iter().map(|run| run.run.span.end).fold(Time::EPOCH, Time::max),
            seconds: busy_time(runs).min(runs.iter().map(|run| run.elapsed).sum()).as_secs(),
            parts,
            runs: runs.len(),
            joules,
            complete,
            unrecorded_joules: unrecorded,
            estimated_joules: Some(all.estimated_joules).filter(|_| all.joules > 0),
            slurm_joules: runs.iter().filter_map(SlurmRun::joules).reduce(u64::saturating_add),
            kwh: joules as f64 / JOULES_PER_KWH,
            facility_kwh: rates.pue.map(|_| rates.facility_kwh(joules as f64)),
            co2e_kg: charge.co2e_kg,
            cost: charge.cost,
            peak_watts: Some(peak).filter(|_| all.joules > 0),
            components: all.components,
            nodes: nodes(runs, records),
            gpus: gpus(runs, records),
            timeline,
            notes: Vec::new(),
        };
        (receipt, uncovered)
    }

    /// Unknown where some of the energy is.
    pub fn mean_watts(&self) -> Option<f64> {
        // sacct's seconds are whole, which is too coarse for a short job.
        let recorded: f64 = self.timeline.iter().map(|point| point.seconds).sum();
        let seconds =
            if (recorded - self.seconds as f64).abs() <= 2.0 { recorded } else { self.seconds as f64 };
        (self.complete && seconds > 0.0).then(|| self.joules as f64 / seconds)
    }

    /// The mean watts in each of `count` equal parts of the job's time; `None` where they are unknown.
    pub fn columns(&self, count: usize) -> Vec<Option<f64>> {
        let edge =
            |index: usize| self.start + self.end.since(self.start).mul_f64(index as f64 / count as f64);
        let mean = |column: Span| {
            let (mut joules, mut seconds) = (0.0, 0.0);
            for point in &self.timeline {
                let span =
                    Span { start: point.time, end: point.time + Duration::from_secs_f64(point.seconds) };
                let shared = span.within(column).length().as_secs_f64();
                (joules, seconds) = (joules + point.watts * shared, seconds + shared);
            }
            (seconds > 0.0).then(|| joules / seconds)
        };
        (0..count).map(|index| mean(Span { start: edge(index), end: edge(index + 1) })).collect()
    }

    /// What the reader should know of these figures. `has_records` is whether a folder of them was read.
    pub fn doubts(&self, has_records: bool) -> Vec<String> {
        let named = |is_meant: fn(&Node) -> bool| {
            let names = Vec::from_iter(
                self.nodes.iter().filter(|node| is_meant(node)).map(|node| node.name.as_str()),
            );
            match names.len() {
                0 => None,
                1..=NAMED => Some(names.join(", ")),
                count => {
                    Some(format!("{} and {}", names[..NAMED].join(", "), counted(count - NAMED, "more node")))
                }
            }
        };
        let is_running = self.state.contains("RUNNING") || self.state.contains("SUSPENDED");
        let gaps = named(|node| node.missing_seconds > 0).filter(|_| has_records).map(|nodes| {
            let most =
                quantity::duration(self.nodes.iter().map(|node| node.missing_seconds).max().unwrap_or(0));
            let why = if is_running { " Nodes write theirs every quarter of an hour." } else { "" };
            format!("Up to {most} of the job are missing from the records of {nodes}.{why}")
        });
        let unrecorded = (self.unrecorded_joules > 0 && self.unrecorded_joules < self.joules).then(|| {
            format!(
                "Slurm knows of {} more than the records do, and the total includes that.",
                quantity::joules(self.unrecorded_joules as f64)
            )
        });
        let incomplete = (!self.complete).then(|| "The job has used more than is shown.".to_owned());
        let partial = named(|node| node.partial)
            .map(|nodes| format!("Only a part of {nodes} has meters, so the true energy is higher."));
        // Each step's figure is rounded, and is read a moment apart from the job's.
        let differs =
            |slurm: &u64| slurm.abs_diff(self.joules) > self.joules / 50 + 200 * self.nodes.len() as u64;
        let slurm = self.slurm_joules.filter(differs).filter(|_| self.complete && !is_running).map(|slurm| {
            let why =
                "It loses the energy of a node that fails, and without PrologFlags=Contain it adds up steps";
            format!("sacct has {}. {why}.", quantity::joules(slurm as f64))
        });
        [gaps, unrecorded, incomplete, partial, slurm].into_iter().flatten().collect()
    }
}

/// Recorded energy is charged by its timeline, and `unrecorded` evenly over the run.
fn charge_for(totals: &JobTotals, unrecorded: u64, run: Span, rates: &Rates) -> anyhow::Result<Charge> {
    let range = |span: Span| Timestamp::from(span.start)..span.end.into();
    let energy = |point: &crate::records::Point| point.watts * point.span.length().as_secs_f64();
    let in_timeline: f64 = totals.timeline().map(|point| energy(&point)).sum();
    if !rates.vary() || in_timeline < 0.9 * totals.joules as f64 || in_timeline == 0.0 {
        return rates.charge(totals.joules as f64 + unrecorded as f64, &range(run));
    }
    let mut charge = rates.charge(unrecorded as f64, &range(run))?;
    for point in totals.timeline() {
        charge += rates.charge(energy(&point) / in_timeline * totals.joules as f64, &range(point.span))?;
    }
    Ok(charge)
}

/// The state of the last run; for several parts that differ, how many have each.
fn state(runs: &[SlurmRun]) -> String {
    let mut counts = BTreeMap::new();
    for state in BTreeMap::from_iter(runs.iter().map(|run| (run.run.job, run.state.as_str()))).into_values() {
        *counts.entry(state).or_insert(0) += 1;
    }
    let each = counts
        .iter()
        .map(|(state, count)| if counts.len() > 1 { format!("{count} {state}") } else { state.to_string() });
    Vec::from_iter(each).join(", ")
}

fn nodes(runs: &[SlurmRun], records: &[RunRecords]) -> Vec<Node> {
    let mut nodes: BTreeMap<&str, Node> = BTreeMap::new();
    for (run, records) in runs.iter().zip(records) {
        for (name, on_node) in &records.nodes {
            let node = nodes.entry(name).or_default();
            if on_node.totals.joules > 0 || on_node.missing.is_zero() {
                node.joules = Some(on_node.totals.joules.saturating_add(node.joules.unwrap_or(0)));
            }
            node.estimated_joules = node.estimated_joules.saturating_add(on_node.totals.estimated_joules);
            node.meter = on_node.meter.clone().or(node.meter.take());
            node.partial |= on_node.is_partial;
            node.missing_seconds += on_node.missing.as_secs_f64().ceil() as u64;
        }
        for name in &records.absent {
            nodes.entry(name).or_default().missing_seconds += run.run.span.length().as_secs();
        }
    }
    nodes.into_iter().map(|(name, node)| Node { name: name.into(), ..node }).collect()
}

fn gpus(runs: &[SlurmRun], records: &[RunRecords]) -> Vec<Gpu> {
    let mut gpus: BTreeMap<(&str, &str), Gpu> = BTreeMap::new();
    for (run, records) in runs.iter().zip(records) {
        for (node, on_node) in &records.nodes {
            // The entries also cover the time in which the job was suspended. sacct's seconds are whole.
            let seconds = on_node.totals.time().min(run.elapsed + Duration::from_secs(1)).as_secs_f64();
            for entry in &on_node.totals.gpus {
                let new = || Gpu {
                    node: node.clone(),
                    name: entry.name.clone(),
                    uuid: entry.uuid.clone(),
                    ..Gpu::default()
                };
                let gpu = gpus.entry((node, &entry.uuid)).or_insert_with(new);
                gpu.joules = gpu.joules.saturating_add(entry.joules);
                gpu.idle_seconds += entry.idle_seconds;
                gpu.seconds += seconds;
            }
        }
    }
    let mut gpus = Vec::from_iter(gpus.into_values());
    gpus.sort_by_cached_key(|gpu| (gpu.node.clone(), gpu.name.len(), gpu.name.clone()));
    gpus
}
