//! Sums the phases of a job's entries on one node.

use std::ops::Range;
use std::time::Duration;

use compact_str::CompactString;
use jiff::Timestamp;
use sjoule_energy::accounts::phases::{OTHER, START};
use sjoule_node::records::{JobEntry, PhaseEntry};

/// More than a node allows a job, so that a damaged file cannot fill the memory.
const MOST_NAMES: usize = 255;

#[derive(Clone, Debug, Default)]
pub struct RecordedPhases {
    /// The sum of each phase, without its starts. The time before the first mark is left out: that is what they leave
    /// of the job, also in entries that list no phase.
    pub sums: Vec<PhaseEntry>,
    /// In the order of time.
    pub marks: Vec<(Timestamp, CompactString)>,
    /// Beyond this many marks, the time up to the last one counts as [`OTHER`].
    most_marks: usize,
}

impl RecordedPhases {
    pub fn new(most_marks: usize) -> Self {
        Self { most_marks: most_marks.max(2), ..Self::default() }
    }

    /// Adds the entry's phases, and its marks within `time`.
    pub fn add(&mut self, entry: &JobEntry, time: &Range<Timestamp>) {
        let mut marks = Vec::new();
        for phase in entry.phases.iter().filter(|phase| phase.name != START) {
            let is_listed =
                self.sums.len() < MOST_NAMES || self.sums.iter().any(|sum| sum.name == phase.name);
            let name = if is_listed { &phase.name } else { OTHER };
            let place = self.sums.iter().position(|sum| sum.name == name).unwrap_or_else(|| {
                self.sums.push(PhaseEntry { name: name.into(), ..PhaseEntry::default() });
                self.sums.len() - 1
            });
            combine(&mut self.sums[place], phase, 1);
            let after = |&seconds: &f64| {
                entry.start.checked_add(Duration::from_secs_f64(seconds)).unwrap_or(entry.end)
            };
            marks.extend(phase.starts.iter().map(|seconds| (after(seconds), name)));
        }
        marks.sort_by_key(|&(at, _)| at);
        let first = marks.partition_point(|&(at, _)| at <= time.start).saturating_sub(1);
        marks[first..].iter().for_each(|&(at, name)| self.add_mark(at.min(time.end).max(time.start), name));
    }

    fn add_mark(&mut self, at: Timestamp, name: &str) {
        let last = self.marks.last();
        if last.is_some_and(|(_, last)| last == name) {
            return;
        }
        // The node's clock may have been set back.
        let at = last.map_or(at, |&(last, _)| at.max(last));
        if self.marks.len() >= self.most_marks {
            self.marks.pop();
            self.marks.last_mut().into_iter().for_each(|(_, name)| *name = OTHER.into());
        }
        self.marks.push((at, name.into()));
    }

    /// Subtracts these sums from a live entry, which has all phases since the job began.
    pub(super) fn deduct_from(&self, entry: &mut JobEntry) {
        for live in &mut entry.phases {
            if let Some(recorded) = self.sums.iter().find(|sum| sum.name == live.name) {
                combine(live, recorded, -1);
            }
        }
    }
}

/// Adds `more` to `sum` if `sign` is 1, and takes it off if it is -1.
fn combine(sum: &mut PhaseEntry, more: &PhaseEntry, sign: i8) {
    let whole = |sum: u64, more| if sign > 0 { sum.saturating_add(more) } else { sum.saturating_sub(more) };
    let real = |sum: f64, more: f64| (sum + more * f64::from(sign)).max(0.0);
    sum.seconds = real(sum.seconds, more.seconds);
    sum.joules = sum.joules.saturating_add(more.joules.saturating_mul(sign.into()));
    for (sum, more) in [(&mut sum.cpu, more.cpu), (&mut sum.memory, more.memory), (&mut sum.gpu, more.gpu)] {
        *sum = more.map(|more| whole(sum.unwrap_or(0), more)).or(*sum);
    }
    sum.idle_seconds.resize(sum.idle_seconds.len().max(more.idle_seconds.len()), 0.0);
    sum.idle_seconds.iter_mut().zip(&more.idle_seconds).for_each(|(sum, &more)| *sum = real(*sum, more));
    sum.idle_joules.resize(sum.idle_joules.len().max(more.idle_joules.len()), 0);
    sum.idle_joules.iter_mut().zip(&more.idle_joules).for_each(|(sum, &more)| *sum = whole(*sum, more));
}
