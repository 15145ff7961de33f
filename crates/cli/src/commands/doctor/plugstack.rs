//! Finds sjoule's line in plugstack.conf, and checks it.

use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use sjoule_node::config::files;
use sjoule_node::config::syntax::Conf;

use super::{plugin, slurm_conf};
use crate::findings::Findings;

pub const FILE: &str = "acct_gather_energy_sjoule.so";
const CHECK: &str = "plugstack";
/// These end a file that includes itself, and one that is no configuration file.
const MOST_FILES: usize = 200;
const MOST_BYTES: u64 = 1 << 20;

/// Whether Slurm is told to load the plugin's file as a SPANK plugin. `None` if that cannot be read. `beside` is
/// the path of slurm.conf.
pub fn check(slurm: &Conf, beside: &Path, slurmd: Option<&Path>, findings: &mut Findings) -> Option<bool> {
    let first = beside.with_file_name("").join(slurm.value("PlugStackConfig").unwrap_or("plugstack.conf"));
    let folders = plugin::folders(slurm, slurmd);
    let identity = |file: &str| {
        let found = folders.iter().map(|folder| folder.join(file)).find_map(|path| path.metadata().ok());
        found.map(|found| (found.dev(), found.ino()))
    };
    let energy =
        slurm_conf::our_name(slurm).and_then(|name| identity(&format!("acct_gather_energy_{name}.so")));
    let is_energy_plugin = |file: &str| energy.map(|energy| identity(file) == Some(energy));
    let (mut paths, mut has_line) = (vec![first], false);
    for _ in 0..MOST_FILES {
        let Some(path) = paths.pop() else { break };
        let mut bytes = Vec::new();
        match files::open(&path).and_then(|file| file.take(MOST_BYTES).read_to_end(&mut bytes)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                findings.unreadable(format_args!("cannot read {}", path.display()), &error);
                return None;
            }
            _ => {}
        }
        for (number, line) in (1..).zip(String::from_utf8_lossy(&bytes).split('\n')) {
            let place = format!("{}:{number}", path.display());
            // Slurm splits a line only at these.
            let words =
                line.split('#').next().unwrap_or_default().split([' ', '\t']).filter(|word| !word.is_empty());
            match Vec::from_iter(words)[..] {
                ["include", pattern, ..] => paths.extend(included(&path, pattern)),
                [kind @ ("optional" | "required"), file, ..]
                    if Path::new(file).ends_with(FILE) || is_energy_plugin(file) == Some(true) =>
                {
                    has_line = true;
                    check_line(&place, kind, file, is_energy_plugin(file), findings);
                }
                ref words if words.iter().any(|word| word.contains(FILE)) => findings.error(
                    CHECK,
                    format_args!("{place}: Slurm does not load sjoule for {:?}", line.trim_start()),
                    format_args!(
                        "write `optional {FILE}`, and save the file as plain text with Unix line ends"
                    ),
                ),
                _ => {}
            }
        }
    }
    Some(has_line)
}

fn included(from: &Path, pattern: &str) -> impl Iterator<Item = PathBuf> + use<> {
    let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    glob::glob_with(&from.with_file_name("").join(pattern).to_string_lossy(), options)
        .into_iter()
        .flatten()
        .flatten()
}

fn check_line(place: &str, kind: &str, file: &str, is_energy_plugin: Option<bool>, findings: &mut Findings) {
    if kind == "required" {
        findings.warning(
            CHECK,
            format_args!(
                "{place}: sjoule is required, so sbatch and srun fail on each host that lacks its file"
            ),
            "write `optional` in place of `required`",
        );
    }
    if is_energy_plugin == Some(false) {
        findings.error(
            CHECK,
            format_args!("{place}: {file} is missing, or is not the file of the energy plugin"),
            "name that very file, or a link to it; a copy does not work",
        );
    }
}
