//! DCMI's Get Power Reading, which most BMCs have.

use sjoule_energy::Power;

use super::{Error, Request, field, watts_at};

const GROUP: u8 = 0xDC;
const MEASURING: u8 = 0x40;

/// Plain mode, or enhanced mode over one of the BMC's averaging periods.
pub fn power_request(period: Option<u8>) -> Request {
    Request::new(0x2C, 0x02, &period.map_or([GROUP, 1, 0, 0], |period| [GROUP, 2, period, 0]))
}

/// The current watts, and whether the BMC says that it is measuring. Its "average" may span a month.
pub fn decode_power(reply: &[u8]) -> Result<(Power, bool), Error> {
    let [state] = field(checked(reply)?, 17)?;
    Ok((watts_at(reply, 1)?, state & MEASURING != 0))
}

pub fn periods_request() -> Request {
    Request::new(0x2C, 0x01, &[GROUP, 5])
}

/// The shortest period of enhanced mode. Each has a count in its low six bits, and a unit above them.
pub fn decode_shortest_period(reply: &[u8]) -> Result<Option<u8>, Error> {
    let [count] = field(checked(reply)?, 4)?;
    let periods = reply.get(5..5 + usize::from(count)).ok_or(Error::Length(reply.len()))?;
    let seconds = |period: &u8| u32::from(period & 0x3F) * [1, 60, 3600, 86_400][usize::from(period >> 6)];
    Ok(periods.iter().copied().min_by_key(seconds))
}

fn checked(reply: &[u8]) -> Result<&[u8], Error> {
    if field(reply, 0)? == [GROUP] { Ok(reply) } else { Err(Error::Nonsense("not DCMI's group")) }
}
