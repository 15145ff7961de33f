//! One slurmd's state folder: what is in it, and how it is opened so that no other user can interfere.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{self, AtFlags, OFlag};
use nix::sys::stat::{self, FileStat, Mode, SFlag};
use nix::sys::statfs;
use nix::unistd::{self, UnlinkatFlags};

use super::Lock;
use super::envelope::Damage;
use crate::config::files::{is_trusted_user, resolve_trusted};

/// Everything, to the microjoule. Root only.
pub const LEDGER: &str = "ledger2";
/// The figures in whole joules, for anyone.
pub const SUMMARY: &str = "summary2";
/// Locked by the running sampler.
pub const LOCK: &str = "lock";
/// The ledger as steps carry it on while no sampler runs, and the lock under which they take turns.
pub const DIRECT_LEDGER: &str = "direct2";
pub const DIRECT_LOCK: &str = "direct.lock";
/// Locked by the one step that reads the meters periodically while no sampler runs.
pub const PERIODIC_LOCK: &str = "periodic.lock";
/// The GPUs of each job, and the power limits that are to be put back.
pub const LIMITS: &str = "limits";
/// A folder with a file for each running step.
pub const STEPS: &str = "steps";
pub const STEPS_SOCKET: &str = "steps2.sock";
pub const REFRESH_SOCKET: &str = "refresh.sock";
pub const MARKS_SOCKET: &str = "marks.sock";

/// Far more than the ledger of the largest node.
const LARGEST_FILE: u64 = 64 << 20;
/// No link is followed, and no pipe can block the caller.
const FLAGS: OFlag = OFlag::O_NOFOLLOW.union(OFlag::O_NONBLOCK).union(OFlag::O_CLOEXEC);

/// The folder's path. Nothing is checked or touched until it is opened.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StateDir(PathBuf);

/// A folder that only root can have made or written to, held by its descriptor.
pub struct OpenDir {
    path: PathBuf,
    folder: File,
}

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

    pub fn open(&self) -> io::Result<OpenDir> {
        self.parent()?.child(self.name()?)
    }

    /// Makes the folder and those above it where they are missing, and opens it.
    pub fn create(&self) -> io::Result<OpenDir> {
        self.create_parent()?.create_child(self.name()?, 0o755)
    }

    pub fn create_parent(&self) -> io::Result<OpenDir> {
        let missing: Vec<_> = self.0.ancestors().skip(1).take_while(|folder| !folder.exists()).collect();
        for folder in missing.into_iter().rev() {
            resolve_trusted(folder.parent().unwrap_or(folder))?;
            match DirBuilder::new().mode(0o755).create(folder) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                made => made.and_then(|()| fs::set_permissions(folder, Permissions::from_mode(0o755)))?,
            }
        }
        self.parent()
    }

    pub fn open_for_reading(&self, name: &str) -> io::Result<File> {
        self.open()?.open_for_reading(name)
    }

    pub fn writable(&self, name: &str, mode: u32) -> io::Result<File> {
        self.open()?.writable(name, mode)
    }

    pub fn parent(&self) -> io::Result<OpenDir> {
        let path = resolve_trusted(self.0.parent().unwrap_or(&self.0))?;
        let folder = File::options()
            .read(true)
            .custom_flags((OFlag::O_PATH | OFlag::O_DIRECTORY).bits())
            .open(&path)?;
        Ok(OpenDir { path, folder })
    }

    pub fn name(&self) -> io::Result<&str> {
        self.0.file_name().and_then(|name| name.to_str()).ok_or_else(|| io::ErrorKind::InvalidInput.into())
    }
}

