//! A report for people: the largest rows, with bars.

use comfy_table::{Cell, Color};
use sjoule_billing::bill::{BillTerms, By, Largest, Reconciliation, Sum, Tallied};
use sjoule_billing::input::written::shown;
use sjoule_node::text::{printable, shortened};

use super::MOST_IDLE_OWNERS;
use crate::ui::bill::caveats::Caveats;
use crate::ui::bill::facts;
use crate::ui::bill::figures::{Figures, ungrouped};
use crate::ui::bill::rows::{Names, indented};
use crate::ui::graph;
use crate::ui::output::{self, bold, cell};

const BAR_CELLS: usize = 12;
const LONGEST_NAME: usize = 20;

/// The whole report. `largest` has been trimmed.
pub fn render(largest: &Largest, tallied: &Tallied, caveats: &Caveats) -> String {
    let Caveats { terms, totals, summary, .. } = *caveats;
    let period = vec![("Period", facts::period(terms, terms.period))];
    output::sections([
        rows(largest, &tallied.by, Figures::of_bill(terms, summary), &totals.sum),
        facts::lines(
            [period, terms.rates.described(), facts::from_records(totals, summary, ungrouped)].concat(),
        ),
        facts::lines(caveats.facts()),
        summary.reconciliation.as_ref().map(|of| reconciliation(of, terms)).unwrap_or_default(),
        idle_gpus(tallied, Figures::plain(&terms.rates)).unwrap_or_default(),
    ])
}

fn rows(largest: &Largest, by: &[By], figures: Figures, total: &Sum) -> String {
    let (labels, is_of_jobs) = (By::labels(by), by.contains(&By::Job));
    // A job's account is left out unless it is asked for, so that the table fits a terminal.
    let names =
        Names::new(largest, labels.len(), |at| labels[at] != By::Account || by.contains(&By::Account));
    let titles = Vec::from_iter(names.columns.iter().map(|&at| labels[at].name().to_uppercase()));
    let titles = titles.iter().map(String::as_str).chain((!is_of_jobs).then_some(">JOBS"));
    let titles = Vec::from_iter(titles.chain(figures.titles()));

    let row = |(names, sum): (Vec<String>, &Sum)| {
        let jobs = (!is_of_jobs).then(|| cell(sum.jobs));
        Vec::from_iter(names.iter().map(cell).chain(jobs).chain(figures.cells(sum, total)))
    };
    let named = names.rows(ungrouped, |kept, at| match labels[at] {
        By::Name => shortened(&printable(&kept.labels[at]), LONGEST_NAME).into_owned(),
        _ => indented(kept, &labels, at, "  "),
    });
    let rows = Vec::from_iter(named.into_iter().map(row).chain([bold(row((names.of_total(), total)))]));

    let most = largest.rows().filter_map(|row| row.sum.joules()).max().unwrap_or(0).max(1);
    let bars = largest.rows().map(|kept| match kept.sum.joules() {
        Some(joules) => cell(graph::bar(joules as f64 / most as f64, BAR_CELLS).trim_end()).fg(Color::Cyan),
        None if kept.sum.impossible > 0 => cell("impossible"),
        None => cell("no energy"),
    });
    output::table_with_bars(&titles, rows, bars)
}

fn reconciliation(of: &Reconciliation, terms: &BillTerms) -> String {
    let mut rows: Vec<Vec<Cell>> =
        facts::reconciliation(of, ungrouped).iter().map(|line| line.iter().map(cell).collect()).collect();
    let total = rows.pop().map(bold);
    let table = output::table(&["RECONCILIATION", ">kWh", ">PART"], rows.into_iter().chain(total));
    if terms.period.since.is_some() && terms.period.until.is_some() {
        return table;
    }
    let [from, to] = [of.span.start, of.span.end].map(|time| shown(time, &terms.zone));
    format!("{table}\nThe nodes' figures are from {from} up to {to}.")
}

fn idle_gpus(tallied: &Tallied, figures: Figures) -> Option<String> {
    let (largest, total) = tallied.largest_idle_gpus(MOST_IDLE_OWNERS)?;
    let names = Names::new(&largest, 1, |_| true);
    let row = |(names, sum): (Vec<String>, &Sum)| {
        Vec::from_iter(names.iter().map(cell).chain(figures.cells(sum, &total)))
    };
    let named = names.rows(ungrouped, |kept, at| kept.labels[at].clone());
    let rows = named.into_iter().map(row).chain([bold(row((names.of_total(), &total)))]);
    let title = format!("IDLE GPUS BY {}", tallied.gpu_owner().name().to_uppercase());
    Some(output::table(&Vec::from_iter([&*title].into_iter().chain(figures.titles())), rows))
}
