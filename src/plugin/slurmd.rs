//! In slurmd, the plugin runs the node's only sampler.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sjoule_energy::{Energy, Moment};
use sjoule_node::config::{Settings, handover, node_file};
use sjoule_node::gpu::nvml;
use sjoule_node::meter::Hardware;
use sjoule_node::os;
use sjoule_node::sampler::{self, Sampler};
use sjoule_node::slurm::gpus::SlurmGpus;
use sjoule_node::state::StateDir;

use super::settings::{self, Pending, StepUpdate};
use super::{Figures, Host, Table};

/// For the sampler and NVML together. With the wait for the settings file, it stays below a second.
const TIME_TO_END: Duration = Duration::from_millis(750);
const _: () = assert!(sampler::TIME_TO_STOP.as_millis() < TIME_TO_END.as_millis());
const _: () = assert!(TIME_TO_END.as_millis() + settings::READ_TIMEOUT.as_millis() < 1000);

pub struct Slurmd {
    /// `None` once this is dropped. The lock is never held while a sampler stops.
    running: Arc<Mutex<Option<Running>>>,
    began: Moment,
    /// The total as last given. A sampler that replaces another starts at zero, until it has loaded the ledger.
    shown: Energy,
}

struct Running {
    settings: Settings,
    gpus: Arc<SlurmGpus>,
    sampler: Option<Sampler>,
    update: Option<StepUpdate>,
}

impl Slurmd {
    /// Reads the settings, adds to `table` what the steps need, and starts the sampler.
    pub fn start(host: &impl Host, table: &impl Table) -> Self {
        let (settings, pending) = settings::of_slurmd(host, table);
        let update = pending.as_ref().and_then(|_| StepUpdate::new().inspect_err(report_late_failure).ok());
        let path = update.as_ref().map(StepUpdate::path);
        for (key, value) in handover::send(&settings, &settings::folder(&settings), path.as_deref()) {
            table.set(key, &value);
        }
        nvml::reap_inherited_children();
        let gpus = host.gpus();
        let sampler = start_sampler(&settings, &gpus);
        let running = Arc::new(Mutex::new(Some(Running { settings, gpus, sampler, update })));
        if let Some(pending) = pending {
            let running = Arc::downgrade(&running);
            let _ =
                os::spawn("settings", move || apply_late(pending, &running)).inspect_err(report_late_failure);
        }
        Self { running, began: os::now(), shown: Energy::ZERO }
    }

    pub fn settings(&self) -> Settings {
        self.running.lock().as_ref().map(|running| running.settings.clone()).unwrap_or_default()
    }

    pub fn figures(&mut self, fresh: bool) -> Figures {
        let mut running = self.running.lock();
        let Some(Running { sampler: Some(sampler), .. }) = &mut *running else { return Figures::default() };
        if fresh {
            sampler.refresh();
        }
        let now = os::now();
        let figures = sampler.read(|ledger| Figures {
            energy: ledger.total(now).max(self.shown),
            power: ledger.power(now),
            mean_power: ledger.mean_power(now),
            read_at: ledger.read_at(),
            began: Some(self.began),
        });
        self.shown = figures.energy;
        figures
    }
}

impl Drop for Slurmd {
    fn drop(&mut self) {
        let deadline = Instant::now() + TIME_TO_END;
        let running = self.running.lock().take();
        drop(running);
        // A child that could not leave the service's cgroup must be gone before systemd starts the next slurmd.
        nvml::end_children(deadline.saturating_duration_since(Instant::now()));
    }
}

fn start_sampler(settings: &Settings, gpus: &Arc<SlurmGpus>) -> Option<Sampler> {
    if !settings.needless.is_empty() {
        log::info!(
            "these keys have no effect, since the kernel's IPMI driver is used: {}",
            settings.needless.join(", ")
        );
    }
    let hardware = Hardware { slurm_gpus: gpus.clone(), ..Hardware::new(settings.clone()) };
    let sampler = Sampler::start(hardware, Some(StateDir::new(settings::folder(settings))));
    sampler.inspect_err(|error| log::error!("cannot start the sampler: {error}; restart slurmd")).ok()
}

/// Does what a reconfigure would: a new sampler takes over once the old one has let go of the folder.
fn apply_late(pending: Pending, running: &Weak<Mutex<Option<Running>>>) {
    let settings = pending.wait();
    let Some(running) = running.upgrade() else { return };
    let mut replaced = None;
    if let Some(running) = running.lock().as_mut().filter(|running| running.settings != settings) {
        let _ = running
            .update
            .iter_mut()
            .try_for_each(|update| update.write(&settings))
            .inspect_err(report_late_failure);
        replaced = std::mem::replace(&mut running.sampler, start_sampler(&settings, &running.gpus));
        running.settings = settings;
    }
    drop(replaced);
    log::info!("{} has been read", node_file::PATH);
}

fn report_late_failure(error: &std::io::Error) {
    log::error!("cannot pass on the settings of {}: {error}; run `scontrol reconfigure`", node_file::PATH);
}
