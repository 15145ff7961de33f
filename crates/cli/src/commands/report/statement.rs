//! A statement for a project: one HTML file that has no script and loads nothing else.

use std::path::Path;

use askama::Template;
use jiff::{SignedDuration, Timestamp};
use sjoule_billing::bill::{BillSummary, BillTerms, By, Largest, Sum, Tallied, Totals};
use sjoule_billing::input::written::shown;
use sjoule_billing::rates::{Kind, Rate};
use sjoule_billing::time::BillingPeriod;
use sjoule_node::text::printable;

use super::MOST_IDLE_OWNERS;
use super::chart::Chart;
use crate::ui::bill::caveats::Caveats;
use crate::ui::bill::facts::{self, Fact};
use crate::ui::bill::figures::{Figures, decimals, grouped};
use crate::ui::bill::rows::{Names, indented, is_filled};
use crate::ui::html::{Table, TableRow};

pub struct HtmlStatement<'a> {
    pub site: Option<&'a str>,
    pub terms: &'a BillTerms,
    pub summary: &'a BillSummary,
    /// The account or the user, if the statement is for one row of the report.
    pub owner: Option<(By, &'a str)>,
    pub tallied: &'a Tallied,
    /// Those of `tallied`, trimmed.
    pub rows: &'a Largest,
    pub previous: Option<Comparison<'a>>,
}

/// What the same statement has for another period.
pub struct Comparison<'a> {
    pub period: BillingPeriod,
    pub summary: &'a BillSummary,
    /// `None` if its owner had no job then.
    pub totals: Option<&'a Totals>,
}

#[derive(Template)]
#[template(path = "statement.html")]
struct Html {
    site: Option<String>,
    subject: String,
    period: String,
    prorate: bool,
    totals: Vec<(String, String)>,
    is_complete: bool,
    previous: Option<Table>,
    chart: Option<Chart>,
    tables: Vec<Table>,
    method: Vec<Fact>,
    notes: Vec<String>,
    made: String,
}

impl Html {
    const TITLE: &str = "Energy statement";
}

