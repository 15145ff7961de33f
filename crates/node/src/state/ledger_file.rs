//! Finds the ledger to go on with, of those that samplers and steps have left in the state folder.

use sjoule_energy::Ledger;

use super::dir::{DIRECT_LEDGER, LEDGER, LoadError, OpenDir};
use super::envelope::{self, Decoded};
use super::format1;

/// The last sampler's ledger, or the steps' if they have carried it further.
pub fn load(dir: &OpenDir) -> Result<Decoded<Ledger>, LoadError> {
    let is_current = |ledger: &Decoded<Ledger>| ledger.boot == envelope::boot_id();
    let own = dir.load(LEDGER, envelope::decode::<Ledger>);
    // Only a sampler of the first release writes that summary, and every later one removes it.
    let first_release_was_last =
        dir.stat(format1::SUMMARY).is_some() || dir.stat(LEDGER).is_none_or(|file| file.st_size == 0);
    let published = match first_release_was_last.then(|| dir.load(format1::LEDGER, format1::decode_ledger)) {
        Some(Ok(migrated)) if is_current(&migrated) || own.is_err() => Ok(migrated),
        _ => own,
    };
    let direct = dir.load(DIRECT_LEDGER, envelope::decode::<Ledger>).ok().filter(is_current);
    match (published, direct) {
        (Ok(published), Some(direct))
            if is_current(&published) && published.value.last_reading() >= direct.value.last_reading() =>
        {
            Ok(published)
        }
        (Err(error), _) if dir.stat(LEDGER).is_some_and(|file| file.st_size > 0) => Err(error),
        (published, direct) => direct.map_or(published, Ok),
    }
}

/// The ledger, if it is whole and of this boot.
pub fn current(dir: &OpenDir) -> Option<Decoded<Ledger>> {
    load(dir).ok().filter(|ledger| ledger.boot == envelope::boot_id())
}
