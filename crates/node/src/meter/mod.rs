//! The meters: a file for each, behind one trait.
//!
//! To add one, write its `open` and its [`Meter`], and give it a line in the list of [`SOURCES`].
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
#[cfg(any(feature = "cli", test))]
mod probe;
mod rapl;
mod redfish;
mod sdr;
mod xcc;

use std::path::PathBuf;
use std::sync::Arc;

use hwmon::{ampere, hsmp, powernv};
#[cfg(feature = "cli")]
pub use probe::{Probe, gpu_families, probe_all, source_groups};

use crate::config::Settings;
use crate::energy::{Fault, FaultKind, Power, Reading};
use crate::ipmi::Bmc;
use crate::sysfs;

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
    pub link: Link,
    /// Finds the hardware. It only reads, and what it opened is closed when the meter is dropped.
    pub open: fn(&Hardware) -> Opened,
}

/// A meter on the network is never read more often than this.
pub const NETWORK_PERIOD: std::time::Duration = std::time::Duration::from_secs(5);

/// How a meter is reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    /// Through the kernel's IPMI driver. All of these meters share one BMC.
    Ipmi,
    Kernel,
    /// Read only every few seconds, never for a step's edge, and never by a step itself.
    Network,
}

macro_rules! sources {
    ($($module:ident: $link:ident,)*) => {
        /// The node's meters, in the order in which `EnergySource=auto` tries them. It skips the fake one.
        pub const SOURCES: &[Source] =
            &[$(Source { name: stringify!($module), link: Link::$link, open: $module::open }),*];

        /// What `EnergySource` may be, in words.
        pub const ALLOWED_SOURCES: &str = concat!("auto, or a comma list of:", $(" ", stringify!($module)),*);
    };
}

sources! {
    xcc: Ipmi,
    aem: Ipmi,
    cray: Kernel,
    dcmi: Ipmi,
    nm: Ipmi,
    dell: Ipmi,
    sdr: Ipmi,
    redfish: Network,
    powernv: Kernel,
    hwmon: Kernel,
    mi300a: Kernel,
    rapl: Kernel,
    hsmp: Kernel,
    ampere: Kernel,
    fake: Kernel,
}

impl Source {
    pub fn is_on_bmc(&self) -> bool {
        self.link != Link::Kernel
    }

    /// Whether it is a counter that moves every millisecond.
    pub fn is_exact(&self) -> bool {
        self.name == "rapl"
    }

    /// Whether `fault`, of this meter, shows that no BMC answers over IPMI. Its other meters need no probe then.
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
    pub redfish: Arc<crate::redfish::Memory>,
    /// Whether the meter is known to be a working counter, so that probing can skip its precautions.
    pub known_counter: bool,
}

impl Hardware {
    /// This machine.
    pub fn new(settings: Settings) -> Self {
        let bmc = Arc::new(Bmc::new(settings.device.clone(), settings.timeout));
        Self { settings, root: "/".into(), bmc, redfish: Arc::default(), known_counter: false }
    }

    /// The BMC, once it has shown that it answers. If `makers` lists any it must be one of theirs, unless the
    /// site asked for this meter: an OEM command can mean something else to another maker's BMC.
    fn greet_bmc(&self, makers: &[u32]) -> Result<Arc<Bmc>, Fault> {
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

/// No running node draws nothing, so a meter that says so is not wired up, or not ready.
fn not_zero(power: Power) -> Result<Power, Fault> {
    if power == Power::ZERO {
        return Err(Fault::failing("it reads 0 W, so it measures nothing")
            .with_remedy("if this lasts, leave it out of EnergySource"));
    }
    Ok(power)
}

#[cfg(test)]
mod gpu_tests;
#[cfg(test)]
mod tests;
