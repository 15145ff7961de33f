//! Turns the ledger's figures into records: whole joules and watts, on the wall clock.

use std::time::Duration;

use jiff::Timestamp;
use sjoule_energy::accounts::phases::Phase;
use sjoule_energy::{Attribution, Energy, JobPeriod, Moment, Period, PowerSpan, Status};

use super::line::FORMAT;
use super::{Components, Covers, GpuEntry, JobEntry, Line, MeterStatus, PhaseEntry, from_unix_millis};

/// The seconds between the points of a timeline. An entry takes the first that gives few enough points.
const INTERVALS: [u32; 5] = [1, 2, 5, 10, 60];
const MOST_POINTS: u32 = 45;

/// The wall clock's time at the monotonic clock's zero, in milliseconds since the epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BootTime(pub i64);

impl BootTime {
    /// `moment` and `wall` are the two clocks, read at the same instant.
    pub fn of(moment: Moment, wall: Timestamp) -> Self {
        Self(wall.as_millisecond() - uptime_ms(moment) as i64)
    }

    pub fn time_of(self, moment: Moment) -> Timestamp {
        from_unix_millis(self.0.saturating_add_unsigned(uptime_ms(moment)))
    }
}

fn uptime_ms(moment: Moment) -> u64 {
    moment.since(Moment::BOOT).as_millis() as u64
}

impl Line {
    pub fn of(period: &Period, node: &str, boot: &str, boot_time: BootTime) -> Self {
        let joules = period.energy.whole();
        let is_working = period.meter.is_some() && period.status != Status::Failing;
        Self {
            format: FORMAT,
            node: node.into(),
            start: boot_time.time_of(period.from),
            end: boot_time.time_of(period.to),
            boot: boot.into(),
            uptime_ms: uptime_ms(period.from),
            meter: period.meter.clone(),
            covers: period.meter.as_ref().map(|_| if period.partial { Covers::Part } else { Covers::Node }),
            status: if is_working { MeterStatus::Ok } else { MeterStatus::Failing },
            attribution: if period.attribution == Attribution::Share { "share" } else { "node" }.into(),
            calibration: Some(period.calibration).filter(|&factor| factor > 0.0 && factor != 1.0),
            joules,
            estimated_joules: period.estimated.whole().min(joules),
            unallocated_joules: period.unallocated.whole().min(joules),
            jobs: period.jobs.iter().map(|job| JobEntry::of(job, boot_time)).collect(),
        }
    }
}

impl JobEntry {
    pub fn of(job: &JobPeriod, boot_time: BootTime) -> Self {
        let (usage, joules) = (&job.usage, job.usage.energy.whole());
        // Rounding must not make the parts more than the whole.
        let mut rest = joules;
        let mut part = |energy: Energy| {
            let part = energy.whole().min(rest);
            rest -= part;
            part
        };
        let gpus = Vec::from_iter(usage.gpus.iter().map(|gpu| GpuEntry {
            name: gpu.name.clone(),
            uuid: gpu.key.clone(),
            joules: part(gpu.energy),
            idle_seconds: seconds(gpu.idle),
            idle_joules: Some(gpu.idle_energy.whole()),
            held: gpu.held,
            power_limit_watts: gpu.limit.watts(),
        }));
        let (cpu, memory) = (usage.cpu.map(&mut part), usage.memory.map(&mut part));
        let gpu = gpus.iter().map(|gpu| gpu.joules).reduce(|sum, more| sum + more);
        let (interval, watts) = timeline(job.from, job.to, &usage.timeline);
        Self {
            job: job.id,
            start: boot_time.time_of(job.from),
            end: boot_time.time_of(job.to),
            ended: job.ended,
            joules,
            estimated_joules: usage.estimated.whole().min(joules),
            components: Components { cpu, memory, gpu, other: Some(rest) },
            gpus,
            peak_watts: usage.peak.unwrap_or(usage.energy.per(job.to.since(job.from))).whole(),
            interval,
            watts,
            phases: phases(job),
        }
    }
}

/// To the millisecond.
fn seconds(time: Duration) -> f64 {
    time.as_millis() as f64 / 1000.0
}

/// The phases that ran or were corrected in an entry.
fn phases(JobPeriod { from, to, usage, .. }: &JobPeriod) -> Vec<PhaseEntry> {
    let mut phases = Vec::from_iter(usage.phases.list.iter().map(|Phase { name, usage: own }| {
        let gpus = || (0..usage.gpus.len()).map(|place| own.gpus.get(place).copied().unwrap_or_default());
        PhaseEntry {
            name: name.clone(),
            seconds: seconds(own.time),
            joules: own.energy.as_f64().round() as i64,
            cpu: usage.cpu.map(|_| own.cpu.whole()),
            memory: usage.memory.map(|_| own.memory.whole()),
            gpu: gpus().map(|gpu| gpu.energy.whole()).reduce(u64::saturating_add),
            idle_seconds: gpus().map(|gpu| seconds(gpu.idle)).collect(),
            idle_joules: gpus().map(|gpu| gpu.idle_energy.whole()).collect(),
            starts: Vec::new(),
        }
    }));
    let mut last = 0;
    for (time, place) in usage.phases.within(*from..*to) {
        phases[place].starts.push(seconds(time.start.since(*from)));
        last = place;
    }
    // Rounding, and corrections whose time is not known, leave a rest. It goes by the phases' joules.
    let sum =
        |joules: fn(&PhaseEntry) -> i64| phases.iter().map(|phase| i128::from(joules(phase))).sum::<i128>();
    let (mut rest, mut weights) =
        (i128::from(usage.energy.whole()) - sum(|phase| phase.joules), sum(|phase| phase.joules.max(0)));
    for (place, phase) in phases.iter_mut().enumerate() {
        let weight = i128::from(phase.joules.max(0));
        let part = (rest * weight).checked_div(weights).unwrap_or(if place == last { rest } else { 0 });
        (rest, weights, phase.joules) = (rest - part, weights - weight, phase.joules + part as i64);
    }
    phases.retain(|phase| phase.seconds > 0.0 || phase.joules != 0 || !phase.starts.is_empty());
    phases
}

