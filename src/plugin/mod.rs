//! What the plugin does in each of Slurm's daemons. It knows Slurm only as a [`Host`].
#![forbid(unsafe_code)]

pub mod gpu_limit;
mod profile;
mod settings;
mod slurmd;
mod slurmstepd;

use std::io;
use std::sync::Arc;

use sjoule_energy::{Energy, Moment, Power};
use sjoule_node::config::{Settings, handover};
use sjoule_node::meter::Hardware;
use sjoule_node::slurm::gpus::SlurmGpus;
use sjoule_node::state::StateDir;
pub use sjoule_node::step::SuspensionFlag;

use self::settings::StepUpdate;
use self::slurmd::Slurmd;
use self::slurmstepd::Slurmstepd;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Daemon {
    Slurmd,
    Slurmstepd,
    /// slurmctld or sh5util, where the plugin only knows its keys.
    Other,
}

/// What the plugin needs of the process that loaded it.
pub trait Host {
    fn daemon(&self) -> Daemon;

    /// Whether the plugin's file has the name of a stock plugin that reads the BMC.
    fn replaces_bmc_plugin(&self) -> bool;

    /// slurmd's list of GPUs. It is empty without the line in plugstack.conf.
    fn gpus(&self) -> Arc<SlurmGpus>;

    fn is_profiling_energy(&self) -> bool;

    /// Slurm does not call the plugin when it suspends a job, so a step must poll this.
    fn suspension_flag(&self) -> Option<SuspensionFlag> {
        None
    }

    /// Makes a profile table with columns of whole numbers, and returns its id.
    fn create_table(&self, name: &str, columns: &[String]) -> Option<i32>;

    fn add_row(&self, table: i32, row: &mut [u64], wall_seconds: i64);
}

/// acct_gather.conf, as Slurm has parsed it.
pub trait Table {
    fn get(&self, key: &str) -> Option<String>;

    /// In slurmd, what is set here reaches each slurmstepd.
    fn set(&self, key: &str, value: &str);
}

/// What Slurm is told of a node or a step.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Figures {
    pub energy: Energy,
    pub power: Option<Power>,
    pub mean_power: Option<Power>,
    pub read_at: Option<Moment>,
    pub began: Option<Moment>,
}

#[derive(Default)]
pub struct Plugin {
    /// Unused in slurmd, which keeps its own, because /etc/sjoule.conf may be read late.
    settings: Settings,
    mode: Mode,
}

#[derive(Default)]
enum Mode {
    #[default]
    None,
    Slurmd(Slurmd),
    Slurmstepd(Box<Slurmstepd>),
}

impl Plugin {
    pub fn configure(&mut self, host: &impl Host, table: &impl Table) {
        match host.daemon() {
            Daemon::Slurmd => {
                // The earlier sampler must release the state folder first.
                self.mode = Mode::None;
                self.mode = Mode::Slurmd(Slurmd::start(host, table));
            }
            Daemon::Slurmstepd if matches!(&self.mode, Mode::Slurmstepd(step) if step.has_begun()) => {}
            // A step's log is the user's terminal, so only slurmd reports problems in the settings.
            Daemon::Slurmstepd => {
                let (settings, folder) = handover::receive(|key| table.get(key), StepUpdate::read);
                let folder = folder.unwrap_or_else(|| settings::folder(&settings));
                self.mode = Mode::Slurmstepd(Box::new(Slurmstepd::new(
                    Hardware::new(settings.clone()),
                    StateDir::new(folder),
                    host.suspension_flag(),
                )));
                self.settings = settings;
            }
            Daemon::Other => self.settings = Settings::parse(|key| table.get(key)).0,
        }
    }

    pub fn settings(&self) -> Settings {
        match &self.mode {
            Mode::Slurmd(node) => node.settings(),
            _ => self.settings.clone(),
        }
    }

    /// The node's figures in slurmd, and the step's in slurmstepd, where they are always fresh.
    pub fn figures(&mut self, fresh: bool) -> Figures {
        match &mut self.mode {
            Mode::None => Figures::default(),
            Mode::Slurmd(node) => node.figures(fresh),
            Mode::Slurmstepd(step) => step.figures(),
        }
    }

    pub fn begin_step(&mut self) {
        if let Mode::Slurmstepd(step) = &mut self.mode {
            step.begin();
        }
    }

    /// What a step's user is to be told of the job's power limit. `None` outside a step.
    pub fn ask_about_limit(&mut self, wish: Option<Power>) -> Option<io::Result<Vec<String>>> {
        if let Mode::Slurmstepd(step) = &mut self.mode { Some(step.ask_about_limit(wish)) } else { None }
    }

    pub fn add_profile_row(&mut self, host: &impl Host) {
        if let Mode::Slurmstepd(step) = &mut self.mode {
            step.add_profile_row(host);
        }
    }
}
