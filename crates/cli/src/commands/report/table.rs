//! A report for people: the largest rows, with bars.

use std::cmp::Reverse;

use comfy_table::{Attribute, Cell, Color};

use super::groups::{By, Label, Row};
use super::sum::{Amounts, Sum};
use super::summary::{Figures, Summary, Terms, decimals};
use crate::tool::output::{self, cell, counted, known, printable, shortened};
use crate::tool::written::shown;

const BAR_CELLS: usize = 12;
const LONGEST_NAME: usize = 20;
/// In the order of [`Figures::in_order`].
const TITLES: [&str; 4] = [">kWh", ">FACILITY kWh", ">kg CO2e", ">COST"];
/// How many users or accounts are listed for their idle GPUs.
pub const MOST_IDLE_OWNERS: usize = 10;

/// The largest rows so far, and the sum of the others. It never holds more than twice its limit.
pub struct Largest {
    limit: usize,
    /// Whether the rows are shown in the order in which they came, and not by size.
    keeps_order: bool,
    rows: Vec<Kept>,
    /// The joules that a row must beat, once there are enough rows.
    floor: Option<Option<u64>>,
    others: Sum,
    other_rows: u64,
}

pub struct Kept {
    number: u64,
    pub labels: Vec<String>,
    /// How many accounts are above the row's own.
    depth: usize,
    pub sum: Sum,
}

impl Kept {
    /// The label in place `at`, moved right by `indent` for each account above it.
    pub fn indented(&self, labels: &[Label], at: usize, indent: &str) -> String {
        indent.repeat(if labels[at] == Label::By(By::Account) { self.depth } else { 0 }) + &self.labels[at]
    }
}

impl Largest {
    pub fn new(limit: usize, keeps_order: bool) -> Self {
        Self { limit, keeps_order, rows: Vec::new(), floor: None, others: Sum::default(), other_rows: 0 }
    }

    pub fn offer(&mut self, row: &Row) {
        if Some(row.sum.joules()) <= self.floor {
            return self.set_aside(row.sum);
        }
        let (number, labels) =
            (self.rows.len() as u64 + self.other_rows, row.labels.iter().map(|&label| label.to_owned()));
        self.rows.push(Kept { number, labels: labels.collect(), depth: row.above.len(), sum: *row.sum });
        if self.rows.len() >= self.limit.saturating_mul(2) {
            self.trim();
        }
    }

    fn set_aside(&mut self, sum: &Sum) {
        self.others += *sum;
        self.other_rows += 1;
    }

    /// Drops the rows beyond the limit, and puts the others in their order.
    pub fn trim(&mut self) {
        self.rows.sort_by_key(|row| (Reverse(row.sum.joules()), row.number));
        if self.rows.len() >= self.limit {
            for row in self.rows.split_off(self.limit) {
                self.set_aside(&row.sum);
            }
            self.floor = self.rows.last().map(|row| row.sum.joules());
        }
        if self.keeps_order {
            self.rows.sort_by_key(|row| row.number);
        }
    }

    pub fn rows(&self) -> impl Iterator<Item = &Kept> {
        self.rows.iter()
    }

    /// How many rows are left out, and their sum.
    pub fn others(&self) -> Option<(u64, &Sum)> {
        (self.other_rows > 0).then_some((self.other_rows, &self.others))
    }
}

/// The whole report. `largest` has been trimmed.
pub fn render(largest: &Largest, terms: &Terms, summary: &Summary) -> String {
    let facts =
        [vec![("Period", terms.period_in_words())], terms.rates.described(), summary.told_by_records()]
            .concat();
    let lines = |name: &str, lines: Vec<String>| {
        lines.iter().map(|line| format!("{name}: {}", printable(line))).collect::<Vec<_>>()
    };
    let parts: [Vec<String>; 5] = [
        vec![rows(largest, terms, &summary.total)],
        facts.into_iter().flat_map(|(name, fact)| lines(name, vec![fact])).collect(),
        [lines("Not summed", summary.counted_apart()), lines("Warning", summary.warnings())].concat(),
        reconciliation(terms, summary).into_iter().collect(),
        idle_gpus(terms, summary).into_iter().collect(),
    ];
    parts.iter().filter(|part| !part.is_empty()).map(|part| part.join("\n")).collect::<Vec<_>>().join("\n\n")
}

