//! A summary in Prometheus's classic text format, which promtool and the textfile collector take.
//!
//! What is unknown is left out. The names are an interface: docs/monitoring.md lists them.

use sjoule_energy::{Energy, JobSummary, Moment, Power, Status, Summary};

use crate::ui::learned::LearnedFacts;

/// `bridged` is the sum of all estimates, which only a server can know. If no sampler runs, the totals are still
/// given, but no power is.
pub fn render(summary: &Summary, is_sampling: bool, bridged: Option<Energy>, now: Moment) -> String {
    let mut metrics = Metrics { summary, is_sampling, lines: Vec::new() };
    metrics.add_node(bridged, now);
    metrics.add_meters_and_components();
    metrics.add_jobs();
    if let Some(learned) = LearnedFacts::of(summary) {
        metrics.add_model(&learned);
    }
    metrics.lines.join("\n")
}

struct Metrics<'a> {
    summary: &'a Summary,
    is_sampling: bool,
    lines: Vec<String>,
}

impl Metrics<'_> {
    fn add_node(&mut self, bridged: Option<Energy>, now: Moment) {
        let Summary { energy, power, estimated, active, partial, read_at, .. } = self.summary;
        self.add("sampler_up", "Whether the meters are being read.", Some(self.is_sampling.into()));
        self.add("node_energy_joules_total", "Energy that the node has used.", self.node_joules(*energy));
        self.add("node_power_watts", "Recent power of the node.", self.watts(*power));
        let help = "The part of the node's energy that bridges gaps. It falls when a counter fills one in.";
        self.add("node_estimated_energy_joules", help, self.node_joules(*estimated));
        let help = "Energy that was estimated while this server ran, also if a counter filled it in later.";
        self.add("node_bridged_energy_joules_total", help, bridged.and_then(|sum| self.node_joules(sum)));
        let help = "Whether the node's total covers only a part of it.";
        self.add("node_meter_partial", help, active.as_ref().map(|_| f64::from(*partial)));
        let age = read_at.map(|at| now.since(at).as_millis() as f64 / 1000.0);
        self.add("node_reading_age_seconds", "Time since the node's meter last gave a good reading.", age);
    }

    fn add_meters_and_components(&mut self) {
        let Summary { active, meters, components, .. } = self.summary;
        let active = active.iter().map(|name| (label("meter", name), Some(1.0)));
        self.add_labelled("node_meter_info", "The meter that gives the node's total.", active);
        let is_sampling = self.is_sampling;
        let known = meters
            .iter()
            .filter(|meter| is_sampling && matches!(meter.status, Status::Present | Status::Failing));
        let are_up = known
            .map(|meter| (label("meter", &meter.name), Some(f64::from(meter.status == Status::Present))));
        self.add_labelled("meter_up", "Whether a meter that the node has is working.", are_up);
        let joules =
            components.iter().map(|part| (label("component", &part.name), Some(part.energy.as_f64())));
        self.add_labelled(
            "component_energy_joules_total",
            "Energy that a part of the node has used.",
            joules,
        );
        let watts = Vec::from_iter(
            components.iter().map(|part| (label("component", &part.name), self.watts(part.power))),
        );
        self.add_labelled("component_power_watts", "Recent power of a part of the node.", watts);
        let limits =
            Vec::from_iter(meters.iter().map(|meter| (label("gpu", &meter.name), self.watts(meter.limit))));
        self.add_labelled("gpu_power_limit_watts", "The power limit of a GPU, while any job runs.", limits);
    }

    fn add_jobs(&mut self) {
        let Summary { jobs, unattributed, .. } = self.summary;
        let [mut components, mut idle, mut joules, mut watts] = [const { Vec::new() }; 4];
        for JobSummary { id, energy, power, usage, .. } in jobs {
            // Prometheus keeps the label `job` for itself.
            let job = label("slurm_job", &id.to_string());
            let with = |name, value: &str| format!("{job},{}", label(name, value));
            let gpus = usage.gpus.iter().map(|gpu| gpu.energy).reduce(|sum, more| sum + more);
            for (name, energy) in [("cpu", usage.cpu), ("memory", usage.memory), ("gpu", gpus)] {
                components.push((with("component", name), energy.map(Energy::as_f64)));
            }
            let own = usage.gpus.iter().filter(|gpu| gpu.held != Some(false));
            idle.extend(own.map(|gpu| (with("gpu", &gpu.name), Some(gpu.idle.as_secs() as f64))));
            joules.push((job.clone(), Some(energy.as_f64())));
            watts.push((job, self.watts(*power)));
        }
        self.add("jobs", "Jobs that run on this node.", self.is_sampling.then_some(jobs.len() as f64));
        let help = "The part of a running job's energy that its processors, memory or GPUs used.";
        self.add_labelled("job_component_energy_joules_total", help, components);
        self.add_labelled(
            "job_gpu_idle_seconds_total",
            "Time in which a running job's GPU did no work.",
            idle,
        );
        let help = "Energy that a running job has been charged on this node.";
        self.add_labelled("job_energy_joules_total", help, joules);
        self.add_labelled(
            "job_power_watts",
            "Recent power that a running job is charged on this node.",
            watts,
        );
        let help = "With shares, the energy that was charged to no job.";
        self.add(
            "unattributed_energy_joules_total",
            help,
            unattributed.and_then(|sum| self.node_joules(sum)),
        );
    }

    fn add_model(&mut self, learned: &LearnedFacts) {
        let help = "Whether the model gives the node's total. If not, it only fills gaps.";
        self.add("model_active", help, learned.gives_total.map(f64::from));
        let gains = [("cpu", learned.cpu_gain), ("gpu", learned.gpu_gain)];
        let values = gains.map(|(name, gain)| (label("component", name), gain.map(|gain| gain.value)));
        let fans = (label("component", "fans"), learned.fan_gain);
        let help = "Watts of the node for each watt that the processors or GPUs read.";
        self.add_labelled("model_gain_ratio", help, values.into_iter().chain([fans]));
        let doubts = gains.map(|(name, gain)| (label("component", name), gain.map(|gain| gain.doubt)));
        self.add_labelled("model_gain_doubt_ratio", "Standard deviation of a gain's error.", doubts);
        let LearnedFacts { rest_watts, window_seconds, delay_seconds, refresh_seconds, noise_ratio, .. } =
            *learned;
        self.add("model_rest_watts", "Power of the node beside that of the processors and GPUs.", rest_watts);
        self.add("node_meter_window_seconds", "Time over which the node's meter averages.", window_seconds);
        self.add("node_meter_delay_seconds", "Time by which the node's meter is late.", delay_seconds);
        self.add(
            "node_meter_refresh_seconds",
            "Time between two values of the node's meter.",
            refresh_seconds,
        );
        self.add("node_meter_noise_ratio", "Noise of the node's meter, as a part of its value.", noise_ratio);
        let follows = learned.follows_gpus.map(f64::from);
        self.add("node_meter_follows_gpus", "Whether the node's meter covers the GPUs.", follows);
    }

    /// `None` on a node that has never had a meter: its energy is unknown, and not 0 J.
    fn node_joules(&self, energy: Energy) -> Option<f64> {
        (self.summary.active.is_some() || self.summary.energy > Energy::ZERO).then(|| energy.as_f64())
    }

    fn watts(&self, power: Option<Power>) -> Option<f64> {
        power.filter(|_| self.is_sampling).map(Power::as_f64)
    }

    fn add(&mut self, name: &str, help: &str, value: Option<f64>) {
        self.add_labelled(name, help, [(String::new(), value)]);
    }

    /// Each of `series` is its labels and its value. A metric that has no known value is left out.
    fn add_labelled(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (String, Option<f64>)>,
    ) {
        let line = |(labels, value): (String, Option<f64>)| match labels.as_str() {
            "" => Some(format!("sjoule_{name} {}", value?)),
            _ => Some(format!("sjoule_{name}{{{labels}}} {}", value?)),
        };
        let known: Vec<_> = series.into_iter().filter_map(line).collect();
        if !known.is_empty() {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            self.lines.push(format!("# HELP sjoule_{name} {help}\n# TYPE sjoule_{name} {kind}"));
            self.lines.extend(known);
        }
    }
}

fn label(name: &str, value: &str) -> String {
    format!("{name}=\"{}\"", value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use sjoule_energy::GpuUsage;
    use sjoule_energy::testing::{at, joules};

    use super::*;
    use crate::samples::{busy_node, learned_node};

    #[test]
    fn the_names_of_the_metrics_do_not_change() {
        let mut summary = learned_node();
        summary.model.as_mut().unwrap().response.refresh = Some(Duration::from_secs(1));
        summary.components.truncate(3);
        summary.components[2].name = "a\"b\\c\n".into();
        summary.jobs[0].usage.cpu = Some(joules(5000));
        summary.jobs[0].usage.gpus = vec![GpuUsage {
            name: "gpu0".into(),
            energy: joules(9000),
            idle: Duration::from_secs(7),
            ..GpuUsage::default()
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
