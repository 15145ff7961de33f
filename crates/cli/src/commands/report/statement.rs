//! A statement for a project: one HTML file that has no script and loads nothing else.
//!
//! The template escapes all text. Names also pass through `printable`, so they look as they do in a terminal.

use std::path::Path;

use askama::Template;
use jiff::Timestamp;
use sjoule_billing::bill::{BillSummary, BillTerms, By, Details, Label, Largest, Sum};
use sjoule_billing::input::written::shown;
use sjoule_billing::pricing::PricedFigures;
use sjoule_billing::rates::Rate;
use sjoule_node::text::{counted, printable, shortened};

use super::chart::Chart;
use super::wording::{self, MOST_IDLE_OWNERS, decimals, grouped};

const LONGEST_NAME: usize = 48;

pub struct HtmlStatement<'a> {
    pub terms: &'a BillTerms,
    pub summary: &'a BillSummary,
    pub details: &'a Details,
    /// The rows of `--by`, trimmed.
    pub rows: &'a Largest,
    pub currency: Option<&'a str>,
}

#[derive(Template)]
#[template(path = "statement.html")]
struct Html {
    subject: String,
    period: String,
    prorate: bool,
    totals: Vec<(String, String)>,
    facts: Vec<(&'static str, String)>,
    chart: Option<Chart>,
    tables: Vec<Table>,
    notes: Vec<String>,
    made: String,
}

struct Table {
    heading: String,
    titles: TableRow,
    rows: Vec<TableRow>,
    /// Whether the last row is the total.
    has_total: bool,
}

struct TableRow {
    names: Vec<String>,
    figures: Vec<String>,
}

impl TableRow {
    fn new(names: impl IntoIterator<Item: AsRef<str>>, figures: impl IntoIterator<Item = String>) -> Self {
        let names =
            names.into_iter().map(|name| printable(&shortened(name.as_ref(), LONGEST_NAME)).into_owned());
        Self { names: names.collect(), figures: figures.into_iter().collect() }
    }
}

impl HtmlStatement<'_> {
    pub fn render(&self) -> askama::Result<String> {
        let Self { terms, summary, details, .. } = *self;
        let by = Vec::from_iter(terms.by.iter().map(|by| by.name())).join(" and ");
        let tables = [
            self.table(format!("By {by}"), &terms.by, self.rows).filter(|_| !terms.by.contains(&By::Job)),
            self.table("Largest jobs".into(), &[By::Job], &details.largest_jobs),
            self.idle_gpus(),
            self.reconciliation(),
        ];
        let totals = self.titles().zip(self.figures(summary.total.figures(&terms.rates)));
        let facts = self.rates().chain(wording::facts_from_records(summary));
        let not_summed = wording::not_summed(summary).into_iter().map(|line| format!("not summed: {line}"));
        let page = Html {
            subject: printable(&self.subject()).into_owned(),
            period: capitalised(&wording::period(terms)),
            prorate: terms.prorate,
            totals: [("Jobs".into(), grouped(summary.total.jobs.into(), 0))]
                .into_iter()
                .chain(totals)
                .collect(),
            facts: facts.map(|(name, fact)| (name, printable(&fact).into_owned())).collect(),
            chart: Chart::of(&details.days, terms),
            tables: tables.into_iter().flatten().collect(),
            notes: not_summed
                .chain(wording::warnings(summary))
                .map(|note| capitalised(&printable(&note)))
                .collect(),
            made: shown(Timestamp::now().round(jiff::Unit::Minute).unwrap_or_default(), &terms.zone),
        };
        page.render()
    }

    fn subject(&self) -> String {
        let listed = |noun: &str, names: &[String], more: &str| {
            let plural = if names.len() > 1 { "s" } else { "" };
            (!names.is_empty()).then(|| format!("{noun}{plural} {}{more}", names.join(", ")))
        };
        let below = if self.terms.tree.is_some() { ", with sub-accounts" } else { "" };
        let parts = [listed("Account", &self.terms.accounts, below), listed("User", &self.terms.users, "")];
        parts
            .into_iter()
            .flatten()
            .reduce(|one, other| format!("{one} · {other}"))
            .unwrap_or("All accounts".into())
    }

    fn titles(&self) -> impl Iterator<Item = String> {
        let cost = self.currency.map_or("Cost".into(), |currency| format!("Cost, {}", printable(currency)));
        wording::with_rate(&self.terms.rates, ["kWh".into(), "Facility kWh".into(), "kg CO₂e".into(), cost])
    }

