//! Says in words what is missing from a receipt, or doubtful.

use jiff::tz::TimeZone;
use sjoule_billing::input::written;
use sjoule_billing::receipt::{NodeUse, Receipt};
use sjoule_billing::records::{END_WRITTEN, GpuChoice};
use sjoule_billing::run_energy::FigureSource;
use sjoule_billing::time::{self, TimeRange};
use sjoule_energy::accounts::phases::UNKNOWN;
use sjoule_node::text::counted;

use crate::ui::quantity;

/// A note names at most this many nodes.
const NAMED: usize = 3;

/// `no_records` says why no folder of records was read. `has_shares` is true if the site is known to split nodes.
pub fn of(receipt: &Receipt, no_records: Option<&String>, has_shares: bool) -> Vec<String> {
    let caveats = &receipt.caveats;
    let partial = nodes_where(receipt, |node| node.partial);
    let notes = [
        sharing(receipt, has_shares),
        gaps(receipt).filter(|_| no_records.is_none() && !caveats.is_step),
        named(&caveats.unmarked_nodes).map(|nodes| {
            format!("No marks were made on {nodes}, so the times of the first node's were used. That is approximate.")
        }),
        named(&caveats.nodes_with_other_phases).map(|nodes| {
            format!("Some of the first node's phases were not marked on {nodes}, so that energy is in other phases.")
        }),
        receipt.phases.iter().any(|phase| phase.name == UNKNOWN && caveats.is_running).then(|| {
            format!("While the job runs, what the records lack so far is in the phase {UNKNOWN}.")
        }),
        gpus(receipt).map(String::from),
        caveats.is_step.then(|| {
            let graph = if receipt.timeline.is_empty() { "" } else { " The graph shows the job's power on the step's nodes." };
            format!("A step has only Slurm's figure. Its job's receipt has the components.{graph}")
        }),
        (!receipt.complete).then(|| "The job has used more than is shown.".into()),
        partial.map(|nodes| format!("Only a part of {nodes} has meters, so the true energy is higher.")),
        caveats.earlier_job.map(|time| {
            let time = written::shown(time, &TimeZone::system());
            format!("Another job had this number on {time}, and is left out. --before chooses it.")
        }),
        caveats.is_waiting.then(|| "A part of the job is still waiting to run.".into()),
        caveats.sstat_error.as_ref().map(|error| format!("{error}.")),
        no_records.filter(|_| !caveats.is_recorded && !caveats.is_step).map(|why| {
            format!(
                "Components, nodes, GPUs and the power over time need records, and there are none: {why}."
            )
        }),
    ];
    disagreements(receipt).into_iter().chain(notes).flatten().collect()
}

/// That jobs which had a node together were each charged all of it.
fn sharing(receipt: &Receipt, has_shares: bool) -> Option<String> {
    let parts = if receipt.tasks.len() > 1 { "tasks" } else { "jobs" };
    match (receipt.caveats.overlaps_itself, receipt.joules_counted_once()) {
        (true, _) if receipt.caveats.is_step => {
            Some("These steps overlap, so their sum has some energy twice.".into())
        }
        (true, Some(joules)) => Some(format!(
            "These {parts} shared nodes, and each was charged the whole node. With each node counted once, as in the \
             power, they used {}{}.",
            if receipt.caveats.is_recorded { "" } else { "about " },
            quantity::joules(joules)
        )),
        (true, None) if !has_shares => Some(format!(
            "These {parts} shared nodes. Unless the site has set EnergyAttribution=share, each was charged the whole node."
        )),
        _ => named(&receipt.caveats.shared_nodes).map(|nodes| {
            format!(
                "Other jobs ran on {nodes} too. Each was charged the whole node, so this includes their work."
            )
        }),
    }
}

fn gpus(Receipt { caveats, gpus, .. }: &Receipt) -> Option<&'static str> {
    match caveats.gpu_choice {
        _ if caveats.is_step || !caveats.has_other_gpus => None,
        GpuChoice::Unlisted => Some("Slurm shows no GPU for the job, so only those that worked are listed."),
        GpuChoice::Guessed => Some(
            "The job had only some of its nodes' GPUs, and the records do not say which. The busiest are listed.",
        ),
        _ if gpus.is_empty() => {
            Some("Slurm shows no GPU for the job. The GPUs' energy is a part of its whole nodes.")
        }
        _ => Some(
            "The GPU component includes the nodes' other GPUs, because a job is charged its whole nodes.",
        ),
    }
}

/// Where Slurm and the records differ, and which of them gave the total.
fn disagreements(receipt: &Receipt) -> [Option<String>; 6] {
    let Receipt { joules, unrecorded_joules, sources, steps, caveats, .. } = receipt;
    let shown = |joules: u64| quantity::joules(joules as f64);
    let differs = caveats.excess_joules > 0 || (*unrecorded_joules > 0 && caveats.is_recorded);
    let lacks_extern = !steps.is_empty() && !steps.iter().any(|step| step.id.ends_with(".extern"));
    let is_finished_with = |source| sources.contains(&source) && !caveats.is_running;
    [
        is_finished_with(FigureSource::Records).then(|| {
            let slurm = receipt.slurm_joules.map(|joules| format!(" sacct has {}.", shown(joules)));
            let why = "The records are used where Slurm's figure is missing, is impossible or lacks a node.";
            why.to_owned() + &slurm.unwrap_or_default()
        }),
        is_finished_with(FigureSource::Steps).then(|| "Slurm has no figure for a run, so its steps are used.".into()),
        (caveats.impossible_runs > 0).then(|| {
            format!("Slurm has an impossible energy for {}, which is left out.", counted(caveats.impossible_runs, "run"))
        }),
        (1..*joules).contains(unrecorded_joules).then(|| {
            format!("Slurm knows of {} more than the records do, and the total includes that.", shown(*unrecorded_joules))
        }),
        (caveats.excess_joules > 0).then(|| {
            let excess = shown(caveats.excess_joules);
            format!("The records have {excess} more than Slurm does. The total is Slurm's, and its parts are scaled to it.")
        }),
        (differs && lacks_extern && !caveats.is_step).then(|| {
            "The site lacks PrologFlags=Contain, so Slurm adds up the steps. That can miss the batch script's work, \
             and counts parallel steps twice."
                .into()
        }),
    ]
}

fn gaps(receipt: &Receipt) -> Option<String> {
    let nodes = nodes_where(receipt, |node| node.missing_seconds > 0)?;
    let most = quantity::duration(receipt.nodes.iter().map(|node| node.missing_seconds).max()?);
    let why = match receipt.caveats.is_running {
        true => " Nodes write theirs every quarter of an hour.",
        false if (receipt.end..time::now()).length() < END_WRITTEN => {
            " A busy node writes a job's end within a minute."
        }
        false => "",
    };
    Some(format!("Up to {most} of the job are missing from the records of {nodes}.{why}"))
}

fn nodes_where(receipt: &Receipt, is_meant: fn(&NodeUse) -> bool) -> Option<String> {
    named(receipt.nodes.iter().filter(|node| is_meant(node)).map(|node| &node.name))
}

/// "n1, n2, n3 and 5 more nodes".
fn named<'a>(names: impl IntoIterator<Item = &'a String>) -> Option<String> {
    let names = Vec::from_iter(names.into_iter().map(String::as_str));
    match names.len() {
        0 => None,
        1..=NAMED => Some(names.join(", ")),
        count => Some(format!("{} and {}", names[..NAMED].join(", "), counted(count - NAMED, "more node"))),
    }
}
