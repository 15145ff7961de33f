//! The file of the saved limits. It is apart from the ledger, which may be discarded.

use std::io;
use std::path::Path;

use sjoule_energy::limits::StoredLimits;

use crate::state::dir::{LIMITS, LoadError, OpenDir};
use crate::state::envelope::{self, Decoded, Stored};

/// Where a file is kept that this release could not fully read.
pub const SET_ASIDE: &str = "limits.unread";
pub const UNREAD_REMEDY: &str =
    "compare the limits that `sjoule gpus --verbose` shows with the site's own, and then remove that file";

pub fn unread(file: &Path) -> String {
    format!("{} could not be read, so a GPU may have kept a job's power limit", file.display())
}

impl Stored for StoredLimits {
    const KIND: u8 = b'G';
}

/// What the file holds, and whether that was all of it. A reboot resets the GPUs, so an earlier boot's holds nothing.
pub fn load(dir: &OpenDir) -> Result<(StoredLimits, bool), LoadError> {
    match dir.load(LIMITS, envelope::decode) {
        Ok(Decoded { value, boot, is_complete }) if boot == envelope::boot_id() => Ok((value, is_complete)),
        Err(error) if dir.stat(LIMITS).is_some() => Err(error),
        _ => Ok((StoredLimits::default(), true)),
    }
}

/// The same, for the holder of the folder's lock. A file that it could not fully read is kept under another name.
pub fn inherit(dir: &OpenDir) -> StoredLimits {
    let (path, kept) = (dir.path_of(LIMITS), dir.path_of(SET_ASIDE));
    match load(dir) {
        Ok((stored, true)) => stored,
        Ok((stored, false)) => {
            log::warn!(
                "a later release of sjoule wrote {}; keeping it as {}",
                path.display(),
                kept.display()
            );
            let _ = dir.remove(SET_ASIDE).and_then(|()| std::fs::hard_link(path, kept));
            stored
        }
        Err(error) => {
            log::error!("{}: {error}; {UNREAD_REMEDY}", unread(&kept));
            let _ = dir.remove(SET_ASIDE).and_then(|()| dir.rename(LIMITS, SET_ASIDE));
            StoredLimits::default()
        }
    }
}

/// Returns once it is on the disk. It changes nothing if the file holds this already.
pub fn save(dir: &OpenDir, stored: &StoredLimits) -> io::Result<()> {
    if *stored == StoredLimits::default() {
        return dir.remove(LIMITS);
    }
    dir.replace(LIMITS, &envelope::encode(stored, envelope::boot_id()))
}

#[cfg(test)]
mod tests {
    use sjoule_energy::GpuDevice;
    use sjoule_energy::limits::Saved;

    use super::*;
    use crate::state::StateDir;
    use crate::testing::tempdir;

    #[test]
    fn an_earlier_boots_file_holds_nothing_and_one_that_is_not_fully_read_is_kept() {
        let root = tempdir();
        let dir = StateDir::new(root.path().join("n1")).create().unwrap();
        let stored =
            StoredLimits { saved: [(GpuDevice(3), Saved::default())].into(), ..StoredLimits::default() };
        let whole = envelope::encode(&stored, envelope::boot_id());
        // Its map has one field more, with the tag 23.
        let later = [&[whole[32] + 1], &whole[33..], &[23, 0]].concat();
        let later = envelope::seal(StoredLimits::KIND, 2, envelope::boot_id(), &later);
        let (nothing, before_reboot) = (StoredLimits::default(), envelope::encode(&stored, [7; 16]));
        for (bytes, inherited, is_kept) in [
            (&whole[..], &stored, false),
            (&before_reboot, &nothing, false),
            (&later, &stored, true),
            (&whole[..40], &nothing, true),
        ] {
            dir.replace(LIMITS, bytes).unwrap();
            assert_eq!(inherit(&dir), *inherited);
            save(&dir, &nothing).unwrap();
            assert_eq!(std::fs::read(dir.path_of(SET_ASIDE)).ok(), is_kept.then(|| bytes.to_vec()));
        }
    }
}
