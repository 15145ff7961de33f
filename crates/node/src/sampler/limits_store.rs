//! The publisher's part in the GPUs' power limits: it loads and saves their file, while it holds the folder's lock.

use std::path::PathBuf;
use std::sync::Arc;

use sjoule_energy::limits::{Limiter, Policy};

use super::Shared;
use crate::config::DEFAULT_STATE_DIR;
use crate::limits::{file, folder};
use crate::meter::Hardware;
use crate::os;
use crate::slurm::gpus::GpuMap;
use crate::state::StateDir;
use crate::state::dir::OpenDir;

pub struct LimitsStore {
    shared: Arc<Shared>,
    root: PathBuf,
    policy: Policy,
    is_loaded: bool,
    has_complained: bool,
}

impl LimitsStore {
    pub fn new(Hardware { settings, slurm_gpus, root, .. }: &Hardware, shared: &Arc<Shared>) -> Self {
        let policy = Policy {
            is_on: settings.gpu_limits,
            default: settings.default_gpu_limit,
            knows_gpus: GpuMap::new(root, slurm_gpus).is_some(),
            shares_gpus: slurm_gpus.are_shared,
        };
        Self { shared: shared.clone(), root: root.clone(), policy, is_loaded: false, has_complained: false }
    }

    /// Call this before any prolog can connect, and whenever the folder may have been damaged.
    pub fn take_over(&mut self, state: &StateDir, dir: &OpenDir) {
        if std::mem::replace(&mut self.is_loaded, true) {
            self.shared.limiter.lock().doubt_file();
        } else {
            let mut stored = file::inherit(dir);
            let taken = folder::take_over(&self.root, state, dir, &mut stored);
            let mut limiter = Limiter::resume(stored, self.policy, os::now());
            if let Err(error) = taken {
                log::error!(
                    "cannot take over the GPUs' power limits from the former state folder: {error}; run `sjoule gpus --restore-limits --state-dir DIR` for that folder"
                );
                limiter.doubt_file();
            }
            *self.shared.limiter.lock() = limiter;
        }
        if let Some(Err(error)) = self.policy.knows_gpus.then(|| folder::announce(&self.root, state)) {
            if !std::mem::replace(&mut self.has_complained, true) {
                log::error!(
                    "cannot name the state folder in {DEFAULT_STATE_DIR}: {error}; until that can be written, no GPU's power is limited"
                );
            }
        }
    }

    /// Writes the file, if it has changed. `dir` is `None` while the folder cannot be used.
    pub fn save(&self, dir: Option<&OpenDir>) {
        let Some(stored) = self.shared.limiter.lock().begin_save(os::now()) else { return };
        let result = match dir {
            Some(dir) => file::save(dir, &stored).map_err(|error| error.to_string()),
            None => Err("the state folder cannot be used".into()),
        };
        self.shared.limiter.lock().end_save(result, os::now());
        self.shared.wake();
    }
}
