//! Turns a job's entries in the records into a few priced parts.
//!
//! The power over time is priced at once, and only the sums between two cuts of the calendar are kept. So a
//! bill needs little memory for each job.

use std::ops::{AddAssign, Range};

use jiff::{SignedDuration, Timestamp};
use sjoule_node::records::{GpuEntry, JobEntry, from_unix_millis};
use smallvec::SmallVec;

use super::{Breakdown, Pricing};
use crate::rates::Charge;
use crate::time::TimeRange;

/// A job's entries follow each other to the millisecond, unless the node's clock was set.
const LONGEST_GAP: SignedDuration = SignedDuration::from_millis(500);

/// Some of a job's energy, from the records.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub joules: f64,
    pub breakdown: Breakdown,
    pub charge: Charge,
    /// The joules for which the files have no carbon intensity, and no price. That matters only if they are billed.
    pub unpriced_joules: [f64; 2],
}

impl AddAssign for Usage {
    fn add_assign(&mut self, more: Self) {
        self.joules += more.joules;
        self.breakdown += more.breakdown;
        self.charge += more.charge;
        self.unpriced_joules = [0, 1].map(|rate| self.unpriced_joules[rate] + more.unpriced_joules[rate]);
    }
}

/// A job's usage during a time that no cut of the calendar divides.
#[derive(Clone, Debug, PartialEq)]
pub struct UsagePart {
    pub span: Range<Timestamp>,
    pub usage: Usage,
}

/// Most jobs have one part on each node and day, which needs no allocation.
pub type UsageParts = SmallVec<[UsagePart; 1]>;

impl Usage {
    /// The usage of `entry`, not yet priced. `excess` is the fraction of it that is beyond its node's energy.
    pub fn of(entry: &JobEntry, is_partial: bool, excess: f64) -> Self {
        let joules = entry.joules as f64;
        let own_gpus = entry.gpus.iter().filter(|gpu| gpu.may_be_held());
        let breakdown = Breakdown {
            estimated_joules: entry.estimated_joules as f64,
            gpu_joules: own_gpus.clone().fold(0.0, |sum, gpu| sum + gpu.joules as f64),
            idle_gpu_joules: own_gpus.fold(0.0, |sum, gpu| sum + idle_joules(entry, gpu)),
            partial_joules: if is_partial { joules } else { 0.0 },
            excess_joules: joules * excess,
        };
        Self { joules, breakdown, ..Self::default() }
    }

    pub(super) fn scaled(&self, factor: f64) -> Self {
        Self {
            joules: self.joules * factor,
            breakdown: Breakdown::from_array(self.breakdown.to_array().map(|joules| joules * factor)),
            charge: self.charge.scaled(factor),
            unpriced_joules: self.unpriced_joules.map(|joules| joules * factor),
        }
    }

    /// Adds the `charge` for `joules`. Where an amount is unknown, the joules are noted instead.
    fn add_charge(&mut self, joules: f64, charge: Charge) {
        let amounts = [(charge.co2e_kg, &mut self.charge.co2e_kg), (charge.cost, &mut self.charge.cost)];
        for ((amount, sum), unpriced) in amounts.into_iter().zip(&mut self.unpriced_joules) {
            if amount.is_nan() { *unpriced += joules } else { *sum += amount }
        }
    }
}

impl Pricing<'_> {
    /// Adds `entry`, which has the usage `whole`, to the `parts` of its job on its node. Returns its joules in the period.
    pub fn add_parts(&self, entry: &JobEntry, whole: Usage, parts: &mut UsageParts) -> f64 {
        let mut in_period = 0.0;
        for (span, fraction) in self.calendar.parts(entry.span()) {
            let usage = if fraction == 1.0 && !self.rates.vary() {
                whole
            } else {
                self.usage_in(&span, fraction, entry, whole)
            };
            if self.calendar.period.contains(span.start) {
                in_period += usage.joules;
            }
            self.append(UsagePart { span, usage }, parts);
        }
        in_period
    }

    /// The part of `whole` that was used in `span`, which is `fraction` of the entry's time.
    fn usage_in(&self, span: &Range<Timestamp>, fraction: f64, entry: &JobEntry, whole: Usage) -> Usage {
        let (mut priced, mut weights) = (Usage::default(), 0.0);
        // Most entries lie within one interval of each file of rates, and so their power does not matter.
        let is_simple = fraction == 1.0 && self.rates.are_steady(span);
        let all = if is_simple {
            0.0
        } else {
            power(entry).map(|(span, watts)| watts * span.length().as_secs_f64()).sum()
        };
        let mut add = |span: &Range<Timestamp>, weight: f64| {
            weights += weight;
            priced.add_charge(whole.joules * weight, self.rates.charge(whole.joules * weight, span));
        };
        if all > 0.0 {
            let inside = power(entry).map(|(interval, watts)| (interval.within(span), watts));
            inside
                .filter(|(span, _)| !span.is_empty())
                .for_each(|(span, watts)| add(&span, watts * span.length().as_secs_f64() / all));
        } else {
            add(span, fraction);
        }
        Usage { charge: priced.charge, unpriced_joules: priced.unpriced_joules, ..whole.scaled(weights) }
    }

    /// Joins `part` to the last of `parts`, unless a gap or a cut lies between them.
    fn append(&self, part: UsagePart, parts: &mut UsageParts) {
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

/// What a GPU of `entry` used while idle. Where the line does not say, it is in proportion to its idle time.
pub fn idle_joules(entry: &JobEntry, gpu: &GpuEntry) -> f64 {
    let seconds = || entry.span().length().as_secs_f64().max(1e-3);
    let by_time = || gpu.joules as f64 * (gpu.idle_seconds / seconds()).min(1.0);
    gpu.idle_joules.map_or_else(by_time, |joules| joules.min(gpu.joules) as f64)
}
