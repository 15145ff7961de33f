//! Checks of `EnergyStateDir` and `EnergyRecordDir`.

use std::io;
use std::path::Path;
use std::time::Duration;

use nix::unistd::{AccessFlags, access, geteuid};
use sjoule_node::config::{Settings, files};
use sjoule_node::os;
use sjoule_node::text::Unusable;

use crate::findings::Findings;

const TIMEOUT: Duration = Duration::from_secs(5);

pub fn check(settings: &Settings, findings: &mut Findings) {
    let mut check_folder = |name, key, effect, path: &Path, examine: fn(&Path) -> io::Result<()>| {
        let owned = path.to_owned();
        let stalled =
            || Unusable::new("its file system does not answer", "repair that, or name another folder");
        let outcome = os::within(TIMEOUT, move || examine(&owned));
        let Err(error) = outcome.unwrap_or_else(|| Err(io::Error::other(stalled()))) else { return };
        let setting = format!("{key}={}", path.display());
        if error.kind() == io::ErrorKind::PermissionDenied && !geteuid().is_root() {
            return findings.unreadable(format_args!("cannot check {setting}"), &error);
        }
        let why = Unusable::of(&error, "create or mount the folder, and let root write to it from this node");
        findings.error(
            name,
            format_args!("{setting} cannot be used, so {effect}: {}", why.cause),
            why.remedy,
        );
    };
    check_folder("state-dir", "EnergyStateDir", "slurmd keeps no state", &settings.state_dir, can_hold_state);
    if let Some(path) = &settings.record_dir {
        check_folder("record-dir", "EnergyRecordDir", "no record is written", path, is_writable_folder);
    }
}

/// slurmd creates the folders that are missing.
fn can_hold_state(path: &Path) -> io::Result<()> {
    let existing = path.ancestors().find(|folder| folder.symlink_metadata().is_ok()).unwrap_or(path);
    is_writable_folder(&files::resolve_trusted(existing)?)
}

fn is_writable_folder(path: &Path) -> io::Result<()> {
    if !path.metadata()?.is_dir() {
        return Err(io::ErrorKind::NotADirectory.into());
    }
    // slurmd writes as root, so another user's rights do not matter.
    if geteuid().is_root() { Ok(access(path, AccessFlags::W_OK)?) } else { Ok(()) }
}
