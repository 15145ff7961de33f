//! The sensor data repository: fetching its records, and the few fields that a power sensor needs.
//!
//! ipmi-rs has a parser for these, but it panics on malformed records, converts in f32 with sign
//! errors, and reads without a reservation.

use std::time::Duration;

use super::{Bmc, Error, Request, Target, field, u16_at};
use crate::energy::{Moment, Power};
use crate::os;

pub const FULL_SENSOR: u8 = 0x01;
pub const OEM: u8 = 0xC0;

const HEADER: u8 = 5;
/// What every BMC can return at once.
const CHUNK: u8 = 16;
const LAST_RECORD: u16 = 0xFFFF;
const RESERVATION_CANCELLED: u8 = 0xC5;
const BMC_ADDRESS: u8 = 0x20;
const WATTS: u8 = 6;

/// A walk over the repository is given up here: its links may form a circle.
const MOST_RECORDS: usize = 2048;
const LONGEST_WALK: Duration = Duration::from_secs(120);
/// A walk takes seconds, so its records are used again for this long.
const KEPT_FOR: Duration = Duration::from_secs(600);

/// A walk over the repository, finished or not.
#[derive(Default)]
pub(super) struct Walk {
    records: Vec<Vec<u8>>,
    visited: Vec<u16>,
    next: u16,
    began: Moment,
}

impl Walk {
    fn is_finished(&self) -> bool {
        self.next == LAST_RECORD || self.visited.contains(&self.next) || self.visited.len() >= MOST_RECORDS
    }

    fn resume(&mut self, bmc: &Bmc, kind: u8) -> Result<(), Error> {
        let (mut repository, deadline) = (Repository::reserve(bmc)?, os::now() + LONGEST_WALK);
        while !self.is_finished() {
            if os::now() > deadline {
                return Err(Error::Timeout(LONGEST_WALK));
            }
            let (record, next) = repository.record(self.next, kind)?;
            // Id 0 is another name for the first record, so a circle can bring that one twice.
            self.records.extend(record.filter(|record| !self.records.contains(record)));
            self.visited.push(std::mem::replace(&mut self.next, next));
        }
        Ok(())
    }
}

/// All records of type `kind`. After a timeout, the next call goes on where this one stopped.
pub fn records(bmc: &Bmc, kind: u8) -> Result<Vec<Vec<u8>>, Error> {
    let kept = bmc.walks.lock().remove(&kind).filter(|walk| os::now().since(walk.began) < KEPT_FOR);
    let mut walk = kept.unwrap_or_else(|| Walk { began: os::now(), ..Walk::default() });
    let outcome = if walk.is_finished() { Ok(()) } else { walk.resume(bmc, kind) };
    let records = walk.records.clone();
    if !outcome.as_ref().is_err_and(Error::is_reply) {
        bmc.walks.lock().insert(kind, walk);
    }
    outcome.map(|()| records)
}

/// Reads records under a reservation, which keeps the parts of one from different versions apart.
pub struct Repository<'a> {
    bmc: &'a Bmc,
    reservation: [u8; 2],
}

impl<'a> Repository<'a> {
    pub fn reserve(bmc: &'a Bmc) -> Result<Self, Error> {
        Ok(Self { bmc, reservation: bmc.insist(&Request::new(0x0A, 0x22, &[]), |reply| field(reply, 0))? })
    }

    /// The record `id` if it is of type `kind`, and the id of the next.
    pub fn record(&mut self, id: u16, kind: u8) -> Result<(Option<Vec<u8>>, u16), Error> {
        for _ in 0..2 {
            match self.fetch(id, kind) {
                Err(Error::Code(RESERVATION_CANCELLED)) => *self = Self::reserve(self.bmc)?,
                fetched => return fetched,
            }
        }
        self.fetch(id, kind)
    }

    fn fetch(&self, id: u16, kind: u8) -> Result<(Option<Vec<u8>>, u16), Error> {
        let (mut record, next) = self.part(id, 0, HEADER, None)?;
        let Ok([_, _, _, found, length]) = field(&record, 0) else { return Ok((None, next)) };
        if found != kind {
            return Ok((None, next));
        }
        let end = HEADER.saturating_add(length);
        for offset in (HEADER..end).step_by(CHUNK.into()) {
            match self.part(id, offset, CHUNK.min(end - offset), Some(next)) {
                Ok((part, _)) => record.extend(part),
                // It is shorter than it says. What there is may still do, and the others are not spoiled.
                Err(error) if error.is_refusal() && !matches!(error, Error::Code(RESERVATION_CANCELLED)) => {
                    break;
                }
                Err(error) => return Err(error),
            }
            if record.len() < usize::from(offset) + usize::from(CHUNK) {
                break;
            }
        }
        Ok((Some(record), next))
    }

