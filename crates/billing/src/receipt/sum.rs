//! Sums a job's runs into its receipt.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::job::time_of;
use super::{GpuUse, NodeUse, Receipt};
use crate::pricing::{PricedEnergy, Pricing};
use crate::rates::JOULES_PER_KWH;
use crate::records::{JobTotals, PowerPoint, RecordedRun, TimeSet};
use crate::run_energy::{DEFAULT_MAX_WATTS, NoEnergy, run_energy, usual_difference};
use crate::slurm::sacct::Run;
use crate::time::TimeRange;

/// The seconds for each point of the timeline. A job takes the first that gives few enough points.
const RESOLUTIONS: [u64; 8] = [1, 2, 5, 10, 60, 300, 900, 3600];
const MOST_POINTS: u64 = 1500;

/// The resolution of the timeline of a job with these runs.
pub fn resolution(runs: &[Run]) -> Duration {
    let seconds = busy_seconds(runs);
    let fine_enough = RESOLUTIONS.into_iter().find(|resolution| seconds <= resolution * MOST_POINTS);
    Duration::from_secs(fine_enough.unwrap_or(seconds / MOST_POINTS))
}

/// The time in which any of `runs` had its nodes.
fn busy_seconds(runs: &[Run]) -> u64 {
    let mut time = TimeSet::default();
    runs.iter().for_each(|run| time.insert(time_of(run)));
    time.length().as_secs()
}

/// The receipt of job `id`. Each of its `runs` has an entry in `records`.
pub fn receipt(id: &str, runs: &[Run], records: &[RecordedRun], pricing: &Pricing) -> Receipt {
    let resolution = resolution(runs);
    let mut sum = RunSum {
        receipt: heading(id, runs),
        resolution,
        totals: JobTotals::new(resolution),
        amounts: PricedEnergy::default(),
        nodes: BTreeMap::new(),
        gpus: BTreeMap::new(),
    };
    runs.iter().zip(records).for_each(|(run, recorded)| sum.add(run, recorded, pricing));
    sum.finish(pricing)
}

/// A receipt with only what sacct says of the job, and no energy yet.
fn heading(id: &str, runs: &[Run]) -> Receipt {
    let parts = BTreeSet::from_iter(runs.iter().map(|run| run.number)).len();
    let last = &runs[runs.len() - 1];
    // A task of an array can also be asked for by its own number.
    let is_task = parts == 1 && !id.contains(['_', '+']) && !last.id.starts_with(id);
    Receipt {
        job: if is_task { &last.id } else { id }.into(),
        name: last.name.to_string(),
        user: last.user.to_string(),
        state: state(runs),
        start: time_of(&runs[0]).start,
        end: runs.iter().filter_map(|run| run.end).max().unwrap_or_default(),
        seconds: busy_seconds(runs)
            .min(runs.iter().filter_map(Run::elapsed_seconds).fold(0, u64::saturating_add)),
        parts,
        runs: runs.len(),
        complete: true,
        ..Receipt::default()
    }
}

/// The state of the last run. If the job's parts differ, it says how many have each state.
fn state(runs: &[Run]) -> String {
    let mut counts = BTreeMap::new();
    for state in BTreeMap::from_iter(runs.iter().map(|run| (run.number, run.state.as_str()))).into_values() {
        *counts.entry(state).or_insert(0) += 1;
    }
    let each = counts
        .iter()
        .map(|(state, count)| if counts.len() > 1 { format!("{count} {state}") } else { state.to_string() });
    Vec::from_iter(each).join(", ")
}

struct RunSum {
    receipt: Receipt,
    resolution: Duration,
    totals: JobTotals,
    amounts: PricedEnergy,
    nodes: BTreeMap<String, NodeUse>,
    /// By node and UUID.
    gpus: BTreeMap<(String, String), GpuUse>,
}

