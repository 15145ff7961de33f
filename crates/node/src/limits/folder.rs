//! Finds a slurmd's state folder without its settings. A prolog has none, and they may have changed since a limit was set.
//!
//! Where the folder is not the default one, a file beside the default one names it.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use sjoule_energy::limits::StoredLimits;

use super::file;
use crate::config::DEFAULT_STATE_DIR;
use crate::state::StateDir;
use crate::state::dir::{LIMITS, LOCK, OpenDir};
use crate::sysfs;

const SUFFIX: &str = ".folder";
/// On a reconfigure, the old slurmd holds its folder until the new one is up.
const TRIES: u32 = 100;
const BETWEEN_TRIES: Duration = Duration::from_millis(20);

fn default(root: &Path, node: &str) -> StateDir {
    StateDir::new(root.join(DEFAULT_STATE_DIR.trim_start_matches('/')).join(node))
}

/// The folder that the slurmd of this name last used for limits.
pub fn of_node(root: &Path, node: &str) -> StateDir {
    let (default, mut path) = (default(root, node), Vec::new());
    let file = default.parent().and_then(|dir| dir.open_for_reading(&[node, SUFFIX].concat()));
    match file.and_then(|file| file.take(4096).read_to_end(&mut path)) {
        Ok(1..) => StateDir::new(OsStr::from_bytes(&path).into()),
        _ => default,
    }
}

/// Those of all slurmds that have run on this host.
pub fn all(root: &Path) -> impl Iterator<Item = StateDir> {
    let names = sysfs::names(default(root, "").path());
    names.into_iter().map(|name| of_node(root, name.strip_suffix(SUFFIX).unwrap_or(&name)))
}

/// Lets [`of_node`] find `own`.
pub fn announce(root: &Path, own: &StateDir) -> io::Result<()> {
    let (node, default) = (own.name()?, default(root, own.name()?));
    match [node, SUFFIX].concat() {
        _ if of_node(root, node) == *own => Ok(()),
        name if default == *own => default.parent()?.remove(&name),
        name => default.create_parent()?.replace(&name, own.path().as_os_str().as_bytes()),
    }
}

/// Moves the saved limits of this slurmd's former folder, if `EnergyStateDir` has changed, into `stored` and `dir`.
pub fn take_over(root: &Path, own: &StateDir, dir: &OpenDir, stored: &mut StoredLimits) -> io::Result<()> {
    let Ok(former) = of_node(root, own.name()?).open() else { return Ok(()) };
    if former.stat(LIMITS).is_none() || former.path_of("") == dir.path_of("") {
        return Ok(());
    }
    let mut tries = (0..TRIES).map(|count| {
        std::thread::sleep(BETWEEN_TRIES * count.min(1));
        former.try_lock(LOCK)
    });
    let _lock =
        tries.find_map(Result::transpose).ok_or_else(|| io::Error::other("another slurmd holds it"))??;
    let StoredLimits { saved, knows_gpus, .. } = file::inherit(&former);
    stored.saved.extend(saved);
    stored.knows_gpus |= knows_gpus;
    file::save(dir, stored)?;
    former.remove(LIMITS)
}

#[cfg(test)]
mod tests {
    use sjoule_energy::GpuDevice;
    use sjoule_energy::limits::Saved;

    use super::*;
    use crate::testing::tempdir;

    #[test]
    fn the_saved_limits_follow_each_change_of_the_state_folder() {
        let root = tempdir();
        let (root, usual) = (root.path(), default(root.path(), "n1"));
        let saved = [(GpuDevice(3), Saved::default())].into();
        let saved = StoredLimits { saved, knows_gpus: true, ..StoredLimits::default() };
        file::save(&usual.create().unwrap(), &saved).unwrap();
        for own in ["a/n1", "b/n1", "run/sjoule/n1"].map(|path| StateDir::new(root.join(path))) {
            let (former, dir, mut stored) =
                (of_node(root, "n1"), own.create().unwrap(), StoredLimits::default());
            take_over(root, &own, &dir, &mut stored).unwrap();
            announce(root, &own).unwrap();
            assert_eq!([&stored, &file::inherit(&dir)], [&saved; 2]);
            assert!(former.open().unwrap().stat(LIMITS).is_none() && all(root).all(|found| found == own));
        }
    }
}
