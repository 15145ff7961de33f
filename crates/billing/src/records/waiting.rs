//! Keeps a day's stays until their runs come.
//!
//! sacct lists jobs by their submission, and some wait for weeks. So a bill soon has every day of its period open,
//! with a million stays. They are packed into about a quarter of their size.

use std::collections::HashMap;
use std::ops::Range;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sjoule_node::records::from_unix_millis;
use smallvec::SmallVec;

use super::JobTotals;
use super::own_gpus::Candidates;
use super::stay::Stay;
use crate::pricing::{Breakdown, Usage, UsagePart};
use crate::rates::Charge;

#[derive(Default)]
pub struct WaitingStays {
    /// The job of each entry, in order. They have their own list so that a search stays in the CPU cache.
    jobs: Vec<u32>,
    entries: Vec<Entry>,
    bytes: Vec<u8>,
    /// What a receipt keeps besides, by the place in `entries`.
    totals: HashMap<usize, Box<JobTotals>>,
    taken: usize,
}

struct Entry {
    /// 0 once the stay has been taken.
    length: usize,
    offset: usize,
}

/// postcard needs few bytes for a small number, so times are differences.
#[derive(Serialize, Deserialize)]
struct PackedStay<'a> {
    node: &'a str,
    boot: &'a str,
    meter: Option<&'a str>,
    span: [i64; 2],
    uptime_ms: [u64; 2],
    joules: u64,
    flags: [bool; 3],
    parts: SmallVec<[PackedPart; 1]>,
    candidates: Candidates,
}

#[derive(Serialize, Deserialize)]
struct PackedPart {
    span: [i64; 2],
    joules: u64,
    breakdown: [u64; 5],
    charge: [u64; 2],
    unpriced_joules: [u64; 2],
}

impl WaitingStays {
    /// Keeps `stays`, each with the number of its job.
    pub fn new(mut stays: Vec<(u32, &mut Stay)>) -> Self {
        stays.sort_by_key(|(job, _)| *job);
        let jobs = stays.iter().map(|(job, _)| *job).collect();
        let mut all = Self { jobs, entries: Vec::with_capacity(stays.len()), ..Self::default() };
        for (_, stay) in stays {
            let offset = all.bytes.len();
            // Only a buffer of a fixed size could make this fail.
            all.bytes = postcard::to_extend(&PackedStay::of(stay), all.bytes).unwrap_or_default();
            all.totals.extend(stay.totals.take().map(|totals| (all.entries.len(), totals)));
            all.entries.push(Entry { length: all.bytes.len() - offset, offset });
        }
        all.bytes.shrink_to_fit();
        all
    }

    /// The stays of `job`, without their totals. Each comes with the place by which it can be taken.
    pub fn of_job(&self, job: u32) -> impl Iterator<Item = (usize, Stay)> {
        let places = (self.jobs.partition_point(|&other| other < job)..)
            .take_while(move |&place| self.jobs.get(place) == Some(&job));
        places.filter_map(|place| Some((place, self.unpacked(&self.entries[place])?)))
    }

    /// Each stay that has not been taken, with the number of its job.
    pub fn all(&self) -> impl Iterator<Item = (u32, Stay)> {
        self.jobs.iter().zip(&self.entries).filter_map(|(&job, entry)| Some((job, self.unpacked(entry)?)))
    }

    fn unpacked(&self, entry: &Entry) -> Option<Stay> {
        let bytes = Some(&self.bytes[entry.offset..][..entry.length]).filter(|bytes| !bytes.is_empty())?;
        postcard::from_bytes(bytes).ok().map(PackedStay::unpacked)
    }

    /// Removes the stay at `place`, and returns its totals.
    pub fn take(&mut self, place: usize) -> Option<Box<JobTotals>> {
        self.entries[place].length = 0;
        self.taken += 1;
        self.totals.remove(&place)
    }

    /// Frees the memory of the stays that have been taken, if they are most. That changes the places of the others.
    pub fn tidy(&mut self) {
        if self.taken <= self.entries.len() / 2 || !self.totals.is_empty() {
            return;
        }
        let all = std::mem::take(&mut self.jobs).into_iter().zip(std::mem::take(&mut self.entries));
        (self.jobs, self.entries) = all.filter(|(_, entry)| entry.length > 0).unzip();
        let mut bytes = Vec::with_capacity(self.entries.iter().map(|entry| entry.length).sum());
        for entry in &mut self.entries {
            let offset = std::mem::replace(&mut entry.offset, bytes.len());
            bytes.extend_from_slice(&self.bytes[offset..][..entry.length]);
        }
        (self.bytes, self.taken) = (bytes, 0);
    }
}

/// With its bytes in reverse, 0 or a whole number is a small one.
fn packed(number: f64) -> u64 {
    number.to_bits().swap_bytes()
}

fn unpacked(number: u64) -> f64 {
    f64::from_bits(number.swap_bytes())
}

