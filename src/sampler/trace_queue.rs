//! Collects what is put into the ledger, while anyone takes a trace. Otherwise a note costs one test of a flag.
//!
//! A thread other than the poller makes its notes under the ledger's lock, so that they keep their order.

use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use crate::config::Settings;
use crate::energy::meters::MeterState;
use crate::energy::{Fault, Ledger, Moment, Reading, Sample, Status, StepId, StepInfo, Value};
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

    pub fn note_cut(&self, at: Moment) {
        if self.is_wanted() {
            self.note(os::now(), at, || Item::Cut);
        }
    }

    /// Does nothing for a step that has no account.
    pub fn note_step(&self, ledger: &Ledger, id: StepId, event: StepEvent, at: Moment) {
        if let Some(name) = self.is_wanted().then(|| step_name(ledger, id)).flatten() {
            self.note(os::now(), at, || Item::Step(name, event));
        }
    }

    /// Calls [`Ledger::open_account`], and notes what was news to it.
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

    /// Calls [`Ledger::close_account`], and notes that.
    pub fn close_account(&self, ledger: &mut Ledger, id: StepId, ended: Moment) {
        self.note_step(ledger, id, StepEvent::End, ended);
        ledger.close_account(id, ended);
    }

    /// Calls [`Ledger::fail`], and notes that unless the node simply lacks the meter.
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
    let mut items = trace::start(settings);
    items.extend(trace::learned::items(&ledger.node.learned, ledger.node.basis.meter.as_deref()));
    for (&id, step) in &ledger.accounts.steps {
        let Some((name, statement)) = step_name(ledger, id).zip(ledger.statement(id, now)) else { continue };
        items.push(Item::Step(name.clone(), StepEvent::Running(statement.energy)));
        items.extend(step.suspended.then_some(Item::Step(name, StepEvent::Suspend)));
    }
    items.extend(ledger.meters.iter().filter_map(|meter| recent_power(meter, now)));
    let mut channels = ledger.meters.iter().flat_map(MeterState::counted);
    items.extend(channels.any(|channel| channel.released).then_some(Item::ReleaseGpus));
    // This tells a replay that the trace has its own cuts.
    items.push(Item::Cut);
    items.into_iter().map(|item| Entry { now, at: now, item }).collect()
}

/// On an empty node, a trace's first step may begin before any meter is read, and the GPUs are not read at all.
fn recent_power(meter: &MeterState, now: Moment) -> Option<Item> {
    let samples = meter.counted().filter_map(|channel| {
        Some(Sample::counted(&channel.key, channel.part.clone(), Ok(Value::watts(channel.power_at(now)?))))
    });
    let reading = Reading::new(meter.coverage?, samples.collect());
    (meter.health.status() == Status::Present).then(|| Item::Recent(meter.name.clone(), reading))
}

/// Commands under `sjoule run` all have one name in the ledger.
fn step_name(ledger: &Ledger, id: StepId) -> Option<String> {
    let step = ledger.accounts.steps.get(&id)?;
    Some(if step.job.is_some() { step.name.clone() } else { format!("run-{}", id.pid) })
}
