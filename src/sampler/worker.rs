//! A thread that does one blocking job at a time for the poller, so that nothing else waits on it.

use std::io;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use super::Shared;
use crate::os;

/// Its thread ends when this is dropped and the job in hand, if any, has returned.
pub struct Worker<Order> {
    orders: mpsc::Sender<Order>,
    thread: os::Thread,
}

/// Where workers leave their results.
pub struct Outbox<T> {
    results: mpsc::Sender<T>,
    shared: Arc<Shared>,
}

impl<T: Send + 'static> Outbox<T> {
    pub fn new(shared: &Arc<Shared>) -> (Self, mpsc::Receiver<T>) {
        let (results, inbox) = mpsc::channel();
        (Self { results, shared: shared.clone() }, inbox)
    }

    pub fn hire<Order: Send + 'static>(
        &self,
        name: &str,
        mut job: impl FnMut(Order) -> T + Send + 'static,
    ) -> io::Result<Worker<Order>> {
        let (orders, queue) = mpsc::channel();
        let (results, shared) = (self.results.clone(), self.shared.clone());
        let thread = os::spawn(name, move || {
            for order in queue {
                if results.send(job(order)).is_ok() {
                    shared.ring();
                }
            }
        })?;
        Ok(Worker { orders, thread })
    }
}

impl<Order> Worker<Order> {
    /// If its thread has died, no result comes, and the order times out like any other.
    pub fn order(&self, order: Order) {
        let _ = self.orders.send(order);
    }

    /// Waits for the thread to end. Only for a worker that has no job in hand.
    pub fn dismiss(mut self) {
        drop(self.orders);
        self.thread.wait(Duration::MAX);
    }
}
