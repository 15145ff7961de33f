//! A bar on the terminal for work whose size is known.

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::graph;
use super::status_line::StatusLine;

/// Quick work shows no bar.
const DELAY: Duration = Duration::from_millis(300);
const PERIOD: Duration = Duration::from_millis(100);
const WIDTH: usize = 40;

/// Dropping it clears the line.
pub struct ProgressBar {
    noun: &'static str,
    /// `None` if stderr is not a terminal.
    shown: Option<Mutex<Shown>>,
}

struct Shown {
    next: Instant,
    line: StatusLine,
}

impl ProgressBar {
    /// `noun` says what is counted.
    pub fn new(noun: &'static str) -> Self {
        let shown = io::stderr()
            .is_terminal()
            .then(|| Shown { next: Instant::now() + DELAY, line: StatusLine::default() }.into());
        Self { noun, shown }
    }

    pub fn show(&self, done: usize, all: usize) {
        let Some(mut shown) =
            self.shown.as_ref().map(Mutex::lock).filter(|shown| shown.next <= Instant::now())
        else {
            return;
        };
        let line = format!("[{}] {done} of {all} {}", graph::bar(done as f64 / all as f64, WIDTH), self.noun);
        shown.line.show(&line);
        shown.next = Instant::now() + PERIOD;
    }
}
