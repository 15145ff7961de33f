//! Watches the node during the runs, for anything that makes their figures unfit to compare.

use std::cell::Cell;
use std::io::IsTerminal;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use sjoule_energy::{Attribution, Summary};

/// It looks each second, so after this long the job has been suspended or stopped.
const LONGEST_GAP: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Conditions {
    last_look: Cell<Option<Instant>>,
    had_company: Cell<bool>,
    was_paused: Cell<bool>,
    was_partial: Cell<bool>,
    had_piped_input: Cell<bool>,
}

impl Conditions {
    pub fn begin_run(&self, now: Instant) {
        self.last_look.set(Some(now));
    }

    /// srun gives every task a pipe, so only one that has something to read counts.
    pub fn look_at_pipe(&self, input: BorrowedFd) {
        let mut polled = [PollFd::new(input, PollFlags::POLLIN)];
        let has_data = poll(&mut polled, PollTimeout::ZERO).is_ok()
            && polled[0].revents().is_some_and(|events| events.contains(PollFlags::POLLIN));
        self.had_piped_input.set(self.had_piped_input.get() || (has_data && !input.is_terminal()));
    }

    pub fn look(&self, summary: &Summary, now: Instant) {
        let has_company = summary.attribution == Attribution::Node && summary.jobs.len() > 1;
        let is_late = self.last_look.replace(Some(now)).is_some_and(|last| now - last > LONGEST_GAP);
        for (flag, holds) in [
            (&self.had_company, has_company),
            (&self.was_paused, is_late),
            (&self.was_partial, summary.partial),
        ] {
            flag.set(flag.get() || holds);
        }
    }

    pub fn doubts(&self) -> Vec<String> {
        let doubts = [
            (
                &self.had_company,
                "Other jobs ran on this node, and the energy includes theirs. Tune with --exclusive.",
            ),
            (&self.was_paused, "The job was suspended during a run, whose time is therefore too long."),
            (
                &self.was_partial,
                "The meters cover only a part of this node, so a higher limit may be the best.",
            ),
            (
                &self.had_piped_input,
                "The input came through a pipe, which only one run can read. Tune sh -c 'CMD <FILE' instead.",
            ),
        ];
        doubts.into_iter().filter(|(flag, _)| flag.get()).map(|(_, doubt)| doubt.into()).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn a_pipe_is_warned_of_only_if_it_brings_input() {
        for input in ["", "1 2 3"] {
            let (conditions, (reader, writer)) = (Conditions::default(), nix::unistd::pipe().unwrap());
            conditions.look_at_pipe(reader.as_fd());
            nix::unistd::write(writer, input.as_bytes()).unwrap();
            conditions.look_at_pipe(reader.as_fd());
            assert_eq!(conditions.doubts().is_empty(), input.is_empty());
        }
    }

    #[test]
    fn a_job_that_came_and_went_and_a_suspension_are_remembered() {
        let (conditions, began) = (Conditions::default(), Instant::now());
        let look = |jobs, second| {
            conditions.look(
                &Summary { jobs: vec![Default::default(); jobs], ..Summary::default() },
                began + Duration::from_secs(second),
            );
            conditions.doubts().len()
        };
        conditions.begin_run(began);
        assert_eq!([look(1, 1), look(2, 2), look(1, 3), look(1, 30)], [0, 1, 1, 2]);
    }
}
