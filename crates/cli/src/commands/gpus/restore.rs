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
    for folder in folders.iter().filter(|folder| folder.path().join(LIMITS).exists()) {
        let context = || format!("cannot restore the limits in {}", folder.path().display());
        let Some(dir) = Some(folder.open().with_context(context)?).filter(has_limits) else { continue };
        let saved = file::load(&dir).map(|(stored, _)| stored.saved).unwrap_or_default();
        failures.extend(limits::restore_all(&hardware, &dir).with_context(context)?);
        restored.extend(saved.keys().map(ToString::to_string));
    }
    failures.iter().for_each(output::error);
    match &restored[..] {
        _ if !failures.is_empty() => return Ok(FAILURE),
        [] => output::print("No GPU has a power limit that sjoule has set.")?,
        gpus => output::print(format_args!("A job's power limit no longer holds on {}.", gpus.join(", ")))?,
    }
    Ok(SUCCESS)
}

/// Whether a GPU is limited, or a job wants one to be. A file that cannot be read may say so.
fn has_limits(dir: &OpenDir) -> bool {
    !file::load(dir).is_ok_and(|(stored, _)| {
        stored.saved.is_empty() && stored.grants.values().all(|grant| grant.wish.is_none())
    })
}
