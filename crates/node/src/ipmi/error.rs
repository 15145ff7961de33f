//! What can go wrong with a request, in words that an administrator can act on.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use sjoule_energy::Fault;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no IPMI device at {}", .0.display())]
    NoDevice(PathBuf),
    #[error("cannot open {}: {source}", path.display())]
    Open { path: PathBuf, source: io::Error },
    #[error("the BMC did not answer within {} s", (.0.as_secs_f64() * 10.0).round() / 10.0)]
    Timeout(Duration),
    /// The request was not sent.
    #[error("the controller behind the BMC has not answered lately")]
    Unanswered,
    #[error("the BMC answers other commands, and ignores this one")]
    Ignored,
    #[error("the BMC gives different replies to the same request")]
    Damaged,
    #[error("the BMC is another maker's (IANA number {0})")]
    OtherMaker(u32),
    #[error("the IPMI driver failed: {0}")]
    Driver(io::Error),
    #[error("the BMC {} (completion code {:#04X})", meaning(*.0), .0)]
    Code(u8),
    #[error("the BMC's reply of {0} bytes does not have the expected form")]
    Length(usize),
    #[error("the BMC's reply holds no measurement ({0})")]
    Nonsense(&'static str),
}

pub const RESET: &str = "if this lasts, restart it with `ipmitool mc reset cold`";
const FIRMWARE: &str = "if this lasts, update its firmware or choose another EnergySource";

impl Error {
    /// Whether the BMC is saying that it does not have, or will not give, what was asked for.
    pub fn is_refusal(&self) -> bool {
        matches!(self, Self::Ignored | Self::OtherMaker(_))
            || matches!(self, Self::Code(code) if !self.is_temporary() && *code != 0xFF)
    }

    /// Whether the BMC has answered, with a refusal or with useless data. Waiting will not help then.
    pub fn is_reply(&self) -> bool {
        self.is_refusal() || matches!(self, Self::Length(_) | Self::Nonsense(_))
    }

    /// Whether the BMC is saying that it cannot answer just now.
    pub fn is_temporary(&self) -> bool {
        matches!(self, Self::Code(0xC0 | 0xC3 | 0xC4 | 0xCE | 0xD0..=0xD2))
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        let fault = if error.is_refusal() { Self::unsupported(&error) } else { Self::failing(&error) };
        match &error {
            Error::NoDevice(_) => {
                Self::absent(error).with_remedy("load the driver with `modprobe -a ipmi_si ipmi_devintf`")
            }
            Error::Open { source, .. } => match source.kind() {
                io::ErrorKind::PermissionDenied => Self::denied(error),
                io::ErrorKind::ResourceBusy => {
                    fault.with_remedy("the driver allows only 30 users: see who holds it with `fuser`")
                }
                _ => fault.with_remedy("reload the driver with `modprobe -r ipmi_si; modprobe ipmi_si`"),
            },
            Error::Timeout(_) | Error::Unanswered | Error::Code(0xC0 | 0xC3 | 0xC4 | 0xCE | 0xFF) => {
                fault.with_remedy(RESET)
            }
            Error::Code(_) | Error::Ignored | Error::OtherMaker(_) => fault,
            Error::Driver(_) => fault.with_remedy("look for `ipmi_si` in `dmesg`"),
            Error::Length(_) | Error::Nonsense(_) | Error::Damaged => fault.with_remedy(FIRMWARE),
        }
    }
}

fn meaning(code: u8) -> &'static str {
    match code {
        0x6F => "has no licence for this",
        0xC0 | 0xC4 => "is busy",
        0xC1 | 0xC2 => "does not know the command",
        0xC3 => "timed out",
        0xC5 => "cancelled the reservation",
        0xC7..=0xCA | 0xCC | 0xCD => "does not accept the request",
        0xCB => "has no such sensor or record",
        0xD0 | 0xD1 => "is being updated",
        0xD2 => "is starting",
        0xD3 => "cannot reach the controller",
        0xD4 => "denies the command to the host",
        0xD5 | 0xD6 => "cannot do this in its present state",
        _ => "reports an error",
    }
}
