//! The energy counter in amdgpu's binary `gpu_metrics` file.
//!
//! The layouts are those of `gpu_metrics_v1_N` in the kernel's `kgd_pp_interface.h`. Format 1 is for
//! cards and the MI300A. Formats 2 and 3 are for other APUs, and have no counter.

use sjoule_energy::Energy;

const HEADER: usize = 4;

/// Revision 9 lists tagged fields. These are the id of the counter's, and the code of its type.
const ENERGY_ID: u64 = 7;
const TYPE_U64: u64 = 6;

/// `None` if the table has no counter, or is of a layout that is not known.
pub fn energy(file: &[u8]) -> Option<Energy> {
    let [low, high, 1, revision] = *file.first_chunk::<HEADER>()? else { return None };
    let table = &file[..file.len().min(u16::from_le_bytes([low, high]).into())];
    let raw = match revision {
        1..=4 | 7 | 8 => u64_at(table, 24),
        5 => u64_at(table, 88),
        6 => u64_at(table, 16),
        9 => tagged_energy(table),
        _ => None,
    };
    // The driver sets all bits of a field that it lacks, and the second die of an MI250 gives 0. The unit is 2⁻¹⁶ J.
    let micro = (u128::from(raw.filter(|raw| ![0, u64::MAX].contains(raw))?) * 1_000_000) >> 16;
    Some(Energy::from_micro(i64::try_from(micro).ok()? as u64))
}

/// After a count, each field is a tag and then its values, with no padding. The tag holds the type in
/// bits 20 to 23, the id in bits 10 to 19, and the number of values below them.
fn tagged_energy(table: &[u8]) -> Option<u64> {
    let mut at = HEADER + size_of::<u32>();
    loop {
        let tag = u64_at(table, at)?;
        let (kind, id, count) = (tag >> 20 & 0xF, tag >> 10 & 0x3FF, tag as usize & 0x3FF);
        at += size_of::<u64>();
        if id == ENERGY_ID {
            return u64_at(table, at).filter(|_| kind == TYPE_U64);
        }
        // The types are u8, i8, u16, i16 and so on.
        at += count << (kind / 2);
    }
}

fn u64_at(table: &[u8], offset: usize) -> Option<u64> {
    table.get(offset..)?.first_chunk().copied().map(u64::from_le_bytes)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use sjoule_energy::testing::{joules, seeded};

    use super::*;
    use crate::gpu::fixture::metrics_table;

    #[test]
    fn each_revision_has_the_counter_at_its_own_offset() {
        for (revision, offset) in [(1, 24), (2, 24), (3, 24), (4, 24), (5, 88), (6, 16), (7, 24), (8, 24)] {
            let table = metrics_table(revision, offset, 2800 << 16);
            assert_eq!(energy(&table), Some(joules(2800)), "1.{revision}");
            assert_eq!(energy(&table[..offset + 7]), None, "1.{revision}, cut short");
        }
    }

    #[test]
    fn revision_9_has_tagged_fields() {
        let tag = |unit: u64, kind: u64, id: u64, count: u64| {
            (unit << 24 | kind << 20 | id << 10 | count).to_le_bytes()
        };
        let temperature = [&tag(2, 2, 0, 1)[..], &[41, 0]].concat();
        let clocks = [&tag(1, 4, 33, 3)[..], &[7; 12]].concat();
        let counter = [tag(0, 6, 7, 1), (2800_u64 << 16).to_le_bytes()].concat();
        let table = [&[54, 0, 1, 9, 3, 0, 0, 0][..], &temperature, &clocks, &counter].concat();
        assert_eq!(energy(&table), Some(joules(2800)));
        assert_eq!(energy(&table[..38]), None);
    }

    #[test]
    fn unknown_layouts_and_unfilled_fields_give_no_counter() {
        let mut apu = metrics_table(1, 24, 1 << 20);
        apu[2] = 2;
        let unknown = [0, 10].map(|revision| metrics_table(revision, 24, 1 << 20));
        let unfilled = [0, u64::MAX, u64::MAX - 1].map(|raw| metrics_table(3, 24, raw));
        assert!(unknown.iter().chain(&unfilled).chain([&apu]).all(|table| energy(table).is_none()));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn no_table_panics_or_gives_negative_energy(revision in 0..11_u8, body: Vec<u8>) {
            let table = [&[0xFF, 0xFF, 1, revision][..], &body].concat();
            prop_assert!(energy(&table).is_none_or(|energy| energy >= Energy::ZERO));
        }
    }
}
