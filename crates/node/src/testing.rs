//! Helpers for the tests and the benchmarks.
#![allow(clippy::unwrap_used, reason = "a failed helper should fail its test")]

use std::fs;
use std::path::Path;
use std::time::Duration;

/// Writes a one-line file of a fixture tree, with the folders above it.
pub fn put(root: &Path, path: &str, content: impl std::fmt::Display) {
    let path = root.join(path);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, format!("{content}\n")).unwrap();
}

/// Waits until `holds` returns true. The time limit is only there to end a test that hangs.
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = std::time::Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(std::time::Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// A temporary folder in memory, as /run is. It sets the umask: under 002, sjoule would not trust the folder.
#[cfg(test)]
pub fn tempdir() -> tempfile::TempDir {
    nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o022));
    tempfile::tempdir_in("/dev/shm").unwrap()
}
