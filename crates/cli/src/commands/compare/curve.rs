//! A meter's power over time, from its raw readings. Times are seconds since the recording began.

use std::collections::BTreeMap;
use std::ops::Range;

use sjoule_energy::{Counter, Coverage, Fault, Reading, Value};

/// A value is a spike if it is this many times higher than both its neighbours and the meter's usual high values.
const SPIKE: f64 = 4.0;
/// If the watts change more seldom than this, in seconds, the load is changing. It is not the meter's refresh.
const LONGEST_REFRESH: f64 = 16.0;

/// One attempt to read a meter.
pub struct Attempt {
    pub at: f64,
    pub outcome: Result<Reading, Fault>,
}

/// The mean power between two readings. The meter shows it from `to` on.
#[derive(Clone, Copy, Debug)]
struct Segment {
    from: f64,
    to: f64,
    watts: f64,
}

#[derive(Clone, Debug, Default)]
pub struct Curve {
    /// The segments of each counted channel, in order. The meter's power is the sum of its channels'.
    channels: Vec<Vec<Segment>>,
    pub coverage: Option<Coverage>,
    pub watts_only: bool,
    /// The time over which the meter says that it averages.
    pub window: Option<f64>,
    /// The usual time between two attempts.
    pub read_every: f64,
    /// The usual time between two changes of its value. It is never less than `read_every`.
    pub refresh: Option<f64>,
    pub has_changed: bool,
    pub attempts: usize,
    /// The time of the last reply that was not an error as a whole.
    pub last_reading: f64,
    pub failures: usize,
    pub last_fault: Option<Fault>,
    /// How many impossible values were left out.
    pub spikes: usize,
}

impl Curve {
    pub fn new(attempts: &[Attempt]) -> Self {
        let mut curve = Self {
            read_every: quantile(attempts.windows(2).map(|pair| pair[1].at - pair[0].at), 0.5).unwrap_or(0.0),
            attempts: attempts.len(),
            ..Self::default()
        };
        let mut channels = BTreeMap::<&str, Vec<(f64, Value)>>::new();
        for Attempt { at, outcome } in attempts {
            let mut fault = outcome.as_ref().err();
            if let Ok(reading) = outcome {
                curve.last_reading = *at;
                curve.coverage = Some(reading.coverage);
                curve.window = reading.window.map(|window| window.as_secs_f64());
                for sample in reading.samples.iter().filter(|sample| sample.counted) {
                    channels
                        .entry(&sample.key)
                        .or_default()
                        .extend(sample.value.iter().map(|value| (*at, *value)));
                    fault = fault.or(sample.value.as_ref().err());
                }
            }
            curve.failures += usize::from(fault.is_some());
            curve.last_fault = fault.cloned().or(curve.last_fault);
        }
        channels.values().for_each(|values| curve.add_channel(values));
        curve
    }

