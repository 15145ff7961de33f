//! A report for people: the largest rows, with bars.

use comfy_table::{Attribute, Cell, Color};
use sjoule_billing::bill::{BillSummary, BillTerms, By, Label, Largest, Sum};
use sjoule_billing::input::written::shown;
use sjoule_billing::pricing::{PricedEnergy, PricedFigures};
use sjoule_node::text::{counted, printable, shortened};

use super::wording::{self, MOST_IDLE_OWNERS};
use crate::ui::graph;
use crate::ui::output::{self, cell, known};

const BAR_CELLS: usize = 12;
const LONGEST_NAME: usize = 20;
const TITLES: [&str; 4] = [">kWh", ">FACILITY kWh", ">kg CO2e", ">COST"];

/// The whole report. `largest` has been trimmed.
pub fn render(largest: &Largest, terms: &BillTerms, summary: &BillSummary) -> String {
    let facts = [
        vec![("Period", wording::period(terms))],
        terms.rates.described(),
        wording::facts_from_records(summary),
    ]
    .concat();
    let lines = |name: &str, lines: Vec<String>| {
        lines.iter().map(|line| format!("{name}: {}", printable(line))).collect::<Vec<_>>()
    };
    let parts: [Vec<String>; 5] = [
        vec![rows(largest, terms, &summary.total)],
        facts.into_iter().flat_map(|(name, fact)| lines(name, vec![fact])).collect(),
        [lines("Not summed", wording::not_summed(summary)), lines("Warning", wording::warnings(summary))]
            .concat(),
        reconciliation(terms, summary).into_iter().collect(),
        idle_gpus(terms, summary).into_iter().collect(),
    ];
    parts.iter().filter(|part| !part.is_empty()).map(|part| part.join("\n")).collect::<Vec<_>>().join("\n\n")
}

fn rows(largest: &Largest, terms: &BillTerms, total: &Sum) -> String {
    let (labels, is_of_jobs) = (Label::all(&terms.by), terms.by.contains(&By::Job));
    // A job's account is left out unless it is asked for, so that the table fits a terminal.
    let is_shown = |at: &usize| labels[*at] != Label::By(By::Account) || terms.by.contains(&By::Account);
    let columns: Vec<usize> = (0..labels.len()).filter(is_shown).collect();
    let names: Vec<String> = columns.iter().map(|&at| labels[at].name().to_uppercase()).collect();
    let titles = names.iter().map(String::as_str).chain((!is_of_jobs).then_some(">JOBS"));
    let titles: Vec<&str> = titles.chain(wording::with_rate(&terms.rates, TITLES)).chain([""]).collect();

    let row = |mut names: Vec<String>, sum: &Sum| {
        names.resize(columns.len(), String::new());
        let jobs = (!is_of_jobs).then(|| cell(sum.jobs));
        names
            .iter()
            .map(cell)
            .chain(jobs)
            .chain(figure_cells(terms, sum.figures(&terms.rates), total.figures(&terms.rates)))
            .collect::<Vec<_>>()
    };
    let most = largest.rows().filter_map(|row| row.sum.joules()).max().unwrap_or(0).max(1);
    let mut rows = Vec::new();
    for kept in largest.rows() {
        let remark = match kept.sum.joules() {
            Some(joules) => {
                cell(graph::bar(joules as f64 / most as f64, BAR_CELLS).trim_end()).fg(Color::Cyan)
            }
            None if kept.sum.impossible > 0 => cell("impossible"),
            None => cell("no energy"),
        };
        let name = |&at: &usize| match labels[at] {
            Label::JobName => shortened(&printable(&kept.labels[at]), LONGEST_NAME).into_owned(),
            Label::By(_) => wording::indented(kept, &labels, at, "  "),
        };
        rows.push([row(columns.iter().map(name).collect(), &kept.sum), vec![remark]].concat());
    }
    rows.extend(largest.others().map(|(count, sum)| row(vec![counted(count, "other")], sum)));
    rows.push(bold(row(vec!["Total".to_owned()], total)));
    output::table(&titles, rows)
}

fn reconciliation(terms: &BillTerms, summary: &BillSummary) -> Option<String> {
    let reconciliation = summary.reconciliation.as_ref()?;
    let mut rows: Vec<Vec<Cell>> =
        wording::reconciliation(reconciliation).iter().map(|line| line.iter().map(cell).collect()).collect();
    let total = bold(rows.pop()?);
    let table = output::table(&["RECONCILIATION", ">kWh", ">PART"], rows.into_iter().chain([total]));
    if terms.period.since.is_some() && terms.period.until.is_some() {
        return Some(table);
    }
    let [from, to] =
        [reconciliation.span.start, reconciliation.span.end].map(|time| shown(time, &terms.zone));
    Some(format!("{table}\nThe nodes' figures are from {from} up to {to}."))
}

fn idle_gpus(terms: &BillTerms, summary: &BillSummary) -> Option<String> {
    let all = Some(&summary.idle_gpus).filter(|all| !all.is_empty())?;
    let sum =
        |owners: &[(String, PricedEnergy)]| owners.iter().map(|&(_, amounts)| amounts).sum::<PricedEnergy>();
    let total = sum(all).figures(&terms.rates);
    let row = |name: &str, amounts: &PricedEnergy| {
        [vec![cell(name)], figure_cells(terms, amounts.figures(&terms.rates), total)].concat()
    };
    let (named, others) = all.split_at(all.len().min(MOST_IDLE_OWNERS));
    let mut rows: Vec<_> = named.iter().map(|(name, amounts)| row(name, amounts)).collect();
    rows.extend((!others.is_empty()).then(|| row(&counted(others.len(), "other"), &sum(others))));
    rows.push(bold(row("Total", &sum(all))));
    let title = format!("IDLE GPUS BY {}", terms.gpu_owner().name().to_uppercase());
    Some(output::table(
        &Vec::from_iter([&*title].into_iter().chain(wording::with_rate(&terms.rates, TITLES))),
        rows,
    ))
}

fn figure_cells(terms: &BillTerms, figures: PricedFigures, total: PricedFigures) -> Vec<Cell> {
    let columns = wording::columns(&terms.rates, figures, total);
    columns.map(|column| known(column.map(|(figure, decimals)| format!("{figure:.decimals$}")))).collect()
}

fn bold(row: Vec<Cell>) -> Vec<Cell> {
    row.into_iter().map(|cell| cell.add_attribute(Attribute::Bold)).collect()
}
