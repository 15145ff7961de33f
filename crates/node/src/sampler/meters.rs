//! The meters of this node: which are needed, when they are read, and what becomes of their answers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use sjoule_energy::meters::MeterState;
use sjoule_energy::{Coverage, Fault, GpuDevice, GpuPolicy, Ledger, Moment, RECENT, Status};

use super::Shared;
use super::gpu_access::GpuAccess;
use super::read_task::{Answer, Found, Kind, ReadTask};
use super::schedule::{Activity, Demand, OVERDUE, Schedule};
use super::trace_queue::TraceQueue;
use super::worker_pool::{QUICK, WorkerPool};
use crate::config::FAKE;
use crate::meter::{self, GPU_FAMILIES, GpuFamily, Gpus, Hardware, Link, Meter};
use crate::{logging, os};

/// A stand-in is probed this long before it is needed.
const NOTICE: Duration = Duration::from_secs(5);
/// Our timeout is this much longer than the device's own, because the device's error names the cause better.
const GRACE: Duration = Duration::from_millis(200);
/// This meter is always read for the CPU and memory energy, also if `EnergySource` does not list it.
const BREAKDOWN: &str = "rapl";

/// Dropping it closes the devices. A stuck one is closed when its call returns.
pub struct Meters {
    workers: WorkerPool<Answer>,
    hardware: Arc<Hardware>,
    /// The node's meters, best first, then the families of GPUs, then the GPUs.
    slots: Vec<Slot>,
    is_always_busy: bool,
    activity: Activity,
    /// The latest moment for which someone has asked for a fresh reading.
    edge: Option<Moment>,
    /// The latest of the jobs' marks, until the counters have been read for it.
    mark: Option<Moment>,
    gpu_access: GpuAccess,
    /// When to remove from the ledger the meters that this sampler has not found.
    forget_at: Option<Moment>,
    /// The processes on each GPU, for shares.
    pub gpu_pids: BTreeMap<GpuDevice, Vec<u32>>,
}

struct Slot {
    name: Arc<str>,
    kind: Kind,
    needed: bool,
    schedule: Schedule,
    /// `None` until it is opened, and while a worker has it.
    meter: Option<Box<dyn Meter>>,
    /// For a family: whether it has found its GPUs since they were last released.
    has_found: bool,
}

impl Meters {
    pub fn new(hardware: Hardware, shared: &Arc<Shared>, is_always_busy: bool, now: Moment) -> Self {
        let settings = &hardware.settings;
        let mut names = settings.order();
        let is_real = names.first() != Some(&FAKE);
        // The last slurmd's meter is read once more, even if the settings no longer allow it.
        let last = shared.ledger.lock().active().and_then(meter::source).map(|source| source.name);
        for name in last.into_iter().chain(is_real.then_some(BREAKDOWN)) {
            names.extend((!names.contains(&name)).then_some(name));
        }
        let sources = names.into_iter().filter_map(meter::source);
        let mut slots: Vec<_> =
            sources.map(|source| Slot::new(source.name, Kind::Node(source), &hardware)).collect();
        if settings.gpus == GpuPolicy::Separate || (is_real && settings.gpus != GpuPolicy::Ignore) {
            slots.extend(
                GPU_FAMILIES.iter().map(|family| Slot::new(family.name, Kind::Family(family), &hardware)),
            );
        }
        Self {
            workers: WorkerPool::new("meter", shared),
            hardware: Arc::new(hardware),
            slots,
            is_always_busy,
            activity: Activity::new(now),
            edge: None,
            mark: None,
            gpu_access: GpuAccess::Checking(now),
            forget_at: Some(now + RECENT),
            gpu_pids: BTreeMap::new(),
        }
    }

    pub fn want_reading(&mut self, at: Moment) {
        self.edge = self.edge.max(Some(at));
    }

    pub fn want_reading_for_mark(&mut self, at: Moment) {
        self.mark = self.mark.max(Some(at));
    }

    /// The mark that was wanted, once no reading for it is worth waiting for. Call this after [`Self::dispatch`].
    pub fn take_read_mark(&mut self, shared: &Shared, now: Moment) -> Option<Moment> {
        let (mark, ledger) = (self.mark?, shared.ledger.lock());
        let is_awaited = |slot: &Slot| slot.schedule.busy_since().is_some() && slot.serves_marks(&ledger);
        self.mark.take_if(|_| now >= mark + OVERDUE || !self.slots.iter().any(is_awaited))
    }

