//! The sum of a job's entries, with its components, GPUs and timeline.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use jiff::Timestamp;
use sjoule_energy::UsualLimit;
use sjoule_node::records::{Components, GpuEntry, JobEntry, from_unix_millis};

use super::TimeSet;
use super::phases::RecordedPhases;
use crate::pricing::{idle_joules, power};
use crate::time::TimeRange;

/// No entry adds more intervals than this to a timeline, whatever its times claim.
const MOST_INTERVALS: usize = 100_000;

#[derive(Clone, Debug, Default)]
pub struct JobTotals {
    pub joules: u64,
    pub estimated_joules: u64,
    pub components: Components,
    /// In the order in which they were first seen.
    pub gpus: Vec<GpuEntry>,
    /// For each of those, what its `power_limit_watts` rests on.
    limits: Vec<UsualLimit>,
    /// The highest of any one entry.
    pub peak_watts: u64,
    /// [`Self::merge`] leaves out these two.
    pub(crate) phases: RecordedPhases,
    /// Whether the job was charged its share of the node, and not all of it.
    pub(crate) is_shared: bool,
    /// The time that the entries cover.
    pub(crate) time: TimeSet,
    /// The length of each interval of the timeline.
    interval_ms: i64,
    /// The joules in each interval, by its number since the epoch, in order.
    intervals: Vec<(i64, f64)>,
}

impl JobTotals {
    /// `resolution` is the length of each interval of the timeline.
    pub fn new(resolution: Duration) -> Self {
        Self { interval_ms: (resolution.as_millis() as i64).max(1), ..Self::default() }
    }

    /// The same, keeping the times of so many marks.
    pub fn with_marks(resolution: Duration, most_marks: usize) -> Self {
        Self { phases: RecordedPhases::new(most_marks), ..Self::new(resolution) }
    }

    pub fn add(&mut self, entry: &JobEntry) {
        self.add_without_timeline(entry, &entry.span());
        self.add_timeline(entry, entry.start);
    }

    /// Of its marks, it takes those within `time`.
    pub(super) fn add_without_timeline(&mut self, entry: &JobEntry, time: &Range<Timestamp>) {
        self.add_figures([entry.joules, entry.estimated_joules, entry.peak_watts], entry.components);
        entry
            .gpus
            .iter()
            .for_each(|gpu| self.add_gpu(gpu, idle_joules(entry, gpu).round() as u64, entry.span().length()));
        self.phases.add(entry, time);
    }

    /// Adds only the entry's power over time, from `start` on.
    pub(super) fn add_timeline(&mut self, entry: &JobEntry, start: Timestamp) {
        let wanted = entry.span().within(&(start..entry.end));
        self.add_power(power(entry).map(|(span, watts)| (span.within(&wanted), watts)));
        self.time.insert(wanted);
    }

    fn add_power(&mut self, spans: impl Iterator<Item = (Range<Timestamp>, f64)>) {
        let length = self.interval_ms;
        let pieces = spans.flat_map(|(span, watts)| {
            let (start, end) = (span.start.as_millisecond(), span.end.as_millisecond());
            (start / length..=(end - 1) / length).filter(move |_| start < end).map(move |number| {
                let millis = end.min((number + 1) * length) - start.max(number * length);
                (number, watts * millis as f64 / 1000.0)
            })
        });
        pieces.take(MOST_INTERVALS).for_each(|(number, joules)| self.add_to_interval(number, joules));
    }

    /// Adds other totals, without the GPUs that were not the job's.
    pub(crate) fn merge(&mut self, other: &Self) {
        self.merge_figures(other);
        let own = other.gpus.iter().filter(|gpu| gpu.may_be_held());
        own.for_each(|gpu| self.add_gpu(gpu, gpu.idle_joules.unwrap_or(0), other.time.length()));
        self.merge_timeline(other);
    }

    /// Adds only the sums, the peak and the components.
    pub(crate) fn merge_figures(&mut self, other: &Self) {
        self.add_figures([other.joules, other.estimated_joules, other.peak_watts], other.components);
    }

