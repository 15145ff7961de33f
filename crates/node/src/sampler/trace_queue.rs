//! The sampler changes the ledger only through these methods. Each calls the ledger's method of the same name and,
//! while anyone takes a trace, queues an entry for it.
//!
//! The entries are queued under the ledger's lock, so they keep their order.

use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use sjoule_energy::meters::MeterState;
use sjoule_energy::{Fault, JobUse, Ledger, Moment, Reading, Sample, Status, StepId, StepInfo, Value};

use crate::config::Settings;
use crate::os;
use crate::trace::{self, Entry, Item, StepEvent};

#[derive(Default)]
pub struct TraceQueue {
    is_wanted: AtomicBool,
    entries: Mutex<Vec<Entry>>,
}

impl TraceQueue {
    /// `now` is the time that the ledger was given.
    pub fn note(&self, now: Moment, at: Moment, item: impl FnOnce() -> Item) {
        if self.is_wanted() {
            self.entries.lock().push(Entry { now, at, item: item() });
        }
    }

    /// Does nothing for a step that has no account.
    pub fn note_step(&self, ledger: &Ledger, id: StepId, event: StepEvent, at: Moment) {
        if let Some(name) = self.is_wanted().then(|| step_name(ledger, id)).flatten() {
            self.note(os::now(), at, || Item::Step(name, event));
        }
    }

    pub fn record(&self, ledger: &mut Ledger, meter: &str, reading: &Reading, asked: Moment, now: Moment) {
        ledger.record(meter, reading, asked, now);
        self.note(now, asked, || Item::Reading(meter.into(), reading.clone()));
    }

    pub fn cut(&self, ledger: &mut Ledger, at: Moment, uses: Option<&[JobUse]>) {
        ledger.cut(at, uses);
        if self.is_wanted() {
            self.note(os::now(), at, || Item::Cut);
        }
    }

    pub fn release_gpus(&self, ledger: &mut Ledger, now: Moment) {
        ledger.release_gpus();
        self.note(now, now, || Item::ReleaseGpus);
    }

    pub fn deactivate(&self, ledger: &mut Ledger, meter: &str, now: Moment) {
        ledger.deactivate(meter, now);
        self.note(now, now, || Item::Deactivate(meter.into()));
    }

    pub fn forget(&self, ledger: &mut Ledger, meter: &str, now: Moment) {
        ledger.forget(meter, now);
        self.note(now, now, || Item::Forget(meter.into()));
    }

    /// Queues an entry only if the step is new, or has been suspended or resumed.
    pub fn open_account(&self, ledger: &mut Ledger, info: &StepInfo, at: Moment) -> bool {
        let was_suspended = ledger.accounts.steps.get(&info.id).map(|step| step.suspended);
        let is_news = ledger.open_account(info, at);
        if was_suspended.is_none() {
            let (energy, since) = info.known;
            let event = if since == info.id.began { StepEvent::Begin } else { StepEvent::Running(energy) };
            self.note_step(ledger, info.id, event, since);
        }
        match info.pause.map(|pause| (pause.from, pause.to, was_suspended == Some(true))) {
            Some((from, None, false)) => self.note_step(ledger, info.id, StepEvent::Suspend, from),
            Some((_, Some(to), true)) => self.note_step(ledger, info.id, StepEvent::Resume, to),
            _ => {}
        }
        is_news
    }

    pub fn close_account(&self, ledger: &mut Ledger, id: StepId, ended: Moment) {
        self.note_step(ledger, id, StepEvent::End, ended);
        ledger.close_account(id, ended);
    }

    /// Queues no entry if the node lacks the meter.
    pub fn fail(&self, ledger: &mut Ledger, meter: &str, fault: Fault, now: Moment) {
        let copy = self.is_wanted().then(|| fault.clone());
        ledger.fail(meter, fault, now);
        if let Some(fault) = copy.filter(|_| ledger.health(meter).status() != Status::Absent) {
            self.note(now, now, || Item::Failure(meter.into(), fault));
        }
    }

    /// The entries since the last call. More are collected only if `is_wanted`.
    pub fn take(&self, is_wanted: bool) -> Vec<Entry> {
        self.is_wanted.store(is_wanted, Ordering::Relaxed);
        std::mem::take(&mut self.entries.lock())
    }

    fn is_wanted(&self) -> bool {
        self.is_wanted.load(Ordering::Relaxed)
    }
}

/// What a replay needs to know of the time before `now`.
pub fn opening(ledger: &Ledger, settings: &Settings, now: Moment) -> Vec<Entry> {
    let (mut items, statement_of) = (trace::start(settings), ledger.statements(now));
    for (&id, step) in &ledger.accounts.steps {
        let Some((name, statement)) = step_name(ledger, id).zip(statement_of(id, now)) else { continue };
        items.push(Item::Step(name.clone(), StepEvent::Running(statement.energy)));
        items.extend(step.suspended.then_some(Item::Step(name, StepEvent::Suspend)));
    }
    items.extend(ledger.meters.iter().flat_map(|meter| recent_power(meter, now)));
    // A ledger forgets the rest when it finds other meters, so this comes after them.
    items.extend(trace::learned::items(&ledger.node.learned, ledger.node.basis.meter.as_deref()));
    let mut channels = ledger.meters.iter().flat_map(MeterState::counted);
    items.extend(channels.any(|channel| channel.released).then_some(Item::ReleaseGpus));
    // This tells a replay that the trace has its own cuts.
    items.push(Item::Cut);
    items.into_iter().map(|item| Entry { now, at: now, item }).collect()
}

/// On an empty node, a trace's first step may begin before any meter is read, and the GPUs are not read at all.
fn recent_power(meter: &MeterState, now: Moment) -> impl Iterator<Item = Item> {
    meter.counted().filter(|_| meter.health.status() == Status::Present).filter_map(move |channel| {
        let sample =
            Sample::counted(&channel.key, channel.part.clone(), Ok(Value::watts(channel.power_at(now)?)));
        let range = channel.lowest.map(|lowest| [lowest, channel.highest]);
        Some(Item::Recent(meter.name.clone(), Reading::new(meter.coverage?, vec![sample]), range))
    })
}

/// Commands under `sjoule run` all have one name in the ledger.
fn step_name(ledger: &Ledger, id: StepId) -> Option<String> {
    let step = ledger.accounts.steps.get(&id)?;
    Some(if step.job.is_some() { step.name.clone() } else { format!("run-{}", id.pid) })
}
