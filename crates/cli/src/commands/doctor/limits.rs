//! Checks that jobs can get a limit on their GPUs' power, and that no limit was left behind.

use sjoule_energy::limits::{NO_LIMIT, Saved};
use sjoule_node::config::Settings;
use sjoule_node::limits::file::{self, SET_ASIDE};
use sjoule_node::state::StateDir;
use sjoule_node::state::dir::LIMITS;

use super::plugstack::FILE;
use crate::findings::Findings;
use crate::hardware;

const SET_UP: &str = "gpu-limits";
const LEFT_BEHIND: &str = "gpu-limit-left";

/// `has_line` is that of plugstack.conf, if that could be read.
pub fn check_settings(settings: &Settings, has_line: Option<bool>, findings: &mut Findings) {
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
        findings.warning(
            LEFT_BEHIND,
            format_args!(
                "{} could not be read, so a GPU may have kept a job's limit",
                dir.path_of(name).display()
            ),
            "compare the limits that `sjoule gpus` shows with the site's own, and then remove that file",
        );
    }
    let Ok((stored, _)) = loaded else { return };
    let has_sampler = folder.has_sampler();
    if has_sampler && has_line == Some(true) && !stored.knows_gpus && hardware::has_gpus() {
        findings.warning(
            SET_UP,
            "slurmd has not given sjoule its list of GPUs, so no job's GPUs are known, and none is limited",
            "restart slurmd after a change of plugstack.conf, and give each GPU its File in gres.conf, or use AutoDetect",
        );
    }
    for (gpu, saved @ Saved { before, job, .. }) in &stored.saved {
        let before = if *before == NO_LIMIT { "none".into() } else { before.to_string() };
        let fact = format!("{gpu} may have a power limit of {} in place of {before}", saved.lowest());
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
