//! The connections of `sjoule trace`. A reader that falls behind loses rows, and its trace says how many.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::OwnedFd;

use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};
use sjoule_energy::Moment;

use super::{Shared, trace_queue};
use crate::config::Settings;
use crate::os;
use crate::state::envelope;
use crate::state::protocol;
use crate::state::trace_messages::{MOST_TRACES, TraceReply};
use crate::trace::{self, Entry, Item};

/// The bytes that may wait for one reader: about a quarter of an hour of a node with eight GPUs.
const MOST_WAITING: usize = 1 << 20;
/// A message is closed at this size, which is far below what a socket takes.
const MESSAGE: usize = 16 << 10;

#[derive(Default)]
pub struct Tracers {
    /// By the token under which each is polled.
    open: BTreeMap<u64, Tracer>,
    /// The latest time in any row. No later row has an earlier one.
    latest: Moment,
}

struct Tracer {
    socket: OwnedFd,
    origin: Moment,
    /// The rows that the socket has not taken, by message.
    waiting: VecDeque<String>,
    /// While rows are being dropped for this reader, their count. It gets a new opening once `waiting` is empty. A
    /// new reader starts at `Some(0)`, so that it gets its first opening in the same way.
    missed: Option<u64>,
    /// Whether the tool has ended the trace, and only waits for the rest.
    is_ending: bool,
}

impl Tracers {
    /// Takes over a connection that is polled under `token`.
    pub fn add(&mut self, token: u64, socket: OwnedFd, origin: Moment, epoll: &Epoll) {
        // Edge-triggered, so that a reader who has stopped wakes nobody.
        let flags = EpollFlags::EPOLLIN | EpollFlags::EPOLLOUT | EpollFlags::EPOLLET;
        if self.open.len() < MOST_TRACES && epoll.modify(&socket, &mut EpollEvent::new(flags, token)).is_ok()
        {
            let tracer =
                Tracer { socket, origin, waiting: VecDeque::new(), missed: Some(0), is_ending: false };
            self.open.insert(token, tracer);
        } else {
            let refusal = TraceReply { is_refused: true, ..TraceReply::default() };
            let _ = protocol::send(&socket, &envelope::message(&refusal));
            let _ = epoll.delete(&socket);
        }
    }

    pub fn has(&self, token: u64) -> bool {
        self.open.contains_key(&token)
    }

    /// Hands the new rows to each reader that takes them. It never blocks.
    pub fn send(&mut self, shared: &Shared, settings: &Settings, epoll: &Epoll) {
        if self.open.is_empty() {
            return;
        }
        self.open.retain(|_, tracer| tracer.flush().is_ok() || tracer.close(epoll));
        let ledger = shared.ledger.lock();
        let mut entries = shared.trace.take(true);
        let needs_opening = self.open.values().any(Tracer::can_go_on);
        let mut opening = needs_opening.then(|| trace_queue::opening(&ledger, settings, os::now()));
        drop(ledger);
        for entry in entries.iter_mut().chain(opening.iter_mut().flatten()) {
            self.latest = self.latest.max(entry.now);
            entry.now = self.latest;
        }
        self.open.retain(|_, tracer| {
            tracer.take(&entries, opening.as_deref().unwrap_or_default(), self.latest);
            (tracer.flush().is_ok() && !tracer.is_done()) || tracer.close(epoll)
        });
        if self.open.is_empty() {
            shared.trace.take(false);
        }
    }
}

impl Tracer {
    fn can_go_on(&self) -> bool {
        self.missed.is_some() && self.waiting.is_empty()
    }

    fn is_done(&self) -> bool {
        self.is_ending && self.waiting.is_empty() && self.missed.is_none()
    }

    /// `opening` describes the node as it is after `entries`.
    fn take(&mut self, entries: &[Entry], opening: &[Entry], now: Moment) {
        if !self.is_ending {
            let rows = trace::to_csv(entries, self.origin);
            let waiting: usize = self.waiting.iter().map(String::len).sum();
            if self.missed.is_none() && waiting + rows.len() <= MOST_WAITING {
                self.queue(&rows);
            } else if self.missed != Some(0) && !rows.is_empty() {
                *self.missed.get_or_insert(0) += rows.lines().count() as u64;
            }
        }
        if let Some(missed) = self.missed.take_if(|_| self.waiting.is_empty() && !opening.is_empty()) {
            let dropped = (missed > 0).then_some(Entry { now, at: now, item: Item::Dropped(missed) });
            self.queue(&trace::to_csv(dropped.as_slice(), self.origin));
            self.queue(&trace::to_csv(opening, self.origin));
        }
        // The tool sends nothing after its request, so only the end of its side matters.
        self.is_ending |= protocol::receive(&self.socket).is_err();
    }

    fn queue(&mut self, rows: &str) {
        for row in rows.split_inclusive('\n') {
            match self.waiting.back_mut().filter(|message| message.len() + row.len() <= MESSAGE) {
                Some(message) => message.push_str(row),
                None => self.waiting.push_back(row.into()),
            }
        }
    }

    /// Sends what the socket takes. An error means that the connection is over.
    fn flush(&mut self) -> io::Result<()> {
        while let Some(rows) = self.waiting.front() {
            let reply = TraceReply { rows: rows.clone(), is_refused: false };
            match protocol::send(&self.socket, &envelope::message(&reply)) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                sent => sent?,
            }
            self.waiting.pop_front();
        }
        Ok(())
    }

    /// Returns false, for `retain`.
    fn close(&self, epoll: &Epoll) -> bool {
        // Closing is not enough while a child of slurmd still has a copy of the descriptor.
        let _ = epoll.delete(&self.socket);
        false
    }
}

#[cfg(test)]
mod tests;
