//! The plugin as a file: what it exports, what it links, and whether our header matches Slurm's.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::{CBuild, plugin};

fn stdout_of(command: &mut Command) -> String {
    let output = command.env("LC_ALL", "C").output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn symbols(file: &Path, options: &[&str]) -> BTreeSet<String> {
    let listing = stdout_of(Command::new("nm").arg("--format=just-symbols").args(options).arg(file));
    listing.lines().map(str::to_owned).collect()
}

fn dynamic_section() -> String {
    stdout_of(Command::new("readelf").args(["--wide", "--dynamic"]).arg(plugin()))
}

/// The folder that holds `slurm/slurm.h`: `$SLURM_INCLUDE_DIR`, the system's, or else that of the
/// distribution's package. The package is only unpacked, since installing it would install Slurm.
fn slurm_include_dir() -> PathBuf {
    if let Some(folder) = std::env::var_os("SLURM_INCLUDE_DIR") {
        return folder.into();
    }
    let unpacked = Path::new(env!("CARGO_TARGET_TMPDIR")).join("libslurm-dev");
    let candidates = [PathBuf::from("/usr/include"), unpacked.join("usr/include")];
    if let Some(found) = candidates.iter().find(|folder| folder.join("slurm/slurm.h").exists()) {
        return found.clone();
    }
    eprintln!("no slurm/slurm.h; fetching libslurm-dev. Without apt, set SLURM_INCLUDE_DIR.");
    let download = tempfile::tempdir().unwrap();
    stdout_of(Command::new("apt-get").args(["download", "libslurm-dev"]).current_dir(&download));
    let package = fs::read_dir(&download).unwrap().next().unwrap().unwrap().path();
    stdout_of(Command::new("dpkg-deb").arg("--extract").arg(package).arg(&unpacked));
    unpacked.join("usr/include")
}

#[test]
fn our_header_agrees_with_slurms() {
    let include = slurm_include_dir();
    // The size is a flag so that a change of Slurm's header is a change of input, and compiles anew.
    let size = fs::metadata(include.join("slurm/slurm.h")).unwrap().len();
    let check = CBuild::program("against_slurm", &["tests/harness/against_slurm.c"])
        .flag(format!("-isystem{}", include.display()))
        .flag(format!("-DSLURM_H_BYTES={size}"))
        .compile();
    println!("checked against Slurm {}", stdout_of(&mut Command::new(check)));
}

#[test]
fn the_plugin_exports_slurms_interface_and_nothing_else() {
    let expected = [
        "acct_gather_energy_p_conf_options",
        "acct_gather_energy_p_conf_set",
        "acct_gather_energy_p_conf_values",
        "acct_gather_energy_p_get_data",
        "acct_gather_energy_p_set_data",
        "acct_gather_energy_p_update_node_energy",
        "fini",
        "init",
        "plugin_name",
        "plugin_type",
        "plugin_version",
        "slurm_spank_exit",
        "slurm_spank_init",
        "slurm_spank_init_post_opt",
        "slurm_spank_job_epilog",
        "slurm_spank_job_prolog",
        "slurm_spank_slurmd_exit",
        "slurm_spank_task_init",
    ];
    assert_eq!(Vec::from_iter(symbols(&plugin(), &["--dynamic", "--defined-only"])), expected);
}

#[test]
fn the_plugin_links_against_the_c_runtime_only() {
    let runtime = ["libc.so", "libm.so", "libdl.so", "libpthread.so", "librt.so", "libgcc_s.so", "ld-linux"];
    let section = dynamic_section();
    let needed: Vec<&str> = section
        .lines()
        .filter(|line| line.contains("(NEEDED)"))
        .filter_map(|line| line.split(['[', ']']).nth(1))
        .collect();
    assert!(needed.contains(&"libc.so.6"), "{section}");
    for library in needed {
        assert!(runtime.iter().any(|name| library.starts_with(name)), "the plugin needs {library}");
    }
}

#[test]
fn the_plugin_leaves_no_symbol_for_its_host_to_supply() {
    let report = stdout_of(Command::new("ldd").arg("--function-relocs").arg(plugin()));
    assert!(report.contains("libc.so.6") && !report.contains("undefined symbol"), "{report}");
}

#[test]
fn the_plugin_survives_dlclose_and_binds_to_its_own_symbols() {
    let section = dynamic_section();
    for flag in ["NODELETE", "SYMBOLIC", "BIND_NOW"] {
        assert!(section.contains(flag), "no {flag} in {section}");
    }
}

#[cfg(feature = "cli")]
#[test]
fn none_of_the_tools_crates_is_in_the_plugin() {
    let crates = ["sjoule_cli", "sjoule_billing", "clap", "ratatui", "comfy_table"];
    // By prefix, since a crate's code may live in others: clap's is in clap_builder.
    let from_those_crates = |file: &Path| -> Vec<String> {
        let is_theirs =
            |symbol: &String| crates.iter().any(|name| symbol.trim_start_matches('<').starts_with(name));
        symbols(file, &["--demangle"]).into_iter().filter(is_theirs).collect()
    };
    assert!(
        !from_those_crates(Path::new(env!("CARGO_BIN_EXE_sjoule"))).is_empty(),
        "the search finds nothing even in the tool"
    );
    assert_eq!(from_those_crates(&plugin()), [""; 0]);
}
