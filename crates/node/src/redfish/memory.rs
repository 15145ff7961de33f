//! What is remembered after the meter is closed: a refused login, and where the node's figure is.
//!
//! It is kept in a file in `EnergyStateDir`, so that a restarted slurmd and `sjoule probe` neither repeat a
//! wrong password nor search the BMC again. Where that file cannot be written, it lasts for this process.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sjoule_energy::Moment;

use super::discovery::Search;
use super::files;
use super::lockout::Lockout;
use crate::logging;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Stored {
    pub lockout: Lockout,
    /// The resource that was found to hold the node's figure.
    pub resource: Option<String>,
    pub search: Search,
}

#[derive(Default)]
pub(super) struct State {
    pub stored: Stored,
    /// When a search last ended in this process, and its explanation if it found nothing.
    pub searched: Option<(Moment, Option<String>)>,
    /// What the file held when this process last read or wrote it.
    on_disk: Stored,
}

#[derive(Default)]
pub struct Memory(pub(super) Mutex<State>);

/// One file for each BMC, since several slurmds can share a state folder.
pub(super) fn path(state_dir: &Path, url: &str) -> PathBuf {
    let host = url.trim_start_matches("https://").replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    state_dir.join(format!(".redfish-{host}"))
}

impl State {
    /// Loads the file, if another process has changed it.
    pub fn load(&mut self, path: &Path) {
        let read = || serde_json::from_slice(&files::read_trusted("EnergyStateDir", path).ok()?.0).ok();
        if let Some(found) = read().filter(|found: &Stored| *found != self.on_disk) {
            (self.stored, self.on_disk) = (found.clone(), found);
        }
    }

    pub fn save(&mut self, path: &Path) {
        if self.stored != self.on_disk {
            match replace(path, &self.stored) {
                Ok(()) => self.on_disk = self.stored.clone(),
                Err(error) => logging::write(
                    log::Level::Trace,
                    format_args!("redfish: cannot write {}: {error}", path.display()),
                ),
            }
        }
    }
}

fn replace(path: &Path, stored: &Stored) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    if fs::create_dir(folder).is_ok() {
        // Every user reads the figures in it, whatever this process's umask is.
        fs::set_permissions(folder, Permissions::from_mode(0o755))?;
    }
    let metadata = fs::symlink_metadata(folder)?;
    if metadata.uid() != nix::unistd::geteuid().as_raw() {
        return Err(io::Error::other("its folder belongs to another user"));
    }
    let draft = path.with_extension(std::process::id().to_string());
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
    let written = file.write_all(&serde_json::to_vec(stored)?).and_then(|()| fs::rename(&draft, path));
    written.inspect_err(|_| _ = fs::remove_file(&draft))
}
