//! The envelope of every file and message, in all formats.
//!
//! | Offset | Bytes | |
//! |---|---|---|
//! | 0 | 6 | `sjoule` |
//! | 6 | 1 | What it holds: see [`Stored::KIND`] |
//! | 7 | 1 | The format's version |
//! | 8 | 4 | The length of the rest, little-endian |
//! | 12 | 4 | The CRC-32 of the rest |
//! | 16 | 16 | The kernel's boot id |
//! | 32 | | The value |

use std::sync::OnceLock;

use super::codec::{Codec, Error, Reader, Writer};
use super::release02;
use crate::energy::{Ledger, StepInfo, Summary};

const MAGIC: &[u8; 6] = b"sjoule";
const VERSION: u8 = 2;
const HEADER: usize = 16;

pub type BootId = [u8; 16];

/// A value that is a whole file or message.
pub trait Stored: Codec {
    const KIND: u8;

    /// Takes over what an earlier release stored under retired tags. `input` is at the value's start.
    fn migrate(&mut self, _input: &mut Reader<'_>) -> Result<(), Error> {
        Ok(())
    }
}

impl Stored for Ledger {
    const KIND: u8 = b'L';

    fn migrate(&mut self, input: &mut Reader<'_>) -> Result<(), Error> {
        release02::migrate(self, input)
    }
}

impl Stored for Summary {
    const KIND: u8 = b'S';
}

impl Stored for StepInfo {
    const KIND: u8 = b'C';
}

#[derive(Clone, Debug, PartialEq)]
pub struct Decoded<T> {
    pub value: T,
    pub boot: BootId,
    /// False if a later release wrote it, with fields or variants that this one does not know.
    pub is_complete: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Damage {
    #[error("it is cut short")]
    Short,
    #[error("it holds something else")]
    Foreign,
    #[error("it is in format {0}, which this release does not know")]
    Version(u8),
    #[error("its checksum is wrong")]
    Checksum,
    #[error("its content is malformed")]
    Malformed,
}

/// Monotonic times mean nothing across a reboot, and this tells one boot from the next.
pub fn boot_id() -> BootId {
    static ID: OnceLock<BootId> = OnceLock::new();
    *ID.get_or_init(|| {
        let text = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        u128::from_str_radix(&text.trim().replace('-', ""), 16).unwrap_or(0).to_be_bytes()
    })
}

pub fn seal(kind: u8, version: u8, boot: BootId, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&MAGIC[..], &[kind, version], &[0; 8], &boot, value].concat();
    let (header, rest) = bytes.split_at_mut(HEADER);
    header[8..12].copy_from_slice(&(rest.len() as u32).to_le_bytes());
    header[12..].copy_from_slice(&crc32fast::hash(rest).to_le_bytes());
    bytes
}

/// The boot id and the value's bytes. Bytes after the envelope are ignored: files are written in place.
pub fn unseal(bytes: &[u8], kind: u8, version: u8) -> Result<(BootId, &[u8]), Damage> {
    let (header, rest) = bytes.split_first_chunk::<HEADER>().ok_or(Damage::Short)?;
    let word = |at: usize| u32::from_le_bytes([header[at], header[at + 1], header[at + 2], header[at + 3]]);
    if !header.starts_with(MAGIC) || header[6] != kind {
        return Err(Damage::Foreign);
    }
    if header[7] != version {
        return Err(Damage::Version(header[7]));
    }
    let rest = rest.get(..word(8) as usize).ok_or(Damage::Short)?;
    if crc32fast::hash(rest) != word(12) {
        return Err(Damage::Checksum);
    }
    rest.split_first_chunk().map(|(boot, value)| (*boot, value)).ok_or(Damage::Short)
}

pub fn encode<T: Stored>(value: &T, boot: BootId) -> Vec<u8> {
    let mut out = Writer::new(Vec::new());
    value.write(&mut out);
    seal(T::KIND, VERSION, boot, out.writer())
}

pub fn decode<T: Stored>(bytes: &[u8]) -> Result<Decoded<T>, Damage> {
    let (boot, value) = unseal(bytes, T::KIND, VERSION)?;
    let reader = || Reader { cbor: minicbor::Decoder::new(value), is_complete: true };
    let mut input = reader();
    let mut value = T::read(&mut input).map_err(|_| Damage::Malformed)?;
    value.migrate(&mut reader()).map_err(|_| Damage::Malformed)?;
    Ok(Decoded { value, boot, is_complete: input.is_complete })
}
