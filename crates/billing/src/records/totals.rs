//! The sum of a job's entries.

use std::time::Duration;

use super::spans::SpanSet;
use crate::records::{Components, GpuEntry, JobEntry, Span, Time};

#[derive(Clone, Debug)]
pub struct JobTotals {
    pub joules: u64,
    pub estimated_joules: u64,
    pub components: Components,
    /// In the order in which they were first seen.
    pub gpus: Vec<GpuEntry>,
    /// The highest of any one entry.
    pub peak_watts: u64,
    /// The time that the entries cover.
    pub(super) spans: SpanSet,
    /// The length of each part of the timeline, in milliseconds.
    resolution: i64,
    /// The joules in each part, by its number since the epoch, in order.
    parts: Vec<(i64, f64)>,
}

/// The mean power in one part of a timeline.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Point {
    pub span: Span,
    pub watts: f64,
}

impl JobTotals {
    /// No entry adds more parts than this to a timeline, whatever its times claim.
    const MOST_PARTS: usize = 100_000;

    /// `resolution` is that of the timeline.
    pub fn new(resolution: Duration) -> Self {
        Self {
            joules: 0,
            estimated_joules: 0,
            components: Components::default(),
            gpus: Vec::new(),
            peak_watts: 0,
            spans: SpanSet::default(),
            resolution: (resolution.as_millis() as i64).max(1),
            parts: Vec::new(),
        }
    }

    pub fn add(&mut self, entry: &JobEntry) {
        self.add_without_timeline(entry);
        self.add_timeline(entry, Time::EPOCH);
    }

    pub(super) fn add_without_timeline(&mut self, entry: &JobEntry) {
        self.add_figures(
            [entry.joules, entry.estimated_joules, entry.peak_watts],
            entry.components,
            &entry.gpus,
        );
    }

    /// Adds only the entry's power over time, from `start` on.
    pub(super) fn add_timeline(&mut self, entry: &JobEntry, start: Time) {
        let wanted = Span { start, end: Time::LAST };
        self.spans.insert(entry.span().within(wanted));
        let resolution = self.resolution;
        let pieces = entry.power().flat_map(|(span, watts)| {
            let (start, end) = (span.within(wanted).start.millis(), span.within(wanted).end.millis());
            (start / resolution..=(end - 1) / resolution).filter(move |_| start < end).map(move |part| {
                let millis = end.min((part + 1) * resolution) - start.max(part * resolution);
                (part, f64::from(watts) * millis as f64 / 1000.0)
            })
        });
        pieces.take(Self::MOST_PARTS).for_each(|(part, joules)| self.add_part(part, joules));
    }

    /// Adds totals of the same resolution.
    pub fn merge(&mut self, other: &Self) {
        self.add_figures(
            [other.joules, other.estimated_joules, other.peak_watts],
            other.components,
            &other.gpus,
        );
        other.spans.iter().for_each(|span| self.spans.insert(span));
        other.parts.iter().for_each(|&(part, joules)| self.add_part(part, joules));
    }

    /// The same without a timeline.
    pub(super) fn figures(&self) -> Self {
        Self { gpus: self.gpus.clone(), spans: SpanSet::default(), parts: Vec::new(), ..*self }
    }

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
                    live.idle_joules.zip(recorded.idle_joules).map(|(all, part)| all.saturating_sub(part));
            }
        }
    }

    /// The time that the entries cover.
    pub fn time(&self) -> Duration {
        self.spans.iter().map(Span::length).sum()
    }

    fn add_part(&mut self, part: i64, joules: f64) {
        // Parts nearly always come in order.
        let place = match self.parts.last() {
            Some(&(last, _)) if last >= part => self.parts.binary_search_by_key(&part, |&(known, _)| known),
            _ => Err(self.parts.len()),
        };
        match place {
            Ok(index) => self.parts[index].1 += joules,
            Err(index) => self.parts.insert(index, (part, joules)),
        }
    }

    fn add_figures(
        &mut self,
        [joules, estimated, peak]: [u64; 3],
        components: Components,
        gpus: &[GpuEntry],
    ) {
        self.joules = self.joules.saturating_add(joules);
        self.estimated_joules = self.estimated_joules.saturating_add(estimated);
        self.peak_watts = self.peak_watts.max(peak);
        self.components += components;
        for gpu in gpus {
            match self.gpus.iter_mut().find(|known| known.uuid == gpu.uuid) {
                Some(known) => {
                    known.joules = known.joules.saturating_add(gpu.joules);
                    known.idle_seconds += gpu.idle_seconds;
                    known.idle_joules =
                        known.idle_joules.zip(gpu.idle_joules).map(|(sum, more)| sum.saturating_add(more));
                }
                None => self.gpus.push(gpu.clone()),
            }
        }
    }

    /// The power over time, leaving out the time that no entry covers.
    pub fn timeline(&self) -> impl Iterator<Item = Point> {
        self.parts.iter().flat_map(move |&(part, joules)| {
            let [start, end] = [part, part + 1].map(|part| Time::from_millis(part * self.resolution));
            let covered = move || self.spans.within(Span { start, end }).filter(|span| span.start < span.end);
            let watts = joules / covered().map(Span::length).sum::<Duration>().as_secs_f64();
            covered().map(move |span| Point { span, watts })
        })
    }
}

impl JobEntry {
    /// Each of `watts`, with the time that it stands for.
    pub fn power(&self) -> impl Iterator<Item = (Span, u32)> {
        let interval = Duration::from_secs(self.interval.into());
        let starts = std::iter::successors(Some(self.start), move |&start| Some(start + interval));
        let spans = starts.map(move |start| Span { start, end: start + interval }.within(self.span()));
        spans.zip(self.watts.iter().copied()).take_while(|(span, _)| span.start < span.end)
    }
}
