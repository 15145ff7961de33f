use proptest::prelude::*;
use sjoule_energy::testing::{default_rules, seeded, watts};

use super::*;

/// Parses `Key=value` pairs that spaces separate, with keys in any letter case, as Slurm does.
fn parse(text: &str) -> (Settings, Vec<Problem>) {
    let pairs: Vec<_> = text.split_whitespace().map(|pair| pair.split_once('=').unwrap()).collect();
    for (key, _) in &pairs {
        assert!(key_names().any(|name| name.eq_ignore_ascii_case(key)), "{key} would kill slurmd");
    }
    Settings::parse(|name| {
        pairs.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| (*value).into())
    })
}

fn clean(text: &str) -> Settings {
    let (settings, problems) = parse(text);
    assert_eq!(problems, []);
    settings
}

#[test]
fn the_rules_of_accounting_are_tested_at_the_default_settings() {
    assert_eq!(Settings::default().rules(), default_rules());
}

#[test]
fn files_written_for_the_stock_plugins_load() {
    let dcmi = clean("EnergyIPMIPowerSensors=Node=DCMI EnergyIPMIFrequency=30");
    assert_eq!((dcmi.order(), dcmi.bmc_period), (vec!["dcmi"], Some(Duration::from_secs(30))));

    let sdr =
        clean("EnergyIPMIPowerSensors=Node=16,19,23,26;Socket0=16,23;Socket1=19,26 EnergyIPMIUsername=USER");
    assert_eq!(sdr.order(), ["sdr"]);
    assert_eq!(
        sdr.sensors.unwrap().labels,
        [("Socket0".into(), vec![16, 23]), ("Socket1".into(), vec![19, 26])]
    );

    assert!(!clean("energyipmifrequency=1 energyipmicalcadjustment=DOWN energyipmitimeout=10").extrapolate);
    assert_eq!(clean("EnergyIPMIDriverType=OPENIPMI").needless, ["EnergyIPMIDriverType"]);
    assert_eq!(clean(""), Settings::default());
}

#[test]
fn any_ipmi_key_means_that_a_bmc_is_expected() {
    assert!(clean("EnergyIPMITimeout=5").expects_bmc && clean("EnergyIPMIk_g=x").expects_bmc);
    assert!(!clean("EnergyGPUs=ignore").expects_bmc);
}

#[test]
fn a_unit_may_follow_a_number() {
    let settings = clean("EnergyIPMIFrequency=5s EnergyIdleWatts=150W");
    assert_eq!((settings.bmc_period, settings.idle), (Some(Duration::from_secs(5)), Some(watts(150))));
}

#[test]
fn a_bad_value_gets_one_error_and_the_default() {
    for bad in [
        "EnergyIPMIFrequency=0",
        "EnergyIPMIFrequency=5m",
        "EnergyIPMITimeout=-1",
        "EnergyMaxWatts=NaN",
        "EnergyMaxWatts=0",
        "EnergyIdleWatts=inf",
        "EnergySource=xcc,nope",
        "EnergySource=,",
        "EnergyStateDir=run",
        "EnergyXCCFake=maybe",
        "EnergyCalibration=0.49",
        "EnergyCalibration=NaN",
        "EnergyRecordDir=records",
        "EnergyIPMIPowerSensors=Socket0=16",
        "EnergyIPMIPowerSensors=Node=1;Node=2",
        "EnergyIPMIPowerSensors=Node=70000",
    ] {
        let (settings, problems) = parse(bad);
        assert_eq!(Settings { expects_bmc: false, ..settings }, Settings::default(), "{bad}");
        assert!(
            matches!(&problems[..], [one] if one.to_string().starts_with(&format!("{bad} is not valid: it must be")))
        );
    }
}

#[test]
fn energy_source_overrides_xcc_fake_which_overrides_power_sensors() {
    let lesser = "EnergyXCCFake=yes EnergyIPMIPowerSensors=Node=DCMI";
    assert_eq!(clean(lesser).order(), ["fake"]);
    assert_eq!(clean(&format!("EnergySource=RAPL,xcc,rapl {lesser}")).order(), ["rapl", "xcc"]);
}

