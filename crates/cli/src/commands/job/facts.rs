//! What a receipt says of the whole job, in a terminal and in a browser alike.

use clap::builder::styling::AnsiColor;
use jiff::tz::TimeZone;
use sjoule_billing::rates::{Rate, Rates};
use sjoule_billing::receipt::{NodeUse, Receipt};
use sjoule_billing::run_energy::FigureSource;
use sjoule_node::text::counted;

use super::text::{COMPONENTS, fitted, kwh, mass, money};
use crate::ui::quantity::{self, percent};

pub struct Total {
    pub title: &'static str,
    pub value: String,
    pub remark: String,
}

/// "Job 17: train".
pub fn title(Receipt { job, name, caveats, .. }: &Receipt) -> String {
    format!("{} {job}: {name}", if caveats.is_step { "Step" } else { "Job" })
}

/// "ann, COMPLETED".
pub fn owner(Receipt { user, state, .. }: &Receipt) -> String {
    if user.is_empty() { state.clone() } else { format!("{user}, {state}") }
}

/// "30 min on 2 nodes from 2026-03-01 23:35 UTC".
pub fn about(Receipt { start, seconds, nodes, parts, runs, tasks, .. }: &Receipt, zone: &TimeZone) -> String {
    let start = start.to_zoned_datetime(zone.clone()).strftime("%F %H:%M %Z");
    let mut about =
        format!("{} on {} from {start}", quantity::duration(*seconds), counted(nodes.len(), "node"));
    if *parts > 1 {
        about += &format!(", in {parts} {}", if tasks.is_empty() { "parts" } else { "tasks" });
    }
    if runs > parts {
        about += &format!(", requeued {}", counted(runs - parts, "time"));
    }
    about
}

/// "1.98 MJ from Slurm, 0.4% of it estimated".
fn joules_and_their_origin(receipt: &Receipt) -> String {
    let Receipt { joules, sources, estimated_joules, unrecorded_joules, caveats, .. } = receipt;
    let source = match sources.contains(&FigureSource::Records) {
        false => " from Slurm",
        true if sources.len() > 1 => "",
        true if caveats.is_running => " so far",
        true => " from the records",
    };
    let estimated = match estimated_joules {
        None => String::new(),
        Some(0) if *unrecorded_joules == 0 => ", all of it measured".into(),
        Some(estimated) => format!(", {} of it estimated", percent(*estimated as f64 / *joules as f64)),
    };
    format!("{}{source}{estimated}", quantity::joules(*joules as f64))
}

pub fn totals(receipt: &Receipt, rates: &Rates) -> Vec<Total> {
    let at_least = if receipt.complete { "" } else { "over " };
    let total = |title, value: String, remark| Total { title, value: format!("{at_least}{value}"), remark };
    let rate = |rate: &Option<Rate>, unit: &str| match rate {
        Some(Rate::Flat(value)) => format!("at {value} {unit}"),
        Some(Rate::Varying { file, .. }) => format!("from {}", file.rsplit('/').next().unwrap_or(file)),
        None => String::new(),
    };
    let currency = rates.currency.as_ref().map(|name| format!(" {}", fitted(name, 8))).unwrap_or_default();
    let peak = receipt.peak_watts.map(|peak| format!(", and {peak} W at the peak")).unwrap_or_default();
    let facility = receipt.facility_kwh.zip(rates.pue);
    let totals = [
        Some(total("Energy", kwh(receipt.kwh), joules_and_their_origin(receipt))),
        facility.map(|(facility, pue)| total("Facility", kwh(facility), format!("at a PUE of {pue}"))),
        receipt.co2e_kg.map(|kg| total("CO2e", mass(kg), rate(&rates.carbon_intensity, "g per kWh"))),
        receipt
            .cost
            .map(|cost| total("Cost", format!("{}{currency}", money(cost)), rate(&rates.price, "per kWh"))),
        receipt.mean_watts().map(|mean| total("Power", quantity::watts(mean), format!("on average{peak}"))),
    ];
    totals.into_iter().flatten().collect()
}

/// The title, the colour and the joules of each component. It is empty if none has a meter.
pub fn components(receipt: &Receipt) -> Vec<(&'static str, AnsiColor, u64)> {
    let named = COMPONENTS.iter().zip(receipt.components.named());
    let mut parts =
        Vec::from_iter(named.filter_map(|(&(title, colour), (_, joules))| Some((title, colour, joules?))));
    if parts.iter().all(|&(title, ..)| title == "Other") {
        return Vec::new();
    }
    parts.extend((receipt.unrecorded_joules > 0).then_some((
        "Unknown",
        AnsiColor::Yellow,
        receipt.unrecorded_joules,
    )));
    parts
}

/// What is wrong with a node's figure, if anything.
pub fn remark_on(node: &NodeUse) -> String {
    let estimated = node.estimated_joules as f64 / node.joules.unwrap_or(0) as f64;
    let remarks = [
        (node.missing_seconds > 0).then(|| format!("{} missing", quantity::duration(node.missing_seconds))),
        node.partial.then(|| "partial meter".into()),
        (node.estimated_joules > 0).then(|| format!("{} estimated", percent(estimated))),
    ];
    Vec::from_iter(remarks.into_iter().flatten()).join(", ")
}

/// What the GPUs that were mostly idle used without work.
pub fn idle_gpus(receipt: &Receipt) -> Option<String> {
    let idle = Vec::from_iter(receipt.gpus.iter().filter(|gpu| gpu.is_mostly_idle()));
    let subject = match idle[..] {
        [] => return None,
        [gpu] => format!("{} on {} was mostly idle", gpu.name, gpu.node),
        _ => format!("{} of {} GPUs were mostly idle", idle.len(), receipt.gpus.len()),
    };
    let part = idle.iter().map(|gpu| gpu.idle_joules as f64).sum::<f64>() / receipt.joules as f64;
    let cost = receipt.cost.map(|cost| format!(", and cost {}", money(cost * part))).unwrap_or_default();
    Some(format!("{subject}. That took {} of the job's energy{cost}.", percent(part)))
}

/// The steps that are worth a list: not those of an array, nor the batch script alone.
pub fn has_steps_to_list(receipt: &Receipt) -> bool {
    receipt.tasks.len() <= 1 && receipt.steps.iter().any(|step| !step.spans_job())
}

/// Why the steps do not add up to the job.
pub fn steps_overlap(receipt: &Receipt) -> Option<&'static str> {
    let spans_job = receipt.steps.iter().any(|step| step.spans_job());
    spans_job.then_some("Steps overlap: batch and extern include the others on their nodes.")
}
