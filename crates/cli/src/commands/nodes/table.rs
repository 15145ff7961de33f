//! The overview as a table, with the totals in words below it.

use jiff::tz::TimeZone;
use sjoule_billing::input::written;
use sjoule_billing::overview::{NodeOverview, NodeStatus, Overview};
use sjoule_billing::rates::JOULES_PER_KWH;
use sjoule_node::text::counted;

use crate::ui::output::{self, cell, known};
use crate::ui::quantity::{self, percent, significant};

const TITLES: [&str; 8] = ["NODE", "STATUS", "METER", ">kWh", ">MEAN", ">ESTIMATED", ">NO JOB", "MISSING"];
const STATUSES: [(NodeStatus, &str); 4] = [
    (NodeStatus::Failing, "failing"),
    (NodeStatus::Silent, "silent"),
    (NodeStatus::Partial, "partial"),
    (NodeStatus::Ok, "ok"),
];

/// With more healthy nodes than this, [`Listed::Few`] sums them up.
const MOST_HEALTHY: usize = 20;

/// Which nodes have a row. The totals are always of all.
#[derive(Clone, Copy, PartialEq)]
pub enum Listed {
    All,
    /// Those that need attention, and one row for the others if they are many.
    Few,
    Problems,
}

pub fn status_word(status: NodeStatus) -> &'static str {
    STATUSES[status as usize].1
}

pub fn render(overview: &Overview, listed: Listed, zone: &TimeZone) -> String {
    let shown = |time| written::shown(time, zone);
    let row = |node: &NodeOverview| {
        let part = |joules: Option<u64>| {
            known(joules.zip(node.joules).map(|(part, all)| percent(part as f64 / all as f64)))
        };
        let word = status_word(node.status);
        let missing = match (node.status, node.last_seen) {
            (NodeStatus::Silent, None) => "never seen".into(),
            (NodeStatus::Silent, Some(time)) => {
                format!("since {}", zone.to_datetime(time).strftime("%m-%d %H:%M"))
            }
            _ if node.missing_seconds > 0 => quantity::duration(node.missing_seconds),
            _ => String::new(),
        };
        [
            cell(&node.name),
            match node.status {
                NodeStatus::Failing | NodeStatus::Silent => output::bad(word),
                NodeStatus::Partial => output::doubtful(word),
                NodeStatus::Ok => output::good(word),
            },
            known(node.meter.as_ref()),
            known(node.joules.map(kwh)),
            known(node.mean_watts.map(|watts| {
                if watts < 10_000 { quantity::watts(watts as f64) } else { quantity::power(watts as f64) }
            })),
            part(node.estimated_joules),
            part(node.unallocated_joules),
            cell(missing),
        ]
    };
    let (notable, healthy): (Vec<_>, Vec<_>) = overview.nodes.iter().partition(|node| node.needs_attention());
    let mut rows = Vec::from_iter(notable.into_iter().map(row));
    match listed {
        Listed::Problems => {}
        Listed::Few if healthy.len() > MOST_HEALTHY => {
            rows.push(row(&NodeOverview::summed(counted(healthy.len(), "node"), &healthy)))
        }
        Listed::Few | Listed::All => rows.extend(healthy.into_iter().map(row)),
    }
    let table =
        if rows.is_empty() { "No node needs attention.".into() } else { output::table(&TITLES, rows) };

    let count = |status| overview.nodes.iter().filter(|node| node.status == status).count();
    let counts = STATUSES
        .iter()
        .filter(|(status, _)| count(*status) > 0)
        .map(|(status, word)| format!("{} {word}", count(*status)));
    let total = &overview.total;
    let part = |joules| format!("{} kWh ({})", kwh(joules), percent(joules as f64 / total.joules as f64));
    let lacking =
        overview.nodes.iter().filter(|node| node.missing_seconds > 0 || node.joules.is_none()).count();
    let reasons = [
        (lacking > 0).then(|| format!("time is missing on {}", counted(lacking, "node"))),
        (count(NodeStatus::Partial) > 0)
            .then(|| format!("the meter is partial on {}", counted(count(NodeStatus::Partial), "node"))),
    ];
    let reasons = reasons.into_iter().flatten().reduce(|one, other| format!("{one}, and {other}"));
    let mut lines = vec![
        format!("Period      {} to {}", shown(overview.since), shown(overview.until)),
        format!("Nodes       {}", Vec::from_iter(counts).join(", ")),
        format!("Total       {} kWh", kwh(total.joules)),
        format!("No job      {}", part(total.unallocated_joules)),
        format!("Estimated   {}", part(total.estimated_joules)),
    ];
    if !total.complete {
        lines.push(format!(
            "Incomplete  {}",
            output::paragraph(&reasons.unwrap_or("see the warnings about the records".into()), 12)
        ));
    }
    format!("{table}\n\n{}", lines.join("\n"))
}

fn kwh(joules: u64) -> String {
    significant(joules as f64 / JOULES_PER_KWH)
}