    /// Books the answers that have come, and the requests that have timed out. Returns the time of the latest that was
    /// not only for a mark.
    pub fn collect(&mut self, shared: &Shared) -> Option<Moment> {
        let answers = self.workers.collect();
        let (now, timeout) = (os::now(), self.hardware.settings.timeout);
        // A reading is dated to when it was asked for, and a failure to now.
        let is_for_mark =
            |name| self.slots.iter().any(|slot| slot.name == name && slot.schedule.is_for_mark());
        let regular = answers.iter().filter(|answer| !is_for_mark(answer.task.name.clone()));
        let mut latest = regular.map(|answer| if answer.result.is_ok() { answer.asked } else { now }).max();
        answers.into_iter().for_each(|answer| self.take(answer, shared, now));
        for slot in
            self.slots.iter_mut().filter(|slot| slot.schedule.expires().is_some_and(|expires| expires <= now))
        {
            slot.schedule.abandon(now, timeout);
            let cause = format!("it is stuck: no answer within EnergyIPMITimeout ({} s)", timeout.as_secs());
            let fault = Fault::failing(cause).with_remedy("look in `dmesg`");
            shared.trace.fail(&mut shared.ledger.lock(), &slot.name, fault, now);
            latest = Some(now);
        }
        latest
    }

    fn take(&mut self, Answer { task, asked, answered, result }: Answer, shared: &Shared, now: Moment) {
        let Some(slot) = self.slots.iter_mut().find(|slot| slot.name == task.name) else { return };
        slot.meter = task.meter;
        match result {
            Ok(Found::Reading(reading, requests)) => {
                logging::write(log::Level::Trace, format_args!("{}: {reading}", slot.name));
                if slot.schedule.answer(asked, answered, Some((&reading, requests))) {
                    shared.trace.record(&mut shared.ledger.lock(), &slot.name, &reading, asked, now);
                }
                if let Coverage::Gpu(Some(device)) = reading.coverage {
                    self.gpu_pids.insert(device, reading.pids);
                }
            }
            Ok(Found::Gpus(gpus)) => {
                slot.schedule.answer(asked, answered, None);
                slot.has_found = true;
                shared.trace.forget(&mut shared.ledger.lock(), &slot.name, now);
                self.add_gpus(gpus);
            }
            // A probe that finds no device counts, even if it answers after its timeout.
            Err(fault) if slot.schedule.answer(asked, answered, None) || fault.is_absence() => {
                let is_first = shared.ledger.lock().health(&slot.name).status() == Status::Unprobed;
                if is_first && fault.is_absence() && matches!(slot.kind, Kind::Gpu) {
                    log::warn!(
                        "{}: {fault}; its energy is counted only if the node's meter covers it",
                        slot.name
                    );
                }
                shared.trace.fail(&mut shared.ledger.lock(), &slot.name, fault, now)
            }
            Err(_) => {}
        }
    }

    fn add_gpus(&mut self, gpus: Gpus) {
        for (name, gpu) in gpus {
            if self.slots.iter().all(|slot| *slot.name != name) {
                self.slots.push(Slot { meter: Some(gpu), ..Slot::new(&name, Kind::Gpu, &self.hardware) });
            }
        }
    }

    /// Asks each meter that is due. Returns when to poll again.
    pub fn dispatch(&mut self, shared: &Shared, now: Moment) -> Option<Moment> {
        let mut ledger = shared.ledger.lock();
        let steps_run = self.is_always_busy || ledger.steps().len() > 0;
        if steps_run || self.gpu_access == GpuAccess::InUse {
            self.activity.note_steps(now);
        }
        let unneeded = self.review_gpus(&mut ledger, &shared.trace, steps_run, now);
        self.review_node_meters(&mut ledger, &shared.trace, now);
        self.forget_missing(&mut ledger, &shared.trace, now);
        let (mut due_now, mut next) =
            (Vec::new(), self.forget_at.into_iter().chain(self.gpu_access.next_change()).min());
        for (index, slot) in self
            .slots
            .iter()
            .enumerate()
            .filter(|(_, slot)| slot.needed && slot.schedule.busy_since().is_none())
        {
            let health = ledger.health(&slot.name);
            match slot.schedule.due(health, self.demand(slot, &ledger, now)) {
                (due, leeway) if due <= now + leeway => due_now.push((index, health.status(), false)),
                _ if self.mark.is_some_and(|at| slot.schedule.needs_reading_for_mark(at, now))
                    && slot.serves_marks(&ledger) =>
                {
                    due_now.push((index, health.status(), true))
                }
                (due, _) => next = next.into_iter().chain([due]).min(),
            }
        }
        drop(ledger);
        // Closing a device may take time, so it is not done under the ledger's lock.
        drop(unneeded);
        for (index, status, is_for_mark) in due_now {
            self.start_read(index, status, is_for_mark, now);
        }
        let expiries = self.slots.iter().filter_map(|slot| slot.schedule.expires());
        let is_urgent = self.edge.max(self.mark).is_some_and(|edge| now < edge + OVERDUE);
        expiries.chain(next).chain(self.workers.dispatch(now, is_urgent)).min()
    }

