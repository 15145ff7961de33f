//! A `flock` on a file.

use std::fs::File;
use std::io;
use std::ops::Deref;
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use nix::fcntl::FlockArg;

/// A file that is locked until this is dropped. nix's own `Flock` panics if the unlocking fails.
pub struct Lock(File);

#[allow(deprecated, reason = "`File::try_lock` needs Rust 1.89")]
fn flock(file: &File, operation: FlockArg) -> nix::Result<()> {
    nix::fcntl::flock(file.as_raw_fd(), operation)
}

impl Lock {
    /// `None` if another process has the lock.
    pub fn try_new(file: File) -> io::Result<Option<Self>> {
        match flock(&file, FlockArg::LockExclusiveNonblock) {
            Ok(()) => Ok(Some(Self(file))),
            Err(Errno::EWOULDBLOCK) => Ok(None),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Whether another process has locked `file`.
    pub fn is_held(file: &File) -> bool {
        flock(file, FlockArg::LockSharedNonblock).and_then(|()| flock(file, FlockArg::Unlock))
            == Err(Errno::EWOULDBLOCK)
    }
}

impl Deref for Lock {
    type Target = File;

    fn deref(&self) -> &File {
        &self.0
    }
}

/// Closing the file would not be enough while a forked child has a copy of the descriptor.
impl Drop for Lock {
    fn drop(&mut self) {
        let _ = flock(&self.0, FlockArg::Unlock);
    }
}