    /// Adds only the power over time.
    pub(crate) fn merge_timeline(&mut self, other: &Self) {
        self.time.merge(&other.time);
        if other.interval_ms == self.interval_ms {
            other.intervals.iter().for_each(|&(number, joules)| self.add_to_interval(number, joules));
        } else {
            self.add_power(other.timeline());
        }
    }

    /// Adds the power over time of one node, all of which was charged to each of `stays`. In each interval, the stay
    /// with the most energy counts in whole, and each other only for the time that those before it leave.
    pub(crate) fn merge_timeline_once(&mut self, stays: &[&Self]) {
        let mut by_interval = BTreeMap::<i64, Vec<_>>::new();
        for stay in stays {
            self.time.merge(&stay.time);
            let mut own = Self { interval_ms: self.interval_ms, ..Self::default() };
            own.merge_timeline(stay);
            for (span, watts) in own.timeline() {
                by_interval
                    .entry(span.start.as_millisecond() / self.interval_ms)
                    .or_default()
                    .push((span, watts));
            }
        }
        for (number, mut spans) in by_interval {
            spans.sort_by_key(|(span, watts)| Reverse((watts * span.length().as_secs_f64()) as u64));
            let mut counted = TimeSet::default();
            for (span, watts) in spans {
                let seconds: f64 = counted.gaps(span.clone()).map(|gap| gap.length().as_secs_f64()).sum();
                self.add_to_interval(number, watts * seconds);
                counted.insert(span);
            }
        }
    }

    /// Totals that have only the power over `time`.
    pub(super) fn timeline_within(&self, time: &Range<Timestamp>) -> Self {
        let mut part = Self { interval_ms: self.interval_ms, is_shared: self.is_shared, ..Self::default() };
        part.add_power(self.timeline().map(|(span, watts)| (span.within(time), watts)));
        self.time.within(time.clone()).for_each(|span| part.time.insert(span));
        part
    }

    fn interval(&self, number: i64) -> Range<Timestamp> {
        from_unix_millis(number * self.interval_ms)..from_unix_millis((number + 1) * self.interval_ms)
    }

    /// Subtracts these totals from `entry`.
    pub(super) fn deduct_from(&self, entry: &mut JobEntry) {
        entry.joules = entry.joules.saturating_sub(self.joules);
        entry.estimated_joules = entry.estimated_joules.saturating_sub(self.estimated_joules);
        let Components { cpu, memory, gpu, other } = &mut entry.components;
        for (live, (_, recorded)) in [cpu, memory, gpu, other].into_iter().zip(self.components.named()) {
            *live = live.map(|live| live.saturating_sub(recorded.unwrap_or(0)));
        }
        for live in &mut entry.gpus {
            if let Some(recorded) = self.gpus.iter().find(|gpu| gpu.uuid == live.uuid) {
                live.joules = live.joules.saturating_sub(recorded.joules);
                live.idle_seconds = (live.idle_seconds - recorded.idle_seconds).max(0.0);
                live.idle_joules =
                    live.idle_joules.zip(recorded.idle_joules).map(|(live, idle)| live.saturating_sub(idle));
            }
        }
        self.phases.deduct_from(entry);
    }

    /// Changes the total to `joules`, and its parts in proportion. The watts stay as they were measured.
    pub(crate) fn scale_to(&mut self, joules: u64) {
        let factor = joules as f64 / self.joules.max(1) as f64;
        let scale = |part: &mut u64| *part = (*part as f64 * factor).round() as u64;
        scale(&mut self.estimated_joules);
        self.gpus
            .iter_mut()
            .flat_map(|gpu| gpu.idle_joules.iter_mut().chain([&mut gpu.joules]))
            .for_each(scale);
        let Components { cpu, memory, gpu, other } = &mut self.components;
        scale_together([cpu, memory, gpu, other].into_iter().flatten(), factor);
        self.joules = joules;
    }

