//! How slurmd passes its settings to each step, in the table that Slurm copies to slurmstepd.
//!
//! A step therefore opens no file on a disk, and always agrees with its slurmd. The two can be of different
//! releases. Slurm logs an error if a step asks for a key that slurmd did not register, so all settings
//! travel under one key, and a slash at the end of the folder's path says that this key is there.
//!
//! Slurm copies the table only once. If the settings may still change, the table also names a file in slurmd's memory.
//! slurmd writes the final settings there.

use std::path::{Path, PathBuf};

use super::Settings;

const FOLDER_KEY: &str = "EnergyInternalFolder";
const SETTINGS_KEY: &str = "EnergyInternalSettings";
/// One of the lines under `SETTINGS_KEY`.
const UPDATE_KEY: &str = "EnergyInternalUpdate";

/// The plugin registers these keys too. They are not for the site to set.
pub const KEYS: [&str; 2] = [FOLDER_KEY, SETTINGS_KEY];

/// The settings that a slurmd of release 0.1 has in its table. This list never changes.
const FIRST_RELEASE_KEYS: [&str; 12] = [
    "EnergySource",
    "EnergyGPUs",
    "EnergyAttribution",
    "EnergyIdleWatts",
    "EnergyMaxWatts",
    "EnergyStateDir",
    "EnergyIPMIFrequency",
    "EnergyIPMITimeout",
    "EnergyIPMIDriverDevice",
    "EnergyIPMICalcAdjustment",
    "EnergyIPMIPowerSensors",
    "EnergyXCCFake",
];

/// The keys and values that slurmd adds to its table. `update` is the path at which steps may find an [`update`].
pub fn send(settings: &Settings, folder: &Path, update: Option<&str>) -> [(&'static str, String); 2] {
    let lines = lines(settings, update.map(|path| (UPDATE_KEY, path.into())));
    // In hexadecimal, because Slurm ends a value at a space or a quote.
    let digits = lines.bytes().flat_map(|byte| [byte >> 4, byte & 15]);
    let hex = digits.filter_map(|digit| char::from_digit(digit.into(), 16)).collect();
    [(FOLDER_KEY, format!("{}/", folder.display())), (SETTINGS_KEY, hex)]
}

/// The text that replaces the settings in the table. The folder comes last, to show that the text is complete.
pub fn update(settings: &Settings, folder: &Path) -> String {
    lines(settings, Some((FOLDER_KEY, folder.display().to_string())))
}

fn lines(settings: &Settings, last: Option<(&'static str, String)>) -> String {
    settings.shown().chain(last).map(|(key, value)| [key, "=", &value, "\n"].concat()).collect()
}

/// A step's settings, and slurmd's state folder if the table is slurmd's. `read` gives the text at a path.
pub fn receive(
    table: impl Fn(&str) -> Option<String>,
    read: impl Fn(&str) -> Option<String>,
) -> (Settings, Option<PathBuf>) {
    let Some(folder) = table(FOLDER_KEY) else { return (Settings::parse(table).0, None) };
    let Some(folder) = folder.strip_suffix('/') else {
        let old_key = |key: &str| FIRST_RELEASE_KEYS.contains(&key).then(|| table(key)).flatten();
        return (Settings::parse(old_key).0, Some(folder.into()));
    };
    let hex = table(SETTINGS_KEY).unwrap_or_default();
    let byte = |pair| u8::from_str_radix(std::str::from_utf8(pair).ok()?, 16).ok();
    let bytes: Vec<_> = hex.as_bytes().chunks(2).map_while(byte).collect();
    let sent = String::from_utf8_lossy(&bytes);
    let update = value(&sent, UPDATE_KEY).and_then(|path| read(&path)).unwrap_or_default();
    let (lines, folder) =
        value(&update, FOLDER_KEY).map_or((&*sent, folder.into()), |folder| (&update, folder));
    (Settings::parse(|key| value(lines, key)).0, Some(folder.into()))
}

fn value(lines: &str, key: &str) -> Option<String> {
    let mut whole_lines = lines.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n'));
    whole_lines.find_map(|line| line.strip_prefix(key)?.strip_prefix('=')).map(String::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_gets_slurmds_settings_and_asks_for_no_other_key() {
        let settings =
            Settings { calibration: 1.07, record_dir: Some("/a \"b\" é#=".into()), ..Settings::default() };
        let sent = send(&settings, Path::new("/run/sjoule/n1"), None);
        let (received, folder) = receive(
            |key| Some(sent.iter().find(|(name, _)| *name == key).unwrap().1.clone()),
            |path| panic!("read {path}"),
        );
        assert!(received.shown().eq(settings.shown()));
        assert_eq!(folder, Some("/run/sjoule/n1".into()));
    }

    #[test]
    fn a_step_takes_an_update_only_once_it_is_complete() {
        let sent = send(&Settings::default(), Path::new("/run/n1"), Some("/update"));
        let text = update(&Settings { calibration: 1.07, ..Settings::default() }, Path::new("/var/n1"));
        let received = |length: usize| {
            let table = |key: &str| Some(sent.iter().find(|(name, _)| *name == key)?.1.clone());
            let (settings, folder) =
                receive(table, |path| (path == "/update").then(|| text[..length].into()));
            (settings.calibration, folder.unwrap())
        };
        assert_eq!(received(text.len()), (1.07, "/var/n1".into()));
        (0..text.len()).for_each(|length| assert_eq!(received(length), (1.0, "/run/n1".into())));
    }

    #[test]
    fn a_step_asks_a_first_release_slurmd_only_for_keys_that_it_registered() {
        let (settings, folder) = receive(
            |key| match key {
                FOLDER_KEY => Some("/run/sjoule/n1".into()),
                "EnergyIPMITimeout" => Some("7".into()),
                "EnergyCalibration" | "EnergyFusion" | "EnergyRecordDir" | SETTINGS_KEY => {
                    panic!("asked for {key}")
                }
                _ => None,
            },
            |_| None,
        );
        assert_eq!((settings.timeout.as_secs(), folder), (7, Some("/run/sjoule/n1".into())));
    }
}
