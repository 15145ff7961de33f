//! A report for programs and spreadsheets. Rows are written as they come, so none is kept.

use std::io::{self, BufWriter, StdoutLock, Write};

use anyhow::Context;
use serde::Serialize;
use serde_json::{Value, json};
use sjoule_billing::bill::{BillRow, BillSummary, BillTerms, By, Spool, Sum, Tallied};
use sjoule_billing::pricing::{Breakdown, PricedFigures};
use sjoule_billing::rates::Rate;
use sjoule_node::text::spreadsheet_text;

use crate::ui::bill::caveats::{self, Caveats};
use crate::ui::bill::facts::{self, iso};
use crate::ui::bill::figures::{Figures, tidied};
use crate::ui::csv;
use crate::ui::output::WRITE_FAILED;

/// Programs rely on this order. A new column goes last.
const FIGURES: [&str; 13] = [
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
    "partial_joules",
    "overhead_kwh",
    "embodied_co2e_kg",
];
/// In CSV, [`TERMS`] and an account's parent stand after this many figures.
const BEFORE_TERMS: usize = 10;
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
    by: &'a [By],
    labels: Vec<By>,
    figures: Figures<'a>,
    /// Holds the rows of jobs until their overhead is known.
    spool: Option<Spool>,
    /// The cells of [`TERMS`].
    terms_cells: String,
    has_parents: bool,
    has_rows: bool,
}

impl<'a> Export<'a> {
    pub fn new(form: Form, terms: &'a BillTerms, by: &'a [By]) -> anyhow::Result<Self> {
        let time = |time: Option<_>| time.map(|time| iso(time, &terms.zone)).unwrap_or_default();
        let rate = |rate: &Option<Rate>| match rate {
            None => String::new(),
            Some(Rate::Flat(rate)) => rate.to_string(),
            Some(Rate::Varying { file, column, .. }) => csv::text(&format!("{file}:{column}")),
        };
        let cells = [
            time(terms.period.since),
            time(terms.period.until),
            terms.prorate.to_string(),
            rate(&terms.rates.price),
            rate(&terms.rates.carbon_intensity),
            terms.rates.pue.map(|pue| pue.to_string()).unwrap_or_default(),
        ];
        Ok(Self {
            by,
            figures: Figures::plain(&terms.rates),
            spool: (terms.has_overhead && by.contains(&By::Job)).then(Spool::new).transpose()?,
            out: BufWriter::with_capacity(1 << 16, io::stdout().lock()),
            form,
            terms,
            labels: By::labels(by),
            terms_cells: cells.join(","),
            has_parents: terms.has_nested_rows(by),
            has_rows: false,
        })
    }

    pub fn add(&mut self, row: &BillRow) -> anyhow::Result<()> {
        match &mut self.spool {
            Some(spool) => spool.add(row),
            None => self.row(row).context(WRITE_FAILED),
        }
    }

    /// Call it when all runs have been billed, and before the rows that sum them are added.
    pub fn settle(&mut self, summary: &BillSummary) -> anyhow::Result<()> {
        self.figures = Figures::of_bill(self.terms, summary);
        self.spool.take().map_or(Ok(()), |spool| spool.replay(&mut |row| self.add(row)))
    }

    fn row(&mut self, row: &BillRow) -> io::Result<()> {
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
                for (index, figure) in self.figures(row.sum).into_iter().enumerate() {
                    if index == BEFORE_TERMS {
                        self.out.write_all(self.terms_cells.as_bytes())?;
                        if self.has_parents {
                            write!(self.out, ",\"{}\"", spreadsheet_text(parent.map_or("", String::as_str)))?;
                        }
                        self.out.write_all(b",")?;
                    }
                    if !matches!(figure, Figure::Whole(None) | Figure::Real(None)) {
                        serde_json::to_writer(&mut self.out, &figure)?;
                    }
                    self.out.write_all(if index + 1 < FIGURES.len() { b"," } else { b"\n" })?;
                }
                Ok(())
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
    pub fn finish(mut self, tallied: &Tallied, caveats: &Caveats) -> io::Result<()> {
        if !self.has_rows {
            self.begin()?;
        }
        if self.form == Form::Json {
            self.out.write_all(b"\n  ],\n  \"total\": {")?;
            self.members(&tallied.totals.sum)?;
            for (name, value) in closing_members(tallied, caveats) {
                self.out.write_all(b",\n  ")?;
                self.member(name, &value, "")?;
            }
            self.out.write_all(b"\n}\n")?;
        }
        self.out.flush()
    }

    fn begin(&mut self) -> io::Result<()> {
        match self.form {
            Form::Csv => {
                let labels: Vec<_> = self.labels.iter().map(|label| label.name()).collect();
                let parent = if self.has_parents { ",parent" } else { "" };
                let [before, after] =
                    [&FIGURES[..BEFORE_TERMS], &FIGURES[BEFORE_TERMS..]].map(|names| names.join(","));
                writeln!(self.out, "{},{before},{TERMS}{parent},{after}", labels.join(","))
            }
            Form::Json => {
                let by: Vec<_> = self.by.iter().copied().map(By::name).collect();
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
        let PricedFigures { kwh, overhead_kwh, facility_kwh, co2e_kg, embodied_co2e_kg, cost } =
            self.figures.of(sum);
        let (real, count) =
            (|figure| Figure::Real(tidied(figure)), |count: u32| Figure::Whole(Some(count.into())));
        let part = |joules: fn(Breakdown) -> f64| {
            Figure::Whole(sum.amounts.breakdown.map(|parts| joules(parts).round() as u64))
        };
        [
            count(sum.jobs),
            Figure::Whole(sum.joules()),
            real(kwh),
            real(co2e_kg),
            real(cost),
            count(sum.missing),
            count(sum.impossible),
            real(facility_kwh),
            part(|parts| parts.estimated_joules),
            part(|parts| parts.idle_gpu_joules),
            part(|parts| parts.partial_joules),
            real(overhead_kwh),
            real(embodied_co2e_kg),
        ]
    }
}

fn closing_members(tallied: &Tallied, caveats: &Caveats) -> [(&'static str, Value); 8] {
    let Caveats { terms, summary, .. } = caveats;
    let reconciliation = summary.reconciliation.as_ref().map(|reconciliation| {
        let mut value = json!(reconciliation);
        value["since"] = iso(reconciliation.span.start, &terms.zone).into();
        value["until"] = iso(reconciliation.span.end, &terms.zone).into();
        value
    });
    let idle_gpus = tallied.idle_gpus.iter().map(|(owner, sum)| {
        let mut value = json!(Figures::plain(&terms.rates).amounts(sum));
        value[tallied.gpu_owner().name()] = owner.as_str().into();
        value
    });
    let gaps = summary.records.iter().flat_map(|records| &records.gaps).map(|(node, gaps)| {
        json!({ "node": node, "seconds": gaps.length.as_secs(), "days": Vec::from_iter(caveats::days(gaps)) })
    });
    [
        ("period", facts::period_json(terms)),
        ("rates", json!(terms.rates)),
        ("method", facts::method_json(summary)),
        ("reconciliation", json!(reconciliation)),
        ("idle_gpus", idle_gpus.collect()),
        ("missing_records", gaps.collect()),
        ("complete", caveats.is_complete().into()),
        ("warnings", json!(caveats.warnings())),
    ]
}
