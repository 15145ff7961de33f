//! How the ledger, its summary and the steps' messages are stored and sent.
//!
//! | Offset | Bytes | |
//! |---|---|---|
//! | 0 | 6 | `sjoule` |
//! | 6 | 1 | What it holds: see [`Stored::KIND`] |
//! | 7 | 1 | The format's version |
//! | 8 | 4 | The length of the rest, little-endian |
//! | 12 | 4 | The CRC-32 of the rest |
//! | 16 | 16 | The kernel's boot id |
//! | 32 | | The value, in [Borsh](https://borsh.io) |
//!
//! Bytes after the value are ignored. Steps outlive an upgrade and keep the old plugin loaded, so a later
//! release adds fields at the end and keeps the version; `tests/fixtures` holds it to that.

use std::sync::OnceLock;

use borsh::{BorshDeserialize, BorshSerialize};

use crate::energy::{Fault, FaultKind, Ledger, StepInfo, Summary};

const MAGIC: &[u8; 6] = b"sjoule";
const VERSION: u8 = 1;
const HEADER: usize = 16;

pub type BootId = [u8; 16];

pub trait Stored: BorshSerialize + BorshDeserialize {
    const KIND: u8;
}

impl Stored for Ledger {
    const KIND: u8 = b'L';
}

impl Stored for Summary {
    const KIND: u8 = b'S';
}

impl Stored for StepInfo {
    const KIND: u8 = b'C';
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

pub fn encode<T: Stored>(value: &T, boot: BootId) -> Vec<u8> {
    let mut bytes = [&MAGIC[..], &[T::KIND, VERSION], &[0; 8], &boot].concat();
    // Writing to a vector cannot fail.
    let _ = value.serialize(&mut bytes);
    let (header, rest) = bytes.split_at_mut(HEADER);
    header[8..12].copy_from_slice(&(rest.len() as u32).to_le_bytes());
    header[12..].copy_from_slice(&crc32fast::hash(rest).to_le_bytes());
    bytes
}

pub fn decode<T: Stored>(bytes: &[u8]) -> Result<(T, BootId), Damage> {
    let (header, rest) = bytes.split_first_chunk::<HEADER>().ok_or(Damage::Short)?;
    let word = |at: usize| u32::from_le_bytes([header[at], header[at + 1], header[at + 2], header[at + 3]]);
    if !header.starts_with(MAGIC) || header[6] != T::KIND {
        return Err(Damage::Foreign);
    }
    if header[7] != VERSION {
        return Err(Damage::Version(header[7]));
    }
    let rest = rest.get(..word(8) as usize).ok_or(Damage::Short)?;
    if crc32fast::hash(rest) != word(12) {
        return Err(Damage::Checksum);
    }
    let (boot, mut value) = rest.split_first_chunk().ok_or(Damage::Short)?;
    Ok((T::deserialize(&mut value).map_err(|_| Damage::Malformed)?, *boot))
}

impl BorshSerialize for Fault {
    fn serialize<W: std::io::Write>(&self, out: &mut W) -> std::io::Result<()> {
        let index = FAULT_KINDS.iter().position(|&kind| kind == self.kind).unwrap_or(2);
        (index as u8, self.to_string()).serialize(out)
    }
}

impl BorshDeserialize for Fault {
    fn deserialize_reader<R: std::io::Read>(input: &mut R) -> std::io::Result<Self> {
        let (index, text) = <(u8, String)>::deserialize_reader(input)?;
        Ok(Self::new(FAULT_KINDS.get(usize::from(index)).copied().unwrap_or_default(), text))
    }
}

const FAULT_KINDS: [FaultKind; 4] =
    [FaultKind::Absent, FaultKind::Unsupported, FaultKind::Failing, FaultKind::Unreachable];

#[cfg(test)]
mod tests;
