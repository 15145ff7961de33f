//! Checks that slurmd's sampler runs, and that its readings are recent.

use std::io::{self, Read};
use std::path::Path;

use sjoule_energy::{Moment, Status, Summary};
use sjoule_node::config::syntax::Conf;
use sjoule_node::config::{Settings, files};
use sjoule_node::meter::is_on_bmc;
use sjoule_node::state::StateDir;

use crate::findings::Findings;

/// `slurm` is slurm.conf, if it could be read.
pub fn explain_absence(folder: Option<&StateDir>, slurm: Option<&Conf>, findings: &mut Findings) {
    match folder {
        _ if slurm.is_some_and(slurmd_runs) => findings.error(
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

fn slurmd_runs(slurm: &Conf) -> bool {
    let pid_file = slurm.value("SlurmdPidFile").unwrap_or("/var/run/slurmd.pid");
    let text = files::open(Path::new(pid_file)).and_then(|file| io::read_to_string(file.take(32)));
    let pid = text.ok().and_then(|text| text.trim().parse::<u32>().ok());
    pid.and_then(|pid| std::fs::read(format!("/proc/{pid}/comm")).ok())
        .is_some_and(|name| name == b"slurmd\n")
}

pub fn check_age(summary: &Summary, settings: &Settings, now: Moment, findings: &mut Findings) {
    let Some((active, read_at)) = summary.active.as_ref().zip(summary.read_at) else { return };
    let period =
        settings.bmc_period.filter(|_| is_on_bmc(active)).unwrap_or(sjoule_node::sampler::BACKGROUND);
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

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use sjoule_energy::testing::at;

    use super::*;
    use crate::samples::busy_node;

    #[test]
    fn a_reading_is_stale_after_two_periods_and_a_timeout() {
        let is_stale = |bmc_period, seconds| {
            let (settings, mut findings) =
                (Settings { bmc_period, ..Settings::default() }, Findings::default());
            check_age(&busy_node(0), &settings, at(seconds), &mut findings);
            !findings.0.is_empty()
        };
        assert!(!is_stale(None, 70.0) && is_stale(None, 71.0));
        assert!(!is_stale(Some(Duration::from_secs(300)), 600.0));
    }
}
