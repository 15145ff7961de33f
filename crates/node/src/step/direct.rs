//! What a step does while no sampler runs: it reads the node's meter itself, in turn with the other steps, and
//! leaves the result for them and for the next slurmd. Between Slurm's calls, one of the steps reads for all.

use std::collections::BTreeMap;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sjoule_energy::{FRESH, Ledger, Moment, Pause, Statement, StepInfo};

use crate::config::Settings;
use crate::meter::{self, Hardware, Link, Meter, Source};
use crate::os;
use crate::state::dir::{DIRECT_LEDGER, DIRECT_LOCK, OpenDir, PERIODIC_LOCK, STEPS};
use crate::state::{Lock, StateDir, envelope, ledger_file, step_file};

/// A mute BMC must not keep the other steps from their turn for long.
const LONGEST_READ: Duration = Duration::from_secs(1);
/// A restarted counter or a surprising value is believed at its second reading.
const TRIES: usize = 3;
/// The time between periodic readings where watts are integrated, and where only a counter's wraps must be seen.
const PERIOD_OF_WATTS: Duration = Duration::from_secs(1);
const PERIOD_OF_COUNTERS: Duration = Duration::from_secs(30);
/// Steps that cannot share a ledger each read for themselves. At this period, 200 of them make 20 requests a second.
const PERIOD_UNSHARED: Duration = Duration::from_secs(10);

/// The meters that are open, by name. Opening one can take many requests.
type OpenMeters = BTreeMap<&'static str, Box<dyn Meter>>;

pub struct DirectReader {
    hardware: Hardware,
    /// This step's copy, which is all there is if the state folder cannot be used.
    ledger: Arc<Mutex<Ledger>>,
    /// Whether the copy holds all that its source did. A later release's ledger is used, but never written back.
    is_complete: bool,
    /// Whether a sampler or another step has added readings to the ledger during this step.
    was_sampled: bool,
    reading: Option<os::Thread>,
    meters: Arc<Mutex<OpenMeters>>,
    /// Held for as long as this step reads periodically for all, and when it last began to read.
    periodic_lock: Option<Lock>,
    periodic_at: Moment,
    /// The step's last suspension as the shared ledger has it, once the step has made itself known there.
    told: Option<Option<Pause>>,
}

impl DirectReader {
    pub fn new(hardware: &Hardware) -> Self {
        let settings = Settings { timeout: LONGEST_READ, ..hardware.settings.clone() };
        let ledger = Arc::new(Mutex::new(Ledger::new(settings.rules())));
        let hardware = Hardware { root: hardware.root.clone(), ..Hardware::new(settings) };
        Self {
            hardware,
            ledger,
            is_complete: true,
            was_sampled: false,
            reading: None,
            meters: Arc::default(),
            periodic_lock: None,
            periodic_at: Moment::BOOT,
            told: None,
        }
    }

    /// Brings the ledger up to `at`, waiting at most `until`. False if another step is reading, and the caller should
    /// try again.
    pub fn refresh(&mut self, dir: &StateDir, info: &StepInfo, at: Moment, until: Moment) -> bool {
        if !self.wait(at, until) {
            return true;
        }
        let dir = dir.open().ok();
        let lock = dir.as_ref().and_then(|dir| dir.try_lock(DIRECT_LOCK).ok());
        self.load(dir.as_ref(), info, at);
        let ledger = self.ledger.lock();
        let (sources, is_healthy) = (self.sources(&ledger, at), is_healthy(&ledger));
        drop(ledger);
        if sources.is_empty() || matches!(lock, Some(None)) {
            return sources.is_empty() || !is_healthy;
        }
        self.read_in_background(sources, dir.zip(lock.flatten()));
        self.wait(at, until);
        true
    }

