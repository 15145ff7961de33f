//! The meters: a file for each, behind one trait.
//!
//! To add one, write its `open` and its [`Meter`], and give it a line in `config/sources.rs`. The compiler then asks
//! for its line in [`Source::open`].
#![forbid(unsafe_code)]

mod aem;
mod amdgpu;
mod cray;
mod dcmi;
mod dell;
mod fake;
mod hwmon;
mod intelgpu;
mod mi300a;
mod nm;
mod nvidia;
mod parts;
mod probe;
mod rapl;
mod redfish;
mod sdr;
#[cfg(test)]
pub mod testing;
mod xcc;

use std::path::PathBuf;
use std::sync::Arc;

pub use probe::{Probe, gpu_families, probe_all, source_groups};
use sjoule_energy::{Fault, FaultKind, Power, Reading};

pub use crate::config::{Link, SOURCES, Source};
use crate::config::{Settings, SourceId};
use crate::gpu::nvml::SharedNvml;
use crate::ipmi::Bmc;
use crate::ipmi::repository::RecordCache;
use crate::slurm::gpus::SlurmGpus;

pub trait Meter: Send {
    /// Asks the hardware. This may block for any time, so it is called only on a thread of its own.
    fn read(&mut self) -> Result<Reading, Fault>;

    /// How many requests to its device one reading takes.
    fn requests(&self) -> u32 {
        1
    }
}

pub type Opened = Result<Box<dyn Meter>, Fault>;

/// A meter on the network is never read more often than this.
pub const NETWORK_PERIOD: std::time::Duration = std::time::Duration::from_secs(5);

impl Source {
    /// Finds the hardware. It only reads, and what it opened is closed when the meter is dropped.
    pub fn open(&self, hardware: &Hardware) -> Opened {
        match self.id {
            SourceId::Xcc => xcc::open(hardware),
            SourceId::Aem => aem::open(hardware),
            SourceId::Cray => cray::open(hardware),
            SourceId::Dcmi => dcmi::open(hardware),
            SourceId::NodeManager => nm::open(hardware),
            SourceId::Dell => dell::open(hardware),
            SourceId::Sdr => sdr::open(hardware),
            SourceId::Redfish => redfish::open(hardware),
            SourceId::PowerNv => hwmon::powernv::open(hardware),
            SourceId::Hwmon => hwmon::open(hardware),
            SourceId::Mi300a => mi300a::open(hardware),
            SourceId::Rapl => rapl::open(hardware),
            SourceId::Hsmp => hwmon::hsmp::open(hardware),
            SourceId::Ampere => hwmon::ampere::open(hardware),
            SourceId::Fake => fake::open(hardware),
        }
    }

    /// Whether this meter's `fault` shows that no BMC answers over IPMI. The other IPMI meters need no probe then.
    pub fn finds_no_bmc(&self, fault: &Fault) -> bool {
        self.link == Link::Ipmi
            && matches!(fault.kind, FaultKind::Absent | FaultKind::Unreachable | FaultKind::Denied)
    }
}

pub fn is_on_bmc(name: &str) -> bool {
    source(name).is_some_and(Source::is_on_bmc)
}

pub fn source(name: &str) -> Option<&'static Source> {
    SOURCES.iter().find(|source| source.name == name)
}

/// A meter for each GPU of a family, with its name.
pub type Gpus = Vec<(String, Box<dyn Meter>)>;

/// A maker's GPUs.
pub struct GpuFamily {
    pub name: &'static str,
    pub find: fn(&Hardware) -> Result<Gpus, Fault>,
    /// Whether `find` only reads a few files, so that it can be repeated to notice a card that comes up later.
    pub is_quick_to_find: bool,
}

pub const GPU_FAMILIES: &[GpuFamily] = &[
    GpuFamily { name: "nvidia", find: nvidia::find, is_quick_to_find: false },
    GpuFamily { name: "amdgpu", find: amdgpu::find, is_quick_to_find: true },
    GpuFamily { name: "intelgpu", find: intelgpu::find, is_quick_to_find: true },
];

/// Where meters are looked for.
#[derive(Clone)]
pub struct Hardware {
    pub settings: Settings,
    /// The folder that holds `dev`, `proc` and `sys`.
    pub root: PathBuf,
    pub bmc: Arc<Bmc>,
    pub sdr_cache: Arc<RecordCache>,
    pub redfish: Arc<crate::redfish::Memory>,
    pub nvml: Arc<SharedNvml>,
    /// Empty unless slurmd has loaded the plugin through plugstack.conf too.
    pub slurm_gpus: Arc<SlurmGpus>,
    /// Whether the meter is known to be a working counter, so that `open` need not test it.
    pub known_counter: bool,
}

impl Hardware {
    /// This machine.
    pub fn new(settings: Settings) -> Self {
        let bmc = Arc::new(Bmc::new(settings.device.clone(), settings.timeout));
        Self {
            settings,
            root: "/".into(),
            bmc,
            sdr_cache: Arc::default(),
            redfish: Arc::default(),
            nvml: Arc::default(),
            slurm_gpus: Arc::default(),
            known_counter: false,
        }
    }

    /// The BMC, if it answers. An OEM command can mean something else to another maker's BMC, so its maker must be
    /// in `makers`, unless that is empty or the site has named its meters.
    fn working_bmc(&self, makers: &[u32]) -> Result<Arc<Bmc>, Fault> {
        let makers = if self.settings.names_meters() { &[] } else { makers };
        match (!self.known_counter).then(|| self.bmc.identify(makers)).transpose() {
            Err(error @ crate::ipmi::Error::OtherMaker(_)) => Err(error.into()),
            Ok(_) => Ok(self.bmc.clone()),
            Err(error) => Err(match Fault::from(error) {
                fault if matches!(fault.kind, FaultKind::Absent | FaultKind::Denied) => fault,
                fault => Fault::unreachable(&fault.cause)
                    .with_remedy(fault.remedy.as_deref().unwrap_or(crate::ipmi::RESET)),
            }),
        }
    }
}

/// A running node never draws 0 W, so a meter that says so is not wired up, or not ready.
fn not_zero(power: Power) -> Result<Power, Fault> {
    if power == Power::ZERO {
        return Err(Fault::failing("it reads 0 W, so it measures nothing")
            .with_remedy("if this lasts, leave it out of EnergySource"));
    }
    Ok(power)
}

#[cfg(test)]
mod tests;
