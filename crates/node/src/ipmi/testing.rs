//! Shorthands for the unit tests.

use std::fs;
use std::path::Path;
use std::time::Duration;

use proptest::test_runner::{Config, RngSeed};

use crate::config::Settings;
use crate::energy::{Energy, Moment, Power};
use crate::ipmi::{self, Bmc, Request, Transport};
use crate::meter::Hardware;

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

/// A BMC that gives the completion code and data that `answer` returns.
pub fn bmc(answer: impl FnMut(&Request) -> (u8, Vec<u8>) + Send + 'static) -> Bmc {
    struct Scripted<F>(F);
    impl<F: FnMut(&Request) -> (u8, Vec<u8>) + Send> Transport for Scripted<F> {
        fn exchange(&mut self, request: &Request) -> Result<(u8, Vec<u8>), ipmi::Error> {
            Ok(self.0(request))
        }
    }
    Bmc::over(Scripted(answer))
}

/// A node with the files under `root`, and a BMC of `maker` that knows only what `answer` does.
pub fn hardware(
    root: &Path,
    maker: u32,
    mut answer: impl FnMut(&Request) -> Option<(u8, Vec<u8>)> + Send + 'static,
) -> Hardware {
    let bmc = bmc(move |request| match (request.netfn, request.command) {
        (6, 1) => (0, [&[0; 6][..], &maker.to_le_bytes(), &[0]].concat()),
        _ => answer(request).unwrap_or((0xC1, Vec::new())),
    });
    Hardware { root: root.into(), bmc: bmc.into(), ..Hardware::new(Settings::default()) }
}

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

/// Waits for what another thread must do. Only a hang makes the limit matter.
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = std::time::Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(std::time::Instant::now() < deadline, "it never came to pass that {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}