    fn demand(&self, slot: &Slot, ledger: &Ledger, now: Moment) -> Demand {
        if slot.has_found {
            return Demand::default();
        }
        let state = ledger.meter(&slot.name);
        let is_late = ledger.node.basis.modelled
            && ledger.active() == Some(&slot.name)
            && !ledger.needs_at_edges(&slot.name);
        Demand {
            // A late meter says nothing about a step's edges, but the model needs its figure from before the load.
            edge: if is_late { self.activity.first_step } else { self.edge },
            is_busy: self.activity.is_busy(now) || state.is_some_and(|state| state.power(now).is_none()),
            confirm: state.is_some_and(MeterState::awaits_confirmation)
                || self.edge.is_some_and(|edge| now < edge + OVERDUE && ledger.awaits_tick(&slot.name, edge)),
        }
    }

    fn start_read(&mut self, index: usize, status: Status, is_for_mark: bool, now: Moment) {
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
        // A GPU's first reading, and the start of its driver, can take long.
        let may_be_slow =
            matches!(slot.kind, Kind::Gpu | Kind::Family(GpuFamily { is_quick_to_find: false, .. }));
        let is_quick = slot.schedule.is_quicker_than(QUICK) && (slot.schedule.was_asked() || !may_be_slow);
        let hardware = self.hardware.clone();
        let ask = if is_for_mark { Schedule::ask_for_mark } else { Schedule::ask };
        ask(&mut slot.schedule, now, hardware.settings.timeout + GRACE);
        self.workers.add(is_quick, move || task.run(&hardware));
    }

    /// Lets go of the GPUs on an empty node, and finds them again for the next step. Returns the slots to drop.
    fn review_gpus(
        &mut self,
        ledger: &mut Ledger,
        trace: &TraceQueue,
        steps_run: bool,
        now: Moment,
    ) -> Vec<Slot> {
        let is_read = |since| self.slots.iter().all(|slot| slot.has_been_checked(ledger, since, now));
        let was_released = self.gpu_access.is_released();
        self.gpu_access = self.gpu_access.next(steps_run, is_read, now);
        let is_released = self.gpu_access.is_released();
        if was_released && !is_released {
            self.forget_at = Some(now + RECENT);
        }
        for slot in self.slots.iter_mut().filter(|slot| slot.schedule.busy_since().is_none()) {
            let Kind::Family(family) = slot.kind else { continue };
            if is_released && slot.has_found {
                *slot = Slot::new(family.name, slot.kind, &self.hardware);
            }
            slot.needed = !is_released && (family.is_quick_to_find || !slot.has_found);
        }
        if !is_released || self.slots.iter().all(|slot| !matches!(slot.kind, Kind::Gpu)) {
            return Vec::new();
        }
        trace.release_gpus(ledger, now);
        self.gpu_pids.clear();
        let is_free_gpu =
            |slot: &Slot| matches!(slot.kind, Kind::Gpu) && slot.schedule.busy_since().is_none();
        let (unneeded, kept) = std::mem::take(&mut self.slots).into_iter().partition(is_free_gpu);
        self.slots = kept;
        unneeded
    }

    /// A node's meter is read while no better one works, or if it measures components. IPMI meters are probed one
    /// at a time, and not at all once one of them finds no BMC that answers.
    fn review_node_meters(&mut self, ledger: &mut Ledger, trace: &TraceQueue, now: Moment) {
        let (mut is_covered, mut ipmi_must_wait) = (false, false);
        for slot in &mut self.slots {
            let Kind::Node(source) = slot.kind else { continue };
            let (state, health) = (ledger.meter(source.name), ledger.health(source.name));
            let is_active = ledger.active() == Some(source.name);
            let is_next_best = !is_covered && ledger.rules.order.iter().any(|name| name == source.name);
            let is_unknown = !slot.schedule.was_asked() || health.status() == Status::Absent;
            let needed = is_active
                || match source.link {
                    Link::Ipmi => is_next_best && !ipmi_must_wait,
                    Link::Network => is_next_best,
                    Link::Kernel => {
                        is_next_best || is_unknown || state.is_some_and(MeterState::has_breakdown)
                    }
                };
            let no_bmc = health.fault.as_ref().is_some_and(|fault| source.finds_no_bmc(fault));
            let is_undecided = health.status() == Status::Unprobed
                || (source.link == Link::Ipmi && health.has_just_failed());
            ipmi_must_wait |= needed && (no_bmc || is_undecided);
            is_covered |= state.is_some_and(|state| state.can_be_active(is_active, now + NOTICE));
            if slot.schedule.busy_since().is_none() && slot.needed != needed {
                if needed {
                    *slot = Slot::new(source.name, slot.kind, &self.hardware);
                } else {
                    (slot.needed, slot.meter) = (false, None);
                    trace.deactivate(ledger, source.name, now);
                }
            }
        }
    }

