//! The login and the certificate authorities, from files that no other user can have written.

use std::fs::{self, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::Error;
use crate::config::files::open_trusted;
use crate::text::Unusable;

/// A distribution's whole bundle of authorities is a quarter of this size.
const LARGEST_FILE: u64 = 1 << 20;

/// It has neither `Debug` nor `Display`, so that it cannot reach a log.
pub struct Login {
    /// The value of the `Authorization` header.
    pub header: String,
    /// Changes when the file does, and says nothing about the password.
    pub version: String,
}

pub fn login(path: &Path) -> Result<Login, Error> {
    const KEY: &str = "EnergyRedfishLogin";
    let bad = |problem, remedy| bad_file(KEY, path, problem, remedy);
    let (bytes, metadata) = read_trusted(KEY, path)?;
    if metadata.mode() & 0o077 != 0 {
        return Err(bad("can be read by other users", "`chmod 600` it, and change the password"));
    }
    let text = bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(&bytes);
    let mut lines = text.split(|byte| b"\r\n".contains(byte)).filter(|line| !line.trim_ascii().is_empty());
    let is_login = |line: &[u8]| {
        line.len() <= 1024 && line[1..].contains(&b':') && !line.iter().any(u8::is_ascii_control)
    };
    match (lines.next(), lines.next()) {
        (Some(line), None) if is_login(line) => Ok(Login {
            header: format!("Basic {}", BASE64_STANDARD.encode(line)),
            version: format!("{}-{}.{}", metadata.ino(), metadata.mtime(), metadata.mtime_nsec()),
        }),
        _ => Err(bad("does not hold a login", "write one line with USER:PASSWORD into it")),
    }
}

pub fn authorities(path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    const KEY: &str = "EnergyRedfishCA";
    let (bytes, _) = read_trusted(KEY, path)?;
    let certificates: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&bytes).collect();
    certificates.ok().filter(|certificates| !certificates.is_empty()).ok_or_else(|| {
        bad_file(KEY, path, "holds no certificates in PEM form", "convert it with `openssl x509 -inform der`")
    })
}

/// A plain file that no other user can have written or replaced.
pub fn read_trusted(key: &'static str, path: &Path) -> Result<(Vec<u8>, Metadata), Error> {
    let unreadable = |source: io::Error| match source.downcast::<Unusable>() {
        Ok(why) => Error::BadFile { key, why },
        Err(source) => Error::Unreadable { key, path: path.into(), source },
    };
    let metadata = fs::metadata(path).map_err(unreadable)?;
    if !metadata.is_file() || metadata.len() > LARGEST_FILE {
        return Err(bad_file(key, path, "is not a plain file of at most 1 MiB", "correct the key"));
    }
    let mut bytes = Vec::new();
    open_trusted(path)
        .and_then(|file| file.take(LARGEST_FILE).read_to_end(&mut bytes))
        .map_err(unreadable)?;
    Ok((bytes, metadata))
}

fn bad_file(key: &'static str, path: &Path, problem: &str, remedy: &str) -> Error {
    Error::BadFile { key, why: Unusable::new(format!("{} {problem}", path.display()), remedy) }
}
