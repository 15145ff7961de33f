//! When a meter is next read, and whether it is worth waiting for. It is a function of times alone.

use std::time::Duration;

use sjoule_energy::{FRESH, FaultKind, Health, Moment, Reading, Status, Value};

use crate::meter::{Link, NETWORK_PERIOD};

/// The time between readings on an empty node, and on a busy one.
pub const BACKGROUND: Duration = Duration::from_secs(30);
const WHILE_BUSY: Duration = Duration::from_secs(1);
/// A read that has taken this long is not waited for.
pub const OVERDUE: Duration = Duration::from_millis(250);
/// A meter this slow cannot be read in the time that a step's end may wait.
const SLOW: Duration = Duration::from_millis(210);
/// A step's edge brings a retry forward, but to no sooner than this after the last.
const RETRY_FAILING_AT_EDGE: Duration = Duration::from_secs(1);
const RETRY_ABSENT_AT_EDGE: Duration = Duration::from_secs(5);
/// A counter that moves every millisecond is read anew for a step's edge, unless it was read this soon before. One
/// step can begin 30 ms after another has ended, so a reading as old as `FRESH` could mix their loads.
const EXACT: Duration = Duration::from_millis(2);
/// Such a counter can be read `BURST` times at once, and then once in `PACE`. That makes at most 20 in any second.
const BURST: u32 = 4;
const PACE: Duration = Duration::from_micros(62_500);
/// The node counts as busy for this long after its last step, so that a late meter's falling watts are read.
const AFTER_STEPS: Duration = Duration::from_secs(15);

/// When steps have run on the node.
#[derive(Clone, Copy, Debug)]
pub struct Activity {
    busy_until: Moment,
    /// The start of the first step since the sampler began, or since the node last stopped being busy.
    pub first_step: Option<Moment>,
}

impl Activity {
    pub fn new(now: Moment) -> Self {
        Self { busy_until: now + AFTER_STEPS, first_step: None }
    }

    /// Notes that a step runs.
    pub fn note_steps(&mut self, now: Moment) {
        self.first_step = self.first_step.filter(|_| self.is_busy(now)).or(Some(now));
        self.busy_until = now + AFTER_STEPS;
    }

    pub fn is_busy(&self, now: Moment) -> bool {
        now < self.busy_until
    }
}

/// What the node needs of one meter.
#[derive(Clone, Copy, Debug, Default)]
pub struct Demand {
    /// The latest moment for which someone has asked for a fresh reading.
    pub edge: Option<Moment>,
    /// Whether a step runs or has just ended, or the meter's power is not known yet.
    pub is_busy: bool,
    /// Whether its last reading needs another: it was surprising, or a step waits for a new counter to move.
    pub confirm: bool,
}

#[derive(Clone, Debug)]
pub struct Schedule {
    link: Link,
    /// `EnergyIPMIFrequency`, for a meter on the BMC.
    fixed_period: Option<Duration>,
    asked: Option<Moment>,
    answered: Moment,
    /// If the last request was for a mark: the time of the last that was not. So marks move no periodic reading.
    before_marks: Option<Moment>,
    marked_at: Moment,
    /// The least time that a good reading has taken.
    fastest: Duration,
    /// While a request is running: when it next counts as a failure.
    expires: Option<Moment>,
    /// Whether the running request has been given up.
    abandoned: bool,
    /// How long the last answer took, and the last good reading.
    latency: Duration,
    read_latency: Option<Duration>,
    read_again: bool,
    requests: u32,
    /// The least time in which one of its counters can wrap.
    wrap_time: Option<Duration>,
    /// Only for a counter that moves every millisecond: when it may next be read, by `BURST` and `PACE`.
    allowed: Option<Moment>,
}

impl Schedule {
    /// `is_exact` says that the meter is a counter that moves every millisecond.
    pub fn new(link: Link, bmc_period: Option<Duration>, is_exact: bool) -> Self {
        Self {
            link,
            fixed_period: bmc_period.filter(|_| link != Link::Kernel),
            asked: None,
            answered: Moment::BOOT,
            before_marks: None,
            marked_at: Moment::BOOT,
            fastest: Duration::MAX,
            expires: None,
            abandoned: false,
            latency: Duration::ZERO,
            read_latency: None,
            read_again: false,
            requests: 1,
            wrap_time: None,
            allowed: is_exact.then_some(Moment::BOOT),
        }
    }

    pub fn was_asked(&self) -> bool {
        self.asked.is_some()
    }

    /// Whether the last answer was a good reading that came too late to be used.
    pub fn answered_late(&self) -> bool {
        self.read_again
    }

    /// Whether it is one of the kernel's meters, and its last answer, if any, took less than `time`.
    pub fn is_quicker_than(&self, time: Duration) -> bool {
        self.link == Link::Kernel && self.latency < time
    }

    /// Since when a request has been running, if one is.
    pub fn busy_since(&self) -> Option<Moment> {
        self.expires.and(self.asked)
    }

    pub fn ask(&mut self, now: Moment, timeout: Duration) {
        (self.asked, self.expires, self.read_again) = (Some(now), Some(now + timeout), false);
        self.allowed = self.allowed.map(|allowed| allowed.max(now - (BURST - 1) * PACE) + PACE);
        self.before_marks = None;
    }

    pub fn ask_for_mark(&mut self, now: Moment, timeout: Duration) {
        let before_marks = self.before_marks.or(self.asked);
        self.ask(now, timeout);
        (self.before_marks, self.marked_at) = (before_marks, now);
    }

    pub fn is_for_mark(&self) -> bool {
        self.before_marks.is_some()
    }