impl HtmlStatement<'_> {
    pub fn render(&self) -> askama::Result<String> {
        let Self { terms, summary, tallied, .. } = *self;
        let (figures, total, details) =
            (Figures::of_bill(terms, summary), &tallied.totals.sum, tallied.details.as_ref());
        let heading = format!("By {}", Vec::from_iter(tallied.by.iter().map(|by| by.name())).join(" and "));
        let idle_gpus = tallied.largest_idle_gpus(MOST_IDLE_OWNERS).and_then(|(largest, total)| {
            let heading = "Of that, GPUs that jobs held and left idle".into();
            table(heading, &[tallied.gpu_owner()], &largest, Figures::plain(&terms.rates), &total)
        });
        let tables = [
            table(heading, &tallied.by, self.rows, figures, total).filter(|_| !tallied.by.contains(&By::Job)),
            details.and_then(|details| {
                table("Largest jobs".into(), &[By::Job], &details.largest_jobs, figures, total)
            }),
            idle_gpus,
            self.reconciliation(),
        ];
        let caveats = Caveats {
            is_whole_bill: self.owner.is_none(),
            digits: grouped,
            ..Caveats::new(terms, &tallied.totals, summary)
        };
        let not_summed = caveats.not_summed().into_iter().map(|line| format!("not summed: {line}"));
        let jobs = ("Jobs".into(), grouped(total.jobs.into(), 0));
        let page = Html {
            site: self.site.map(|site| printable(site).into_owned()),
            subject: printable(&self.subject()).into_owned(),
            period: capitalised(&facts::period(terms, terms.period)),
            prorate: terms.prorate,
            totals: [jobs].into_iter().chain(titles(figures).zip(cells(figures, total, total))).collect(),
            is_complete: caveats.is_complete(),
            previous: self.previous.as_ref().map(|previous| self.comparison(previous, figures)),
            chart: details.and_then(|details| Chart::of(&details.days, terms)),
            tables: tables.into_iter().flatten().collect(),
            method: self
                .method(figures)
                .into_iter()
                .map(|(name, fact)| (name, printable(&fact).into_owned()))
                .collect(),
            notes: not_summed.chain(caveats.warnings()).map(|note| capitalised(&printable(&note))).collect(),
            made: shown(Timestamp::now().round(jiff::Unit::Minute).unwrap_or_default(), &terms.zone),
        };
        page.render()
    }

    fn subject(&self) -> String {
        let listed = |by: By, names: &[String], more: &str| {
            let own = self.owner.filter(|&(owner, _)| owner == by).map(|(_, name)| [name.to_owned()]);
            let names = own.as_ref().map_or(names, |own| own);
            let plural = if names.len() > 1 { "s" } else { "" };
            (!names.is_empty())
                .then(|| format!("{}{plural} {}{more}", capitalised(by.name()), names.join(", ")))
        };
        let below = if self.terms.tree.is_some() { ", with sub-accounts" } else { "" };
        let parts =
            [listed(By::Account, &self.terms.accounts, below), listed(By::User, &self.terms.users, "")];
        parts
            .into_iter()
            .flatten()
            .reduce(|one, other| format!("{one} · {other}"))
            .unwrap_or("All accounts".into())
    }

    /// This period, the previous one, and the change.
    fn comparison(&self, previous: &Comparison, figures: Figures) -> Table {
        let (terms, total, earlier) =
            (self.terms, &self.tallied.totals.sum, Figures::of_bill(self.terms, previous.summary));
        // A file that was saved for this period has no job that ended before it.
        let first_end = previous.summary.first_end.filter(|&end| Some(end) < terms.period.since);
        let no_jobs = Totals::default();
        let totals = previous.totals.unwrap_or(&no_jobs);
        let is_known = first_end.is_some() || !terms.input.is_saved() && totals.sum.jobs > 0;
        let sum = if is_known { totals.sum } else { Sum::default() };
        let caveats =
            Caveats { is_whole_bill: self.owner.is_none(), ..Caveats::new(terms, totals, previous.summary) };
        let jobs = |sum: &Sum| grouped(sum.jobs.into(), 0);
        let change = |(now, before): (Option<f64>, Option<f64>)| match now
            .zip(before)
            .filter(|&(_, before)| before > 0.0)
        {
            Some((now, before)) => format!(
                "{}{}%",
                if now >= before { "+" } else { "" },
                grouped(100.0 * (now / before - 1.0), 1)
            ),
            None => "–".into(),
        };
        let changes = [(Some(total.jobs.into()), Some(sum.jobs.into()))]
            .into_iter()
            .chain(figures.values(total).zip(earlier.values(&sum)));
        let rows = vec![
            TableRow::new(["This period"], [jobs(total)].into_iter().chain(cells(figures, total, total))),
            TableRow::new(
                ["Previous"],
                [if is_known { jobs(&sum) } else { "–".into() }]
                    .into_iter()
                    .chain(cells(earlier, &sum, total)),
            ),
            TableRow::new(["Change"], changes.map(change)),
        ];
        let is_late = |end: &Timestamp| {
            previous
                .period
                .since
                .is_some_and(|since| end.duration_since(since) > SignedDuration::from_hours(24))
        };
        let doubt = match first_end.filter(is_late) {
            _ if !is_known => " No job that ended in that time was found.".into(),
            Some(end) => {
                format!(" The first job that was found ended on {}.", terms.zone.to_datetime(end).date())
            }
            None if !caveats.is_complete() => " Some of its energy is unknown.".into(),
            None => String::new(),
        };
        Table {
            heading: "Beside the previous period".into(),
            titles: TableRow::new([""], ["Jobs".into()].into_iter().chain(titles(figures))),
            rows,
            has_total: false,
            caption: Some(format!(
                "Previous: {}, on the same terms.{doubt}",
                facts::period(terms, previous.period)
            )),
        }
    }

    fn method(&self, figures: Figures) -> Vec<Fact> {
        let (rates, total) = (&self.terms.rates, figures.of(&self.tallied.totals.sum));
        let kwh = total
            .facility_kwh
            .or(total.kwh.map(|kwh| kwh + total.overhead_kwh.unwrap_or(0.0)))
            .filter(|&kwh| kwh > 0.0);
        let described = |rate: &Option<Rate>, amount: Option<f64>, unit: &str| match rate.as_ref()? {
            Rate::Flat(rate) => Some(format!("{rate} {unit}")),
            Rate::Varying { file, .. } => {
                // A project need not know the site's folders.
                let file = Path::new(file).file_name().unwrap_or_default().to_string_lossy();
                let mean = amount.zip(kwh).map(|(amount, kwh)| amount / kwh).map(|mean| {
                    format!(
                        ", on average {} {unit}",
                        grouped(mean, decimals(mean) + usize::from(mean.abs() < 1.0))
                    )
                });
                Some(format!("by the time of use, from {file}{}", mean.unwrap_or_default()))
            }
        };
        let price = Kind::Price.unit(rates.currency.as_deref());
        let pue = |pue| format!("{pue}, for cooling and power supply; cost and CO₂e are of the facility kWh");
        let embodied = "from making the nodes; a job bears them by its time and its part of its nodes' CPUs; they are not in kg CO₂e";
        let energy = match facts::measured(self.summary) {
            Some(_) => {
                "each job's figure in Slurm, which sacct shows; where that is missing or impossible, the nodes' own records"
            }
            None => {
                "each job's figure in Slurm, which sacct shows; without the nodes' records, the meters and their gaps are unknown"
            }
        };
        let terms = [
            ("Price", described(&rates.price, total.cost, &price)),
            (
                "Carbon intensity",
                described(&rates.carbon_intensity, total.co2e_kg.map(|kg| kg * 1000.0), "g CO₂e per kWh"),
            ),
            ("PUE", rates.pue.map(pue)),
            ("Embodied", self.terms.embodied.as_ref().map(|_| embodied.into())),
        ];
        let measuring = [("Energy", energy.to_owned())].into_iter().chain(facts::from_records(
            &self.tallied.totals,
            self.summary,
            grouped,
        ));
        measuring.chain(terms.into_iter().filter_map(|(name, fact)| Some((name, fact?)))).collect()
    }

    /// A project's statement does not show the rest of the cluster.
    fn reconciliation(&self) -> Option<Table> {
        let of = self
            .summary
            .reconciliation
            .as_ref()
            .filter(|_| self.terms.has_all_jobs() && self.owner.is_none())?;
        Some(Table {
            heading: "Reconciliation with the nodes' meters".into(),
            titles: TableRow::new(["Energy"], ["kWh".into(), "Part".into()]),
            rows: facts::reconciliation(of, grouped)
                .into_iter()
                .map(|[name, kwh, part]| TableRow::new([name], [kwh, part]))
                .collect(),
            has_total: true,
            caption: None,
        })
    }
}

