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

use sjoule_energy::{Ledger, StepInfo, Summary};

use super::codec::{Codec, Error, Reader, Writer};
use super::release02;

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
    let mut bytes = Vec::new();
    seal_into(&mut bytes, [kind, version], boot, |bytes| bytes.extend_from_slice(value));
    bytes
}

fn seal_into(bytes: &mut Vec<u8>, kind_and_version: [u8; 2], boot: BootId, write: impl FnOnce(&mut Vec<u8>)) {
    bytes.clear();
    [&MAGIC[..], &kind_and_version, &[0; 8], &boot]
        .into_iter()
        .for_each(|part| bytes.extend_from_slice(part));
    write(bytes);
    let (header, rest) = bytes.split_at_mut(HEADER);
    header[8..12].copy_from_slice(&(rest.len() as u32).to_le_bytes());
    header[12..].copy_from_slice(&crc32fast::hash(rest).to_le_bytes());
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
    let mut bytes = Vec::new();
    encode_into(&mut bytes, value, boot);
    bytes
}

/// A message carries no boot id: the connection itself shows that both ends are of one boot.
pub fn message(value: &impl Stored) -> Vec<u8> {
    encode(value, BootId::default())
}

/// The value in a message, if it is of this kind.
pub fn value<T: Stored>(message: &[u8]) -> Option<T> {
    decode(message).ok().map(|message| message.value)
}

/// Replaces `bytes`, and keeps their memory. The ledger of a node with many jobs is large, and is written each second.
pub fn encode_into<T: Stored>(bytes: &mut Vec<u8>, value: &T, boot: BootId) {
    seal_into(bytes, [T::KIND, VERSION], boot, |bytes| {
        let mut out = Writer::new(std::mem::take(bytes));
        value.write(&mut out);
        *bytes = out.into_writer();
    });
}

pub fn decode<T: Stored>(bytes: &[u8]) -> Result<Decoded<T>, Damage> {
    let (boot, value) = unseal(bytes, T::KIND, VERSION)?;
    let reader = || Reader { cbor: minicbor::Decoder::new(value), is_complete: true };
    let mut input = reader();
    let mut value = T::read(&mut input).map_err(|_| Damage::Malformed)?;
    value.migrate(&mut reader()).map_err(|_| Damage::Malformed)?;
    Ok(Decoded { value, boot, is_complete: input.is_complete })
}
