//! Runs a command so that, to signals, the tool is not there.

use std::ffi::OsString;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};

use nix::libc::SI_KERNEL;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::Signal::{
    self, SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU,
};
use nix::sys::signal::kill;
use nix::unistd::Pid;

use crate::tool::process::{self, HeldSignals};

/// Those that people and batch systems send to stop or warn a program, and the one that says it has ended.
const HELD: [Signal; 9] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU, SIGCHLD];

const TICK_MILLISECONDS: u16 = 1000;

/// Runs `program` to its end, and calls `tick` about once a second meanwhile.
pub fn run(program: &OsString, arguments: &[OsString], tick: &dyn Fn()) -> io::Result<ExitStatus> {
    // If our parent ignores it, the kernel would throw the exit status away.
    process::restore_default(SIGCHLD);
    let held = HeldSignals::hold(&HELD)?;
    let mut command = Command::new(program);
    held.release_in(command.args(arguments));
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

/// Dies of the signal that the command died of, or else gives the status to exit with.
pub fn pass_on(status: ExitStatus) -> u8 {
    if let Some(signal) = status.signal().and_then(|number| Signal::try_from(number).ok()) {
        process::die_of(signal);
    }
    status.code().or(status.signal().map(|number| 128 + number)).unwrap_or(1) as u8
}
