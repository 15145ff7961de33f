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

/// How long a test waits for something that should come at once. Only a failing test waits it out.
pub const PATIENCE: Duration = Duration::from_secs(90);

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = std::time::Instant::now() + PATIENCE;
    while !holds() {
        assert!(std::time::Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(25));
    }
}

/// A temporary folder in memory, as /run is. It sets the umask: under 002, sjoule would not trust the folder.
#[cfg(test)]
pub fn tempdir() -> tempfile::TempDir {
    nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o022));
    tempfile::tempdir_in("/dev/shm").unwrap()
}
