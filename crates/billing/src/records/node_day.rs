//! What a receipt or a bill keeps of one node's file.

use std::collections::HashMap;
use std::ops::AddAssign;

use compact_str::CompactString;
use foldhash::fast::RandomState;
use sjoule_node::records::{Covers, JobEntry, Line};

use super::TimeSet;
use super::runs::{OneJob, ROUNDING};
use super::stay::{self, Stay};
use crate::pricing::{Pricing, Usage};
use crate::rates::Charge;
use crate::time::TimeRange;

/// What some nodes used in the billing period.
#[derive(Clone, Copy, Debug, Default)]
pub struct NodeSums {
    pub joules: f64,
    pub job_joules: f64,
    pub unallocated_joules: f64,
    /// What that cost and emitted, at the time at which it was used.
    pub unallocated_charge: Charge,
    /// From meters that cover only a part of their node.
    pub partial_joules: f64,
    /// With `EnergyAttribution=share`.
    pub shared_joules: f64,
}

impl AddAssign for NodeSums {
    fn add_assign(&mut self, more: Self) {
        self.joules += more.joules;
        self.job_joules += more.job_joules;
        self.unallocated_joules += more.unallocated_joules;
        self.unallocated_charge += more.unallocated_charge;
        self.partial_joules += more.partial_joules;
        self.shared_joules += more.shared_joules;
    }
}

#[derive(Default)]
pub(super) struct NodeDay {
    pub sums: NodeSums,
    /// The time for which the node's energy is known.
    pub metered: TimeSet,
    /// That of the last line.
    pub meter: Option<CompactString>,
    /// Each with the number of its job.
    pub stays: Vec<(u32, Stay)>,
    /// The place in `stays` of each job's last.
    last_stays: HashMap<u32, usize, RandomState>,
}

impl NodeDay {
    pub fn add(&mut self, line: &Line, pricing: &Pricing, only: Option<&OneJob>) {
        let is_partial = line.covers == Some(Covers::Part);
        self.add_sums(line, is_partial, pricing);
        if self.meter.as_deref() != line.meter.as_deref() {
            self.meter = line.meter.as_deref().map(Into::into);
        }
        if line.is_metered() {
            self.metered.insert(line.span());
        }
        let excess = excess(line);
        for entry in line.jobs.iter().filter(|entry| only.is_none_or(|job| job.numbers.contains(&entry.job)))
        {
            let uptime_ms = stay::uptime_ms(line, entry);
            let place = self.last_stays.entry(entry.job).or_insert(usize::MAX);
            match self.stays.get(*place).filter(|(_, stay)| stay.goes_on_at(&line.boot, uptime_ms.start)) {
                // If the wall clock was set forward between two entries, no time is missing there.
                Some((_, stay)) if line.is_metered() && stay.span.end < entry.start => {
                    self.metered.insert(stay.span.end..entry.start)
                }
                Some(_) => {}
                None => {
                    *place = self.stays.len();
                    self.stays
                        .push((entry.job, Stay::new(line, entry, only.map(|job| job.totals_on(&line.node)))));
                }
            }
            let (_, stay) = &mut self.stays[*place];
            stay.add(line, entry, uptime_ms.end);
            self.sums.job_joules +=
                pricing.add_parts(entry, Usage::of(entry, is_partial, excess(entry)), &mut stay.parts);
        }
    }

    fn add_sums(&mut self, line: &Line, is_partial: bool, pricing: &Pricing) {
        let (inside, fraction) = pricing.calendar.in_period(&line.span());
        let [joules, unallocated_joules] =
            [line.joules, line.unallocated_joules].map(|joules| joules as f64 * fraction);
        self.sums += NodeSums {
            joules,
            job_joules: 0.0,
            unallocated_joules,
            unallocated_charge: pricing.rates.charge(unallocated_joules, &inside),
            partial_joules: if is_partial { joules } else { 0.0 },
            shared_joules: if line.has_shares() { joules } else { 0.0 },
        };
    }
}

/// Gives for an entry of `line` the fraction of its joules that is beyond the node's energy. That is 0 unless its
/// job was charged the whole node while another job ran there too.
fn excess(line: &Line) -> impl Fn(&JobEntry) -> f64 {
    let charged: u64 = line.jobs.iter().map(|entry| entry.joules).sum();
    let allocated = line.joules.saturating_sub(line.unallocated_joules);
    // Each entry is rounded to a joule.
    let exceeds_node = !line.has_shares() && charged > allocated + line.jobs.len() as u64;
    let ran_beside = move |entry: &JobEntry| {
        let overlaps = |other: &JobEntry| other.span().within(&entry.span()).length() > ROUNDING;
        entry.joules > 0
            && entry.span().length() > ROUNDING
            && line.jobs.iter().any(|other| other.job != entry.job && other.joules > 0 && overlaps(other))
    };
    let sharing: u64 =
        line.jobs.iter().filter(|entry| exceeds_node && ran_beside(entry)).map(|entry| entry.joules).sum();
    move |entry| match sharing > 0 && ran_beside(entry) {
        true => ((charged - allocated) as f64 / sharing as f64).min(1.0),
        false => 0.0,
    }
}
