//! Checks of the meters: whether they work, and what they cover.

use std::fmt;

use nix::unistd::geteuid;
use serde::Serialize;
use sjoule_energy::{Coverage, FaultKind, GPUS_ALONE, MeterSummary, Power, Status, Summary};
use sjoule_node::config::Settings;
use sjoule_node::config::syntax::Conf;
use sjoule_node::meter::{Hardware, is_on_bmc, probe_all};
use sjoule_node::state::StateDir;

use super::{drivers, sampler};
use crate::findings::settings::{self, Observed};
use crate::findings::{Findings, Severity};
use crate::hardware;

const SEE_PROBE: &str = "`sjoule probe` shows each meter";

/// The meters as the sampler or a probe sees them.
#[derive(Default)]
struct Health {
    active: Option<String>,
    meters: Vec<MeterSummary>,
    /// The node's power now, and the GPUs' part of it.
    power: Option<Power>,
    gpu_power: Power,
    follows_gpus: Option<bool>,
}

/// The meter that gives the node's total. The names of the fields are those of `sjoule doctor --json`.
#[derive(Serialize)]
pub struct ActiveMeter {
    name: String,
    covers: &'static str,
    calibration: f64,
    #[serde(skip)]
    description: String,
}

impl fmt::Display for ActiveMeter {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "The meter is {}, which {}.", self.name, self.description)?;
        if self.calibration != 1.0 {
            write!(formatter, " The total is multiplied by {}.", self.calibration)?;
        }
        Ok(())
    }
}

/// Checks the sampler in `folder`, or else the hardware itself. `slurm` is slurm.conf, if it could be read.
pub fn check(
    settings: &Settings,
    folder: Option<&StateDir>,
    slurm: Option<&Conf>,
    findings: &mut Findings,
) -> Option<ActiveMeter> {
    let health = match folder.filter(|folder| folder.has_sampler()).map(StateDir::summary) {
        Some(Ok(summary)) => {
            sampler::check_age(&summary, settings, sjoule_node::os::now(), findings);
            Some(Health::of(summary))
        }
        Some(Err(error)) => {
            findings.error("sampler", error, "make room in the state folder, and restart slurmd");
            None
        }
        None => {
            sampler::explain_absence(folder, slurm, findings);
            probe(settings, findings)
        }
    };
    let lacks_modules = drivers::check_ipmi(settings, findings);
    let health = health?;
    check_health(&health, settings, lacks_modules, findings);
    check_active(&health, settings, findings)
}

impl Health {
    fn of(summary: Summary) -> Self {
        let is_gpu = |name: &str| summary.meters.iter().any(|meter| meter.name == name && is_gpu(meter));
        let gpus = summary.components.iter().filter(|component| is_gpu(&component.name));
        let gpu_power = gpus.filter_map(|gpu| gpu.power).sum();
        let Summary { active, meters, power, follows_gpus, .. } = summary;
        Self { active, meters, power, gpu_power, follows_gpus }
    }

    fn active_meter(&self) -> Option<&MeterSummary> {
        self.meters.iter().find(|meter| Some(&meter.name) == self.active.as_ref())
    }
}

fn is_gpu(meter: &MeterSummary) -> bool {
    matches!(meter.coverage, Some(Coverage::Gpu(_)))
}

fn probe(settings: &Settings, findings: &mut Findings) -> Option<Health> {
    let probes = probe_all(&Hardware::new(settings.clone()));
    let meters = probes.iter().map(|probe| MeterSummary {
        limit: None,
        name: probe.name.clone(),
        status: probe.status(),
        fault: probe.outcome.as_ref().err().cloned(),
        coverage: probe.outcome.as_ref().ok().map(|reading| reading.coverage),
        watts_only: probe.outcome.as_ref().is_ok_and(hardware::is_watts_only),
        read_at: None,
    });
    // A meter that the settings exclude matters only if it can serve as a fast meter.
    let order = settings.order();
    let is_used = |meter: &MeterSummary| {
        sjoule_node::meter::source(&meter.name).is_none()
            || order.contains(&&*meter.name)
            || meter.coverage == Some(Coverage::Processors)
    };
    let meters: Vec<_> = meters.filter(is_used).collect();
    // A meter that this user may not read can still work for slurmd.
    let is_denied = meters.iter().flat_map(|meter| &meter.fault).any(|fault| fault.kind == FaultKind::Denied);
    if is_denied && !geteuid().is_root() {
        findings.warning("meter", "the meters were not checked, because they need root", "run this as root");
        return None;
    }
    let active = hardware::selected(&probes, settings);
    let mut health = Health { meters, active: active.map(String::from), ..Health::default() };
    health.power = probes.iter().find(|probe| Some(&*probe.name) == active).and_then(|probe| probe.power);
    if health.active_meter().is_some_and(|meter| meter.coverage == Some(Coverage::WholeNode)) {
        health.gpu_power = probes.iter().filter(|probe| probe.is_gpu).filter_map(|probe| probe.power).sum();
    }
    Some(health)
}

