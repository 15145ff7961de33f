//! Checks of `EnergyStateDir` and `EnergyRecordDir`.

use std::io;
use std::path::Path;
use std::time::Duration;

use nix::unistd::{AccessFlags, access, geteuid};

use super::finding::Findings;
use crate::config::{Settings, files};
use crate::os;
use crate::text::Unusable;

const TIMEOUT: Duration = Duration::from_secs(5);

pub fn check(settings: &Settings, findings: &mut Findings) {
    let mut check_folder = |name, key, path: &Path, effect, examine: fn(&Path) -> io::Result<()>| {
        let owned = path.to_owned();
        let stalled =
            || Unusable::new("its file system does not answer", "repair that, or name another folder");
        let outcome =
            os::within(TIMEOUT, move || examine(&owned)).unwrap_or_else(|| Err(io::Error::other(stalled())));
        let Err(error) = outcome else { return };
        if error.kind() == io::ErrorKind::PermissionDenied && !geteuid().is_root() {
            return findings.unreadable(format_args!("cannot check {key}={}", path.display()), &error);
        }
        let why = Unusable::of(&error, "create or mount the folder, and let root write to it from this node");
        findings.error(
            name,
            format_args!("{key}={} cannot be used, so {effect}: {}", path.display(), why.cause),
            why.remedy,
        );
    };
    check_folder(
        "state-dir",
        "EnergyStateDir",
        &settings.state_dir,
        "slurmd keeps no state",
        examine_state_dir,
    );
    if let Some(path) = &settings.record_dir {
        check_folder("record-dir", "EnergyRecordDir", path, "no record is written", is_writable_folder);
    }
}

/// slurmd creates the folders that are missing.
fn examine_state_dir(path: &Path) -> io::Result<()> {
    let existing = path.ancestors().find(|folder| folder.symlink_metadata().is_ok()).unwrap_or(path);
    is_writable_folder(&files::resolve_trusted(existing)?)
}

fn is_writable_folder(path: &Path) -> io::Result<()> {
    if !path.metadata()?.is_dir() {
        return Err(io::ErrorKind::NotADirectory.into());
    }
    // It is slurmd that writes, as root.
    if geteuid().is_root() { Ok(access(path, AccessFlags::W_OK)?) } else { Ok(()) }
}
