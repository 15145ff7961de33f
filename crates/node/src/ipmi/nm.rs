//! Intel Node Manager, which the BMC bridges to the chipset's management engine.

use sjoule_energy::Power;

use super::{Error, Request, Target, field, watts_at};

const INTEL: [u8; 3] = [0x57, 0x01, 0x00];
const MEASURING: u8 = 0x40;

/// Where nearly all boards have it.
pub const USUAL_TARGETS: [Target; 2] =
    [Target { bridge: Some((0x2C, 6)), lun: 0 }, Target { bridge: Some((0x2C, 0)), lun: 0 }];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Domain {
    Platform = 0,
    Cpu = 1,
    Memory = 2,
}

pub fn statistics_request(target: Target, domain: Domain) -> Request {
    Request::new(0x2E, 0xC8, &[INTEL[0], INTEL[1], INTEL[2], 1, domain as u8, 0]).to(target)
}

pub fn decode_power(reply: &[u8]) -> Result<Power, Error> {
    match (field(reply, 0)?, field(reply, 19)?) {
        (INTEL, [flags]) if flags & MEASURING != 0 => watts_at(reply, 3),
        (INTEL, _) => Err(Error::Nonsense("Node Manager is not measuring")),
        _ => Err(Error::Nonsense("another maker's id")),
    }
}

/// Node Manager's address, if `record` is Intel's OEM SDR that gives it.
pub fn decode_discovery(record: &[u8]) -> Option<Target> {
    let [_, _, _, kind, _, a, b, c, subtype, _, address, channel] = *record.first_chunk()?;
    (kind == super::sdr::OEM && [a, b, c] == INTEL && subtype == 0x0D)
        .then_some(Target { bridge: Some((address & 0xFE, channel >> 4)), lun: channel & 3 })
}
