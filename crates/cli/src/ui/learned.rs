//! What was learned of a node, as `probe`, `doctor`, `replay` and the metrics show it.

use std::time::Duration;

use comfy_table::Cell;
use serde::Serialize;
use sjoule_energy::{Gain, ModelSummary, Power, Summary};
use sjoule_node::text::{printable, shortened};

use super::output::{self, cell};
use super::quantity;

/// The object `learned` of the JSON outputs. The names of its fields are an interface: docs/checking.md lists them.
#[derive(Serialize)]
pub struct LearnedFacts {
    /// A gain is `None` until it is learned.
    pub cpu_gain: Option<LearnedGain>,
    pub gpu_gain: Option<LearnedGain>,
    pub fan_gain: Option<f64>,
    pub rest_watts: Option<f64>,
    pub window_seconds: Option<f64>,
    pub delay_seconds: Option<f64>,
    pub refresh_seconds: Option<f64>,
    pub noise_ratio: Option<f64>,
    pub follows_gpus: Option<bool>,
    pub gives_total: Option<bool>,
    #[serde(skip)]
    pub rapl_reads_high: bool,
    #[serde(skip)]
    meter: Option<String>,
    #[serde(skip)]
    has_cpu_meter: bool,
    #[serde(skip)]
    has_gpu_meter: bool,
}

#[derive(Clone, Copy, Serialize)]
pub struct LearnedGain {
    pub value: f64,
    pub doubt: f64,
}

impl LearnedFacts {
    /// `None` if nothing was learned.
    pub fn of(summary: &Summary) -> Option<Self> {
        // A replay's figures are rounded like those that slurmd publishes.
        let model = Summary { model: summary.model, ..Summary::default() }.coarse().model;
        let ModelSummary { fit, response, rapl_reads_high, .. } = model.unwrap_or_default();
        // Adding 0 turns the -0 of a rounded number into 0.
        let gain = |gain: Option<Gain>| {
            let gain = gain.filter(|gain| gain.is_learned())?;
            Some(LearnedGain { value: gain.value + 0.0, doubt: gain.doubt })
        };
        let seconds = |time: Option<Duration>| time.map(|time| time.as_millis() as f64 / 1000.0);
        (model.is_some() || summary.follows_gpus.is_some()).then(|| Self {
            cpu_gain: gain(fit.cpu),
            gpu_gain: gain(fit.gpus),
            // Until the node has had some load, this gain is only an assumption.
            fan_gain: fit.fans.filter(|gain| !gain.seen.is_zero()).map(|gain| gain.value + 0.0),
            rest_watts: fit.rest.map(Power::as_f64),
            window_seconds: seconds(response.window),
            delay_seconds: seconds(response.delay),
            refresh_seconds: seconds(response.refresh),
            noise_ratio: response.noise,
            follows_gpus: summary.follows_gpus,
            gives_total: model.map(|model| model.gives_total),
            rapl_reads_high,
            meter: summary.active.clone(),
            has_cpu_meter: fit.cpu.is_some(),
            has_gpu_meter: fit.gpus.is_some(),
        })
    }

    /// The table fits 80 columns, and has no row for a meter that the node lacks.
    pub fn table(&self) -> String {
        let gain = |gain: Option<LearnedGain>, of| {
            fact(gain.map(|LearnedGain { value, doubt }| {
                format!("{value:.3} ± {doubt:.3} W for each watt of {of}")
            }))
        };
        let seconds = |time: Option<f64>| fact(time.map(|seconds| format!("{seconds:.1} s")));
        let role = |gives_total| match gives_total {
            true => "gives the node's total, and the meter corrects it",
            false => "only fills gaps; the meter gives the node's total",
        };
        let gpus = |follows| if follows { "the meter covers them" } else { "the meter leaves them out" };
        let has_gpus = self.has_gpu_meter || self.follows_gpus.is_some();
        let rows = [
            self.meter.as_ref().map(|name| ("meter", cell(shortened(&printable(name), 24)))),
            Some(("model", fact(self.gives_total.map(role)))),
            self.has_cpu_meter.then(|| ("CPU gain", gain(self.cpu_gain, "the processors"))),
            self.has_gpu_meter.then(|| ("GPU gain", gain(self.gpu_gain, "the GPUs"))),
            Some((
                "fan gain",
                fact(self.fan_gain.map(|gain| format!("{gain:.3} W for each watt of recent load"))),
            )),
            Some(("rest", fact(self.rest_watts.map(quantity::watts)))),
            Some(("window", seconds(self.window_seconds))),
            Some(("delay", seconds(self.delay_seconds))),
            Some(("refresh", seconds(self.refresh_seconds))),
            Some(("noise", fact(self.noise_ratio.map(|noise| format!("{:.1}%", noise * 100.0))))),
            has_gpus.then(|| ("GPUs", fact(self.follows_gpus.map(gpus)))),
        ];
        output::table(&["LEARNED", ""], rows.into_iter().flatten().map(|(name, fact)| [cell(name), fact]))
    }
}

fn fact(text: Option<impl std::fmt::Display>) -> Cell {
    text.map_or_else(|| cell("not yet learned"), cell)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::samples::{busy_node, learned_node};

    fn plain(summary: &Summary) -> String {
        anstream::adapter::strip_str(&LearnedFacts::of(summary).unwrap().table()).to_string()
    }

    #[test]
    fn the_names_in_json_do_not_change() {
        assert_eq!(
            json!(LearnedFacts::of(&learned_node())),
            json!({
                "cpu_gain": {"value": 1.123, "doubt": 0.012}, "gpu_gain": null, "fan_gain": 0.04,
                "rest_watts": 143.0, "window_seconds": 5.0, "delay_seconds": 1.2, "refresh_seconds": null,
                "noise_ratio": 0.004, "follows_gpus": true, "gives_total": true,
            })
        );
    }

    #[test]
    fn people_see_what_is_not_yet_learned() {
        insta::assert_snapshot!("table", plain(&learned_node()));
    }

    #[test]
    fn a_node_without_gpus_has_no_rows_for_them() {
        let mut summary = Summary { follows_gpus: None, ..learned_node() };
        let model = summary.model.as_mut().unwrap();
        (model.fit.gpus, model.gives_total) = (None, false);
        let table = plain(&summary);
        assert!(!table.contains("GPU") && table.contains("only fills gaps"), "{table}");
    }

    #[test]
    fn a_verdict_on_the_gpus_is_shown_without_a_model() {
        assert!(LearnedFacts::of(&busy_node(0)).is_none());
        assert!(plain(&Summary { follows_gpus: Some(false), ..busy_node(0) }).contains("leaves them out"));
    }

    #[test]
    fn any_name_of_a_meter_fits_80_columns() {
        let table = plain(&Summary { active: Some("長".repeat(80)), ..learned_node() });
        assert!(table.lines().all(|line| line.chars().count() + line.matches('長').count() <= 80), "{table}");
    }
}