    fn forget_missing(&mut self, ledger: &mut Ledger, trace: &TraceQueue, now: Moment) {
        if let Some(due) = self.forget_at.take_if(|&mut at| at <= now) {
            // A GPU that was released has no slot, but it has answered since the GPUs were last looked for.
            let is_known =
                |meter: &MeterState| meter.is_gpu() && meter.health.last_good >= Some(due - RECENT);
            let missing = ledger
                .meters
                .iter()
                .filter(|meter| !is_known(meter) && self.slots.iter().all(|slot| *slot.name != meter.name));
            for name in missing.map(|meter| meter.name.clone()).collect::<Vec<_>>() {
                trace.forget(ledger, &name, now);
            }
        }
    }

    /// Whether a step's figure for `at` can be given: each meter that it needs has answered, or is too slow to wait
    /// for.
    pub fn has_read(&self, ledger: &Ledger, at: Moment, now: Moment) -> bool {
        let is_awaited = |slot: &Slot| match slot.kind {
            Kind::Family(_) => {
                let is_loading = slot.schedule.busy_since().is_some_and(|asked| now.since(asked) < OVERDUE);
                is_loading
                    && !slot.has_found
                    && ledger.meters.iter().any(MeterState::is_gpu)
                    && ledger.health(&slot.name).fault.is_none()
            }
            _ => {
                let mut demand = self.demand(slot, ledger, now);
                // Only a counter's confirmation is waited for. Confirmed watts would not change the energy up to `at`.
                let is_held = |meter: &MeterState| meter.is_counter() && meter.awaits_confirmation();
                demand.confirm &=
                    ledger.meter(&slot.name).is_some_and(is_held) || ledger.awaits_tick(&slot.name, at);
                ledger.needs_at_edges(&slot.name)
                    && slot.schedule.is_awaited(ledger.health(&slot.name), demand, at, now)
            }
        };
        !self.slots.iter().filter(|slot| slot.needed).any(is_awaited)
    }

    /// Whether a request that was made since `moment` is still running.
    pub fn is_reading_since(&self, moment: Moment) -> bool {
        self.slots.iter().any(|slot| slot.schedule.busy_since() >= Some(moment))
    }

    /// Whether each meter that is needed has had its first try: all of them, or only the node's.
    pub fn has_probed(&self, ledger: &Ledger, gpus_too: bool) -> bool {
        let mut needed =
            self.slots.iter().filter(|slot| slot.needed && (gpus_too || matches!(slot.kind, Kind::Node(_))));
        needed.all(|slot| slot.has_found || ledger.health(&slot.name).status() != Status::Unprobed)
    }
}

impl Slot {
    fn new(name: &str, kind: Kind, hardware: &Hardware) -> Self {
        let (link, is_exact) = if let Kind::Node(source) = kind {
            (source.link, source.is_exact)
        } else {
            (Link::Kernel, false)
        };
        let schedule = Schedule::new(link, hardware.settings.bmc_period, is_exact);
        Self { name: name.into(), kind, needed: true, schedule, meter: None, has_found: false }
    }

    /// Only a counter is read for a mark. If users chose when watts are sampled, they could choose their own total.
    fn serves_marks(&self, ledger: &Ledger) -> bool {
        let is_sound_counter = |meter: &MeterState| meter.is_counter() && meter.health.fault.is_none();
        self.schedule.is_quick()
            && ledger.needs_at_edges(&self.name)
            && ledger.meter(&self.name).is_some_and(is_sound_counter)
    }

    /// Whether this GPU has been read since the idle check began at `since`, and its power is known.
    fn has_been_checked(&self, ledger: &Ledger, since: Moment, now: Moment) -> bool {
        let health = ledger.health(&self.name);
        let has_answered = self.schedule.was_asked() && self.schedule.busy_since().is_none();
        match self.kind {
            Kind::Node(_) => true,
            Kind::Family(_) => {
                has_answered && (self.has_found || self.schedule.due(health, Demand::default()).0 > since)
            }
            Kind::Gpu => {
                let is_known = |gpu: &MeterState| gpu.power(now).is_some() && !gpu.awaits_confirmation();
                has_answered
                    && (health.status() != Status::Present
                        || (health.fault.is_none() && ledger.meter(&self.name).is_some_and(is_known)))
            }
        }
    }
}
