//! The tool's own process: its rights, its signals and its end. The tool's only unsafe code is here.
#![allow(unsafe_code)]

use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::libc;
use nix::sys::signal::{self, SigHandler, SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::geteuid;

/// The remedy for a message about a denied permission. It is empty for root.
pub fn root_hint() -> &'static str {
    if geteuid().is_root() { "" } else { "; run this as root" }
}

/// Signals that are blocked, and are read from a descriptor instead.
///
/// Every other thread must block them too, as the sampler's do.
pub struct HeldSignals {
    pub arrivals: SignalFd,
    mask_before: SigSet,
}

impl HeldSignals {
    pub fn hold(signals: &[Signal]) -> io::Result<Self> {
        let set: SigSet = signals.iter().copied().collect();
        let mask_before = set.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        Ok(Self {
            arrivals: SignalFd::with_flags(&set, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?,
            mask_before,
        })
    }

    /// Unblocks the signals in the process that `command` starts. It would otherwise inherit our mask.
    pub fn release_in(&self, command: &mut Command) {
        let mask = self.mask_before;
        // SAFETY: between fork and exec the closure only calls `pthread_sigmask`, which is async-signal-safe.
        unsafe { command.pre_exec(move || Ok(mask.thread_set_mask()?)) };
    }
}

/// Restores the default action of `signal`, which our parent or the Rust runtime may have changed.
pub fn restore_default(signal: Signal) {
    // SAFETY: the default action runs no code of ours. It fails only for SIGKILL and SIGSTOP, which have it.
    let _ = unsafe { signal::signal(signal, SigHandler::SigDfl) };
}

/// Whether the process ignores `signal`, as under `nohup`.
pub fn is_ignored(signal: Signal) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: without a new action it only fills in the present one, and the struct is valid when zeroed.
    unsafe {
        libc::sigaction(signal as libc::c_int, std::ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}

/// Ends the process as `signal` would, but with no core dump.
pub fn die_of(signal: Signal) {
    let _ = nix::sys::prctl::set_dumpable(false);
    restore_default(signal);
    let _ = SigSet::from(signal).thread_unblock().and_then(|()| signal::raise(signal));
}

/// Ends the process without running the destructors of libraries, which could wait for ever on a
/// thread that is stuck in a driver.
pub fn exit(status: u8) -> ! {
    // Each writer has already flushed stdout and handled any error.
    let _ = io::stdout().flush();
    sjoule_node::gpu::nvml::end_children(std::time::Duration::from_secs(1));
    // SAFETY: `_exit` has no preconditions, and no code of this process runs after it.
    unsafe { libc::_exit(status.into()) }
}
