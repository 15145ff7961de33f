//! `sjoule gpus --restore-limits`: takes back every power limit that was set for a job.

use std::time::Duration;

use anyhow::Context;
use sjoule_node::config::Settings;
use sjoule_node::limits::{self, file, folder};
use sjoule_node::meter::Hardware;
use sjoule_node::state::dir::{LIMITS, OpenDir};

use crate::ui::output;
use crate::{FAILURE, Outcome, SUCCESS, setup};

pub fn run(state: &setup::State, timeout: Duration) -> Outcome {
    let hardware = Hardware::new(Settings { timeout, ..state.files.quiet_settings() });
    let (_, mut folders) = state.all_folders(&hardware.settings)?;
    // The settings may already be gone, as when sjoule is being uninstalled.
    for found in folder::all(&hardware.root).filter(|_| !state.names_folder()) {
        folders.extend((!folders.contains(&found)).then_some(found));
    }
    let (mut restored, mut failures) = (Vec::new(), Vec::new());
    for dir in folders.iter().filter_map(|folder| folder.open().ok()).filter(has_limits) {
        let saved = file::load(&dir).map(|(stored, _)| stored.saved).unwrap_or_default();
        let context = || format!("cannot restore the limits in {}", dir.path_of(LIMITS).display());
        failures.extend(limits::restore_all(&hardware, &dir).with_context(context)?);
        restored.extend(saved.keys().map(ToString::to_string));
    }
    failures.iter().for_each(output::error);
    match &restored[..] {
        _ if !failures.is_empty() => return Ok(FAILURE),
        [] => output::print("No GPU has a power limit that sjoule has set.")?,
        gpus => output::print(format_args!("Took back the power limit of {}.", gpus.join(", ")))?,
    }
    Ok(SUCCESS)
}

/// Whether a GPU is limited, or a job wants one to be. A file that cannot be read may say so.
fn has_limits(dir: &OpenDir) -> bool {
    !file::load(dir).is_ok_and(|(stored, _)| {
        stored.saved.is_empty() && stored.grants.values().all(|grant| grant.wish.is_none())
    })
}
