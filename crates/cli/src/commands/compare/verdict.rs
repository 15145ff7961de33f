//! The analysis in words. The names of the fields, and of the flaws, are those of `sjoule compare --json`.

use serde::Serialize;
use sjoule_energy::{Coverage, GpuPolicy, Power};
use sjoule_node::config::Settings;
use sjoule_node::meter;
use sjoule_node::text::counted;

use super::analysis::{Analysis, Flaw, MeterResult, SHORTEST_LOAD};
use crate::findings::settings::{self, Observed};
use crate::hardware;
use crate::ui::quantity;

#[derive(Serialize)]
pub struct Verdict<'a> {
    /// The first meter that the settings allow and that can be read.
    pub selected: Option<&'a str>,
    pub recommended: Option<&'a str>,
    pub meters: Vec<Row<'a>>,
    /// Which meter to trust, and what to set.
    pub advice: Vec<String>,
}

#[derive(Serialize)]
pub struct Row<'a> {
    pub name: &'a str,
    pub covers: Option<&'static str>,
    pub gives: Option<&'static str>,
    pub usable: bool,
    pub idle_watts: Option<u64>,
    pub loaded_watts: Option<u64>,
    pub delay_seconds: Option<f64>,
    pub refresh_seconds: Option<f64>,
    /// How often it was read. A shorter refresh cannot be seen.
    pub read_every_seconds: f64,
    pub follows_gpus: Option<bool>,
    pub flaws: Vec<Remark>,
}

#[derive(Serialize)]
pub struct Remark {
    pub flaw: &'static str,
    pub message: String,
}

impl<'a> Verdict<'a> {
    pub fn new(analysis: &Analysis<'a>, settings: &Settings) -> Self {
        let readable = |name: &str| {
            analysis.meters.iter().find(|meter| meter.name == name && meter.curve.coverage.is_some())
        };
        let selected = settings.order().into_iter().find_map(readable).map(|meter| meter.name);
        let best = analysis.best(selected);
        let advice = match best {
            Some(best) => advice_on(best, selected, analysis, settings),
            None => {
                vec!["No meter can give this node's total. `sjoule probe` says why each is absent.".into()]
            }
        };
        let meters = analysis.meters.iter().map(row).collect();
        Self { selected, recommended: best.map(|meter| meter.name), meters, advice }
    }
}

fn row<'a>(meter: &MeterResult<'a>) -> Row<'a> {
    let curve = meter.curve;
    let whole = |watts: Option<f64>| watts.map(|watts| watts.round() as u64);
    Row {
        name: meter.name,
        covers: curve.coverage.map(hardware::coverage_name),
        gives: curve.coverage.and(Some(if curve.watts_only { "power" } else { "energy" })),
        usable: meter.is_usable(),
        idle_watts: whole(meter.levels.idle),
        loaded_watts: whole(meter.levels.loaded),
        delay_seconds: meter.delay.map(hundredths),
        refresh_seconds: curve.refresh.map(hundredths),
        read_every_seconds: hundredths(curve.read_every),
        follows_gpus: meter.follows_gpus,
        flaws: meter.flaws.iter().map(|flaw| remark(meter, flaw)).collect(),
    }
}

fn hundredths(seconds: f64) -> f64 {
    (seconds * 100.0).round() / 100.0
}

fn remark(meter: &MeterResult, flaw: &Flaw) -> Remark {
    let curve = meter.curve;
    let average =
        curve.window.map(|window| format!(" It says that it averages over {window} s.")).unwrap_or_default();
    let (flaw, text) = match flaw {
        Flaw::Failing(fault) => ("failing", format!("cannot be read: {fault}.")),
        Flaw::LostReplies(fault) => {
            ("lost-replies", format!("failed in {} of {} readings: {fault}.", curve.failures, curve.attempts))
        }
        Flaw::Hung if curve.attempts == 0 => ("hung", "did not answer.".into()),
        Flaw::Hung => {
            let error = curve.last_fault.as_ref().map(|fault| format!(" Its last error: {fault}."));
            ("hung", format!("stopped giving readings during the test.{}", error.unwrap_or_default()))
        }
        Flaw::Spikes => (
            "spikes",
            format!("gave {}. The figures leave that out.", counted(curve.spikes, "impossible value")),
        ),
        Flaw::Frozen if curve.watts_only => ("frozen", "is frozen: it did not follow the load.".into()),
        Flaw::Frozen => ("frozen", "is frozen: its counter never moved.".into()),
        Flaw::Unsettled => (
            "unsettled",
            format!(
                "was still rising when the load ended, so its level is unknown. Try a longer load.{average}"
            ),
        ),
        Flaw::Late => match meter.delay.map(hundredths) {
            Some(delay) => {
                ("late", format!("is late: it needs {delay:.1} s to show half of a rise.{average}"))
            }
            None => ("late", format!("is late.{average}")),
        },
        Flaw::Coarse => (
            "coarse",
            format!(
                "is coarse: its value changes only every {:.1} s.",
                curve.refresh.map_or(0.0, hundredths)
            ),
        ),
        Flaw::Partial => ("partial", "covers only the processors, not the whole node.".into()),
        Flaw::LeavesGpusOut => {
            ("leaves-gpus-out", "leaves the GPUs out: it does not follow their power.".into())
        }
        Flaw::AboveNode(node) => (
            "too-high",
            format!(
                "reads too high: it shows more than {node} allows for the whole node. The plugin believes {node}, \
                     which follows the load. A wall meter can confirm that."
            ),
        ),
        Flaw::BelowParts(other) => (
            "too-low",
            format!(
                "reads less than the node's parts use, and {other} does not. It may see only one power supply."
            ),
        ),
        Flaw::Disagrees { other, ratio, is_outvoted } => {
            let why = match (is_outvoted, ratio) {
                (true, _) => "Another meter agrees with that one.",
                (false, 0.8..1.25) => "One may measure before the power supplies, and the other after them.",
                (false, _) => "Only a wall meter can tell which is right.",
            };
            let (percent, way) = ((ratio - 1.0).abs() * 100.0, if *ratio > 1.0 { "more" } else { "less" });
            ("disagrees", format!("reads {percent:.0}% {way} than {other} under load. {why}"))
        }
    };
    Remark { flaw, message: format!("{} {text}", meter.name) }
}