    /// `next` is the id of the following record, where an earlier part has given it.
    fn part(&self, id: u16, offset: u8, count: u8, next: Option<u16>) -> Result<(Vec<u8>, u16), Error> {
        let request =
            Request::new(0x0A, 0x23, &[self.reservation, id.to_le_bytes(), [offset, count]].concat());
        // A damaged reply would lose a sensor, or end the walk early. An odd one is taken if it comes twice.
        let mut seen = Vec::new();
        let reply = self.bmc.insist(&request, |reply| {
            let is_blank = [0, 0xFF].iter().any(|blank| reply.iter().all(|byte| byte == blank));
            let belongs = next.is_none_or(|next| reply.starts_with(&next.to_le_bytes()));
            let is_sound = !is_blank && belongs && reply.len() >= 2 + usize::from(count);
            let reply = reply.to_vec();
            if is_sound || seen.contains(&reply) {
                return Ok(reply);
            }
            seen.push(reply);
            Err(Error::Damaged)
        })?;
        let next = u16_at(&reply, 0)?;
        Ok((reply.into_iter().skip(2).take(count.into()).collect(), next))
    }
}

/// A sensor that reads watts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sensor {
    pub record_id: u16,
    pub name: String,
    /// IPMI's number for the part that it watches.
    pub entity: u8,
    target: Target,
    number: u8,
    /// 0 unsigned, 1 ones' complement, 2 two's complement.
    format: u8,
    m: i32,
    b: i32,
    b_exponent: i32,
    exponent: i32,
}

impl Sensor {
    /// The sensor of a full sensor record, or why that is not a power sensor. It goes by the unit: some
    /// BMCs give their power sensors the type "current".
    pub fn decode(record: &[u8]) -> Result<Self, &'static str> {
        let fixed: &[u8; 30] = record.first_chunk().ok_or("is cut short")?;
        let (format, rate_or_percent) = (fixed[20] >> 6, fixed[20] & 0x3F);
        if fixed[3] != FULL_SENSOR || fixed[21] != WATTS || rate_or_percent & 1 != 0 || format == 3 {
            return Err("does not read watts");
        }
        if fixed[23] & 0x7F != 0 {
            return Err("is not linear");
        }
        let ten_bits = |low: u8, high: u8| signed(u16::from(high >> 6) << 8 | u16::from(low), 10);
        let length = record.get(47).map_or(0, |code| usize::from(code & 0x1F));
        let name = record.iter().skip(48).take(length).take_while(|&&byte| byte != 0);
        let (owner, channel) = (fixed[5], fixed[6] >> 4);
        Ok(Self {
            record_id: u16::from_le_bytes([fixed[0], fixed[1]]),
            name: name.map(|&byte| if byte.is_ascii_graphic() { byte.into() } else { ' ' }).collect(),
            entity: fixed[8],
            target: Target { bridge: (owner != BMC_ADDRESS).then_some((owner, channel)), lun: fixed[6] & 3 },
            number: fixed[7],
            format,
            m: ten_bits(fixed[24], fixed[25]),
            b: ten_bits(fixed[26], fixed[27]),
            b_exponent: signed((fixed[29] & 0x0F).into(), 4),
            exponent: signed((fixed[29] >> 4).into(), 4),
        })
    }

    pub fn request(&self) -> Request {
        Request::new(0x04, 0x2D, &[self.number]).to(self.target)
    }

    /// The watts in a reply to [`request`](Self::request); `None` if the sensor says that it has no reading.
    pub fn decode_reading(&self, reply: &[u8]) -> Result<Option<Power>, Error> {
        const UNAVAILABLE: u8 = 0x20;
        const SCANNING: u8 = 0x40;
        let [raw, flags] = field(reply, 0)?;
        let x = match self.format {
            0 => i32::from(raw),
            1 => signed(raw.into(), 8) + i32::from(raw >> 7),
            _ => signed(raw.into(), 8),
        };
        let watts = (f64::from(self.m * x) + f64::from(self.b) * 10f64.powi(self.b_exponent))
            * 10f64.powi(self.exponent);
        match flags & (UNAVAILABLE | SCANNING) {
            SCANNING if watts < 0.0 => Err(Error::Nonsense("negative watts")),
            SCANNING => Ok(Some(Power::from_watts(watts))),
            _ => Ok(None),
        }
    }
}

/// The two's complement number in the low `bits` of `value`.
fn signed(value: u16, bits: u32) -> i32 {
    i32::from(value) << (32 - bits) >> (32 - bits)
}
