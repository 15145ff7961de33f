//! Figures for the unit tests of `top` and `metrics`.

use crate::energy::{Attribution, Component, JobSummary, MeterSummary, Status, StepSummary, Summary};
use crate::testing::{at, joules, watts};

/// A shared node with eight GPUs. A job takes four of them, ever harder, from the 20th `second`.
pub fn busy_node(second: u64) -> Summary {
    let load = second.saturating_sub(20) * 8;
    let part =
        |name: String, power| Component { name, energy: joules(power * 900), power: Some(watts(power)) };
    let gpus = (0..8).map(|gpu| part(format!("gpu{gpu}"), if gpu < 4 { 60 + load } else { 60 }));
    let jobs = [(17, 400 + 4 * load), (18, 150)];
    let meter = |name: &str, status| MeterSummary {
        name: name.into(),
        status,
        fault: None,
        coverage: None,
        watts_only: false,
        read_at: None,
    };
    Summary {
        at: at(0.0),
        active: Some("xcc".into()),
        read_at: Some(at(0.0)),
        gpus_added: false,
        energy: joules(1_234_567),
        estimated: joules(820),
        power: Some(watts(900 + 4 * load)),
        mean_power: None,
        components: [part("cpu".into(), 210), part("memory".into(), 35)].into_iter().chain(gpus).collect(),
        meters: vec![meter("xcc", Status::Present), meter("cray", Status::Absent)],
        attribution: Attribution::Share,
        steps: Vec::from(jobs.map(|(job, power)| StepSummary {
            name: format!("{job}.batch"),
            job: Some(job),
            began: at(0.0),
            energy: joules(power * 50),
            power: Some(watts(power)),
        })),
        jobs: Vec::from(jobs.map(|(id, power)| JobSummary {
            id,
            began: at(0.0),
            usage: Default::default(),
            energy: joules(power * 60),
            power: Some(watts(power)),
        })),
        unattributed: Some(joules(400_000)),
        idle_power: None,
        began: Some(at(-900.0)),
        partial: false,
        follows_gpus: None,
        model: None,
    }
}
