//! Sums a job's runs into its receipt.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::job::time_of;
use super::phases::{MarkedNode, PhaseSums};
use super::{Caveats, GpuUse, NodeUse, Receipt, Resources, parts, timeline};
use crate::bill::Sharing;
use crate::pricing::{PricedEnergy, Pricing};
use crate::rates::JOULES_PER_KWH;
use crate::records::{JobTotals, RecordedRun, RunOnNode, TimeSet};
use crate::run_energy::{DEFAULT_MAX_WATTS, NoEnergy, run_energy, usual_difference};
use crate::slurm::sacct::Run;
use crate::time::TimeRange;

/// The seconds for each point of the timeline. A job takes the first that gives few enough points.
const RESOLUTIONS: [u64; 8] = [1, 2, 5, 10, 60, 300, 900, 3600];
const MOST_POINTS: u64 = 1500;
/// Each run has a timeline on each node. Together they have at most the points of this many full ones.
const MOST_FULL_TIMELINES: u64 = 1000;

/// The resolution of the timeline of a job with these runs.
pub fn resolution(runs: &[Run]) -> Duration {
    let node_seconds =
        runs.iter().map(|run| time_of(run).length().as_secs().saturating_mul(run.node_names().len() as u64));
    let seconds = busy_seconds(runs).max(node_seconds.fold(0, u64::saturating_add) / MOST_FULL_TIMELINES);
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
        phases: PhaseSums::default(),
        has_marks: false,
    };
    let (mut joules, paired) = (Vec::new(), Vec::from_iter(runs.iter().zip(records)));
    for together in paired.chunk_by(|(one, _), (next, _)| are_components(one, next)) {
        let figures = Vec::from_iter(together.iter().map(|(run, recorded)| sum.add(run, recorded, pricing)));
        joules.extend(figures.iter().map(|&(joules, _)| joules));
        sum.add_together(together, figures.into_iter().map(|(_, in_records)| in_records));
    }
    let receipt = &mut sum.receipt;
    (receipt.steps, receipt.tasks) = (parts::steps(runs), parts::tasks(runs, &joules));
    if receipt.tasks.len() > 1 {
        receipt.marks.clear();
    }
    note_sharing(receipt, runs, records, resolution);
    sum.finish(pricing)
}

/// Whether two runs are parts of one heterogeneous job. They run together, under one batch script.
fn are_components(one: &Run, other: &Run) -> bool {
    let [job, other_job] = [one, other].map(|run| run.id.split_once('+').map(|(job, _)| job));
    job.is_some() && job == other_job && one.id != other.id && time_of(other).start < time_of(one).end
}

/// Sets the timeline, how the job was charged, and with whom it had a node.
fn note_sharing(receipt: &mut Receipt, runs: &[Run], records: &[RecordedRun], resolution: Duration) {
    let nodes = || records.iter().flat_map(|recorded| &recorded.nodes);
    let kinds =
        BTreeSet::from_iter(nodes().flat_map(|(_, node)| node.stays()).map(|(_, stay)| stay.is_shared));
    receipt.attribution =
        kinds.into_iter().map(|is_shared| if is_shared { "share" } else { "node" }).reduce(|_, _| "mixed");
    receipt.caveats.shared_nodes =
        nodes().filter(|(_, node)| node.has_company()).map(|(name, _)| name.to_string()).collect();
    (receipt.timeline, receipt.caveats.overlaps_itself) = timeline::of(runs, records, resolution);
    if receipt.attribution.is_none() {
        let mut sharing = Sharing::default();
        runs.iter().for_each(|run| sharing.add(run, true, |_| receipt.caveats.overlaps_itself = true));
    }
}

/// A receipt with only what sacct says of the job, and no energy yet.
fn heading(id: &str, runs: &[Run]) -> Receipt {
    let parts = BTreeSet::from_iter(runs.iter().map(|run| &run.id)).len();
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
        resources: Resources::of(runs),
        caveats: Caveats { is_step: runs.iter().all(|run| run.step_name().is_some()), ..Caveats::default() },
        ..Receipt::default()
    }
}

