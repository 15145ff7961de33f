//! A summary as a list of things that have a power and an energy.

use serde::Serialize;

use crate::energy::{Energy, Power, Summary};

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
}

impl Row {
    fn new(kind: Kind, name: impl ToString, power: Option<Power>, energy: Energy) -> Self {
        Self { kind, name: name.to_string(), watts: power.map(Power::as_f64), joules: energy.as_f64() }
    }

    pub fn label(&self) -> String {
        if self.kind == Kind::Job { format!("job {}", self.name) } else { self.name.clone() }
    }
}

/// The node, its components, what no job was charged, the jobs, and the steps.
pub fn of(summary: &Summary, node: &str) -> Vec<Row> {
    let mut rows = vec![Row::new(Kind::Node, node, summary.power, summary.energy)];
    rows.extend(
        summary.components.iter().map(|part| Row::new(Kind::Component, &part.name, part.power, part.energy)),
    );
    rows.extend(summary.unattributed.map(|energy| {
        let charged: Option<Power> = summary.jobs.iter().map(|job| job.power).sum();
        let rest = summary.power.zip(charged).map(|(all, charged)| (all - charged).max(Power::ZERO));
        Row::new(Kind::Unattributed, "no job", rest, energy)
    }));
    rows.extend(summary.jobs.iter().map(|job| Row::new(Kind::Job, job.id, job.power, job.energy)));
    let mut steps: Vec<_> = summary.steps.iter().collect();
    steps.sort_by_key(|step| (step.job, step.began));
    rows.extend(steps.into_iter().map(|step| Row::new(Kind::Step, &step.name, step.power, step.energy)));
    rows
}
