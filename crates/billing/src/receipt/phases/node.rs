//! The phases of a run on one node: by its own marks, or by those of another node.

use jiff::Timestamp;
use serde::Serialize;
use sjoule_energy::accounts::phases::{OTHER, START, UNKNOWN};
use sjoule_node::records::{Components, PhaseEntry, unix_seconds};

use super::{Figures, PhaseSums};
use crate::records::{JobTotals, RunOnNode};
use crate::time::TimeRange;

#[derive(Clone, Debug, Serialize)]
pub struct PhaseStart {
    #[serde(with = "unix_seconds")]
    pub time: Timestamp,
    pub name: String,
}

/// The phases of a node that has marks of its own.
pub struct MarkedNode {
    sums: PhaseSums,
    /// Each with the place of its phase in `sums`.
    marks: Vec<(Timestamp, usize)>,
}

impl Figures {
    /// Of a `phase` of `stay`, or else of the `seconds` of the whole stay.
    fn of(stay: &JobTotals, phase: Option<&PhaseEntry>, seconds: f64) -> Self {
        let Components { cpu, memory, gpu, .. } = stay.components;
        let (joules, components) = phase.map_or((stay.joules as f64, [cpu, memory, gpu]), |phase| {
            (phase.joules as f64, [phase.cpu, phase.memory, phase.gpu])
        });
        let [cpu, memory, gpu] = components.map(|joules| joules.unwrap_or(0) as f64);
        let mut figures = Self { seconds, joules, parts: [cpu, memory, gpu, 0.0], ..Self::default() };
        for (place, gpu) in stay.gpus.iter().enumerate().filter(|(_, gpu)| gpu.may_be_held()) {
            let (idle_seconds, idle_joules) = phase
                .map_or((Some(gpu.idle_seconds), gpu.idle_joules), |phase| {
                    (phase.idle_seconds.get(place).copied(), phase.idle_joules.get(place).copied())
                });
            figures.gpu_seconds += seconds;
            figures.idle_seconds += idle_seconds.unwrap_or(0.0);
            figures.parts[3] += idle_joules.unwrap_or(0) as f64;
        }
        figures
    }
}

impl MarkedNode {
    /// `None` if the node has no marks. The run was charged for at most `seconds` there.
    pub fn of(node: &RunOnNode, seconds: f64) -> Option<Self> {
        let named = || node.stays().flat_map(|(_, stay)| &stay.phases.sums);
        if named().next().is_none() && !node.hides_phases {
            return None;
        }
        // The stays also cover the time in which the job was suspended, and their phases do not.
        let mut unnamed_seconds = (seconds - named().map(|phase| phase.seconds).sum::<f64>()).max(0.0);
        let (mut marked, count) = (Self::unmarked(), node.stays().count());
        for (index, (span, stay)) in node.stays().enumerate() {
            if node.hides_phases && index + 1 == count {
                marked.marks.push((span.start, marked.sums.place_of(UNKNOWN)));
            }
            // A job that comes back to a node goes on in the phase that it was in.
            let earlier = marked.marks.last().map_or(0, |&(_, place)| place);
            let named_seconds: f64 = stay.phases.sums.iter().map(|phase| phase.seconds).sum();
            let own_seconds = (span.length().as_secs_f64() - named_seconds).clamp(0.0, unnamed_seconds);
            unnamed_seconds -= own_seconds;
            let mut rest = Figures::of(stay, None, own_seconds);
            for phase in &stay.phases.sums {
                let figures = Figures::of(stay, Some(phase), phase.seconds);
                marked.sums.add(&phase.name, figures);
                rest += Figures {
                    seconds: 0.0,
                    gpu_seconds: 0.0,
                    idle_seconds: -figures.idle_seconds,
                    ..figures * -1.0
                };
            }
            marked.sums.list[earlier].1 += rest;
            for (time, name) in &stay.phases.marks {
                let (last, place) = (marked.marks.last().copied(), marked.sums.place_of(name));
                let time = last.map_or(*time, |(last, _)| last.max(*time));
                marked.marks.extend(last.is_none_or(|(_, last)| last != place).then_some((time, place)));
            }
        }
        Some(marked)
    }

