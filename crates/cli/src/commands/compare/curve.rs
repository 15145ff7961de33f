//! A meter's power over time, from its raw readings. Times are seconds since the recording began.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::energy::{Counter, Coverage, Fault, Reading, Value};

/// A value is a spike if it is this many times its neighbours, and the meter's usual high values too.
const SPIKE: f64 = 4.0;
/// Watts that change less often than this change with the load, and not with the meter's refresh.
const LONGEST_REFRESH: f64 = 16.0;

/// One attempt to read a meter.
pub struct Attempt {
    pub at: f64,
    pub outcome: Result<Reading, Fault>,
}

/// The mean power between two readings. The meter shows it from `to` on.
#[derive(Clone, Copy, Debug)]
struct Span {
    from: f64,
    to: f64,
    watts: f64,
}

#[derive(Clone, Debug, Default)]
pub struct Trace {
    /// The spans of each counted channel, in order. The meter's power is the sum of its channels'.
    channels: Vec<Vec<Span>>,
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
    pub last_attempt: f64,
    pub failures: usize,
    pub last_fault: Option<Fault>,
    /// How many impossible values were left out.
    pub spikes: usize,
}

impl Trace {
    pub fn new(attempts: &[Attempt]) -> Self {
        let mut trace = Self {
            read_every: quantile(attempts.windows(2).map(|pair| pair[1].at - pair[0].at), 0.5).unwrap_or(0.0),
            attempts: attempts.len(),
            last_attempt: attempts.last().map_or(0.0, |attempt| attempt.at),
            ..Self::default()
        };
        let mut channels = BTreeMap::<&str, Vec<(f64, Value)>>::new();
        for Attempt { at, outcome } in attempts {
            let mut fault = outcome.as_ref().err();
            if let Ok(reading) = outcome {
                trace.coverage = Some(reading.coverage);
                trace.window = reading.window.map(|window| window.as_secs_f64());
                for sample in reading.samples.iter().filter(|sample| sample.counted) {
                    channels
                        .entry(&sample.key)
                        .or_default()
                        .extend(sample.value.iter().map(|value| (*at, *value)));
                    fault = fault.or(sample.value.as_ref().err());
                }
            }
            trace.failures += usize::from(fault.is_some());
            trace.last_fault = fault.cloned().or(trace.last_fault);
        }
        channels.values().for_each(|values| trace.add_channel(values));
        trace
    }

    /// The sum of several meters.
    pub fn sum<'a>(traces: impl IntoIterator<Item = &'a Self>) -> Self {
        traces.into_iter().fold(Self::default(), |mut sum, trace| {
            sum.channels.extend_from_slice(&trace.channels);
            Self {
                read_every: sum.read_every.max(trace.read_every),
                last_attempt: sum.last_attempt.max(trace.last_attempt),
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
        let spans: Vec<_> = if is_watts { values } else { &changes }.windows(2).filter_map(span).collect();
        let possible = without_spikes(&spans, !is_watts);
        self.spikes += spans.len() - possible.len();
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

    /// The mean of the spans that lie wholly within `time`.
    pub fn mean(&self, time: Range<f64>) -> Option<f64> {
        self.total(|spans| {
            let later = &spans[spans.partition_point(|span| span.from < time.start)..];
            mean_of(&later[..later.partition_point(|span| span.to <= time.end)])
        })
    }

    /// What the meter shows at `time`.
    pub fn shown_at(&self, time: f64) -> Option<f64> {
        self.total(|spans| {
            spans[..spans.partition_point(|span| span.to <= time)].last().map(|span| span.watts)
        })
    }

    /// When, within `time`, the meter first shows `watts` or more, and keeps that up for a second.
    pub fn first_reaches(&self, watts: f64, time: Range<f64>) -> Option<f64> {
        let mut moments: Vec<_> =
            self.channels.iter().flatten().map(|span| span.to).filter(|at| time.contains(at)).collect();
        moments.sort_by(f64::total_cmp);
        let reached = moments.into_iter().find(|&at| {
            self.shown_at(at).is_some_and(|shown| shown >= watts)
                && self.mean(at..time.end.min(at + 1.0)).is_none_or(|mean| mean >= watts)
        })?;
        // It changed between that reading and the one before.
        Some(reached - self.read_every / 2.0)
    }

    fn total(&self, of_channel: impl Fn(&[Span]) -> Option<f64>) -> Option<f64> {
        self.channels.first().and(self.channels.iter().map(|spans| of_channel(spans)).sum())
    }
}

fn differs(one: Value, other: Value) -> bool {
    match (one, other) {
        (Value::Watts(one, _), Value::Watts(other, _)) => one != other,
        _ => one != other,
    }
}

/// `None` for a counter that went back and cannot wrap.
fn span(pair: &[(f64, Value)]) -> Option<Span> {
    let [(from, before), (to, after)] = *pair else { return None };
    let watts = match (before, after) {
        (_, Value::Watts(power, _)) => power.as_f64(),
        (Value::Counter(before), Value::Counter(Counter { energy, wrap })) => {
            let lap = if energy < before.energy { wrap?.range.as_f64() } else { 0.0 };
            (lap + energy.as_f64() - before.energy.as_f64()) / (to - from)
        }
        (Value::Watts(..), Value::Counter(_)) => return None,
    };
    (to > from && watts >= 0.0).then_some(Span { from, to, watts })
}

/// A counter's reset looks like a wrap, and so like a spike.
fn without_spikes(spans: &[Span], is_counter: bool) -> Vec<Span> {
    let usual_high = quantile(spans.iter().map(|span| span.watts), 0.8).unwrap_or(0.0);
    let around = |index: usize, reach: usize| index.saturating_sub(reach)..spans.len().min(index + reach + 1);
    let is_spike = |index: usize| {
        let near = around(index, 2).filter(|&other| other != index).map(|other| spans[other].watts);
        let most = SPIKE * usual_high.max(quantile(near, 0.7).unwrap_or(f64::INFINITY));
        // A reply that is held up only moves some of a counter's energy into the span next to it.
        spans[index].watts > most && (!is_counter || mean_of(&spans[around(index, 1)]) > Some(most))
    };
    (0..spans.len()).filter(|&index| !is_spike(index)).map(|index| spans[index]).collect()
}

fn mean_of(spans: &[Span]) -> Option<f64> {
    let seconds: f64 = spans.iter().map(|span| span.to - span.from).sum();
    let joules: f64 = spans.iter().map(|span| span.watts * (span.to - span.from)).sum();
    (seconds > 0.0).then(|| joules / seconds)
}

/// The value below which the fraction `part` of `values` lies, rounded down.
pub fn quantile(values: impl Iterator<Item = f64>, part: f64) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get((values.len().checked_sub(1)? as f64 * part) as usize).copied()
}
