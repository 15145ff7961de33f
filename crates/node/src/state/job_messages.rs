//! The messages between a job's processes and the sampler. `docs/phases.md` promises `mark` and its answers.
//!
//! A connection carries one request, which is a line of text, and one answer. That begins with a line too.

use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr};
use sjoule_energy::limits::{self, NO_LIMIT, Range};
use sjoule_energy::{JobSummary, Measured, Power};

use super::codec::{Codec, Error, Reader, Writer, structs};
use super::dir::MARKS_SOCKET;
use super::envelope::{self, Stored};
use super::{StateDir, protocol};
use crate::config;
use crate::text::{printable, shortened};

/// In bytes, with its newline.
pub const LONGEST_REQUEST: usize = 1024;
/// The sampler answers `end` by then, even if no reading has come.
pub const LONGEST_END: Duration = Duration::from_millis(1300);
/// Only a slurmd that is stopped or starved takes this much longer than it may.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum JobRequest {
    /// Starts the phase of this name.
    Mark(String),
    /// Begins to measure the caller's job, and ends that. The answer to `End` has a [`Measured`].
    Begin,
    End,
    /// Asks for the [`JobSummary`] of the caller's job, with its phases.
    Job,
    /// Limits the power of the job's GPUs until the caller hangs up. With [`NO_LIMIT`], each GPU gets the one that it
    /// had before the job. The answer has the [`TrialLimits`].
    Limit(Power),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TrialLimits {
    pub gpus: Vec<Range>,
}

structs! {
    TrialLimits { 0: gpus }
}

impl Stored for TrialLimits {
    const KIND: u8 = b'N';
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum JobAnswer {
    /// With the bytes that follow the line.
    Ok(Vec<u8>),
    /// It was done, but not quite as asked.
    Warning(String),
    Error(String),
}

impl Stored for Measured {
    const KIND: u8 = b'M';
}

impl Stored for JobSummary {
    const KIND: u8 = b'J';
}

impl JobRequest {
    /// The request in the first line of `bytes`, or why there is none.
    pub fn parse(bytes: &[u8]) -> Result<Self, &'static str> {
        let line = bytes.split(|&byte| byte == b'\n').next().unwrap_or_default();
        if line.len() >= LONGEST_REQUEST {
            return Err("the message is longer than 1024 bytes");
        }
        let line = String::from_utf8_lossy(line);
        let (word, rest) = line.trim().split_once(' ').unwrap_or((line.trim(), ""));
        match (word, rest.trim_start()) {
            ("mark", "") => Err("the phase has no name"),
            ("mark", name) => Ok(Self::Mark(name.into())),
            ("begin", "") => Ok(Self::Begin),
            ("end", "") => Ok(Self::End),
            ("job", "") => Ok(Self::Job),
            ("limit", "") => Ok(Self::Limit(NO_LIMIT)),
            ("limit", watts) => {
                config::gpu_limit(watts).map(Self::Limit).ok_or("the limit is not whole watts")
            }
            _ => Err("unsupported; send `mark NAME` and a newline"),
        }
    }

    fn line(&self) -> String {
        match self {
            // A name that is cut here is still too long, so the sampler treats it as it would the whole.
            Self::Mark(name) => format!("mark {}\n", shortened(&name.trim().replace('\n', "\\n"), 200)),
            Self::Begin => "begin\n".into(),
            Self::End => "end\n".into(),
            Self::Job => "job\n".into(),
            Self::Limit(NO_LIMIT) => "limit\n".into(),
            Self::Limit(limit) => format!("limit {}\n", limit.whole()),
        }
    }
}

impl JobAnswer {
    pub fn with(value: &impl Stored) -> Self {
        Self::Ok(envelope::message(value))
    }

