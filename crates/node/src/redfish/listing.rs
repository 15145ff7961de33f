//! Lists the figures that a search has seen, so that the site can choose one if the search cannot.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value as Json;
use sjoule_energy::Value;

use super::resources::{CHASSIS, Resources, link, members, name};
use super::{Error, figure};

const MOST_LISTED: usize = 8;
/// These limit the memory that a BMC's replies can take.
const MOST_KEPT: usize = 256;
const LONGEST_POINTER: usize = 200;

/// Parts of the names of properties and sensors, in lower case.
const MEASUREMENTS: [&str; 5] = ["power", "pwr", "watt", "energy", "joule"];
const NO_MEASUREMENTS: [&str; 12] = [
    "cap",
    "limit",
    "max",
    "min",
    "peak",
    "threshold",
    "alloc",
    "avail",
    "request",
    "count",
    "delay",
    "second",
];

/// Wraps a service, and notes the figures in each resource that is read.
pub struct Listing<'a, R> {
    service: &'a mut R,
    asked: BTreeSet<String>,
    /// By `PATH:POINTER`, as `EnergyRedfishSensor` takes it.
    figures: BTreeMap<String, Value>,
    /// The first resource that the account may not read.
    pub forbidden: Option<Error>,
}

impl<R: Resources> Resources for Listing<'_, R> {
    fn get(&mut self, link: &str) -> Result<Json, Error> {
        self.asked.insert(link.into());
        let outcome = self.service.get(link);
        match &outcome {
            Ok(resource) => self.note(link, resource),
            Err(Error::Forbidden(path)) => _ = self.forbidden.get_or_insert(Error::Forbidden(path.clone())),
            Err(_) => {}
        }
        outcome
    }

    fn is_late(&self) -> bool {
        self.service.is_late()
    }
}

impl<'a, R: Resources> Listing<'a, R> {
    pub fn new(service: &'a mut R) -> Self {
        Self { service, asked: BTreeSet::new(), figures: BTreeMap::new(), forbidden: None }
    }

    fn note(&mut self, path: &str, resource: &Json) {
        let mut pointers = figure::pointers(resource);
        oem_pointers(resource, "", &mut pointers);
        let figures = pointers.iter().filter_map(|pointer| {
            Some((format!("{path}:{pointer}"), figure::at(resource, pointer).ok()?.value))
        });
        self.figures.extend(figures.take(MOST_KEPT - self.figures.len()));
    }

    /// Looks at the rest of these `chassis` for as long as there is time, and lists the figures for an error message.
    pub fn explanation<'c>(mut self, chassis: impl IntoIterator<Item = &'c String>) -> String {
        let is_complete = chassis.into_iter().all(|chassis| self.look_at(chassis).is_some());
        let mut figures: Vec<_> = self.figures.iter().collect();
        // A node draws more than any of its parts.
        figures.sort_by_key(|(_, value)| match value {
            Value::Watts(power, _) => Reverse(Some(*power)),
            Value::Counter(_) => Reverse(None),
        });
        let listed = figures.iter().take(MOST_LISTED).map(|(sensor, value)| match value {
            Value::Watts(power, _) => format!("{sensor} ({} W)", power.whole()),
            Value::Counter(_) => format!("{sensor} (a counter)"),
        });
        let listed = listed.collect::<Vec<_>>().join(", ");
        let mut text = match figures.len() {
            0 => format!("nothing under {CHASSIS} gives the power of the whole node"),
            1..=MOST_LISTED => format!("it is unclear which figure is this node's; there are {listed}"),
            _ => format!("it is unclear which figure is this node's; there are {listed}, and more"),
        };
        text.extend((!is_complete).then_some("; the BMC was too slow to be searched for all figures"));
        text.extend(self.forbidden.map(|error| format!("; {error}")));
        text
    }

    /// `None` if time has run out. A resource that cannot be read is only left out of the list.
    fn look_at(&mut self, chassis: &str) -> Option<()> {
        (!self.is_late()).then_some(())?;
        let resource = self.get(chassis).unwrap_or_default();
        let sensors = link(&resource["Sensors"]).and_then(|sensors| members(self, sensors).ok());
        let sensors =
            sensors.iter().flatten().map(String::as_str).filter(|sensor| is_measurement(name(sensor)));
        let others =
            ["Power", "EnvironmentMetrics"].into_iter().filter_map(|property| link(&resource[property]));
        for path in others.chain(sensors) {
            if !self.asked.contains(path) {
                (!self.is_late()).then_some(())?;
                let _ = self.get(path);
            }
        }
        Some(())
    }
}

/// Adds the properties under any `Oem` in `value` that are named like a measurement of power or energy.
fn oem_pointers(value: &Json, pointer: &str, found: &mut Vec<String>) {
    // Only plain names are followed, since they go into a message.
    let is_plain = |key: &str| key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
    let mut enter = |key: &str, inner: &Json| {
        if is_plain(key) && pointer.len() + key.len() < LONGEST_POINTER && found.len() < MOST_KEPT {
            oem_pointers(inner, &format!("{pointer}/{key}"), found);
        }
    };
    match value {
        Json::Object(properties) => properties.iter().for_each(|(key, inner)| enter(key, inner)),
        Json::Array(entries) => {
            entries.iter().enumerate().for_each(|(index, inner)| enter(&index.to_string(), inner))
        }
        _ if pointer.contains("/Oem/") && is_measurement(name(pointer.trim_end_matches("/Reading"))) => {
            found.push(pointer.into());
        }
        _ => {}
    }
}

fn is_measurement(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    MEASUREMENTS.iter().any(|part| name.contains(part))
        && !NO_MEASUREMENTS.iter().any(|part| name.contains(part))
}
