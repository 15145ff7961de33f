//! `sjoule trace`: copies the running sampler's rows to stdout.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout};
use nix::sys::signal::Signal;
use nix::sys::socket::{self, Shutdown};
use nix::unistd::{self, geteuid};
use sjoule_energy::Moment;
use sjoule_node::state::dir::STEPS_SOCKET;
use sjoule_node::state::envelope;
use sjoule_node::state::trace_messages::{MOST_TRACES, TraceReply, TraceRequest};
use sjoule_node::state::{StateDir, format1, protocol};
use sjoule_node::{os, trace};

use crate::process::HeldSignals;
use crate::ui::{output, quantity};
use crate::{Outcome, SUCCESS, setup};

const EXAMPLES: &str = "\
Examples:
  sjoule trace --seconds 600  ten minutes; redirect it to a file for `sjoule replay`
  sjoule trace                until Ctrl-C";

/// How often to look for the next slurmd, when one has stopped.
const RECONNECT: Duration = Duration::from_millis(50);
/// How long to wait for the last rows of a sampler that is silent.
const LAST_ROWS: Duration = Duration::from_secs(5);
/// How long to wait for the sampler, or for a blocked stdout, after Ctrl-C.
const AFTER_SIGNAL: Duration = Duration::from_secs(2);
/// A pipe that has any room takes this much without blocking, and in one piece.
const PIECE: usize = nix::libc::PIPE_BUF;
const TOO_OLD: &str = "the running slurmd has an earlier sjoule, which cannot trace; restart slurmd";

/// Print the running sampler's readings and steps as CSV, for `sjoule replay`
///
/// Only root may take a trace. It causes no reading, never holds slurmd up, and names no user. It goes
/// on when slurmd restarts. Without Slurm, use `sjoule compare --trace`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Stop after this long, instead of at Ctrl-C
    #[arg(long, value_name = "N", value_parser = length)]
    seconds: Option<Duration>,
    #[command(flatten)]
    state: setup::State,
}

fn length(text: &str) -> Result<Duration, String> {
    quantity::seconds_up_to(text, 366.0 * 86_400.0)
}

pub fn run(arguments: &Arguments) -> Outcome {
    ensure!(
        geteuid().is_root(),
        "only root may take a trace, because fine readings of power show what other users compute"
    );
    let folder = arguments.state.find()?.1.filter(StateDir::has_sampler).context(
        "no slurmd with the sjoule plugin runs on this node; start it, or use `sjoule compare --trace FILE`",
    )?;
    let (signals, origin) = (HeldSignals::hold(&[Signal::SIGINT, Signal::SIGTERM])?, os::now());
    let socket = match connect(&folder, origin) {
        Err(_) if folder.open().is_ok_and(|dir| protocol::connect(&dir, format1::STEPS_SOCKET).is_ok()) => {
            bail!(TOO_OLD)
        }
        socket => socket.with_context(|| format!("cannot reach slurmd in {}", folder.path().display()))?,
    };
    let until = arguments.seconds.map(|seconds| origin + seconds);
    let mut tracing =
        Tracing { signals, socket: Some(socket), until, is_ending: false, quit_at: None, has_header: false };
    tracing.copy(&folder, origin)?;
    ensure!(tracing.has_header, "slurmd did not answer, so there is no trace; is it stopped?");
    Ok(SUCCESS)
}

fn connect(folder: &StateDir, origin: Moment) -> io::Result<OwnedFd> {
    let socket = protocol::connect(&folder.open()?, STEPS_SOCKET)?;
    protocol::send(&socket, &envelope::message(&TraceRequest { origin }))?;
    Ok(socket)
}

#[derive(PartialEq)]
enum Awaited {
    Message,
    RoomOnStdout,
}

struct Tracing {
    signals: HeldSignals,
    /// `None` while no slurmd runs.
    socket: Option<OwnedFd>,
    /// The end of `--seconds`.
    until: Option<Moment>,
    /// Whether the sampler has been told to end the trace.
    is_ending: bool,
    /// After a signal: when to stop waiting.
    quit_at: Option<Moment>,
    has_header: bool,
}

