//! Finds a user's program, and runs it as a shell would.

use std::ffi::OsStr;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use nix::libc::SI_KERNEL;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::Signal::{
    self, SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU,
};
use nix::sys::signal::kill;
use nix::sys::signalfd::siginfo;
use nix::unistd::Pid;

use crate::process::{self, HeldSignals};
use crate::ui::output;

/// The signals that stop or warn a program, and SIGCHLD.
const HELD: [Signal; 9] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU, SIGCHLD];

const TICK_MILLISECONDS: u16 = 1000;

/// The file that a shell would run for `program`.
pub fn find(program: &OsStr) -> Option<PathBuf> {
    if program.as_encoded_bytes().contains(&b'/') {
        return Path::new(program).is_file().then(|| program.into());
    }
    let path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    std::env::split_paths(&path).map(|folder| folder.join(program)).find(|file| file.is_file())
}

/// Runs commands one after another. From its making on, no signal that stops a program ends this process.
pub struct Runner {
    held: HeldSignals,
    stopped_by: Option<Signal>,
}

impl Runner {
    pub fn new() -> io::Result<Self> {
        // If our parent ignores it, the kernel would throw the exit status away.
        process::restore_default(SIGCHLD);
        Ok(Self { held: HeldSignals::hold(&HELD)?, stopped_by: None })
    }

    /// Runs `command` to its end, passes signals on to it, and calls `tick` about once a second.
    pub fn run(&mut self, command: &mut Command, tick: &dyn Fn()) -> io::Result<ExitStatus> {
        self.held.release_in(command);
        let mut child = command.spawn()?;
        loop {
            if let Some(status) = child.try_wait()? {
                return Ok(status);
            }
            if poll(&mut [PollFd::new(self.held.arrivals.as_fd(), PollFlags::POLLIN)], TICK_MILLISECONDS)
                == Ok(0)
            {
                tick();
            }
            while let Some((signal, arrival)) = self.next_signal()? {
                // A terminal sends Ctrl-C to the child itself, and a second one would cut its cleanup short.
                let child_has_it = matches!(signal, SIGINT | SIGQUIT) && arrival.ssi_code == SI_KERNEL;
                if signal != SIGCHLD && !child_has_it && arrival.ssi_pid != child.id() {
                    // The child has not been waited for, so the id is still its own.
                    let _ = kill(Pid::from_raw(child.id() as i32), signal);
                }
            }
        }
    }

    /// The signal by which this process has been asked to end, also if a command has survived it.
    pub fn stopped_by(&mut self) -> io::Result<Option<Signal>> {
        while self.next_signal()?.is_some() {}
        Ok(self.stopped_by)
    }

    fn next_signal(&mut self) -> io::Result<Option<(Signal, siginfo)>> {
        let Some(arrival) = self.held.arrivals.read_signal()? else { return Ok(None) };
        let signal = Signal::try_from(arrival.ssi_signo as i32)?;
        if matches!(signal, SIGHUP | SIGINT | SIGQUIT | SIGTERM) && !process::is_ignored(signal) {
            self.stopped_by = Some(signal);
        }
        Ok(Some((signal, arrival)))
    }
}

/// Says why `program` did not start, and returns the status that a shell would exit with.
pub fn report_failure(program: &OsStr, error: &io::Error) -> u8 {
    const CANNOT_RUN: u8 = 126;
    const NOT_FOUND: u8 = 127;
    output::error(format_args!("cannot run {}: {error}", program.to_string_lossy()));
    if error.kind() == io::ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN }
}

/// Returns the command's exit status. If a signal killed the command, it kills this process too.
pub fn pass_on(status: ExitStatus) -> u8 {
    if let Some(signal) = status.signal().and_then(|number| Signal::try_from(number).ok()) {
        process::die_of(signal);
    }
    status.code().or(status.signal().map(|number| 128 + number)).unwrap_or(1) as u8
}
