//! The settings of acct_gather.conf and /etc/sjoule.conf.
//!
//! To add a key, give it a field here, an entry in `keys.rs` and a row in docs/configuration.md.
#![forbid(unsafe_code)]

pub mod files;
pub mod handover;
mod keys;
pub mod node_file;
mod redfish;
mod sensors;
mod sources;
pub mod syntax;
mod values;

use std::path::PathBuf;
use std::time::Duration;

use keys::{KEYS, NEEDLESS_KEYS, SECRET_KEYS};
pub use keys::{TOOL_KEYS, key_names};
pub use redfish::{Fingerprint, RedfishSensor, RedfishSettings};
pub use sensors::{NodeSensors, PowerSensors};
use sjoule_energy::{Attribution, GPUS_ALONE, GpuPolicy, Power, Rules};
pub use sources::{FAKE, Link, SOURCES, Source, SourceId};
pub use values::{GPU_LIMITS, gpu_limit};

pub const DEFAULT_STATE_DIR: &str = "/run/sjoule";

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// `EnergySource`; `None` for `auto`.
    pub sources: Option<Vec<&'static str>>,
    pub gpus: GpuPolicy,
    /// Whether the GPUs' power may be limited, and the limit of a job that names none.
    pub gpu_limits: bool,
    pub default_gpu_limit: Option<Power>,
    pub attribution: Attribution,
    /// `EnergyIdleWatts`; `None` for `learned`.
    pub idle: Option<Power>,
    /// `EnergyMaxWatts`.
    pub limit: Power,
    pub state_dir: PathBuf,
    /// A factor on the node's total.
    pub calibration: f64,
    /// Whether RAPL and the GPUs correct a node meter that is late.
    pub fusion: bool,
    pub record_dir: Option<PathBuf>,
    /// Replaces the built-in periods between reads of the BMC.
    pub bmc_period: Option<Duration>,
    pub timeout: Duration,
    pub device: Option<PathBuf>,
    /// `EnergyIPMICalcAdjustment`.
    pub extrapolate: bool,
    pub sensors: Option<PowerSensors>,
    pub redfish: RedfishSettings,
    pub fake: bool,
    /// Whether the settings imply a BMC. It is then an error if no meter is found on it.
    pub expects_bmc: bool,
    /// The keys that were set and have no effect. Their values are never kept: some are passwords.
    pub needless: Vec<&'static str>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            sources: None,
            gpus: GpuPolicy::Auto,
            gpu_limits: false,
            default_gpu_limit: None,
            attribution: Attribution::Node,
            idle: None,
            limit: Power::from_whole(30_000),
            state_dir: DEFAULT_STATE_DIR.into(),
            calibration: 1.0,
            fusion: true,
            record_dir: None,
            bmc_period: None,
            timeout: Duration::from_secs(10),
            device: None,
            extrapolate: true,
            sensors: None,
            redfish: RedfishSettings::default(),
            fake: false,
            expects_bmc: false,
            needless: Vec::new(),
        }
    }
}

/// A value that is not allowed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{key}={} is not valid: it must be {allowed}; using {fallback}", value.escape_debug())]
pub struct Problem {
    pub key: &'static str,
    pub value: String,
    pub allowed: &'static str,
    /// What applies instead, such as `the default (10)`.
    pub fallback: String,
}

impl Settings {
    /// Reads each key through `lookup`, which is given the name as `keys.rs` spells it.
    pub fn parse(lookup: impl Fn(&str) -> Option<String>) -> (Self, Vec<Problem>) {
        let mut settings = Self::default();
        let problems = settings.apply(lookup);
        (settings, problems)
    }

    /// Changes the keys for which `lookup` has a value. A key with a bad value stays as it was.
    pub fn apply(&mut self, lookup: impl Fn(&str) -> Option<String>) -> Vec<Problem> {
        let mut problems = Vec::new();
        // `EnergySource` is shown as other keys imply it, so all are taken before any changes.
        let shown_before: Vec<_> = KEYS.iter().map(|key| (key.show)(self)).collect();
        for (key, before) in KEYS.iter().zip(shown_before) {
            let Some(mut value) = lookup(key.name) else { continue };
            self.expects_bmc |= key.name.starts_with("EnergyIPMI");
            if hide_secret(&mut value) || (key.set)(self, value.trim()).is_none() {
                let fallback = match before.filter(|shown| shown != key.default) {
                    Some(shown) => format!("the cluster's value ({shown})"),
                    None => format!("the default ({})", key.default),
                };
                redfish::hide_login(key.name, &mut value);
                problems.push(Problem { key: key.name, value, allowed: key.allowed, fallback });
            }
        }
        let is_set = |name: &&str| self.needless.contains(name) || lookup(name).is_some();
        self.needless = NEEDLESS_KEYS.into_iter().filter(is_set).collect();
        self.expects_bmc |= !self.needless.is_empty();
        problems
    }

    /// The meters that may give the node's total, best first.
    pub fn order(&self) -> Vec<&'static str> {
        match (&self.sources, self.sensors.as_ref().map(|sensors| &sensors.node)) {
            (Some(sources), _) => sources.clone(),
            _ if self.fake => vec![FAKE],
            (_, Some(NodeSensors::Records(_))) => vec!["sdr"],
            (_, Some(NodeSensors::Dcmi | NodeSensors::DcmiEnhanced)) => vec!["dcmi"],
            (None, None) => {
                let sources = SOURCES
                    .iter()
                    .filter(|source| source.link != Link::Network || self.redfish.url.is_some());
                sources.map(|source| source.name).filter(|&name| name != FAKE).collect()
            }
        }
    }

    /// Whether the site named its meters, rather than leaving the choice to the probes.
    pub fn names_meters(&self) -> bool {
        self.sources.is_some() || self.fake || self.sensors.is_some()
    }

    /// The name of the source that is the GPUs' sum, if the settings allow it. It is used when no other meter works.
    pub fn gpus_alone(&self) -> Option<&'static str> {
        (self.gpus == GpuPolicy::Separate || (self.gpus == GpuPolicy::Auto && !self.names_meters()))
            .then_some(GPUS_ALONE)
    }

    pub fn rules(&self) -> Rules {
        Rules {
            order: self.order().into_iter().chain(self.gpus_alone()).map(String::from).collect(),
            gpus: self.gpus,
            attribution: self.attribution,
            idle: self.idle,
            limit: self.limit,
            extrapolate: self.extrapolate,
            calibration: self.calibration,
            fusion: self.fusion,
        }
    }

    /// Each key that has an effect, with its value, for `scontrol show config`.
    pub fn shown(&self) -> impl Iterator<Item = (&'static str, String)> {
        KEYS.iter().map(|key| (key.name, (key.show)(self).unwrap_or_else(|| key.default.into())))
    }
}

/// Cuts a secret out of `value`, and returns true if it had one. After a stray backslash or an empty
/// value, Slurm takes the next setting as part of this one, and that may be a password.
fn hide_secret(value: &mut String) -> bool {
    let lower = value.to_ascii_lowercase();
    let ends = SECRET_KEYS.iter().filter_map(|key| Some(lower.find(&key.to_ascii_lowercase())? + key.len()));
    ends.min().inspect(|&end| value.replace_range(end.., "=…")).is_some()
}

#[cfg(test)]
mod tests;
