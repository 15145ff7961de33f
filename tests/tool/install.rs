//! Installing: the script behind `make install`, `make uninstall` and the packages, and `cargo install`.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::PathBuf;
use std::process::{Command, Output};

use tempfile::TempDir;

use crate::support::{plugin, repository};

const PLUGIN: &str = "opt/slurm/lib/slurm/acct_gather_energy_sjoule.so";

struct Staging(TempDir);

impl Staging {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        symlink(plugin(), folder.path().join("libacct_gather_energy_sjoule.so")).unwrap();
        symlink(env!("CARGO_BIN_EXE_sjoule"), folder.path().join("sjoule")).unwrap();
        Self(folder)
    }

    fn path(&self, installed: &str) -> PathBuf {
        self.0.path().join("staged root").join(installed)
    }

    fn command(&self) -> Command {
        let mut command = Command::new(repository().join("packaging/files"));
        command.current_dir(repository()).env("DESTDIR", self.path(""));
        command.env("PREFIX", "/opt/sjoule").env("SLURM_PLUGIN_DIR", "/opt/slurm/lib/slurm");
        command
    }

    fn install(&self) {
        succeeded(self.command().arg("install").arg(self.0.path()).output().unwrap());
    }

    fn files(&self) -> Vec<String> {
        let find =
            Command::new("find").arg(self.path("")).args(["-type", "f", "-printf", "%m %P\n"]).output();
        succeeded(find.unwrap()).lines().map(str::to_owned).collect()
    }
}

#[track_caller]
fn succeeded(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn it_installs_under_the_prefix_and_uninstalls_all_of_it() {
    let staging = Staging::new();
    staging.install();
    let files = staging.files();
    for expected in [
        &format!("755 {PLUGIN}"),
        "755 opt/sjoule/bin/sjoule",
        "644 opt/sjoule/share/man/man1/sjoule-report.1",
        "644 opt/sjoule/share/bash-completion/completions/sjoule",
        "644 opt/sjoule/share/sjoule/examples/acct_gather.conf.example",
        "644 opt/sjoule/share/doc/sjoule/LICENSE-MIT",
    ] {
        assert!(files.iter().any(|file| file == expected), "no {expected} in {files:#?}");
    }
    assert_eq!(files.iter().filter(|file| !file.contains(" opt/sjoule/")).count(), 1, "{files:#?}");
    let unit =
        fs::read_to_string(staging.path("opt/sjoule/lib/systemd/system/sjoule-metrics.service")).unwrap();
    assert!(unit.contains("\nExecStart=/opt/sjoule/bin/sjoule metrics"), "{unit}");

    succeeded(staging.command().arg("uninstall").output().unwrap());
    assert_eq!(staging.files(), [""; 0]);
}

#[test]
fn installing_again_leaves_alone_the_file_that_a_daemon_has_loaded() {
    let staging = Staging::new();
    staging.install();
    let loaded = File::open(staging.path(PLUGIN)).unwrap();
    staging.install();
    assert_ne!(loaded.metadata().unwrap().ino(), fs::metadata(staging.path(PLUGIN)).unwrap().ino());
}

#[test]
fn the_plugin_goes_beside_the_slurmd_on_the_path_by_default() {
    let staging = Staging::new();
    let slurm = staging.0.path().canonicalize().unwrap().join("slurm-24.11");
    for file in ["sbin/slurmd", "lib64/slurm/libslurmfull.so"] {
        fs::create_dir_all(slurm.join(file).parent().unwrap()).unwrap();
        fs::copy("/bin/true", slurm.join(file)).unwrap();
    }
    let path = format!("{}/sbin:{}", slurm.display(), std::env::var("PATH").unwrap());
    let mut command = staging.command();
    command.env_remove("SLURM_PLUGIN_DIR").env("PATH", path).arg("install").arg(staging.0.path());
    succeeded(command.output().unwrap());
    let expected = format!(
        "755 {}/lib64/slurm/acct_gather_energy_sjoule.so",
        slurm.strip_prefix("/").unwrap().display()
    );
    assert!(staging.files().contains(&expected), "{:#?}", staging.files());
}

#[test]
fn a_missing_build_or_a_relative_prefix_is_named_and_installs_nothing() {
    let staging = Staging::new();
    for (prefix, build, cause) in
        [("/usr", staging.path("none"), "make build"), ("usr", staging.0.path().into(), "absolute")]
    {
        let output = staging.command().env("PREFIX", prefix).arg("install").arg(build).output().unwrap();
        assert!(
            !output.status.success() && String::from_utf8_lossy(&output.stderr).contains(cause),
            "{output:?}"
        );
        assert!(!staging.path("").exists());
    }
}

/// A release build takes minutes, so this stops cargo where it would compile the first crate. By then it has
/// cloned the repository, chosen the package and resolved the locked dependencies.
#[test]
fn the_guides_cargo_install_line_finds_the_tool() {
    let guide = fs::read_to_string(repository().join("docs/install.md")).unwrap();
    let line = guide.split('`').find(|text| text.starts_with("cargo install ")).unwrap();
    let scratch = tempfile::tempdir().unwrap();
    let script = r#"
        git init -q "$1/clone"
        git --git-dir="$1/clone/.git" --work-tree=. add --all
        git -C "$1/clone" -c user.name=test -c user.email=test@localhost -c commit.gpgsign=false commit -qm test
        # Cargo keeps each clone in its home, so it gets one that shares only the downloads and the settings.
        mkdir "$1/home"
        ln -s "${CARGO_HOME:-$HOME/.cargo}/registry" "${CARGO_HOME:-$HOME/.cargo}/config.toml" "$1/home"
        printf '#!/bin/sh\ncase "$*" in *--emit=*) echo would compile >&2; exit 1;; esac\nexec "$@"\n' >"$1/rustc"
        chmod +x "$1/rustc"
        export CARGO_HOME="$1/home" CARGO_TARGET_DIR="$1/target" RUSTC_WRAPPER="$1/rustc" CARGO_TERM_COLOR=never
        cd "$1"
    "#;
    let script = script.to_owned() + &line.replace("URL", r#""file://$1/clone""#);
    let output = Command::new("sh")
        .args(["-ec", &script, "sh"])
        .arg(scratch.path())
        .current_dir(repository())
        .output();
    let said = String::from_utf8(output.unwrap().stderr).unwrap();
    let installing = concat!("Installing sjoule v", env!("CARGO_PKG_VERSION"));
    assert!(said.contains(installing) && said.contains("would compile"), "{said}");
}
