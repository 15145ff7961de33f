//! What the traces say about each meter, and which one to trust. It does no I/O.

use std::ops::Range;

use super::trace::{Trace, quantile};
use crate::energy::{Coverage, Fault};

/// A late meter needs a load of this many seconds to show its level.
pub const SHORTEST_LOAD: f64 = 10.0;
/// A rise counts from this many watts, and from this fraction of the idle power.
const LEAST_RISE: (f64, f64) = (10.0, 0.05);
/// The GPUs must rise this far, in watts, to tell whether a meter follows them.
const LEAST_GPU_RISE: f64 = 50.0;
/// A delay or a refresh of more seconds than this spoils a short step.
const SLOW: f64 = 0.7;
/// Meters agree if they are within this fraction of each other.
const AGREEMENT: f64 = 0.1;
/// A meter that has been silent for three of its periods and this many seconds has stopped answering.
const SILENCE: f64 = 3.0;

/// The meters' traces, best meter first, and the times of the test in seconds.
pub struct Recording {
    pub traces: Vec<(String, Trace)>,
    pub idle_from: f64,
    pub load: Range<f64>,
    pub end: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Flaw {
    /// Most attempts failed.
    Failing(Fault),
    /// Some attempts failed.
    LostReplies(Fault),
    Hung,
    Spikes,
    Frozen,
    /// It was still rising at the end of the load, so its level is unknown.
    Unsettled,
    Late,
    Coarse,
    /// It covers the processors only.
    Partial,
    LeavesGpusOut,
    /// The processors' meter reads more than this node meter leaves for them.
    AboveNode(String),
    /// A node meter reads less than the node's parts, and this other one does not.
    BelowParts(String),
    /// Its level under load is `ratio` times that of `other`. It is outvoted if a third meter agrees with that.
    Disagrees {
        other: String,
        ratio: f64,
        is_outvoted: bool,
    },
}

impl Flaw {
    /// Whether a meter with this flaw must not give the node's total.
    pub fn is_fatal(&self) -> bool {
        use Flaw::*;
        matches!(self, Failing(_) | Hung | Frozen | BelowParts(_) | Disagrees { is_outvoted: true, .. })
    }
}

/// A meter's watts before and under the load.
#[derive(Clone, Copy, Debug, Default)]
pub struct Levels {
    pub idle: Option<f64>,
    pub loaded: Option<f64>,
}

impl Levels {
    fn rise(self) -> Option<f64> {
        Some(self.loaded? - self.idle?)
    }

    /// The rise, if it stands out from noise.
    fn clear_rise(self) -> Option<f64> {
        let least = LEAST_RISE.0.max(LEAST_RISE.1 * self.idle?);
        self.rise().filter(|&rise| rise >= least)
    }
}

pub struct Meter<'a> {
    pub name: &'a str,
    pub trace: &'a Trace,
    pub levels: Levels,
    /// The seconds from the start of the load until it showed half of its rise.
    pub delay: Option<f64>,
    pub follows_gpus: Option<bool>,
    pub flaws: Vec<Flaw>,
}

impl Meter<'_> {
    pub fn is_usable(&self) -> bool {
        !self.flaws.iter().any(Flaw::is_fatal)
    }

    pub fn is_gpu(&self) -> bool {
        matches!(self.trace.coverage, Some(Coverage::Gpu(_)))
    }

    pub fn is_slow(&self) -> bool {
        self.flaws.iter().any(|flaw| matches!(flaw, Flaw::Late | Flaw::Coarse | Flaw::Unsettled))
    }

    pub fn covers(&self, coverage: Coverage) -> bool {
        self.trace.coverage == Some(coverage)
    }
}

pub struct Analysis<'a> {
    pub meters: Vec<Meter<'a>>,
    /// The sum of the GPUs that can be read.
    pub gpus: Levels,
    /// Whether any meter saw the load.
    pub saw_load: bool,
    pub is_too_short: bool,
}

