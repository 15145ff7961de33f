//! The file that each running step holds locked. A new slurmd finds the step by it, even without a ledger.
//!
//! Where the state folder is on a disk, a step has one only once it has found no sampler. The step leaves it behind
//! when it ends, with its last figure, and the sampler removes it.

use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};

use sjoule_energy::{Moment, StepId, StepInfo};

use super::dir::{self, OpenDir, STEPS};
use super::{Lock, envelope, format1};

pub struct StepFile(Lock);

/// What a step's file says.
pub struct Found {
    pub info: Option<StepInfo>,
    pub is_running: bool,
    /// Whether the step runs the first release.
    pub is_format1: bool,
}

pub fn name(id: StepId) -> String {
    format!("{}-{}", id.pid, id.began.since(Moment::BOOT).as_micros())
}

impl StepFile {
    pub fn create(dir: &OpenDir, info: &StepInfo) -> io::Result<Self> {
        let file = dir.child(STEPS)?.writable(&name(info.id), 0o600)?;
        let file = Self(Lock::try_new(file)?.ok_or(io::ErrorKind::WouldBlock)?);
        file.update(info);
        Ok(file)
    }

    pub fn is_removed(&self) -> bool {
        self.0.metadata().is_ok_and(|file| file.nlink() == 0)
    }

    /// On a full file system the file stays empty, and its lock still shows that the step runs.
    pub fn update(&self, info: &StepInfo) {
        let _ = self.0.write_all_at(&envelope::encode(info, envelope::boot_id()), 0);
    }
}

/// Reads the file `name` of the folder `steps`.
pub fn read(steps: &OpenDir, name: &str) -> Option<Found> {
    let file = steps.open_for_reading(name).ok()?;
    let is_running = Lock::is_held(&file);
    let old = dir::load(&file, format1::decode_step_info).ok();
    let is_format1 = old.is_some();
    let info = old.or_else(|| dir::load(&file, envelope::decode).ok());
    Some(Found {
        info: info.filter(|info| info.boot == envelope::boot_id()).map(|info| info.value),
        is_running,
        is_format1,
    })
}
