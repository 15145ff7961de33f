//! How Slurm is set up on this node: where its files are, and what they tell the plugin.

pub mod conf;
mod state;

use std::fs::OpenOptions;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;

use self::conf::{Conf, Fault};
pub use self::state::{State, node_name};
use super::output;
use crate::config::{Problem, Settings};

/// Where distributions and Slurm's own build put slurm.conf, then where a configless slurmd caches it.
const USUAL_PLACES: [&str; 6] = [
    "/etc/slurm/slurm.conf",
    "/etc/slurm-llnl/slurm.conf",
    "/usr/local/etc/slurm.conf",
    "/run/slurm/conf/slurm.conf",
    "/var/spool/slurmd/conf-cache/slurm.conf",
    "/var/spool/slurm/d/conf-cache/slurm.conf",
];

/// Far more than the slurm.conf of the largest cluster.
const LARGEST_FILE: u64 = 64 << 20;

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
                // Without Slurm, the tool still follows an acct_gather.conf.
                let has = |name| {
                    USUAL_PLACES.into_iter().find(|place| Path::new(place).with_file_name(name).exists())
                };
                has("slurm.conf").or_else(|| has("acct_gather.conf")).unwrap_or(USUAL_PLACES[0]).into()
            }
        }
    }

    pub fn read_slurm_conf(&self) -> io::Result<Conf> {
        Conf::read(&self.slurm_conf(), None, &read_file)
    }

    /// Another of Slurm's files. As to Slurm, a missing one is an empty one.
    pub fn read_beside(&self, name: &str, slurm: &Conf) -> io::Result<Conf> {
        match Conf::read(&self.slurm_conf().with_file_name(name), slurm.value("ClusterName"), &read_file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Conf::default()),
            read => read,
        }
    }

    /// The plugin's settings, or their defaults where they cannot be had, of which the user is told.
    pub fn settings(&self) -> Settings {
        let (settings, notes) = self.settings_and_notes();
        notes.iter().for_each(output::note);
        settings
    }

    fn settings_and_notes(&self) -> (Settings, Vec<String>) {
        match self.read_beside("acct_gather.conf", &self.read_slurm_conf().unwrap_or_default()) {
            Ok(conf) => {
                let (settings, problems) = settings_in(&conf);
                let faults = conf.faults.iter().map(Fault::to_string);
                (settings, faults.chain(problems.iter().map(Problem::to_string)).collect())
            }
            Err(error) => {
                let path = self.slurm_conf().with_file_name("acct_gather.conf");
                let note = format!("cannot read {}: {error}; using the default settings", path.display());
                (Settings::default(), vec![note])
            }
        }
    }
}

/// What the plugin makes of acct_gather.conf. The problems are safe to show.
pub fn settings_in(conf: &Conf) -> (Settings, Vec<Problem>) {
    Settings::parse(|key| conf.value(key).map(str::to_owned))
}

/// The content of a file. A pipe or a device in its place neither blocks nor fills the memory.
pub fn read_file(path: &Path) -> io::Result<Vec<u8>> {
    let file = OpenOptions::new().read(true).custom_flags(OFlag::O_NONBLOCK.bits()).open(path)?;
    let mut content = Vec::new();
    if file.take(LARGEST_FILE + 1).read_to_end(&mut content)? as u64 > LARGEST_FILE {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    Ok(content)
}