    fn figures(&self, figures: PricedFigures) -> impl Iterator<Item = String> {
        let columns =
            wording::columns(&self.terms.rates, figures, self.summary.total.figures(&self.terms.rates));
        columns.map(|column| column.map_or("–".into(), |(figure, decimals)| grouped(figure, decimals)))
    }

    /// The name of each rate that is set, and its value in words.
    fn rates(&self) -> impl Iterator<Item = (&'static str, String)> {
        let (rates, total) = (&self.terms.rates, self.summary.total.figures(&self.terms.rates));
        let kwh = total.facility_kwh.or(total.kwh).filter(|&kwh| kwh > 0.0);
        let described = |rate: &Option<Rate>, amount: Option<f64>, unit: &str| match rate.as_ref()? {
            Rate::Flat(rate) => Some(format!("{rate} {unit}")),
            Rate::Varying { file, .. } => {
                // A project need not know the site's folders.
                let file = Path::new(file).file_name().unwrap_or_default().to_string_lossy();
                let mean = amount.zip(kwh).map(|(amount, kwh)| amount / kwh).map(|mean| {
                    format!(", on average {mean:.*} {unit}", decimals(mean) + usize::from(mean.abs() < 1.0))
                });
                Some(format!("by the time of use, from {file}{}", mean.unwrap_or_default()))
            }
        };
        let grams = total.co2e_kg.map(|kg| kg * 1000.0);
        let pue = |pue| format!("{pue}, for cooling and power supply; cost and CO₂e are of the facility kWh");
        let facts = [
            ("Price", described(&rates.price, total.cost, "per kWh")),
            ("Carbon intensity", described(&rates.carbon_intensity, grams, "g CO₂e per kWh")),
            ("PUE", rates.pue.map(pue)),
        ];
        facts.into_iter().filter_map(|(name, fact)| Some((name, fact?)))
    }

    /// `None` if there is no row.
    fn table(&self, heading: String, by: &[By], largest: &Largest) -> Option<Table> {
        largest.rows().next()?;
        let (labels, counts_jobs) = (Label::all(by), !by.contains(&By::Job));
        let is_shown = |&at: &usize| at == 0 || largest.rows().any(|row| !row.labels[at].is_empty());
        let columns = Vec::from_iter((0..labels.len()).filter(is_shown));
        let cells = |mut names: Vec<String>, sum: &Sum| {
            names.resize(columns.len(), String::new());
            let jobs = counts_jobs.then(|| grouped(sum.jobs.into(), 0));
            TableRow::new(names, jobs.into_iter().chain(self.figures(sum.figures(&self.terms.rates))))
        };
        let mut rows = Vec::from_iter(largest.rows().map(|row| {
            cells(
                columns.iter().map(|&at| wording::indented(row, &labels, at, "\u{2003}")).collect(),
                &row.sum,
            )
        }));
        rows.extend(
            largest.others().map(|(count, sum)| cells(vec![counted(grouped(count as f64, 0), "other")], sum)),
        );
        rows.push(cells(vec!["Total".into()], &self.summary.total));
        let names = columns.iter().map(|&at| capitalised(labels[at].name()));
        let titles =
            TableRow::new(names, counts_jobs.then(|| "Jobs".into()).into_iter().chain(self.titles()));
        Some(Table { heading, titles, rows, has_total: true })
    }

    fn idle_gpus(&self) -> Option<Table> {
        let owners = self.summary.idle_gpus.iter().take(MOST_IDLE_OWNERS);
        let rows = owners
            .map(|(owner, amounts)| TableRow::new([owner], self.figures(amounts.figures(&self.terms.rates))));
        (!self.summary.idle_gpus.is_empty()).then(|| Table {
            heading: "Of that, GPUs that jobs held and left idle".into(),
            titles: TableRow::new([capitalised(self.terms.gpu_owner().name())], self.titles()),
            rows: rows.collect(),
            has_total: false,
        })
    }

    /// A project's statement does not show the rest of the cluster.
    fn reconciliation(&self) -> Option<Table> {
        let is_whole_cluster = self.terms.users.is_empty() && self.terms.accounts.is_empty();
        let lines =
            wording::reconciliation(self.summary.reconciliation.as_ref().filter(|_| is_whole_cluster)?);
        Some(Table {
            heading: "Reconciliation with the nodes' meters".into(),
            titles: TableRow::new(["Energy"], ["kWh".into(), "Part".into()]),
            rows: lines.into_iter().map(|[name, kwh, part]| TableRow::new([name], [kwh, part])).collect(),
            has_total: true,
        })
    }
}

fn capitalised(text: &str) -> String {
    let mut characters = text.chars();
    characters.next().into_iter().flat_map(char::to_uppercase).chain(characters).collect()
}
