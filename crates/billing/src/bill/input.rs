//! Where a bill's runs come from: saved files, or sacct.

use std::collections::BTreeMap;
use std::path::PathBuf;

use compact_str::CompactString;
use jiff::Timestamp;

use super::{BillTerms, By};
use crate::slurm::sacct::{self, Run};
use crate::time::BillingPeriod;

/// How many jobs one command line names.
const JOBS_AT_ONCE: usize = 5000;

pub enum Input {
    /// sacct is asked. It gives every row of a resized job, and a job that has not ended has run until `now`.
    Sacct { now: Timestamp },
    /// Saved output of sacct. Of a resized job, a file has only the rows of its own period.
    Files(Vec<PathBuf>),
}

impl Input {
    pub fn now(&self) -> Option<Timestamp> {
        match self {
            Self::Sacct { now } => Some(*now),
            Self::Files(_) => None,
        }
    }

    pub fn is_saved(&self) -> bool {
        matches!(self, Self::Files(_))
    }
}

/// Gives the runs of the terms' input to `take`, with the columns for rows of `by`. sacct is asked for `period`.
/// Returns what the user should know about the input.
pub fn read_runs(
    terms: &BillTerms,
    period: BillingPeriod,
    by: &[By],
    take: &mut dyn FnMut(&Run) -> anyhow::Result<()>,
) -> anyhow::Result<Vec<String>> {
    let needs = &terms.needs(by);
    if let Input::Files(files) = &terms.input {
        return files
            .iter()
            .try_fold(Vec::new(), |notes, path| Ok([notes, sacct::of_file(path, needs, take)?].concat()));
    }
    // sacct lists only those rows of a resized job that are in the period. A later row is submitted at its start.
    let may_lack_rows = |row: &Run| {
        row.is_resizing()
            || row.submitted.is_some() && row.submitted == row.start && row.start <= period.since
    };
    let mut held = Rows::new();
    let notes = sacct::of_period(period, terms.prorate, needs, &mut |row| {
        if row.number.is_some() && (may_lack_rows(row) || held.contains_key(&row.id)) {
            held.entry(row.id.clone()).or_default().push(row.clone());
            return Ok(());
        }
        take(row)
    })?;
    let mut all = all_rows(&held)?;
    for (id, listed) in &held {
        let has_start_of = |rows: &[Run], row: &Run| rows.iter().any(|other| other.start == row.start);
        // A job's number may have come round, and a job may have been requeued. Those are other runs.
        let rows = all.remove(id).filter(|rows| listed.iter().all(|row| has_start_of(rows, row)));
        let runs = rows.as_ref().unwrap_or(listed).split_inclusive(|row| !row.is_resizing());
        runs.filter(|run| run.iter().any(|row| has_start_of(listed, row)))
            .flatten()
            .try_for_each(&mut *take)?;
    }
    Ok(notes)
}

/// By the job's ID.
type Rows = BTreeMap<CompactString, Vec<Run>>;

/// Asks sacct for every row of `jobs`. They come in the order of time.
fn all_rows(jobs: &Rows) -> anyhow::Result<Rows> {
    let (numbers, mut all) =
        (Vec::from_iter(jobs.values().filter_map(|rows| Some(rows[0].number?.to_string()))), Rows::new());
    for numbers in numbers.chunks(JOBS_AT_ONCE) {
        let mut found = Rows::new();
        sacct::of_job(&numbers.join(","), &mut |row| {
            if jobs.get(&row.id).is_some_and(|listed| listed[0].cluster == row.cluster) {
                found.entry(row.id.clone()).or_default().push(row.clone());
            }
            Ok(())
        })?;
        all.append(&mut found);
    }
    all.values_mut().for_each(|rows| rows.sort_by_key(|row| (row.start, !row.is_resizing())));
    Ok(all)
}
