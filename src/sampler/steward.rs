//! Keeps the state folder in service: publishes to it, listens on its sockets, and mends it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};

use super::office::{Office, Refusal};
use super::{Folder, Shared, format};
use crate::energy::Moment;

/// The poller's tokens for the folder's sockets and its watch.
pub const STEPS: u64 = 1;
pub const REFRESH: u64 = 2;
pub const CHANGES: u64 = 3;

/// Users other than root can cause one reading in this time.
const PAUSE: Duration = Duration::from_secs(1);
/// Whoever is removing the folder gets this long to finish before it is made anew.
const REPAIR_DELAY: Duration = Duration::from_millis(200);
const REOPEN: Duration = Duration::from_secs(30);
/// No socket queues more datagrams than this, unless someone keeps refilling it.
const LONGEST_QUEUE: usize = 1024;

pub struct Steward {
    pub folder: Folder,
    /// `None` while the folder cannot be used.
    office: Option<Office>,
    /// Whether the trouble with the folder has been logged.
    complained: bool,
    inspect_at: Option<Moment>,
    /// When to poll again the sockets that are paused.
    resume_at: Option<Moment>,
}

pub enum Visit {
    Step(OwnedFd),
    /// Some user wants a fresh reading.
    Refresh,
}

impl Steward {
    pub fn new(
        folder: Folder,
        office: Result<Office, Refusal>,
        epoll: &Epoll,
        now: Moment,
    ) -> io::Result<Self> {
        let mut steward = Self { folder, office: None, complained: false, inspect_at: None, resume_at: None };
        steward.move_in(office, epoll, now)?;
        Ok(steward)
    }

    /// Sees to the socket or the watch that has become readable.
    pub fn attend(&mut self, token: u64, epoll: &Epoll, now: Moment) -> io::Result<Option<Visit>> {
        let Some(office) = &self.office else { return Ok(None) };
        let visit = match token {
            STEPS => match office.steps.accept() {
                Ok((socket, _)) => return Ok(Some(Visit::Step(socket.into()))),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Err(error) => {
                    log::error!(
                        "cannot accept a step's connection: {error}; raise slurmd's limit on open files"
                    );
                    None
                }
            },
            REFRESH => {
                // One reading serves all who have asked.
                (0..LONGEST_QUEUE).take_while(|_| office.refresh.recv(&mut []).is_ok()).for_each(drop);
                Some(Visit::Refresh)
            }
            _ => {
                let _ = office.changes.as_ref().map(|changes| changes.read_events());
                self.inspect_at = Some(now + REPAIR_DELAY);
                return Ok(None);
            }
        };
        self.resume_at = Some(now + PAUSE);
        for (source, _) in sources(office).filter(|&(_, other)| other == token) {
            epoll.modify(source, &mut EpollEvent::new(EpollFlags::empty(), token))?;
        }
        Ok(visit)
    }

    /// Does what is due. True if the folder was inspected, and may have lost what was published.
    pub fn keep_house(&mut self, epoll: &Epoll, now: Moment) -> io::Result<bool> {
        if self.resume_at.take_if(|&mut at| at <= now).is_some() {
            for (source, token) in self.office.iter().flat_map(sources) {
                epoll.modify(source, &mut EpollEvent::new(EpollFlags::EPOLLIN, token))?;
            }
        }
        let inspect = self.inspect_at.take_if(|&mut at| at <= now).is_some();
        if inspect && !self.office.as_ref().is_some_and(Office::is_intact) {
            for (source, _) in self.office.take().iter().flat_map(sources) {
                epoll.delete(source)?;
            }
            self.move_in(Office::open(&self.folder), epoll, now)?;
        }
        Ok(inspect)
    }

    pub fn next_chore(&self) -> Option<Moment> {
        self.inspect_at.into_iter().chain(self.resume_at).min()
    }

    pub fn publish(&mut self, shared: &Shared, now: Moment) {
        let Some(office) = &self.office else { return };
        let boot = format::boot_id();
        let (ledger, summary) = {
            let ledger = shared.ledger.lock();
            (format::encode(&*ledger, boot), ledger.summary(now))
        };
        match office.publish(&ledger, &format::encode(&summary.coarse(), boot)) {
            Ok(()) if std::mem::take(&mut self.complained) => {
                log::info!("the state folder can be written again")
            }
            Ok(()) => {}
            Err(error) => {
                self.complain(&error.into(), "running steps are estimated across a restart of slurmd")
            }
        }
    }

    fn move_in(&mut self, office: Result<Office, Refusal>, epoll: &Epoll, now: Moment) -> io::Result<()> {
        match office {
            Ok(office) => {
                for (source, token) in sources(self.office.insert(office)) {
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

fn sources(office: &Office) -> impl Iterator<Item = (BorrowedFd<'_>, u64)> {
    let changes = office.changes.as_ref().map(|changes| (changes.as_fd(), CHANGES));
    [(office.steps.as_fd(), STEPS), (office.refresh.as_fd(), REFRESH)].into_iter().chain(changes)
}
