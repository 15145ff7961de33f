//! Turns a job's entries in the records into a few priced parts.
//!
//! The power over time is priced at once, and only the sums between two cuts of the calendar are kept. So a
//! bill needs little memory for each job.

use std::ops::{AddAssign, Range};

use jiff::{SignedDuration, Timestamp};
use sjoule_node::records::{JobEntry, from_unix_millis};

use super::Pricing;
use crate::rates::Charge;
use crate::time::TimeRange;

/// A job's entries follow each other to the millisecond, unless the node's clock was set.
const LONGEST_GAP: SignedDuration = SignedDuration::from_millis(500);

/// Some of a job's energy, from the records.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub joules: f64,
    pub estimated_joules: f64,
    pub idle_gpu_joules: f64,
    pub charge: Charge,
    /// The joules for which the rate files have no value. They are an error only if they are billed.
    pub unpriced_joules: f64,
    /// Whether the job was charged all of a node that it shared.
    pub is_overcharged: bool,
}

impl AddAssign for Usage {
    fn add_assign(&mut self, more: Self) {
        self.joules += more.joules;
        self.estimated_joules += more.estimated_joules;
        self.idle_gpu_joules += more.idle_gpu_joules;
        self.charge += more.charge;
        self.unpriced_joules += more.unpriced_joules;
        self.is_overcharged |= more.is_overcharged;
    }
}

/// A job's usage during a time that no cut of the calendar divides.
#[derive(Clone, Debug)]
pub struct UsagePart {
    pub span: Range<Timestamp>,
    pub usage: Usage,
}

impl Usage {
    pub(super) fn scaled(&self, factor: f64) -> Self {
        Self {
            joules: self.joules * factor,
            estimated_joules: self.estimated_joules * factor,
            idle_gpu_joules: self.idle_gpu_joules * factor,
            charge: self.charge.scaled(factor),
            unpriced_joules: self.unpriced_joules * factor,
            ..*self
        }
    }
}

impl Pricing<'_> {
    /// Adds `entry` to the `parts` of its job on its node. Returns its joules in the period.
    pub fn add_parts(&self, entry: &JobEntry, is_overcharged: bool, parts: &mut Vec<UsagePart>) -> f64 {
        let whole = Usage {
            joules: entry.joules as f64,
            estimated_joules: entry.estimated_joules as f64,
            idle_gpu_joules: idle_gpu_joules(entry),
            is_overcharged,
            ..Usage::default()
        };
        let mut in_period = 0.0;
        for (span, weight) in self.weights(entry) {
            for (span, fraction) in self.calendar.parts(span) {
                let mut usage = whole.scaled(fraction * weight);
                if self.rates.vary() {
                    match self.rates.charge_if_covered(usage.joules, &span) {
                        Some(charge) => usage.charge = charge,
                        None => usage.unpriced_joules = usage.joules,
                    }
                }
                if self.calendar.period.contains(span.start) {
                    in_period += usage.joules;
                }
                self.append(UsagePart { span, usage }, parts);
            }
        }
        in_period
    }

    /// The fraction of the entry's energy in each of its intervals. It is one interval if the time does not matter.
    fn weights(&self, entry: &JobEntry) -> Vec<(Range<Timestamp>, f64)> {
        let time_matters = self.rates.vary() || self.calendar.parts(entry.span()).nth(1).is_some();
        let joules = || power(entry).map(|(span, watts)| (span.clone(), watts * span.length().as_secs_f64()));
        match time_matters.then(|| joules().map(|(_, joules)| joules).sum::<f64>()).filter(|&all| all > 0.0) {
            Some(all) => joules().map(|(span, joules)| (span, joules / all)).collect(),
            None => vec![(entry.span(), 1.0)],
        }
    }

    /// Joins `part` to the last of `parts`, unless a gap or a cut lies between them.
    fn append(&self, part: UsagePart, parts: &mut Vec<UsagePart>) {
        let goes_on = |last: &&mut UsagePart| {
            part.span.start.duration_since(last.span.end).abs() < LONGEST_GAP
                && self.calendar.next_cut(last.span.start).is_none_or(|cut| part.span.start < cut)
        };
        match parts.last_mut().filter(goes_on) {
            Some(last) => {
                last.span.end = last.span.end.max(part.span.end);
                last.usage += part.usage;
            }
            None => parts.push(part),
        }
    }
}

/// Each of the entry's `watts`, with the time that it stands for.
pub fn power(entry: &JobEntry) -> impl Iterator<Item = (Range<Timestamp>, f64)> {
    let interval_ms = i64::from(entry.interval) * 1000;
    let spans = entry.watts.iter().scan(entry.start, move |next, &watts| {
        let end = from_unix_millis(next.as_millisecond() + interval_ms).min(entry.end);
        Some((std::mem::replace(next, end)..end, f64::from(watts)))
    });
    spans.take_while(|(span, _)| !span.is_empty())
}

/// What the job's GPUs used while idle. Where a line does not say, it is in proportion to their idle time.
fn idle_gpu_joules(entry: &JobEntry) -> f64 {
    let seconds = entry.span().length().as_secs_f64().max(1e-3);
    entry.gpus.iter().fold(0.0, |sum, gpu| {
        let by_time = gpu.joules as f64 * (gpu.idle_seconds / seconds).min(1.0);
        sum + gpu.idle_joules.map_or(by_time, |joules| joules.min(gpu.joules) as f64)
    })
}
