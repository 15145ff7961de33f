//! Runs each fuzz target on its files in `samples/`, whole and with random damage. What the fuzzer has found is kept there.

mod targets;

use std::fs;
use std::path::Path;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::TestRunner;
use sjoule_energy::testing::seeded;

/// One of `samples`, with a few short runs of bytes replaced.
fn damaged(samples: Vec<Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    let byte = prop_oneof![4 => select(&b"0123456789,;|.:-/ \"\n\r"[..]), 1 => any::<u8>()];
    let edit = (any::<Index>(), 0..3_usize, prop::collection::vec(byte, 0..3));
    (select(samples), prop::collection::vec(edit, 1..5)).prop_map(|(mut bytes, edits)| {
        for (at, length, noise) in edits {
            let at = at.index(bytes.len() + 1);
            bytes.splice(at..(at + length).min(bytes.len()), noise);
        }
        bytes
    })
}

fn check(name: &str, target: fn(&[u8])) -> std::io::Result<()> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/samples").join(name);
    let mut samples =
        folder.read_dir()?.map(|entry| fs::read(entry?.path())).collect::<Result<Vec<_>, _>>()?;
    samples.sort();
    samples.iter().for_each(|sample| target(sample));
    let outcome = TestRunner::new(seeded()).run(&damaged(samples), |bytes| {
        target(&bytes);
        Ok(())
    });
    outcome.map_err(std::io::Error::other)
}

/// The compiler reports a target that is missing here as unused.
macro_rules! tests {
    ($($target:ident)*) => {$(
        #[test]
        fn $target() -> std::io::Result<()> {
            check(stringify!($target), targets::$target)
        }
    )*};
}

tests! {
    bmc_replies job_requests kernel_files rate_files records redfish_replies sacct_output settings slurm_conf
    stored_state tables times_and_hosts traces
}
