//! Several receipts side by side, each against the first.

use std::collections::HashSet;

use sjoule_billing::receipt::Receipt;

use super::text::{self, BOLD, COMPONENTS, POWER, padded, styled};
use crate::ui::graph;
use crate::ui::quantity::{self, percent};

const TITLE_WIDTH: usize = 12;
/// More jobs than this go on in another table.
const SIDE_BY_SIDE: usize = 3;
const COLUMN_WIDTH: usize = (text::WIDTH - TITLE_WIDTH) / SIDE_BY_SIDE - 2;
const MOST_PHASES: usize = 16;
const GRAPH_HEIGHT: usize = 3;

/// A figure of a receipt, if it is known.
type Figure<'a> = &'a dyn Fn(&Receipt) -> Option<f64>;

pub fn render(receipts: &[Receipt]) -> String {
    let columns = |receipt: &Receipt| receipt.columns(COLUMN_WIDTH);
    let top = receipts.iter().flat_map(columns).flatten().fold(0.0, f64::max);
    let tables = receipts.chunks(SIDE_BY_SIDE).map(|shown| Table { first: &receipts[0], shown }.lines(top));
    let notes = receipts
        .iter()
        .flat_map(|receipt| receipt.notes.iter().map(|note| format!("Job {}: {note}", receipt.job)));
    let lines = [Vec::from_iter(tables).join(&String::new()), text::notes(notes)].concat();
    Vec::from_iter(lines.iter().map(|line| line.trim_end())).join("\n")
}

struct Table<'a> {
    first: &'a Receipt,
    shown: &'a [Receipt],
}

impl Table<'_> {
    /// `top` is the watts at the top of every graph.
    fn lines(&self, top: f64) -> Vec<String> {
        let estimated = |receipt: &Receipt| {
            receipt.estimated_joules.map(|joules| percent(joules as f64 / receipt.joules as f64))
        };
        let idle = |receipt: &Receipt| {
            let idle = receipt.gpus.iter().filter(|gpu| gpu.is_mostly_idle()).count();
            (!receipt.gpus.is_empty()).then(|| format!("{idle} of {}", receipt.gpus.len()))
        };
        let limit = |receipt: &Receipt| {
            let limits = receipt.gpus.iter().filter_map(|gpu| gpu.limit.watts());
            limits.clone().min().zip(limits.max()).map(|(least, most)| match least == most {
                true => format!("{most} W"),
                false => format!("{least} to {most} W"),
            })
        };
        let mut rows = vec![
            self.words("Job", |receipt| Some(receipt.job.clone())).map(|row| styled(BOLD, row.trim_end())),
            self.words("Name", |receipt| Some(receipt.name.clone())),
            self.words("State", |receipt| Some(receipt.state.clone())),
            self.words("Figures", |receipt| (!receipt.complete).then(|| "incomplete".into())),
            self.words("Nodes", |receipt| Some(receipt.nodes.len().to_string())),
            self.figures("Time", &|receipt| Some(receipt.seconds as f64), |seconds| {
                quantity::duration(seconds as u64)
            }),
            self.figures("Energy", &|receipt| Some(receipt.kwh), text::kwh),
        ];
        for (index, (title, _)) in COMPONENTS.iter().enumerate() {
            let joules = |receipt: &Receipt| receipt.components.named()[index].1.map(|joules| joules as f64);
            rows.push(self.figures(&format!("  {title}"), &joules, quantity::joules));
        }
        rows.extend(self.phases());
        rows.extend([
            self.figures("CO2e", &|receipt| receipt.co2e_kg, text::mass),
            self.figures("Cost", &|receipt| receipt.cost, text::money),
            self.figures("Mean power", &Receipt::mean_watts, quantity::watts),
            self.figures(
                "Peak power",
                &|receipt| receipt.peak_watts.map(|watts| watts as f64),
                quantity::watts,
            ),
            self.words("Estimated", estimated),
            self.words("Idle GPUs", idle),
            self.words("GPU limit", limit),
        ]);
        let graph = |receipt: &Receipt| graph::lines(&receipt.columns(COLUMN_WIDTH), top, GRAPH_HEIGHT);
        let graphs = Vec::from_iter(self.shown.iter().map(graph));
        let graph_rows = (0..GRAPH_HEIGHT).filter(|_| top > 0.0).map(|line| {
            let title = [quantity::watts(top), String::new(), "0 W".into()][line].clone();
            let cells = String::from_iter(graphs.iter().map(|graph| format!("  {}", graph[line])));
            format!("{title:>0$}", self.title_width()) + &styled(POWER, cells.trim_end())
        });
        rows.into_iter().flatten().chain(graph_rows).collect()
    }

    /// The phases' names may take the room that fewer jobs leave.
    fn title_width(&self) -> usize {
        let names = self.shown.iter().flat_map(|receipt| &receipt.phases).map(|phase| 2 + phase.name.len());
        names.fold(TITLE_WIDTH, usize::max).min(text::WIDTH - self.shown.len() * (COLUMN_WIDTH + 2))
    }

    /// A row for each of the jobs' first phases.
    fn phases(&self) -> Vec<Option<String>> {
        let (phases, mut seen) = (self.shown.iter().flat_map(|receipt| &receipt.phases), HashSet::new());
        let names = phases.map(|phase| &phase.name).filter(|&name| seen.insert(name)).take(MOST_PHASES);
        let mut rows = Vec::from_iter(names.map(|name| {
            let joules = |receipt: &Receipt| {
                Some(receipt.phases.iter().find(|phase| phase.name == *name)?.joules as f64)
            };
            self.figures(&format!("  {name}"), &joules, quantity::joules)
        }));
        rows.splice(..0, (!rows.is_empty()).then(|| Some("Phases".into())));
        rows
    }

    /// `None` if no job has anything to show in this row.
    fn words(&self, title: &str, cell: impl Fn(&Receipt) -> Option<String>) -> Option<String> {
        let cells = Vec::from_iter(self.shown.iter().map(cell));
        let shown =
            cells.iter().map(|cell| format!("  {}", padded(cell.as_deref().unwrap_or("-"), COLUMN_WIDTH)));
        cells
            .iter()
            .any(Option::is_some)
            .then(|| format!("{}{}", padded(title, self.title_width()), String::from_iter(shown)))
    }

    /// Each job's figure, and how it differs from the first job's unless one of them is incomplete.
    fn figures(&self, title: &str, figure: Figure, shown: impl Fn(f64) -> String) -> Option<String> {
        self.words(title, |receipt| {
            let value = figure(receipt)?;
            let is_comparable = !std::ptr::eq(receipt, self.first) && receipt.complete && self.first.complete;
            let change = match figure(self.first).filter(|&base| is_comparable && base > 0.0) {
                Some(base) if value >= 10.0 * base => format!("×{:.0}", value / base),
                Some(base) => format!("{:+}%", ((value / base - 1.0) * 100.0).round() as i64),
                None => String::new(),
            };
            Some(format!("{:12} {change}", shown(value)))
        })
    }
}
