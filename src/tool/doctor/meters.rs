//! Checks of the sampler, the meters and their kernel modules.

use std::path::Path;
use std::time::Duration;

use nix::unistd::geteuid;

use super::finding::{Findings, Severity};
use crate::config::Settings;
use crate::energy::{MeterSummary, Moment, Status, Summary};
use crate::meter::{Hardware, is_on_bmc, probe_all};
use crate::state::StateDir;
use crate::tool::probe;

/// A step's error is up to one period at each edge.
const LONG_PERIOD: Duration = Duration::from_secs(5);

const IPMI_MODULES: [&str; 2] = ["ipmi_si", "ipmi_devintf"];
/// Where the firmware declares a BMC: SMBIOS type 38, or ACPI.
const SIGNS_OF_A_BMC: [&str; 2] = ["/sys/firmware/dmi/entries/38-0", "/sys/bus/acpi/devices/IPI0001:00"];

const SEE_PROBE: &str = "`sjoule probe` shows each meter";

/// The meters as the sampler or a probe sees them.
struct Health {
    active: Option<String>,
    meters: Vec<MeterSummary>,
}

/// Checks the sampler in `folder`, or else the hardware itself. `slurmd_runs` is what its pid file says.
pub fn check(settings: &Settings, folder: Option<&StateDir>, slurmd_runs: bool, findings: &mut Findings) {
    let health = match folder.filter(|folder| folder.has_sampler()).map(StateDir::summary) {
        Some(Ok(summary)) => {
            check_age(&summary, settings, crate::os::now(), findings);
            Some(Health { active: summary.active, meters: summary.meters })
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
    if let Some(health) = health {
        check_health(&health, settings, lacks_modules, findings);
    }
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
    let order = settings.order();
    let in_use = probes.iter().filter(|probe| probe.is_gpu || order.contains(&probe.name.as_str()));
    let meters = in_use.map(|probe| MeterSummary {
        name: probe.name.clone(),
        status: probe.status(),
        fault: probe.outcome.as_ref().err().cloned(),
        coverage: probe.outcome.as_ref().ok().map(|reading| reading.coverage),
        watts_only: probe.outcome.as_ref().is_ok_and(probe::is_watts_only),
        read_at: None,
    });
    let meters: Vec<_> = meters.collect();
    // What this user may not read is not broken.
    if !geteuid().is_root()
        && meters
            .iter()
            .flat_map(|meter| &meter.fault)
            .any(|fault| fault.kind == crate::energy::FaultKind::Denied)
    {
        findings.warning("meter", "the meters were not checked, because they need root", "run this as root");
        return None;
    }
    Some(Health { meters, active: probe::selected(&probes, settings).map(String::from) })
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
    let active = health.meters.iter().find(|meter| Some(&meter.name) == health.active.as_ref());
    let lead_rank = active.and_then(|active| rank(&active.name)).unwrap_or(order.len());
    let misses_bmc = settings.expects_bmc && !active.is_some_and(|active| is_on_bmc(&active.name));

    let mut meters: Vec<_> = health.meters.iter().collect();
    meters.sort_by_key(|meter| rank(&meter.name).unwrap_or(usize::MAX));
    // Every meter behind a sick BMC has the same reason.
    let mut told = Vec::new();
    for meter in meters {
        let Some(reason) =
            meter.fault.as_ref().filter(|reason| !told.contains(reason) || rank(&meter.name).is_none())
        else {
            continue;
        };
        let is_better = rank(&meter.name).is_some_and(|rank| rank < lead_rank);
        let is_lesser = rank(&meter.name).is_some_and(|rank| rank > lead_rank);
        let (severity, check, state) = match meter.status {
            // It gives only the breakdown.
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
        findings.add(
            severity,
            check,
            format_args!("{} {state}: {}", meter.name, reason.cause),
            reason.remedy.as_deref().unwrap_or(SEE_PROBE),
        );
        told.push(reason);
    }

    match (active, settings.bmc_period) {
        (None, _) if health.active.is_some() => findings.warning(
            "meter",
            "only the GPUs have meters, so jobs are not charged for the rest of this node",
            SEE_PROBE,
        ),
        (None, _) => findings.error(
            "meter",
            "no meter works on this node, so its jobs get no energy",
            "`sjoule probe` says why for each; a BMC needs the kernel modules ipmi_si and ipmi_devintf, and RAPL needs intel_rapl_msr",
        ),
        (Some(active), Some(period)) if active.watts_only && is_on_bmc(&active.name) && period > LONG_PERIOD => findings.warning(
            "long-period",
            format_args!("{} gives only watts and is read every {} s, so changes of load in between are missed", active.name, period.as_secs()),
            "remove EnergyIPMIFrequency from acct_gather.conf; the BMC is then read each second, and only while a step runs",
        ),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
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