    /// A node that is in the time before the first mark throughout.
    pub fn unmarked() -> Self {
        let mut sums = PhaseSums::default();
        sums.place_of(START);
        Self { sums, marks: Vec::new() }
    }

    pub fn sums(&self) -> &PhaseSums {
        &self.sums
    }

    pub fn lacks_phase_of(&self, other: &Self) -> bool {
        let mut names = other.sums.places.keys().filter(|name| ![OTHER, UNKNOWN].contains(&name.as_str()));
        names.any(|name| !self.sums.places.contains_key(name))
    }

    /// Its marks, after one for the run's `start`.
    pub fn starts(&self, start: Timestamp) -> impl Iterator<Item = PhaseStart> {
        let start = self.marks.first().map_or(start, |&(first, _)| first.min(start));
        let marks = std::iter::once((start, 0)).chain(self.marks.iter().copied());
        marks.map(|(time, place)| PhaseStart { time, name: self.sums.list[place].0.clone() })
    }

    /// The phases of another node that has no marks, and these `totals`. Its power over time is split at these marks.
    /// The records do not have its components over time, so those are taken to change as they do here.
    pub fn split(&self, totals: &JobTotals) -> PhaseSums {
        let PhaseSums { mut list, places } = self.sums.without_figures();
        for (span, watts) in totals.timeline() {
            let first = self.marks.partition_point(|&(time, _)| time <= span.start);
            let (mut from, mut place) =
                (span.start, first.checked_sub(1).map_or(0, |last| self.marks[last].1));
            let within = self.marks[first..].iter().copied().take_while(|&(time, _)| time < span.end);
            for (to, next) in within.chain([(span.end, 0)]) {
                let seconds = (from..to).length().as_secs_f64();
                list[place].1 += Figures { seconds, joules: watts * seconds, ..Figures::default() };
                (from, place) = (to, next);
            }
        }
        let whole = Figures::of(totals, None, 1.0);
        // Spreads `total` by each phase's `amount`, times the `rate` that the phase has here.
        let spread = |total: f64, amount: fn(&Figures) -> f64, rate: &dyn Fn(&Figures) -> f64| {
            let weights = |rate: &dyn Fn(&Figures) -> f64| {
                let weights =
                    list.iter().zip(&self.sums.list).map(|((_, own), (_, here))| amount(own) * rate(here));
                let weights = weights.map(|weight| if weight.is_finite() { weight.max(0.0) } else { 0.0 });
                let sum: f64 = weights.clone().sum();
                (sum > 0.0).then(|| Vec::from_iter(weights.map(|weight| total * weight / sum)))
            };
            let in_first =
                || Vec::from_iter((0..list.len()).map(|place| if place == 0 { total } else { 0.0 }));
            weights(rate).or_else(|| weights(&|_| 1.0)).unwrap_or_else(in_first)
        };
        let joules = spread(whole.joules, |own| own.joules, &|_| 1.0);
        let parts = [0, 1, 2]
            .map(|at| spread(whole.parts[at], |own| own.joules, &|here| here.parts[at] / here.joules));
        let (gpus, seconds) = (whole.gpu_seconds, list.iter().map(|(_, own)| own.seconds).sum::<f64>());
        let busy_part = |here: &Figures| 1.0 - here.idle_seconds / here.gpu_seconds;
        let busy = spread((gpus * seconds - whole.idle_seconds).max(0.0), |own| own.seconds, &busy_part);
        let idle_watts = if whole.idle_seconds > 0.0 { whole.parts[3] / whole.idle_seconds } else { 0.0 };
        for (at, (_, figures)) in list.iter_mut().enumerate() {
            let gpu_seconds = gpus * figures.seconds;
            let idle_seconds = (gpu_seconds - busy[at]).max(0.0);
            let parts = [parts[0][at], parts[1][at], parts[2][at], idle_watts * idle_seconds];
            *figures = Figures { joules: joules[at], parts, gpu_seconds, idle_seconds, ..*figures };
        }
        PhaseSums { list, places }
    }
}
