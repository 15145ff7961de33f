//! The poller's part in the GPUs' power limits: it serves prologs, steps and epilogs, and gives the calls to workers.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use sjoule_energy::limits::{Answer, Change, Grant, LONGEST_WAIT, Limiter};
use sjoule_energy::{GpuDevice, Moment, StepInfo};

use super::Shared;
use super::publisher::Publisher;
use super::worker_pool::WorkerPool;
use crate::limits::Control;
use crate::limits::messages::{Asker, LimitReply, LimitRequest};
use crate::meter::Hardware;
use crate::slurm::gpus::GpuMap;
use crate::state::{envelope, protocol};

/// Dropping it leaves the limits as they are, for the next sampler.
pub struct Limits {
    shared: Arc<Shared>,
    hardware: Arc<Hardware>,
    map: Option<GpuMap>,
    workers: WorkerPool<(Result<Answer, String>, Control)>,
    /// A worker has a GPU's control during a call.
    controls: BTreeMap<GpuDevice, Control>,
    waiting: Vec<Waiting>,
}

struct Waiting {
    socket: OwnedFd,
    request: LimitRequest,
    /// The GPUs that it wants restored.
    gpus: Vec<GpuDevice>,
    deadline: Moment,
    has_first_reply: bool,
}

impl Limits {
    /// It reads sysfs, so it is made before the poller runs.
    pub fn new(hardware: &Hardware, shared: &Arc<Shared>) -> Self {
        Self {
            shared: shared.clone(),
            hardware: Arc::new(hardware.clone()),
            map: GpuMap::new(&hardware.root, &hardware.slurm_gpus),
            workers: WorkerPool::new("limits", shared),
            controls: BTreeMap::new(),
            waiting: Vec::new(),
        }
    }

    /// Gives a step the GPUs of its job's prolog. If the kernel has shown the step its own, the limiter gets those.
    pub fn exchange_gpus(&self, info: &mut StepInfo, now: Moment) {
        let (Some(map), Some(job)) = (&self.map, info.job) else { return };
        let mut limiter = self.shared.limiter.lock();
        if info.is_confined {
            limiter.confine(job, map.boards_of(&info.gpus), now);
        } else if let Some(gpus) = limiter.gpus_of(job) {
            (info.gpus, info.is_confined) = (gpus.into(), true);
        }
    }

    /// The next [`advance`](Self::advance) replies.
    pub fn receive(&mut self, request: LimitRequest, socket: OwnedFd, now: Moment) {
        let (mut limiter, job) = (self.shared.limiter.lock(), request.job);
        let mut gpus = Vec::new();
        match request.asker {
            Asker::Prolog => match self.map.as_ref().and_then(|map| map.grant(&request.gpus)) {
                Some(grant) => limiter.begin_job(job, Grant { wish: request.wish, ..grant }, now),
                None => _ = limiter.end_job(job),
            },
            Asker::Step => limiter.begin_step(job, now),
            Asker::Epilog => gpus = limiter.end_job(job),
            Asker::Administrator => gpus = limiter.restore_all(),
            Asker::Unknown => return drop(protocol::send(&socket, &protocol::unsupported())),
        }
        self.waiting.push(Waiting {
            socket,
            request,
            gpus,
            deadline: now + LONGEST_WAIT,
            has_first_reply: false,
        });
    }

    /// Does all that is due. Returns when to poll again.
    pub fn advance(&mut self, publisher: Option<&Publisher>, now: Moment) -> Option<Moment> {
        if self.map.is_none() && self.waiting.is_empty() && self.shared.limiter.lock().is_idle() {
            return None;
        }
        let running = self.shared.ledger.lock().steps().filter_map(|(_, job)| job).collect();
        let mut limiter = self.shared.limiter.lock();
        limiter.note_running(&running, now);
        for (answer, control) in self.workers.collect() {
            limiter.answer(control.gpu, answer, now);
            self.controls.insert(control.gpu, control);
        }
        for call in limiter.calls(now) {
            let mut control = self.controls.remove(&call.gpu).unwrap_or_else(|| Control::new(call.gpu));
            let hardware = self.hardware.clone();
            self.workers.add(false, move || (control.call(&hardware, call.write), control));
        }
        self.controls.retain(|&gpu, _| limiter.needs(gpu));
        let replies = Vec::from_iter(self.waiting.iter().map(|waiting| waiting.lines(&mut limiter, now)));
        let (needs_save, changes, next) =
            (limiter.needs_save(now), limiter.take_changes(), limiter.next_change(now));
        drop(limiter);

        let for_workers = self.workers.dispatch(now, true);
        publisher.filter(|_| needs_save).into_iter().for_each(Publisher::wake);
        let mut replies = replies.into_iter();
        self.waiting.retain_mut(|waiting| waiting.reply(replies.next().flatten()));
        changes.iter().for_each(log);
        let deadlines =
            self.waiting.iter().map(|waiting| waiting.deadline).filter(|&deadline| deadline > now);
        deadlines.chain(next).chain(for_workers).min()
    }
}

impl Waiting {
    /// `None` while it is worth waiting.
    fn lines(&self, limiter: &mut Limiter, now: Moment) -> Option<Vec<String>> {
        fn lines(items: Vec<impl ToString>) -> Vec<String> {
            items.iter().map(ToString::to_string).collect()
        }
        let LimitRequest { asker, job, wish, .. } = self.request;
        match asker {
            Asker::Prolog => limiter.outcome(job, now).map(|outcome| lines(outcome.notices)),
            Asker::Step => limiter.tell_step(job, wish, now).map(lines),
            _ => limiter.unrestored(&self.gpus, now >= self.deadline, now).map(lines),
        }
    }

    /// Returns whether it goes on waiting.
    fn reply(&mut self, lines: Option<Vec<String>>) -> bool {
        let is_waiting = lines.is_none();
        if !(is_waiting && std::mem::replace(&mut self.has_first_reply, true)) {
            let reply = LimitReply { is_waiting, lines: lines.unwrap_or_default() };
            let _ = protocol::send(&self.socket, &envelope::message(&reply));
        }
        is_waiting
    }
}

fn log(change: &Change) {
    match change {
        Change::Set { .. } | Change::Restored { .. } => log::info!("{change}"),
        Change::Overruled { .. } | Change::NoProlog(_) => log::warn!("{change}"),
        Change::Failed { .. } => log::error!("{change}; trying again every few seconds"),
        Change::CannotSave(_) => {
            log::error!("{change}; make room in the state folder, or set EnergyStateDir")
        }
    }
}
