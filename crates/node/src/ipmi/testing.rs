//! Replies and records for the tests' BMCs.

pub fn xcc_counter(millijoules: u64) -> Vec<u8> {
    let (whole, rest) = ((millijoules / 1000) as u32, (millijoules % 1000) as u16);
    [&[0; 2][..], &whole.to_le_bytes(), &rest.to_le_bytes(), &[0; 6]].concat()
}

pub fn xcc_watts(count: u16, sum: u32) -> Vec<u8> {
    [&count.to_le_bytes()[..], &sum.to_le_bytes(), &[0; 32]].concat()
}

/// A full sensor record whose sensor has the record's number, and reads in watts as they are.
pub fn sdr_record(id: u8, entity: u8, name: &str) -> Vec<u8> {
    let mut record = [&[0; 48], name.as_bytes()].concat();
    let length = record.len() as u8 - 5;
    for (index, byte) in [
        (0, id),
        (3, 1),
        (4, length),
        (5, 0x20),
        (7, id),
        (8, entity),
        (21, 6),
        (24, 1),
        (47, 0xC0 | name.len() as u8),
    ] {
        record[index] = byte;
    }
    record
}
