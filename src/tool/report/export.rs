//! A report for programs and spreadsheets. Rows are written as they come, so none is kept.

use std::borrow::Cow;
use std::io::{self, BufWriter, StdoutLock, Write};

use serde::Serialize;

use super::tally::Sum;
use super::{By, Rates};
use crate::tool::output::printable;

const FIGURES: [&str; 7] = ["jobs", "joules", "kwh", "co2e_kg", "cost", "missing_jobs", "impossible_jobs"];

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

pub struct Export {
    out: BufWriter<StdoutLock<'static>>,
    form: Form,
    by: By,
    rates: Rates,
    has_rows: bool,
}

impl Export {
    pub fn new(form: Form, by: By, rates: Rates) -> Self {
        Self { out: BufWriter::with_capacity(1 << 16, io::stdout().lock()), form, by, rates, has_rows: false }
    }

    /// `labels` are the values of the columns that `By::labels` names.
    pub fn row(&mut self, labels: &[impl AsRef<str>], sum: &Sum) -> io::Result<()> {
        let is_first = !std::mem::replace(&mut self.has_rows, true);
        if is_first {
            self.begin()?;
        }
        match self.form {
            Form::Csv => {
                for label in labels {
                    write!(self.out, "\"{}\",", spreadsheet_text(label.as_ref()))?;
                }
                for (index, figure) in self.figures(sum).iter().enumerate() {
                    if !matches!(figure, Figure::Whole(None) | Figure::Real(None)) {
                        serde_json::to_writer(&mut self.out, figure)?;
                    }
                    self.out.write_all(if index + 1 < FIGURES.len() { b"," } else { b"\n" })?;
                }
                Ok(())
            }
            Form::Json => {
                self.out.write_all(if is_first { b"\n    {" } else { b",\n    {" })?;
                for (name, label) in self.by.labels().iter().zip(labels) {
                    self.member(name, &label.as_ref(), ", ")?;
                }
                self.members(sum)
            }
        }
    }

    /// CSV gets no row of totals, which a spreadsheet would add to its own sum.
    pub fn finish(mut self, total: &Sum) -> io::Result<()> {
        if !self.has_rows {
            self.begin()?;
        }
        if self.form == Form::Json {
            self.out.write_all(b"\n  ],\n  \"total\": {")?;
            self.members(total)?;
            self.out.write_all(b"\n}\n")?;
        }
        self.out.flush()
    }

    fn begin(&mut self) -> io::Result<()> {
        match self.form {
            Form::Csv => writeln!(self.out, "{},{}", self.by.labels().join(","), FIGURES.join(",")),
            Form::Json => write!(self.out, "{{\n  \"by\": \"{}\",\n  \"rows\": [", self.by.labels()[0]),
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
        // Nine decimals keep a single joule, and drop the noise of binary fractions.
        let [kwh, co2e, cost] = self
            .rates
            .apply(sum)
            .map(|amount| Figure::Real(amount.map(|amount| (amount * 1e9).round() / 1e9)));
        let whole = |count| Figure::Whole(Some(count));
        [
            whole(sum.jobs),
            Figure::Whole(sum.joules()),
            kwh,
            co2e,
            cost,
            whole(sum.missing),
            whole(sum.impossible),
        ]
    }
}

/// The inside of a quoted cell, in which no spreadsheet finds a formula: an apostrophe goes before
/// whatever starts one. Spreadsheets that cut at semicolons start a cell there too.
fn spreadsheet_text(text: &str) -> Cow<'_, str> {
    const FORMULA: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];
    let text = printable(text);
    if !text.contains(['"', ';']) && !text.trim_start().starts_with(FORMULA) {
        return text;
    }
    let parts = text.split(';').map(|part| {
        let is_formula =
            part.trim_start_matches(|c: char| c == '"' || c.is_whitespace()).starts_with(FORMULA);
        format!("{}{}", if is_formula { "'" } else { "" }, part.replace('"', "\"\""))
    });
    Cow::Owned(parts.collect::<Vec<_>>().join(";"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spreadsheet_finds_no_formula_in_a_name() {
        for (name, cell) in [
            ("=1+1", "'=1+1"),
            (" @SUM(A1)", "' @SUM(A1)"),
            ("\t=1", r"\t=1"),
            ("a;-2", "a;'-2"),
            ("say \"a-b\"", "say \"\"a-b\"\""),
        ] {
            assert_eq!(spreadsheet_text(name), cell);
        }
    }
}
