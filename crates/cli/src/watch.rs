//! Gets a node's figures from slurmd's sampler. Where none runs, the tool starts a sampler of its own.

use std::io;
use std::time::Duration;

use anyhow::bail;
use sjoule_energy::{Attribution, Coverage, FRESH, Moment, POWER_WINDOW, Status, Summary};
use sjoule_node::config::Settings;
use sjoule_node::meter::Hardware;
use sjoule_node::os;
use sjoule_node::sampler::Sampler;
use sjoule_node::state::dir::StateDir;

use crate::process;

const POLL_PERIOD: Duration = Duration::from_millis(5);
/// The sampler reads for users other than root once a second, and the read takes time too.
const PUBLIC_WAIT: Duration = Duration::from_millis(1300);

pub enum Watch {
    /// slurmd's sampler.
    Published(StateDir),
    /// A sampler in this process, which publishes nothing.
    Own(Sampler),
}

impl Watch {
    /// Watches through the sampler in `folder` if one runs there. Otherwise it probes the hardware, which
    /// takes at most about `EnergyIPMITimeout`.
    pub fn open(settings: &Settings, folder: Option<StateDir>) -> io::Result<Self> {
        if let Some(folder) = folder.filter(StateDir::has_sampler) {
            return Ok(Self::Published(folder));
        }
        let hardware = Hardware::new(Settings { attribution: Attribution::Node, ..settings.clone() });
        let sampler = Sampler::start(hardware, None)?;
        let deadline = os::now() + settings.timeout + Duration::from_secs(1);
        while !sampler.has_probed() && os::now() < deadline {
            std::thread::sleep(POLL_PERIOD);
        }
        Ok(Self::Own(sampler))
    }

    /// The latest figures. This causes no reading.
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

    /// The figures, once the node and each of its components have been read again.
    pub fn fresh_summary(&self) -> io::Result<Summary> {
        let asked = os::now();
        self.request_reading();
        self.summary_when(asked + PUBLIC_WAIT, |summary| {
            // The GPUs of an empty node are not read for other users, and have no power.
            let components = summary.components.iter().filter(|component| component.power.is_some());
            let times = components.map(|component| read_at(summary, &component.name));
            times.chain([summary.read_at]).flatten().all(|read| read + FRESH >= asked)
        })
    }

    /// The figures, once they have a power. A sampler that has just started needs two readings of a counter.
    pub fn summary_with_power(&self) -> io::Result<Summary> {
        self.summary_when(os::now() + 2 * POWER_WINDOW, |summary| {
            summary.power.is_some() || summary.active.is_none()
        })
    }

    /// The first figures that are ready, or else those at `deadline`.
    fn summary_when(&self, deadline: Moment, is_ready: impl Fn(&Summary) -> bool) -> io::Result<Summary> {
        loop {
            let summary = self.summary()?;
            if is_ready(&summary) || os::now() > deadline {
                return Ok(summary);
            }
            std::thread::sleep(POLL_PERIOD);
        }
    }

    /// Fails, and says why, if no meter gives the node's total in `summary`.
    pub fn ensure_metered(&self, summary: &Summary) -> anyhow::Result<()> {
        if summary.active.is_some() {
            return Ok(());
        }
        let (problem, hint) = match self {
            Self::Published(_) => ("slurmd has no working meter", ""),
            Self::Own(_) => {
                ("no slurmd publishes figures here, and no meter can be read", process::root_hint())
            }
        };
        match faults(summary).next() {
            Some(fault) => bail!("{problem}: {fault}"),
            None => bail!("{problem}; `sjoule probe` says why{hint}"),
        }
    }
}

/// When `component` was last read: by its own meter if it is a GPU, else by the processors' or the node's.
pub fn read_at(summary: &Summary, component: &str) -> Option<Moment> {
    let own = summary.meters.iter().find(|meter| meter.name == component);
    let processors = || {
        let mut working = summary.meters.iter().filter(|meter| meter.status == Status::Present);
        working.find(|meter| meter.coverage == Some(Coverage::Processors))
    };
    own.or_else(processors).map_or(summary.read_at, |meter| meter.read_at)
}

/// Each failing meter's name and reason.
pub fn faults(summary: &Summary) -> impl Iterator<Item = String> {
    let failing = summary.meters.iter().filter(|meter| meter.status == Status::Failing);
    failing.map(|meter| {
        format!("{}: {}", meter.name, meter.fault.as_ref().map_or("failing".into(), ToString::to_string))
    })
}
