//! What a step does while no sampler runs: it reads the node's meter itself, in turn with the other steps, and
//! leaves the result for them and for the next slurmd.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use nix::fcntl::Flock;
use parking_lot::Mutex;

use crate::config::Settings;
use crate::energy::{FRESH, Ledger, Moment, Statement, StepInfo};
use crate::meter::{self, Hardware, Link, Source};
use crate::os;
use crate::state::dir::{DIRECT_LEDGER, DIRECT_LOCK, OpenDir};
use crate::state::{StateDir, envelope, ledger_file};

/// A mute BMC must not keep the other steps from their turn for long.
const LONGEST_READ: Duration = Duration::from_secs(1);
/// A restarted counter or a surprising value is believed at its second reading.
const TRIES: usize = 3;

pub struct DirectReader {
    hardware: Hardware,
    /// This step's copy, which is all there is if the state folder cannot be used.
    ledger: Arc<Mutex<Ledger>>,
    /// Whether the copy holds all that its source did. A later release's ledger is used, but never written back.
    is_complete: bool,
    /// Whether a sampler has kept the copy up during this step.
    was_sampled: bool,
    reading: Option<os::Thread>,
}

impl DirectReader {
    pub fn new(hardware: &Hardware) -> Self {
        let settings = Settings { timeout: LONGEST_READ, ..hardware.settings.clone() };
        let ledger = Arc::new(Mutex::new(Ledger::new(settings.rules())));
        let hardware = Hardware { root: hardware.root.clone(), ..Hardware::new(settings) };
        Self { hardware, ledger, is_complete: true, was_sampled: false, reading: None }
    }

    /// Brings the ledger up to `at`, waiting at most `until`. False if it is another step's turn, and worth waiting for.
    pub fn refresh(&mut self, dir: &StateDir, info: &StepInfo, at: Moment, until: Moment) -> bool {
        if !self.wait(at, until) {
            return true;
        }
        let dir = dir.open().ok();
        let lock = dir.as_ref().and_then(|dir| dir.try_lock(DIRECT_LOCK).ok());
        self.load(dir.as_ref(), info, at);
        let ledger = self.ledger.lock();
        let (sources, is_healthy) = (self.sources(&ledger, at), is_healthy(&ledger));
        let known_counter =
            ledger.active().and_then(|name| ledger.meter(name)).is_some_and(|meter| meter.is_counter());
        drop(ledger);
        if sources.is_empty() || matches!(lock, Some(None)) {
            return sources.is_empty() || !is_healthy;
        }
        let turn = dir.zip(lock.flatten()).map(|(dir, lock)| (self.is_complete.then_some(dir), lock));
        self.read_in_background(Hardware { known_counter, ..self.hardware.clone() }, sources, turn);
        self.wait(at, until);
        true
    }

    /// Takes over the ledger in `dir`, unless this copy is further on.
    pub fn load(&mut self, dir: Option<&OpenDir>, info: &StepInfo, at: Moment) {
        let found = dir.and_then(ledger_file::current);
        let mut ledger = self.ledger.lock();
        if let Some(found) = found.filter(|found| found.value.last_reading() >= ledger.last_reading()) {
            self.was_sampled |= ledger.source().is_none()
                && found.value.read_at().is_some_and(|read| read + FRESH >= info.id.began);
            (*ledger, self.is_complete) = (found.value, found.is_complete);
        }
        ledger.open_account(info, at);
    }

    pub fn statement(&self, info: &StepInfo, at: Moment) -> Option<Statement> {
        let ledger = self.ledger.lock();
        ledger.source().and(ledger.statement(info.id, at))
    }

    /// The meters that are worth reading for `at`: those that the total depends on, or else all that may give it.
    /// GPUs are left to the estimate, since NVML is too slow to load in each step.
    fn sources(&self, ledger: &Ledger, at: Moment) -> Vec<&'static Source> {
        let is_worth_it = |name: &&String| {
            let is_fresh = ledger.health(name).last_good.is_some_and(|read| read + FRESH >= at);
            // One more sample of watts says little about the time since the last.
            let is_watts = ledger.meter(name).is_some_and(|meter| !meter.is_counter());
            ledger.active().is_none()
                || (ledger.needs_at_edges(name) && !is_fresh && !(is_watts && self.was_sampled))
        };
        let names: Vec<_> = if ledger.active().is_some() {
            ledger.node.basis.all().collect()
        } else {
            ledger.rules.order.iter().collect()
        };
        let sources = names.into_iter().filter(is_worth_it).filter_map(|name| meter::source(name));
        sources.filter(|source| source.link != Link::Network).collect()
    }

    fn read_in_background(
        &mut self,
        hardware: Hardware,
        sources: Vec<&'static Source>,
        turn: Option<(Option<OpenDir>, Flock<File>)>,
    ) {
        let ledger = self.ledger.clone();
        let work = move || {
            read(&hardware, &sources, &ledger);
            hardware.bmc.close();
            if let Some((Some(dir), _lock)) = turn {
                let bytes = envelope::encode(&*ledger.lock(), envelope::boot_id());
                let _ = dir.writable(DIRECT_LEDGER, 0o600).and_then(|file| file.write_all_at(&bytes, 0));
            }
        };
        self.reading = os::spawn("direct", work).ok();
    }

    /// True if the reading thread has ended. A meter that failed its last attempt is not waited for.
    fn wait(&mut self, at: Moment, until: Moment) -> bool {
        let until = if is_healthy(&self.ledger.lock()) { until } else { at };
        self.reading.as_mut().is_none_or(|thread| thread.wait(until.since(os::now())))
    }
}

/// Whether no meter on which the total depends failed its last attempt.
fn is_healthy(ledger: &Ledger) -> bool {
    let is_broken =
        |name: &String| ledger.health(name).fault.as_ref().is_some_and(|fault| !fault.is_absence());
    match ledger.active() {
        Some(_) => !ledger.node.basis.immediate().filter(|name| meter::source(name).is_some()).any(is_broken),
        None => !ledger.rules.order.iter().any(is_broken),
    }
}

/// Reads `sources`, or only up to the first that works if the ledger has no active meter yet.
fn read(hardware: &Hardware, sources: &[&Source], ledger: &Mutex<Ledger>) {
    let (is_probing, mut no_bmc) = (ledger.lock().active().is_none(), false);
    for source in sources {
        if source.link == Link::Ipmi && no_bmc {
            continue;
        }
        let worked = (source.open)(hardware).and_then(|mut meter| {
            for _ in 0..TRIES {
                let (asked, reading) = (os::now(), meter.read()?);
                let mut ledger = ledger.lock();
                let is_used = ledger.record(source.name, &reading, asked, os::now());
                if is_used && ledger.meter(source.name).is_none_or(|meter| !meter.awaits_confirmation()) {
                    break;
                }
                drop(ledger);
                std::thread::sleep(FRESH);
            }
            Ok(())
        });
        match worked {
            Ok(()) if is_probing => break,
            Ok(()) => {}
            Err(fault) => {
                no_bmc |= source.finds_no_bmc(&fault);
                ledger.lock().fail(source.name, fault, os::now());
            }
        }
    }
    let mut ledger = ledger.lock();
    ledger.cut(os::now(), None);
    // What slurmstepd logs goes to the user's terminal, and slurmd has said or will say the same.
    ledger.take_events();
}
