//! The table of keys.

use super::values::{self, ATTRIBUTIONS, GPU_POLICIES};
use super::{Fingerprint, PowerSensors, RedfishSensor, Settings, redfish};

pub struct Key {
    pub name: &'static str,
    pub default: &'static str,
    pub allowed: &'static str,
    /// Stores a value; `None` if it is not allowed.
    pub(super) set: fn(&mut Settings, &str) -> Option<()>,
    /// The current value; `None` if it is `default`. Steps get their settings this way, so `set` must
    /// accept it, and it must hold no secret.
    pub(super) show: fn(&Settings) -> Option<String>,
}

pub const KEYS: &[Key] = &[
    Key {
        name: "EnergySource",
        default: "auto",
        allowed: crate::meter::ALLOWED_SOURCES,
        set: |settings, text| values::sources(text).map(|sources| settings.sources = sources),
        show: |settings| settings.names_meters().then(|| settings.order().join(",")),
    },
    Key {
        name: "EnergyGPUs",
        default: "auto",
        allowed: "auto, included, separate or ignore",
        set: |settings, text| values::choice(GPU_POLICIES, text).map(|policy| settings.gpus = policy),
        show: |settings| values::spelling(GPU_POLICIES, settings.gpus),
    },
    Key {
        name: "EnergyAttribution",
        default: "node",
        allowed: "node or share",
        set: |settings, text| values::choice(ATTRIBUTIONS, text).map(|choice| settings.attribution = choice),
        show: |settings| values::spelling(ATTRIBUTIONS, settings.attribution),
    },
    Key {
        name: "EnergyIdleWatts",
        default: "learned",
        allowed: "learned, or watts from 0 to 1000000",
        set: |settings, text| {
            values::unless("learned", text, |text| values::watts(text, 0.0)).map(|idle| settings.idle = idle)
        },
        show: |settings| settings.idle.map(|idle| idle.as_f64().to_string()),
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
        default: "/run/sjoule",
        allowed: "an absolute path",
        set: |settings, text| values::path(text).map(|path| settings.state_dir = path),
        show: |settings| Some(settings.state_dir.display().to_string()),
    },
    Key {
        name: "EnergyCalibration",
        default: "1",
        allowed: "a factor from 0.5 to 2",
        set: |settings, text| values::number(text, 0.5..=2.0).map(|factor| settings.calibration = factor),
        show: |settings| Some(settings.calibration.to_string()),
    },
    Key {
        name: "EnergyFusion",
        default: "yes",
        allowed: "yes or no",
        set: |settings, text| values::choice(values::BOOLEANS, text).map(|yes| settings.fusion = yes),
        show: |settings| values::spelling(values::BOOLEANS, settings.fusion),
    },
    Key {
        name: "EnergyRecordDir",
        default: "none",
        allowed: "none, or an absolute path",
        set: |settings, text| {
            values::unless("none", text, values::path).map(|path| settings.record_dir = path)
        },
        show: |settings| settings.record_dir.as_ref().map(|path| path.display().to_string()),
    },
    Key {
        name: "EnergyIPMIFrequency",
        default: "auto",
        allowed: "auto, or whole seconds from 1 to 86400",
        set: |settings, text| {
            values::unless("auto", text, values::seconds).map(|period| settings.bmc_period = period)
        },
        show: |settings| settings.bmc_period.map(|period| period.as_secs().to_string()),
    },
    Key {
        name: "EnergyIPMITimeout",
        default: "10",
        allowed: "whole seconds from 1 to 86400",
        set: |settings, text| values::seconds(text).map(|timeout| settings.timeout = timeout),
        show: |settings| Some(settings.timeout.as_secs().to_string()),
    },
    Key {
        name: "EnergyIPMIDriverDevice",
        default: "auto",
        allowed: "auto, or an absolute path",
        set: |settings, text| values::unless("auto", text, values::path).map(|path| settings.device = path),
        show: |settings| settings.device.as_ref().map(|path| path.display().to_string()),
    },
    Key {
        name: "EnergyIPMICalcAdjustment",
        default: "yes",
        allowed: "yes or no",
        set: |settings, text| values::choice(values::BOOLEANS, text).map(|yes| settings.extrapolate = yes),
        show: |settings| values::spelling(values::BOOLEANS, settings.extrapolate),
    },
    Key {
        name: "EnergyIPMIPowerSensors",
        default: "none",
        allowed: "none, or like Node=16,19;Socket0=16 (SDR record ids), Node=DCMI or Node=DCMI_ENHANCED",
        set: |settings, text| {
            values::unless("none", text, PowerSensors::parse).map(|sensors| settings.sensors = sensors)
        },
        show: |settings| settings.sensors.as_ref().map(ToString::to_string),
    },
    Key {
        name: "EnergyRedfishURL",
        default: "none",
        allowed: "none, or https://HOST or https://HOST:PORT, without a login",
        set: |settings, text| {
            values::unless("none", text, redfish::url).map(|value| settings.redfish.url = value)
        },
        show: |settings| settings.redfish.url.clone(),
    },
    Key {
        name: "EnergyRedfishLogin",
        default: "none",
        allowed: "none, or the absolute path of a file with USER:PASSWORD",
        set: |settings, text| {
            values::unless("none", text, values::path).map(|value| settings.redfish.login = value)
        },
        show: |settings| settings.redfish.login.as_ref().map(|path| path.display().to_string()),
    },
    Key {
        name: "EnergyRedfishFingerprint",
        default: "none",
        allowed: "none, or the 64 hexadecimal digits of the certificate's SHA-256",
        set: |settings, text| {
            values::unless("none", text, Fingerprint::parse).map(|value| settings.redfish.fingerprint = value)
        },
        show: |settings| settings.redfish.fingerprint.as_ref().map(ToString::to_string),
    },
    Key {
        name: "EnergyRedfishCA",
        default: "none",
        allowed: "none, or the absolute path of a PEM file",
        set: |settings, text| {
            values::unless("none", text, values::path).map(|value| settings.redfish.authorities = value)
        },
        show: |settings| settings.redfish.authorities.as_ref().map(|path| path.display().to_string()),
    },
    Key {
        name: "EnergyRedfishSensor",
        default: "found",
        allowed: "found, or like /redfish/v1/Chassis/1/Power:/PowerControl/0/PowerConsumedWatts",
        set: |settings, text| {
            values::unless("found", text, RedfishSensor::parse).map(|value| settings.redfish.sensor = value)
        },
        show: |settings| settings.redfish.sensor.as_ref().map(ToString::to_string),
    },
    Key {
        name: "EnergyXCCFake",
        default: "no",
        allowed: "yes or no",
        set: |settings, text| values::choice(values::BOOLEANS, text).map(|yes| settings.fake = yes),
        show: |settings| values::spelling(values::BOOLEANS, settings.fake),
    },
];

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
pub const TOOL_KEYS: [&str; 3] = ["Price", "CarbonIntensity", "PUE"];

/// Every key that acct_gather.conf may hold for this plugin.
pub fn key_names() -> impl Iterator<Item = &'static str> {
    KEYS.iter().map(|key| key.name).chain(NEEDLESS_KEYS)
}
