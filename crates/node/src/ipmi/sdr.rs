//! Power sensors: the few fields that they need from their records in the sensor data repository.
//!
//! ipmi-rs has a parser for these, but it panics on malformed records, and converts in f32 with sign errors.

use sjoule_energy::Power;

use super::{Error, Request, Target, field};

pub const FULL_SENSOR: u8 = 0x01;
pub const OEM: u8 = 0xC0;

const BMC_ADDRESS: u8 = 0x20;
const WATTS: u8 = 6;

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