fn rows(largest: &Largest, terms: &Terms, total: &Sum) -> String {
    let (labels, is_of_jobs) = (Label::all(terms.by), terms.by.contains(&By::Job));
    // A job's account is left out unless it is asked for, so that the table fits a terminal.
    let is_shown = |at: &usize| labels[*at] != Label::By(By::Account) || terms.by.contains(&By::Account);
    let columns: Vec<usize> = (0..labels.len()).filter(is_shown).collect();
    let names: Vec<String> = columns.iter().map(|&at| labels[at].name().to_uppercase()).collect();
    let titles = names.iter().map(String::as_str).chain((!is_of_jobs).then_some(">JOBS"));
    let titles: Vec<&str> = titles.chain(figure_titles(terms)).chain([""]).collect();

    let row = |mut names: Vec<String>, sum: &Sum| {
        names.resize(columns.len(), String::new());
        let jobs = (!is_of_jobs).then(|| cell(sum.jobs));
        names
            .iter()
            .map(cell)
            .chain(jobs)
            .chain(figure_cells(terms, terms.figures(sum), terms.figures(total)))
            .collect::<Vec<_>>()
    };
    let most = largest.rows().filter_map(|row| row.sum.joules()).max().unwrap_or(0).max(1);
    let mut rows = Vec::new();
    for kept in largest.rows() {
        let remark = match kept.sum.joules() {
            Some(joules) => cell(bar(joules as f64 / most as f64)).fg(Color::Cyan),
            None if kept.sum.impossible > 0 => cell("impossible"),
            None => cell("no energy"),
        };
        let name = |&at: &usize| match labels[at] {
            Label::JobName => shortened(&printable(&kept.labels[at]), LONGEST_NAME).into_owned(),
            Label::By(_) => kept.indented(&labels, at, "  "),
        };
        rows.push([row(columns.iter().map(name).collect(), &kept.sum), vec![remark]].concat());
    }
    rows.extend(largest.others().map(|(count, sum)| row(vec![counted(count, "other")], sum)));
    rows.push(bold(row(vec!["Total".to_owned()], total)));
    output::table(&titles, rows)
}

fn reconciliation(terms: &Terms, summary: &Summary) -> Option<String> {
    let reconciliation = summary.reconciliation.as_ref()?;
    let mut rows: Vec<Vec<Cell>> =
        reconciliation.lines().iter().map(|line| line.iter().map(cell).collect()).collect();
    let total = bold(rows.pop()?);
    let table = output::table(&["RECONCILIATION", ">kWh", ">PART"], rows.into_iter().chain([total]));
    if terms.period.since.is_some() && terms.period.until.is_some() {
        return Some(table);
    }
    let [from, to] =
        [reconciliation.span.start, reconciliation.span.end].map(|time| shown(time, &terms.zone));
    Some(format!("{table}\nThe nodes' figures are from {from} up to {to}."))
}

fn idle_gpus(terms: &Terms, summary: &Summary) -> Option<String> {
    let all = Some(&summary.idle_gpus).filter(|all| !all.is_empty())?;
    let sum = |owners: &[(String, Amounts)]| {
        let mut sum = Amounts::default();
        owners.iter().for_each(|&(_, amounts)| sum += amounts);
        sum
    };
    let total = terms.figures_of(&sum(all));
    let row = |name: &str, amounts: &Amounts| {
        [vec![cell(name)], figure_cells(terms, terms.figures_of(amounts), total)].concat()
    };
    let (named, others) = all.split_at(all.len().min(MOST_IDLE_OWNERS));
    let mut rows: Vec<_> = named.iter().map(|(name, amounts)| row(name, amounts)).collect();
    rows.extend((!others.is_empty()).then(|| row(&counted(others.len(), "other"), &sum(others))));
    rows.push(bold(row("Total", &sum(all))));
    let title = format!("IDLE GPUS BY {}", terms.owner.name().to_uppercase());
    Some(output::table(&[vec![&*title], figure_titles(terms)].concat(), rows))
}

fn figure_titles(terms: &Terms) -> Vec<&'static str> {
    terms.shown_figures().into_iter().map(|at| TITLES[at]).collect()
}

/// Each figure has as many decimals as its `total` needs.
fn figure_cells(terms: &Terms, figures: Figures, total: Figures) -> Vec<Cell> {
    let (figures, total) = (figures.in_order(), total.in_order());
    let text =
        |at: usize| figures[at].map(|figure| format!("{figure:.*}", decimals(total[at].unwrap_or(0.0))));
    terms.shown_figures().into_iter().map(|at| known(text(at))).collect()
}

fn bold(row: Vec<Cell>) -> Vec<Cell> {
    row.into_iter().map(|cell| cell.add_attribute(Attribute::Bold)).collect()
}

/// A bar for a `fraction` from 0 to 1, in eighths of a cell.
fn bar(fraction: f64) -> String {
    let eighths = ((fraction * (BAR_CELLS * 8) as f64).round() as usize).max(1);
    "█".repeat(eighths / 8) + ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"][eighths % 8]
}

#[cfg(test)]
mod tests {
    use super::super::sum::RunEnergy;
    use super::*;

    #[test]
    fn the_largest_rows_are_kept_and_no_joule_is_lost() {
        let mut largest = Largest::new(3, false);
        for joules in (1..=100).map(|n| n * 37 % 101) {
            let sum = Sum::of(RunEnergy::Joules(joules), Amounts { joules, ..Amounts::default() });
            largest.offer(&Row { labels: &[""], above: &[], sum: &sum });
            assert!(largest.rows.len() < 6);
        }
        largest.trim();
        let kept: Vec<_> = largest.rows.iter().filter_map(|row| row.sum.joules()).collect();
        assert_eq!((kept, largest.others.joules(), largest.other_rows), (vec![100, 99, 98], Some(4753), 97));
    }
}