    /// The sum of several meters.
    pub fn sum<'a>(curves: impl IntoIterator<Item = &'a Self>) -> Self {
        curves.into_iter().fold(Self::default(), |mut sum, curve| {
            sum.channels.extend_from_slice(&curve.channels);
            Self {
                read_every: sum.read_every.max(curve.read_every),
                last_reading: sum.last_reading.max(curve.last_reading),
                ..sum
            }
        })
    }

    fn add_channel(&mut self, values: &[(f64, Value)]) {
        let changes: Vec<_> = values.windows(2).filter(|pair| differs(pair[0].1, pair[1].1)).collect();
        // Where most readings find no change, a change happened at some time between its two readings.
        let is_coarse = changes.len() * 10 < values.len() * 9;
        let time_of =
            |pair: &[(f64, Value)]| if is_coarse { (pair[0].0 + pair[1].0) / 2.0 } else { pair[1].0 };
        let changes: Vec<_> = changes.into_iter().map(|pair| (time_of(pair), pair[1].1)).collect();
        let is_watts = values.iter().any(|(_, value)| matches!(value, Value::Watts(..)));
        let segments: Vec<_> =
            if is_watts { values } else { &changes }.windows(2).filter_map(segment).collect();
        let possible = without_spikes(&segments, !is_watts);
        self.spikes += segments.len() - possible.len();
        self.channels.push(possible);
        self.watts_only |= is_watts;
        self.has_changed |= !changes.is_empty();

        // A value can stay the same by chance, so the shorter intervals are the true ones.
        let intervals: Vec<_> = changes.windows(2).map(|pair| pair[1].0 - pair[0].0).collect();
        if let Some(short) = quantile(intervals.iter().copied(), 0.25).filter(|_| intervals.len() > 1) {
            let usual: Vec<_> =
                intervals.into_iter().filter(|&time| time <= short + 1.5 * self.read_every).collect();
            let refresh = usual.iter().sum::<f64>() / usual.len() as f64;
            if !is_watts || refresh < LONGEST_REFRESH {
                self.refresh = Some(refresh.max(self.refresh.unwrap_or(self.read_every)));
            }
        }
    }

    /// The mean of the segments that lie wholly within `time`.
    pub fn mean(&self, time: Range<f64>) -> Option<f64> {
        self.total(|segments| {
            let later = &segments[segments.partition_point(|segment| segment.from < time.start)..];
            mean_of(&later[..later.partition_point(|segment| segment.to <= time.end)])
        })
    }

    /// What the meter shows at `time`.
    pub fn shown_at(&self, time: f64) -> Option<f64> {
        self.total(|segments| {
            segments[..segments.partition_point(|segment| segment.to <= time)]
                .last()
                .map(|segment| segment.watts)
        })
    }

    /// When, within `time`, the meter first shows `watts` or more, and keeps that up for a second.
    pub fn first_reaches(&self, watts: f64, time: Range<f64>) -> Option<f64> {
        let mut moments: Vec<_> =
            self.channels.iter().flatten().map(|segment| segment.to).filter(|at| time.contains(at)).collect();
        moments.sort_by(f64::total_cmp);
        let reached = moments.into_iter().find(|&at| {
            self.shown_at(at).is_some_and(|shown| shown >= watts)
                && self.mean(at..time.end.min(at + 1.0)).is_none_or(|mean| mean >= watts)
        })?;
        // It changed between that reading and the one before.
        Some(reached - self.read_every / 2.0)
    }

    fn total(&self, of_channel: impl Fn(&[Segment]) -> Option<f64>) -> Option<f64> {
        self.channels.first().and(self.channels.iter().map(|segments| of_channel(segments)).sum())
    }
}

fn differs(one: Value, other: Value) -> bool {
    match (one, other) {
        (Value::Watts(one, _), Value::Watts(other, _)) => one != other,
        _ => one != other,
    }
}

/// `None` for a counter that went back and cannot wrap.
fn segment(pair: &[(f64, Value)]) -> Option<Segment> {
    let [(from, before), (to, after)] = *pair else { return None };
    let watts = match (before, after) {
        (_, Value::Watts(power, _)) => power.as_f64(),
        (Value::Counter(before), Value::Counter(Counter { energy, wrap })) => {
            let wrapped = if energy < before.energy { wrap?.range.as_f64() } else { 0.0 };
            (wrapped + energy.as_f64() - before.energy.as_f64()) / (to - from)
        }
        (Value::Watts(..), Value::Counter(_)) => return None,
    };
    (to > from && watts >= 0.0).then_some(Segment { from, to, watts })
}

/// This also removes a counter's reset, which is read as a wrap and so gives a spike.
fn without_spikes(segments: &[Segment], is_counter: bool) -> Vec<Segment> {
    let usual_high = quantile(segments.iter().map(|segment| segment.watts), 0.8).unwrap_or(0.0);
    let around =
        |index: usize, reach: usize| index.saturating_sub(reach)..segments.len().min(index + reach + 1);
    let is_spike = |index: usize| {
        let near = around(index, 2).filter(|&other| other != index).map(|other| segments[other].watts);
        let most = SPIKE * usual_high.max(quantile(near, 0.7).unwrap_or(f64::INFINITY));
        // A late reply only moves some of a counter's energy into the segment next to it.
        segments[index].watts > most && (!is_counter || mean_of(&segments[around(index, 1)]) > Some(most))
    };
    (0..segments.len()).filter(|&index| !is_spike(index)).map(|index| segments[index]).collect()
}

fn mean_of(segments: &[Segment]) -> Option<f64> {
    let seconds: f64 = segments.iter().map(|segment| segment.to - segment.from).sum();
    let joules: f64 = segments.iter().map(|segment| segment.watts * (segment.to - segment.from)).sum();
    (seconds > 0.0).then(|| joules / seconds)
}

/// The value below which the fraction `part` of `values` lies, rounded down.
pub fn quantile(values: impl Iterator<Item = f64>, part: f64) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get((values.len().checked_sub(1)? as f64 * part) as usize).copied()
}
