//! Keeps the largest rows of a bill, in little memory.

use std::cmp::Reverse;

use super::{BillRow, Sum};

/// The largest rows so far, and the sum of the others. It never holds more than twice its limit.
pub struct Largest {
    limit: usize,
    /// Whether the rows are shown in the order in which they came, and not by size.
    keeps_order: bool,
    rows: Vec<Kept>,
    /// Once there are enough rows, the joules that a new one must exceed.
    floor: Option<Option<u64>>,
    others: Sum,
    other_rows: u64,
}

/// A row that is among the largest.
pub struct Kept {
    /// How many rows came before it.
    number: u64,
    pub labels: Vec<String>,
    /// How many accounts are above the row's own.
    pub depth: usize,
    pub sum: Sum,
}

impl Largest {
    pub fn new(limit: usize, keeps_order: bool) -> Self {
        Self { limit, keeps_order, rows: Vec::new(), floor: None, others: Sum::default(), other_rows: 0 }
    }

    pub fn offer(&mut self, row: &BillRow) {
        if Some(row.sum.joules()) <= self.floor {
            return self.set_aside(row.sum);
        }
        let (number, labels) =
            (self.rows.len() as u64 + self.other_rows, row.labels.iter().map(|&label| label.to_owned()));
        self.rows.push(Kept { number, labels: labels.collect(), depth: row.above.len(), sum: *row.sum });
        if self.rows.len() >= self.limit.saturating_mul(2) {
            self.trim();
        }
    }

    fn set_aside(&mut self, sum: &Sum) {
        self.others += *sum;
        self.other_rows += 1;
    }

    /// Drops the rows beyond the limit, and puts the others in their order.
    pub fn trim(&mut self) {
        self.rows.sort_by_key(|row| (Reverse(row.sum.joules()), row.number));
        if self.rows.len() >= self.limit {
            for row in self.rows.split_off(self.limit) {
                self.set_aside(&row.sum);
            }
            self.floor = self.rows.last().map(|row| row.sum.joules());
        }
        if self.keeps_order {
            self.rows.sort_by_key(|row| row.number);
        }
    }

    pub fn rows(&self) -> impl Iterator<Item = &Kept> {
        self.rows.iter()
    }

    /// How many rows are left out, and their sum.
    pub fn others(&self) -> Option<(u64, &Sum)> {
        (self.other_rows > 0).then_some((self.other_rows, &self.others))
    }
}

#[cfg(test)]
mod tests {

    use super::*;
    use crate::pricing::PricedEnergy;

    #[test]
    fn the_largest_rows_are_kept_and_no_joule_is_lost() {
        let mut largest = Largest::new(3, false);
        for joules in (1..=100).map(|n| n * 37 % 101) {
            let sum = Sum::of_run(None, PricedEnergy { joules, ..PricedEnergy::default() });
            largest.offer(&BillRow { labels: &[""], above: &[], sum: &sum });
            assert!(largest.rows.len() < 6);
        }
        largest.trim();
        let kept: Vec<_> = largest.rows.iter().filter_map(|row| row.sum.joules()).collect();
        assert_eq!((kept, largest.others.joules(), largest.other_rows), (vec![100, 99, 98], Some(4753), 97));
    }
}
