use proptest::prelude::*;

use super::*;
use crate::energy::{Coverage, Part, Reading, Sample, Value};
use crate::state::protocol::{Reply, Request};
use crate::testing::{at, joules, seeded};

/// Written by the first release, on a shared node with RAPL, a GPU and a failing BMC. Never regenerate
/// these: they are what is on a node's disk, and in its running steps, during an upgrade.
const LEDGER_1: &[u8] = include_bytes!("../../../tests/fixtures/format-1/ledger");
const SUMMARY_1: &[u8] = include_bytes!("../../../tests/fixtures/format-1/summary");
const MARK_1: &[u8] = include_bytes!("../../../tests/fixtures/format-1/mark");
const REQUEST_1: &[u8] = include_bytes!("../../../tests/fixtures/format-1/request");
const REPLY_1: &[u8] = include_bytes!("../../../tests/fixtures/format-1/reply");

/// Decodes `bytes`, and checks that this release writes what the first one can read.
fn opened<T: Stored>(bytes: &[u8]) -> T {
    let (value, boot) = decode::<T>(bytes).unwrap();
    let written = encode(&value, boot);
    assert!(written[..8] == bytes[..8] && written[HEADER..].starts_with(&bytes[HEADER..]));
    value
}

#[test]
fn the_first_format_opens_whole_and_its_step_goes_on() {
    let (ledger, info) = (opened::<Ledger>(LEDGER_1), opened::<StepInfo>(MARK_1));
    assert_eq!(
        encode(&ledger.summary(at(20.0)).coarse(), [0; 16]),
        encode(&opened::<Summary>(SUMMARY_1), [0; 16])
    );
    assert_eq!(opened::<Request>(REQUEST_1).info.as_ref(), Some(&info));
    assert_eq!(opened::<Reply>(REPLY_1).statement, ledger.statement(info.id, at(20.0)));
    assert_eq!(ledger.statement(info.id, at(20.0)).unwrap().energy, joules(4000));

    let rules = ledger.rules().clone();
    let mut ledger = ledger.resume(rules, at(30.0));
    let sample = Sample::counted("package-0", Part::Cpu, Ok(Value::counter(joules(3000))));
    assert!(ledger.record("rapl", &Reading::new(Coverage::Processors, vec![sample]), at(30.0), at(30.0)));
    assert_eq!(ledger.statement(info.id, at(30.0)).unwrap().energy, joules(8000));
}

#[test]
fn what_a_later_release_appends_is_ignored() {
    #[derive(BorshSerialize, BorshDeserialize)]
    struct Later(StepInfo, u64);
    impl Stored for Later {
        const KIND: u8 = StepInfo::KIND;
    }
    let info = opened::<StepInfo>(MARK_1);
    assert_eq!(decode(&encode(&Later(info.clone(), 7), [1; 16])), Ok((info, [1; 16])));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_damage_is_noticed(index in 0..LEDGER_1.len(), flip in 1..=u8::MAX) {
        let mut bytes = LEDGER_1.to_vec();
        bytes[index] ^= flip;
        prop_assert!(decode::<Ledger>(&bytes).is_err() && decode::<Ledger>(&LEDGER_1[..index]).is_err());
    }
}
