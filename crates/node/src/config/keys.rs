//! The table of keys.

use std::path::Path;

use super::values::{self, ATTRIBUTIONS, BOOLEANS, GPU_POLICIES};
use super::{DEFAULT_STATE_DIR, Fingerprint, PowerSensors, RedfishSensor, Settings, redfish, sources};

pub struct Key {
    pub name: &'static str,
    pub default: &'static str,
    pub allowed: &'static str,
    /// Stores a value; `None` if it is not allowed.
    pub set: fn(&mut Settings, &str) -> Option<()>,
    /// The current value; `None` if it is `default`. Steps get their settings this way, so `set` must
    /// accept it, and it must hold no secret.
    pub show: fn(&Settings) -> Option<String>,
}

/// A key for a field that is an `Option`. Its default is `$unset`, the word for `None`.
macro_rules! optional {
    ($name:literal, $($field:ident).+, $parse:expr, $show:expr, $unset:literal, $allowed:literal) => {
        Key {
            name: $name,
            default: $unset,
            allowed: concat!($unset, ", or ", $allowed),
            set: |settings, text| values::unless($unset, text, $parse).map(|value| settings.$($field).+ = value),
            show: |settings| settings.$($field).+.as_ref().map($show),
        }
    };
}

/// A key that takes one of the words in `$choices`.
macro_rules! choice {
    ($name:literal, $field:ident, $choices:expr, $default:literal, $allowed:literal) => {
        Key {
            name: $name,
            default: $default,
            allowed: $allowed,
            set: |settings, text| values::choice($choices, text).map(|value| settings.$field = value),
            show: |settings| values::spelling($choices, settings.$field),
        }
    };
}

pub const KEYS: &[Key] = &[
    Key {
        name: "EnergySource",
        default: "auto",
        allowed: sources::ALLOWED,
        set: |settings, text| values::sources(text).map(|sources| settings.sources = sources),
        show: |settings| settings.names_meters().then(|| settings.order().join(",")),
    },
    choice!("EnergyGPUs", gpus, GPU_POLICIES, "auto", "auto, included, separate or ignore"),
    choice!("EnergyGPULimits", gpu_limits, BOOLEANS, "no", "yes or no"),
    optional! {
        "EnergyGPUDefaultLimit", default_gpu_limit, values::gpu_limit, |limit| limit.whole().to_string(),
        "none", "whole watts from 1 to 100000"
    },
    choice!("EnergyAttribution", attribution, ATTRIBUTIONS, "node", "node or share"),
    optional! {
        "EnergyIdleWatts", idle, |text| values::watts(text, 0.0), |idle| idle.as_f64().to_string(),
        "learned", "watts from 0 to 1000000"
    },
    Key {
        name: "EnergyMaxWatts",
        default: "30000",
        allowed: "watts from 1 to 1000000",
        set: |settings, text| values::watts(text, 1.0).map(|limit| settings.limit = limit),
        show: |settings| Some(settings.limit.as_f64().to_string()),
    },
    Key {
        name: "EnergyStateDir",
        default: DEFAULT_STATE_DIR,
        allowed: "an absolute path",
        set: |settings, text| values::path(text).map(|path| settings.state_dir = path),
        show: |settings| Some(show_path(&settings.state_dir)),
    },
    Key {
        name: "EnergyCalibration",
        default: "1",
        allowed: "a factor from 0.5 to 2",
        set: |settings, text| values::number(text, 0.5..=2.0).map(|factor| settings.calibration = factor),
        show: |settings| Some(settings.calibration.to_string()),
    },
    choice!("EnergyFusion", fusion, BOOLEANS, "yes", "yes or no"),
    optional!("EnergyRecordDir", record_dir, values::path, show_path, "none", "an absolute path"),
    optional! {
        "EnergyIPMIFrequency", bmc_period, values::seconds, |period| period.as_secs().to_string(),
        "auto", "whole seconds from 1 to 86400"
    },
    Key {
        name: "EnergyIPMITimeout",
        default: "10",
        allowed: "whole seconds from 1 to 86400",
        set: |settings, text| values::seconds(text).map(|timeout| settings.timeout = timeout),
        show: |settings| Some(settings.timeout.as_secs().to_string()),
    },
    optional!("EnergyIPMIDriverDevice", device, values::path, show_path, "auto", "an absolute path"),
    choice!("EnergyIPMICalcAdjustment", extrapolate, BOOLEANS, "yes", "yes or no"),
    optional! {
        "EnergyIPMIPowerSensors", sensors, PowerSensors::parse, ToString::to_string,
        "none", "like Node=16,19;Socket0=16 (SDR record ids), Node=DCMI or Node=DCMI_ENHANCED"
    },
    optional! {
        "EnergyRedfishURL", redfish.url, redfish::url, ToString::to_string,
        "none", "https://HOST or https://HOST:PORT, without a login"
    },
    optional! {
        "EnergyRedfishLogin", redfish.login, values::path, show_path,
        "none", "the absolute path of a file with USER:PASSWORD"
    },
    optional! {
        "EnergyRedfishFingerprint", redfish.fingerprint, Fingerprint::parse, ToString::to_string,
        "none", "the 64 hexadecimal digits of the certificate's SHA-256"
    },
    optional! {
        "EnergyRedfishCA", redfish.authorities, values::path, show_path,
        "none", "the absolute path of a PEM file"
    },
    optional! {
        "EnergyRedfishSensor", redfish.sensor, RedfishSensor::parse, ToString::to_string,
        "found", "like /redfish/v1/Chassis/1/Power:/PowerControl/0/PowerConsumedWatts"
    },
    choice!("EnergyXCCFake", fake, BOOLEANS, "no", "yes or no"),
];

