//! What a bill needs to know of the cluster. A login node may have none of Slurm's files, and then asks slurmctld.

use std::cell::LazyCell;

use sjoule_billing::bill::Cluster;
use sjoule_billing::records::RecordDir;
use sjoule_billing::slurm::command::{SHORT_TIMEOUT, USUAL_TIMEOUT};
use sjoule_billing::slurm::config::{ShownConfig, Visible};
use sjoule_energy::Attribution;

use super::record_dir;
use crate::setup;
use crate::ui::output;

/// The options of each subcommand that makes a bill.
#[derive(clap::Args)]
#[group(id = "cluster")]
pub struct Arguments {
    #[command(flatten)]
    records: record_dir::Arguments,
    #[command(flatten)]
    files: setup::Files,
}

impl Arguments {
    /// `asks_sacct` is false for a bill from saved files. That must not wait for a slurmctld that may be out of
    /// reach, and may be of another cluster.
    pub fn read(&self, asks_sacct: bool) -> Cluster {
        let has_file = self.files.has_cluster_file();
        let settings = if has_file { self.files.settings() } else { self.files.quiet_settings() };
        let shown = LazyCell::new(|| {
            ShownConfig::of_controller(if asks_sacct { USUAL_TIMEOUT } else { SHORT_TIMEOUT })
        });
        let dir = self.records.configured(&settings).or_else(|| asks_sacct.then(|| shown.record_dir())?);
        let name =
            self.files.read_slurm_conf().ok().and_then(|conf| conf.value("ClusterName").map(String::from));
        let warn = |error: &std::io::Error| output::note(format_args!("{error}; going on without them"));
        let records = dir.map(|path| RecordDir::open(&path).inspect_err(warn));
        Cluster {
            name: name.or_else(|| asks_sacct.then(|| shown.value("ClusterName").map(String::from))?),
            has_shares: settings.attribution == Attribution::Share
                || !has_file && shown.lists("EnergyAttribution", "share"),
            has_unread_records: matches!(records, Some(Err(_))),
            records: records.and_then(Result::ok),
            visible: if asks_sacct { Visible::to_this_user() } else { Visible::All },
        }
    }
}
