//! The sampler's side of its connections: who is there, and who waits for an answer.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;

use crate::energy::{Moment, StepId};
use crate::state::protocol::{self, Reply, Request};

#[derive(Default)]
pub struct Connections {
    /// By the token under which each is polled.
    callers: BTreeMap<u64, Caller>,
    waiting: Vec<Waiting>,
    /// The steps that are known from the ledger or a mark, and have not called this sampler yet.
    unconnected: BTreeSet<StepId>,
}

struct Caller {
    socket: OwnedFd,
    step: Option<StepId>,
}

pub struct Waiting {
    token: u64,
    pub step: Option<StepId>,
    pub at: Moment,
    deadline: Moment,
}

pub enum Call {
    Asked(Request),
    HungUp(OwnedFd, Option<StepId>),
}

impl Connections {
    pub fn add(&mut self, token: u64, socket: OwnedFd) {
        self.callers.insert(token, Caller { socket, step: None });
    }

    /// Notes which steps are running, so that those without a connection can be looked after.
    pub fn expect(&mut self, steps: impl Iterator<Item = StepId>) {
        self.unconnected = steps.collect();
        self.callers
            .values()
            .filter_map(|caller| caller.step)
            .for_each(|step| _ = self.unconnected.remove(&step));
    }

    pub fn expects_any(&self) -> bool {
        !self.unconnected.is_empty()
    }

    /// The steps that have ended without ever calling.
    pub fn take_gone(&mut self, is_running: impl Fn(StepId) -> bool) -> BTreeSet<StepId> {
        let (running, gone) =
            std::mem::take(&mut self.unconnected).into_iter().partition(|&step| is_running(step));
        self.unconnected = running;
        gone
    }

    /// What the caller has to say, if anything. A request then waits for [`take_ready`](Self::take_ready).
    pub fn listen(&mut self, token: u64, now: Moment) -> Option<Call> {
        let caller = self.callers.get_mut(&token)?;
        let Ok(request) = protocol::receive::<Request>(&caller.socket) else {
            return self.callers.remove(&token).map(|caller| Call::HungUp(caller.socket, caller.step));
        };
        let request = request?;
        caller.step = caller.step.or(request.info.as_ref().map(|info| info.id));
        if let Some(step) = caller.step {
            self.unconnected.remove(&step);
        }
        self.waiting.push(Waiting {
            token,
            step: caller.step,
            at: request.at.min(now),
            deadline: request.deadline,
        });
        Some(Call::Asked(request))
    }

    /// The requests whose time is up, or for whose moment `is_read` holds.
    pub fn take_ready(&mut self, now: Moment, is_read: impl Fn(Moment) -> bool) -> Vec<Waiting> {
        let (ready, waiting) =
            self.waiting.drain(..).partition(|waiting| waiting.deadline <= now || is_read(waiting.at));
        self.waiting = waiting;
        ready
    }

    /// A caller that does not take its answers loses them.
    pub fn answer(&self, request: &Waiting, reply: &Reply) {
        if let Some(caller) = self.callers.get(&request.token) {
            let _ = protocol::send(&caller.socket, reply);
        }
    }

    pub fn next_deadline(&self) -> Option<Moment> {
        self.waiting.iter().map(|waiting| waiting.deadline).min()
    }
}
