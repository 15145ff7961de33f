//! A connection to the sampler, and how long its owner may keep Slurm waiting.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags};
use sjoule_energy::{Moment, Statement};

use crate::os;
use crate::state::dir::{OpenDir, STEPS_SOCKET};
use crate::state::format1;
use crate::state::protocol::{self, Format, LONGEST_WAIT, Reply, Request};

/// Calls that follow each other within this time are one burst.
const BURST: Duration = Duration::from_millis(250);

pub struct SamplerClient {
    socket: OwnedFd,
    format: Format,
    /// The time and the deadline of the first request since the last answer.
    owed: Option<(Moment, Moment)>,
    /// The latest moment for which an answer has come.
    answered: Option<Moment>,
    /// The newest statement that has come.
    pub statement: Option<Statement>,
}

impl SamplerClient {
    fn over(socket: OwnedFd, format: Format) -> Self {
        Self { socket, format, owed: None, answered: None, statement: None }
    }

    /// Connects to the sampler in `dir`, also if that is still the first release's.
    pub fn connect(dir: &OpenDir) -> io::Result<Self> {
        let connect = |name, format| protocol::connect(dir, name).map(|socket| Self::over(socket, format));
        connect(STEPS_SOCKET, Format::Two).or_else(|_| connect(format1::STEPS_SOCKET, Format::One))
    }

    /// A client within this process, and the sampler's end of its connection.
    pub fn pair() -> io::Result<(Self, OwnedFd)> {
        let (socket, other_end) = protocol::socket_pair()?;
        Ok((Self::over(socket, Format::Two), other_end))
    }

    /// Sends `request`, and waits for its answer until `until`. True if the answer came.
    /// A sampler that still owes an answer, as when slurmd is stopped, is neither asked nor waited for.
    pub fn ask(&mut self, request: &Request, until: Moment) -> io::Result<bool> {
        self.collect()?;
        if self.owed.is_some_and(|(_, deadline)| os::now() > deadline + LONGEST_WAIT) {
            return Ok(false);
        }
        protocol::send(&self.socket, &request.encode(self.format))?;
        self.owed.get_or_insert((request.at, request.deadline));
        self.wait(request.at, until)
    }

    /// Waits until `until` for the answer to a request for `at` or later. True if the answer came.
    pub fn wait(&mut self, at: Moment, until: Moment) -> io::Result<bool> {
        while self.collect()? < Some(at) {
            if os::now() >= until {
                return Ok(false);
            }
            // Slurm's signals interrupt this, and the loop takes care of that.
            let _ = nix::poll::poll(
                &mut [PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)],
                os::timeout_until(until),
            );
        }
        Ok(true)
    }

    /// Whether no request has been sent yet.
    pub fn is_unused(&self) -> bool {
        self.owed.is_none() && self.answered.is_none()
    }

    /// Whether the sampler has hung up.
    pub fn is_closed(&mut self) -> bool {
        self.collect().is_err()
    }

    /// Takes the answers that have come, and returns the latest time that one is for.
    fn collect(&mut self) -> io::Result<Option<Moment>> {
        while let Some(message) = protocol::receive(&self.socket)? {
            // Any other message, such as "unsupported", is an answer without a statement.
            let asked = self.owed.take().map(|(asked, _)| asked);
            let reply =
                Reply::decode(&message).unwrap_or(Reply { at: asked.unwrap_or_default(), statement: None });
            self.statement = reply.statement.or(self.statement.take());
            self.answered = self.answered.max(Some(reply.at));
        }
        Ok(self.answered)
    }
}

/// The time that Slurm may still be kept waiting in this burst of calls. Each task's exit is a call.
#[derive(Debug, Default)]
pub struct WaitBudget {
    waited: Duration,
    last_call: Moment,
}

impl WaitBudget {
    /// Until when a call that begins `now` may wait.
    pub fn begin(&mut self, now: Moment) -> Moment {
        if now.since(self.last_call) > BURST {
            self.waited = Duration::ZERO;
        }
        now + LONGEST_WAIT.saturating_sub(self.waited)
    }

    pub fn end(&mut self, began: Moment, now: Moment) {
        self.waited += now.since(began);
        self.last_call = now;
    }
}

#[cfg(test)]
mod tests {
    use sjoule_energy::testing::at;

    use super::*;

    #[test]
    fn a_burst_of_calls_shares_one_wait_and_the_next_burst_has_its_own() {
        let mut budget = WaitBudget::default();
        assert_eq!(budget.begin(at(0.0)), at(0.23));
        budget.end(at(0.0), at(0.2));
        assert_eq!(budget.begin(at(0.3)), at(0.33));
        budget.end(at(0.3), at(0.33));
        assert_eq!(budget.begin(at(0.5)), at(0.5));
        budget.end(at(0.5), at(0.5));
        assert_eq!(budget.begin(at(1.0)), at(1.23));
    }

    #[test]
    fn a_sampler_that_owes_an_answer_is_not_asked_again() {
        let (mut client, sampler) = SamplerClient::pair().unwrap();
        let long_ago = Request::fresh(None, Moment::BOOT);
        assert!(!client.ask(&long_ago, Moment::BOOT).unwrap());
        assert!(
            !client.ask(&Request::fresh(None, os::now()), os::now() + Duration::from_secs(3600)).unwrap()
        );
        assert_eq!(protocol::receive(&sampler).unwrap(), Some(long_ago.encode(Format::Two)));
        assert_eq!(protocol::receive(&sampler).unwrap(), None);
    }
}
