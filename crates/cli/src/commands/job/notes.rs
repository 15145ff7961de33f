//! Says in words what is missing from a receipt, or doubtful.

use jiff::tz::TimeZone;
use sjoule_billing::input::written;
use sjoule_billing::receipt::{NodeUse, Receipt};
use sjoule_billing::records::END_WRITTEN;
use sjoule_billing::run_energy::FigureSource;
use sjoule_billing::time::{self, TimeRange};
use sjoule_node::text::counted;

use crate::ui::quantity;

/// A note names at most this many nodes.
const NAMED: usize = 3;

/// `no_records` says why no folder of records was read.
pub fn of(receipt: &Receipt, no_records: Option<&String>) -> Vec<String> {
    let caveats = &receipt.caveats;
    let partial = nodes_where(receipt, |node| node.partial);
    let notes = [
        gaps(receipt).filter(|_| no_records.is_none()),
        (!receipt.complete).then(|| "The job has used more than is shown.".into()),
        partial.map(|nodes| format!("Only a part of {nodes} has meters, so the true energy is higher.")),
        caveats.earlier_job.map(|time| {
            let time = written::shown(time, &TimeZone::system());
            format!("Another job had this number on {time}, and is left out. --before chooses it.")
        }),
        caveats.is_waiting.then(|| "A part of the job is still waiting to run.".into()),
        caveats.sstat_error.as_ref().map(|error| format!("{error}.")),
        no_records.filter(|_| !caveats.is_recorded).map(|why| {
            format!(
                "Components, nodes, GPUs and the power over time need records, and there are none: {why}."
            )
        }),
    ];
    disagreements(receipt).into_iter().chain(notes).flatten().collect()
}

/// Where Slurm and the records differ, and which of them gave the total.
fn disagreements(receipt: &Receipt) -> [Option<String>; 5] {
    let Receipt { joules, unrecorded_joules, sources, caveats, .. } = receipt;
    let shown = |joules: u64| quantity::joules(joules as f64);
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

/// "n1, n2, n3 and 5 more nodes".
fn nodes_where(receipt: &Receipt, is_meant: fn(&NodeUse) -> bool) -> Option<String> {
    let names =
        Vec::from_iter(receipt.nodes.iter().filter(|node| is_meant(node)).map(|node| node.name.as_str()));
    match names.len() {
        0 => None,
        1..=NAMED => Some(names.join(", ")),
        count => Some(format!("{} and {}", names[..NAMED].join(", "), counted(count - NAMED, "more node"))),
    }
}
