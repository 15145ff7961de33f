//! Receipts as CSV: a row for each job, and one for each of its phases, steps, tasks, nodes and GPUs.
//!
//! Programs rely on the order of the columns, so a new one goes last.

use sjoule_billing::rates::JOULES_PER_KWH;
use sjoule_billing::receipt::Receipt;
use sjoule_node::records::Components;

use crate::ui::bill::figures::tidied;
use crate::ui::csv::{known, text};

const HEADER: &str = "job,kind,id,name,node,state,seconds,joules,kwh,cpu_joules,memory_joules,gpu_joules,other_joules,\
    idle_gpu_joules,facility_kwh,co2e_kg,cost,complete,power_limit_watts";

#[derive(Default)]
struct Row<'a> {
    kind: &'a str,
    id: &'a str,
    name: &'a str,
    node: &'a str,
    state: &'a str,
    seconds: Option<f64>,
    joules: Option<u64>,
    components: Components,
    idle_gpu_joules: Option<u64>,
    /// The facility's kWh, the CO2e and the cost.
    priced: [Option<f64>; 3],
    power_limit_watts: Option<u64>,
}

pub fn render(receipts: &[Receipt]) -> String {
    let lines = receipts.iter().flat_map(|receipt| rows(receipt).map(|row| line(receipt, row)));
    Vec::from_iter([HEADER.to_owned()].into_iter().chain(lines)).join("\n")
}

fn rows(receipt: &Receipt) -> impl Iterator<Item = Row<'_>> {
    let whole = Row {
        kind: "job",
        id: &receipt.job,
        name: &receipt.name,
        node: "",
        state: &receipt.state,
        seconds: Some(receipt.seconds as f64),
        joules: Some(receipt.joules),
        components: receipt.components,
        idle_gpu_joules: receipt.idle_gpu_joules(),
        priced: [receipt.facility_kwh, receipt.co2e_kg, receipt.cost],
        power_limit_watts: None,
    };
    let phases = receipt.phases.iter().map(|phase| Row {
        kind: "phase",
        name: &phase.name,
        seconds: Some(phase.seconds),
        joules: Some(phase.joules),
        components: phase.components,
        idle_gpu_joules: phase.idle_part().map(|_| phase.idle_gpu_joules),
        ..Row::default()
    });
    let parts = [("step", &receipt.steps), ("task", &receipt.tasks)].into_iter().flat_map(|(kind, parts)| {
        parts.iter().map(move |part| {
            let (seconds, joules) = (Some(part.seconds as f64), part.joules);
            Row {
                kind,
                id: &part.id,
                name: &part.name,
                state: &part.state,
                seconds,
                joules,
                ..Row::default()
            }
        })
    });
    let nodes = receipt.nodes.iter().map(|node| Row {
        kind: "node",
        name: &node.name,
        node: &node.name,
        joules: node.joules,
        ..Row::default()
    });
    let gpus = receipt.gpus.iter().map(|gpu| Row {
        kind: "gpu",
        id: &gpu.uuid,
        name: &gpu.name,
        node: &gpu.node,
        seconds: Some(gpu.seconds),
        joules: Some(gpu.joules),
        idle_gpu_joules: Some(gpu.idle_joules),
        power_limit_watts: gpu.limit.watts(),
        ..Row::default()
    });
    [whole].into_iter().chain(phases).chain(parts).chain(nodes).chain(gpus)
}

fn line(receipt: &Receipt, row: Row) -> String {
    let real = |figure| known(tidied(figure));
    let mut cells = vec![
        text(&receipt.job),
        row.kind.into(),
        text(row.id),
        text(row.name),
        text(row.node),
        text(row.state),
    ];
    cells.extend([
        real(row.seconds),
        known(row.joules),
        real(row.joules.map(|joules| joules as f64 / JOULES_PER_KWH)),
    ]);
    cells.extend(row.components.named().map(|(_, joules)| known(joules)));
    cells.push(known(row.idle_gpu_joules));
    cells.extend(row.priced.map(real));
    cells.extend([receipt.complete.to_string(), known(row.power_limit_watts)]);
    cells.join(",")
}
