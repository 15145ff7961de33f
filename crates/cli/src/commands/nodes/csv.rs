//! The nodes as CSV, with the fields of the JSON. Programs rely on their order, so a new column goes last.

use sjoule_billing::overview::{NodeOverview, Overview};
use sjoule_billing::rates::JOULES_PER_KWH;
use sjoule_node::records::unix_seconds;

use super::table::status_word;
use crate::ui::bill::figures::tidied;
use crate::ui::csv::{known, text};

const HEADER: &str = "name,meter,status,joules,kwh,estimated_joules,unallocated_joules,mean_watts,missing_seconds,last_seen,since,until";

/// It has no row of totals, which a spreadsheet would add to its own sum.
pub fn render(overview: &Overview) -> String {
    let time = |time: Option<_>| known(time.map(unix_seconds::of));
    let row = |node: &NodeOverview| {
        let cells = [
            text(&node.name),
            known(node.meter.as_deref().map(text)),
            status_word(node.status).into(),
            known(node.joules),
            known(tidied(node.joules.map(|joules| joules as f64 / JOULES_PER_KWH))),
            known(node.estimated_joules),
            known(node.unallocated_joules),
            known(node.mean_watts),
            node.missing_seconds.to_string(),
            time(node.last_seen),
            time(Some(overview.since)),
            time(Some(overview.until)),
        ];
        cells.join(",")
    };
    Vec::from_iter([HEADER.to_owned()].into_iter().chain(overview.nodes.iter().map(row))).join("\n")
}
