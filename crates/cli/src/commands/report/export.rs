//! A report for programs and spreadsheets. Rows are written as they come, so none is kept.

use std::io::{self, BufWriter, StdoutLock, Write};

use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};
use sjoule_billing::bill::{BillRow, BillSummary, BillTerms, By, Label, Sum};
use sjoule_billing::pricing::PricedFigures;
use sjoule_billing::rates::Rate;
use sjoule_node::text::spreadsheet_text;

use super::wording;

/// Programs rely on this order. A new column goes after all others, also after [`TERMS`].
const FIGURES: [&str; 10] = [
    "jobs",
    "joules",
    "kwh",
    "co2e_kg",
    "cost",
    "missing_jobs",
    "impossible_jobs",
    "facility_kwh",
    "estimated_joules",
    "idle_gpu_joules",
];
/// CSV has no other place for the report's terms, so every row repeats them.
const TERMS: &str = "since,until,prorated,price,carbon_intensity,pue";

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Csv,
    Json,
}

/// A number that may be unknown.
#[derive(Serialize)]
#[serde(untagged)]
enum Figure {
    Whole(Option<u64>),
    Real(Option<f64>),
}

pub struct Export<'a> {
    out: BufWriter<StdoutLock<'static>>,
    form: Form,
    terms: &'a BillTerms,
    labels: Vec<Label>,
    /// The cells of [`TERMS`].
    terms_cells: String,
    has_parents: bool,
    has_rows: bool,
}

impl<'a> Export<'a> {
    pub fn new(form: Form, terms: &'a BillTerms) -> Self {
        let time = |time: Option<_>| time.map(|time| iso(terms, time)).unwrap_or_default();
        let rate = |rate: &Option<Rate>| match rate {
            None => String::new(),
            Some(Rate::Flat(rate)) => rate.to_string(),
            Some(Rate::Varying { file, column, .. }) => {
                format!("\"{}\"", spreadsheet_text(&format!("{file}:{column}")))
            }
        };
        let cells = [
            time(terms.period.since),
            time(terms.period.until),
            terms.prorate.to_string(),
            rate(&terms.rates.price),
            rate(&terms.rates.carbon_intensity),
            terms.rates.pue.map(|pue| pue.to_string()).unwrap_or_default(),
        ];
        Self {
            out: BufWriter::with_capacity(1 << 16, io::stdout().lock()),
            form,
            terms,
            labels: Label::all(&terms.by),
            terms_cells: cells.join(","),
            has_parents: terms.has_nested_rows(),
            has_rows: false,
        }
    }

    pub fn row(&mut self, row: &BillRow) -> io::Result<()> {
        let is_first = !std::mem::replace(&mut self.has_rows, true);
        if is_first {
            self.begin()?;
        }
        let parent = row.above.last();
        match self.form {
            Form::Csv => {
                for label in row.labels {
                    for part in ["\"", &spreadsheet_text(label), "\","] {
                        self.out.write_all(part.as_bytes())?;
                    }
                }
                for figure in self.figures(row.sum) {
                    if !matches!(figure, Figure::Whole(None) | Figure::Real(None)) {
                        serde_json::to_writer(&mut self.out, &figure)?;
                    }
                    self.out.write_all(b",")?;
                }
                self.out.write_all(self.terms_cells.as_bytes())?;
                if self.has_parents {
                    write!(self.out, ",\"{}\"", spreadsheet_text(parent.map_or("", String::as_str)))?;
                }
                self.out.write_all(b"\n")
            }
            Form::Json => {
                self.out.write_all(if is_first { b"\n    {" } else { b",\n    {" })?;
                for (at, label) in row.labels.iter().enumerate() {
                    self.member(self.labels[at].name(), label, ", ")?;
                }
                if self.has_parents {
                    self.member("parent", &parent, ", ")?;
                }
                self.members(row.sum)
            }
        }
    }