fn titles(figures: Figures) -> impl Iterator<Item = String> {
    let cost = figures
        .rates
        .currency
        .as_ref()
        .map_or("Cost".into(), |currency| format!("Cost, {}", printable(currency)));
    figures.shown(["kWh", "Overhead kWh", "Facility kWh", "kg CO₂e", "Embodied kg", &cost].map(String::from))
}

fn cells(figures: Figures, sum: &Sum, total: &Sum) -> impl Iterator<Item = String> + use<> {
    figures
        .columns(sum, total)
        .map(|column| column.map_or("–".into(), |(figure, decimals)| grouped(figure, decimals)))
}

/// The `largest` rows of `by`, the sum of the others, and the `total`. `None` if there is no row.
fn table(heading: String, by: &[By], largest: &Largest, figures: Figures, total: &Sum) -> Option<Table> {
    largest.rows().next()?;
    let (labels, counts_jobs) = (By::labels(by), !by.contains(&By::Job));
    let names = Names::new(largest, labels.len(), |at| at == 0 || is_filled(largest, at));
    let named = names.rows(grouped, |kept, at| indented(kept, &labels, at, "\u{2003}"));
    let rows = Vec::from_iter(named.into_iter().chain([(names.of_total(), total)]).map(|(names, sum)| {
        let jobs = counts_jobs.then(|| grouped(sum.jobs.into(), 0));
        TableRow::new(names, jobs.into_iter().chain(cells(figures, sum, total)))
    }));
    let names = names
        .columns
        .iter()
        .map(|&at| if labels[at] == By::Qos { "QOS".into() } else { capitalised(labels[at].name()) });
    let titles = TableRow::new(names, counts_jobs.then(|| "Jobs".into()).into_iter().chain(titles(figures)));
    Some(Table { heading, titles, rows, has_total: true, caption: None })
}

fn capitalised(text: &str) -> String {
    let mut characters = text.chars();
    characters.next().into_iter().flat_map(char::to_uppercase).chain(characters).collect()
}