/// The milliseconds by which each end of `span` is after that of `base`.
fn after(span: &Range<Timestamp>, base: [i64; 2]) -> [i64; 2] {
    [span.start.as_millisecond() - base[0], span.end.as_millisecond() - base[1]]
}

impl<'a> PackedStay<'a> {
    fn of(stay: &'a Stay) -> Self {
        let [start, end] = after(&stay.span, [0; 2]);
        let part = |UsagePart { span, usage }: &UsagePart| PackedPart {
            span: after(span, [start, end]),
            joules: packed(usage.joules),
            breakdown: usage.breakdown.to_array().map(packed),
            charge: [usage.charge.co2e_kg, usage.charge.cost].map(packed),
            unpriced_joules: usage.unpriced_joules.map(packed),
        };
        Self {
            node: &stay.node,
            boot: &stay.boot,
            meter: stay.meter.as_deref(),
            span: [start, end - start],
            uptime_ms: [stay.uptime_ms.start, stay.uptime_ms.end.wrapping_sub(stay.uptime_ms.start)],
            joules: stay.joules,
            flags: [stay.has_ended, stay.left_others, stay.is_partial],
            parts: stay.parts.iter().map(part).collect(),
            candidates: stay.candidates.clone(),
        }
    }

    fn unpacked(self) -> Stay {
        let Self {
            span: [start, length],
            uptime_ms: [uptime, more],
            flags: [has_ended, left_others, is_partial],
            ..
        } = self;
        let span =
            |[from, to]: [i64; 2]| from_unix_millis(start + from)..from_unix_millis(start + length + to);
        let part = |part: &PackedPart| {
            let [co2e_kg, cost] = part.charge.map(unpacked);
            let usage = Usage {
                joules: unpacked(part.joules),
                breakdown: Breakdown::from_array(part.breakdown.map(unpacked)),
                charge: Charge { co2e_kg, cost },
                unpriced_joules: part.unpriced_joules.map(unpacked),
            };
            UsagePart { span: span(part.span), usage }
        };
        Stay {
            node: self.node.into(),
            boot: self.boot.into(),
            span: span([0; 2]),
            uptime_ms: uptime..uptime.wrapping_add(more),
            has_ended,
            left_others,
            joules: self.joules,
            is_partial,
            meter: self.meter.map(Into::into),
            parts: self.parts.iter().map(part).collect(),
            candidates: self.candidates.clone(),
            totals: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::records::own_gpus::{Candidate, Work};

    fn any_stay() -> impl Strategy<Value = (u32, Stay)> {
        let span = || {
            [0..1_i64 << 42, 0..1_i64 << 42]
                .prop_map(|[start, end]| from_unix_millis(start)..from_unix_millis(end))
        };
        let part = (span(), prop::array::uniform10(-1e12..1e12)).prop_map(
            |(span, [joules, co2e_kg, cost, a, b, c, d, e, f, g])| {
                let (breakdown, charge) = (Breakdown::from_array([a, b, c, d, g]), Charge { co2e_kg, cost });
                UsagePart { span, usage: Usage { joules, breakdown, charge, unpriced_joules: [e, f] } }
            },
        );
        (
            0..5_u32,
            ["[a-z]{0,30}"; 3],
            span(),
            any::<([u64; 3], [bool; 3])>(),
            prop::collection::vec(part, 0..3),
        )
            .prop_map(
                |(job, names, span, ([start, end, joules], [has_ended, left_others, is_partial]), parts)| {
                    let [node, boot, meter] = names.map(Into::into);
                    let (uptime_ms, parts) = (start..end, parts.into());
                    (
                        job,
                        Stay {
                            node,
                            boot,
                            span,
                            uptime_ms,
                            has_ended,
                            left_others,
                            joules,
                            is_partial,
                            meter: Some(meter),
                            parts,
                            candidates: vec![
                                Candidate {
                                    work: if has_ended { Work::Real } else { Work::Little },
                                    joules: start,
                                    idle_joules: end
                                };
                                job as usize
                            ]
                            .into(),
                            totals: None,
                        },
                    )
                },
            )
    }

    proptest! {
        #![proptest_config(sjoule_energy::testing::seeded())]

        #[test]
        fn each_stay_comes_back_once_and_unchanged(mut stays in prop::collection::vec(any_stay(), 0..12)) {
            let mut waiting = WaitingStays::new(stays.iter_mut().map(|(job, stay)| (*job, stay)).collect());
            for job in [3, 0, 4, 1, 2] {
                let (places, found): (Vec<_>, Vec<_>) = waiting.of_job(job).unzip();
                let expected = Vec::from_iter(stays.iter().filter(|(own, _)| *own == job).map(|(_, stay)| stay));
                prop_assert_eq!(format!("{found:?}"), format!("{expected:?}"));
                places.into_iter().for_each(|place| _ = waiting.take(place));
                waiting.tidy();
                prop_assert_eq!(waiting.of_job(job).count(), 0);
            }
            prop_assert_eq!(waiting.bytes.len(), 0);
        }
    }
}
