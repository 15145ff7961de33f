//! Ends the ledger's interval after each round of readings, which is called a cut. On a shared node, the jobs are
//! surveyed first.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sjoule_energy::{FRESH, JobUse, Moment};

use super::Shared;
use super::event_log::EventLog;
use super::meters::Meters;
use super::schedule::OVERDUE;
use super::worker_pool::WorkerPool;
use crate::jobs::{RunningJobs, Surveyor};
use crate::os;

/// A survey that takes longer is stuck, and the cuts go on without it.
const SURVEY_TIMEOUT: Duration = Duration::from_secs(2);
/// The surveyor rests this many times as long as it worked, so that it never takes much of a CPU.
const REST: u32 = 10;

pub struct Cuts {
    /// Locked only by the one survey that can be running.
    surveyor: Arc<Mutex<Surveyor>>,
    workers: WorkerPool<Vec<JobUse>>,
    /// The earliest and the latest moment for which a cut is wanted.
    wanted: Option<(Moment, Moment)>,
    /// The moment of the cut whose survey is running, and when that began.
    surveying: Option<(Moment, Moment)>,
    rested: Moment,
    done: Moment,
}

impl Cuts {
    pub fn new(root: PathBuf, shared: &Arc<Shared>) -> Self {
        let (surveyor, workers) =
            (Arc::new(Mutex::new(Surveyor::new(root))), WorkerPool::new("jobs", shared));
        Self { surveyor, workers, wanted: None, surveying: None, rested: Moment::BOOT, done: Moment::BOOT }
    }

    /// Asks for a cut at a step's edge, or at a reading.
    pub fn want(&mut self, at: Moment) {
        if at > self.surveying.map_or(self.done, |(cut, _)| cut) {
            self.wanted = Some(self.wanted.map_or((at, at), |(first, last)| (first.min(at), last.max(at))));
        }
    }

    /// Whether the cut for `at` has been made, or will come too late to wait for.
    pub fn has_cut(&self, at: Moment) -> bool {
        let is_stuck = self.surveying.is_some_and(|(_, began)| os::now().since(began) > OVERDUE);
        self.done + FRESH >= at || is_stuck || self.rested > at + OVERDUE
    }

    /// Makes the cuts whose readings and survey have come. Returns whether a cut was made, and when to poll again.
    pub fn advance(
        &mut self,
        shared: &Shared,
        meters: &Meters,
        log: &mut EventLog,
    ) -> (bool, Option<Moment>) {
        let (now, before) = (os::now(), self.done);
        if let (Some(uses), Some((at, began))) = (self.workers.collect().pop(), self.surveying) {
            (self.surveying, self.rested) = (None, now + REST * now.since(began).min(SURVEY_TIMEOUT));
            if let Some(usage) = uses.iter().find(|usage| usage.cpu_time.is_none() && uses.len() > 1) {
                log.unreadable_job(usage.job, now);
            }
            self.cut(shared, at, Some(&uses));
        }
        let next = self.begin(shared, meters, now);
        (self.done != before, next.into_iter().chain(self.workers.dispatch(now, true)).min())
    }

    fn begin(&mut self, shared: &Shared, meters: &Meters, now: Moment) -> Option<Moment> {
        let (first, last) = self.wanted?;
        let free_at = self.surveying.map_or(self.rested, |(_, began)| began + SURVEY_TIMEOUT);
        if now < free_at {
            return Some(free_at);
        }
        let ledger = shared.ledger.lock();
        let is_read = |&at: &Moment| now >= at + OVERDUE || meters.has_read(&ledger, at, now);
        let Some(at) = [last, first].into_iter().find(is_read) else { return Some(first + OVERDUE) };
        self.wanted = (at < last).then_some((last, last));
        let jobs = ledger.is_shared().then(|| RunningJobs::of(&ledger, meters.gpu_pids.clone()));
        drop(ledger);

        match jobs.filter(|jobs| !jobs.steps.is_empty()) {
            Some(jobs) if self.surveying.is_none() => {
                let surveyor = self.surveyor.clone();
                self.workers.add(false, move || surveyor.lock().survey(&jobs));
                self.surveying = Some((at, now));
            }
            Some(_) => self.cut(shared, at, None),
            None => self.cut(shared, at, Some(&[])),
        }
        self.wanted.map(|_| now)
    }

    fn cut(&mut self, shared: &Shared, at: Moment, uses: Option<&[JobUse]>) {
        shared.trace.cut(&mut shared.ledger.lock(), at, uses);
        self.done = self.done.max(at);
    }
}
