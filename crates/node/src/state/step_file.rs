//! The file that each running step holds locked. A new slurmd finds the step by it, even without a ledger.
//!
//! Where the state folder is on a disk, a step has one only once it has found no sampler. The step leaves it behind
//! when it ends, with its last figure, and the sampler removes it.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};

use nix::errno::Errno;
use nix::fcntl::{Flock, FlockArg};

use super::dir::{self, OpenDir, STEPS};
use super::{envelope, format1};
use crate::energy::{Moment, StepId, StepInfo};

pub struct StepFile(Flock<File>);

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
        let file = Self(Flock::lock(file, FlockArg::LockExclusiveNonblock).map_err(|(_, errno)| errno)?);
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
    let (file, is_running) =
        match Flock::lock(steps.open_for_reading(name).ok()?, FlockArg::LockSharedNonblock) {
            Ok(lock) => (lock.unlock().ok()?, false),
            Err((file, errno)) => (file, errno == Errno::EWOULDBLOCK),
        };
    let old = dir::load(&file, format1::decode_step_info).ok();
    let is_format1 = old.is_some();
    let info = old.or_else(|| dir::load(&file, envelope::decode).ok());
    Some(Found {
        info: info.filter(|info| info.boot == envelope::boot_id()).map(|info| info.value),
        is_running,
        is_format1,
    })
}
