//! Settings that are valid, but that make this node's figures wrong.

use std::time::Duration;

use sjoule_energy::{Attribution, GPUS_ALONE, GpuPolicy, Power};
use sjoule_node::config::{FAKE, Settings};
use sjoule_node::meter::is_on_bmc;

use super::{Finding, Findings, Severity};
use crate::ui::quantity;

/// Without a fast meter, a step's error is up to one period at each edge.
const LONG_PERIOD: Duration = Duration::from_secs(5);
/// A meter of the whole node rarely needs a factor outside this range, even if it measures DC.
const USUAL_CALIBRATION: std::ops::RangeInclusive<f64> = 0.8..=1.25;

/// What is known of the node and of the meter that gives its total.
#[derive(Clone, Copy, Debug, Default)]
pub struct Observed<'a> {
    pub meter: &'a str,
    /// Whether the meter covers only a part of the node.
    pub is_partial: bool,
    pub watts_only: bool,
    /// Whether its figures lag behind the load.
    pub is_late: bool,
    /// Whether RAPL or a GPU's meter can correct it.
    pub has_fast_meters: bool,
    pub has_gpus: bool,
    pub follows_gpus: Option<bool>,
    /// The highest power that was seen.
    pub power: Option<Power>,
    /// The lowest power that was seen, without the GPUs' power.
    pub power_without_gpus: Option<Power>,
}

pub fn check(settings: &Settings, node: &Observed) -> Vec<Finding> {
    let mut findings = Findings::default();
    if node.has_gpus && node.meter != GPUS_ALONE {
        check_gpus(settings, node, &mut findings);
    }
    check_watts(settings, node, &mut findings);
    check_timing(settings, node, &mut findings);
    if !node.is_partial && !USUAL_CALIBRATION.contains(&settings.calibration) {
        findings.warning(
            "calibration",
            format_args!(
                "EnergyCalibration={} is far from 1 for {}, which covers the whole node",
                settings.calibration, node.meter
            ),
            "compare it with a wall meter again, and check with `sjoule compare` that it misses no part",
        );
    }
    findings.0
}

pub fn check_fake_meter(settings: &Settings, findings: &mut Findings) {
    if settings.order().contains(&FAKE) {
        findings.error(
            "fake-meter",
            "the fake meter is allowed, and its joules are made up",
            "remove EnergyXCCFake, and `fake` from EnergySource, before anyone is billed",
        );
    }
}

fn check_gpus(settings: &Settings, node: &Observed, findings: &mut Findings) {
    let meter = node.meter;
    let covers_gpus = if node.is_partial { Some(false) } else { node.follows_gpus };
    let (severity, message, remedy) = match (settings.gpus, covers_gpus) {
        (GpuPolicy::Included, Some(false)) => (
            Severity::Error,
            format!("EnergyGPUs=included, but {meter} leaves the GPUs out, so no job pays for them"),
            "remove EnergyGPUs",
        ),
        (GpuPolicy::Ignore, Some(false)) => (
            Severity::Error,
            format!("EnergyGPUs=ignore, and {meter} leaves the GPUs out, so no job pays for them"),
            "remove EnergyGPUs",
        ),
        (GpuPolicy::Ignore, _) if settings.attribution == Attribution::Share => (
            Severity::Warning,
            "EnergyGPUs=ignore, so the GPUs' energy is split by CPU time, also among jobs that have no GPU"
                .into(),
            "remove EnergyGPUs",
        ),
        (GpuPolicy::Separate, Some(true)) => (
            Severity::Error,
            format!("EnergyGPUs=separate, but {meter} covers the GPUs, so they are counted twice"),
            "remove EnergyGPUs",
        ),
        (GpuPolicy::Separate, None) => (
            Severity::Warning,
            format!("EnergyGPUs=separate adds the GPUs to {meter}, which may cover them already"),
            "remove EnergyGPUs, unless `sjoule compare` with a GPU program shows that the meter leaves them out",
        ),
        _ => return,
    };
    findings.add(severity, "gpu-setting", message, remedy);
}

fn check_watts(settings: &Settings, node: &Observed, findings: &mut Findings) {
    let watts = |power: Power| quantity::watts(power.as_f64());
    if let Some(power) = node.power.filter(|power| power.scaled(5, 4) > settings.limit) {
        let (severity, relation, effect) = if power > settings.limit {
            (Severity::Error, "below", "true readings are rejected")
        } else {
            (Severity::Warning, "close to", "a heavier load would be rejected")
        };
        findings.add(
            severity,
            "max-watts",
            format_args!(
                "EnergyMaxWatts={} is {relation} the node's {}, so {effect}",
                settings.limit.as_f64(),
                watts(power)
            ),
            "set it to twice the node's rating, or remove it",
        );
    }
    let idle = settings.idle.filter(|_| settings.attribution == Attribution::Share);
    // An idle node's power varies by a few percent.
    if let Some((idle, power)) =
        idle.zip(node.power_without_gpus).filter(|(idle, power)| *idle > power.scaled(6, 5))
    {
        findings.error(
            "idle-watts",
            format_args!(
                "EnergyIdleWatts={} is above the {} that the node draws without its GPUs, so busy jobs pay too little",
                idle.as_f64(),
                watts(power)
            ),
            "remove EnergyIdleWatts, and the plugin learns it",
        );
    }
}

