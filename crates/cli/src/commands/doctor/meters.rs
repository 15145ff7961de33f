//! Checks of the sampler, the meters and their kernel modules.

use std::fmt;
use std::path::Path;

use nix::unistd::geteuid;
use serde::Serialize;

use super::finding::{Findings, Severity};
use super::settings::{self, Observed};
use crate::config::Settings;
use crate::energy::{Coverage, FaultKind, GPUS_ALONE, MeterSummary, Moment, Power, Status, Summary};
use crate::meter::{Hardware, is_on_bmc, probe_all};
use crate::state::StateDir;
use crate::tool::probe;

const IPMI_MODULES: [&str; 2] = ["ipmi_si", "ipmi_devintf"];
/// Where the firmware declares a BMC: SMBIOS type 38, or ACPI.
const SIGNS_OF_A_BMC: [&str; 2] = ["/sys/firmware/dmi/entries/38-0", "/sys/bus/acpi/devices/IPI0001:00"];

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

/// Checks the sampler in `folder`, or else the hardware itself. `slurmd_runs` is what its pid file says.
pub fn check(
    settings: &Settings,
    folder: Option<&StateDir>,
    slurmd_runs: bool,
    findings: &mut Findings,
) -> Option<ActiveMeter> {
    let health = match folder.filter(|folder| folder.has_sampler()).map(StateDir::summary) {
        Some(Ok(summary)) => {
            check_age(&summary, settings, crate::os::now(), findings);
            Some(Health::of(summary))
        }
        Some(Err(error)) => {
            findings.error("sampler", error, "make room in the state folder, and restart slurmd");
            None
        }
        None => {
            explain_no_sampler(folder, slurmd_runs, findings);
            probe(settings, findings)
        }
    };
    let lacks_modules = check_modules(settings, findings);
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

fn explain_no_sampler(folder: Option<&StateDir>, slurmd_runs: bool, findings: &mut Findings) {
    match folder {
        _ if slurmd_runs => findings.error(
            "sampler",
            "slurmd is running, but sjoule is not sampling in it",
            "restart slurmd, and look for sjoule in its log",
        ),
        Some(folder) => findings.error(
            "stale-meter",
            format_args!("the figures in {} are stale, because slurmd has stopped", folder.path().display()),
            "start slurmd",
        ),
        None => findings.warning(
            "sampler",
            "no slurmd has run sjoule on this host",
            "start slurmd, if this is a compute node",
        ),
    }
}

fn probe(settings: &Settings, findings: &mut Findings) -> Option<Health> {
    let probes = probe_all(&Hardware::new(settings.clone()));
    let meters = probes.iter().map(|probe| MeterSummary {
        name: probe.name.clone(),
        status: probe.status(),
        fault: probe.outcome.as_ref().err().cloned(),
        coverage: probe.outcome.as_ref().ok().map(|reading| reading.coverage),
        watts_only: probe.outcome.as_ref().is_ok_and(probe::is_watts_only),
        read_at: None,
    });
    // A meter that the settings exclude matters only if it can serve as a fast meter.
    let order = settings.order();
    let is_used = |meter: &MeterSummary| {
        crate::meter::source(&meter.name).is_none()
            || order.contains(&&*meter.name)
            || meter.coverage == Some(Coverage::Processors)
    };
    let meters: Vec<_> = meters.filter(is_used).collect();
    // What this user may not read is not broken.
    let is_denied = meters.iter().flat_map(|meter| &meter.fault).any(|fault| fault.kind == FaultKind::Denied);
    if is_denied && !geteuid().is_root() {
        findings.warning("meter", "the meters were not checked, because they need root", "run this as root");
        return None;
    }
    let active = probe::selected(&probes, settings);
    let mut health = Health { meters, active: active.map(String::from), ..Health::default() };
    health.power = probes.iter().find(|probe| Some(&*probe.name) == active).and_then(|probe| probe.power);
    if health.active_meter().is_some_and(|meter| meter.coverage == Some(Coverage::WholeNode)) {
        health.gpu_power = probes.iter().filter(|probe| probe.is_gpu).filter_map(|probe| probe.power).sum();
    }
    Some(health)
}

fn check_age(summary: &Summary, settings: &Settings, now: Moment, findings: &mut Findings) {
    let Some((active, read_at)) = summary.active.as_ref().zip(summary.read_at) else { return };
    let period = settings.bmc_period.filter(|_| is_on_bmc(active)).unwrap_or(crate::sampler::BACKGROUND);
    let age = now.since(read_at);
    let is_failing =
        summary.meters.iter().any(|meter| meter.name == *active && meter.status == Status::Failing);
    if age > 2 * period + settings.timeout && !is_failing {
        findings.error(
            "stale-meter",
            format_args!("{active} is stale: its last reading is {} s old", age.as_secs()),
            "see whether slurmd is stopped or stuck, and restart it",
        );
    }
}

/// Says whether the IPMI driver is missing where there should be a BMC.
fn check_modules(settings: &Settings, findings: &mut Findings) -> bool {
    let order = settings.order();
    let is_counted_on =
        settings.expects_bmc || (settings.names_meters() && order.first().copied().is_some_and(is_on_bmc));
    let is_there = SIGNS_OF_A_BMC.iter().any(|sign| Path::new(sign).exists());
    // A driver that is built in, or another than ipmi_si, shows only as its device.
    let has_device = settings
        .device
        .iter()
        .map(|path| &**path)
        .chain(crate::ipmi::USUAL_DEVICES.map(Path::new))
        .any(Path::exists);
    let missing: Vec<_> =
        IPMI_MODULES.into_iter().filter(|name| !Path::new("/sys/module").join(name).exists()).collect();
    if has_device || missing.is_empty() || !order.into_iter().any(is_on_bmc) || !(is_counted_on || is_there) {
        return false;
    }
    findings.add(
        if is_counted_on { Severity::Error } else { Severity::Warning },
        "kernel-module",
        format_args!("the BMC cannot be read, because the kernel has not loaded {}", missing.join(" and ")),
        format_args!(
            "run `modprobe -a {}`, and name the same in /etc/modules-load.d/ipmi.conf",
            missing.join(" ")
        ),
    );
    true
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
    let mut told = Vec::new();
    for meter in meters {
        let Some(fault) =
            meter.fault.as_ref().filter(|fault| !told.contains(fault) || rank(&meter.name).is_none())
        else {
            continue;
        };
        let is_better = rank(&meter.name).is_some_and(|rank| rank < active_rank);
        let is_lesser = rank(&meter.name).is_some_and(|rank| rank > active_rank);
        let (severity, check, state) = match meter.status {
            // A meter after the active one is only a fallback, or gives components.
            Status::Failing if is_lesser => (Severity::Warning, "failing-meter", "is failing"),
            Status::Failing => (Severity::Error, "failing-meter", "is failing"),
            Status::Absent if !is_better || (lacks_modules && is_on_bmc(&meter.name)) => continue,
            Status::Absent if misses_bmc && is_on_bmc(&meter.name) && !told.is_empty() => continue,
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
        told.push(fault);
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
        Some(coverage) => (probe::coverage_name(coverage), probe::what_it_measures(coverage, watts_only)),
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
        has_gpus: health.meters.iter().any(is_gpu) || probe::has_gpus(),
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

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::testing::at;
    use crate::tool::samples::busy_node;

    #[test]
    fn a_reading_is_stale_after_two_periods_and_a_timeout() {
        let is_stale = |bmc_period, seconds| {
            let mut findings = Findings::default();
            check_age(
                &busy_node(0),
                &Settings { bmc_period, ..Settings::default() },
                at(seconds),
                &mut findings,
            );
            !findings.0.is_empty()
        };
        assert!(!is_stale(None, 70.0) && is_stale(None, 71.0));
        assert!(!is_stale(Some(Duration::from_secs(300)), 600.0));
    }
}
