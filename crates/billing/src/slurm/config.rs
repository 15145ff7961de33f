//! The settings that Slurm's daemons run with. They need no configuration file on this host.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use nix::unistd::{User, getuid};

use super::command::{self, USUAL_TIMEOUT};

/// The values of `AccountingStorageEnforce` with which Slurm obeys the limits of associations.
pub const ENFORCING: [&str; 3] = ["limits", "safe", "all"];

/// What `show config` printed. It is empty if the daemon did not answer.
pub struct ShownConfig(String);

impl ShownConfig {
    /// slurmctld's settings, with those of acct_gather.conf.
    pub fn of_controller(timeout: Duration) -> Self {
        Self::of("scontrol", timeout)
    }

    fn of(program: &str, timeout: Duration) -> Self {
        Self(command::output(Command::new(program).args(["show", "config"]), timeout).unwrap_or_default())
    }

    /// sacctmgr shows some keys twice: slurm.conf's value, and then slurmdbd's. This gives the last.
    pub fn value(&self, key: &str) -> Option<&str> {
        let mut settings = self.0.lines().filter_map(|line| line.split_once('='));
        settings.rfind(|(name, _)| name.trim() == key).map(|(_, value)| value.trim())
    }

    pub fn record_dir(&self) -> Option<PathBuf> {
        self.value("EnergyRecordDir").map(PathBuf::from).filter(|path| path.is_absolute())
    }

    /// Whether Slurm obeys the limits of associations. `None` if it did not answer.
    pub fn enforces_limits(&self) -> Option<bool> {
        self.value("AccountingStorageEnforce")?;
        Some(ENFORCING.iter().any(|item| self.lists("AccountingStorageEnforce", item)))
    }

    /// Whether the list under `key` has `item`.
    pub fn lists(&self, key: &str, item: &str) -> bool {
        self.value(key)
            .is_some_and(|list| list.split(',').any(|listed| listed.trim().eq_ignore_ascii_case(item)))
    }
}

/// Whose jobs sacct shows to this user. It leaves out the others without a word.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Visible {
    #[default]
    All,
    /// slurmdbd is not known to hide any. Slurm 26.05 does not show its setting.
    ProbablyAll,
    /// Her own, and those of the accounts that she coordinates.
    Own,
}

impl Visible {
    pub fn to_this_user() -> Self {
        if getuid().is_root() {
            return Self::All;
        }
        let (config, name) = (ShownConfig::of("sacctmgr", USUAL_TIMEOUT), own_name().unwrap_or_default());
        // As in `slurm(64030)`.
        let is_slurm_user =
            config.value("SlurmUser").is_some_and(|user| user.ends_with(&format!("({})", getuid())));
        match config.lists("PrivateData", "jobs") {
            false => Self::ProbablyAll,
            true if is_slurm_user || is_operator(&name) => Self::All,
            true => Self::Own,
        }
    }
}

/// Whether sacctmgr may leave out the accounts that are not this user's.
pub fn hides_accounts() -> bool {
    let config = ShownConfig::of("sacctmgr", USUAL_TIMEOUT);
    ["accounts", "users"].iter().any(|item| config.lists("PrivateData", item))
}

pub fn own_name() -> Option<String> {
    Some(User::from_uid(getuid()).ok()??.name)
}

fn is_operator(name: &str) -> bool {
    let mut sacctmgr = Command::new("sacctmgr");
    sacctmgr
        .args(["--noheader", "--parsable2", "show", "user", "format=User,AdminLevel"])
        .arg(format!("name={name}"));
    let listing = command::output(&mut sacctmgr, USUAL_TIMEOUT).unwrap_or_default();
    let mut levels = listing.lines().filter_map(|line| line.strip_prefix(name)?.strip_prefix('|'));
    levels.any(|level| level.starts_with("Operator") || level.starts_with("Admin"))
}