    /// CSV gets no row of totals, which a spreadsheet would add to its own sum.
    pub fn finish(mut self, summary: &BillSummary) -> io::Result<()> {
        if !self.has_rows {
            self.begin()?;
        }
        if self.form == Form::Json {
            self.out.write_all(b"\n  ],\n  \"total\": {")?;
            self.members(&summary.total)?;
            for (name, value) in self.closing_members(summary) {
                self.out.write_all(b",\n  ")?;
                self.member(name, &value, "")?;
            }
            self.out.write_all(b"\n}\n")?;
        }
        self.out.flush()
    }

    fn closing_members(&self, summary: &BillSummary) -> [(&'static str, Value); 5] {
        let terms = self.terms;
        let [since, until] =
            [terms.period.since, terms.period.until].map(|time| time.map(|time| iso(terms, time)));
        let reconciliation = summary.reconciliation.as_ref().map(|reconciliation| {
            let mut value = json!(reconciliation);
            value["since"] = iso(terms, reconciliation.span.start).into();
            value["until"] = iso(terms, reconciliation.span.end).into();
            value
        });
        let idle_gpus = summary.idle_gpus.iter().map(|(owner, amounts)| {
            let [kwh, _, co2e_kg, cost] = tidied(amounts.figures(&terms.rates));
            json!({ terms.gpu_owner().name(): owner, "joules": amounts.joules, "kwh": kwh, "co2e_kg": co2e_kg, "cost": cost })
        });
        [
            ("period", json!({ "since": since, "until": until, "prorated": terms.prorate })),
            ("rates", json!(terms.rates)),
            ("reconciliation", json!(reconciliation)),
            ("idle_gpus", idle_gpus.collect()),
            ("warnings", json!(wording::warnings(summary))),
        ]
    }

    fn begin(&mut self) -> io::Result<()> {
        match self.form {
            Form::Csv => {
                let labels: Vec<_> = self.labels.iter().map(|label| label.name()).collect();
                let parent = if self.has_parents { ",parent" } else { "" };
                writeln!(self.out, "{},{},{TERMS}{parent}", labels.join(","), FIGURES.join(","))
            }
            Form::Json => {
                let by: Vec<_> = self.terms.by.iter().copied().map(By::name).collect();
                write!(self.out, "{{\n  \"by\": \"{}\",\n  \"rows\": [", by.join(","))
            }
        }
    }

    fn members(&mut self, sum: &Sum) -> io::Result<()> {
        for (index, (name, figure)) in FIGURES.iter().zip(self.figures(sum)).enumerate() {
            self.member(name, &figure, if index + 1 < FIGURES.len() { ", " } else { "}" })?;
        }
        Ok(())
    }

    fn member(&mut self, name: &str, value: &impl Serialize, after: &str) -> io::Result<()> {
        for part in ["\"", name, "\": "] {
            self.out.write_all(part.as_bytes())?;
        }
        serde_json::to_writer(&mut self.out, value)?;
        self.out.write_all(after.as_bytes())
    }

    fn figures(&self, sum: &Sum) -> [Figure; FIGURES.len()] {
        let [kwh, facility_kwh, co2e, cost] = tidied(sum.figures(&self.terms.rates)).map(Figure::Real);
        let count = |count: u32| Figure::Whole(Some(count.into()));
        let breakdown = sum.amounts.breakdown;
        [
            count(sum.jobs),
            Figure::Whole(sum.joules()),
            kwh,
            co2e,
            cost,
            count(sum.missing),
            count(sum.impossible),
            facility_kwh,
            Figure::Whole(breakdown.map(|breakdown| breakdown.estimated_joules.round() as u64)),
            Figure::Whole(breakdown.map(|breakdown| breakdown.idle_gpu_joules.round() as u64)),
        ]
    }
}

/// Nine decimals keep a single joule, and drop the noise of binary fractions. Adding 0 turns -0 into 0.
fn tidied(PricedFigures { kwh, facility_kwh, co2e_kg, cost }: PricedFigures) -> [Option<f64>; 4] {
    [kwh, facility_kwh, co2e_kg, cost].map(|figure| figure.map(|figure| (figure * 1e9).round() / 1e9 + 0.0))
}

/// "2025-06-01T00:00:00+02:00".
fn iso(terms: &BillTerms, time: Timestamp) -> String {
    time.display_with_offset(terms.zone.to_offset(time)).to_string()
}
