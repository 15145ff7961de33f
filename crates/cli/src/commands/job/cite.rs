//! A few sentences for a paper, which say what some jobs used and how that was measured.

use std::collections::BTreeSet;

use sjoule_billing::rates::{JOULES_PER_KWH, Rate, Rates};
use sjoule_billing::receipt::{Receipt, Resources};
use sjoule_node::meter;
use sjoule_node::records::Components;
use sjoule_node::text::counted;

use super::text::mass;
use crate::ui::quantity::{percent, significant};

/// `receipt` is the sum of the jobs.
pub fn render(receipt: &Receipt, rates: &Rates, site: Option<&str>) -> String {
    let sentences = [
        Some(energy(receipt, site)),
        Some(method(receipt)),
        attribution(receipt),
        Some(emissions(receipt, rates)),
    ];
    Vec::from_iter(sentences.into_iter().flatten().chain(limits(receipt))).join(" ")
}

/// "a, b and c".
fn joined(items: impl IntoIterator<Item = String>) -> Option<String> {
    let items = Vec::from_iter(items);
    let (last, others) = items.split_last()?;
    Some(if others.is_empty() { last.clone() } else { format!("{} and {last}", others.join(", ")) })
}

/// "at least " if a figure is known to be too low.
fn at_least(receipt: &Receipt) -> &'static str {
    if receipt.complete && !receipt.nodes.iter().any(|node| node.partial) { "" } else { "at least " }
}

fn energy(receipt: &Receipt, site: Option<&str>) -> String {
    let Resources { clusters, gpu_models, node_hours, cpu_hours, gpu_hours } = &receipt.resources;
    let models =
        joined(gpu_models.iter().cloned()).map(|models| format!(" on {models} GPUs")).unwrap_or_default();
    let hours = [
        (node_hours, "node-hours".into()),
        (cpu_hours, "CPU-hours".into()),
        (gpu_hours, format!("GPU-hours{models}")),
    ];
    let hours = hours
        .into_iter()
        .filter(|(hours, _)| **hours > 0.0)
        .map(|(hours, unit)| format!("{} {unit}", significant(*hours)));
    let gpus = (!receipt.gpus.is_empty()).then(|| format!(" and {}", counted(receipt.gpus.len(), "GPU")));
    format!(
        "The computation ran as {} on {}{}{}{}{}, and used {}{} kWh.",
        counted(receipt.parts, if receipt.caveats.is_step { "Slurm job step" } else { "Slurm job" }),
        counted(receipt.nodes.len(), "node"),
        gpus.unwrap_or_default(),
        joined(clusters.iter().cloned()).map(|names| format!(" of the cluster {names}")).unwrap_or_default(),
        site.map(|site| format!(" at {site}")).unwrap_or_default(),
        joined(hours).map(|hours| format!(" ({hours})")).unwrap_or_default(),
        at_least(receipt),
        significant(receipt.kwh)
    )
}

fn method(receipt: &Receipt) -> String {
    let version = concat!("sjoule ", env!("CARGO_PKG_VERSION"));
    let described = |name: &str, is_partial: bool| match meter::source(name) {
        Some(source) if source.is_on_bmc() => format!("the nodes' baseboard management controllers ({name})"),
        _ if is_partial => format!("the meters of the nodes' processors or GPUs ({name})"),
        _ => format!("the nodes' power meters ({name})"),
    };
    let meters =
        receipt.nodes.iter().filter_map(|node| Some(described(node.meter.as_deref()?, node.partial)));
    let Components { cpu, gpu, .. } = receipt.components;
    let parts =
        [cpu.map(|_| "the processors'".into()), gpu.map(|_| "the GPUs'".into())].into_iter().flatten();
    let parts = joined(parts).filter(|_| receipt.nodes.iter().any(|node| !node.partial));
    let parts = parts.map(|parts| format!(", together with {parts} own meters")).unwrap_or_default();
    match joined(BTreeSet::from_iter(meters)).filter(|_| receipt.attribution.is_some()) {
        Some(meters) => format!("Energy was measured with {version}, from {meters}{parts}."),
        // Another of Slurm's plugins may have measured it.
        None => format!(
            "The figure is from Slurm's energy accounting, summed with {version}; its meters are not on record."
        ),
    }
}

fn attribution(receipt: &Receipt) -> Option<String> {
    let how = match receipt.attribution? {
        "node" => "Each job was charged its whole nodes",
        "share" => {
            "Each job was charged its share of its nodes, by its GPUs, its CPU time and its allocated CPUs"
        }
        _ => "Some nodes were split among their jobs, and the others were charged in whole",
    };
    let sharing = match receipt.joules_counted_once() {
        Some(joules) => format!(
            ", also where several ran on one node; counting each node once, they used {} kWh",
            significant(joules / JOULES_PER_KWH)
        ),
        None if receipt.caveats.shared_nodes.is_empty() => String::new(),
        None => ", so the figure includes other jobs that ran on them".into(),
    };
    Some(format!("{how}{sharing}."))
}

fn emissions(receipt: &Receipt, rates: &Rates) -> String {
    let facility = rates.pue.zip(receipt.facility_kwh).map(|(pue, kwh)| {
        format!(
            "At a power usage effectiveness (PUE) of {pue}, the facility used {}{} kWh.",
            at_least(receipt),
            significant(kwh)
        )
    });
    let carbon = receipt.co2e_kg.map(|kg| {
        let intensity = match rates.carbon_intensity {
            Some(Rate::Flat(grams)) => format!("a carbon intensity of {grams}"),
            _ => {
                let mean = significant(1000.0 * kg / receipt.facility_kwh.unwrap_or(receipt.kwh));
                format!("the grid's carbon intensity at the time of use, on average {mean}")
            }
        };
        format!("At {intensity} g CO2e per kWh, that is {}{} CO2e.", at_least(receipt), mass(kg))
    });
    let facility = facility.unwrap_or("Cooling and other overheads of the facility are not included.".into());
    Vec::from_iter([facility].into_iter().chain(carbon)).join(" ")
}

fn limits(receipt: &Receipt) -> impl Iterator<Item = String> {
    let partial = receipt.nodes.iter().filter(|node| node.partial).count();
    let estimated = receipt.estimated_joules.filter(|&joules| joules > 0);
    let limits = [
        estimated.map(|joules| {
            format!(
                "Of the energy, {} was estimated for gaps in the readings.",
                percent(joules as f64 / receipt.joules as f64)
            )
        }),
        (partial > 0)
            .then(|| format!("On {}, the meters cover only a part of the node.", counted(partial, "node"))),
        (!receipt.complete).then(|| "Some of the energy is not on record.".into()),
    ];
    limits.into_iter().flatten()
}
