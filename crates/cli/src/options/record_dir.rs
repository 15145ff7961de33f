//! Finds the folder of records.

use std::path::PathBuf;

use sjoule_billing::slurm::command::USUAL_TIMEOUT;
use sjoule_billing::slurm::config::ShownConfig;
use sjoule_node::config::Settings;

/// The option of each subcommand that reads records.
#[derive(clap::Args)]
#[group(id = "record_dir")]
pub struct Arguments {
    /// The folder of records, in place of EnergyRecordDir
    #[arg(long, value_name = "DIR", env = "SJOULE_RECORDS", hide_env_values = true, display_order = 99)]
    records: Option<PathBuf>,
}

impl Arguments {
    pub fn is_named(&self) -> bool {
        self.records.is_some()
    }

    /// The folder that was named, or that of `settings`.
    pub fn configured(&self, settings: &Settings) -> Option<PathBuf> {
        self.records.clone().or_else(|| settings.record_dir.clone())
    }

    /// The configured folder. If there is none, it asks slurmctld, because acct_gather.conf may be
    /// closed to the user, or absent from a login node.
    pub fn find(&self, settings: &Settings) -> Option<PathBuf> {
        self.configured(settings).or_else(|| ShownConfig::of_controller(USUAL_TIMEOUT).record_dir())
    }
}
