//! A report for people: the largest rows, with bars.

use std::cmp::Reverse;

use comfy_table::{Attribute, Color};

use super::tally::Sum;
use super::{By, Rates};
use crate::tool::output::{self, cell, counted, known, shortened};

const BAR_CELLS: usize = 12;
const LONGEST_NAME: usize = 20;

/// The largest rows so far, and the sum of the others. It never holds more than twice its limit.
pub struct Largest {
    limit: usize,
    rows: Vec<(Vec<String>, Sum)>,
    /// The joules that a row must beat, once there are enough rows.
    floor: Option<Option<u64>>,
    others: Sum,
    other_rows: u64,
}

impl Largest {
    pub fn new(limit: usize) -> Self {
        Self { limit, rows: Vec::new(), floor: None, others: Sum::default(), other_rows: 0 }
    }

    pub fn offer(&mut self, labels: &[impl AsRef<str>], sum: &Sum) {
        if Some(sum.joules()) <= self.floor {
            return self.set_aside(sum);
        }
        self.rows.push((labels.iter().map(|label| label.as_ref().to_owned()).collect(), *sum));
        if self.rows.len() >= self.limit.saturating_mul(2) {
            self.trim();
        }
    }

    fn set_aside(&mut self, sum: &Sum) {
        self.others.add(*sum);
        self.other_rows += 1;
    }

    fn trim(&mut self) {
        self.rows.sort_by_key(|(_, sum)| Reverse(sum.joules()));
        if self.rows.len() >= self.limit {
            for (_, sum) in self.rows.split_off(self.limit) {
                self.set_aside(&sum);
            }
            self.floor = self.rows.last().map(|(_, sum)| sum.joules());
        }
    }

    pub fn render(mut self, by: By, rates: Rates, total: &Sum) -> String {
        self.trim();
        let labels: &[&str] = match by {
            By::Job => &["JOB", "NAME", "USER"],
            By::User => &["USER", ">JOBS"],
            By::Account => &["ACCOUNT", ">JOBS"],
        };
        let amounts =
            [(">kWh", true), (">kg CO2e", rates.grams_per_kwh.is_some()), (">COST", rates.price.is_some())];
        let shown: Vec<usize> = (0..amounts.len()).filter(|&index| amounts[index].1).collect();
        let titles: Vec<&str> =
            labels.iter().copied().chain(shown.iter().map(|&index| amounts[index].0)).chain([""]).collect();

        let decimals = rates.apply(total).map(|total| decimals(total.unwrap_or(0.0)));
        let row = |names: &[String], sum: &Sum| {
            let name = |index: usize| names.get(index).map_or("", String::as_str);
            let mut cells = vec![cell(name(0))];
            match by {
                By::Job => {
                    cells.extend([cell(shortened(&output::printable(name(1)), LONGEST_NAME)), cell(name(2))])
                }
                By::User | By::Account => cells.push(cell(sum.jobs)),
            }
            let amounts = rates.apply(sum);
            cells.extend(
                shown.iter().map(|&at| known(amounts[at].map(|amount| format!("{amount:.*}", decimals[at])))),
            );
            cells
        };
        let most = self.rows.first().and_then(|(_, sum)| sum.joules()).unwrap_or(1);
        let mut rows = Vec::new();
        for (names, sum) in &self.rows {
            let remark = match sum.joules() {
                Some(joules) => cell(bar(joules as f64 / most as f64)).fg(Color::Cyan),
                None if sum.impossible > 0 => cell("impossible"),
                None => cell("no energy"),
            };
            rows.push([row(names, sum), vec![remark]].concat());
        }
        if self.other_rows > 0 {
            rows.push(row(&[counted(self.other_rows, "other")], &self.others));
        }
        rows.push(
            row(&["Total".to_owned()], total)
                .into_iter()
                .map(|cell| cell.add_attribute(Attribute::Bold))
                .collect(),
        );
        output::table(&titles, rows)
    }
}

/// Enough for three digits of `total`, and at least the two of money.
fn decimals(total: f64) -> usize {
    if total > 0.0 { (2.0 - total.log10().floor()).clamp(2.0, 7.0) as usize } else { 2 }
}

/// A bar for a `fraction` from 0 to 1, in eighths of a cell.
fn bar(fraction: f64) -> String {
    let eighths = ((fraction * (BAR_CELLS * 8) as f64).round() as usize).max(1);
    "█".repeat(eighths / 8) + ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"][eighths % 8]
}

#[cfg(test)]
mod tests {
    use super::super::tally::Energy;
    use super::*;

    #[test]
    fn the_largest_rows_are_kept_and_no_joule_is_lost() {
        let mut largest = Largest::new(3);
        for joules in (1..=100).map(|n| n * 37 % 101) {
            largest.offer(&[""], &Sum::of(Energy::Joules(joules)));
            assert!(largest.rows.len() < 6);
        }
        largest.trim();
        let kept: Vec<_> = largest.rows.iter().filter_map(|(_, sum)| sum.joules()).collect();
        assert_eq!((kept, largest.others.joules(), largest.other_rows), (vec![100, 99, 98], Some(4753), 97));
    }
}
