//! Threads that make blocking calls for the poller, so that a stuck device holds up nothing else.
//!
//! There is a thread for each running task. But waking one costs more than reading sysfs, so quick tasks share one
//! worker. If it blocks for 2 ms, the other tasks move to other workers.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::Shared;
use crate::energy::Moment;
use crate::os;

/// How long a task may keep others waiting.
pub const QUICK: Duration = Duration::from_millis(2);

/// Dropping it ends each thread once its task, if it has one, has returned.
pub struct WorkerPool<T> {
    name: &'static str,
    queue: Arc<Queue<T>>,
    threads: Vec<os::Thread>,
    /// Tasks whose results have not been collected.
    running: usize,
    /// Threads to wake for the tasks that were just added: one for each slow task, and one for all others.
    to_wake: (usize, bool),
    woken_at: Moment,
}

struct Queue<T> {
    state: Mutex<State<T>>,
    has_work: Condvar,
    shared: Arc<Shared>,
}

struct State<T> {
    tasks: VecDeque<Box<dyn FnOnce() -> T + Send>>,
    results: Vec<T>,
    is_stopping: bool,
}

impl<T: Send + 'static> WorkerPool<T> {
    pub fn new(name: &'static str, shared: &Arc<Shared>) -> Self {
        let state = Mutex::new(State { tasks: VecDeque::new(), results: Vec::new(), is_stopping: false });
        let queue = Arc::new(Queue { state, has_work: Condvar::new(), shared: shared.clone() });
        Self { name, queue, threads: Vec::new(), running: 0, to_wake: (0, false), woken_at: Moment::BOOT }
    }

    /// Makes sure that there is a thread for one more task.
    pub fn make_room(&mut self) -> io::Result<()> {
        if self.threads.len() <= self.running {
            let queue = self.queue.clone();
            self.threads.push(os::spawn(self.name, move || queue.work())?);
        }
        Ok(())
    }

    /// Adds a task, for which there must be room. It may not begin before the next [`dispatch`](Self::dispatch).
    pub fn add(&mut self, is_quick: bool, task: impl FnOnce() -> T + Send + 'static) {
        let tasks = &mut self.queue.state.lock().tasks;
        if is_quick {
            tasks.push_back(Box::new(task));
            self.to_wake.1 = true;
        } else {
            tasks.push_front(Box::new(task));
            self.to_wake.0 += 1;
        }
        self.running += 1;
    }

    /// Wakes workers for the tasks that wait. Returns when to poll again, or `None` if a worker will signal.
    pub fn dispatch(&mut self, now: Moment) -> Option<Moment> {
        let (waiting, uncollected) = {
            let state = self.queue.state.lock();
            (state.tasks.len(), !state.results.is_empty())
        };
        let (slow, any_quick) = std::mem::take(&mut self.to_wake);
        let count = match slow + usize::from(any_quick) {
            0 if now >= self.woken_at + QUICK => waiting,
            count => count,
        };
        if count > 0 {
            self.woken_at = now;
            (0..count).for_each(|_| _ = self.queue.has_work.notify_one());
        }
        if uncollected { Some(now) } else { (waiting > 0).then_some(self.woken_at + QUICK) }
    }

    pub fn collect(&mut self) -> Vec<T> {
        let results = std::mem::take(&mut self.queue.state.lock().results);
        self.running -= results.len();
        results
    }
}

impl<T> Queue<T> {
    fn work(&self) {
        let mut state = self.state.lock();
        while !state.is_stopping {
            let Some(task) = state.tasks.pop_front() else {
                self.has_work.wait(&mut state);
                continue;
            };
            let result = MutexGuard::unlocked(&mut state, task);
            state.results.push(result);
            // While tasks wait, the poller is due back anyway.
            if state.tasks.is_empty() {
                MutexGuard::unlocked(&mut state, || self.shared.wake());
            }
        }
    }
}

impl<T> Drop for WorkerPool<T> {
    fn drop(&mut self) {
        const TIME_TO_STOP: Duration = Duration::from_millis(200);
        self.queue.state.lock().is_stopping = true;
        self.queue.has_work.notify_all();
        let deadline = os::now() + TIME_TO_STOP;
        self.threads.iter_mut().for_each(|thread| _ = thread.wait(deadline.since(os::now())));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::config::Settings;
    use crate::testing::eventually;

    #[test]
    fn a_quick_task_that_gets_stuck_holds_up_no_other() {
        let mut workers = WorkerPool::new("test", &Shared::new(&Settings::default()).unwrap());
        let (_release, stuck) = mpsc::channel::<u8>();
        workers.make_room().unwrap();
        workers.add(true, move || stuck.recv().unwrap_or(0));
        for number in 1..=3 {
            workers.make_room().unwrap();
            workers.add(true, move || number);
        }
        let mut sum = 0;
        eventually("the others were done", || {
            workers.dispatch(os::now());
            sum += workers.collect().into_iter().sum::<u8>();
            sum == 6
        });
    }
}
