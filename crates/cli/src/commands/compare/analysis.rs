//! What the curves say about each meter, and which one to trust. It does no I/O.

use std::ops::Range;

use sjoule_energy::{Coverage, Fault};

use super::curve::{Curve, quantile};

/// A late meter needs a load of this many seconds to show its level.
pub const SHORTEST_LOAD: f64 = 10.0;
/// A smaller rise is noise: in watts, and as a fraction of the idle power.
const LEAST_RISE_WATTS: f64 = 10.0;
const LEAST_RISE_FRACTION: f64 = 0.05;
/// The GPUs must rise this far, in watts, to tell whether a meter follows them.
const LEAST_GPU_RISE: f64 = 50.0;
/// A delay or a refresh of more seconds than this makes the figure of a short step wrong.
const SLOW: f64 = 0.7;
/// Meters agree if they are within this fraction of each other.
const AGREEMENT: f64 = 0.1;
/// A meter that has given no reading for three of its periods and this many seconds has stopped answering.
const SILENCE: f64 = 3.0;

/// The meters' curves, best meter first, and the times of the test in seconds.
pub struct Recording {
    pub curves: Vec<(String, Curve)>,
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
    /// The processors and the GPUs together read more than the named meter of the whole node.
    AboveNode(String),
    /// It reads less than the processors and the GPUs together, and the named meter does not.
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
        let least = LEAST_RISE_WATTS.max(LEAST_RISE_FRACTION * self.idle?);
        self.rise().filter(|&rise| rise >= least)
    }
}

pub struct MeterResult<'a> {
    pub name: &'a str,
    pub curve: &'a Curve,
    pub levels: Levels,
    /// The seconds from the start of the load until it showed half of its rise.
    pub delay: Option<f64>,
    pub follows_gpus: Option<bool>,
    pub flaws: Vec<Flaw>,
}

impl MeterResult<'_> {
    pub fn is_usable(&self) -> bool {
        !self.flaws.iter().any(Flaw::is_fatal)
    }

    pub fn is_gpu(&self) -> bool {
        matches!(self.curve.coverage, Some(Coverage::Gpu(_)))
    }

    fn can_measure_processors(&self) -> bool {
        self.is_usable() && self.covers(Coverage::Processors)
    }

    pub fn is_slow(&self) -> bool {
        self.flaws.iter().any(|flaw| matches!(flaw, Flaw::Late | Flaw::Coarse | Flaw::Unsettled))
    }

    pub fn covers(&self, coverage: Coverage) -> bool {
        self.curve.coverage == Some(coverage)
    }
}

pub struct Analysis<'a> {
    pub meters: Vec<MeterResult<'a>>,
    /// The sum of the GPUs that can be read.
    pub gpus: Levels,
    /// Whether any meter saw the load.
    pub saw_load: bool,
    pub is_too_short: bool,
}

