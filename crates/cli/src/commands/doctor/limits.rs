//! Checks that jobs can get a limit on their GPUs' power, and that no limit was left behind.

use std::time::Duration;

use sjoule_energy::limits::{Saved, Watts};
use sjoule_node::config::Settings;
use sjoule_node::config::syntax::Conf;
use sjoule_node::limits::file::{self, SET_ASIDE, UNREAD_REMEDY};
use sjoule_node::state::StateDir;
use sjoule_node::state::dir::LIMITS;

use super::plugstack::FILE;
use crate::findings::{Findings, Severity};
use crate::hardware;

const SET_UP: &str = "gpu-limits";
const LEFT_BEHIND: &str = "gpu-limit-left";
/// A limit whose job has only just ended is restored within this time.
const TIME_TO_RESTORE: Duration = Duration::from_secs(1);

/// `has_line` is that of plugstack.conf, if that could be read.
pub fn check_settings(
    settings: &Settings,
    slurm: Option<&Conf>,
    has_line: Option<bool>,
    findings: &mut Findings,
) {
    if has_line == Some(true) && slurm.is_some_and(|slurm| slurm.lists("PrologFlags", "runinjob")) {
        findings.add(
            if settings.gpu_limits { Severity::Error } else { Severity::Warning },
            SET_UP,
            "with PrologFlags=RunInJob, Slurm runs no SPANK prolog, so no job's GPUs are known, and none is limited",
            "set Contain in place of RunInJob",
        );
    }
    if settings.gpu_limits && has_line == Some(false) {
        findings.error(
            SET_UP,
            "EnergyGPULimits=yes, but plugstack.conf does not load sjoule, so no GPU's power is limited",
            format_args!("add `optional {FILE}` to plugstack.conf, also on login nodes, and restart slurmd"),
        );
    }
    if settings.default_gpu_limit.is_some() && !settings.gpu_limits {
        findings.warning(SET_UP, "EnergyGPUDefaultLimit has no effect", "set EnergyGPULimits=yes too");
    }
}

pub fn check_node(folder: &StateDir, has_line: Option<bool>, findings: &mut Findings) {
    let Ok(dir) = folder.open() else { return };
    let loaded = file::load(&dir);
    if let Some(name) = loaded.is_err().then_some(LIMITS).or(dir.stat(SET_ASIDE).map(|_| SET_ASIDE)) {
        findings.warning(LEFT_BEHIND, file::unread(&dir.path_of(name)), UNREAD_REMEDY);
    }
    let Ok((mut stored, _)) = loaded else { return };
    let has_sampler = folder.has_sampler();
    if has_sampler && has_line == Some(true) && !stored.knows_gpus && hardware::has_gpus() {
        findings.warning(
            SET_UP,
            "slurmd has not given sjoule its list of GPUs, so no job's GPUs are known, and none is limited",
            "restart slurmd after a change of plugstack.conf, and give each GPU its File in gres.conf, or use AutoDetect",
        );
    }
    if has_sampler && stored.saved.values().any(|saved| saved.job.is_none()) {
        std::thread::sleep(TIME_TO_RESTORE);
        let later = file::load(&dir).map(|(later, _)| later.saved).unwrap_or_default();
        stored.saved.retain(|gpu, saved| later.get(gpu) == Some(saved));
    }
    for (gpu, saved @ Saved { before, job, .. }) in &stored.saved {
        let fact =
            format!("{gpu} may have a power limit of {} in place of {}", saved.lowest(), Watts(*before));
        match job {
            Some(_) if has_sampler => {}
            Some(job) => findings.error(
                LEFT_BEHIND,
                format_args!("{fact}, for job {job}, and no slurmd is running to restore it"),
                "start slurmd, or run `sjoule gpus --restore-limits` as root",
            ),
            None => findings.error(
                LEFT_BEHIND,
                format_args!("{fact}, which a job has left behind"),
                "run `sjoule gpus --restore-limits` as root, which says why if it fails",
            ),
        }
    }
}
