//! The tool's view of a node: through slurmd's sampler where one runs, else through one of its own.

use std::io;
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use super::folder::{Folder, REFRESH_SOCKET, STEPS_SOCKET, SUMMARY};
use super::link::{Link, Request};
use super::{Sampler, StepMeter};
use crate::config::Settings;
use crate::energy::{Attribution, Component, Energy, FRESH, Moment, Summary};
use crate::meter::Site;
use crate::os;

const LOOK_AGAIN: Duration = Duration::from_millis(5);
/// The sampler reads for users other than root once a second, and the read takes time too.
const PUBLIC_WAIT: Duration = Duration::from_millis(1300);

pub enum Watch {
    /// slurmd's sampler.
    Published(Folder),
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

impl Folder {
    /// Whether a sampler is running in this folder. Asking costs it nothing.
    pub fn has_sampler(&self) -> bool {
        UnixDatagram::unbound().and_then(|socket| socket.connect(self.file(REFRESH_SOCKET))).is_ok()
    }

    /// The figures as last published: from the ledger for root, and in whole joules for others.
    pub fn summary(&self) -> io::Result<Summary> {
        if let Some(ledger) = self.current_ledger() {
            return Ok(ledger.summary(os::now()));
        }
        let failure =
            |error| io::Error::other(format!("cannot read {}: {error}", self.file(SUMMARY).display()));
        self.load(SUMMARY).map(|(summary, _)| summary).map_err(failure)
    }
}

impl Watch {
    /// Watches through the sampler in `folder` if one runs there. Otherwise it probes the hardware, which
    /// takes at most about `EnergyIPMITimeout`.
    pub fn open(settings: &Settings, folder: Option<Folder>) -> io::Result<Self> {
        if let Some(folder) = folder.filter(Folder::has_sampler) {
            return Ok(Self::Published(folder));
        }
        let sampler =
            Sampler::start(Site::new(Settings { attribution: Attribution::Node, ..settings.clone() }), None)?;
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
        let _ = match self {
            Self::Published(folder) => UnixDatagram::unbound().and_then(|socket| {
                socket.set_nonblocking(true)?;
                socket.send_to(&[0], folder.file(REFRESH_SOCKET)).map(drop)
            }),
            Self::Own(sampler) => sampler
                .connect()
                .and_then(|mut link| link.ask(&Request::fresh(None, os::now()), Moment::BOOT).map(drop)),
        };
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
        let (folder, link) = match self {
            Self::Published(folder) => (Some(folder.clone()), Link::connect(&folder.file(STEPS_SOCKET)).ok()),
            Self::Own(sampler) => (None, Some(sampler.connect()?)),
        };
        let Some(mut link) = link else { return self.measure_publicly(work) };
        let request = Request::fresh(None, os::now());
        link.ask(&request, request.deadline + FRESH)?;
        let mut meter =
            StepMeter::over("sjoule run".into(), None, Site::new(settings.clone()), folder, Some(link));
        let before = meter.charge().1.components.clone();
        let result = work(&|| ());
        let time = os::now().since(meter.began());
        let (energy, after) = meter.charge();
        Ok((
            result,
            Usage { energy, time, components: gained(&before, &after.components), summary: self.summary()? },
        ))
    }

    fn measure_publicly<T>(&self, work: impl FnOnce(&dyn Fn()) -> T) -> io::Result<(T, Usage)> {
        let before = self.fresh_summary()?;
        let began = os::now();
        let watts_only = before.meters.iter().any(|meter| {
            meter.watts_only && (before.gpus_added || Some(&meter.name) == before.lead.as_ref())
        });
        let result = work(&|| {
            if watts_only {
                self.request_reading()
            }
        });
        let ended = os::now();
        let after = self.fresh_summary()?;
        // The node is taken to be back at its earlier power once the work is over.
        let (first, last) = (before.read_at.unwrap_or(began), after.read_at.unwrap_or(ended));
        let outside = |power: Option<crate::energy::Power>| {
            power.map_or(Energy::ZERO, |power| power * began.since(first) + power * last.since(ended))
        };
        let mut components = gained(&before.components, &after.components);
        for component in &mut components {
            let earlier = before.components.iter().find(|earlier| earlier.name == component.name);
            component.energy =
                (component.energy - outside(earlier.and_then(|earlier| earlier.power))).rounded();
        }
        let energy = (after.energy - before.energy - outside(before.power)).rounded();
        Ok((result, Usage { energy, time: ended.since(began), components, summary: after }))
    }

    fn fresh_summary(&self) -> io::Result<Summary> {
        let asked = os::now();
        self.request_reading();
        loop {
            let summary = self.summary()?;
            if summary.read_at.is_none_or(|read| read + FRESH >= asked) || os::now() > asked + PUBLIC_WAIT {
                return Ok(summary);
            }
            std::thread::sleep(LOOK_AGAIN);
        }
    }
}

fn gained(before: &[Component], after: &[Component]) -> Vec<Component> {
    let since = |now: &Component| {
        let then = before.iter().find(|then| then.name == now.name)?;
        Some(Component { energy: (now.energy - then.energy).max(Energy::ZERO), ..now.clone() })
    };
    after.iter().filter_map(since).collect()
}