    /// The value that came with it, or why none did.
    pub fn value<T: Stored>(self) -> io::Result<T> {
        match self {
            Self::Ok(bytes) => envelope::decode(&bytes).map(|found| found.value).map_err(io::Error::other),
            Self::Warning(text) | Self::Error(text) => Err(io::Error::other(text)),
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        match self {
            Self::Ok(bytes) => [b"ok\n", &bytes[..]].concat(),
            Self::Warning(text) => format!("warning: {text}\n").into(),
            Self::Error(text) => format!("error: {text}\n").into(),
        }
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        if let Some(rest) = bytes.strip_prefix(b"ok\n") {
            return Some(Self::Ok(rest.into()));
        }
        let (kind, text) = std::str::from_utf8(bytes).ok()?.trim_end().split_once(": ")?;
        Some(if kind == "warning" { Self::Warning } else { Self::Error }(printable(text).into()))
    }
}

impl StateDir {
    /// Asks the sampler on behalf of the job that this process runs in.
    pub fn ask_as_job(&self, request: &JobRequest) -> io::Result<JobAnswer> {
        self.ask_and_stay(request).map(|(answer, _)| answer)
    }

    /// The same, but it also returns the connection.
    pub fn ask_and_stay(&self, request: &JobRequest) -> io::Result<(JobAnswer, UnixStream)> {
        let patience = PATIENCE
            + match request {
                JobRequest::End => LONGEST_END,
                JobRequest::Limit(_) => limits::TRIAL_PERIOD + limits::LONGEST_WAIT,
                _ => Duration::ZERO,
            };
        let stream = UnixStream::from(stream_socket(SockFlag::empty())?);
        // This also bounds `connect`, which waits while the sampler's queue is full.
        stream.set_write_timeout(Some(patience))?;
        stream.set_read_timeout(Some(patience))?;
        socket::connect(stream.as_raw_fd(), &UnixAddr::new(&self.open()?.path_of(MARKS_SOCKET))?)?;
        if !protocol::has_trusted_peer(&stream) {
            return Err(io::Error::other("another user listens there"));
        }
        protocol::send(&stream, request.line().as_bytes())?;
        let mut answer = Vec::new();
        (&stream).read_to_end(&mut answer)?;
        Ok((JobAnswer::decode(&answer).ok_or(io::ErrorKind::UnexpectedEof)?, stream))
    }
}

pub fn stream_socket(flags: SockFlag) -> io::Result<OwnedFd> {
    Ok(socket::socket(AddressFamily::Unix, SockType::Stream, flags | SockFlag::SOCK_CLOEXEC, None)?)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use sjoule_energy::accounts::phases::LONGEST_NAME;

    use super::*;

    #[test]
    fn a_mark_is_read_however_its_line_ends_and_anything_else_gets_a_reason() {
        for line in ["mark load data\n", "mark load data", " mark  load data \r\nend\n"] {
            assert_eq!(JobRequest::parse(line.as_bytes()), Ok(JobRequest::Mark("load data".into())));
        }
        assert_eq!(JobRequest::parse(b"mark \xff\n"), Ok(JobRequest::Mark("\u{fffd}".into())));
        let long = format!("mark {}\n", "a".repeat(LONGEST_REQUEST));
        for (line, reason) in
            [("mark \n", "no name"), ("", "unsupported"), ("end 17", "unsupported"), (&long, "longer")]
        {
            assert!(JobRequest::parse(line.as_bytes()).unwrap_err().contains(reason), "{line}");
        }
    }

    proptest! {
        #![proptest_config(sjoule_energy::testing::seeded())]

        #[test]
        fn any_name_is_sent_as_one_mark_and_a_long_one_stays_too_long(name in "x(.|\n){0,40}x|𝄞{65,2000}") {
            let Ok(JobRequest::Mark(read)) = JobRequest::parse(JobRequest::Mark(name.clone()).line().as_bytes()) else {
                panic!("it is not read as a mark")
            };
            prop_assert!(read == name.replace('\n', "\\n") || read.len().min(name.len()) > LONGEST_NAME);
        }
    }
}