impl RunSum {
    fn add(&mut self, run: &Run, recorded: &RecordedRun, pricing: &Pricing) {
        let receipt = &mut self.receipt;
        let energy = match run_energy(run, recorded, DEFAULT_MAX_WATTS) {
            Ok(energy) => energy,
            Err(why) => {
                // A run that was requeued at once has used nothing.
                receipt.complete &= why == NoEnergy::Missing && time_of(run).is_empty();
                receipt.caveats.impossible_runs += usize::from(why == NoEnergy::Impossible);
                return self.add_nodes(run, recorded, 0);
            }
        };
        receipt.joules = receipt.joules.saturating_add(energy.joules);
        receipt.sources.insert(energy.source);
        receipt.complete &= energy.is_complete;
        receipt.slurm_joules =
            receipt.slurm_joules.into_iter().chain(energy.slurm_joules).reduce(u64::saturating_add);
        let priced = pricing.price(energy.joules, &time_of(run), &recorded.parts());
        self.amounts += priced.portions.iter().map(|portion| portion.amounts).sum();
        receipt.caveats.gap_in_rates = receipt.caveats.gap_in_rates.take().or(priced.gap_in_rates);

        // The nodes and components are scaled to the run's figure, unless the records lack a part of it.
        let in_records = recorded.joules();
        let is_close =
            energy.joules.abs_diff(in_records) <= usual_difference(run, recorded) + in_records / 50;
        let explained =
            if is_close && recorded.is_complete() { energy.joules } else { energy.joules.min(in_records) };
        receipt.unrecorded_joules = receipt.unrecorded_joules.saturating_add(energy.joules - explained);
        if !is_close {
            receipt.caveats.excess_joules =
                receipt.caveats.excess_joules.saturating_add(in_records.saturating_sub(explained));
        }
        self.add_nodes(run, recorded, explained);
    }

    /// Adds the run's nodes and GPUs, scaled so that they have `joules` in all.
    fn add_nodes(&mut self, run: &Run, recorded: &RecordedRun, joules: u64) {
        for (name, on_node, totals) in recorded.totals(joules, self.resolution) {
            let node = self.nodes.entry(name.into()).or_default();
            if totals.joules > 0 || on_node.missing.is_zero() {
                node.joules = Some(totals.joules.saturating_add(node.joules.unwrap_or(0)));
            }
            node.estimated_joules = node.estimated_joules.saturating_add(totals.estimated_joules);
            node.meter = on_node.meter.as_deref().map(String::from).or(node.meter.take());
            node.partial |= on_node.is_partial();
            node.missing_seconds += on_node.missing.as_secs_f64().ceil() as u64;
            // The entries also cover the time in which the job was suspended. sacct's seconds are whole.
            let seconds =
                totals.time.length().as_secs_f64().min(run.elapsed_seconds().unwrap_or(0) as f64 + 1.0);
            for entry in &totals.gpus {
                let gpu = self.gpus.entry((name.into(), entry.uuid.clone())).or_default();
                gpu.name.clone_from(&entry.name);
                gpu.joules = gpu.joules.saturating_add(entry.joules);
                gpu.idle_seconds += entry.idle_seconds;
                gpu.seconds += seconds;
            }
            self.totals.merge(&totals);
        }
        for name in &recorded.absent {
            self.nodes.entry(name.clone()).or_default().missing_seconds += time_of(run).length().as_secs();
        }
    }

    fn finish(self, pricing: &Pricing) -> Receipt {
        let Self { receipt, totals, amounts, nodes, gpus, .. } = self;
        let timeline = Vec::from_iter(totals.timeline().map(|(span, watts)| PowerPoint {
            time: span.start,
            seconds: span.length().as_secs_f64(),
            watts: watts.round(),
        }));
        // The nodes' own peaks need not have come at one time, so they are not added.
        let peak = timeline.iter().map(|point| point.watts as u64).fold(totals.peak_watts, u64::max);
        let mut gpus =
            Vec::from_iter(gpus.into_iter().map(|((node, uuid), gpu)| GpuUse { node, uuid, ..gpu }));
        gpus.sort_by_cached_key(|gpu| (gpu.node.clone(), gpu.name.len(), gpu.name.clone()));
        let figures = PricedEnergy { joules: receipt.joules, ..amounts }.figures(pricing.rates, None);
        Receipt {
            estimated_joules: (totals.joules > 0).then_some(totals.estimated_joules),
            kwh: receipt.joules as f64 / JOULES_PER_KWH,
            facility_kwh: figures.facility_kwh,
            co2e_kg: figures.co2e_kg,
            cost: figures.cost,
            peak_watts: (totals.joules > 0).then_some(peak),
            components: totals.components,
            nodes: nodes.into_iter().map(|(name, node)| NodeUse { name, ..node }).collect(),
            gpus,
            timeline,
            ..receipt
        }
    }
}
