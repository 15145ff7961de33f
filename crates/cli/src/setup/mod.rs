//! How Slurm is set up on this node: where its files are, and what they tell the plugin.

mod state;

use std::io;
use std::path::{Path, PathBuf};

use sjoule_node::config::syntax::{Conf, Dialect};
use sjoule_node::config::{Problem, Settings, files, node_file};

pub use self::state::{State, node_name, state_folders};
use crate::ui::output;

/// Where distributions and Slurm's own build put slurm.conf, then where a configless slurmd caches it.
const USUAL_PLACES: [&str; 6] = [
    "/etc/slurm/slurm.conf",
    "/etc/slurm-llnl/slurm.conf",
    "/usr/local/etc/slurm.conf",
    "/run/slurm/conf/slurm.conf",
    "/var/spool/slurmd/conf-cache/slurm.conf",
    "/var/spool/slurm/d/conf-cache/slurm.conf",
];

/// The option of each subcommand that reads Slurm's configuration.
#[derive(clap::Args)]
pub struct Files {
    /// slurm.conf, with acct_gather.conf beside it; by default Slurm's own, or its configless cache
    #[arg(long, value_name = "FILE", env = "SLURM_CONF", hide_env_values = true, display_order = 100)]
    #[arg(value_parser = clap::builder::OsStringValueParser::new())]
    config: Option<std::ffi::OsString>,
}

impl Files {
    /// The path of slurm.conf, which need not exist.
    pub fn slurm_conf(&self) -> PathBuf {
        match self.config.as_deref().filter(|named| !named.is_empty()).map(PathBuf::from) {
            Some(folder) if folder.is_dir() => folder.join("slurm.conf"),
            Some(file) => file,
            None => {
                // On a host without slurm.conf, an acct_gather.conf is still used.
                let has = |name| {
                    USUAL_PLACES.into_iter().find(|place| Path::new(place).with_file_name(name).exists())
                };
                has("slurm.conf").or_else(|| has("acct_gather.conf")).unwrap_or(USUAL_PLACES[0]).into()
            }
        }
    }

    pub fn read_slurm_conf(&self) -> io::Result<Conf> {
        Conf::read(&self.slurm_conf(), Dialect::Slurm { cluster: None }, &files::open)
    }

    /// Reads a file in slurm.conf's folder. Slurm treats a missing one as empty, and so does this.
    pub fn read_beside(&self, name: &str, slurm: &Conf) -> io::Result<Conf> {
        let dialect = Dialect::Slurm { cluster: slurm.value("ClusterName") };
        match Conf::read(&self.slurm_conf().with_file_name(name), dialect, &files::open) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Conf::default()),
            read => read,
        }
    }

    /// Whether this host has an acct_gather.conf that this user can read.
    pub fn has_cluster_file(&self) -> bool {
        files::open(&self.slurm_conf().with_file_name("acct_gather.conf")).is_ok()
    }

    /// The plugin's settings on this node. The user is told of each file or value that cannot be used.
    pub fn settings(&self) -> Settings {
        let (settings, notes) = self.settings_and_notes();
        notes.iter().for_each(output::note);
        settings
    }

    /// The same without messages. Many users may not read acct_gather.conf, so a message would not help them.
    pub fn quiet_settings(&self) -> Settings {
        self.settings_and_notes().0
    }

    fn settings_and_notes(&self) -> (Settings, Vec<String>) {
        let (mut settings, mut notes) = self.cluster_settings();
        notes.extend(node_file::apply(&node_file::read(), &mut settings));
        (settings, notes)
    }

    fn cluster_settings(&self) -> (Settings, Vec<String>) {
        match self.read_beside("acct_gather.conf", &self.read_slurm_conf().unwrap_or_default()) {
            Ok(conf) => {
                let (settings, problems) = Settings::parse(|key| conf.value(key).map(String::from));
                let errors = conf.errors.iter().map(ToString::to_string);
                (settings, errors.chain(problems.iter().map(Problem::to_string)).collect())
            }
            Err(error) => {
                let path = self.slurm_conf().with_file_name("acct_gather.conf");
                let note = format!("cannot read {}: {error}; using the default settings", path.display());
                (Settings::default(), vec![note])
            }
        }
    }
}
