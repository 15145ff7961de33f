//! Checks of the keys and values in acct_gather.conf.

use super::finding::Findings;
use crate::config::syntax::{Conf, Setting};
use crate::config::{self, FAKE, Problem, SECRET_KEYS, Settings};
use crate::tool::setup::settings_in;

/// The keys of Slurm's other plugins: the setting that loads the plugin, its name there, and its keys.
const OTHER_PLUGINS: [(&str, &str, &[&str]); 4] = [
    ("AcctGatherProfileType", "hdf5", &["ProfileHDF5Default", "ProfileHDF5Dir"]),
    (
        "AcctGatherProfileType",
        "influxdb",
        &[
            "ProfileInfluxDBDatabase",
            "ProfileInfluxDBDefault",
            "ProfileInfluxDBExtraTags",
            "ProfileInfluxDBFlags",
            "ProfileInfluxDBFrequency",
            "ProfileInfluxDBHost",
            "ProfileInfluxDBPass",
            "ProfileInfluxDBRTPolicy",
            "ProfileInfluxDBTimeout",
            "ProfileInfluxDBUser",
        ],
    ),
    ("AcctGatherInterconnectType", "ofed", &["InfinibandOFEDPort"]),
    ("AcctGatherInterconnectType", "sysfs", &["SysfsInterfaces"]),
];

/// Checks `conf`, and gives the settings that the plugin makes of it. `slurm` is slurm.conf, if it could be read.
pub fn check(conf: &Conf, slurm: Option<&Conf>, findings: &mut Findings) -> Settings {
    for line in conf.settings.chunk_by(|one, next| one.place == next.place) {
        let mut after_secret = false;
        for setting in line {
            check_key(setting, after_secret, slurm, findings);
            after_secret |= SECRET_KEYS.iter().any(|secret| setting.is(secret));
        }
    }
    let (settings, problems) = settings_in(conf);
    for Problem { key, value, allowed, fallback } in problems {
        let Some(Setting { place, .. }) = conf.get(key) else { continue };
        findings.error(
            "bad-value",
            format_args!("{place}: {key}={value} is not valid, so {fallback} holds"),
            format_args!("make it {allowed}"),
        );
    }
    if settings.order().contains(&FAKE) {
        findings.warning(
            "fake-meter",
            "the fake meter is allowed, and its joules are made up",
            "remove EnergyXCCFake, and `fake` from EnergySource, before anyone is billed",
        );
    }
    settings
}

fn check_key(setting: &Setting, after_secret: bool, slurm: Option<&Conf>, findings: &mut Findings) {
    let Setting { key, place, .. } = setting;
    if config::key_names().any(|known| setting.is(known)) {
        return;
    }
    let owner = OTHER_PLUGINS.iter().find(|(.., keys)| keys.iter().any(|known| setting.is(known)));
    let (what, remedy) = match owner {
        Some((kind, plugin, _)) => {
            // Older releases call the interconnect plugin's setting AcctGatherInfinibandType.
            let loads =
                |slurm: &Conf| slurm.lists(kind, plugin) || slurm.lists("AcctGatherInfinibandType", plugin);
            if slurm.is_none_or(loads) {
                return;
            }
            (
                format!("{key} is a key of the {plugin} plugin, which is not loaded"),
                format!("remove it, or name that plugin in slurm.conf's {kind}"),
            )
        }
        // What looks like a key may be the rest of a password with a space in it.
        None if after_secret => {
            ("an unknown key follows a secret".to_owned(), "put the secret in double quotes".to_owned())
        }
        None => (
            format!("{key} is an unknown key"),
            nearest(key)
                .map_or_else(|| "remove it".to_owned(), |known| format!("write {known}, or remove it")),
        ),
    };
    findings.error("unknown-key", format_args!("{place}: {what}, so slurmd will not start"), remedy);
}

/// The key that was probably meant.
fn nearest(key: &str) -> Option<&'static str> {
    let known = config::key_names().chain(OTHER_PLUGINS.iter().flat_map(|(.., keys)| keys.iter().copied()));
    let distances =
        known.map(|known| (strsim::damerau_levenshtein(&key.to_lowercase(), &known.to_lowercase()), known));
    distances.min().filter(|&(distance, _)| distance <= 3).map(|(_, known)| known)
}
