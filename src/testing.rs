//! Shorthands for the unit tests.

use std::fs;
use std::path::Path;
use std::time::Duration;

use proptest::test_runner::{Config, RngSeed};

use crate::energy::{Energy, Moment, Power};

/// The same cases at every run. `PROPTEST_CASES` asks for more of them.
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

/// Writes a one-line file of a fixture tree, with the folders above it.
pub fn put(root: &Path, path: &str, content: impl std::fmt::Display) {
    let path = root.join(path);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, format!("{content}\n")).unwrap();
}
