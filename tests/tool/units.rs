//! The systemd units in plugin-conf/. `make test-vm` starts them.

use std::fs;
use std::process::Command;

use crate::support::repository;
use crate::{Ran, SJOULE};

#[test]
fn systemd_finds_nothing_wrong_with_the_units() {
    let folder = tempfile::tempdir().unwrap();
    let mut units = Vec::new();
    for entry in fs::read_dir(repository().join("plugin-conf")).unwrap() {
        let path = entry.unwrap().path();
        if path.extension().is_some_and(|kind| kind == "service" || kind == "timer") {
            // systemd looks for the program, which is not installed here.
            let text = fs::read_to_string(&path)
                .unwrap()
                .replace("ExecStart=sjoule", &format!("ExecStart={SJOULE}"));
            units.push(folder.path().join(path.file_name().unwrap()));
            fs::write(units.last().unwrap(), text).unwrap();
        }
    }
    assert_eq!(units.len(), 6);
    let verified = Ran::of(Command::new("systemd-analyze").args(["verify", "--man=no"]).args(units));
    // An unknown key is only a warning to systemd, which also warns of this machine's own units.
    assert!(verified.status == Some(0) && !verified.stderr.contains("sjoule-"), "{verified}");
}

#[test]
fn the_power_restore_unit_tries_for_ten_minutes_in_a_way_that_systemd_239_accepts() {
    let unit = fs::read_to_string(repository().join("plugin-conf/sjoule-power-restore.service")).unwrap();
    let value = |key: &str| unit.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('=')).unwrap();
    let number = |key, suffix| value(key).strip_suffix(suffix).unwrap().parse::<u32>().unwrap();
    let seconds = (number("StartLimitBurst", "") - 1) * number("RestartSec", "s");
    assert_eq!(seconds, 600);
    assert!(number("StartLimitIntervalSec", "h") * 3600 > 2 * seconds, "it would never give up");
    assert_ne!(value("Type"), "oneshot", "systemd before 244 does not restart such a service");
}
