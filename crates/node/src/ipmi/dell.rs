//! Dell iDRAC: watts, and a counter of whole watt-hours.

use sjoule_energy::{Energy, Odometer, Power};

use super::{Error, Request, u32_at, watts_at};

pub const MAKERS: &[u32] = &[674];

pub fn power_request() -> Request {
    Request::new(0x30, 0xB3, &[0x0A, 0])
}

pub fn decode_power(reply: &[u8]) -> Result<Power, Error> {
    watts_at(reply, 0)
}

pub fn odometer_request() -> Request {
    Request::new(0x30, 0x9C, &[0x07, 0x01])
}

pub fn decode_odometer(reply: &[u8]) -> Result<Odometer, Error> {
    let resolution = Energy::from_whole(3600);
    Ok(Odometer { energy: resolution.scaled(u32_at(reply, 4)?.into(), 1), resolution })
}
