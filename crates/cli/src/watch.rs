//! The tool's view of a node: through slurmd's sampler where one runs, else through one of its own.

use std::io;
use std::ops::Range;
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use crate::config::Settings;
use crate::energy::{
    Attribution, Component, Coverage, Energy, FRESH, Fraction, Moment, Power, Status, StepFigure, Summary,
};
use crate::meter::Hardware;
use crate::os;
use crate::sampler::{OVERDUE, Sampler};
use crate::state::dir::{REFRESH_SOCKET, SUMMARY, StateDir};
use crate::state::protocol::Request;
use crate::state::{envelope, format1, ledger_file};
use crate::step::{SamplerClient, StepSession};

const LOOK_AGAIN: Duration = Duration::from_millis(5);
/// The sampler reads for users other than root once a second, and the read takes time too.
const PUBLIC_WAIT: Duration = Duration::from_millis(1300);
/// The energy of shorter work is less than the error of a second's worth taken off around it.
const LOST_IN_NOISE: Duration = Duration::from_millis(250);

pub enum Watch {
    /// slurmd's sampler.
    Published(StateDir),
    /// One in this process, which publishes nothing.
    Own(Sampler),
}

/// What the node used while something ran.
pub struct Usage {
    pub energy: Energy,
    pub time: Duration,
    /// The energy of each component in that time.
    pub components: Vec<Component>,
    /// The node at the end.
    pub summary: Summary,
}

impl StateDir {
    /// Whether a sampler is running in this folder. Asking costs it nothing.
    pub fn has_sampler(&self) -> bool {
        self.refresh_socket().is_ok()
    }

    fn refresh_socket(&self) -> io::Result<UnixDatagram> {
        let socket = UnixDatagram::unbound()?;
        socket.set_nonblocking(true)?;
        socket.connect(self.open()?.path_of(REFRESH_SOCKET))?;
        Ok(socket)
    }

    /// The figures as last published: from the ledger for root, and in whole joules for others.
    pub fn summary(&self) -> io::Result<Summary> {
        let failure = |error: &dyn std::fmt::Display| {
            io::Error::other(format!("cannot read {}: {error}", self.path().join(SUMMARY).display()))
        };
        let dir = self.open().map_err(|error| failure(&error))?;
        if let Some(ledger) = ledger_file::current(&dir) {
            return Ok(ledger.value.summary(os::now()));
        }
        // That file is there only until slurmd is restarted after an upgrade from the first release.
        let summary = dir
            .load(format1::SUMMARY, format1::decode_summary)
            .or_else(|_| dir.load(SUMMARY, envelope::decode));
        summary.map(|summary| summary.value).map_err(|error| failure(&error))
    }
}

impl Watch {
    /// Watches through the sampler in `folder` if one runs there. Otherwise it probes the hardware, which
    /// takes at most about `EnergyIPMITimeout`.
    pub fn open(settings: &Settings, folder: Option<StateDir>) -> io::Result<Self> {
        if let Some(folder) = folder.filter(StateDir::has_sampler) {
            return Ok(Self::Published(folder));
        }
        let sampler = Sampler::start(
            Hardware::new(Settings { attribution: Attribution::Node, ..settings.clone() }),
            None,
        )?;
        let deadline = os::now() + settings.timeout + Duration::from_secs(1);
        while !sampler.has_probed() && os::now() < deadline {
            std::thread::sleep(LOOK_AGAIN);
        }
        Ok(Self::Own(sampler))
    }

    /// The figures as they stand. It causes no reading.
    pub fn summary(&self) -> io::Result<Summary> {
        match self {
            Self::Published(folder) => folder.summary(),
            Self::Own(sampler) => Ok(sampler.read(|ledger| ledger.summary(os::now()))),
        }
    }

    /// Asks for a fresh reading, and does not wait for it.
    pub fn request_reading(&self) {
        match self {
            Self::Published(folder) => _ = folder.refresh_socket().and_then(|socket| socket.send(&[0])),
            Self::Own(sampler) => sampler.request_reading(),
        }
    }

    /// Measures the node while `work` runs. `work` should call its argument about once a second.
    ///
    /// For root, and with a sampler of its own, this is measured exactly as a step is. Other users get
    /// whole joules from readings that may be up to a second late, less recent power for that delay.
    pub fn measure<T>(
        &self,
        settings: &Settings,
        work: impl FnOnce(&dyn Fn()) -> T,
    ) -> io::Result<(T, Usage)> {
        let (folder, client) = match self {
            Self::Published(folder) => {
                (Some(folder.clone()), folder.open().and_then(|dir| SamplerClient::connect(&dir)).ok())
            }
            Self::Own(sampler) => (None, Some(sampler.connect()?)),
        };
        let Some(mut client) = client else { return self.measure_publicly(work) };
        let request = Request::fresh(None, os::now());
        client.ask(&request, request.deadline + FRESH)?;
        let mut session =
            StepSession::of_command("sjoule run".into(), Hardware::new(settings.clone()), folder, client);
        let began = session.began();
        // The sampler answers a start at once, unless it is short of CPU.
        let before = session.await_start(began + OVERDUE).statement.components.clone();
        let result = work(&|| ());
        let time = os::now().since(began);
        // A meter may not move in less than two ticks, so shorter work gets its part of those.
        let span = time.max(2 * FRESH);
        std::thread::sleep((began + span).since(os::now()));
        let StepFigure { energy, statement: after } = session.charge().clone();
        let part = Fraction::of_time(time, span);
        let components = each_gain(&before, &after.components, |_, gain| gain * part);
        Ok((result, Usage { energy: energy * part, time, components, summary: self.summary()? }))
    }