    /// Whether to read the meter now for a job's `mark`. A mark waits for no turn, and takes none that a step may need.
    pub fn needs_reading_for_mark(&self, mark: Moment, now: Moment) -> bool {
        let Some(asked) = self.asked else { return false };
        match self.allowed {
            Some(allowed) => asked + EXACT < mark && allowed + PACE <= now,
            // A step shares a reading that began within `FRESH`. Behind a slower one it would wait, so those are rare.
            None => {
                let is_brief = self.fastest <= FRESH && self.requests == 1;
                asked + FRESH * self.requests < mark
                    && (is_brief || self.marked_at + WHILE_BUSY <= now + FRESH)
            }
        }
    }

    /// Whether it answers within the time that a step's end may wait.
    pub fn is_quick(&self) -> bool {
        self.link != Link::Network && self.latency <= SLOW
    }

    pub fn expires(&self) -> Option<Moment> {
        self.expires
    }

    /// Gives up on the running request. It counts as a further failure after each `timeout`.
    pub fn abandon(&mut self, now: Moment, timeout: Duration) {
        (self.expires, self.abandoned) = (Some(now + timeout), true);
    }

    /// Notes that the meter, asked at `asked`, has answered. False if the answer is to be discarded: it was given
    /// up, or it is a reading so much slower than the last that its time is unknown.
    pub fn answer(&mut self, asked: Moment, now: Moment, reading: Option<(&Reading, u32)>) -> bool {
        let took = now.since(asked);
        let abandoned = std::mem::take(&mut self.abandoned);
        (self.asked, self.answered, self.expires, self.latency) = (Some(asked), now, None, took);
        let Some((reading, requests)) = reading else { return !abandoned };
        self.fastest = self.fastest.min(took);
        let is_much_slower =
            self.read_latency.replace(took).is_some_and(|usual| took > 2 * usual + 2 * OVERDUE);
        let wrap_times = reading.samples.iter().filter_map(|sample| match sample.value {
            Ok(Value::Counter(counter)) => Some(counter.wrap?.ceiling?.time_for(counter.wrap?.range)),
            _ => None,
        });
        // Over the network the next reading is seconds away, and the watts are a mean over seconds anyway.
        self.read_again = abandoned || (is_much_slower && self.link != Link::Network);
        (self.requests, self.wrap_time) = (requests.max(1), wrap_times.min());
        !self.read_again
    }

    /// When to read the meter next, and how much earlier it may be read if the poller is awake anyway.
    pub fn due(&self, health: &Health, demand: Demand) -> (Moment, Duration) {
        let Some(asked) = self.asked else { return (Moment::BOOT, Duration::ZERO) };
        let is_needed_for_edge = demand.edge.is_some_and(|edge| self.needs_reading_for(edge, asked, health));
        // This is the limit of 20 requests a second.
        let soonest = match self.allowed {
            _ if self.link == Link::Network => asked + NETWORK_PERIOD,
            Some(allowed) if is_needed_for_edge && health.fault.is_none() => allowed,
            allowed => (asked + FRESH * self.requests).max(allowed.unwrap_or(asked)),
        };
        let is_urgent = is_needed_for_edge || (demand.confirm && health.fault.is_none());
        let (due, period) = match health.retry_after() {
            _ if self.read_again || (is_urgent && self.link != Link::Network) => {
                return (soonest, Duration::ZERO);
            }
            // The time that the failed request took counts toward the pause, up to half of it.
            Some(pause) => ((asked + pause).max(self.answered + pause / 2), pause),
            None => (self.before_marks.unwrap_or(asked) + self.period(demand), self.period(demand)),
        };
        (due.max(soonest), (period / 20).min(due.since(soonest)))
    }

    /// Whether a step's start or end at `edge` needs a new reading of this meter.
    fn needs_reading_for(&self, edge: Moment, asked: Moment, health: &Health) -> bool {
        match (health.status(), health.fault.as_ref().map(|fault| fault.kind)) {
            (_, None) => asked + self.greatest_age(edge) < edge,
            (Status::Present, _) => asked < edge + OVERDUE && !self.is_fresh(health, edge),
            (Status::Absent, Some(FaultKind::Unsupported)) => false,
            (Status::Absent, _) => self.answered + RETRY_ABSENT_AT_EDGE <= edge,
            _ => self.answered + RETRY_FAILING_AT_EDGE <= edge,
        }
    }

    fn period(&self, demand: Demand) -> Duration {
        let period = self.fixed_period.unwrap_or(if demand.is_busy { WHILE_BUSY } else { BACKGROUND });
        self.wrap_time.map_or(period, |time| period.min(time / 2)).max(WHILE_BUSY / 2)
    }

    /// Whether a reading for `at` is on its way, and worth waiting for.
    pub fn is_awaited(&self, health: &Health, demand: Demand, at: Moment, now: Moment) -> bool {
        let is_coming = self
            .busy_since()
            .map_or_else(|| self.due(health, demand).0 < at + SLOW, |asked| now.since(asked) < OVERDUE);
        health.status() == Status::Present
            && self.is_quick()
            && is_coming
            && (demand.confirm || !self.is_fresh(health, at))
    }

    fn is_fresh(&self, health: &Health, edge: Moment) -> bool {
        health.last_good.is_some_and(|good| good + self.greatest_age(edge) >= edge)
    }

    /// The age of the oldest reading that still counts as fresh for `edge`.
    fn greatest_age(&self, edge: Moment) -> Duration {
        let is_read_for_this_edge = |allowed| allowed <= edge || self.asked >= Some(edge);
        if self.allowed.is_some_and(is_read_for_this_edge) { EXACT } else { FRESH }
    }
}

#[cfg(test)]
mod tests;
