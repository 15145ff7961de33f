//! The meters of this node: which are needed, their workers, and what becomes of their answers.

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use super::Shared;
use super::pace::{Demand, OVERDUE, Pace};
use super::worker::{Outbox, Worker};
use crate::config::FAKE;
use crate::energy::{FRESH, Fault, GpuDevice, GpuPolicy, Ledger, Moment, RECENT, Reading, Role, Status};
use crate::meter::{self, GPU_FAMILIES, GpuFamily, Gpus, Meter, Site, Source};
use crate::os;

/// A stand-in is probed this long before it is needed.
const NOTICE: Duration = Duration::from_secs(5);

/// A device's own timeout names the cause better than ours, so it gets this long to come first.
const GRACE: Duration = Duration::from_millis(200);

/// The meter that is read for its breakdown even where it may not give the total.
const BREAKDOWN: &str = "rapl";

pub struct Roster {
    site: Arc<Site>,
    /// The node's meters, best first, and then the GPUs.
    slots: Vec<Slot>,
    outbox: Outbox<Answer>,
    inbox: mpsc::Receiver<Answer>,
    /// When to give up the meters that the last slurmd had and this one has not found.
    forget_at: Option<Moment>,
    /// The processes on each GPU, for shares.
    pub gpu_pids: BTreeMap<GpuDevice, Vec<u32>>,
}

struct Slot {
    name: String,
    kind: Kind,
    needed: bool,
    pace: Pace,
    worker: Option<Worker<Order>>,
}