    fn measure_publicly<T>(&self, work: impl FnOnce(&dyn Fn()) -> T) -> io::Result<(T, Usage)> {
        let before = self.fresh_summary()?;
        let began = os::now();
        let watts_only = before.meters.iter().any(|meter| {
            meter.watts_only && (before.gpus_added || Some(&meter.name) == before.active.as_ref())
        });
        let result = work(&|| {
            if watts_only {
                self.request_reading()
            }
        });
        let ended = os::now();
        let after = self.fresh_summary()?;
        let during = |gain, power, [first, last]: [Option<Moment>; 2]| {
            trim(gain, first.unwrap_or(began)..last.unwrap_or(ended), began..ended, power).rounded()
        };
        let read = Vec::from_iter(after.components.iter().filter(|part| part.power.is_some()).cloned());
        let components = each_gain(&before.components, &read, |earlier, gain| {
            during(gain, earlier.power, [&before, &after].map(|summary| read_at(summary, &earlier.name)))
        });
        let energy = during(after.energy - before.energy, before.power, [before.read_at, after.read_at]);
        Ok((result, Usage { energy, time: ended.since(began), components, summary: after }))
    }

    /// The figures, once the node and each of its components have been read anew.
    pub fn fresh_summary(&self) -> io::Result<Summary> {
        let asked = os::now();
        self.request_reading();
        loop {
            let summary = self.summary()?;
            // The GPUs of an empty node are not read for other users, and have no power.
            let components = summary
                .components
                .iter()
                .filter(|component| component.power.is_some())
                .map(|component| read_at(&summary, &component.name));
            let is_fresh = components.chain([summary.read_at]).flatten().all(|read| read + FRESH >= asked);
            if is_fresh || os::now() > asked + PUBLIC_WAIT {
                return Ok(summary);
            }
            std::thread::sleep(LOOK_AGAIN);
        }
    }
}

/// When `component` was last read: by its own meter if it is a GPU, else by the processors' or the node's.
fn read_at(summary: &Summary, component: &str) -> Option<Moment> {
    let own = summary.meters.iter().find(|meter| meter.name == component);
    let processors = || {
        let mut working = summary.meters.iter().filter(|meter| meter.status == Status::Present);
        working.find(|meter| meter.coverage == Some(Coverage::Processors))
    };
    own.or_else(processors).map_or(summary.read_at, |meter| meter.read_at)
}

/// The part of `gain`, which was used between two `readings`, that falls to `work`. Outside the work, the
/// meter is taken to have been at its earlier `power`.
fn trim(gain: Energy, readings: Range<Moment>, work: Range<Moment>, power: Option<Power>) -> Energy {
    let (span, time) = (readings.end.since(readings.start), work.end.since(work.start));
    match power {
        Some(power) if span.is_zero() => power * time,
        Some(power) if time >= LOST_IN_NOISE => (gain + power * time - power * span).max(Energy::ZERO),
        _ => gain.per(span) * time,
    }
}

/// The components that are in both lists, each with what `adjust` makes of its earlier self and its gain.
fn each_gain(
    before: &[Component],
    after: &[Component],
    adjust: impl Fn(&Component, Energy) -> Energy,
) -> Vec<Component> {
    let since = |now: &Component| {
        let then = before.iter().find(|then| then.name == now.name)?;
        Some(Component { energy: adjust(then, (now.energy - then.energy).max(Energy::ZERO)), ..now.clone() })
    };
    after.iter().filter_map(since).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{at, joules, watts};

    #[test]
    fn the_time_around_the_work_is_taken_off_at_the_earlier_power() {
        let gain = joules(30 * 100 + 2 * 500 + 100);
        assert_eq!(trim(gain, at(0.0)..at(33.0), at(30.0)..at(32.0), Some(watts(100))), joules(1000));
    }

    #[test]
    fn a_stray_tick_does_not_give_brief_work_an_absurd_power() {
        assert_eq!(trim(joules(1050), at(0.0)..at(1.0), at(0.0)..at(0.02), Some(watts(1000))), joules(21));
    }

    #[test]
    fn work_that_no_reading_followed_gets_the_earlier_power() {
        assert_eq!(trim(Energy::ZERO, at(0.0)..at(0.0), at(1.0)..at(4.0), Some(watts(100))), joules(300));
    }
}
