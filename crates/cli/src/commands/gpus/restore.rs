//! `sjoule gpus --restore-limits`: takes back every power limit that was set for a job.

use std::io;
use std::time::Duration;

use sjoule_node::config::Settings;
use sjoule_node::limits::file::{self, SET_ASIDE, UNREAD_REMEDY};
use sjoule_node::limits::{self, folder};
use sjoule_node::meter::Hardware;
use sjoule_node::state::StateDir;
use sjoule_node::state::dir::{LIMITS, OpenDir};

use crate::ui::output;
use crate::{FAILURE, Outcome, SUCCESS, process, setup};

pub fn run(state: &setup::State, timeout: Duration) -> Outcome {
    let hardware = Hardware::new(Settings { timeout, ..state.files.quiet_settings() });
    let (_, mut folders) = state.all_folders(&hardware.settings)?;
    // The settings may already be gone, as when sjoule is being uninstalled.
    for found in folder::all(&hardware.root).filter(|_| !state.names_folder()) {
        folders.extend((!folders.contains(&found)).then_some(found));
    }
    let (mut restored, mut failures) = (Vec::new(), Vec::new());
    for folder in &folders {
        if folder.path().join(SET_ASIDE).exists() {
            failures.push(format!("{}; {UNREAD_REMEDY}", file::unread(&folder.path().join(SET_ASIDE))));
        }
        match restore(&hardware, folder, &mut restored) {
            Ok(lines) => failures.extend(lines),
            Err(error) => {
                let hint =
                    if error.kind() == io::ErrorKind::PermissionDenied { process::root_hint() } else { "" };
                failures
                    .push(format!("cannot restore the limits in {}: {error}{hint}", folder.path().display()));
            }
        }
    }
    failures.iter().for_each(output::error);
    match &restored[..] {
        _ if !failures.is_empty() => return Ok(FAILURE),
        [] => output::print("No GPU has a power limit that sjoule has set.")?,
        gpus => output::print(format_args!("A job's power limit no longer holds on {}.", gpus.join(", ")))?,
    }
    Ok(SUCCESS)
}

/// Adds the GPUs that had a saved limit to `gpus`, and returns a line for each that still has.
fn restore(hardware: &Hardware, folder: &StateDir, gpus: &mut Vec<String>) -> io::Result<Vec<String>> {
    let dir = folder.path().join(LIMITS).exists().then(|| folder.open()).transpose()?;
    let Some(dir) = dir.filter(has_limits) else { return Ok(Vec::new()) };
    gpus.extend(file::load(&dir).iter().flat_map(|(stored, _)| stored.saved.keys().map(ToString::to_string)));
    limits::restore_all(hardware, &dir)
}

/// Whether a GPU is limited, or a job wants one to be. A file that cannot be read may say so.
fn has_limits(dir: &OpenDir) -> bool {
    !file::load(dir).is_ok_and(|(stored, _)| {
        stored.saved.is_empty() && stored.grants.values().all(|grant| grant.wish.is_none())
    })
}
