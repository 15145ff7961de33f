//! Figures for the unit tests of the subcommands.

use std::time::Duration;

use sjoule_energy::testing::{at, joules, watts};
use sjoule_energy::{
    Attribution, Component, Fit, Gain, JobSummary, MeterSummary, ModelSummary, Response, Status, StepSummary,
    Summary,
};

/// A shared node with eight GPUs. From the 20th `second`, one job's load on four of them rises steadily.
pub fn busy_node(second: u64) -> Summary {
    let load = second.saturating_sub(20) * 8;
    let part =
        |name: String, power| Component { name, energy: joules(power * 900), power: Some(watts(power)) };
    let gpus = (0..8).map(|gpu| part(format!("gpu{gpu}"), if gpu < 4 { 60 + load } else { 60 }));
    let jobs = [(17, 400 + 4 * load), (18, 150)];
    let meter = |name: &str, status| MeterSummary { name: name.into(), status, ..MeterSummary::default() };
    Summary {
        at: at(0.0),
        active: Some("xcc".into()),
        read_at: Some(at(0.0)),
        energy: joules(1_234_567),
        estimated: joules(820),
        power: Some(watts(900 + 4 * load)),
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
            has_marks: false,
            id,
            began: at(0.0),
            usage: Default::default(),
            energy: joules(power * 60),
            power: Some(watts(power)),
        })),
        unattributed: Some(joules(400_000)),
        began: Some(at(-900.0)),
        ..Summary::default()
    }
}

/// The same node with a model. The gain of its GPUs and its meter's refresh are not yet learned.
pub fn learned_node() -> Summary {
    let gain = |value, doubt| Some(Gain { value, doubt, seen: Duration::from_secs(50) });
    let fit = Fit {
        cpu: gain(1.1234, 0.012),
        gpus: gain(1.0, 0.2),
        fans: gain(0.04, 0.01),
        rest: Some(watts(143)),
    };
    let response = Response {
        window: Some(Duration::from_secs(5)),
        delay: Some(Duration::from_millis(1234)),
        noise: Some(0.004),
        ..Response::default()
    };
    Summary {
        follows_gpus: Some(true),
        model: Some(ModelSummary { gives_total: true, fit, response, rapl_reads_high: false }),
        ..busy_node(0)
    }
}
