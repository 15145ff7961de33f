//! Keeps the state folder in service: publishes to it, listens on its sockets, and mends it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};
use nix::sys::inotify::Inotify;

use super::Shared;
use super::public_socket::PublicSocket;
use super::state_files::{Refusal, StateFiles};
use crate::energy::Moment;
use crate::os;
use crate::state::{StateDir, format};

/// The poller's tokens for the steps' socket and the folder's watch.
pub const STEPS: u64 = 1;
pub const CHANGES: u64 = 2;

/// How long steps are left in the queue while slurmd has no descriptor to spare.
const PAUSE: Duration = Duration::from_secs(5);
/// Whoever is removing the folder gets this long to finish before it is made anew.
const REPAIR_DELAY: Duration = Duration::from_millis(200);
const REOPEN: Duration = Duration::from_secs(30);

pub struct Publisher {
    pub folder: StateDir,
    shared: Arc<Shared>,
    public: Option<PublicSocket>,
    /// `None` while the folder cannot be used.
    files: Option<StateFiles>,
    /// Whether the trouble with the folder has been logged.
    complained: bool,
    inspect_at: Option<Moment>,
    /// When to accept steps again.
    resume_at: Option<Moment>,
}

impl Publisher {
    pub fn new(
        folder: StateDir,
        files: Result<StateFiles, Refusal>,
        shared: Arc<Shared>,
        epoll: &Epoll,
    ) -> io::Result<Self> {
        let mut publisher = Self {
            folder,
            shared,
            public: None,
            files: None,
            complained: false,
            inspect_at: None,
            resume_at: None,
        };
        publisher.move_in(files, epoll, os::now())?;
        Ok(publisher)
    }

    /// The connection of a step that is waiting to be accepted.
    pub fn accept(&mut self, epoll: &Epoll, now: Moment) -> io::Result<Option<OwnedFd>> {
        let Some(files) = &self.files else { return Ok(None) };
        match files.steps.accept() {
            Ok((socket, _)) => return Ok(Some(socket.into())),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => {
                log::error!("cannot accept a step's connection: {error}; raise slurmd's limit on open files");
                self.resume_at = Some(now + PAUSE);
                epoll.modify(&files.steps, &mut EpollEvent::new(EpollFlags::empty(), STEPS))?;
            }
        }
        Ok(None)
    }

    /// Notes that another process has changed something in the folder.
    pub fn notice_change(&mut self, now: Moment) {
        let _ = self.files.as_ref().and_then(|files| files.changes.as_ref()).map(Inotify::read_events);
        self.inspect_at = Some(now + REPAIR_DELAY);
    }

    /// Does what is due. True if the folder was inspected, and may have lost what was published.
    pub fn keep_house(&mut self, epoll: &Epoll, now: Moment) -> io::Result<bool> {
        if self.resume_at.take_if(|&mut at| at <= now).is_some() {
            for (source, token) in self.files.iter().flat_map(sources) {
                epoll.modify(source, &mut EpollEvent::new(EpollFlags::EPOLLIN, token))?;
            }
        }
        let inspect = self.inspect_at.take_if(|&mut at| at <= now).is_some();
        if inspect && !self.files.as_ref().is_some_and(StateFiles::is_intact) {
            for (source, _) in self.files.take().iter().flat_map(sources) {
                epoll.delete(source)?;
            }
            self.move_in(StateFiles::open(&self.folder), epoll, now)?;
        }
        Ok(inspect)
    }

    pub fn next_chore(&self) -> Option<Moment> {
        self.inspect_at.into_iter().chain(self.resume_at).min()
    }

    pub fn publish(&mut self, now: Moment) {
        let Some(files) = &self.files else { return };
        let boot = format::boot_id();
        let (ledger, summary) = {
            let ledger = self.shared.ledger.lock();
            (format::encode(&*ledger, boot), ledger.summary(now))
        };
        match files.publish(&ledger, &format::encode(&summary.coarse(), boot)) {
            Ok(()) if std::mem::take(&mut self.complained) => {
                log::info!("the state folder can be written again")
            }
            Ok(()) => {}
            Err(error) => {
                self.complain(&error.into(), "running steps are estimated across a restart of slurmd")
            }
        }
    }

    fn move_in(&mut self, files: Result<StateFiles, Refusal>, epoll: &Epoll, now: Moment) -> io::Result<()> {
        match files {
            Ok(mut files) => {
                self.public = files
                    .refresh
                    .take()
                    .map(|socket| PublicSocket::serve(socket, self.shared.clone()))
                    .transpose()?;
                for (source, token) in sources(self.files.insert(files)) {
                    epoll.add(source, EpollEvent::new(EpollFlags::EPOLLIN, token))?;
                }
            }
            Err(refusal) => {
                self.complain(&refusal, "each step reads the node's meter by itself, without GPUs or shares");
                self.inspect_at = Some(now + REOPEN);
            }
        }
        Ok(())
    }

    fn complain(&mut self, cause: &Refusal, effect: &str) {
        if !std::mem::replace(&mut self.complained, true) {
            let path = self.folder.path().display();
            log::error!(
                "cannot write the state folder {path}: {cause}; mend it or set EnergyStateDir; until then {effect}"
            );
        }
    }
}

fn sources(files: &StateFiles) -> impl Iterator<Item = (BorrowedFd<'_>, u64)> {
    let changes = files.changes.as_ref().map(|changes| (changes.as_fd(), CHANGES));
    [(files.steps.as_fd(), STEPS)].into_iter().chain(changes)
}
