//! A summary as a list of things that have a power and an energy.

use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::Serialize;
use sjoule_energy::{Energy, Moment, Power, Summary};
use sjoule_node::records::{BootTime, unix_seconds};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Node,
    Component,
    /// The energy that was charged to no job.
    Unattributed,
    Job,
    Step,
}

/// The names of the fields are those of `sjoule top --json`.
#[derive(Serialize)]
pub struct Row {
    #[serde(skip)]
    pub kind: Kind,
    pub name: String,
    pub watts: Option<f64>,
    pub joules: f64,
    /// Only of a GPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub power_limit_watts: Option<u64>,
    /// From when `joules` is counted.
    #[serde(serialize_with = "unix_seconds::serialize_option")]
    pub since: Option<Timestamp>,
}

impl Row {
    pub fn label(&self) -> String {
        match self.power_limit_watts {
            _ if self.kind == Kind::Job => format!("job {}", self.name),
            Some(watts) => format!("{} ≤{watts} W", self.name),
            None => self.name.clone(),
        }
    }
}

/// Shows moments as times of the wall clock.
pub struct Clock {
    pub boot_time: BootTime,
    pub zone: TimeZone,
}

impl Clock {
    pub fn system() -> Self {
        Self { boot_time: BootTime::of(sjoule_node::os::now(), Timestamp::now()), zone: TimeZone::system() }
    }

    pub fn shown(&self, time: Timestamp, form: &str) -> String {
        self.zone.to_datetime(time).strftime(form).to_string()
    }

    /// "09:12" within a day of `now`, else "Mar 01".
    pub fn brief(&self, time: Timestamp, now: Moment) -> String {
        let is_recent = self.boot_time.time_of(now).duration_since(time).as_secs() < 86_400;
        self.shown(time, if is_recent { "%H:%M" } else { "%b %d" })
    }
}

/// The node, its components, what no job was charged, the jobs, and the steps.
pub fn of(summary: &Summary, node: &str, clock: &Clock) -> Vec<Row> {
    let row = |kind, name: &str, power: Option<Power>, energy: Energy, began: Option<Moment>| Row {
        kind,
        name: name.into(),
        watts: power.map(Power::as_f64),
        joules: energy.as_f64(),
        power_limit_watts: summary
            .meters
            .iter()
            .find(|meter| kind == Kind::Component && meter.name == name)
            .and_then(|meter| meter.limit)
            .map(Power::whole),
        since: began.map(|began| clock.boot_time.time_of(began)),
    };
    let Summary { components, jobs, began, .. } = summary;
    let mut rows = vec![row(Kind::Node, node, summary.power, summary.energy, *began)];
    rows.extend(
        components.iter().map(|part| row(Kind::Component, &part.name, part.power, part.energy, *began)),
    );
    rows.extend(summary.unattributed.map(|energy| {
        let charged: Option<Power> = jobs.iter().map(|job| job.power).sum();
        let rest = summary.power.zip(charged).map(|(all, charged)| (all - charged).max(Power::ZERO));
        row(Kind::Unattributed, "no job", rest, energy, *began)
    }));
    rows.extend(
        jobs.iter().map(|job| row(Kind::Job, &job.id.to_string(), job.power, job.energy, Some(job.began))),
    );
    let mut steps: Vec<_> = summary.steps.iter().collect();
    steps.sort_by_key(|step| (step.job, step.began));
    rows.extend(
        steps.into_iter().map(|step| row(Kind::Step, &step.name, step.power, step.energy, Some(step.began))),
    );
    rows
}
