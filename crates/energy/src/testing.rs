//! Shorthands for the tests and the benchmarks.

use std::time::Duration;

use proptest::test_runner::{Config, RngSeed};

use crate::{Energy, GPUS_ALONE, Ledger, Moment, Power, Rules};

/// A proptest configuration that tries the same cases at every run. `PROPTEST_CASES` asks for more of them.
pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(0x5105), failure_persistence: None, ..Config::default() }
}

pub fn joules(count: u64) -> Energy {
    Energy::from_whole(count)
}

pub fn watts(count: u64) -> Power {
    Power::from_whole(count)
}

/// A moment on a test's own clock, which starts an hour after the boot.
pub fn at(seconds: f64) -> Moment {
    Moment::BOOT + Duration::from_micros(((3600.0 + seconds) * 1e6).round() as u64)
}

/// The rules of the default settings.
pub fn default_rules() -> Rules {
    let meters = "xcc aem cray dcmi nm dell sdr powernv hwmon mi300a rapl hsmp ampere";
    Rules { order: meters.split(' ').chain([GPUS_ALONE]).map(String::from).collect(), ..Rules::default() }
}

/// What remains of `ledger` when it has been stored and read again.
pub fn as_stored(ledger: &Ledger) -> Ledger {
    let Ledger { estimator, verdicts, events, past_shares, .. } = Ledger::default();
    Ledger { estimator, verdicts, events, past_shares, ..ledger.clone() }
}