#[test]
fn auto_has_redfish_after_sdr_and_only_with_a_url() {
    assert!(!clean("").order().contains(&"redfish"));
    let order = clean("EnergyRedfishURL=https://127.0.0.1").order();
    assert!(order.windows(2).any(|pair| pair == ["sdr", "redfish"]));
}

/// The settings of a node whose acct_gather.conf is `cluster` and whose own file is `node`, and its errors.
fn overridden(cluster: &str, node: &str) -> (Settings, Vec<String>) {
    let mut settings = clean(cluster);
    let conf = syntax::Conf::of_files(syntax::Dialect::Sjoule, &[("node.conf", node)]);
    let messages = node_file::apply(&Ok(conf), &mut settings);
    (settings, messages)
}

#[test]
fn the_nodes_file_overrides_only_the_keys_that_it_has() {
    let cluster = "EnergySource=xcc EnergyCalibration=1.1 EnergyRecordDir=/r EnergyFusion=no";
    let node = "energysource=auto\nEnergyCalibration=0.9\nEnergyRecordDir=none\nPrice=0.3 PUE=1.2";
    assert_eq!(overridden(cluster, node), (clean("EnergyCalibration=0.9 EnergyFusion=no"), vec![]));
}

#[test]
fn each_mistake_in_the_nodes_file_gets_one_error_and_the_other_lines_apply() {
    let node = "EnergyCalibration=1,25\nColour=red\nEnergyMaxWatts=1 000\nEnergyFusion=no\nEnergyIPMIk_g=sword fish=1";
    let (settings, messages) = overridden("EnergyCalibration=1.1", node);
    assert_eq!(settings, clean("EnergyCalibration=1.1 EnergyFusion=no EnergyIPMIk_g=x"));
    assert_eq!(
        messages,
        [
            "node.conf:3: a value has a space in it; remove the space, or put the value in double quotes",
            "node.conf:2: Colour is unknown, and is ignored",
            "node.conf:5: the key after a password is unknown, and is ignored",
            "node.conf:1: EnergyCalibration=1,25 is not valid: it must be a factor from 0.5 to 2; using the cluster's value (1.1)",
        ]
    );
}

#[test]
fn no_secret_is_kept() {
    let settings = clean("EnergyIPMIPassword=swordfish EnergyIPMIk_g=swordfish");
    assert!(!format!("{settings:?}").contains("swordfish"));
    for swallowed in
        ["EnergyIPMITimeout=10EnergyIPMIPassword=swordfish", "EnergyStateDir=/run/xenergyipmik_g=swordfish"]
    {
        let parsed = parse(swallowed);
        assert!(parsed.1.len() == 1 && !format!("{parsed:?}").contains("swordfish"));
    }
}

#[test]
fn the_manual_has_a_row_for_each_key() {
    let manual = include_str!("../../../../docs/configuration.md");
    for key in KEYS {
        let row = format!("| `{}` | `{}` | {} |", key.name, key.default, key.allowed);
        assert!(manual.contains(&row), "docs/configuration.md lacks the row: {row}");
    }
    for name in NEEDLESS_KEYS {
        assert!(manual.contains(&format!("`{}`", name.trim_start_matches("EnergyIPMI"))), "{name}");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn the_shown_settings_parse_to_the_same_settings(
        value in "auto|yes|No|share|ignore|rapl,xcc|[0-9]{1,5}[sW]?|/[a-z]{1,5}|Node=[0-9,]{1,6}(;[a-c]=[0-9]){0,2}|.{0,9}",
    ) {
        let (first, _) = Settings::parse(|_| Some(value.clone()));
        let (second, problems) = Settings::parse(|name| first.shown().find(|(key, _)| *key == name).map(|(_, value)| value));
        prop_assert_eq!(problems, []);
        prop_assert!(first.shown().eq(second.shown()));
    }
}
