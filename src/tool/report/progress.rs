//! A line on the terminal that shows that a long report is still at work.

use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::tool::status_line::StatusLine;

const PERIOD: Duration = Duration::from_millis(500);

/// Shown from its own thread, because sacct is silent for as long as its query takes. Dropping it clears the line.
pub struct Progress {
    jobs: Arc<AtomicU64>,
    shown: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

impl Progress {
    /// `wanted` is false where the line would get in the way of the result.
    pub fn start(wanted: bool) -> Self {
        let jobs = Arc::new(AtomicU64::new(0));
        let shown = (wanted && io::stderr().is_terminal()).then(|| {
            let (stop, stopped) = mpsc::channel();
            let jobs = Arc::clone(&jobs);
            (stop, thread::spawn(move || show(&jobs, &stopped)))
        });
        Self { jobs, shown }
    }

    pub fn count_job(&self) {
        self.jobs.fetch_add(1, Ordering::Relaxed);
    }
}

fn show(jobs: &AtomicU64, stopped: &mpsc::Receiver<()>) {
    let began = Instant::now();
    let mut line = StatusLine::default();
    while stopped.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
        line.show(&format!("{} jobs read in {} s", jobs.load(Ordering::Relaxed), began.elapsed().as_secs()));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.shown.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
