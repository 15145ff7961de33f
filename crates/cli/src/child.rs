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
use nix::unistd::Pid;

use crate::process::{self, HeldSignals};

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

/// Runs `command` to its end, passes signals on to it, and calls `tick` about once a second.
pub fn run(command: &mut Command, tick: &dyn Fn()) -> io::Result<ExitStatus> {
    // If our parent ignores it, the kernel would throw the exit status away.
    process::restore_default(SIGCHLD);
    let held = HeldSignals::hold(&HELD)?;
    held.release_in(command);
    let mut child = command.spawn()?;
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        if poll(&mut [PollFd::new(held.arrivals.as_fd(), PollFlags::POLLIN)], TICK_MILLISECONDS) == Ok(0) {
            tick();
        }
        while let Some(arrival) = held.arrivals.read_signal()? {
            let signal = Signal::try_from(arrival.ssi_signo as i32)?;
            // A terminal sends Ctrl-C to the child itself, and a second one would cut its cleanup short.
            let child_has_it = matches!(signal, SIGINT | SIGQUIT) && arrival.ssi_code == SI_KERNEL;
            if signal != SIGCHLD && !child_has_it && arrival.ssi_pid != child.id() {
                // The child has not been waited for, so the id is still its own.
                let _ = kill(Pid::from_raw(child.id() as i32), signal);
            }
        }
    }
}

/// Returns the command's exit status. If a signal killed the command, it kills this process too.
pub fn pass_on(status: ExitStatus) -> u8 {
    if let Some(signal) = status.signal().and_then(|number| Signal::try_from(number).ok()) {
        process::die_of(signal);
    }
    status.code().or(status.signal().map(|number| 128 + number)).unwrap_or(1) as u8
}
