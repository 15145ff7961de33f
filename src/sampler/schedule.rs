//! When a meter is next read, and whether it is worth waiting for. It is a function of times alone.

use std::time::Duration;

use crate::energy::{FRESH, Fault, FaultKind, Health, Moment, POWER_WINDOW, Reading, Status, Value};

pub const BACKGROUND: Duration = Duration::from_secs(30);
const WHILE_BUSY: Duration = Duration::from_secs(1);
/// A read that has taken this long is not waited for.
pub const OVERDUE: Duration = Duration::from_millis(250);
/// A meter this slow cannot be read in the time that a step's end may wait.
const SLOW: Duration = Duration::from_millis(210);
/// A step's edge brings a retry forward, but to no sooner than this after the last.
const RETRY_FAILING_AT_EDGE: Duration = Duration::from_secs(1);
const RETRY_ABSENT_AT_EDGE: Duration = Duration::from_secs(5);

/// What the node needs of its meters.
#[derive(Clone, Copy, Debug, Default)]
pub struct Demand {
    /// The latest moment of which a fresh reading was asked for.
    pub edge: Option<Moment>,
    pub steps_run: bool,
    /// Whether two or more jobs share the node.
    pub jobs_share: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Schedule {
    on_bmc: bool,
    /// `EnergyIPMIFrequency`, for a meter on the BMC.
    fixed_period: Option<Duration>,
    asked: Option<Moment>,
    answered: Moment,
    /// While a request is out: when it next counts as a failure.
    expires: Option<Moment>,
    /// Whether the request that is out has been given up.
    abandoned: bool,
    /// How long the last answer took.
    latency: Option<Duration>,
    read_again: bool,
    requests: u32,
    is_counter: bool,
    /// The least time in which one of its counters can wrap.
    wrap_time: Option<Duration>,
}

impl Schedule {
    pub fn new(on_bmc: bool, bmc_period: Option<Duration>) -> Self {
        Self { on_bmc, fixed_period: bmc_period.filter(|_| on_bmc), ..Self::default() }
    }

    pub fn was_asked(&self) -> bool {
        self.asked.is_some()
    }

    /// Whether the last answer was a good reading that came too late to be used.
    pub fn answered_late(&self) -> bool {
        self.read_again
    }

    pub fn answered_within(&self, time: Duration) -> bool {
        !self.on_bmc && self.latency.is_some_and(|latency| latency < time)
    }

    /// Since when a request has been out, if one is.
    pub fn busy_since(&self) -> Option<Moment> {
        self.expires.and(self.asked)
    }

    pub fn ask(&mut self, now: Moment, timeout: Duration) {
        (self.asked, self.expires, self.read_again) = (Some(now), Some(now + timeout), false);
    }

    pub fn expires(&self) -> Option<Moment> {
        self.expires
    }

    /// Gives up on the request that is out. It counts as a further failure after each `timeout`.
    pub fn abandon(&mut self, now: Moment, timeout: Duration) {
        (self.expires, self.abandoned) = (Some(now + timeout), true);
    }

    /// Notes that the meter, asked at `asked`, has answered. False if the answer is to be discarded: it
    /// was given up, or it is a reading so much slower than the last that its time is unknown.
    pub fn answer(&mut self, asked: Moment, now: Moment, reading: Option<(&Reading, u32)>) -> bool {
        let took = now.since(asked);
        let blurred = reading.is_some() && self.latency.is_some_and(|usual| took > 2 * usual + 2 * OVERDUE);
        let abandoned = std::mem::take(&mut self.abandoned);
        (self.asked, self.answered, self.expires, self.latency) = (Some(asked), now, None, Some(took));
        if let Some((reading, requests)) = reading {
            let counters = reading.samples.iter().filter_map(|sample| match sample.value {
                Ok(Value::Counter(counter)) => Some(counter),
                _ => None,
            });
            let wrap_times = counters
                .clone()
                .filter_map(|counter| Some(counter.wrap?.ceiling?.time_for(counter.wrap?.range)));
            (self.requests, self.is_counter, self.wrap_time) =
                (requests, counters.count() > 0, wrap_times.min());
            self.read_again = blurred || abandoned;
        }
        !blurred && !abandoned
    }

    /// When the meter is to be asked, and how much sooner will do if the poller is awake anyway.
    pub fn due(&self, health: &Health, has_power: bool, demand: Demand) -> (Moment, Duration) {
        let Some(asked) = self.asked else { return (Moment::BOOT, Duration::ZERO) };
        if self.read_again || demand.edge.is_some_and(|edge| self.owes(edge, asked, health)) {
            // This is the limit of 20 requests a second.
            return (asked + FRESH * self.requests.max(1), Duration::ZERO);
        }
        match health.retry_after() {
            Some(pause) => (self.answered + pause, pause / 20),
            None if !has_power => (asked + POWER_WINDOW.min(self.period(demand)), Duration::ZERO),
            None => (asked + self.period(demand), self.period(demand) / 20),
        }
    }

    /// Whether the meter is to be asked for the sake of a step's edge.
    fn owes(&self, edge: Moment, asked: Moment, health: &Health) -> bool {
        match (health.status(), &health.fault) {
            (_, None) => asked + FRESH < edge,
            (Status::Present, _) => asked < edge + OVERDUE && !is_fresh(health, edge),
            (Status::Absent, Some(Fault { kind: FaultKind::Unsupported, .. })) => false,
            (Status::Absent, _) => self.answered + RETRY_ABSENT_AT_EDGE <= edge,
            _ => self.answered + RETRY_FAILING_AT_EDGE <= edge,
        }
    }

    fn period(&self, demand: Demand) -> Duration {
        let slow = self.latency > Some(SLOW);
        let each_second = demand.steps_run && (!self.is_counter || !self.on_bmc || demand.jobs_share || slow);
        let period = self.fixed_period.unwrap_or(if each_second { WHILE_BUSY } else { BACKGROUND });
        let within_wrap = self.wrap_time.map_or(period, |time| period.min(time / 2));
        within_wrap.max(WHILE_BUSY / 2).max(FRESH * self.requests)
    }

    /// Whether a step should wait for this meter to be read for `edge`.
    pub fn is_awaited(&self, health: &Health, edge: Moment, now: Moment) -> bool {
        let overdue = self.busy_since().is_some_and(|asked| now.since(asked) >= OVERDUE);
        let timed_out = health.fault.is_some() && self.latency > Some(OVERDUE);
        health.status() == Status::Present && !is_fresh(health, edge) && !overdue && !timed_out
    }
}

fn is_fresh(health: &Health, edge: Moment) -> bool {
    health.last_good.is_some_and(|good| good + FRESH >= edge)
}

#[cfg(test)]
mod tests;