#[derive(Clone, Copy)]
enum Kind {
    Node(&'static Source),
    /// A maker's GPUs, until they are found.
    Family(&'static GpuFamily),
    Gpu,
}

struct Order {
    /// Whether to probe anew: a failing meter may have changed, or its whole device may be gone.
    reopen: bool,
    /// Whether this reading decides if the meter is there.
    first: bool,
}

struct Answer {
    name: String,
    asked: Moment,
    result: Result<Found, Fault>,
}

enum Found {
    /// With the number of requests that it took.
    Reading(Reading, u32),
    Gpus(Gpus),
}

impl Roster {
    pub fn new(site: Site, shared: &Arc<Shared>, now: Moment) -> Self {
        let settings = &site.settings;
        let mut names = settings.order();
        let real = names.first() != Some(&FAKE);
        if real && !names.contains(&BREAKDOWN) {
            names.push(BREAKDOWN);
        }
        let sources = names.into_iter().filter_map(meter::source);
        let mut slots: Vec<_> =
            sources.map(|source| Slot::new(source.name, Kind::Node(source), &site)).collect();
        if settings.gpus == GpuPolicy::Separate || (real && settings.gpus != GpuPolicy::Ignore) {
            slots.extend(
                GPU_FAMILIES.iter().map(|family| Slot::new(family.name, Kind::Family(family), &site)),
            );
        }
        let (outbox, inbox) = Outbox::new(shared);
        Self {
            site: Arc::new(site),
            slots,
            outbox,
            inbox,
            forget_at: Some(now + RECENT),
            gpu_pids: BTreeMap::new(),
        }
    }

    /// Books the answers that have come, and the requests that have timed out. Returns the time of the
    /// latest of them.
    pub fn collect(&mut self, shared: &Shared) -> Option<Moment> {
        let mut latest = None;
        while let Ok(answer) = self.inbox.try_recv() {
            latest = latest.max(Some(answer.asked));
            self.take(answer, shared);
        }
        let (now, timeout) = (os::now(), self.site.settings.timeout);
        for slot in
            self.slots.iter_mut().filter(|slot| slot.pace.expires().is_some_and(|expires| expires <= now))
        {
            slot.pace.abandon(now, timeout);
            let reason = format!(
                "it is stuck: no answer within EnergyIPMITimeout ({} s); look in `dmesg`",
                timeout.as_secs()
            );
            shared.ledger.lock().fail(&slot.name, Fault::Failing(reason), now);
            latest = Some(now);
        }
        latest
    }

    fn take(&mut self, Answer { name, asked, result }: Answer, shared: &Shared) {
        let Some(index) = self.slots.iter().position(|slot| slot.name == name) else { return };
        let (now, pace) = (os::now(), &mut self.slots[index].pace);
        match result {
            Ok(Found::Reading(reading, requests)) => {
                log::trace!("{name}: {reading}");
                if pace.answer(asked, now, Some((&reading, requests))) {
                    shared.ledger.lock().record(&name, &reading, asked, now);
                }
                if let Role::Gpu(Some(device)) = reading.role {
                    self.gpu_pids.insert(device, reading.pids);
                }
            }
            Ok(Found::Gpus(gpus)) => {
                self.slots.remove(index);
                shared.ledger.lock().forget(&name, now);
                gpus.into_iter().for_each(|(name, gpu)| self.add_gpu(name, gpu, shared));
            }
            Err(fault) => {
                if pace.answer(asked, now, None) {
                    shared.ledger.lock().fail(&name, fault, now);
                }
            }
        }
    }

    fn add_gpu(&mut self, name: String, mut gpu: Box<dyn Meter>, shared: &Shared) {
        match self.hire(&name, move |order| read(&mut *gpu, &order)) {
            Ok(worker) => {
                self.slots.push(Slot { worker: Some(worker), ..Slot::new(&name, Kind::Gpu, &self.site) })
            }
            Err(fault) => shared.ledger.lock().fail(&name, fault, os::now()),
        }
    }

    /// Asks each meter that is due. Returns when to look again.
    pub fn dispatch(&mut self, shared: &Shared, demand: Demand, now: Moment) -> Option<Moment> {
        let (mut orders, mut next) = (Vec::new(), self.forget_at);
        let mut ledger = shared.ledger.lock();
        self.forget_strangers(&mut ledger, now);
        self.review_needs(&mut ledger, now);
        for (index, slot) in self.slots.iter_mut().enumerate() {
            let health = ledger.health(&slot.name);
            if slot.pace.busy_since().is_none() {
                if !matches!(slot.kind, Kind::Gpu) && (!slot.needed || health.status() == Status::Absent) {
                    slot.worker = None;
                }
                let (due, leeway) = slot.pace.due(health, ledger.has_power(&slot.name), demand);
                if slot.needed && due <= now + leeway {
                    let reopen = health.status() == Status::Failing && !slot.pace.answered_late();
                    orders.push((index, Order { reopen, first: health.status() == Status::Unprobed }));
                    slot.pace.ask(now, self.site.settings.timeout + GRACE);
                } else if slot.needed {
                    next = next.into_iter().chain([due]).min();
                }
            }
            next = next.into_iter().chain(slot.pace.expires()).min();
        }
        drop(ledger);
        for (index, order) in orders {
            let slot = &mut self.slots[index];
            let (name, kind) = (slot.name.clone(), slot.kind);
            match slot.worker.take().map_or_else(|| self.hire(&name, job(kind, self.site.clone())), Ok) {
                Ok(worker) => self.slots[index].worker.insert(worker).order(order),
                Err(fault) => {
                    self.take(Answer { name, asked: now, result: Err(fault) }, shared);
                    shared.ring();
                }
            }
        }
        next
    }

    /// A node's meter is needed while no better one will do, or for its breakdown. Those on the BMC are
    /// probed in turn, and not at all once one of them has found no BMC that answers.
    fn review_needs(&mut self, ledger: &mut Ledger, now: Moment) {
        let (mut covered, mut bmc_barred) = (false, false);
        for slot in &mut self.slots {
            let Kind::Node(source) = slot.kind else { continue };
            let health = ledger.health(&slot.name);
            let next_best = !covered && ledger.rules().order.contains(&slot.name);
            let needed = ledger.lead() == Some(&slot.name)
                || match source.on_bmc {
                    true => next_best && !bmc_barred,
                    false => {
                        next_best
                            || !slot.pace.was_asked()
                            || health.status() == Status::Absent
                            || ledger.has_breakdown(&slot.name)
                    }
                };
            let no_bmc =
                source.on_bmc && matches!(health.fault, Some(Fault::Absent(_) | Fault::Unreachable(_)));
            let undecided =
                health.status() == Status::Unprobed || (source.on_bmc && health.has_just_failed());
            bmc_barred |= needed && (no_bmc || undecided);
            covered |= ledger.can_lead(&slot.name, now + NOTICE);
            if slot.pace.busy_since().is_none() && std::mem::replace(&mut slot.needed, needed) != needed {
                if needed {
                    slot.pace = Slot::new(&slot.name, slot.kind, &self.site).pace;
                } else {
                    ledger.rest(&slot.name, now);
                }
            }
        }
    }

    fn forget_strangers(&mut self, ledger: &mut Ledger, now: Moment) {
        if self.forget_at.take_if(|&mut at| at <= now).is_some() {
            let strangers =
                ledger.meter_names().filter(|&name| self.slots.iter().all(|slot| slot.name != name));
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
            .any(|slot| slot.pace.is_awaited(ledger.health(&slot.name), edge, now))
    }

    /// Whether a request that was made since `moment` is still out.
    pub fn is_reading_since(&self, moment: Moment) -> bool {
        self.slots.iter().any(|slot| slot.pace.busy_since() >= Some(moment))
    }

    /// Whether each meter that is needed has had its first try: all of them, or only the node's.
    pub fn has_probed(&self, ledger: &Ledger, gpus_too: bool) -> bool {
        let needed =
            self.slots.iter().filter(|slot| slot.needed && (gpus_too || matches!(slot.kind, Kind::Node(_))));
        needed.map(|slot| ledger.health(&slot.name)).all(|health| health.status() != Status::Unprobed)
    }

    /// Ends the idle workers, which closes their devices. A stuck one ends when its call returns.
    pub fn disband(self) {
        let idle = self.slots.into_iter().filter(|slot| slot.pace.busy_since().is_none());
        idle.filter_map(|slot| slot.worker).collect::<Vec<_>>().into_iter().for_each(Worker::dismiss);
    }

    fn hire(
        &self,
        name: &str,
        mut job: impl FnMut(Order) -> Timed + Send + 'static,
    ) -> Result<Worker<Order>, Fault> {
        let meter = name.to_owned();
        let answer = move |order| {
            let began = os::now();
            let (asked, result) = os::catch_panic(|| job(order))
                .unwrap_or_else(|message| (began, Err(Fault::Failing(message))));
            Answer { name: meter.clone(), asked, result }
        };
        self.outbox
            .hire(name, answer)
            .map_err(|error| Fault::Failing(format!("cannot start its thread: {error}")))
    }
}

impl Slot {
    fn new(name: &str, kind: Kind, site: &Site) -> Self {
        let pace = Pace::new(matches!(kind, Kind::Node(source) if source.on_bmc), site.settings.bmc_period);
        Self { name: name.into(), kind, needed: true, pace, worker: None }
    }
}

/// A result, and when the hardware was asked for it.
type Timed = (Moment, Result<Found, Fault>);

/// A first reading gets three tries if they fail promptly, as a working meter gets three failures.
fn read(meter: &mut dyn Meter, order: &Order) -> Timed {
    let mut tries_left = if order.first { 3 } else { 1 };
    loop {
        let (asked, result) = (os::now(), meter.read());
        tries_left -= 1;
        if tries_left == 0 || !matches!(result, Err(Fault::Failing(_))) || os::now().since(asked) > OVERDUE {
            return (asked, result.map(|reading| Found::Reading(reading, meter.requests())));
        }
        std::thread::sleep(FRESH * meter.requests().max(1));
    }
}

fn job(kind: Kind, site: Arc<Site>) -> impl FnMut(Order) -> Timed + Send + 'static {
    let mut open: Option<Box<dyn Meter>> = None;
    move |order| {
        let began = os::now();
        let source = match kind {
            Kind::Node(source) => source,
            Kind::Family(family) => return (began, (family.find)(&site).map(Found::Gpus)),
            Kind::Gpu => return (began, Err(Fault::Failing("its thread has ended".into()))),
        };
        let kept = open.take().filter(|_| !order.reopen);
        let (asked, result) = match kept.map_or_else(|| (source.open)(&site), Ok) {
            Ok(meter) => read(&mut **open.insert(meter), &order),
            Err(fault) => (began, Err(fault)),
        };
        if source.on_bmc && matches!(result, Err(Fault::Unsupported(_))) {
            site.bmc.close();
        }
        (asked, result)
    }
}
