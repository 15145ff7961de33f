//! The sampler's side of its connections: who is there, and who waits for an answer.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;

use super::link::{self, Reply, Request};
use crate::energy::{Moment, StepId};

#[derive(Default)]
pub struct Desk {
    /// By the token under which each is polled.
    callers: BTreeMap<u64, Caller>,
    waiting: Vec<Waiting>,
    /// The steps that are known from the ledger or a mark, and have not called this sampler yet.
    pub unconnected: BTreeSet<StepId>,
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
    HungUp(Option<StepId>),
}

impl Desk {
    pub fn seat(&mut self, token: u64, socket: OwnedFd) {
        self.callers.insert(token, Caller { socket, step: None });
    }

    pub fn socket(&self, token: u64) -> Option<&OwnedFd> {
        self.callers.get(&token).map(|caller| &caller.socket)
    }

    pub fn is_connected(&self, step: StepId) -> bool {
        self.callers.values().any(|caller| caller.step == Some(step))
    }

    /// What the caller has to say, if anything. A request then waits for [`take_ready`](Self::take_ready).
    pub fn listen(&mut self, token: u64, now: Moment) -> Option<Call> {
        let caller = self.callers.get_mut(&token)?;
        let Ok(request) = link::receive::<Request>(&caller.socket) else {
            return Some(Call::HungUp(caller.step));
        };
        let request = request?;
        caller.step = caller.step.or(request.claim.as_ref().map(|claim| claim.id));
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

    pub fn remove(&mut self, token: u64) {
        self.callers.remove(&token);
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
        if let Some(socket) = self.socket(request.token) {
            let _ = link::send(socket, reply);
        }
    }

    pub fn next_deadline(&self) -> Option<Moment> {
        self.waiting.iter().map(|waiting| waiting.deadline).min()
    }
}
