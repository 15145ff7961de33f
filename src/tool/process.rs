//! The tool's own process: its rights, its signals and its end. The tool's only unsafe code is here.
#![allow(unsafe_code)]

use std::io::{self, Write};

use nix::libc;
use nix::unistd::geteuid;

/// What to add to a message about something that was denied.
pub fn root_hint() -> &'static str {
    if geteuid().is_root() { "" } else { "; run this as root" }
}

/// Ends the process without running the destructors of libraries, which could wait for ever on a
/// thread that is stuck in a driver.
pub fn exit(status: u8) -> ! {
    // Whatever wrote to stdout has already flushed it and reported a failure.
    let _ = io::stdout().flush();
    // SAFETY: `_exit` has no preconditions, and no code of this process runs after it.
    unsafe { libc::_exit(status.into()) }
}