    /// Starts the periodic reading if it is due and this step is the one that reads. It does not wait for the result.
    pub fn read_periodically(&mut self, dir: Option<OpenDir>, info: &StepInfo, now: Moment) {
        if !self.wait(now, now) {
            return;
        }
        let usable = dir.as_ref().filter(|_| self.is_complete);
        self.periodic_lock = self.periodic_lock.take().filter(|_| usable.is_some());
        let is_shared = self.periodic_lock.is_some()
            || usable
                .is_some_and(|dir| dir.try_lock(PERIODIC_LOCK).map(|lock| self.periodic_lock = lock).is_ok());
        let is_reader = self.periodic_lock.is_some() || !is_shared;
        let is_due = is_reader && now >= self.periodic_at + self.period(is_shared);
        if !is_due && self.told == Some(info.pause) {
            return;
        }
        let lock = dir.as_ref().and_then(|dir| dir.try_lock(DIRECT_LOCK).ok());
        if matches!(lock, Some(None)) {
            return;
        }
        self.load(dir.as_ref(), info, now);
        self.told = Some(info.pause);
        let mut sources = Vec::new();
        if is_due {
            self.periodic_at = now;
            dir.iter().flat_map(|dir| dir.child(STEPS)).for_each(|steps| self.close_ended_steps(&steps));
            sources.extend(local_sources(self.ledger.lock().node.basis.all()));
        }
        self.read_in_background(sources, dir.zip(lock.flatten()));
    }

    /// Closes the accounts of ended steps. The periodic readings would otherwise go on charging their jobs.
    fn close_ended_steps(&self, steps: &OpenDir) {
        let ids: Vec<_> = self.ledger.lock().steps().map(|(id, _)| id).collect();
        let files = ids.into_iter().filter_map(|id| step_file::read(steps, &step_file::name(id)));
        for ended in files.filter(|file| !file.is_running).filter_map(|file| file.info) {
            self.ledger.lock().close_account(ended.id, ended.known.1);
        }
    }

    fn period(&self, is_shared: bool) -> Duration {
        let ledger = self.ledger.lock();
        let periods = local_sources(ledger.node.basis.all()).map(|source| {
            let is_watts = ledger.meter(source.name).is_some_and(|meter| !meter.is_counter());
            let set = self.hardware.settings.bmc_period.filter(|_| source.is_on_bmc());
            let period = set.unwrap_or(if is_watts { PERIOD_OF_WATTS } else { PERIOD_OF_COUNTERS });
            period.max(ledger.health(source.name).retry_after().unwrap_or_default())
        });
        let period = periods.min().unwrap_or(PERIOD_OF_COUNTERS);
        if is_shared { period } else { period.max(PERIOD_UNSHARED) }
    }

    /// Takes over the ledger in `dir`, unless this copy is further on.
    pub fn load(&mut self, dir: Option<&OpenDir>, info: &StepInfo, at: Moment) {
        let found = dir.and_then(ledger_file::current);
        let mut ledger = self.ledger.lock();
        if let Some(mut found) = found.filter(|found| found.value.last_reading() >= ledger.last_reading()) {
            self.was_sampled |= ledger.source().is_none()
                && found.value.read_at().is_some_and(|read| read + FRESH >= info.id.began);
            // The estimator is not stored, so a step that reads its own ledger back keeps the one that it has.
            if found.value.last_reading() == ledger.last_reading() {
                found.value.estimator = ledger.estimator.take();
            }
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
        local_sources(names.into_iter().filter(is_worth_it)).collect()
    }

    /// `turn` is the state folder with its lock, if this step holds it. The ledger is then written there afterwards.
    fn read_in_background(&mut self, sources: Vec<&'static Source>, turn: Option<(OpenDir, Lock)>) {
        let (ledger, meters, is_complete) = (self.ledger.clone(), self.meters.clone(), self.is_complete);
        let mut hardware = self.hardware.clone();
        let work = move || {
            hardware.known_counter = has_active_counter(&ledger.lock());
            read(&hardware, &sources, &mut meters.lock(), &ledger);
            hardware.bmc.close();
            if let Some((dir, _lock)) = turn.as_ref().filter(|_| is_complete) {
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

/// Those of these meters that a step may read.
fn local_sources<'a>(names: impl Iterator<Item = &'a String>) -> impl Iterator<Item = &'static Source> {
    names.filter_map(|name| meter::source(name)).filter(|source| source.link != Link::Network)
}

fn has_active_counter(ledger: &Ledger) -> bool {
    ledger.active().and_then(|name| ledger.meter(name)).is_some_and(|meter| meter.is_counter())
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
fn read(hardware: &Hardware, sources: &[&Source], meters: &mut OpenMeters, ledger: &Mutex<Ledger>) {
    let (is_probing, mut no_bmc) = (ledger.lock().active().is_none(), false);
    for source in sources {
        if source.link == Link::Ipmi && no_bmc {
            continue;
        }
        let worked =
            meters.remove(source.name).map_or_else(|| source.open(hardware), Ok).and_then(|mut meter| {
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
                meters.insert(source.name, meter);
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
