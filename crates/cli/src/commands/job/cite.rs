//! A few sentences for a paper, which say what some jobs used and how that was measured.

use std::collections::BTreeSet;

use sjoule_billing::rates::{JOULES_PER_KWH, Rate, Rates};
use sjoule_billing::receipt::{Receipt, Resources};
use sjoule_billing::records::GpuChoice;
use sjoule_node::meter;
use sjoule_node::records::Components;
use sjoule_node::text::counted;

use super::text::{kwh, mass};
use crate::ui::quantity::{percent, significant};

pub struct Citation<'a> {
    /// The sum of the jobs.
    pub receipt: &'a Receipt,
    pub rates: &'a Rates,
    pub site: Option<&'a str>,
    /// Whether the site is known to split shared nodes.
    pub has_shares: bool,
}

/// "a, b and c".
fn joined(items: impl IntoIterator<Item = String>) -> Option<String> {
    let items = Vec::from_iter(items);
    let (last, others) = items.split_last()?;
    Some(if others.is_empty() { last.clone() } else { format!("{} and {last}", others.join(", ")) })
}

impl Citation<'_> {
    pub fn render(&self) -> String {
        let sentences = [
            Some(self.energy()),
            Some(self.method()),
            self.attribution(),
            Some(self.facility()),
            self.carbon(),
        ];
        Vec::from_iter(sentences.into_iter().flatten().chain(self.limits())).join(" ")
    }

    /// An amount of the receipt as the nodes really used it, which is less where it has a node several times.
    fn used(&self, amount: f64, shown: fn(f64) -> String) -> String {
        let (receipt, once) = (self.receipt, self.receipt.joules_counted_once());
        let is_whole = receipt.complete && !receipt.nodes.iter().any(|node| node.partial);
        let amount = amount * once.map_or(1.0, |once| once / receipt.joules as f64);
        format!("{}{}", if is_whole { "" } else { "at least " }, shown(amount))
    }

    fn energy(&self) -> String {
        let Receipt { parts, nodes, gpus, resources, caveats, .. } = self.receipt;
        let Resources { clusters, gpu_models, node_hours, cpu_hours, gpu_hours } = resources;
        let models =
            joined(gpu_models.iter().cloned()).map(|models| format!(" on {models} GPUs")).unwrap_or_default();
        let hours = [
            (node_hours, "node-hours".into()),
            (cpu_hours, "CPU-hours".into()),
            (gpu_hours, format!("GPU-hours{models}")),
        ];
        // A node that several jobs had at once would count several times here too.
        let hours = hours.into_iter().skip(caveats.overlaps_itself.into()).filter(|(hours, _)| **hours > 0.0);
        let hours = hours.map(|(hours, unit)| format!("{} {unit}", significant(*hours)));
        let are_counted = !gpus.is_empty() && caveats.gpu_choice < GpuChoice::Guessed;
        let place = [
            are_counted.then(|| format!(" and {}", counted(gpus.len(), "GPU"))),
            joined(clusters.iter().cloned()).map(|names| format!(" of the cluster {names}")),
            self.site.map(|site| format!(" at {site}")),
            joined(hours).map(|hours| format!(" ({hours})")),
        ];
        format!(
            "The computation ran as {} on {}{}, and used {}{}.",
            counted(parts, if caveats.is_step { "Slurm job step" } else { "Slurm job" }),
            counted(nodes.len(), "node"),
            String::from_iter(place.into_iter().flatten()),
            self.used(self.receipt.kwh, kwh),
            if caveats.is_running || caveats.is_waiting { " so far" } else { "" }
        )
    }

    fn method(&self) -> String {
        let (receipt, version) = (self.receipt, concat!("sjoule ", env!("CARGO_PKG_VERSION")));
        let described = |name: &str, is_partial: bool| match meter::source(name) {
            Some(source) if source.is_on_bmc() => {
                format!("the nodes' baseboard management controllers ({name})")
            }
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
                "The figure is from Slurm's accounts, summed with {version}; its meters are not on record."
            ),
        }
    }

    fn attribution(&self) -> Option<String> {
        let Receipt { attribution, caveats, joules, unrecorded_joules, .. } = self.receipt;
        let in_kwh = |joules: u64| kwh(joules as f64 / JOULES_PER_KWH);
        let how = match attribution {
            _ if caveats.is_step && caveats.overlaps_itself => {
                return Some(
                    "Some of the steps ran together, so some energy is counted several times.".into(),
                );
            }
            Some("node") => "Each job was charged its whole nodes",
            Some("share") => {
                "Each job was charged its share of its nodes, by its GPUs, its CPU time and its allocated CPUs"
            }
            Some(_) => "Some nodes were split among their jobs, and the others were charged in whole",
            None if caveats.overlaps_itself && !self.has_shares => {
                return Some(
                    "Some of the jobs ran together on a node, whose energy may be counted several times."
                        .into(),
                );
            }
            None => return None,
        };
        let sharing = match caveats.overlaps_itself {
            true => format!(
                ", which sums to {}; the figures here count each node once{}",
                in_kwh(*joules),
                match *unrecorded_joules {
                    0 => String::new(),
                    lacking => format!(", except in the {} that the nodes' records lack", in_kwh(lacking)),
                }
            ),
            false if caveats.shared_nodes.is_empty() => String::new(),
            false => ", so the figure includes other jobs that ran on them".into(),
        };
        Some(format!("{how}{sharing}."))
    }

    fn facility(&self) -> String {
        match self.rates.pue.zip(self.receipt.facility_kwh) {
            Some((pue, facility)) => {
                format!(
                    "At a power usage effectiveness (PUE) of {pue}, the facility used {}.",
                    self.used(facility, kwh)
                )
            }
            None => "Cooling and other overheads of the facility are not included.".into(),
        }
    }

    fn carbon(&self) -> Option<String> {
        let (receipt, kg) = (self.receipt, self.receipt.co2e_kg?);
        let intensity = match self.rates.carbon_intensity {
            Some(Rate::Flat(grams)) => format!("a carbon intensity of {grams}"),
            _ => {
                let mean = significant(1000.0 * kg / receipt.facility_kwh.unwrap_or(receipt.kwh));
                format!("the grid's carbon intensity at the time of use, on average {mean}")
            }
        };
        Some(format!("At {intensity} g CO2e per kWh, that is {} CO2e.", self.used(kg, mass)))
    }

    fn limits(&self) -> impl Iterator<Item = String> {
        let Receipt { nodes, joules, estimated_joules, complete, .. } = self.receipt;
        let partial = nodes.iter().filter(|node| node.partial).count();
        let estimated = estimated_joules
            .filter(|&estimated| estimated > 0)
            .map(|estimated| percent(estimated as f64 / *joules as f64));
        let limits = [
            estimated.map(|part| format!("Of the energy, {part} was estimated for gaps in the readings.")),
            (partial > 0).then(|| {
                format!("On {}, the meters cover only a part of the node.", counted(partial, "node"))
            }),
            (!complete).then(|| "Some of the energy is not on record.".into()),
        ];
        limits.into_iter().flatten()
    }
}
