//! The names in the rows of a table: those of the largest, the others, and the total.

use sjoule_billing::bill::{By, Kept, Largest, Sum};
use sjoule_node::text::counted;

use super::figures::Digits;

/// The places of the labels that a table shows, out of those of its `largest` rows.
pub struct Names<'a> {
    largest: &'a Largest,
    pub columns: Vec<usize>,
}

impl<'a> Names<'a> {
    /// Shows those of `count` labels for which `is_shown` holds.
    pub fn new(largest: &'a Largest, count: usize, is_shown: impl Fn(usize) -> bool) -> Self {
        Self { largest, columns: (0..count).filter(|&at| is_shown(at)).collect() }
    }

    /// The names and the sum of each row, and then of the others. `name` writes a row's label in one place.
    pub fn rows(&self, digits: Digits, name: impl Fn(&Kept, usize) -> String) -> Vec<(Vec<String>, &'a Sum)> {
        let named =
            self.largest.rows().map(|row| (self.columns.iter().map(|&at| name(row, at)).collect(), &row.sum));
        let others = self
            .largest
            .others()
            .map(|(count, sum)| (self.only(counted(digits(count as f64, 0), "other")), sum));
        named.chain(others).collect()
    }

    pub fn of_total(&self) -> Vec<String> {
        self.only("Total".into())
    }

    fn only(&self, first: String) -> Vec<String> {
        let mut names = vec![first];
        names.resize(self.columns.len(), String::new());
        names
    }
}

/// Whether any row has a label in place `at`.
pub fn is_filled(largest: &Largest, at: usize) -> bool {
    largest.rows().any(|row| !row.labels[at].is_empty())
}

/// The row's label in place `at`. An account is moved right by `indent` for each account above it.
pub fn indented(row: &Kept, labels: &[By], at: usize, indent: &str) -> String {
    indent.repeat(if labels[at] == By::Account { row.depth } else { 0 }) + &row.labels[at]
}
