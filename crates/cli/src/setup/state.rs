//! Finds the folder in which slurmd publishes its ledger.

use std::path::{Path, PathBuf};

use anyhow::{bail, ensure};
use sjoule_node::config::Settings;
use sjoule_node::state::StateDir;

use super::Files;
use crate::ui::output;

/// The options of each subcommand that reads the ledger.
#[derive(clap::Args)]
pub struct State {
    #[command(flatten)]
    pub files: Files,
    /// Which slurmd to ask, where a host runs several
    #[arg(long, value_name = "NAME", display_order = 101)]
    node: Option<String>,
    /// In place of EnergyStateDir, for users who may not read acct_gather.conf
    #[arg(long, value_name = "DIR", display_order = 102)]
    state_dir: Option<PathBuf>,
}

impl State {
    /// The plugin's settings and its state folder. Problems with the settings are shown only if no
    /// sampler is found, since they may be the reason.
    pub fn find(&self) -> anyhow::Result<(Settings, Option<StateDir>)> {
        let (settings, notes) = self.files.settings_and_notes();
        let folder = self.folder(&settings);
        if !matches!(&folder, Ok(Some(folder)) if folder.has_sampler()) {
            notes.iter().for_each(output::note);
        }
        Ok((settings, folder?))
    }

    /// Whether the options say which folder is meant.
    pub fn names_folder(&self) -> bool {
        self.node.is_some() || self.state_dir.is_some()
    }

    /// `EnergyStateDir`, and in it the folder of `--node`, or else that of each slurmd.
    pub fn all_folders(&self, settings: &Settings) -> anyhow::Result<(PathBuf, Vec<StateDir>)> {
        let dir = self.state_dir.as_ref().unwrap_or(&settings.state_dir).clone();
        let Some(node) = &self.node else { return Ok((dir.clone(), state_folders(&dir).collect())) };
        let path = dir.join(node);
        ensure!(path.is_dir(), "no slurmd called {node} has a folder in {}; check --node", dir.display());
        Ok((dir, vec![StateDir::new(path)]))
    }

    /// The folder of `--node`. Without that option it is the only folder, or the only one whose slurmd runs.
    pub fn folder(&self, settings: &Settings) -> anyhow::Result<Option<StateDir>> {
        let (_, mut folders) = self.all_folders(settings)?;
        if folders.len() > 1 {
            folders.retain(StateDir::has_sampler);
        }
        if folders.len() > 1 {
            let mut names: Vec<_> = folders.iter().map(node_name).collect();
            names.sort();
            bail!("several slurmds run on this host ({}); choose one with --node", names.join(", "));
        }
        Ok(folders.pop())
    }
}

/// The folder of each slurmd that has run with `dir` as its `EnergyStateDir`.
pub fn state_folders(dir: &Path) -> impl Iterator<Item = StateDir> {
    let paths = dir.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    paths.filter(|path| path.is_dir()).map(StateDir::new)
}

pub fn node_name(folder: &StateDir) -> String {
    folder.path().file_name().unwrap_or_default().to_string_lossy().into_owned()
}
