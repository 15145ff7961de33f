//! Runs Slurm's commands, and stops one that hangs.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::AsFd;
use std::process::{ChildStdout, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail, ensure};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::input::decode;

/// Enough for a question that needs no search of the accounts, even while a backup daemon takes over.
pub const USUAL_TIMEOUT: Duration = Duration::from_secs(60);
/// For an answer that we can do without. The commands keep trying for much longer while a daemon is down.
pub const SHORT_TIMEOUT: Duration = Duration::from_secs(3);
/// Far more than the associations of the largest site.
const LARGEST_OUTPUT: u64 = 256 << 20;

/// Runs `command` and gives its output to `read`. Returns the result, and the lines of the command's stderr.
///
/// The command is killed if it prints nothing for `timeout`. One that keeps printing may take any time.
/// It prints its times as Unix seconds.
pub fn stream<T>(
    command: &mut Command,
    timeout: Duration,
    read: impl FnOnce(&mut (dyn Read + Send)) -> anyhow::Result<T>,
) -> anyhow::Result<(T, Vec<String>)> {
    let program = command.get_program().to_string_lossy().into_owned();
    // A pipe could fill up and block the command while we read its stdout.
    let mut stderr = File::from(memfd_create("stderr", MFdFlags::MFD_CLOEXEC)?);
    command.env("SLURM_TIME_FORMAT", "%s").stdin(Stdio::null()).stdout(Stdio::piped());
    let spawned = command.stderr(stderr.try_clone()?).spawn();
    let mut child = spawned.map_err(|error| anyhow!("cannot run {program}: {error}; put it on PATH"))?;
    let pipe = child.stdout.take().context("the command has no stdout")?;
    let mut stdout = TimedPipe { pipe, timeout, has_ended: false, has_timed_out: false };

    let result = read(&mut stdout);
    if !stdout.has_ended {
        child.kill()?;
    }
    // It may have closed its output and still run, or be stuck in the kernel.
    let deadline = Instant::now() + timeout;
    while !stdout.has_timed_out && child.try_wait()?.is_none() && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(1));
    }
    let Some(status) = child.try_wait()?.filter(|_| !stdout.has_timed_out) else {
        child.kill()?;
        bail!(
            "{program} printed nothing for {} s, and was stopped; check that slurmctld and slurmdbd answer",
            timeout.as_secs()
        );
    };
    stderr.rewind()?;
    let messages = Vec::from_iter(read_text(&mut stderr)?.trim().lines().map(String::from));
    // If the command failed by itself, that is the cause of any error in its output.
    if !status.success() && (stdout.has_ended || status.code().is_some()) {
        bail!("{program} failed ({status}): {}", messages.last().map_or("no message", String::as_str));
    }
    Ok((result?, messages))
}

/// All that `command` prints. See [`stream`].
pub fn output(command: &mut Command, timeout: Duration) -> anyhow::Result<String> {
    Ok(stream(command, timeout, |output| read_text(output))?.0)
}

fn read_text(input: &mut dyn Read) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    input.take(LARGEST_OUTPUT).read_to_end(&mut bytes)?;
    ensure!((bytes.len() as u64) < LARGEST_OUTPUT, "a command printed over {} MiB", LARGEST_OUTPUT >> 20);
    Ok(decode(&bytes).into_owned())
}

struct TimedPipe {
    pipe: ChildStdout,
    timeout: Duration,
    has_ended: bool,
    has_timed_out: bool,
}

impl Read for TimedPipe {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let timeout = PollTimeout::try_from(self.timeout).unwrap_or(PollTimeout::MAX);
        if poll(&mut [PollFd::new(self.pipe.as_fd(), PollFlags::POLLIN)], timeout)? == 0 {
            self.has_timed_out = true;
            return Err(io::ErrorKind::TimedOut.into());
        }
        let length = self.pipe.read(buffer)?;
        self.has_ended |= length == 0 && !buffer.is_empty();
        Ok(length)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        command
    }

    #[test]
    fn a_silent_command_is_stopped() {
        for script in ["exec sleep 600", "exec sleep 600 >&-"] {
            let error = output(&mut shell(script), Duration::from_millis(100)).unwrap_err();
            assert!(error.to_string().starts_with("sh printed nothing for"), "{error}");
        }
    }

    #[test]
    fn a_failure_has_the_last_message_even_after_a_flood_of_them() {
        let error = output(&mut shell("seq 100000 >&2; echo out; exit 3"), USUAL_TIMEOUT).unwrap_err();
        assert_eq!(error.to_string(), "sh failed (exit status: 3): 100000");
    }

    #[test]
    fn a_reader_that_gives_up_stops_the_command_and_keeps_its_own_error() {
        let read = stream(&mut shell("exec yes"), USUAL_TIMEOUT, |_| Err::<(), _>(anyhow!("bad line")));
        assert_eq!(read.unwrap_err().to_string(), "bad line");
    }
}
