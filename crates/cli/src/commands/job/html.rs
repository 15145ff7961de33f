//! Receipts as one HTML file that has no script and loads nothing else.

use askama::Template;
use jiff::tz::TimeZone;
use sjoule_billing::rates::Rates;
use sjoule_billing::receipt::{PartUse, PhaseUse, Receipt};
use sjoule_node::text::printable;

use super::facts::{self, Total};
use super::parts::PHASE_COLUMNS;
use super::picture::Picture;
use super::text;
use crate::ui::html::{Table, TableRow};
use crate::ui::quantity::{self, percent};

/// Without `--all`, a table keeps this many rows from each of its ends.
const ROWS_AT_EACH_END: usize = 25;

#[derive(Template)]
#[template(path = "receipt.html")]
struct Html {
    site: Option<String>,
    subject: String,
    jobs: Vec<Job>,
}

impl Html {
    const TITLE: &str = "Energy receipt";
}

struct Job {
    title: String,
    about: String,
    totals: Vec<Total>,
    picture: Option<Picture>,
    tables: Vec<Table>,
    notes: Vec<String>,
}

/// With `all`, no table leaves out rows.
pub fn render(receipts: &[Receipt], rates: &Rates, site: Option<&str>, all: bool) -> askama::Result<String> {
    let (zone, shown) = (TimeZone::system(), |text: &str| printable(text).into_owned());
    let job = |receipt: &Receipt| {
        let tables = [
            phases(receipt),
            components(receipt),
            tasks(receipt),
            steps(receipt),
            nodes(receipt),
            gpus(receipt),
        ];
        let tables = tables.into_iter().filter(|table| !table.rows.is_empty());
        Job {
            title: shown(&facts::title(receipt)),
            about: shown(&format!("{} · {}", facts::owner(receipt), facts::about(receipt, &zone))),
            totals: facts::totals(receipt, rates),
            picture: Picture::of(receipt, &zone),
            tables: tables.map(|table| if all { table } else { shortened(table) }).collect(),
            notes: receipt.notes.iter().map(|note| shown(note)).collect(),
        }
    };
    let subject = Vec::from_iter(receipts.iter().map(|receipt| shown(&receipt.job))).join(", ");
    Html { site: site.map(shown), subject, jobs: receipts.iter().map(job).collect() }.render()
}

fn shortened(mut table: Table) -> Table {
    let hidden = table.rows.len().saturating_sub(2 * ROWS_AT_EACH_END);
    if hidden > 1 {
        let names =
            [format!("{hidden} more; --all lists them")].into_iter().chain(std::iter::repeat(String::new()));
        let gap = TableRow::new(
            names.take(table.titles.names.len()),
            vec![String::new(); table.titles.figures.len()],
        );
        table.rows.splice(ROWS_AT_EACH_END..ROWS_AT_EACH_END + hidden, [gap]);
    }
    table
}

fn table(heading: &str, names: &[&str], figures: &[&str], rows: impl Iterator<Item = TableRow>) -> Table {
    let titles = TableRow::new(names, figures.iter().map(|&title| title.into()));
    Table { heading: heading.into(), titles, rows: rows.collect(), has_total: false, caption: None }
}

/// The cells for `joules`, and for their part of the job.
fn energy(receipt: &Receipt, joules: Option<u64>) -> [String; 2] {
    [text::joules(joules), joules.map_or("-".into(), |joules| percent(joules as f64 / receipt.joules as f64))]
}

fn phases(receipt: &Receipt) -> Table {
    let has_cells = |(_, cell): &(&str, fn(&PhaseUse) -> _)| {
        receipt.phases.iter().map(cell).any(|cell: Option<_>| cell.is_some())
    };
    let columns = Vec::from_iter(PHASE_COLUMNS.into_iter().filter(has_cells));
    let rows = receipt.phases.iter().map(|phase| {
        let cells = columns.iter().map(|(_, cell)| cell(phase).unwrap_or("-".into()));
        TableRow::new([&phase.name], cells.chain(energy(receipt, Some(phase.joules))))
    });
    let titles = Vec::from_iter(columns.iter().map(|&(title, _)| title).chain(["Energy", "Part"]));
    let caption = "CPU and GPU are parts of the phase's energy. GPU idle is the part of the time in which the job's GPUs did no work.";
    Table {
        caption: (!receipt.gpus.is_empty()).then(|| caption.into()),
        ..table("Phases", &["Phase"], &titles, rows)
    }
}

fn components(receipt: &Receipt) -> Table {
    let rows = facts::components(receipt).into_iter();
    let rows = rows.map(|(title, _, joules)| TableRow::new([title], energy(receipt, Some(joules))));
    table("Components", &["Component"], &["Energy", "Part"], rows)
}

fn parts(receipt: &Receipt, heading: &str, parts: &[PartUse]) -> Table {
    let rows = parts.iter().map(|PartUse { id, name, state, seconds, joules }| {
        TableRow::new(
            [id, name, state],
            [quantity::duration(*seconds)].into_iter().chain(energy(receipt, *joules)),
        )
    });
    table(heading, &["ID", "Name", "State"], &["Time", "Energy", "Part"], rows)
}

fn tasks(receipt: &Receipt) -> Table {
    parts(receipt, "Tasks, by their energy", if receipt.tasks.len() > 1 { &receipt.tasks } else { &[] })
}

fn steps(receipt: &Receipt) -> Table {
    let steps = parts(receipt, "Steps", if facts::has_steps_to_list(receipt) { &receipt.steps } else { &[] });
    Table { caption: facts::steps_overlap(receipt).map(String::from), ..steps }
}

fn nodes(receipt: &Receipt) -> Table {
    let is_known = receipt.nodes.iter().any(|node| node.joules.is_some());
    let rows = receipt.nodes.iter().filter(|_| is_known).map(|node| {
        let names = [&node.name, node.meter.as_deref().unwrap_or("-"), &facts::remark_on(node)];
        TableRow::new(names, energy(receipt, node.joules))
    });
    table("Nodes", &["Node", "Meter", ""], &["Energy", "Part"], rows)
}

fn gpus(receipt: &Receipt) -> Table {
    let rows = receipt.gpus.iter().map(|gpu| {
        let limit = gpu.limit.watts().map_or("-".into(), |watts| format!("{watts} W"));
        let figures = [
            limit,
            percent(gpu.idle_part()),
            text::joules(Some(gpu.idle_joules)),
            text::joules(Some(gpu.joules)),
        ];
        TableRow::new([&gpu.node, &gpu.name, &gpu.uuid], figures)
    });
    let gpus =
        table("GPUs", &["Node", "GPU", "UUID"], &["Power limit", "Idle time", "Idle energy", "Energy"], rows);
    Table { caption: facts::idle_gpus(receipt).map(|idle| printable(&idle).into()), ..gpus }
}