/// The mean power of `spans` at even intervals from `from` to `to`, and the seconds of an interval.
fn timeline(from: Moment, to: Moment, spans: &[PowerSpan]) -> (u32, Vec<u32>) {
    let is_long_enough =
        |seconds: &u32| Duration::from_secs((seconds * MOST_POINTS).into()) >= to.since(from);
    let seconds = INTERVALS.into_iter().find(is_long_enough).unwrap_or(INTERVALS[INTERVALS.len() - 1]);
    let interval = Duration::from_secs(seconds.into());
    let starts = std::iter::successors(Some(from), |&start| Some(start + interval));
    let watts = starts.take_while(|&start| start < to).map(|start| {
        let end = (start + interval).min(to);
        let later = &spans[spans.partition_point(|span| span.to <= start)..];
        let overlapping = later.iter().take_while(|span| span.from < end);
        let energy: Energy =
            overlapping.map(|span| span.power * span.to.min(end).since(span.from.max(start))).sum();
        energy.per(end.since(start)).whole().try_into().unwrap_or(u32::MAX)
    });
    (seconds, watts.collect())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use sjoule_energy::accounts::phases::{Mark, Phases};
    use sjoule_energy::accounts::piece::PieceUsage;
    use sjoule_energy::testing::{at, seeded, watts};
    use sjoule_energy::{GpuUsage, JobUsage};

    use super::*;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn the_components_add_up_to_the_jobs_joules(millijoules in prop::array::uniform5(0..5000_u64)) {
            let [cpu, memory, one, two, other] = millijoules.map(Energy::from_milli);
            let gpus = [one, two].map(|energy| GpuUsage { energy, ..GpuUsage::default() }).into();
            let energy = cpu + memory + one + two + other;
            let usage = JobUsage { energy, cpu: Some(cpu), memory: Some(memory), gpus, ..JobUsage::default() };
            let entry = JobEntry::of(&JobPeriod { usage, ..JobPeriod::default() }, BootTime(0));
            let parts: u64 = entry.components.named().iter().filter_map(|(_, joules)| *joules).sum();
            prop_assert_eq!((parts, entry.joules), (energy.whole(), energy.whole()));
        }

        #[test]
        fn the_phases_add_up_to_the_jobs_joules(
            joules in 0..3000_u64, parts in prop::collection::vec(prop_oneof![Just(0), -500..900_i64], 1..6),
        ) {
            let phase = |&joules: &i64| {
                Phase { name: "a".into(), usage: PieceUsage { energy: Energy(joules * 1_000_000), ..Default::default() } }
            };
            let phases = Phases { list: parts.iter().map(phase).collect(), marks: vec![Mark::default()] };
            let usage = JobUsage { energy: Energy::from_whole(joules), phases, ..JobUsage::default() };
            let entry = JobEntry::of(&JobPeriod { from: at(0.0), to: at(1.0), usage, ..JobPeriod::default() }, BootTime(0));
            prop_assert_eq!(entry.phases.iter().map(|phase| phase.joules).sum::<i64>(), joules as i64);
        }

        #[test]
        fn a_timeline_keeps_the_energy(parts in prop::collection::vec((0.1..60.0, 0..2000_u64), 1..20)) {
            let (mut spans, mut seconds, mut joules) = (Vec::new(), 0.0, 0.0);
            for (length, power) in parts {
                spans.push(PowerSpan { from: at(seconds), to: at(seconds + length), power: watts(power) });
                (seconds, joules) = (seconds + length, joules + length * power as f64);
            }
            let (interval, points) = timeline(at(0.0), at(seconds), &spans);
            let length = |index| f64::from(interval).min(seconds - index as f64 * f64::from(interval));
            let sum: f64 = points.iter().enumerate().map(|(index, &watts)| f64::from(watts) * length(index)).sum();
            prop_assert!(interval <= 60 && (sum - joules).abs() <= seconds / 2.0 + 1.0);
        }
    }

    #[test]
    fn what_nothing_measures_is_left_out() {
        let period = Period { jobs: vec![JobPeriod::default()], calibration: 1.0, ..Period::default() };
        let line = serde_json::to_string(&Line::of(&period, "n1", "b", BootTime(0))).unwrap();
        assert!(line.contains(r#""meter":null,"covers":null,"status":"failing""#), "{line}");
        assert!(
            ["cpu\"", "memory", "gpu\"", "calibration"].iter().all(|field| !line.contains(field)),
            "{line}"
        );
    }
}
