//! What prologs, steps, epilogs and `sjoule gpus --restore-limits` ask the sampler, on the steps' socket.
//!
//! A connection carries one request. The sampler answers at once, and a second time if the first answer says so. A
//! sampler of an earlier release answers "unsupported".

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags};
use sjoule_energy::{JobId, Moment, Power, limits};

use super::folder;
use crate::os;
use crate::state::codec::{Codec, Error, Reader, Writer, enums, structs};
use crate::state::dir::STEPS_SOCKET;
use crate::state::envelope::{self, Stored};
use crate::state::protocol::{self, LONGEST_WAIT};

/// Only a slurmd that is stopped or starved takes this much longer than it may.
const PATIENCE: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Asker {
    /// One that a later release has added.
    #[default]
    Unknown,
    Prolog,
    Step,
    Epilog,
    /// It wants every limit put back.
    Administrator,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct LimitRequest {
    pub asker: Asker,
    pub job: JobId,
    /// The value of `--gpu-power-limit`.
    pub wish: Option<Power>,
    /// Only from a prolog: the job's GPUs, as Slurm numbers them there.
    pub gpus: Vec<u32>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct LimitReply {
    /// Whether a GPU is worth waiting for, so that another reply follows.
    pub is_waiting: bool,
    /// What has gone wrong, for the user.
    pub lines: Vec<String>,
}

enums! {
    Asker { 0: Unknown, 1: Prolog, 2: Step, 3: Epilog, 4: Administrator }
}

structs! {
    LimitRequest { 0: asker, 1: job, 2: wish, 3: gpus }
    LimitReply { 0: is_waiting, 1: lines }
}

impl Stored for LimitRequest {
    const KIND: u8 = b'A';
}

impl Stored for LimitReply {
    const KIND: u8 = b'B';
}

impl LimitRequest {
    /// Returns the lines of the last reply. The first must come by `until`.
    pub fn ask(&self, socket: &OwnedFd, mut until: Moment) -> io::Result<Vec<String>> {
        protocol::send(socket, &envelope::message(self))?;
        loop {
            match protocol::receive(socket)?.map(|bytes| envelope::value::<LimitReply>(&bytes)) {
                Some(Some(LimitReply { is_waiting: false, lines })) => return Ok(lines),
                Some(Some(_)) => until = os::now() + limits::LONGEST_WAIT + PATIENCE,
                Some(None) => {
                    return Err(io::Error::new(io::ErrorKind::Unsupported, "it runs an earlier release"));
                }
                None if os::now() >= until => return Err(io::ErrorKind::TimedOut.into()),
                None => {
                    _ = nix::poll::poll(
                        &mut [PollFd::new(socket.as_fd(), PollFlags::POLLIN)],
                        os::timeout_until(until),
                    )
                }
            }
        }
    }

    /// Asks from a prolog or an epilog of the slurmd called `node`. A sampler that is being replaced gets time to start.
    pub fn tell_sampler(self, node: String) -> Option<()> {
        let until = os::now() + if self.wish.is_some() { limits::LONGEST_WAIT } else { LONGEST_WAIT };
        // Without `-N`, slurmd names its folder after the host.
        let names = [node, os::short_host_name()];
        loop {
            let names = names.clone();
            let connect = move || {
                let dir = names.iter().find_map(|name| folder::of_node(Path::new("/"), name).open().ok());
                dir.map(|dir| protocol::connect(&dir, STEPS_SOCKET))
            };
            // The folder's disk may hang. Without a folder, no sampler has ever run here.
            let socket = os::within(until.since(os::now()), connect).flatten()?;
            match socket.and_then(|socket| self.ask(&socket, until)) {
                Err(error) if error.kind() != io::ErrorKind::Unsupported && os::now() + RETRY < until => {
                    std::thread::sleep(RETRY)
                }
                answer => return answer.ok().map(drop),
            }
        }
    }
}
