//! What can go wrong, with its remedy. No error holds the login, or any text of a reply but its links.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use sjoule_energy::Fault;

use crate::config::Fingerprint;
use crate::text::Unusable;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {key}={}: {source}", path.display())]
    Unreadable { key: &'static str, path: PathBuf, source: io::Error },
    #[error("{key} is not used, because {}", why.cause)]
    BadFile { key: &'static str, why: Unusable },
    #[error("nothing was sent to the BMC, because its certificate {why}; its fingerprint is {fingerprint}")]
    Untrusted { fingerprint: Fingerprint, why: String },
    #[error("TLS with the BMC failed: {0}")]
    Tls(String),
    #[error("cannot reach the BMC at {url}: {cause}")]
    Connection { url: String, cause: String },
    #[error("the BMC did not answer within {} s", .0.as_secs())]
    Timeout(Duration),
    #[error("the BMC asks for a login (HTTP {0})")]
    LoginNeeded(u16),
    #[error(
        "the BMC refused the login of EnergyRedfishLogin (HTTP {0}), so it is held back to keep the account from being locked"
    )]
    LoginRefused(u16),
    #[error(
        "the BMC twice gave no answer to the login, so it is held back for ten minutes in case it is wrong"
    )]
    LoginUnanswered,
    #[error("the BMC takes the login, but forbids its account to read {0} (HTTP 403)")]
    Forbidden(String),
    #[error("the BMC answers {path} with HTTP {status}")]
    Status { path: String, status: u16 },
    #[error("the BMC's reply to {path} {problem}")]
    Reply { path: String, problem: String },
    #[error("the BMC points to {0}, which is not part of its own Redfish service and is not followed")]
    ForeignLink(String),
    #[error("still looking for the node among the BMC's {0} chassis")]
    Searching(usize),
    #[error("{0}")]
    Unclear(String),
}

impl Error {
    pub(super) fn reply(path: &str, problem: impl Into<String>) -> Self {
        Self::Reply { path: path.into(), problem: problem.into() }
    }

    /// Whether the service works, and does not have what was asked for, or not for this account.
    pub(super) fn is_missing(&self) -> bool {
        matches!(
            self,
            Self::Status { status: 404 | 405 | 410 | 501, .. } | Self::Reply { .. } | Self::Forbidden(_)
        )
    }

    fn is_denied(&self) -> bool {
        matches!(self, Self::Unreadable { source, .. } if source.kind() == io::ErrorKind::PermissionDenied)
    }

    fn remedy(&self) -> &str {
        match self {
            _ if self.is_denied() => "this needs root",
            Self::Unreadable { .. } => "create the file, or correct the key",
            Self::BadFile { why, .. } => &why.remedy,
            Self::Untrusted { .. } => {
                "if the BMC's own web page or console shows the same, put it in EnergyRedfishFingerprint"
            }
            Self::Tls(_) => "the BMC must offer TLS 1.2 or 1.3 with ECDHE, and an RSA key needs 2048 bits",
            Self::Connection { .. } => "if this lasts, check EnergyRedfishURL and the host's link to its BMC",
            Self::Timeout(_) => "if this lasts, check the link, restart the BMC or raise EnergyIPMITimeout",
            Self::LoginNeeded(_) => "name a file with USER:PASSWORD in EnergyRedfishLogin",
            Self::LoginRefused(_) | Self::LoginUnanswered => {
                "correct the file, or `touch` it once the BMC's account is in order"
            }
            Self::Forbidden(_) => "give the BMC's account a role that may read it",
            Self::Status { status: 429 | 500.., .. } => {
                "it may be starting or busy; if this lasts, restart it"
            }
            Self::Searching(_) => "the next try goes on from there",
            Self::Unclear(_) => "name the node's own in EnergyRedfishSensor",
            Self::Status { .. } | Self::Reply { .. } | Self::ForeignLink(_) => {
                "if this lasts, check EnergyRedfishURL, and name the node's figure in EnergyRedfishSensor"
            }
        }
    }
}

/// The site has named this BMC, so whatever keeps it from being read is a failure and never an absence.
impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        let cause = error.to_string();
        if error.is_denied() { Self::denied(cause) } else { Self::failing(cause) }.with_remedy(error.remedy())
    }
}
