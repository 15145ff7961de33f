//! The sampler's hold on its state folder: the lock, the published files and the sockets.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::path::Path;

use nix::fcntl::Flock;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use nix::sys::socket::{self, Backlog, UnixAddr};

use crate::energy::{Ledger, Moment, Rules};
use crate::state::dir::{
    self, LEDGER, LOCK, LoadError, MARKS, REFRESH_SOCKET, STEPS_SOCKET, SUMMARY, StateDir,
};
use crate::state::{format, protocol};

const ENTRIES: [&str; 6] = [LOCK, LEDGER, SUMMARY, MARKS, STEPS_SOCKET, REFRESH_SOCKET];

pub struct StateFiles {
    folder: StateDir,
    ledger: File,
    summary: File,
    /// Root only, so no user can queue up in front of a step.
    pub steps: UnixListener,
    /// Anyone's, until it is taken to be served. Datagrams that are not read cost nothing.
    pub refresh: Option<UnixDatagram>,
    /// Tells of damage at once, so that an idle node needs no timer to notice it.
    pub changes: Option<Inotify>,
    inodes: [Option<u64>; ENTRIES.len()],
    /// Last, so that it is released after the sockets are closed.
    _lock: Flock<File>,
}

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("another process holds its lock")]
    Taken,
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl StateFiles {
    pub fn open(folder: &StateDir) -> Result<Self, Refusal> {
        make_folder(folder.path(), 0o755)?;
        folder.writable(LOCK, 0o600)?;
        let lock = folder.try_lock()?.ok_or(Refusal::Taken)?;
        make_folder(&folder.file(MARKS), 0o700)?;
        let (ledger, summary) = (folder.writable(LEDGER, 0o600)?, folder.writable(SUMMARY, 0o644)?);

        let steps = bind(&folder.file(STEPS_SOCKET), protocol::socket()?, 0o600)?;
        socket::listen(&steps, Backlog::MAXCONN).map_err(io::Error::from)?;
        let refresh =
            UnixDatagram::from(bind(&folder.file(REFRESH_SOCKET), UnixDatagram::unbound()?.into(), 0o666)?);

        let damage = AddWatchFlags::IN_DELETE
            | AddWatchFlags::IN_MOVE
            | AddWatchFlags::IN_MOVE_SELF
            | AddWatchFlags::IN_CLOSE_WRITE;
        let changes = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK).ok();
        let changes = changes.filter(|changes| changes.add_watch(folder.path(), damage).is_ok());
        let (folder, inodes) = (folder.clone(), inodes(folder));
        Ok(Self {
            folder,
            ledger,
            summary,
            steps: steps.into(),
            refresh: Some(refresh),
            changes,
            inodes,
            _lock: lock,
        })
    }

    /// The ledger to go on with: the one that the last slurmd left, if it can be used.
    pub fn inherit(&self, rules: Rules, now: Moment) -> Ledger {
        match self.folder.load::<Ledger>(LEDGER) {
            Ok((ledger, boot)) if boot == format::boot_id() => ledger.resume(rules, now),
            Ok((ledger, _)) => ledger.after_reboot(rules),
            Err(error) => {
                let is_new = self.ledger.metadata().is_ok_and(|file| file.len() == 0)
                    && self.folder.running_steps().is_empty();
                if !is_new {
                    self.report_damage(
                        &error,
                        "running steps go on from what they were last told, and estimate the rest",
                    );
                }
                Ledger::new(rules)
            }
        }
    }

    /// Whether the folder still holds the files that were opened. Wrong content is reported, and left
    /// for the next publication to replace.
    pub fn is_intact(&self) -> bool {
        let intact = inodes(&self.folder) == self.inodes;
        match self.folder.load::<Ledger>(LEDGER) {
            _ if !intact => {
                log::warn!("files in {} were removed; making them anew", self.folder.path().display())
            }
            Err(error) => self.report_damage(&error, "nothing is lost"),
            Ok(_) => {}
        }
        intact
    }

    fn report_damage(&self, error: &LoadError, effect: &str) {
        log::error!("{} is damaged: {error}; replacing it; {effect}", self.folder.file(LEDGER).display());
    }

    /// Writes in place, with one call each. Readers take no lock: the checksum tells them of a torn read.
    pub fn publish(&self, ledger: &[u8], summary: &[u8]) -> io::Result<()> {
        self.ledger.write_all_at(ledger, 0).and(self.summary.write_all_at(summary, 0))
    }
}

fn inodes(folder: &StateDir) -> [Option<u64>; ENTRIES.len()] {
    ENTRIES.map(|name| folder.file(name).symlink_metadata().ok().map(|found| found.ino()))
}

/// Makes a folder that only we can write to, whatever the umask.
fn make_folder(path: &Path, mode: u32) -> io::Result<()> {
    if let Some(parent) = path.parent().filter(|parent| !parent.exists()) {
        make_folder(parent, 0o755)?;
    }
    if path.symlink_metadata().is_ok_and(|found| !found.is_dir()) {
        dir::remove(path)?;
    }
    DirBuilder::new().recursive(true).mode(mode).create(path)?;
    let found = path.symlink_metadata()?;
    if !found.is_dir() || found.uid() != nix::unistd::geteuid().as_raw() {
        return Err(io::Error::other(format!("{} belongs to another user", path.display())));
    }
    if found.mode() & 0o777 == mode {
        Ok(())
    } else {
        fs::set_permissions(path, Permissions::from_mode(mode))
    }
}

fn bind(path: &Path, socket: OwnedFd, mode: u32) -> io::Result<OwnedFd> {
    dir::remove(path)?;
    socket::bind(socket.as_raw_fd(), &UnixAddr::new(path)?)?;
    fs::set_permissions(path, Permissions::from_mode(mode))?;
    Ok(socket)
}
