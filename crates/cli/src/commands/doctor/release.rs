//! Checks which Slurm is installed.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use sjoule_billing::slurm::command;
use sjoule_node::slurm::version::{SUPPORTED, Version};

use crate::findings::Findings;

/// Users other than root often lack these on their PATH.
const DAEMON_FOLDERS: [&str; 2] = ["/usr/sbin", "/usr/local/sbin"];
const TIMEOUT: Duration = Duration::from_secs(10);

/// slurmd or, on a host without it, another of Slurm's programs.
pub fn find_program() -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).chain(DAEMON_FOLDERS.map(PathBuf::from));
    folders
        .flat_map(|folder| ["slurmd", "sinfo"].map(|name| folder.join(name)))
        .find(|program| program.is_file())
}

/// Gives the version of Slurm, as `program` tells it.
pub fn check(program: Option<&Path>, findings: &mut Findings) -> Option<Version> {
    let version =
        program.and_then(|program| parse(&command::output(Command::new(program).arg("-V"), TIMEOUT).ok()?));
    match version {
        Some(version) if version.is_supported() => {}
        Some(version) => findings.error(
            "slurm-version",
            format_args!("Slurm {version} is not supported, so the plugin loads but records no energy"),
            format_args!("use a Slurm from {SUPPORTED}, or a newer sjoule"),
        ),
        None => findings.warning(
            "slurm-version",
            "`slurmd -V` gives no version, so Slurm's was not checked",
            "run this on a compute node, with slurmd on PATH",
        ),
    }
    version
}

/// Reads a line such as `slurm 24.11.5` or `slurm-wlm 25.05.0-0rc1`.
fn parse(text: &str) -> Option<Version> {
    Version::parse(text.lines().find(|line| line.starts_with("slurm"))?.split_whitespace().nth(1)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_version_is_read_whoever_packaged_it() {
        assert_eq!(parse("slurm 23.02.7\n"), Some(Version::new(23, 2, 7)));
        assert_eq!(parse("slurm-wlm 25.05.0-0rc1\n"), Some(Version::new(25, 5, 0)));
        assert_eq!(parse("slurmd: error: no\n"), None);
    }
}
