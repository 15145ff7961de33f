//! Talks to the BMC through the kernel's IPMI driver. Each command family has a pure codec beside this file.
#![forbid(unsafe_code)]

pub(crate) mod aem;
mod bmc;
pub mod chassis;
pub(crate) mod dcmi;
pub(crate) mod dell;
mod driver;
mod error;
pub(crate) mod nm;
pub(crate) mod repository;
pub(crate) mod sdr;
#[cfg(test)]
pub mod testing;
mod timeouts;
pub(crate) mod xcc;

pub use bmc::Bmc;
pub use driver::{Transport, USUAL_DEVICES};
pub use error::Error;
pub(crate) use error::RESET;

/// Who a request is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    /// Another controller's IPMB address and channel; `None` for the BMC itself.
    pub bridge: Option<(u8, u8)>,
    pub lun: u8,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    pub target: Target,
    pub netfn: u8,
    pub command: u8,
    pub data: Vec<u8>,
}

impl Request {
    pub fn new(netfn: u8, command: u8, data: &[u8]) -> Self {
        Self { target: Target { bridge: None, lun: 0 }, netfn, command, data: data.into() }
    }

    pub fn to(self, target: Target) -> Self {
        Self { target, ..self }
    }
}

/// The `N` bytes of `reply` at `offset`.
fn field<const N: usize>(reply: &[u8], offset: usize) -> Result<[u8; N], Error> {
    reply.get(offset..).and_then(<[u8]>::first_chunk).copied().ok_or(Error::Length(reply.len()))
}

fn u16_at(reply: &[u8], offset: usize) -> Result<u16, Error> {
    field(reply, offset).map(u16::from_le_bytes)
}

fn u32_at(reply: &[u8], offset: usize) -> Result<u32, Error> {
    field(reply, offset).map(u32::from_le_bytes)
}

/// The watts in the 16 bits at `offset`. A BMC that has no reading sets all bits.
fn watts_at(reply: &[u8], offset: usize) -> Result<sjoule_energy::Power, Error> {
    match u16_at(reply, offset)? {
        u16::MAX => Err(Error::Nonsense("all ones")),
        watts => Ok(sjoule_energy::Power::from_whole(watts.into())),
    }
}

#[cfg(test)]
mod tests;
