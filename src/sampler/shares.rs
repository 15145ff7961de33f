//! Drives the cuts of a shared node: after the meters are read, the jobs are surveyed, and then the
//! interval is split.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use log::Level;
use parking_lot::Mutex;

use super::Shared;
use super::meters::Meters;
use super::schedule::OVERDUE;
use super::worker_pool::WorkerPool;
use crate::energy::{FRESH, JobUse, Moment, Notice};
use crate::jobs::{Census, Surveyor};
use crate::os;

/// A survey that takes longer is stuck, and the cuts go on without it.
const SURVEY_TIMEOUT: Duration = Duration::from_secs(2);
/// The surveyor rests this many times as long as it worked, so that it never takes much of a CPU.
const REST: u32 = 10;

pub struct Shares {
    /// Locked only by the one survey that can be out.
    surveyor: Arc<Mutex<Surveyor>>,
    workers: WorkerPool<Vec<JobUse>>,
    /// The earliest and the latest moment for which a cut is wanted.
    wanted: Option<(Moment, Moment)>,
    /// The moment of the cut whose survey is out, and when that was ordered.
    surveying: Option<(Moment, Moment)>,
    rested: Moment,
    done: Moment,
}

impl Shares {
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

    pub fn has_cut(&self, at: Moment) -> bool {
        let stuck = self.surveying.is_some_and(|(_, ordered)| os::now().since(ordered) > OVERDUE);
        self.done + FRESH >= at || stuck || self.rested > at + OVERDUE
    }

    /// Takes the next steps that can be taken. Returns whether a cut was made, and when to look again.
    pub fn advance(
        &mut self,
        shared: &Shared,
        meters: &Meters,
        notices: &mut Vec<Notice>,
    ) -> (bool, Option<Moment>) {
        let (now, before) = (os::now(), self.done);
        if let (Some(uses), Some((cut, ordered))) = (self.workers.collect().pop(), self.surveying) {
            (self.surveying, self.rested) = (None, now + REST * now.since(ordered).min(SURVEY_TIMEOUT));
            self.cut(shared, cut, &uses, notices);
        }
        let next = self.begin(shared, meters, now, notices);
        (self.done != before, next.into_iter().chain(self.workers.urge(now)).min())
    }

    fn begin(
        &mut self,
        shared: &Shared,
        meters: &Meters,
        now: Moment,
        notices: &mut Vec<Notice>,
    ) -> Option<Moment> {
        let (first, last) = self.wanted?;
        let free_at = self.surveying.map_or(self.rested, |(_, ordered)| ordered + SURVEY_TIMEOUT);
        if now < free_at {
            return Some(free_at);
        }
        let ledger = shared.ledger.lock();
        let is_read = |&at: &Moment| now >= at + OVERDUE || meters.has_read(&ledger, at, now);
        let Some(at) = [last, first].into_iter().find(is_read) else { return Some(first + OVERDUE) };
        self.wanted = (at < last).then_some((last, last));
        let census = Census::of(&ledger, meters.gpu_pids.clone());
        drop(ledger);

        if self.surveying.is_none() && !census.steps.is_empty() && self.workers.make_room().is_ok() {
            let surveyor = self.surveyor.clone();
            self.workers.add(false, move || surveyor.lock().survey(&census));
            self.surveying = Some((at, now));
        } else {
            let unread = |job| JobUse { job, cpus: None, cpu_time: None, gpus: Vec::new() };
            self.cut(shared, at, &census.steps.into_keys().map(unread).collect::<Vec<_>>(), notices);
        }
        self.wanted.map(|_| now)
    }

    fn cut(&mut self, shared: &Shared, at: Moment, uses: &[JobUse], notices: &mut Vec<Notice>) {
        let mut ledger = shared.ledger.lock();
        ledger.observe(os::now(), uses);
        ledger.cut(at);
        self.done = self.done.max(at);
        if let Some(JobUse { job, .. }) = uses.iter().find(|usage| usage.cpu_time.is_none() && uses.len() > 1)
        {
            let text = format!(
                "cannot read the CPU time of job {job} from its cgroup or from /proc; the jobs split the node equally while that lasts"
            );
            notices.push(Notice { level: Level::Warn, text, topic: Some("survey".into()) });
        }
    }
}
