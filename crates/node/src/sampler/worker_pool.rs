//! Threads that make blocking calls for the poller, so that a stuck device holds up nothing else.
//!
//! A slow task gets a worker to itself. Waking one costs more than reading sysfs, so quick tasks share a worker. If
//! that blocks, another takes over the remaining tasks. Threads are started only when none is free, because each one
//! makes slurmd's fork for a step slower.
//!
//! Waking the poller also costs more than a read. Unless a step waits, the workers wake it only once, when all tasks are done.

use std::collections::VecDeque;
use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};
use sjoule_energy::Moment;

use super::Shared;
use crate::os;

/// How long a task may keep others waiting while a step waits for a reading.
pub const QUICK: Duration = Duration::from_millis(2);
/// The limit while no step waits. The results of a round that come within this time are collected together.
pub const ROUND: Duration = Duration::from_millis(20);

/// Dropping it ends each thread once its task, if it has one, has returned.
pub struct WorkerPool<T> {
    name: &'static str,
    queue: Arc<Queue<T>>,
    threads: Vec<os::Thread>,
    /// The tasks added since the last dispatch. Each slow one wakes a thread, and all quick ones wake one more.
    new_slow_tasks: usize,
    has_new_quick_tasks: bool,
    woken_at: Moment,
    /// Whether the last try to start a thread failed.
    lacks_threads: bool,
}

struct Queue<T> {
    state: Mutex<State<T>>,
    has_work: Condvar,
    shared: Arc<Shared>,
}

struct State<T> {
    tasks: VecDeque<Box<dyn FnOnce() -> T + Send>>,
    results: Vec<T>,
    /// The tasks that wait or run.
    unfinished: usize,
    /// Whether the poller wants results before all tasks are done.
    wants_each: bool,
    is_stopping: bool,
}

impl<T: Send + 'static> WorkerPool<T> {
    pub fn new(name: &'static str, shared: &Arc<Shared>) -> Self {
        let state = Mutex::new(State {
            tasks: VecDeque::new(),
            results: Vec::new(),
            unfinished: 0,
            wants_each: true,
            is_stopping: false,
        });
        let queue = Arc::new(Queue { state, has_work: Condvar::new(), shared: shared.clone() });
        Self {
            name,
            queue,
            threads: Vec::new(),
            new_slow_tasks: 0,
            has_new_quick_tasks: false,
            woken_at: Moment::BOOT,
            lacks_threads: false,
        }
    }

    /// Adds a task. It may not begin before the next [`dispatch`](Self::dispatch).
    pub fn add(&mut self, is_quick: bool, task: impl FnOnce() -> T + Send + 'static) {
        let State { tasks, unfinished, .. } = &mut *self.queue.state.lock();
        *unfinished += 1;
        if is_quick {
            tasks.push_back(Box::new(task));
            self.has_new_quick_tasks = true;
        } else {
            tasks.push_front(Box::new(task));
            self.new_slow_tasks += 1;
        }
    }

    /// Wakes workers for the tasks that wait. Returns when to poll again, or `None` if a worker will signal.
    pub fn dispatch(&mut self, now: Moment, is_urgent: bool) -> Option<Moment> {
        let patience = if is_urgent { QUICK } else { ROUND };
        let mut state = self.queue.state.lock();
        let count = match take(&mut self.new_slow_tasks) + usize::from(take(&mut self.has_new_quick_tasks)) {
            0 if now >= self.woken_at + patience => state.tasks.len().min(1),
            count => count,
        };
        if count > 0 {
            self.woken_at = now;
        }
        let due = self.woken_at + patience;
        state.wants_each = is_urgent || now >= due;
        let needs_timer = !state.tasks.is_empty() || (state.unfinished > 0 && !state.wants_each);
        let next = if state.results.is_empty() { needs_timer.then_some(due) } else { Some(now) };
        let busy = state.unfinished - state.tasks.len();
        drop(state);
        (0..count).for_each(|_| _ = self.queue.has_work.notify_one());
        (self.threads.len()..busy + count).for_each(|_| self.start_thread());
        next
    }

    /// If this fails, the tasks stay in the queue, and a later `dispatch` tries again.
    fn start_thread(&mut self) {
        let queue = self.queue.clone();
        let started = os::spawn(self.name, move || queue.work());
        if let (Err(error), false) = (&started, self.lacks_threads) {
            log::error!("cannot start a thread to read the meters or the jobs: {error}; trying again");
        }
        self.lacks_threads = started.is_err();
        self.threads.extend(started);
    }

    pub fn collect(&mut self) -> Vec<T> {
        take(&mut self.queue.state.lock().results)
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
            state.unfinished -= 1;
            // In the other cases the poller has a timer set.
            if state.unfinished == 0 || (state.wants_each && state.tasks.is_empty()) {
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
    use crate::testing::wait_until;

    #[test]
    fn a_quick_task_that_gets_stuck_holds_up_no_other() {
        let mut workers = WorkerPool::new("test", &Shared::new(&Settings::default()).unwrap());
        let (_release, stuck) = mpsc::channel::<u8>();
        workers.add(true, move || stuck.recv().unwrap_or(0));
        for number in 1..=3 {
            workers.add(true, move || number);
        }
        let mut sum = 0;
        wait_until("the others were done", || {
            workers.dispatch(os::now(), false);
            sum += workers.collect().into_iter().sum::<u8>();
            sum == 6
        });
    }
}