impl Tracing {
    fn copy(&mut self, folder: &StateDir, origin: Moment) -> anyhow::Result<()> {
        let mut give_up_at = None;
        loop {
            match self.socket.as_ref().map(protocol::receive) {
                Some(Ok(Some(message))) => {
                    self.print(&message)?;
                    give_up_at = None;
                }
                Some(Ok(None)) if self.is_ending => {
                    let limit = self.quit_at.unwrap_or(*give_up_at.get_or_insert(os::now() + LAST_ROWS));
                    if os::now() >= limit {
                        output::note("warning: slurmd does not answer, so the trace may lack its last rows");
                        return Ok(());
                    }
                    self.wait(Awaited::Message, Some(limit))?;
                }
                Some(Ok(None)) => _ = self.wait(Awaited::Message, None)?,
                _ if self.is_ending => return Ok(()),
                Some(Err(_)) => {
                    output::note("slurmd has stopped; the trace goes on when it is back");
                    self.socket = None;
                }
                None => {
                    self.wait(Awaited::Message, Some(os::now() + RECONNECT))?;
                    self.socket = (!self.is_ending).then(|| connect(folder, origin).ok()).flatten();
                }
            }
        }
    }

    fn print(&mut self, message: &[u8]) -> anyhow::Result<()> {
        let TraceReply { mut rows, is_refused } = envelope::value(message).context(TOO_OLD)?;
        ensure!(!is_refused, "slurmd already serves {MOST_TRACES} traces; end one of them first");
        if !std::mem::replace(&mut self.has_header, true) {
            rows.insert_str(0, &trace::header());
        }
        let mut rest = rows.as_bytes();
        while !rest.is_empty() {
            if !self.wait(Awaited::RoomOnStdout, self.quit_at)? {
                ensure!(
                    self.quit_at.is_none_or(|limit| os::now() < limit),
                    "interrupted while stdout was blocked, so the trace lacks its last rows"
                );
                continue;
            }
            let piece = &rest[..rest.len().min(PIECE)];
            let whole_rows =
                piece.iter().rposition(|&byte| byte == b'\n').map_or(piece, |end| &piece[..=end]);
            match unistd::write(io::stdout(), whole_rows) {
                Err(Errno::EAGAIN | Errno::EINTR) => {}
                count => rest = &rest[count.map_err(io::Error::from).context("cannot write to stdout")?..],
            }
        }
        Ok(())
    }

    /// Waits at most until `limit`, and returns whether stdout has room. If a signal comes or `--seconds` are
    /// over, it tells the sampler to end the trace.
    fn wait(&mut self, awaited: Awaited, limit: Option<Moment>) -> io::Result<bool> {
        let for_stdout = awaited == Awaited::RoomOnStdout;
        let (stdout, until) = (io::stdout(), self.until.filter(|_| !self.is_ending));
        let mut sources = vec![
            // Even with no flag, poll reports that stdout's reader has gone.
            PollFd::new(stdout.as_fd(), if for_stdout { PollFlags::POLLOUT } else { PollFlags::empty() }),
            PollFd::new(self.signals.arrivals.as_fd(), PollFlags::POLLIN),
        ];
        let socket = self.socket.as_ref().filter(|_| !for_stdout);
        sources.extend(socket.map(|socket| PollFd::new(socket.as_fd(), PollFlags::POLLIN)));
        let timeout = limit.into_iter().chain(until).min().map_or(PollTimeout::NONE, os::timeout_until);
        match nix::poll::poll(&mut sources, timeout) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        let stdout_is_ready = sources[0].any() == Some(true);
        if stdout_is_ready && !for_stdout {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        if self.signals.arrivals.read_signal()?.is_some() {
            self.quit_at.get_or_insert(os::now() + AFTER_SIGNAL);
        }
        if self.quit_at.is_some() || until.is_some_and(|until| until <= os::now()) {
            self.is_ending = true;
            self.socket.iter().for_each(|socket| _ = socket::shutdown(socket.as_raw_fd(), Shutdown::Write));
        }
        Ok(stdout_is_ready)
    }
}