fn check_health(health: &Health, settings: &Settings, lacks_modules: bool, findings: &mut Findings) {
    let order = settings.order();
    let rank = |name: &str| order.iter().position(|source| *source == name);
    let active = health.active_meter();
    let active_rank = active.and_then(|active| rank(&active.name)).unwrap_or(order.len());
    let misses_bmc = settings.expects_bmc && !active.is_some_and(|active| is_on_bmc(&active.name));

    let mut meters: Vec<_> = health.meters.iter().collect();
    meters.sort_by_key(|meter| rank(&meter.name).unwrap_or(usize::MAX));
    // Every meter behind a broken BMC has the same fault, which is shown once.
    let mut reported = Vec::new();
    for meter in meters {
        let Some(fault) =
            meter.fault.as_ref().filter(|fault| !reported.contains(fault) || rank(&meter.name).is_none())
        else {
            continue;
        };
        let is_preferred = rank(&meter.name).is_some_and(|rank| rank < active_rank);
        let is_fallback = rank(&meter.name).is_some_and(|rank| rank > active_rank);
        let (severity, check, state) = match meter.status {
            // Jobs still get their energy, so this is only a warning.
            Status::Failing if is_fallback => (Severity::Warning, "failing-meter", "is failing"),
            Status::Failing => (Severity::Error, "failing-meter", "is failing"),
            Status::Absent if !is_preferred || (lacks_modules && is_on_bmc(&meter.name)) => continue,
            Status::Absent if misses_bmc && is_on_bmc(&meter.name) && !reported.is_empty() => continue,
            Status::Absent if misses_bmc && is_on_bmc(&meter.name) => {
                (Severity::Error, "meter", "is expected, but absent")
            }
            Status::Absent if settings.names_meters() => {
                (Severity::Warning, "meter", "is configured, but absent")
            }
            _ => continue,
        };
        let remedy = fault.remedy.as_deref().unwrap_or(SEE_PROBE);
        findings.add(severity, check, format_args!("{} {state}: {}", meter.name, fault.cause), remedy);
        reported.push(fault);
    }
}

/// Checks what the node's meter covers, and whether the settings suit it.
fn check_active(health: &Health, settings: &Settings, findings: &mut Findings) -> Option<ActiveMeter> {
    let Some(name) = health.active.as_deref() else {
        findings.error(
            "meter",
            "no meter works on this node, so its jobs get no energy",
            "`sjoule probe` says why for each; a BMC needs the kernel modules ipmi_si and ipmi_devintf, and RAPL needs intel_rapl_msr",
        );
        return None;
    };
    let coverage = health.active_meter().and_then(|meter| meter.coverage);
    let watts_only = health.active_meter().is_some_and(|meter| meter.watts_only);
    let (covers, description) = match coverage {
        None if name == GPUS_ALONE => {
            let message = "only the GPUs have meters, so jobs are not charged for the rest of this node";
            findings.warning("meter", message, SEE_PROBE);
            (GPUS_ALONE, "adds up the GPUs' own meters".into())
        }
        None => return None,
        Some(coverage) => {
            (hardware::coverage_name(coverage), hardware::what_it_measures(coverage, watts_only))
        }
    };
    if coverage == Some(Coverage::Processors) {
        findings.warning(
            "partial-meter",
            format_args!("{name} covers only the processors, so jobs are not charged for fans, disks, the network and the power supplies' losses"),
            if settings.names_meters() {
                "let EnergySource allow a meter of the whole node, if `sjoule probe` shows one"
            } else {
                "`sjoule probe` says why no meter covers the whole node; without one, EnergyCalibration can add the usual rest"
            },
        );
    }
    let mut working =
        health.meters.iter().filter(|meter| meter.status == Status::Present && meter.name != name);
    let observed = Observed {
        meter: name,
        is_partial: coverage != Some(Coverage::WholeNode),
        watts_only,
        // A node meter's watts are usually a mean over some seconds. `compare` measures how late they are.
        is_late: watts_only && coverage == Some(Coverage::WholeNode),
        has_fast_meters: working.any(|meter| meter.coverage != Some(Coverage::WholeNode)),
        has_gpus: health.meters.iter().any(is_gpu) || hardware::has_gpus(),
        follows_gpus: health.follows_gpus,
        power: health.power,
        power_without_gpus: health
            .power
            .map(|power| power - health.gpu_power)
            .filter(|&power| power > Power::ZERO),
    };
    findings.0.extend(settings::check(settings, &observed));
    Some(ActiveMeter { name: name.into(), covers, calibration: settings.calibration, description })
}