    fn add_to_interval(&mut self, number: i64, joules: f64) {
        // Intervals nearly always come in order.
        let place = match self.intervals.last() {
            Some(&(last, _)) if last >= number => {
                self.intervals.binary_search_by_key(&number, |&(known, _)| known)
            }
            _ => Err(self.intervals.len()),
        };
        match place {
            Ok(index) => self.intervals[index].1 += joules,
            Err(index) => self.intervals.insert(index, (number, joules)),
        }
    }

    fn add_figures(&mut self, [joules, estimated, peak]: [u64; 3], components: Components) {
        self.joules = self.joules.saturating_add(joules);
        self.estimated_joules = self.estimated_joules.saturating_add(estimated);
        self.peak_watts = self.peak_watts.max(peak);
        self.components += components;
    }

    fn add_gpu(&mut self, gpu: &GpuEntry, idle_joules: u64, time: Duration) {
        let place = self.gpus.iter().position(|known| known.uuid == gpu.uuid).unwrap_or(self.gpus.len());
        self.limits.resize(self.limits.len().max(place + 1), UsualLimit::default());
        self.limits[place].note_watts(gpu.power_limit_watts, time);
        match self.gpus.get_mut(place) {
            Some(known) => {
                known.power_limit_watts = self.limits[place].watts();
                known.joules = known.joules.saturating_add(gpu.joules);
                known.idle_seconds += gpu.idle_seconds;
                known.idle_joules = known.idle_joules.map(|known| known.saturating_add(idle_joules));
                known.held = known.held.max(gpu.held);
            }
            None => self.gpus.push(GpuEntry { idle_joules: Some(idle_joules), ..gpu.clone() }),
        }
    }

    /// The mean watts in each interval. Time that no entry covers is left out.
    pub fn timeline(&self) -> impl Iterator<Item = (Range<Timestamp>, f64)> {
        self.intervals.iter().flat_map(move |&(number, joules)| {
            let covered = move || self.time.within(self.interval(number)).filter(|span| !span.is_empty());
            let watts = joules / covered().map(|span| span.length().as_secs_f64()).sum::<f64>();
            covered().map(move |span| (span, watts))
        })
    }
}

/// Multiplies each of `parts` by `factor`, and rounds them so that their sum is the scaled sum.
pub fn scale_together<'a>(parts: impl Iterator<Item = &'a mut u64>, factor: f64) {
    let (mut exact, mut rounded) = (0.0, 0);
    for part in parts {
        exact += *part as f64 * factor;
        *part = exact.round() as u64 - rounded;
        rounded += *part;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// With the node's `watts` in each of these `minutes`, in intervals of five.
    fn stay(watts: &[u32], minutes: Range<usize>) -> JobTotals {
        let [start, end] =
            [minutes.start, minutes.end].map(|minute| from_unix_millis(60_000 * minute as i64));
        let mut totals = JobTotals::new(Duration::from_secs(300));
        totals.add(&JobEntry {
            start,
            end,
            interval: 60,
            watts: watts[minutes].into(),
            ..JobEntry::default()
        });
        totals
    }

    proptest! {
        #![proptest_config(sjoule_energy::testing::seeded())]

        #[test]
        fn a_node_counts_once_whatever_its_short_stays_drew(
            watts in prop::collection::vec(200..900_u32, 30), short in prop::collection::vec((0..25_usize, 1..6_usize), 1..9),
        ) {
            let times = short.into_iter().map(|(start, length)| start..start + length).chain(std::iter::once(0..30));
            let stays = Vec::from_iter(times.map(|minutes| stay(&watts, minutes)));
            let mut sum = JobTotals::new(Duration::from_secs(300));
            sum.merge_timeline_once(&Vec::from_iter(&stays));
            let joules: f64 = sum.intervals.iter().map(|&(_, joules)| joules).sum();
            prop_assert!((joules - 60.0 * f64::from(watts.iter().sum::<u32>())).abs() < 1.0, "{}", joules);
        }
    }
}
