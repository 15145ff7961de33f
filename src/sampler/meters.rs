//! The meters of this node: which are needed, when they are sent for, and what becomes of their answers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::Shared;
use super::read_task::{Answer, Found, Kind, ReadTask};
use super::schedule::{Demand, Schedule};
use super::worker_pool::{QUICK, WorkerPool};
use crate::config::FAKE;
use crate::energy::{Coverage, Fault, GpuDevice, GpuPolicy, Ledger, Moment, RECENT, Status};
use crate::meter::{self, GPU_FAMILIES, Hardware, Meter};
use crate::os;

/// A stand-in is probed this long before it is needed.
const NOTICE: Duration = Duration::from_secs(5);

/// A device's own timeout names the cause better than ours, so it gets this long to come first.
const GRACE: Duration = Duration::from_millis(200);

/// The meter that is read for its breakdown even where it may not give the total.
const BREAKDOWN: &str = "rapl";

/// Dropping it closes the devices. A stuck one is closed when its call returns.
pub struct Meters {
    workers: WorkerPool<Answer>,
    hardware: Arc<Hardware>,
    /// The node's meters, best first, and then the GPUs.
    slots: Vec<Slot>,
    /// When to give up the meters that the last slurmd had and this one has not found.
    forget_at: Option<Moment>,
    /// The processes on each GPU, for shares.
    pub gpu_pids: BTreeMap<GpuDevice, Vec<u32>>,
}

struct Slot {
    name: Arc<str>,
    kind: Kind,
    needed: bool,
    schedule: Schedule,
    /// `None` until it is opened, and while it is out on an errand.
    meter: Option<Box<dyn Meter>>,
}

impl Meters {
    pub fn new(hardware: Hardware, shared: &Arc<Shared>, now: Moment) -> Self {
        let settings = &hardware.settings;
        let mut names = settings.order();
        let real = names.first() != Some(&FAKE);
        if real && !names.contains(&BREAKDOWN) {
            names.push(BREAKDOWN);
        }
        let sources = names.into_iter().filter_map(meter::source);
        let mut slots: Vec<_> =
            sources.map(|source| Slot::new(source.name, Kind::Node(source), &hardware)).collect();
        if settings.gpus == GpuPolicy::Separate || (real && settings.gpus != GpuPolicy::Ignore) {
            slots.extend(
                GPU_FAMILIES.iter().map(|family| Slot::new(family.name, Kind::Family(family), &hardware)),
            );
        }
        let workers = WorkerPool::new("meter", shared);
        Self {
            workers,
            hardware: Arc::new(hardware),
            slots,
            forget_at: Some(now + RECENT),
            gpu_pids: BTreeMap::new(),
        }
    }

    /// Books the answers that have come, and the requests that have timed out. Returns the time of the
    /// latest of them.
    pub fn collect(&mut self, shared: &Shared) -> Option<Moment> {
        let answers = self.workers.collect();
        let (now, timeout) = (os::now(), self.hardware.settings.timeout);
        let mut latest = answers.iter().map(|answer| answer.asked).max();
        answers.into_iter().for_each(|answer| self.take(answer, shared, now));
        for slot in
            self.slots.iter_mut().filter(|slot| slot.schedule.expires().is_some_and(|expires| expires <= now))
        {
            slot.schedule.abandon(now, timeout);
            let reason = format!(
                "it is stuck: no answer within EnergyIPMITimeout ({} s); look in `dmesg`",
                timeout.as_secs()
            );
            shared.ledger.lock().fail(&slot.name, Fault::failing(reason), now);
            latest = Some(now);
        }
        latest
    }

    fn take(&mut self, Answer { task, asked, answered, result }: Answer, shared: &Shared, now: Moment) {
        let Some(index) = self.slots.iter().position(|slot| slot.name == task.name) else { return };
        let (name, slot) = (task.name, &mut self.slots[index]);
        slot.meter = task.meter;
        match result {
            Ok(Found::Reading(reading, requests)) => {
                log::trace!("{name}: {reading}");
                if slot.schedule.answer(asked, answered, Some((&reading, requests))) {
                    shared.ledger.lock().record(&name, &reading, asked, now);
                }
                if let Coverage::Gpu(Some(device)) = reading.coverage {
                    self.gpu_pids.insert(device, reading.pids);
                }
            }
            Ok(Found::Gpus(gpus)) => {
                self.slots.remove(index);
                shared.ledger.lock().forget(&name, now);
                let slot = |(name, gpu): (String, _)| Slot {
                    meter: Some(gpu),
                    ..Slot::new(&name, Kind::Gpu, &self.hardware)
                };
                self.slots.extend(gpus.into_iter().map(slot));
            }
            Err(fault) => {
                if slot.schedule.answer(asked, answered, None) {
                    shared.ledger.lock().fail(&name, fault, now);
                }
            }
        }
    }