fn check_timing(settings: &Settings, node: &Observed, findings: &mut Findings) {
    let meter = node.meter;
    if !settings.fusion && node.is_late && node.has_fast_meters {
        findings.error(
            "fusion",
            format_args!(
                "EnergyFusion=no, and the figures of {meter} come late, so short steps are charged wrongly"
            ),
            "remove EnergyFusion",
        );
    }
    let is_corrected = settings.fusion && node.has_fast_meters;
    let period =
        settings.bmc_period.filter(|&period| period > LONG_PERIOD && node.watts_only && is_on_bmc(meter));
    if let Some(period) = period {
        let (severity, effect) = if is_corrected {
            (Severity::Warning, "the node's level is learned slowly")
        } else {
            (Severity::Error, "changes of load in between are missed")
        };
        findings.add(
            severity,
            "long-period",
            format_args!("{meter} gives only watts and is read every {} s, so {effect}", period.as_secs()),
            "remove EnergyIPMIFrequency; the BMC is then read often only while a step runs",
        );
    }
    if !settings.extrapolate && node.is_late && !is_corrected {
        findings.warning(
            "adjustment",
            format_args!("EnergyIPMICalcAdjustment=no, so a step is not charged for the time since {meter} was last read"),
            "remove EnergyIPMICalcAdjustment",
        );
    }
}

#[cfg(test)]
mod tests {
    use sjoule_energy::testing::watts;

    use super::*;

    #[test]
    fn a_setting_is_found_only_on_a_node_where_it_does_harm() {
        let power = Some(watts(400));
        let xcc = Observed {
            meter: "xcc",
            has_fast_meters: true,
            power,
            power_without_gpus: power,
            ..Observed::default()
        };
        let dcmi = Observed { meter: "dcmi", watts_only: true, is_late: true, ..xcc };
        let dcmi_alone = Observed { has_fast_meters: false, ..dcmi };
        let rapl = Observed { meter: "rapl", is_partial: true, ..xcc };
        let with_gpus = |node, follows_gpus| Observed { has_gpus: true, follows_gpus, ..node };
        for (text, node, expected) in [
            ("", with_gpus(dcmi, Some(false)), ""),
            ("EnergyGPUs=included", with_gpus(rapl, None), "Error gpu-setting"),
            ("EnergyGPUs=included", with_gpus(dcmi, Some(false)), "Error gpu-setting"),
            ("EnergyGPUs=included", with_gpus(dcmi, None), ""),
            ("EnergyGPUs=ignore", with_gpus(rapl, None), "Error gpu-setting"),
            ("EnergyGPUs=ignore", rapl, ""),
            ("EnergyGPUs=ignore", with_gpus(xcc, None), ""),
            ("EnergyGPUs=ignore EnergyAttribution=share", with_gpus(xcc, None), "Warning gpu-setting"),
            ("EnergyGPUs=separate", with_gpus(xcc, Some(true)), "Error gpu-setting"),
            ("EnergyGPUs=separate", with_gpus(xcc, None), "Warning gpu-setting"),
            ("EnergyGPUs=separate", with_gpus(rapl, None), ""),
            ("EnergyMaxWatts=399", xcc, "Error max-watts"),
            ("EnergyMaxWatts=450", xcc, "Warning max-watts"),
            ("EnergyMaxWatts=500", xcc, ""),
            ("EnergyIdleWatts=500 EnergyAttribution=share", xcc, "Error idle-watts"),
            ("EnergyIdleWatts=420 EnergyAttribution=share", xcc, ""),
            ("EnergyIdleWatts=500", xcc, ""),
            ("EnergyFusion=no", dcmi, "Error fusion"),
            ("EnergyFusion=no", xcc, ""),
            ("EnergyIPMIFrequency=30", dcmi_alone, "Error long-period"),
            ("EnergyIPMIFrequency=30", dcmi, "Warning long-period"),
            ("EnergyIPMIFrequency=5", dcmi_alone, ""),
            ("EnergyIPMIFrequency=30", xcc, ""),
            ("EnergyIPMICalcAdjustment=no", dcmi_alone, "Warning adjustment"),
            ("EnergyCalibration=1.6", xcc, "Warning calibration"),
            ("EnergyCalibration=1.6", rapl, ""),
        ] {
            let value =
                |key: &str| text.split(' ').find_map(|pair| Some(pair.strip_prefix(key)?[1..].to_owned()));
            let findings = check(&Settings::parse(value).0, &node);
            let found: Vec<_> =
                findings.iter().map(|finding| format!("{:?} {}", finding.severity, finding.check)).collect();
            assert_eq!(found.join(", "), expected, "{text} on {node:?}");
        }
    }
}
