//! The meters: a file for each, behind one trait.
//!
//! To add one, write its `open` and its [`Meter`], and give it a line in [`SOURCES`] and a place in
//! `config::AUTO_ORDER`.
#![forbid(unsafe_code)]

mod aem;
mod amdgpu;
mod cray;
mod dcmi;
mod dell;
mod fake;
mod hwmon;
mod nm;
mod nvidia;
#[cfg(any(feature = "cli", test))]
mod probe;
mod rapl;
mod sdr;
pub mod sysfs;
mod xcc;

use std::path::PathBuf;
use std::sync::Arc;

#[cfg(feature = "cli")]
pub use probe::{Probe, probe_all};

use crate::config::Settings;
use crate::energy::{Fault, Power, Reading};
use crate::ipmi::{self, Bmc};

pub trait Meter: Send {
    /// Asks the hardware. This may block for any time, so it is called only on a thread of its own.
    fn read(&mut self) -> Result<Reading, Fault>;

    /// How many requests to its device one reading takes.
    fn requests(&self) -> u32 {
        1
    }
}

pub type Opened = Result<Box<dyn Meter>, Fault>;

/// A kind of meter that can give a node's total.
pub struct Source {
    pub name: &'static str,
    /// Whether it is read through the BMC.
    pub on_bmc: bool,
    /// Finds the hardware. It only reads, and what it opened is closed when the meter is dropped.
    pub open: fn(&Hardware) -> Opened,
}

pub const SOURCES: &[Source] = &[
    Source { name: "xcc", on_bmc: true, open: xcc::open },
    Source { name: "aem", on_bmc: true, open: aem::open },
    Source { name: "cray", on_bmc: false, open: cray::open },
    Source { name: "dcmi", on_bmc: true, open: dcmi::open },
    Source { name: "nm", on_bmc: true, open: nm::open },
    Source { name: "dell", on_bmc: true, open: dell::open },
    Source { name: "sdr", on_bmc: true, open: sdr::open },
    Source { name: "hwmon", on_bmc: false, open: hwmon::open },
    Source { name: "rapl", on_bmc: false, open: rapl::open },
    Source { name: crate::config::FAKE, on_bmc: false, open: fake::open },
];

pub fn source(name: &str) -> Option<&'static Source> {
    SOURCES.iter().find(|source| source.name == name)
}

/// A meter for each GPU of a family, with its name.
pub type Gpus = Vec<(String, Box<dyn Meter>)>;

/// A maker's GPUs.
pub struct GpuFamily {
    pub name: &'static str,
    pub find: fn(&Hardware) -> Result<Gpus, Fault>,
}

pub const GPU_FAMILIES: &[GpuFamily] =
    &[GpuFamily { name: "nvidia", find: nvidia::find }, GpuFamily { name: "amdgpu", find: amdgpu::find }];

/// Where meters are looked for.
#[derive(Clone)]
pub struct Hardware {
    pub settings: Settings,
    /// The folder that holds `dev`, `proc` and `sys`.
    pub root: PathBuf,
    pub bmc: Arc<Bmc>,
    /// Whether the meter is known to be a working counter, so that probing can skip its precautions.
    pub known_counter: bool,
}

impl Hardware {
    /// This machine.
    pub fn new(settings: Settings) -> Self {
        let bmc = Arc::new(Bmc::new(settings.device.clone(), settings.timeout));
        Self { settings, root: "/".into(), bmc, known_counter: false }
    }

    /// The BMC, once it has shown that it answers. If `makers` lists any it must be one of theirs, unless the
    /// site asked for this meter: an OEM command can mean something else to another maker's BMC.
    fn greet_bmc(&self, makers: &[u32]) -> Result<Arc<Bmc>, Fault> {
        match (!self.known_counter).then(|| self.bmc.maker()).transpose() {
            Ok(Some(maker))
                if !makers.is_empty() && !makers.contains(&maker) && !self.settings.names_meters() =>
            {
                Err(Fault::Unsupported(format!("the BMC is another maker's (IANA number {maker})")))
            }
            Ok(_) => Ok(self.bmc.clone()),
            Err(error @ ipmi::Error::NoDevice(_)) => Err(error.into()),
            Err(error) => Err(Fault::Unreachable(error.to_string())),
        }
    }
}

impl From<ipmi::Error> for Fault {
    fn from(error: ipmi::Error) -> Self {
        match error {
            ipmi::Error::NoDevice(_) => Self::Absent(error.to_string()),
            _ if error.is_refusal() => Self::Unsupported(error.to_string()),
            _ => Self::Failing(error.to_string()),
        }
    }
}

/// No running node draws nothing, so a meter that says so is not wired up, or not ready.
fn not_zero(power: Power) -> Result<Power, Fault> {
    if power == Power::ZERO {
        return Err(Fault::Failing(
            "it reads 0 W, so it measures nothing; if this lasts, leave it out of EnergySource".into(),
        ));
    }
    Ok(power)
}

#[cfg(test)]
mod tests;