/// The state of the last run. If the job's parts differ, it says how many have each state.
fn state(runs: &[Run]) -> String {
    let mut counts = BTreeMap::new();
    for state in BTreeMap::from_iter(runs.iter().map(|run| (&run.id, run.state.as_str()))).into_values() {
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
    phases: PhaseSums,
    has_marks: bool,
}

/// How long a run can have been charged. The entries also cover a suspension, and sacct's seconds are whole.
fn most_seconds(run: &Run) -> f64 {
    run.elapsed_seconds().unwrap_or(0) as f64 + 1.0
}

impl RunSum {
    /// Adds the run's figure. Returns that, and the part of it that its records explain.
    fn add(&mut self, run: &Run, recorded: &RecordedRun, pricing: &Pricing) -> (Option<u64>, u64) {
        let receipt = &mut self.receipt;
        let energy = match run_energy(run, recorded, DEFAULT_MAX_WATTS) {
            Ok(energy) => energy,
            Err(why) => {
                // A run that was requeued at once has used nothing.
                receipt.complete &= why == NoEnergy::Missing && time_of(run).is_empty();
                receipt.caveats.impossible_runs += usize::from(why == NoEnergy::Impossible);
                return (None, 0);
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
        (Some(energy.joules), explained)
    }

    /// Adds the nodes, GPUs and phases of runs that have one batch script. Each is scaled to its `joules`.
    fn add_together(&mut self, runs: &[(&Run, &RecordedRun)], joules: impl Iterator<Item = u64>) {
        let first = runs.iter().find_map(|&(run, recorded)| {
            let listed = run.node_names().into_iter().filter_map(|name| recorded.nodes.get(name.as_str()));
            listed.chain(recorded.nodes.values()).find_map(|node| MarkedNode::of(node, most_seconds(run)))
        });
        self.receipt.marks.extend(first.iter().flat_map(|first| first.starts(time_of(runs[0].0).start)));
        self.has_marks |= first.is_some();
        let (has_marks, first) = (first.is_some(), first.unwrap_or_else(MarkedNode::unmarked));
        let mut phases = first.sums().without_figures();
        for (&(run, recorded), joules) in runs.iter().zip(joules) {
            for (name, on_node, totals) in recorded.totals(joules, self.resolution) {
                match MarkedNode::of(on_node, most_seconds(run)) {
                    Some(marked) => {
                        phases.add_node(marked.sums(), totals.joules);
                        // The phase may be in the records that are missing.
                        let differs = on_node.missing.is_zero() && marked.lacks_phase_of(&first);
                        self.receipt.caveats.nodes_with_other_phases.extend(differs.then(|| name.into()));
                    }
                    None => {
                        phases.add_node(&first.split(&totals), totals.joules);
                        self.receipt
                            .caveats
                            .unmarked_nodes
                            .extend((has_marks && totals.joules > 0).then(|| name.into()));
                    }
                }
                self.add_node(run, name, on_node, &totals);
            }
            for name in &recorded.absent {
                self.nodes.entry(name.clone()).or_default().missing_seconds +=
                    time_of(run).length().as_secs();
            }
        }
        self.phases.add_run(&phases);
    }

    fn add_node(&mut self, run: &Run, name: &str, on_node: &RunOnNode, totals: &JobTotals) {
        let node = self.nodes.entry(name.into()).or_default();
        if totals.joules > 0 || (on_node.missing.is_zero() && run.step_name().is_none()) {
            node.joules = Some(totals.joules.saturating_add(node.joules.unwrap_or(0)));
        }
        node.estimated_joules = node.estimated_joules.saturating_add(totals.estimated_joules);
        node.meter = on_node.meter.as_deref().map(String::from).or(node.meter.take());
        node.partial |= on_node.is_partial();
        node.missing_seconds += on_node.missing.as_secs_f64().ceil() as u64;
        let seconds = totals.time.length().as_secs_f64().min(most_seconds(run));
        for entry in &totals.gpus {
            let gpu = self.gpus.entry((name.into(), entry.uuid.clone())).or_default();
            gpu.name.clone_from(&entry.name);
            gpu.joules = gpu.joules.saturating_add(entry.joules);
            gpu.idle_joules = gpu.idle_joules.saturating_add(entry.idle_joules.unwrap_or(0));
            gpu.idle_seconds += entry.idle_seconds;
            gpu.seconds += seconds;
            gpu.limit.note_watts(entry.power_limit_watts, totals.time.length());
        }
        let mut all_gpus = on_node.stays().flat_map(|(_, stay)| &stay.gpus);
        self.receipt.caveats.has_other_gpus |= all_gpus.any(|gpu| !gpu.may_be_held());
        self.totals.merge_figures(totals);
    }

    fn finish(self, pricing: &Pricing) -> Receipt {
        let Self { receipt, totals, amounts, nodes, gpus, phases, has_marks, .. } = self;
        // The nodes' own peaks need not have come at one time, so they are not added.
        let peak = receipt.timeline.iter().map(|point| point.watts as u64).fold(totals.peak_watts, u64::max);
        let mut gpus =
            Vec::from_iter(gpus.into_iter().map(|((node, uuid), gpu)| GpuUse { node, uuid, ..gpu }));
        gpus.sort_by_cached_key(|gpu| (gpu.node.clone(), gpu.name.len(), gpu.name.clone()));
        let figures = PricedEnergy { joules: receipt.joules, ..amounts }.figures(pricing.rates, None);
        let phases =
            has_marks.then(|| phases.finish(receipt.joules, receipt.unrecorded_joules, totals.components));
        Receipt {
            estimated_joules: (totals.joules > 0).then_some(totals.estimated_joules),
            kwh: receipt.joules as f64 / JOULES_PER_KWH,
            facility_kwh: figures.facility_kwh,
            co2e_kg: figures.co2e_kg,
            cost: figures.cost,
            peak_watts: (totals.joules > 0).then_some(peak),
            components: totals.components,
            phases: phases.unwrap_or_default(),
            nodes: nodes.into_iter().map(|(name, node)| NodeUse { name, ..node }).collect(),
            gpus,
            ..receipt
        }
    }
}
