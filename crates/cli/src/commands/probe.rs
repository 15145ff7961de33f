//! `sjoule probe`: every meter, and why it is or is not usable.

use std::path::Path;

use serde::Serialize;
use sjoule_energy::{GPUS_ALONE, Reading, Status, Value};
use sjoule_node::config::Settings;
use sjoule_node::gpu;
use sjoule_node::meter::{Hardware, Probe, probe_all};

use crate::hardware::{coverage_name, is_watts_only, selected, what_it_measures};
use crate::ui::learned::LearnedFacts;
use crate::ui::output::{self, cell};
use crate::ui::quantity;
use crate::{FAILURE, Outcome, SUCCESS, setup};

const EXAMPLES: &str = "\
Examples:
  sjoule probe         which meter would the plugin use?
  sjoule probe --json

The exit status is 1 if no meter can give the node's total.";

/// List every meter, and why it is or is not usable
///
/// It reads the hardware itself, changes nothing, and gives up on a meter after EnergyIPMITimeout.
/// The BMC and RAPL need root. Where slurmd has run, it also shows what was learned of the node.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    state: setup::State,
}

#[derive(Serialize)]
struct Listing<'a> {
    selected: Option<&'a str>,
    sources: Vec<Entry<'a>>,
    gpus: Vec<Entry<'a>>,
    /// The accelerators that no meter reads, each under its PCI address.
    unmetered: Vec<Entry<'a>>,
    learned: Option<LearnedFacts>,
}

#[derive(Serialize)]
struct Entry<'a> {
    name: &'a str,
    available: bool,
    status: &'static str,
    /// `node`, `processors` or `gpu`, if it is available.
    covers: Option<&'static str>,
    /// Why it is not available, or else what it measures.
    reason: String,
}

pub fn run(arguments: &Arguments) -> Outcome {
    let settings = arguments.state.files.settings();
    let probes = probe_all(&Hardware::new(settings.clone()));
    let entries = |of_gpus| probes.iter().filter(|probe| probe.is_gpu == of_gpus).map(entry).collect();
    let unmetered = gpu::unmetered(Path::new("/"));
    let unmetered = unmetered.iter().map(|found| Entry {
        name: &found.pci_address,
        available: false,
        status: "unmetered",
        covers: None,
        reason: format!("{}: {}; {}", found.model, found.cause, found.remedy),
    });
    let listing = Listing {
        selected: selected(&probes, &settings),
        sources: entries(false),
        gpus: entries(true),
        unmetered: unmetered.collect(),
        learned: learned(&arguments.state, &settings),
    };
    if arguments.json {
        output::json(&listing)?;
    } else {
        let learned = listing.learned.as_ref().map(|learned| format!("\n\n{}", learned.table()));
        output::print(table(&listing) + &learned.unwrap_or_default())?;
    }
    if listing.selected == Some(GPUS_ALONE) {
        output::note("only the GPUs have meters, so the rest of the node is not counted");
    }
    if listing.selected.is_some() {
        return Ok(SUCCESS);
    }
    output::note(if settings.names_meters() {
        format!("no meter that the settings allow ({}) is usable", settings.order().join(", "))
    } else {
        "no meter can give this node's total".to_owned()
    });
    Ok(FAILURE)
}

/// What the running or the last slurmd has learned. The meters are listed even if its folder is not found.
fn learned(state: &setup::State, settings: &Settings) -> Option<LearnedFacts> {
    let folder = state
        .folder(settings)
        .map_err(|error| output::note(format_args!("cannot show what was learned: {error}")));
    LearnedFacts::of(&folder.ok()??.summary().ok()?)
}

/// The word for a meter's health, in tables and in JSON.
fn status_name(status: Status) -> &'static str {
    match status {
        Status::Present => "present",
        Status::Absent => "absent",
        Status::Failing => "failing",
        Status::Unprobed => "unprobed",
    }
}

fn entry(probe: &Probe) -> Entry<'_> {
    Entry {
        name: &probe.name,
        available: probe.outcome.is_ok(),
        status: status_name(probe.status()),
        covers: probe.outcome.as_ref().ok().map(|reading| coverage_name(reading.coverage)),
        reason: probe.outcome.as_ref().map_or_else(ToString::to_string, describe),
    }
}

fn describe(reading: &Reading) -> String {
    let counted = reading.samples.iter().filter(|sample| sample.counted);
    let watts = counted.filter_map(|sample| match sample.value {
        Ok(Value::Watts(power, _)) => Some(power.whole() as f64),
        _ => None,
    });
    let mut kind = what_it_measures(reading.coverage, is_watts_only(reading));
    if is_watts_only(reading) {
        kind += &format!(", now {}", quantity::watts(watts.sum()));
    }
    kind.extend(reading.window.map(|window| format!(", as a mean over {} s", window.as_secs_f64())));
    let unreadable = reading.samples.iter().filter_map(|sample| sample.value.as_ref().err());
    let remarks = reading.warning.clone().into_iter().chain(unreadable.map(ToString::to_string));
    remarks.fold(kind, |text, remark| format!("{text}; {remark}"))
}

fn table(listing: &Listing) -> String {
    let rows = listing.sources.iter().chain(&listing.gpus).chain(&listing.unmetered).map(|entry| {
        let status = match entry.status {
            _ if listing.selected == Some(entry.name) => output::good("selected"),
            "failing" => output::bad(entry.status),
            other => cell(other),
        };
        [cell(entry.name), status, cell(&entry.reason)]
    });
    output::table(&["METER", "STATUS", "REASON"], rows)
}
