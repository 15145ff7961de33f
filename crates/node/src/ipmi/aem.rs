//! IBM and Lenovo Active Energy Manager, version 2: 64-bit counters of millijoules.

use sjoule_energy::Energy;

use super::{Error, Request, field};

/// The IANA numbers under which the commands are offered: Lenovo's, then IBM's.
pub const IDS: [[u8; 3]; 2] = [[0x66, 0x4A, 0x00], [0x4D, 0x4F, 0x00]];

/// The counters, best first: what the supplies draw, then what they deliver.
pub const REGISTERS: [u8; 2] = [1, 0];

pub fn find_request(id: [u8; 3]) -> Request {
    Request::new(0x2E, 0x82, &[id[0], id[1], id[2], 0, 0, 1])
}

/// The handle of the first instance; `None` if there is none.
pub fn decode_find(id: [u8; 3], reply: &[u8]) -> Result<Option<u8>, Error> {
    let [instances, _major, _minor, handle] = field(checked(id, reply)?, 3)?;
    Ok((instances > 0).then_some(handle))
}

pub fn read_request(id: [u8; 3], handle: u8, register: u8) -> Request {
    Request::new(0x2E, 0x81, &[id[0], id[1], id[2], handle, 0x01, 0x82, register, 8])
}

pub fn decode_energy(id: [u8; 3], reply: &[u8]) -> Result<Energy, Error> {
    match u64::from_be_bytes(field(checked(id, reply)?, 3)?) {
        0 => Err(Error::Nonsense("zeros")),
        u64::MAX => Err(Error::Nonsense("all ones")),
        millijoules => Ok(Energy::from_milli(millijoules)),
    }
}

fn checked(id: [u8; 3], reply: &[u8]) -> Result<&[u8], Error> {
    if field(reply, 0)? == id { Ok(reply) } else { Err(Error::Nonsense("another maker's id")) }
}