impl OpenDir {
    /// For calls that cannot take a folder's descriptor, such as binding a socket. No other user can change this path.
    pub fn path_of(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// Opens the folder `name` within this one.
    pub fn child(&self, name: &str) -> io::Result<Self> {
        let child = Self { path: self.path_of(name), folder: self.open_at(name, OFlag::O_DIRECTORY, 0)? };
        if child.folder.metadata()?.mode() & 0o022 != 0 {
            return Err(io::Error::other(format!(
                "other users than root may write to {}",
                child.path.display()
            )));
        }
        Ok(child)
    }

    /// Makes sure that `name` is a folder with this mode, whatever the umask, and opens it.
    pub fn create_child(&self, name: &str, mode: u32) -> io::Result<Self> {
        if self.stat(name).is_some_and(|found| !is_kind(&found, SFlag::S_IFDIR)) {
            self.remove(name)?;
        }
        match stat::mkdirat(&self.folder, name, Mode::from_bits_truncate(mode)) {
            Ok(()) | Err(Errno::EEXIST) => set_mode(&self.open_at(name, OFlag::O_DIRECTORY, 0)?, mode)?,
            Err(errno) => return Err(errno.into()),
        }
        self.child(name)
    }

    pub fn open_for_reading(&self, name: &str) -> io::Result<File> {
        self.open_at(name, OFlag::O_RDONLY, 0)
    }

    /// Opens `name` for writing in place. Anything of that name that is not a plain file of ours is replaced.
    pub fn writable(&self, name: &str, mode: u32) -> io::Result<File> {
        let is_ours = |found: FileStat| {
            is_kind(&found, SFlag::S_IFREG) && found.st_nlink == 1 && is_trusted_user(found.st_uid)
        };
        if self.stat(name).is_some_and(|found| !is_ours(found)) {
            self.remove(name)?;
        }
        let file = self.open_at(name, OFlag::O_WRONLY | OFlag::O_CREAT, mode)?;
        set_mode(&file, mode)?;
        Ok(file)
    }

    /// Gives the file `name`, which anyone may read, these bytes. It has either all of them or its old ones, also
    /// after a crash, and they are on the disk when this returns.
    pub fn replace(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let is_same = self.load(name, |old| Ok(old == bytes)).unwrap_or(false);
        if !is_same {
            let new = format!("{name}.new");
            self.remove(&new)?;
            let file = self.writable(&new, 0o644)?;
            file.write_all_at(bytes, 0).and_then(|()| file.sync_all())?;
            self.rename(&new, name)?;
        }
        self.open_at(".", OFlag::O_DIRECTORY, 0)?.sync_all()
    }

    /// Reads and decodes a file.
    pub fn load<T>(&self, name: &str, decode: impl Fn(&[u8]) -> Result<T, Damage>) -> Result<T, LoadError> {
        load(&self.open_for_reading(name)?, decode)
    }

    /// Locks the file `name`; `None` if another process has it. A forked child holds the lock too until it execs, so
    /// callers try again.
    pub fn try_lock(&self, name: &str) -> io::Result<Option<Lock>> {
        if self.stat(name).is_none_or(|found| {
            found.st_mode & 0o077 != 0 || !is_kind(&found, SFlag::S_IFREG) || !is_trusted_user(found.st_uid)
        }) {
            self.writable(name, 0o600)?;
        }
        Lock::try_new(self.open_for_reading(name)?)
    }

    /// Whether the folder is in memory, where no write can stall.
    pub fn is_in_memory(&self) -> bool {
        statfs::fstatfs(&self.folder).is_ok_and(|found| found.filesystem_type() == statfs::TMPFS_MAGIC)
    }

    pub fn stat(&self, name: &str) -> Option<FileStat> {
        stat::fstatat(&self.folder, name, AtFlags::AT_SYMLINK_NOFOLLOW).ok()
    }

    pub fn names(&self) -> impl Iterator<Item = String> + use<> {
        self.path
            .read_dir()
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|entry| entry.file_name().into_string().ok())
    }

    pub fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        Ok(fcntl::renameat(&self.folder, from, &self.folder, to)?)
    }

    /// Removes whatever has this name, if anything has.
    pub fn remove(&self, name: &str) -> io::Result<()> {
        match unistd::unlinkat(&self.folder, name, UnlinkatFlags::NoRemoveDir) {
            Ok(()) | Err(Errno::ENOENT) => Ok(()),
            Err(Errno::EISDIR) => fs::remove_dir_all(self.path_of(name)),
            Err(errno) => Err(errno.into()),
        }
    }

    fn open_at(&self, name: &str, flags: OFlag, mode: u32) -> io::Result<File> {
        let file = File::from(fcntl::openat(
            self.folder.as_fd(),
            name,
            flags | FLAGS,
            Mode::from_bits_truncate(mode),
        )?);
        match file.metadata()?.uid() {
            uid if is_trusted_user(uid) => Ok(file),
            uid => Err(io::Error::other(format!(
                "{} belongs to user {uid}, not to root",
                self.path_of(name).display()
            ))),
        }
    }
}

fn is_kind(found: &FileStat, kind: SFlag) -> bool {
    found.st_mode & SFlag::S_IFMT.bits() == kind.bits()
}

fn set_mode(file: &File, mode: u32) -> io::Result<()> {
    if file.metadata()?.mode() & 0o7777 == mode {
        Ok(())
    } else {
        file.set_permissions(Permissions::from_mode(mode))
    }
}

/// Reads with `pread` and no lock, so it may meet a write halfway and must then look again. The file is
/// never mapped: if it were truncated, that would kill the reader with SIGBUS.
pub fn load<T>(file: &File, decode: impl Fn(&[u8]) -> Result<T, Damage>) -> Result<T, LoadError> {
    let read = || {
        let mut bytes = vec![0; file.metadata()?.len().min(LARGEST_FILE) as usize];
        let length = file.read_at(&mut bytes, 0)?;
        Ok(decode(&bytes[..length])?)
    };
    (0..3).fold(read(), |result, _| match result {
        Err(LoadError::Damaged(Damage::Checksum | Damage::Short)) => {
            std::thread::yield_now();
            read()
        }
        settled => settled,
    })
}