impl<'a> Analysis<'a> {
    pub fn of(recording: &'a Recording) -> Self {
        let mut meters: Vec<_> =
            recording.traces.iter().map(|(name, trace)| measure(name, trace, recording)).collect();
        let usable = || meters.iter().filter(|meter| meter.is_usable());
        let gpus = Trace::sum(usable().filter(|meter| meter.is_gpu()).map(|meter| meter.trace));
        let processors = usable().find(|meter| meter.covers(Coverage::Processors));
        let parts = Trace::sum(processors.map(|meter| meter.trace).into_iter().chain([&gpus]));
        let processors = processors.map_or_else(Levels::default, |meter| meter.levels);

        // A command may take a while to start its work. The fast meters show when it does.
        let onset = half_rise(&parts, recording).unwrap_or(recording.load.start).max(recording.load.start);
        let parts_grow = is_still_rising(&parts, recording);
        let is_too_short = recording.load.end - onset < SHORTEST_LOAD;
        for meter in &mut meters {
            time_response(meter, onset, recording);
            if !is_too_short
                && !parts_grow
                && meter.trace.watts_only
                && is_still_rising(meter.trace, recording)
            {
                meter.flaws.push(Flaw::Unsettled);
            }
        }
        let saw_load = meters.iter().any(|meter| meter.levels.clear_rise().is_some());
        let mut analysis = Self { meters, gpus: levels(&gpus, recording), saw_load, is_too_short };
        if !is_too_short {
            analysis.check_following(processors);
            analysis.check_against_parts(processors);
            analysis.check_agreement();
        }
        analysis
    }

    /// The meter that should give the node's total. `selected` wins unless another is clearly better.
    pub fn best(&self, selected: Option<&str>) -> Option<&Meter<'a>> {
        let can_correct = self.has_processors_meter();
        let candidates = self.meters.iter().filter(|meter| meter.is_usable() && !meter.is_gpu());
        candidates.min_by_key(|meter| {
            (
                !meter.covers(Coverage::WholeNode),
                meter.flaws.contains(&Flaw::Unsettled),
                meter.follows_gpus == Some(false),
                meter.is_slow() && !can_correct,
                Some(meter.name) != selected,
            )
        })
    }

    pub fn has_processors_meter(&self) -> bool {
        self.meters.iter().any(|meter| meter.is_usable() && meter.covers(Coverage::Processors))
    }

    /// Finds node meters that do not follow the load, or not the GPUs' part of it.
    fn check_following(&mut self, processors: Levels) {
        let gpu_rise = self.gpus.rise().filter(|&rise| rise >= LEAST_GPU_RISE);
        let others = self.meters.iter().filter(|meter| meter.is_usable() && !meter.is_gpu());
        let largest_rise = others.filter_map(|meter| meter.levels.clear_rise()).reduce(f64::max);
        for meter in self.meters.iter_mut().filter(|meter| has_level(meter)) {
            let Some(rise) = meter.levels.rise() else { continue };
            // What a meter that misses only the GPUs would still show.
            let expected = if gpu_rise.is_some() { processors.clear_rise() } else { largest_rise };
            let never_moves = !meter.trace.has_changed && gpu_rise.is_some() && processors.rise().is_none();
            if expected.is_some_and(|expected| rise < expected / 5.0) || never_moves {
                meter.flaws.push(Flaw::Frozen);
                continue;
            }
            let is_below_gpus = meter.levels.loaded < self.gpus.loaded;
            let follows = gpu_rise.map(|gpus| rise > processors.rise().unwrap_or(0.0) + gpus / 2.0);
            meter.follows_gpus = if is_below_gpus { Some(false) } else { follows };
            meter.flaws.extend((meter.follows_gpus == Some(false)).then_some(Flaw::LeavesGpusOut));
        }
    }

    /// A node uses at least as much as its parts. If no node meter shows that much, RAPL reads too high.
    fn check_against_parts(&mut self, processors: Levels) {
        let Some(processors) = processors.loaded else { return };
        let parts = processors + self.gpus.loaded.unwrap_or(0.0);
        let (low, high): (Vec<_>, Vec<_>) =
            self.node_levels().into_iter().partition(|&(_, level)| level * (1.0 + AGREEMENT / 2.0) < parts);
        let Some(&(first_low, _)) = low.first() else { return };
        match high.first().map(|&(index, _)| self.meters[index].name) {
            Some(witness) => {
                low.iter()
                    .for_each(|&(index, _)| self.meters[index].flaws.push(Flaw::BelowParts(witness.into())));
            }
            None => {
                let flaw = Flaw::AboveNode(self.meters[first_low].name.into());
                let meter = self
                    .meters
                    .iter_mut()
                    .find(|meter| meter.is_usable() && meter.covers(Coverage::Processors));
                meter.into_iter().for_each(|meter| meter.flaws.push(flaw.clone()));
            }
        }
    }

    /// Compares each node meter with the one that most others agree with.
    fn check_agreement(&mut self) {
        let levels = self.node_levels();
        let agrees = |one: f64, other: f64| (one / other - 1.0).abs() <= AGREEMENT;
        let votes = |level: f64| levels.iter().filter(|(_, other)| agrees(*other, level)).count();
        let Some(&(reference, level)) =
            levels.iter().min_by_key(|(_, level)| std::cmp::Reverse(votes(*level)))
        else {
            return;
        };
        let other = self.meters[reference].name;
        for &(index, own) in levels.iter().filter(|(_, own)| !agrees(*own, level)) {
            let is_outvoted = votes(own) < votes(level);
            self.meters[index].flaws.push(Flaw::Disagrees {
                other: other.into(),
                ratio: own / level,
                is_outvoted,
            });
        }
    }

    /// The index and the watts under load of each sound node meter, with the GPUs if it leaves them out.
    fn node_levels(&self) -> Vec<(usize, f64)> {
        let sound = self.meters.iter().enumerate().filter(|(_, meter)| has_level(meter));
        let gpus =
            |meter: &Meter| self.gpus.loaded.filter(|_| meter.follows_gpus == Some(false)).unwrap_or(0.0);
        sound.filter_map(|(index, meter)| Some((index, meter.levels.loaded? + gpus(meter)))).collect()
    }
}

