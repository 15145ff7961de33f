//! Checks of the keys and values in acct_gather.conf and /etc/sjoule.conf.

use sjoule_node::config::syntax::{Conf, Setting};
use sjoule_node::config::{self, Problem, Settings, TOOL_KEYS, node_file};

use crate::findings::Findings;
use crate::options::site::Defaults;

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
    ("AcctGatherInterconnectType", "ofed", &["InfinibandOFEDPort", "InterconnectOFEDPort"]),
    ("AcctGatherInterconnectType", "sysfs", &["SysfsInterfaces"]),
];

/// Checks acct_gather.conf, and applies it to `settings`. `slurm` is slurm.conf, if it could be read.
/// `stock` is the name of the energy plugin that Slurm would load, if that is not sjoule.
pub fn check_cluster_file(
    conf: &Conf,
    slurm: Option<&Conf>,
    stock: Option<&str>,
    settings: &mut Settings,
    findings: &mut Findings,
) {
    let is_ours = |setting: &Setting| config::key_names().any(|known| setting.is(known));
    let owner = |setting: &Setting| {
        OTHER_PLUGINS.iter().find(|(.., keys)| keys.iter().any(|known| setting.is(known)))
    };
    let is_known = |setting: &Setting| match owner(setting) {
        // Older releases call the interconnect plugin's setting AcctGatherInfinibandType.
        Some((kind, plugin, _)) => slurm
            .is_none_or(|slurm| slurm.lists(kind, plugin) || slurm.lists("AcctGatherInfinibandType", plugin)),
        None => is_ours(setting) && stock.is_none_or(|stock| stock_plugin_takes(stock, setting)),
    };
    for (setting, key) in node_file::unknown_keys(conf, is_known) {
        let Setting { key: name, place, .. } = setting;
        let (what, remedy) = match (owner(setting), stock.filter(|_| is_ours(setting))) {
            (Some((kind, plugin, _)), _) => (
                format!("{name} is a key of the {plugin} plugin, which is not loaded"),
                format!("remove it, or name that plugin in slurm.conf's {kind}"),
            ),
            (_, Some(stock)) => (
                format!("{name} is a key of sjoule, which Slurm's `{stock}` plugin does not know"),
                format!("move it to {}, which only sjoule reads", node_file::PATH),
            ),
            _ if TOOL_KEYS.iter().any(|key| setting.is(key)) => (
                format!("{name} is a key of the tool, not of the plugin"),
                format!("move it to {}", node_file::PATH),
            ),
            _ => describe_unknown(key, OTHER_PLUGINS.iter().flat_map(|(.., keys)| keys.iter().copied())),
        };
        findings.error("unknown-key", format_args!("{place}: {what}, so slurmd will not start"), remedy);
    }
    check_values(conf, settings, findings);
}

/// Checks /etc/sjoule.conf, and applies it to `settings`. Returns false if this user cannot read it.
pub fn check_node_file(settings: &mut Settings, findings: &mut Findings) -> bool {
    let conf = match node_file::read() {
        Ok(conf) => conf,
        Err(error) => {
            findings.unreadable(format_args!("cannot use {}", node_file::PATH), &error);
            return error.kind() != std::io::ErrorKind::PermissionDenied;
        }
    };
    findings.add_line_errors("sjoule", &conf);
    for (setting, key) in node_file::unknown_keys(&conf, node_file::is_known) {
        let (what, remedy) = describe_unknown(key, TOOL_KEYS.into_iter());
        findings.error("unknown-key", format_args!("{}: {what}, so it is ignored", setting.place), remedy);
    }
    check_values(&conf, settings, findings);
    super::defaults::check(&Defaults(conf), findings);
    true
}

fn check_values(conf: &Conf, settings: &mut Settings, findings: &mut Findings) {
    for Problem { key, value, allowed, fallback } in settings.apply(|key| conf.value(key).map(String::from)) {
        let Some(Setting { place, .. }) = conf.get(key) else { continue };
        findings.error(
            "bad-value",
            format_args!("{place}: {key}={value} is not valid, so {fallback} is used"),
            format_args!("make it {allowed}"),
        );
    }
}

/// Whether Slurm's own `plugin` also has this key of ours.
fn stock_plugin_takes(plugin: &str, setting: &Setting) -> bool {
    let is_ipmi_key = setting.key.to_ascii_lowercase().starts_with("energyipmi");
    match plugin {
        "ipmi" => is_ipmi_key,
        "xcc" => setting.is("EnergyXCCFake") || (is_ipmi_key && !setting.is("EnergyIPMIPowerSensors")),
        _ => false,
    }
}

/// What is wrong with `key`, and the remedy. The file may hold the plugin's keys and `others`.
fn describe_unknown(key: Option<&str>, others: impl Iterator<Item = &'static str>) -> (String, String) {
    let Some(key) = key else {
        return ("an unknown key follows a secret".into(), "put the secret in double quotes".into());
    };
    let key = sjoule_node::text::shortened(key, 80);
    let distance = |known: &str| strsim::damerau_levenshtein(&key.to_lowercase(), &known.to_lowercase());
    let nearest = config::key_names().chain(others).map(|known| (distance(known), known)).min();
    let remedy = match nearest.filter(|&(distance, known)| distance <= 3.min(known.len() / 3)) {
        Some((_, known)) => format!("write {known}, or remove it"),
        None => "remove it".into(),
    };
    (format!("{key} is an unknown key"), remedy)
}