    /// Asks each meter that is due. Returns when to look again.
    pub fn dispatch(&mut self, shared: &Shared, demand: Demand, now: Moment) -> Option<Moment> {
        let mut ledger = shared.ledger.lock();
        self.forget_strangers(&mut ledger, now);
        self.review_needs(&mut ledger, now);
        let (mut due_now, mut next) = (Vec::new(), self.forget_at);
        for (index, slot) in self
            .slots
            .iter()
            .enumerate()
            .filter(|(_, slot)| slot.needed && slot.schedule.busy_since().is_none())
        {
            let health = ledger.health(&slot.name);
            match slot.schedule.due(health, ledger.has_power(&slot.name), demand) {
                (due, leeway) if due <= now + leeway => due_now.push((index, health.status())),
                (due, _) => next = next.into_iter().chain([due]).min(),
            }
        }
        drop(ledger);
        for (index, status) in due_now {
            self.send_for(index, status, shared, now);
        }
        let expiries = self.slots.iter().filter_map(|slot| slot.schedule.expires());
        expiries.chain(next).chain(self.workers.urge(now)).min()
    }

    fn send_for(&mut self, index: usize, status: Status, shared: &Shared, now: Moment) {
        let slot = &mut self.slots[index];
        // A node's meter that does not work is probed anew: it may have changed, or its device may be gone.
        let keep =
            matches!(slot.kind, Kind::Gpu) || status == Status::Present || slot.schedule.answered_late();
        let task = ReadTask {
            name: slot.name.clone(),
            kind: slot.kind,
            meter: slot.meter.take().filter(|_| keep),
            status,
        };
        let (hardware, is_quick) = (self.hardware.clone(), slot.schedule.answered_within(QUICK));
        slot.schedule.ask(now, hardware.settings.timeout + GRACE);
        match self.workers.make_room() {
            Ok(()) => self.workers.add(is_quick, move || task.run(&hardware)),
            Err(error) => {
                let result = Err(Fault::failing(format!("cannot start a thread to read it: {error}")));
                self.take(Answer { task, asked: now, answered: now, result }, shared, now);
                shared.wake();
            }
        }
    }

    /// A node's meter is needed while no better one will do, or for its breakdown. Those on the BMC are
    /// probed in turn, and not at all once one of them has found no BMC that answers.
    fn review_needs(&mut self, ledger: &mut Ledger, now: Moment) {
        let (mut covered, mut bmc_barred) = (false, false);
        for slot in &mut self.slots {
            let Kind::Node(source) = slot.kind else { continue };
            let health = ledger.health(source.name);
            let next_best = !covered && ledger.rules().order.iter().any(|name| name == source.name);
            let unknown = !slot.schedule.was_asked() || health.status() == Status::Absent;
            let needed = ledger.active() == Some(source.name)
                || match source.is_on_bmc() {
                    true => next_best && !(bmc_barred && source.link == meter::Link::Ipmi),
                    false => next_best || unknown || ledger.has_breakdown(source.name),
                };
            let no_bmc = health.fault.as_ref().is_some_and(|fault| source.finds_no_bmc(fault));
            let undecided =
                health.status() == Status::Unprobed || (source.is_on_bmc() && health.has_just_failed());
            bmc_barred |= needed && (no_bmc || undecided);
            covered = covered || ledger.can_lead(source.name, now + NOTICE);
            if slot.schedule.busy_since().is_none() && slot.needed != needed {
                if needed {
                    *slot = Slot::new(source.name, slot.kind, &self.hardware);
                } else {
                    (slot.needed, slot.meter) = (false, None);
                    ledger.rest(source.name, now);
                }
            }
        }
    }

    fn forget_strangers(&mut self, ledger: &mut Ledger, now: Moment) {
        if self.forget_at.take_if(|&mut at| at <= now).is_some() {
            let strangers =
                ledger.meter_names().filter(|&name| self.slots.iter().all(|slot| *slot.name != *name));
            strangers.map(String::from).collect::<Vec<_>>().iter().for_each(|name| ledger.forget(name, now));
        }
    }

    /// Whether no meter on which a step's charge depends is still worth waiting for.
    pub fn has_read(&self, ledger: &Ledger, edge: Moment, now: Moment) -> bool {
        let matters = |slot: &&Slot| {
            ledger.counts(&slot.name) || (ledger.is_shared() && matches!(slot.kind, Kind::Gpu))
        };
        !self
            .slots
            .iter()
            .filter(matters)
            .any(|slot| slot.schedule.is_awaited(ledger.health(&slot.name), edge, now))
    }

    /// Whether a request that was made since `moment` is still out.
    pub fn is_reading_since(&self, moment: Moment) -> bool {
        self.slots.iter().any(|slot| slot.schedule.busy_since() >= Some(moment))
    }

    /// Whether each meter that is needed has had its first try: all of them, or only the node's.
    pub fn has_probed(&self, ledger: &Ledger, gpus_too: bool) -> bool {
        let mut needed =
            self.slots.iter().filter(|slot| slot.needed && (gpus_too || matches!(slot.kind, Kind::Node(_))));
        needed.all(|slot| ledger.health(&slot.name).status() != Status::Unprobed)
    }
}

impl Slot {
    fn new(name: &str, kind: Kind, hardware: &Hardware) -> Self {
        let schedule = Schedule::new(
            matches!(kind, Kind::Node(source) if source.is_on_bmc()),
            hardware.settings.bmc_period,
        );
        Self { name: name.into(), kind, needed: true, schedule, meter: None }
    }
}
