//! The columns of figures that a bill has, and how their numbers are written.

use comfy_table::Cell;
use serde::Serialize;
use sjoule_billing::bill::{BillSummary, BillTerms, Sum};
use sjoule_billing::pricing::{Overhead, PricedFigures};
use sjoule_billing::rates::Rates;

use crate::ui::output::known;

const TITLES: [&str; 6] = [">kWh", ">OVERHEAD kWh", ">FACILITY kWh", ">kg CO2e", ">EMBODIED kg", ">COST"];

#[derive(Clone, Copy)]
pub struct Figures<'a> {
    pub rates: &'a Rates,
    overhead: Option<Overhead>,
    /// For each of [`PricedFigures`], whether it has a column.
    is_shown: [bool; 6],
}

impl<'a> Figures<'a> {
    /// Energy by itself, with no overhead and no embodied emissions.
    pub fn plain(rates: &'a Rates) -> Self {
        let is_shown = [
            true,
            false,
            rates.pue.is_some(),
            rates.carbon_intensity.is_some(),
            false,
            rates.price.is_some(),
        ];
        Self { rates, overhead: None, is_shown }
    }

    pub fn of_bill(terms: &'a BillTerms, summary: &BillSummary) -> Self {
        let [kwh, _, facility, co2e, _, cost] = Self::plain(&terms.rates).is_shown;
        let is_shown = [kwh, terms.has_overhead, facility, co2e, terms.embodied.is_some(), cost];
        Self { rates: &terms.rates, overhead: summary.overhead, is_shown }
    }

    pub fn of(&self, sum: &Sum) -> PricedFigures {
        let figures = sum.figures(self.rates, self.overhead);
        // An overhead that was asked for, and is unknown, is missing from the figures that include it.
        let lacks_overhead = self.is_shown[1] && self.overhead.is_none();
        if lacks_overhead {
            PricedFigures { facility_kwh: None, co2e_kg: None, cost: None, ..figures }
        } else {
            figures
        }
    }

    /// Takes one item for each of [`PricedFigures`], and keeps those that have a column.
    pub fn shown<T>(&self, items: [T; 6]) -> impl Iterator<Item = T> + use<T> {
        items.into_iter().zip(self.is_shown).filter_map(|(item, is_shown)| is_shown.then_some(item))
    }

    /// Each figure of `sum` that has a column.
    pub fn values(&self, sum: &Sum) -> impl Iterator<Item = Option<f64>> + use<> {
        let PricedFigures { kwh, overhead_kwh, facility_kwh, co2e_kg, embodied_co2e_kg, cost } = self.of(sum);
        self.shown([kwh, overhead_kwh, facility_kwh, co2e_kg, embodied_co2e_kg, cost])
    }

    /// The same, each with the number of decimals that its `total` needs.
    pub fn columns(&self, sum: &Sum, total: &Sum) -> impl Iterator<Item = Option<(f64, usize)>> + use<> {
        self.values(sum)
            .zip(self.values(total))
            .map(|(figure, total)| Some((figure?, decimals(total.unwrap_or(0.0)))))
    }

    /// For a table in the terminal.
    pub fn titles<'t>(&self) -> impl Iterator<Item = &'t str> + use<'t> {
        self.shown(TITLES)
    }

    pub fn cells(&self, sum: &Sum, total: &Sum) -> Vec<Cell> {
        self.columns(sum, total)
            .map(|column| known(column.map(|(figure, decimals)| format!("{figure:.decimals$}"))))
            .collect()
    }

    /// For JSON.
    pub fn amounts(&self, sum: &Sum) -> Amounts {
        let PricedFigures { kwh, facility_kwh, co2e_kg, cost, .. } = self.of(sum);
        let [kwh, facility_kwh, co2e_kg, cost] = [kwh, facility_kwh, co2e_kg, cost].map(tidied);
        Amounts { joules: sum.joules(), kwh, facility_kwh, co2e_kg, cost }
    }
}

#[derive(Default, Serialize)]
pub struct Amounts {
    pub joules: Option<u64>,
    pub kwh: Option<f64>,
    pub facility_kwh: Option<f64>,
    pub co2e_kg: Option<f64>,
    pub cost: Option<f64>,
}

/// Nine decimals keep a single joule, and drop the noise of binary fractions. Adding 0 turns -0 into 0.
pub fn tidied(figure: Option<f64>) -> Option<f64> {
    figure.map(|figure| (figure * 1e9).round() / 1e9 + 0.0)
}

/// Enough for three digits of `total`, and at least the two of money.
pub fn decimals(total: f64) -> usize {
    if total == 0.0 { 2 } else { (2.0 - total.abs().log10().floor()).clamp(2.0, 7.0) as usize }
}

/// "12 345.67", with a narrow space, which means the same in every country.
pub fn grouped(figure: f64, decimals: usize) -> String {
    let mut text = format!("{:.decimals$}", figure.abs());
    let whole = text.find('.').unwrap_or(text.len());
    (1..whole).rev().skip(2).step_by(3).for_each(|at| text.insert(at, '\u{202f}'));
    if figure < 0.0 { format!("−{text}") } else { text }
}

/// How a page writes its numbers: with [`grouped`] or with [`ungrouped`].
pub type Digits = fn(f64, usize) -> String;

/// For a terminal, from which numbers are copied.
pub fn ungrouped(figure: f64, decimals: usize) -> String {
    format!("{figure:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thousands_stand_apart() {
        let shown = [(999.0, 0), (1000.0, 0), (-1_234_567.891, 2)]
            .map(|(figure, decimals)| grouped(figure, decimals));
        assert_eq!(shown.map(|text| text.replace('\u{202f}', " ")), ["999", "1 000", "−1 234 567.89"]);
    }
}
