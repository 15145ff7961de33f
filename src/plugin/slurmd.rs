//! In slurmd, the plugin runs the node's only sampler.

use super::Figures;
use crate::config::Settings;
use crate::energy::Moment;
use crate::meter::Hardware;
use crate::os;
use crate::sampler::Sampler;
use crate::state::StateDir;

pub struct Slurmd {
    sampler: Sampler,
    began: Moment,
}

impl Slurmd {
    pub fn start(settings: &Settings, folder: StateDir) -> Option<Self> {
        if !settings.needless.is_empty() {
            log::info!(
                "these keys have no effect, since the kernel's IPMI driver is used: {}",
                settings.needless.join(", ")
            );
        }
        let sampler = Sampler::start(Hardware::new(settings.clone()), Some(folder));
        let sampler = sampler
            .inspect_err(|error| log::error!("cannot start the sampler: {error}; restart slurmd"))
            .ok()?;
        Some(Self { sampler, began: os::now() })
    }

    pub fn figures(&mut self, fresh: bool) -> Figures {
        if fresh {
            self.sampler.refresh();
        }
        let now = os::now();
        self.sampler.read(|ledger| Figures {
            energy: ledger.total(now),
            power: ledger.power(now),
            mean_power: ledger.mean_power(now),
            read_at: ledger.read_at(),
            began: Some(self.began),
        })
    }
}
