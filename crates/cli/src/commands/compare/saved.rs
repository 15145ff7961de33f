//! A comparison's readings as a trace, in which the load is a step.

use std::ops::Range;
use std::time::Duration;

use super::Attempts;
use super::trace::Attempt;
use crate::config::Settings;
use crate::energy::Moment;
use crate::trace::{self, Entry, Item, StepEvent};

const STEP: &str = "load";
/// The step's end follows the readings that are taken within this time of it. Slurm waits about as long.
const LAST_READINGS: f64 = 0.2;

pub fn to_csv(meters: &Attempts, load: &Range<f64>, settings: &Settings) -> String {
    let moment = |seconds| Moment::BOOT + Duration::from_secs_f64(seconds);
    let entry = |now, at, item| Entry { now: moment(now), at: moment(at), item };
    let mut entries: Vec<_> = trace::start(settings).into_iter().map(|item| entry(0.0, 0.0, item)).collect();
    for (meter, attempts) in meters {
        entries.extend(attempts.iter().map(|Attempt { at, outcome }| match outcome.clone() {
            Ok(reading) => entry(*at, *at, Item::Reading(meter.clone(), reading)),
            Err(fault) => entry(*at, *at, Item::Failure(meter.clone(), fault)),
        }));
    }
    if !load.is_empty() {
        entries.push(entry(load.start, load.start, Item::Step(STEP.into(), StepEvent::Begin)));
        entries.push(entry(load.end + LAST_READINGS, load.end, Item::Step(STEP.into(), StepEvent::End)));
    }
    entries.sort_by_key(|entry| entry.now);
    trace::header() + &trace::to_csv(&entries, Moment::BOOT)
}
