//! Writes the ledger's events to the log. What can happen at every reading gets one line a day.

use std::collections::BTreeMap;
use std::time::Duration;

use log::Level;
use sjoule_energy::meters::counter::CounterEvent;
use sjoule_energy::{Event, EventKind, JobId, Moment};

use crate::logging;

const REPEAT_AFTER: Duration = Duration::from_secs(24 * 3600);

#[derive(Default)]
pub struct EventLog {
    /// When each topic last got a line.
    told: BTreeMap<String, Moment>,
}

impl EventLog {
    pub fn write(&mut self, event: Event, now: Moment) {
        let (level, text) = self.line(event, now);
        logging::write(level, format_args!("{text}"));
    }

    pub fn line(&mut self, Event { meter, channel, kind }: Event, now: Moment) -> (Level, String) {
        let subject =
            channel.filter(|key| key != "node").map_or(meter.clone(), |key| format!("{meter} ({key})"));
        let (level, text) = describe(&kind);
        let topic = match &kind {
            EventKind::Absent(_)
            | EventKind::Failing(..)
            | EventKind::AttemptFailed(_)
            | EventKind::Recovered
            | EventKind::FollowsGpus(_)
            | EventKind::RaplReadsHigh(_) => None,
            EventKind::Warning(text) => Some(format!("{subject} {text}")),
            EventKind::Counter(event) => {
                Some(format!("{subject} counter {:?}", std::mem::discriminant(event)))
            }
            other => Some(format!("{subject} {:?}", std::mem::discriminant(other))),
        };
        (topic.map_or(level, |topic| self.throttled(level, topic, now)), format!("{subject}: {text}"))
    }

    pub fn unreadable_job(&mut self, job: JobId, now: Moment) {
        logging::write(
            self.throttled(Level::Warn, "survey".into(), now),
            format_args!(
                "cannot read the CPU time of job {job} from its cgroup or from /proc; the jobs split the node equally while that lasts"
            ),
        );
    }

    fn throttled(&mut self, level: Level, topic: String, now: Moment) -> Level {
        self.told.retain(|_, &mut told| now.since(told) < REPEAT_AFTER);
        if self.told.contains_key(&topic) {
            return Level::Trace;
        }
        self.told.insert(topic, now);
        level
    }
}

fn describe(kind: &EventKind) -> (Level, String) {
    match kind {
        EventKind::Absent(fault) => (Level::Debug, format!("absent: {fault}")),
        EventKind::Failing(fault, None) => (Level::Error, fault.to_string()),
        EventKind::Failing(fault, Some(power)) => (Level::Error, format!("{fault}; estimating from {power} until it answers")),
        EventKind::AttemptFailed(fault) => (Level::Trace, fault.to_string()),
        EventKind::Recovered => (Level::Info, "the meter works again".into()),
        EventKind::DroppedReading(fault) => (Level::Warn, format!("dropped a reading: {fault}")),
        EventKind::ChannelSkipped(fault) => (Level::Warn, format!("{fault}; bridging with recent power")),
        EventKind::Warning(text) => (Level::Warn, text.clone()),
        EventKind::Counter(event) => describe_counter(*event),
        EventKind::SpikeDropped => (Level::Warn, "dropped a surprising reading, which the next one did not confirm".into()),
        EventKind::FollowsGpus(true) => (Level::Info, "it follows the GPUs' load after all, so it covers them".into()),
        EventKind::FollowsGpus(false) => (
            Level::Warn,
            "it does not follow the GPUs' load, so it leaves them out; they are added from now on unless EnergyGPUs forbids it; \
             set EnergyGPUs=separate to add them from the start"
                .into(),
        ),
        EventKind::BelowItsParts { meter, parts } => (
            Level::Warn,
            format!("it reads {meter}, but the processors and GPUs alone read {parts}; charging more than it reads; run `sjoule compare`"),
        ),
        EventKind::RaplReadsHigh(Some(gain)) => (
            Level::Warn,
            format!("it follows the load, but moves by only {:.0}% of what RAPL reads; trusting it over RAPL; run `sjoule compare`", gain * 100.0),
        ),
        EventKind::RaplReadsHigh(None) => (Level::Info, "it agrees with RAPL again".into()),
    }
}

fn describe_counter(event: CounterEvent) -> (Level, String) {
    let (level, text) = match event {
        CounterEvent::Coarse(tick) => {
            return (Level::Info, format!("the counter moves only about every {:.0} s", tick.as_secs_f64()));
        }
        CounterEvent::Wrapped => (Level::Info, "the counter wrapped, which loses nothing"),
        CounterEvent::Lapped => {
            (Level::Warn, "the counter went unread for longer than it takes to wrap; its laps are estimated")
        }
        CounterEvent::Retreated => {
            (Level::Warn, "the counter went back, so the reading before was too high; that is taken back")
        }
        CounterEvent::Restarted => {
            (Level::Warn, "the counter restarted, as after a reset of its device; the gap is estimated")
        }
        CounterEvent::Resumed => {
            (Level::Warn, "the counter moves again after standing still; that time is estimated")
        }
    };
    (level, text.into())
}

#[cfg(test)]
mod tests {
    use sjoule_energy::Fault;
    use sjoule_energy::testing::{at, watts};

    use super::*;

    #[test]
    fn a_topic_gets_one_line_a_day() {
        let mut log = EventLog::default();
        let mut level = |topic: &str, seconds| log.throttled(Level::Warn, topic.into(), at(seconds));
        let levels = [level("a", 0.0), level("a", 5.0), level("b", 5.0), level("a", 86_400.0)];
        assert_eq!(levels, [Level::Warn, Level::Trace, Level::Warn, Level::Warn]);
    }

    #[test]
    fn a_failing_meter_is_an_error_with_its_cause_its_remedy_and_the_estimate() {
        let failing =
            EventKind::Failing(Fault::failing("it is busy").with_remedy("restart it"), Some(watts(412)));
        assert_eq!(
            describe(&failing),
            (Level::Error, "it is busy; restart it; estimating from 412 W until it answers".into())
        );
    }
}