/// What this run could not show about the `best` meter.
fn limit_of_the_test(analysis: &Analysis, best: &MeterResult) -> Option<String> {
    let limit = if analysis.is_too_short {
        &format!(
            "The load was too short to check the meters against each other. It needs at least {SHORTEST_LOAD} s."
        )
    } else if !analysis.saw_load {
        "No meter rose under the load. The node was not idle, or the load is too light, or the meters are frozen."
    } else if analysis.gpus.loaded.is_some()
        && best.covers(Coverage::WholeNode)
        && best.follows_gpus.is_none()
    {
        "The load did not use the GPUs. To see whether the node's meter covers them, run \
         `sjoule compare -- PROGRAM` with a GPU program."
    } else {
        return None;
    };
    Some(limit.into())
}

fn advice_on(
    best: &MeterResult,
    selected: Option<&str>,
    analysis: &Analysis,
    settings: &Settings,
) -> Vec<String> {
    let name = best.name;
    let mut advice = Vec::from_iter(limit_of_the_test(analysis, best));
    advice.push(recommendation(best, selected, analysis));
    let node = observed(best, analysis);
    if node.is_late && !analysis.has_processors_meter() {
        advice.push(format!(
            "Short steps will be inexact, because no fast meter of the processors can correct {name}. \
             If they have RAPL, load its driver with `modprobe intel_rapl_msr`."
        ));
    } else if node.is_late && settings.fusion {
        advice.push(format!(
            "Short steps are still right: the plugin takes their shape from the fast meters, and their level from {name}."
        ));
    }
    if let (Some(false), Some(gpus), GpuPolicy::Auto) =
        (best.follows_gpus, analysis.gpus.loaded, settings.gpus)
    {
        advice.push(format!(
            "The plugin adds the GPUs ({} under load) once it has seen them left out. \
             Set EnergyGPUs=separate to add them from the first job.",
            quantity::watts(gpus)
        ));
    }
    let findings = settings::check(settings, &node);
    advice.extend(findings.iter().map(|finding| format!("{}: {}.", finding.message, finding.remedy)));
    advice
}

fn recommendation(best: &MeterResult, selected: Option<&str>, analysis: &Analysis) -> String {
    let name = best.name;
    // Only a meter that rose under the load has a delay.
    let is_proved = best.delay.is_some() && !analysis.is_too_short && !best.flaws.contains(&Flaw::Unsettled);
    let choice = match best.covers(Coverage::WholeNode) {
        true if is_proved => format!("Trust {name} for the node's total."),
        true => format!("{name} can give the node's total, but this run does not prove it right."),
        false => format!(
            "Only {name} can be used, so jobs are not charged for fans, disks, the network and the power supplies' losses."
        ),
    };
    if selected == Some(name) {
        return format!("{choice} The plugin uses it with the present settings.");
    }
    let selected = selected.unwrap_or("no meter");
    format!("{choice} The plugin would start with {selected}: set EnergySource={name} in /etc/sjoule.conf.")
}

fn observed<'a>(best: &MeterResult<'a>, analysis: &Analysis) -> Observed<'a> {
    let is_partial = !best.covers(Coverage::WholeNode);
    let is_remote = meter::source(best.name).is_some_and(|source| source.link == meter::Link::Network);
    let covered_gpus = analysis.gpus.idle.filter(|_| !is_partial && best.follows_gpus != Some(false));
    let without_gpus = best.levels.idle.map(|idle| (idle - covered_gpus.unwrap_or(0.0)).max(0.0));
    Observed {
        meter: best.name,
        is_partial,
        watts_only: best.curve.watts_only,
        is_late: best.is_slow() || is_remote,
        has_fast_meters: analysis.has_processors_meter() || analysis.gpus.loaded.is_some(),
        has_gpus: analysis.gpus.loaded.is_some() || hardware::has_gpus(),
        follows_gpus: best.follows_gpus,
        power: best.levels.loaded.map(Power::from_watts),
        power_without_gpus: without_gpus.map(Power::from_watts),
    }
}
