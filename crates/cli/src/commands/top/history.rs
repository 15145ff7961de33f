//! The recent power of everything that `top` draws.

use std::collections::{BTreeMap, VecDeque};

use super::rows::{Kind, Row};

/// More samples than any terminal has columns.
const KEPT: usize = 1024;

/// Whole watts, oldest first. A sample is `None` where the power was unknown.
#[derive(Default)]
pub struct History(BTreeMap<(Kind, String), VecDeque<Option<u64>>>);

impl History {
    /// Adds a sample for each of `rows`, and forgets the rows that are no longer there.
    pub fn record(&mut self, rows: &[Row]) {
        let mut before = std::mem::take(&mut self.0);
        for row in rows {
            // Two commands under `sjoule run` have the same name and the same power, so they get one sample.
            self.0.entry((row.kind, row.name.clone())).or_insert_with_key(|key| {
                let mut samples = before.remove(key).unwrap_or_default();
                samples.drain(..samples.len().saturating_sub(KEPT - 1));
                samples.push_back(row.watts.map(|watts| watts.round() as u64));
                samples
            });
        }
    }

    /// Exactly `count` samples, of which the last is the newest.
    pub fn last(&self, row: &Row, count: usize) -> Vec<Option<u64>> {
        let newest_first = self.0.get(&(row.kind, row.name.clone())).into_iter().flatten().rev().copied();
        let mut samples: Vec<_> = newest_first.chain(std::iter::repeat(None)).take(count).collect();
        samples.reverse();
        samples
    }
}
