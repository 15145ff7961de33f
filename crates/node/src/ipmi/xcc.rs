//! Lenovo XClarity Controller: an energy counter, or watts on later models.

use sjoule_energy::{Counter, Energy, Power, Value, Wrap};

use super::{Error, Request, u16_at, u32_at, watts_at};

/// Lenovo, and IBM's two numbers.
pub const MAKERS: &[u32] = &[19046, 20301, 2];

pub fn energy_request() -> Request {
    Request::new(0x3A, 0x32, &[4, 2, 0, 0, 0])
}

pub fn tray_request() -> Request {
    Request::new(0x3A, 0x32, &[4, 8, 0, 0, 0])
}

/// The SD650's counter (14 bytes) or the SD650 V2's watts (38). The BMC's timestamps are never used.
pub fn decode_energy(reply: &[u8]) -> Result<Value, Error> {
    let (count, whole, thousandths) = (u16_at(reply, 0)?, u32_at(reply, 2)?, u16_at(reply, 6)?);
    let amount = u64::from(whole) * 1000 + u64::from(thousandths);
    match reply.len() {
        14 | 38 if whole == u32::MAX && thousandths == u16::MAX => Err(Error::Nonsense("all ones")),
        // Close to the end of the range, zeros would look like a wrap.
        14 if amount == 0 => Err(Error::Nonsense("zeros")),
        14 => {
            let wrap = Wrap { range: Energy::from_whole(1 << 32), ceiling: None };
            Ok(Value::Counter(Counter { energy: Energy::from_milli(amount), wrap: Some(wrap) }))
        }
        38 if count == 0 => Err(Error::Nonsense("no samples")),
        38 => Ok(Value::watts(Power::from_milli(amount).scaled(1, count.into()))),
        length => Err(Error::Length(length)),
    }
}

/// The two halves of an SD650-N tray.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tray {
    pub node: Power,
    pub gpus: Power,
}

pub fn decode_tray(reply: &[u8]) -> Result<Tray, Error> {
    if reply.len() != 14 {
        return Err(Error::Length(reply.len()));
    }
    Ok(Tray { node: watts_at(reply, 6)?, gpus: watts_at(reply, 8)? })
}
