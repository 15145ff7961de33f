//! Fetches records from the BMC's sensor data repository. ipmi-rs can too, but it makes no reservation.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;
use sjoule_energy::Moment;

use super::{Bmc, Error, Request, field, u16_at};
use crate::os;

const HEADER: u8 = 5;
/// What every BMC can return at once.
const CHUNK: u8 = 16;
const LAST_RECORD: u16 = 0xFFFF;
const RESERVATION_CANCELLED: u8 = 0xC5;

/// A scan of the repository ends at these limits, because a BMC's list of records may have no end.
const MOST_RECORDS: usize = 2048;
const LONGEST_SCAN: Duration = Duration::from_secs(120);
/// A scan takes seconds, so its records are used again for this long.
const KEPT_FOR: Duration = Duration::from_secs(600);

/// A scan of the repository, finished or not.
#[derive(Default)]
struct Scan {
    records: Vec<Vec<u8>>,
    visited: Vec<u16>,
    next: u16,
    began: Moment,
}

impl Scan {
    fn is_finished(&self) -> bool {
        self.next == LAST_RECORD || self.visited.contains(&self.next) || self.visited.len() >= MOST_RECORDS
    }

    fn resume(&mut self, bmc: &Bmc, kind: u8) -> Result<(), Error> {
        let (mut repository, deadline) = (Repository::reserve(bmc)?, os::now() + LONGEST_SCAN);
        while !self.is_finished() {
            if os::now() > deadline {
                return Err(Error::Timeout(LONGEST_SCAN));
            }
            let (record, next) = repository.record(self.next, kind)?;
            // Id 0 is another name for the first record, so a loop in the list can bring that one twice.
            self.records.extend(record.filter(|record| !self.records.contains(record)));
            self.visited.push(std::mem::replace(&mut self.next, next));
        }
        Ok(())
    }
}

/// What has been read of the repository, by type of record.
#[derive(Default)]
pub struct RecordCache(Mutex<BTreeMap<u8, Scan>>);

impl RecordCache {
    /// All records of type `kind`. After a timeout, the next call goes on where this one stopped.
    pub fn records(&self, bmc: &Bmc, kind: u8) -> Result<Vec<Vec<u8>>, Error> {
        let kept = self.0.lock().remove(&kind).filter(|scan| os::now().since(scan.began) < KEPT_FOR);
        let mut scan = kept.unwrap_or_else(|| Scan { began: os::now(), ..Scan::default() });
        let outcome = if scan.is_finished() { Ok(()) } else { scan.resume(bmc, kind) };
        let records = scan.records.clone();
        if !outcome.as_ref().is_err_and(Error::is_reply) {
            self.0.lock().insert(kind, scan);
        }
        outcome.map(|()| records)
    }
}

/// Reads records in parts. The BMC cancels the reservation if a record changes between two parts.
pub struct Repository<'a> {
    bmc: &'a Bmc,
    reservation: [u8; 2],
}

impl<'a> Repository<'a> {
    pub fn reserve(bmc: &'a Bmc) -> Result<Self, Error> {
        Ok(Self {
            bmc,
            reservation: bmc.ask_with_retries(&Request::new(0x0A, 0x22, &[]), |reply| field(reply, 0))?,
        })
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
                // The record is shorter than its header says. Keep what there is, and go on to the next.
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
        // A damaged reply would lose a sensor, or end the scan early. An odd one is accepted only if it comes twice.
        let mut seen = Vec::new();
        let reply = self.bmc.ask_with_retries(&request, |reply| {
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
