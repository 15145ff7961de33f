//! Work that may never return, such as a call into a wedged driver.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

/// What `work` gives, or `None` if it takes longer than `patience`. Its thread is then left behind.
pub fn within<T: Send + 'static>(patience: Duration, work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || sender.send(work()));
    receiver.recv_timeout(patience).ok()
}
