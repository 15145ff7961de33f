//! The files and sockets that a running sampler holds in its state folder.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::os::unix::net::UnixDatagram;

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use nix::sys::socket::{self, Backlog, SockFlag, UnixAddr};
use sjoule_energy::{Ledger, Moment, Rules};

use super::public::PublicSockets;
use crate::state::dir::{
    DIRECT_LEDGER, LEDGER, LOCK, LoadError, MARKS_SOCKET, OpenDir, REFRESH_SOCKET, STEPS, STEPS_SOCKET,
    SUMMARY,
};
use crate::state::envelope::{self, Damage};
use crate::state::{Lock, StateDir, format1, job_messages, ledger_file, protocol};

const ENTRIES: [&str; 8] =
    [LOCK, LEDGER, SUMMARY, STEPS, STEPS_SOCKET, format1::STEPS_SOCKET, REFRESH_SOCKET, MARKS_SOCKET];
/// Where a later release's ledger is moved, because this release would lose some of it by writing over it.
const SET_ASIDE: &str = "ledger2.later";

pub struct StateFiles {
    pub dir: OpenDir,
    pub steps: OpenDir,
    ledger: File,
    summary: File,
    /// Reports changes to the folder at once, so that an idle node needs no timer to notice damage.
    pub changes: Option<Inotify>,
    inodes: [Option<u64>; ENTRIES.len()],
    _lock: Lock,
}

pub struct Sockets {
    /// Root only, so no user can queue up in front of a step.
    pub for_steps: Vec<OwnedFd>,
    pub public: PublicSockets,
}

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("another process holds its lock")]
    Locked,
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl StateFiles {
    pub fn open(state: &StateDir) -> Result<(Self, Sockets), OpenError> {
        let dir = state.create()?;
        let lock = dir.try_lock(LOCK)?.ok_or(OpenError::Locked)?;
        let steps = dir.create_child(STEPS, 0o700)?;
        let (ledger, summary) = (dir.writable(LEDGER, 0o600)?, dir.writable(SUMMARY, 0o644)?);
        let listen = |name| {
            let socket = bind(&dir, name, protocol::socket()?, 0o600)?;
            socket::listen(&socket, Backlog::MAXCONN).map(|()| socket).map_err(io::Error::from)
        };
        let for_steps = vec![listen(STEPS_SOCKET)?, listen(format1::STEPS_SOCKET)?];
        let refresh = UnixDatagram::from(bind(&dir, REFRESH_SOCKET, UnixDatagram::unbound()?.into(), 0o666)?);
        refresh.set_nonblocking(true)?;
        let marks = bind(&dir, MARKS_SOCKET, job_messages::stream_socket(SockFlag::SOCK_NONBLOCK)?, 0o666)?;
        // A longer queue would let a flood keep other users waiting for longer.
        Backlog::new(1024).and_then(|backlog| socket::listen(&marks, backlog)).map_err(io::Error::from)?;
        let public = PublicSockets { marks: marks.into(), refresh };

        let damage = AddWatchFlags::IN_DELETE
            | AddWatchFlags::IN_MOVE
            | AddWatchFlags::IN_MOVE_SELF
            | AddWatchFlags::IN_CLOSE_WRITE;
        let changes = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK).ok();
        let changes = changes.filter(|changes| changes.add_watch(&dir.path_of(""), damage).is_ok());
        let inodes = inodes(&dir);
        Ok((
            Self { dir, steps, ledger, summary, changes, inodes, _lock: lock },
            Sockets { for_steps, public },
        ))
    }

    /// The ledger to go on with: the one that the last slurmd left, if it can be used.
    pub fn inherit(&mut self, rules: Rules, now: Moment) -> io::Result<Ledger> {
        let loaded = ledger_file::load(&self.dir);
        let own = self.dir.load(LEDGER, envelope::decode::<Ledger>);
        if own.map_or_else(
            |error| matches!(error, LoadError::Damaged(Damage::Version(_))),
            |own| !own.is_complete,
        ) {
            log::warn!(
                "a later release of sjoule wrote the ledger; keeping it as {}",
                self.dir.path_of(SET_ASIDE).display()
            );
            self.dir.rename(LEDGER, SET_ASIDE)?;
            self.ledger = self.dir.writable(LEDGER, 0o600)?;
            self.inodes = inodes(&self.dir);
        }
        Ok(match loaded {
            Ok(found) if found.boot == envelope::boot_id() => found.value.resume(rules, now),
            Ok(found) => found.value.after_reboot(rules),
            Err(error) => {
                if self.ledger.metadata()?.len() > 0 || self.steps.names().next().is_some() {
                    self.report_damage(
                        &error,
                        "running steps go on from what they were last told, and estimate the rest",
                    );
                }
                Ledger::new(rules)
            }
        })
    }

    /// Removes the files from which a ledger was inherited. That ledger must have been published since.
    pub fn remove_inherited(&self, has_format1_steps: bool) {
        [DIRECT_LEDGER, format1::SUMMARY]
            .into_iter()
            .chain((!has_format1_steps).then_some(format1::LEDGER))
            .for_each(|name| _ = self.dir.remove(name));
    }

    /// Whether the folder still holds the files that were opened. Wrong content is reported, and left for the
    /// next publication to replace.
    pub fn is_intact(&self, state: &StateDir) -> bool {
        let is_intact = state.open().is_ok_and(|dir| inodes(&dir) == self.inodes);
        match self.dir.load(LEDGER, envelope::decode::<Ledger>) {
            _ if !is_intact => {
                log::warn!("files in {} were removed; making them anew", state.path().display())
            }
            Err(error) if self.ledger.metadata().is_ok_and(|file| file.len() > 0) => {
                self.report_damage(&error, "nothing is lost")
            }
            _ => {}
        }
        is_intact
    }

    fn report_damage(&self, error: &LoadError, effect: &str) {
        log::error!("{} is damaged: {error}; replacing it; {effect}", self.dir.path_of(LEDGER).display());
    }

    /// Writes in place, with one call each. Readers take no lock: the checksum tells them of a torn read.
    pub fn publish(&self, ledger: &[u8], summary: &[u8]) -> io::Result<()> {
        self.ledger.write_all_at(ledger, 0).and(self.summary.write_all_at(summary, 0))
    }
}

fn inodes(dir: &OpenDir) -> [Option<u64>; ENTRIES.len()] {
    ENTRIES.map(|name| dir.stat(name).map(|found| found.st_ino))
}

fn bind(dir: &OpenDir, name: &str, socket: OwnedFd, mode: u32) -> io::Result<OwnedFd> {
    dir.remove(name)?;
    socket::bind(socket.as_raw_fd(), &UnixAddr::new(&dir.path_of(name))?)?;
    fs::set_permissions(dir.path_of(name), Permissions::from_mode(mode))?;
    Ok(socket)
}