impl<'a> Analysis<'a> {
    pub fn of(recording: &'a Recording) -> Self {
        let mut meters: Vec<_> =
            recording.curves.iter().map(|(name, curve)| measure(name, curve, recording)).collect();
        let gpus = sum_of_gpus(&meters);
        let processors = meters.iter().find(|meter| meter.can_measure_processors());
        let parts = Curve::sum(processors.map(|meter| meter.curve).into_iter().chain([&gpus]));
        let processors = processors.map_or_else(Levels::default, |meter| meter.levels);

        // A command may take a while to start its work. The fast meters show when it does.
        let onset = half_rise(&parts, recording).unwrap_or(recording.load.start).max(recording.load.start);
        let parts_grow = is_still_rising(&parts, recording);
        let is_too_short = recording.load.end - onset < SHORTEST_LOAD;
        for meter in &mut meters {
            check_timing(meter, onset, recording);
            if !is_too_short
                && !parts_grow
                && meter.curve.watts_only
                && is_still_rising(meter.curve, recording)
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
    pub fn best(&self, selected: Option<&str>) -> Option<&MeterResult<'a>> {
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
        self.meters.iter().any(MeterResult::can_measure_processors)
    }

    /// Finds node meters that do not follow the load, or not the GPUs' part of it.
    fn check_following(&mut self, processors: Levels) {
        let gpu_rise = self.gpus.rise().filter(|&rise| rise >= LEAST_GPU_RISE);
        let others = self.meters.iter().filter(|meter| meter.is_usable() && !meter.is_gpu());
        let largest_rise = others.filter_map(|meter| meter.levels.clear_rise()).reduce(f64::max);
        for meter in self.meters.iter_mut().filter(|meter| has_level(meter)) {
            let Some(rise) = meter.levels.rise() else { continue };
            // A meter that leaves out the GPUs would still show this rise.
            let expected = if gpu_rise.is_some() { processors.clear_rise() } else { largest_rise };
            let never_moves = !meter.curve.has_changed && gpu_rise.is_some() && processors.rise().is_none();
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
            Some(other) => {
                for (index, _) in low {
                    self.meters[index].flaws.push(Flaw::BelowParts(other.into()));
                }
            }
            None => {
                let flaw = Flaw::AboveNode(self.meters[first_low].name.into());
                if let Some(meter) = self.meters.iter_mut().find(|meter| meter.can_measure_processors()) {
                    meter.flaws.push(flaw);
                }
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

    /// The index and the watts under load of each usable node meter, with the GPUs if it leaves them out.
    fn node_levels(&self) -> Vec<(usize, f64)> {
        let usable = self.meters.iter().enumerate().filter(|(_, meter)| has_level(meter));
        let gpus = |meter: &MeterResult| {
            self.gpus.loaded.filter(|_| meter.follows_gpus == Some(false)).unwrap_or(0.0)
        };
        usable.filter_map(|(index, meter)| Some((index, meter.levels.loaded? + gpus(meter)))).collect()
    }
}

/// The power of all GPUs that can be read.
pub fn sum_of_gpus(meters: &[MeterResult]) -> Curve {
    Curve::sum(meters.iter().filter(|meter| meter.is_usable() && meter.is_gpu()).map(|meter| meter.curve))
}

fn has_level(meter: &MeterResult) -> bool {
    meter.covers(Coverage::WholeNode) && meter.is_usable() && !meter.flaws.contains(&Flaw::Unsettled)
}

/// The levels and flaws that need no comparison with another meter.
fn measure<'a>(name: &'a str, curve: &'a Curve, recording: &Recording) -> MeterResult<'a> {
    let mut flaws = Vec::new();
    match curve.last_fault.clone() {
        Some(fault) if curve.failures * 2 > curve.attempts => flaws.push(Flaw::Failing(fault)),
        _ if curve.attempts == 0 || recording.end - curve.last_reading > 3.0 * curve.read_every + SILENCE => {
            flaws.push(Flaw::Hung);
        }
        _ if !curve.watts_only && !curve.has_changed => flaws.push(Flaw::Frozen),
        fault => flaws.extend(fault.map(Flaw::LostReplies)),
    }
    flaws.extend((curve.spikes > 0).then_some(Flaw::Spikes));
    flaws.extend((curve.coverage == Some(Coverage::Processors)).then_some(Flaw::Partial));
    MeterResult { name, curve, levels: levels(curve, recording), delay: None, follows_gpus: None, flaws }
}

fn check_timing(meter: &mut MeterResult, onset: f64, recording: &Recording) {
    let curve = meter.curve;
    meter.delay = half_rise(curve, recording).map(|at| (at - onset).max(0.0));
    // Our own period between readings also causes a delay. Do not blame that on the meter.
    let is_coarse = curve.refresh.is_some_and(|refresh| refresh > SLOW.max(1.5 * curve.read_every));
    let is_late = meter.delay.is_some_and(|delay| delay > SLOW + curve.read_every / 2.0)
        || curve.window > Some(2.0 * SLOW);
    // A GPU is never called late, because its work may start later.
    if is_late && meter.covers(Coverage::WholeNode) && (curve.watts_only || !is_coarse) {
        meter.flaws.push(Flaw::Late);
    }
    meter.flaws.extend(is_coarse.then_some(Flaw::Coarse));
}

/// Each level is taken from the second half of its phase, when a late meter has caught up. A coarse
/// counter may need the whole phase.
fn levels(curve: &Curve, recording: &Recording) -> Levels {
    let level = |phase: Range<f64>| {
        curve.mean((phase.start + phase.end) / 2.0..phase.end).or_else(|| curve.mean(phase))
    };
    Levels { idle: level(recording.idle_from..recording.load.start), loaded: level(recording.load.clone()) }
}

fn half_rise(curve: &Curve, recording: &Recording) -> Option<f64> {
    let levels = levels(curve, recording);
    curve.first_reaches(levels.idle? + levels.clear_rise()? / 2.0, recording.load.start..recording.end)
}

/// Whether the power grows from the middle of the load to its end, as under a long average.
fn is_still_rising(curve: &Curve, recording: &Recording) -> bool {
    let Range { start, end } = recording.load;
    // The median of several moments, so that noise is not taken for a rise.
    let around = |part: f64| {
        let moments = (0..5).map(|step| start + (end - start) * (part - 0.04 * f64::from(step)));
        quantile(moments.filter_map(|at| curve.shown_at(at)), 0.5)
    };
    let growth = around(1.0).zip(around(0.6)).map(|(last, middle)| last - middle);
    growth.zip(levels(curve, recording).clear_rise()).is_some_and(|(growth, rise)| growth > 0.25 * rise)
}
