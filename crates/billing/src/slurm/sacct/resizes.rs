//! Joins the rows of a job that changed its size.
//!
//! Slurm then ends the job's row as RESIZING, and opens another. The last row has the whole job's energy, but the
//! steps stay under the first. The rows may come from different files, and more than once.

use std::borrow::Cow;
use std::collections::BTreeMap;

use compact_str::CompactString;

use super::Run;

#[derive(Default)]
pub struct Resizes {
    /// By cluster and ID.
    earlier: BTreeMap<[CompactString; 2], Earlier>,
}

#[derive(Default)]
struct Earlier {
    /// In the order of time.
    rows: Vec<Run>,
    /// Whether the job's present row has come, while it still ran.
    is_joined: bool,
}

impl Resizes {
    /// The run that ends with `row`. `None` if a later row is still to come.
    pub fn join<'a>(&mut self, row: &'a Run) -> Option<Cow<'a, Run>> {
        if self.earlier.is_empty() && !row.is_resizing() || !row.has_id() {
            return (!row.is_resizing()).then_some(Cow::Borrowed(row));
        }
        let key = [row.cluster.clone(), row.id.clone()];
        if row.is_resizing() {
            let rows = &mut self.earlier.entry(key).or_default().rows;
            match rows.binary_search_by_key(&(row.start, row.end), |known| (known.start, known.end)) {
                // It came before, when its steps may not have ended.
                Ok(place) => rows[place] = row.clone(),
                Err(place) => rows.insert(place, row.clone()),
            }
            return None;
        }
        let Some(earlier) = self.earlier.get_mut(&key).filter(|earlier| earlier.rows[0].start <= row.start)
        else {
            return Some(Cow::Borrowed(row));
        };
        let (mut run, first) = (row.clone(), &earlier.rows[0]);
        run.joules = run.joules.filter(|&joules| joules > 0).or(first.joules);
        run.steps.extend_from_slice(&first.steps);
        run.step_rows.splice(..0, earlier.rows.iter().flat_map(|row| &row.step_rows).cloned());
        run.resized_rows = earlier.rows.iter().chain([row]).cloned().collect();
        earlier.is_joined = true;
        if row.is_running != Some(true) {
            self.earlier.remove(&key);
        }
        Some(Cow::Owned(run))
    }

    /// Each job whose last row has not come after its others, as a run that has not ended and has no energy.
    pub fn unfinished(self) -> impl Iterator<Item = Run> {
        let open = self.earlier.into_values().filter(|earlier| !earlier.is_joined);
        open.filter_map(|Earlier { rows, .. }| {
            let last = rows.last()?.clone();
            Some(Run { joules: None, steps: Vec::new(), is_running: Some(true), resized_rows: rows, ..last })
        })
    }
}