fn show_path(path: &impl AsRef<Path>) -> String {
    path.as_ref().display().to_string()
}

/// The other keys of Slurm's xcc and ipmi plugins. They configure FreeIPMI, which sjoule does not use.
/// They are registered because slurmd does not start if its file has a key that no plugin knows.
pub const NEEDLESS_KEYS: [&str; 25] = [
    "EnergyIPMIAssumeBmcOwner",
    "EnergyIPMIAuthenticationType",
    "EnergyIPMIBridgeSensors",
    "EnergyIPMICipherSuiteId",
    "EnergyIPMIDisableAutoProbe",
    "EnergyIPMIDiscreteReading",
    "EnergyIPMIDriverAddress",
    "EnergyIPMIDriverType",
    "EnergyIPMIEntitySensorNames",
    "EnergyIPMIIgnoreNonInterpretableSensors",
    "EnergyIPMIIgnoreScanningDisabled",
    "EnergyIPMIInterpretOemData",
    "EnergyIPMIk_g",
    "EnergyIPMIk_g_len",
    "EnergyIPMIPassword",
    "EnergyIPMIPrivilegeLevel",
    "EnergyIPMIProtocolVersion",
    "EnergyIPMIRegisterSpacing",
    "EnergyIPMIRereadSdrCache",
    "EnergyIPMIRetransmissionTimeout",
    "EnergyIPMISessionTimeout",
    "EnergyIPMISharedSensors",
    "EnergyIPMIUsername",
    "EnergyIPMIVariable",
    "EnergyIPMIWorkaroundFlags",
];

/// The keys of acct_gather.conf whose values are never shown.
pub const SECRET_KEYS: [&str; 3] = ["EnergyIPMIPassword", "EnergyIPMIk_g", "ProfileInfluxDBPass"];

/// The keys that only the tool reads, and that only /etc/sjoule.conf may hold.
pub const TOOL_KEYS: [&str; 7] =
    ["Price", "CarbonIntensity", "PUE", "Currency", "Site", "Embodied", "Budgets"];

/// Every key that acct_gather.conf may hold for this plugin.
pub fn key_names() -> impl Iterator<Item = &'static str> {
    KEYS.iter().map(|key| key.name).chain(NEEDLESS_KEYS)
}
