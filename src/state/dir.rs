//! One slurmd's state folder: what is in it, and how each file is read and written.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{Flock, FlockArg, OFlag};

use super::format::{self, BootId, Damage, Stored};
use crate::energy::{Ledger, Moment, StepId, StepInfo};

/// Everything, to the microjoule. Root only.
pub const LEDGER: &str = "ledger";
/// The figures in whole joules, for anyone.
pub const SUMMARY: &str = "summary";
/// Locked by whoever may write the ledger.
pub const LOCK: &str = "lock";
/// A file for each running step, which that step holds locked.
pub const MARKS: &str = "steps";
pub const STEPS_SOCKET: &str = "steps.sock";
pub const REFRESH_SOCKET: &str = "refresh.sock";

/// Far more than the ledger of the largest node.
const LARGEST_FILE: u64 = 16 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StateDir(PathBuf);

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Damaged(#[from] Damage),
}

impl StateDir {
    pub fn new(path: PathBuf) -> Self {
        Self(path)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub fn open_for_reading(&self, name: &str) -> io::Result<File> {
        options().read(true).open(self.file(name))
    }

    pub fn load<T: Stored>(&self, name: &str) -> Result<(T, BootId), LoadError> {
        load(&options().read(true).open(self.file(name))?)
    }

    /// The ledger, if it is whole and of this boot.
    pub fn current_ledger(&self) -> Option<Ledger> {
        self.load(LEDGER).ok().filter(|(_, boot)| *boot == format::boot_id()).map(|(ledger, _)| ledger)
    }

    /// Opens `name` for writing in place. Whatever has its name and is not a plain file is replaced.
    pub fn writable(&self, name: &str, mode: u32) -> io::Result<File> {
        let path = self.file(name);
        if path.symlink_metadata().is_ok_and(|found| !found.is_file() || found.nlink() > 1) {
            remove(&path)?;
        }
        let file = options().write(true).create(true).mode(mode).open(path)?;
        file.set_permissions(Permissions::from_mode(mode))?;
        Ok(file)
    }

    /// The right to write the ledger; `None` if another process has it. It is a `flock`, so it passes to
    /// a forked child until that execs: whoever wants it keeps trying.
    pub fn try_lock(&self) -> io::Result<Option<Flock<File>>> {
        try_lock(options().read(true).open(self.file(LOCK))?, FlockArg::LockExclusiveNonblock)
    }

    fn mark_path(&self, id: StepId) -> PathBuf {
        self.file(MARKS).join(format!("{}-{}", id.pid, id.began.since(Moment::BOOT).as_micros()))
    }

    /// Leaves a mark by which a new slurmd finds the step, even without a ledger.
    pub fn leave_mark(&self, info: &StepInfo) -> io::Result<StepFile> {
        let path = self.mark_path(info.id);
        let file = options().write(true).create(true).mode(0o600).open(&path)?;
        let file = try_lock(file, FlockArg::LockExclusiveNonblock)?.ok_or(io::ErrorKind::WouldBlock)?;
        let mark = StepFile { path, file };
        mark.update(info);
        Ok(mark)
    }

    pub fn is_running(&self, id: StepId) -> bool {
        held(&self.mark_path(id)).is_some()
    }

    pub fn remove_mark(&self, id: StepId) {
        let _ = fs::remove_file(self.mark_path(id));
    }

    /// The claims of the steps that are running. The marks of the others are removed.
    pub fn running_steps(&self) -> Vec<StepInfo> {
        let marks = fs::read_dir(self.file(MARKS)).into_iter().flatten().flatten().map(|entry| entry.path());
        let claims = marks.filter_map(|path| match held(&path) {
            Some(file) => load(&file).ok().map(|(info, _)| info),
            None => remove(&path).ok().and(None),
        });
        claims.collect()
    }
}

pub struct StepFile {
    path: PathBuf,
    file: Flock<File>,
}

impl StepFile {
    pub fn is_removed(&self) -> bool {
        self.file.metadata().is_ok_and(|file| file.nlink() == 0)
    }

    /// On a full file system the mark stays empty, and its lock still shows that the step runs.
    pub fn update(&self, info: &StepInfo) {
        let _ = self.file.write_all_at(&format::encode(info, format::boot_id()), 0);
    }
}

impl Drop for StepFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// No link is followed, and no pipe can block the caller.
fn options() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.custom_flags((OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK).bits());
    options
}

/// Reads with `pread` and no lock, so it may meet a write halfway and must then look again. The file is
/// never mapped: if it were truncated, that would kill the reader with SIGBUS.
fn load<T: Stored>(file: &File) -> Result<(T, BootId), LoadError> {
    let read = || {
        let mut bytes = vec![0; file.metadata()?.len().min(LARGEST_FILE) as usize];
        let length = file.read_at(&mut bytes, 0)?;
        Ok(format::decode(&bytes[..length])?)
    };
    (0..3).fold(read(), |result, _| match result {
        Err(LoadError::Damaged(Damage::Checksum | Damage::Short)) => {
            std::thread::yield_now();
            read()
        }
        settled => settled,
    })
}

fn try_lock(file: File, kind: FlockArg) -> io::Result<Option<Flock<File>>> {
    match Flock::lock(file, kind) {
        Ok(lock) => Ok(Some(lock)),
        Err((_, Errno::EWOULDBLOCK)) => Ok(None),
        Err((_, errno)) => Err(errno.into()),
    }
}

/// The file at `path`, if some process holds it locked.
fn held(path: &Path) -> Option<File> {
    match Flock::lock(options().read(true).open(path).ok()?, FlockArg::LockSharedNonblock) {
        Err((file, Errno::EWOULDBLOCK)) => Some(file),
        _ => None,
    }
}

/// Removes whatever is at `path`, if anything is.
pub fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}
