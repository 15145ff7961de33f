//! What a step does while no sampler runs: it takes the ledger's lock, reads the node's counter itself,
//! and publishes the result for the other steps and the next slurmd.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use nix::fcntl::Flock;
use parking_lot::Mutex;

use crate::config::Settings;
use crate::energy::{FRESH, Ledger, Moment, Statement, StepInfo};
use crate::meter::{self, Hardware, Link};
use crate::os;
use crate::state::dir::{LEDGER, StateDir};
use crate::state::format;

/// A mute BMC must not keep the next slurmd from the lock for long.
const LONGEST_READ: Duration = Duration::from_secs(1);
/// A restarted counter is believed at its second reading.
const TRIES: usize = 3;

pub struct DirectReader {
    hardware: Hardware,
    /// This step's copy, which is all there is if the state folder cannot be used.
    ledger: Arc<Mutex<Ledger>>,
    reading: Option<os::Thread>,
}

impl DirectReader {
    pub fn new(hardware: &Hardware) -> Self {
        let settings = Settings { timeout: LONGEST_READ, ..hardware.settings.clone() };
        let ledger = Arc::new(Mutex::new(Ledger::new(settings.rules())));
        Self {
            hardware: Hardware { root: hardware.root.clone(), ..Hardware::new(settings) },
            ledger,
            reading: None,
        }
    }

    /// Brings the ledger up to `at`, waiting at most `until`. False if it is another process's turn, and
    /// worth waiting for.
    pub fn refresh(&mut self, folder: &StateDir, info: &StepInfo, at: Moment, until: Moment) -> bool {
        let healthy = is_healthy(&self.ledger.lock());
        if !self.wait(if healthy { until } else { at }) {
            return true;
        }
        let lock = folder.try_lock();
        let published = self.load(folder, info);
        let ledger = self.ledger.lock();
        let (fresh, healthy) = (ledger.read_at().is_some_and(|read| read + FRESH >= at), is_healthy(&ledger));
        let is_counter = ledger.active().map(|active| ledger.is_counter(active));
        drop(ledger);
        match lock {
            Ok(None) => return fresh || !healthy,
            // One more sample of watts says little about the time since the last.
            _ if fresh || (published && is_counter == Some(false)) => {}
            lock => {
                let hardware = Hardware { known_counter: is_counter == Some(true), ..self.hardware.clone() };
                self.read_in_background(hardware, lock.ok().flatten().map(|lock| (folder.clone(), lock)));
                self.wait(if healthy { until } else { at });
            }
        }
        true
    }

    /// Takes over the published ledger unless this copy is further on. True if that was kept up during the step.
    pub fn load(&mut self, folder: &StateDir, info: &StepInfo) -> bool {
        let published = folder.current_ledger();
        let found =
            published.as_ref().and_then(Ledger::read_at).is_some_and(|read| read + FRESH >= info.id.began);
        let mut ledger = self.ledger.lock();
        if let Some(published) = published.filter(|published| published.read_at() >= ledger.read_at()) {
            *ledger = published;
        }
        ledger.open_account(info);
        found
    }

    pub fn statement(&self, info: &StepInfo, at: Moment) -> Option<Statement> {
        let ledger = self.ledger.lock();
        ledger.source().and(ledger.statement(info.id, at))
    }

    fn read_in_background(&mut self, hardware: Hardware, turn: Option<(StateDir, Flock<File>)>) {
        let ledger = self.ledger.clone();
        let work = move || {
            read(&hardware, &ledger);
            hardware.bmc.close();
            if let Some((folder, _lock)) = turn {
                let bytes = format::encode(&*ledger.lock(), format::boot_id());
                let _ = folder.writable(LEDGER, 0o600).and_then(|file| file.write_all_at(&bytes, 0));
            }
        };
        self.reading = os::spawn("solo", work).ok();
    }

    /// True if the reading thread has ended.
    fn wait(&mut self, until: Moment) -> bool {
        self.reading.as_mut().is_none_or(|thread| thread.wait(until.since(os::now())))
    }
}

/// Whether no meter on which the total depends failed its last attempt.
fn is_healthy(ledger: &Ledger) -> bool {
    let is_broken = |name| ledger.health(name).fault.as_ref().is_some_and(|fault| !fault.is_absence());
    ledger.active().map_or_else(|| !ledger.meter_names().any(is_broken), |active| !is_broken(active))
}

/// Reads the leading meter or, if there is none, the first that works. GPUs are left to the estimate:
/// NVML is too slow to load in each step.
fn read(hardware: &Hardware, ledger: &Mutex<Ledger>) {
    let names = {
        let ledger = ledger.lock();
        ledger.active().map_or_else(|| ledger.rules().order.clone(), |active| vec![active.into()])
    };
    let mut no_bmc = false;
    for source in names.iter().filter_map(|name| meter::source(name)) {
        if source.link == Link::Network || (source.link == Link::Ipmi && no_bmc) {
            continue;
        }
        let worked = (source.open)(hardware).and_then(|mut meter| {
            for _ in 0..TRIES {
                let asked = os::now();
                let reading = meter.read()?;
                if ledger.lock().record(source.name, &reading, asked, os::now()) {
                    break;
                }
                std::thread::sleep(FRESH);
            }
            Ok(())
        });
        let Err(fault) = worked else { break };
        no_bmc |= source.finds_no_bmc(&fault);
        ledger.lock().fail(source.name, fault, os::now());
    }
    // What slurmstepd logs goes to the user's terminal, and slurmd has said or will say the same.
    ledger.lock().take_notices();
}