fn has_level(meter: &Meter) -> bool {
    meter.covers(Coverage::WholeNode) && meter.is_usable() && !meter.flaws.contains(&Flaw::Unsettled)
}

/// What a trace shows by itself.
fn measure<'a>(name: &'a str, trace: &'a Trace, recording: &Recording) -> Meter<'a> {
    let mut flaws = Vec::new();
    match trace.last_fault.clone() {
        Some(fault) if trace.failures * 2 > trace.attempts => flaws.push(Flaw::Failing(fault)),
        _ if trace.attempts == 0 || recording.end - trace.last_attempt > 3.0 * trace.read_every + SILENCE => {
            flaws.push(Flaw::Hung);
        }
        _ if !trace.watts_only && !trace.has_changed => flaws.push(Flaw::Frozen),
        fault => flaws.extend(fault.map(Flaw::LostReplies)),
    }
    flaws.extend((trace.spikes > 0).then_some(Flaw::Spikes));
    flaws.extend((trace.coverage == Some(Coverage::Processors)).then_some(Flaw::Partial));
    Meter { name, trace, levels: levels(trace, recording), delay: None, follows_gpus: None, flaws }
}

fn time_response(meter: &mut Meter, onset: f64, recording: &Recording) {
    let trace = meter.trace;
    meter.delay = half_rise(trace, recording).map(|at| (at - onset).max(0.0));
    // Only what our own rate of reading cannot explain is the meter's flaw.
    let is_coarse = trace.refresh.is_some_and(|refresh| refresh > SLOW.max(1.5 * trace.read_every));
    let is_late = meter.delay.is_some_and(|delay| delay > SLOW + trace.read_every / 2.0)
        || trace.window > Some(2.0 * SLOW);
    // A GPU's work may start later than the others'.
    if is_late && !meter.is_gpu() && meter.covers(Coverage::WholeNode) && (trace.watts_only || !is_coarse) {
        meter.flaws.push(Flaw::Late);
    }
    meter.flaws.extend(is_coarse.then_some(Flaw::Coarse));
}

/// Each level is taken from the second half of its phase, when a late meter has caught up. A coarse
/// counter may need the whole phase.
fn levels(trace: &Trace, recording: &Recording) -> Levels {
    let level = |phase: Range<f64>| {
        trace.mean((phase.start + phase.end) / 2.0..phase.end).or_else(|| trace.mean(phase))
    };
    Levels { idle: level(recording.idle_from..recording.load.start), loaded: level(recording.load.clone()) }
}

fn half_rise(trace: &Trace, recording: &Recording) -> Option<f64> {
    let levels = levels(trace, recording);
    trace.first_reaches(levels.idle? + levels.clear_rise()? / 2.0, recording.load.start..recording.end)
}

/// Whether the power grows from the middle of the load to its end, as under a long average.
fn is_still_rising(trace: &Trace, recording: &Recording) -> bool {
    let Range { start, end } = recording.load;
    // The median of several moments, so that noise does not pass for a rise.
    let around = |part: f64| {
        let moments = (0..5).map(|step| start + (end - start) * (part - 0.04 * f64::from(step)));
        quantile(moments.filter_map(|at| trace.shown_at(at)), 0.5)
    };
    let growth = around(1.0).zip(around(0.6)).map(|(last, middle)| last - middle);
    growth.zip(levels(trace, recording).clear_rise()).is_some_and(|(growth, rise)| growth > 0.25 * rise)
}
