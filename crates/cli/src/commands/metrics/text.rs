//! A summary in Prometheus's classic text format, which promtool and the textfile collector take.
//!
//! What is unknown is left out. The names are an interface: docs/monitoring.md lists them.

use crate::energy::{Energy, Moment, Power, Status, Summary};
use crate::tool::learned::Learned;

/// A value, with the names and values of its labels.
type Sample = (Vec<(&'static str, String)>, Option<f64>);
/// A metric's name, its help and its samples.
type Family = (&'static str, &'static str, Vec<Sample>);

/// If no sampler runs, the totals stand, and what was recent power no longer is. `bridged` is the sum of all
/// estimates, which only a server can know.
pub fn render(summary: &Summary, is_sampling: bool, bridged: Option<Energy>, now: Moment) -> String {
    let joules = |energy: Energy| Some(energy.as_f64());
    let watts = |power: Option<Power>| power.filter(|_| is_sampling).map(Power::as_f64);
    let alone = |value| vec![(Vec::new(), value)];
    // A node that has never had a meter has not used 0 J.
    let metered =
        |energy| joules(energy).filter(|_| summary.active.is_some() || summary.energy > Energy::ZERO);
    let components = summary.components.iter().map(|part| (vec![("component", part.name.clone())], part));
    // Prometheus keeps the label `job` for itself.
    let jobs = summary.jobs.iter().map(|job| (vec![("slurm_job", job.id.to_string())], job));
    let job_components = jobs.clone().flat_map(|(job, summary)| {
        let usage = &summary.usage;
        let gpu = usage.gpus.iter().map(|gpu| gpu.energy).reduce(|sum, more| sum + more);
        [("cpu", usage.cpu), ("memory", usage.memory), ("gpu", gpu)].map(|(name, energy)| {
            ([job.clone(), vec![("component", name.into())]].concat(), energy.and_then(joules))
        })
    });
    let idle_gpus = jobs.clone().flat_map(|(job, summary)| {
        let usage = &summary.usage;
        let labels = move |gpu: &str| [job.clone(), vec![("gpu", gpu.into())]].concat();
        usage.gpus.iter().map(move |gpu| (labels(&gpu.name), Some(gpu.idle.as_secs() as f64)))
    });
    let meters = summary.meters.iter().map(|meter| {
        let is_up = match meter.status {
            Status::Present => Some(1.0),
            Status::Failing => Some(0.0),
            Status::Absent | Status::Unprobed => None,
        };
        (vec![("meter", meter.name.clone())], is_up.filter(|_| is_sampling))
    });

    let mut families: Vec<Family> = vec![
        ("sampler_up", "Whether the meters are being read.", alone(Some(u8::from(is_sampling).into()))),
        ("node_energy_joules_total", "Energy that the node has used.", alone(metered(summary.energy))),
        ("node_power_watts", "Recent power of the node.", alone(watts(summary.power))),
        (
            "node_estimated_energy_joules",
            "The part of the node's energy that bridges gaps. It falls when a counter fills one in.",
            alone(metered(summary.estimated)),
        ),
        (
            "node_bridged_energy_joules_total",
            "Energy that was estimated while this server ran, also if a counter filled it in later.",
            alone(bridged.and_then(metered)),
        ),
        (
            "node_meter_partial",
            "Whether the node's total covers only a part of it.",
            alone(summary.active.as_ref().map(|_| u8::from(summary.partial).into())),
        ),
        (
            "node_reading_age_seconds",
            "Time since the node's meter last gave a good reading.",
            alone(summary.read_at.map(|at| now.since(at).as_millis() as f64 / 1000.0)),
        ),
        (
            "node_meter_info",
            "The meter that gives the node's total.",
            summary.active.iter().map(|active| (vec![("meter", active.clone())], Some(1.0))).collect(),
        ),
        ("meter_up", "Whether a meter that the node has is working.", meters.collect()),
        (
            "component_energy_joules_total",
            "Energy that a part of the node has used.",
            components.clone().map(|(label, part)| (label, joules(part.energy))).collect(),
        ),
        (
            "component_power_watts",
            "Recent power of a part of the node.",
            components.map(|(label, part)| (label, watts(part.power))).collect(),
        ),
        ("jobs", "Jobs that run on this node.", alone(is_sampling.then_some(summary.jobs.len() as f64))),
        (
            "job_component_energy_joules_total",
            "The part of a running job's energy that its processors, memory or GPUs used.",
            job_components.collect(),
        ),
        ("job_gpu_idle_seconds_total", "Time in which a running job's GPU did no work.", idle_gpus.collect()),
        (
            "job_energy_joules_total",
            "Energy that a running job has been charged on this node.",
            jobs.clone().map(|(label, job)| (label, joules(job.energy))).collect(),
        ),
        (
            "job_power_watts",
            "Recent power that a running job is charged on this node.",
            jobs.map(|(label, job)| (label, watts(job.power))).collect(),
        ),
        (
            "unattributed_energy_joules_total",
            "With shares, the energy that was charged to no job.",
            alone(summary.unattributed.and_then(metered)),
        ),
    ];
    families.extend(Learned::of(summary).iter().flat_map(learned_families));
    families
        .iter()
        .flat_map(|(name, help, samples)| family(name, help, samples))
        .collect::<Vec<_>>()
        .join("\n")
}

fn learned_families(learned: &Learned) -> Vec<Family> {
    let alone = |value| vec![(Vec::new(), value)];
    let flag = |flag: Option<bool>| alone(flag.map(f64::from));
    let of = |component: &str, value| (vec![("component", component.to_owned())], value);
    let gains = [("cpu", learned.cpu_gain), ("gpu", learned.gpu_gain)];
    let values = gains.map(|(component, gain)| of(component, gain.map(|gain| gain.value)));
    let doubts = gains.map(|(component, gain)| of(component, gain.map(|gain| gain.doubt)));
    vec![
        (
            "model_active",
            "Whether the model gives the node's total. If not, it only fills gaps.",
            flag(learned.gives_total),
        ),
        (
            "model_gain_ratio",
            "Watts of the node for each watt that the processors or GPUs read.",
            values.into_iter().chain([of("fans", learned.fan_gain)]).collect(),
        ),
        ("model_gain_doubt_ratio", "Standard deviation of a gain's error.", doubts.into()),
        (
            "model_rest_watts",
            "Power of the node beside that of the processors and GPUs.",
            alone(learned.rest_watts),
        ),
        (
            "node_meter_window_seconds",
            "Time over which the node's meter averages.",
            alone(learned.window_seconds),
        ),
        ("node_meter_delay_seconds", "Time by which the node's meter is late.", alone(learned.delay_seconds)),
        (
            "node_meter_refresh_seconds",
            "Time between two values of the node's meter.",
            alone(learned.refresh_seconds),
        ),
        (
            "node_meter_noise_ratio",
            "Noise of the node's meter, as a part of its value.",
            alone(learned.noise_ratio),
        ),
        ("node_meter_follows_gpus", "Whether the node's meter covers the GPUs.", flag(learned.follows_gpus)),
    ]
}

fn family(name: &str, help: &str, samples: &[Sample]) -> Vec<String> {
    let known = samples.iter().filter_map(|(labels, value)| {
        let labels =
            Vec::from_iter(labels.iter().map(|(name, value)| format!("{name}=\"{}\"", escaped(value))));
        let labels = if labels.is_empty() { String::new() } else { format!("{{{}}}", labels.join(",")) };
        Some(format!("sjoule_{name}{labels} {}", (*value)?))
    });
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    let mut lines = vec![format!("# HELP sjoule_{name} {help}"), format!("# TYPE sjoule_{name} {kind}")];
    lines.extend(known);
    if lines.len() > 2 { lines } else { Vec::new() }
}

fn escaped(label: &str) -> String {
    label.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::energy::GpuUsage;
    use crate::testing::{at, joules};
    use crate::tool::samples::{busy_node, learned_node};

    #[test]
    fn the_names_of_the_metrics_are_a_promise() {
        let mut summary = learned_node();
        summary.model.as_mut().unwrap().response.refresh = Some(Duration::from_secs(1));
        summary.components.truncate(3);
        summary.components[2].name = "a\"b\\c\n".into();
        summary.jobs[0].usage.cpu = Some(joules(5000));
        summary.jobs[0].usage.gpus = vec![GpuUsage {
            idle_energy: Energy::ZERO,
            name: "gpu0".into(),
            energy: joules(9000),
            idle: Duration::from_secs(7),
            key: String::new(),
        }];
        insta::assert_snapshot!("metrics", render(&summary, true, Some(summary.estimated), at(1.5)));
    }

    #[test]
    fn what_is_unknown_is_left_out() {
        let stale = render(&busy_node(0), false, None, at(900.0));
        assert!(
            !stale.contains("power_watts") && stale.contains("\nsjoule_node_energy_joules_total 1234567\n")
        );
        assert!(!stale.contains("sjoule_model") && !stale.contains("follows_gpus"));
        let learning = render(&learned_node(), true, None, at(0.0));
        assert!(
            !learning.contains("ratio{component=\"gpu\"}") && !learning.contains("refresh"),
            "{learning}"
        );
        let unmetered = Summary { active: None, energy: Energy::ZERO, power: None, ..busy_node(0) };
        assert!(!render(&unmetered, true, None, at(0.0)).contains("sjoule_node_energy"));
    }
}
