//! The load under which the meters are compared.

use std::ffi::OsString;
use std::hint::black_box;
use std::io;
use std::num::NonZero;
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use std::sync::Arc;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::Signal::{self, SIGHUP, SIGINT, SIGTERM};
use sjoule_node::os;

use crate::child;
use crate::process::HeldSignals;
use crate::ui::output;

const STOP_SIGNALS: [Signal; 3] = [SIGINT, SIGTERM, SIGHUP];

pub enum Ending {
    Done,
    Interrupted(Signal),
    Failed(ExitStatus),
}

/// Runs the user's command. Its stdout goes to stderr, so that ours holds only the result.
pub fn run_command(program: &OsString, arguments: &[OsString]) -> io::Result<Ending> {
    let status =
        child::Runner::new()?.run(Command::new(program).args(arguments).stdout(io::stderr()), &|| ())?;
    Ok(match STOP_SIGNALS.into_iter().find(|&signal| status.signal() == Some(signal as i32)) {
        Some(signal) => Ending::Interrupted(signal),
        None if status.success() => Ending::Done,
        None => Ending::Failed(status),
    })
}

/// Keeps each CPU that this process may use busy for `time`.
pub fn work_on_all_cpus(time: Duration) -> io::Result<Ending> {
    let held = HeldSignals::hold(&STOP_SIGNALS)?;
    output::note(format_args!("working on all CPUs for {} s", time.as_secs_f64()));
    let running = Arc::new(());
    for _ in 0..std::thread::available_parallelism().map_or(1, NonZero::get) {
        let running = Arc::downgrade(&running);
        os::spawn("load", move || {
            // Independent sums, which the compiler turns into vector instructions.
            let mut values = [1.0_f64; 64];
            while running.strong_count() > 0 {
                for _ in 0..1000 {
                    values = black_box(values.map(|value| value * 0.999 + 0.7));
                }
            }
        })?;
    }
    wait_for_signal(&held, time)
}

/// Waits for `time`, unless the user interrupts.
pub fn wait(time: Duration) -> io::Result<Ending> {
    wait_for_signal(&HeldSignals::hold(&STOP_SIGNALS)?, time)
}

fn wait_for_signal(held: &HeldSignals, time: Duration) -> io::Result<Ending> {
    let deadline = os::now() + time;
    while os::now() < deadline {
        // SIGSTOP and SIGCONT end the wait early with an error. The loop then waits again.
        let _ =
            poll(&mut [PollFd::new(held.arrivals.as_fd(), PollFlags::POLLIN)], os::timeout_until(deadline));
        if let Some(arrival) = held.arrivals.read_signal()? {
            return Ok(Ending::Interrupted(Signal::try_from(arrival.ssi_signo as i32)?));
        }
    }
    Ok(Ending::Done)
}
