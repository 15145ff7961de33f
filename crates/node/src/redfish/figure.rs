//! The watts or joules in a resource.

use std::time::Duration;

use serde_json::Value as Json;
use sjoule_energy::{Energy, Power, Value};

/// More watts or joules than any node has, and few enough for our units.
const LARGEST: f64 = 1e12;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Figure {
    pub value: Value,
    /// The time over which the watts are averaged, where the resource says so.
    pub window: Option<Duration>,
}

/// Where a `Power`, `EnvironmentMetrics` or `Sensor` resource has its figure for the whole chassis.
/// There are several if it does not say which entry of `PowerControl` that is.
pub fn pointers(resource: &Json) -> Vec<String> {
    match &resource["PowerControl"] {
        Json::Array(entries) => {
            let within = |contexts: &[&str]| -> Vec<_> {
                let fits = |entry: &Json| {
                    entry.get("PowerConsumedWatts").is_some()
                        && contexts.contains(&entry["PhysicalContext"].as_str().unwrap_or_default())
                };
                let indices = (0..entries.len()).filter(|&index| fits(&entries[index]));
                indices.map(|index| format!("/PowerControl/{index}/PowerConsumedWatts")).collect()
            };
            let whole = within(&["Chassis"]);
            if whole.is_empty() { within(&["", "Intake", "SystemBoard", "ACInput", "DCBus"]) } else { whole }
        }
        Json::Object(_) => vec!["/PowerControl/PowerConsumedWatts".into()],
        _ if resource.get("Reading").is_some() => vec!["/Reading".into()],
        _ if resource.get("PowerWatts").is_some() => vec!["/PowerWatts/Reading".into()],
        _ => Vec::new(),
    }
}

/// The figure of the whole chassis, or what is wrong with the resource.
pub fn of_chassis(resource: &Json) -> Result<Figure, String> {
    match &pointers(resource)[..] {
        [pointer] => at(resource, pointer),
        _ => Err("does not have one figure for the whole node".into()),
    }
}

/// The figure at `pointer`, or what is wrong with the resource.
pub fn at(resource: &Json, pointer: &str) -> Result<Figure, String> {
    let number = match resource.pointer(pointer) {
        None => return Err(format!("has no {pointer}")),
        Some(Json::Null) => return Err(format!("has no reading at {pointer}")),
        Some(Json::String(text)) => text.trim().parse().ok(),
        Some(other) => other.as_f64(),
    };
    let number = number.ok_or_else(|| format!("has no number at {pointer}"))?;
    let (parent, name) = pointer.rsplit_once('/').unwrap_or_default();
    let parent = resource.pointer(parent).unwrap_or(resource);
    // In `PowerControl`, the state is that of the power limit.
    let state = parent["Status"]["State"].as_str().filter(|_| name == "Reading");
    if matches!(state, Some("Absent" | "Disabled" | "Starting" | "UnavailableOffline")) {
        return Err("says that the sensor is not in service".into());
    }
    let joules = joules_per_unit(parent, pointer)?;
    let amount = number * joules.unwrap_or(1.0);
    if !(amount > 0.0 && amount < LARGEST) {
        return Err(format!("has {number:?} at {pointer}, which is no measurement"));
    }
    let value = match joules {
        Some(_) => Value::counter(Energy::from_milli((amount * 1e3).round() as u64)),
        None => Value::watts(Power::from_watts(amount)),
    };
    // `IntervalInMin` applies to the average alone.
    let minutes = parent["IntervalInMin"].as_u64().filter(|_| name == "AverageConsumedWatts");
    let window = minutes.filter(|minutes| (1..=1440).contains(minutes));
    Ok(Figure { value, window: window.map(|minutes| Duration::from_secs(60 * minutes)) })
}

/// `None` for watts. A sensor states its unit; elsewhere it is part of a property's name.
fn joules_per_unit(parent: &Json, pointer: &str) -> Result<Option<f64>, String> {
    let stated = [&parent["ReadingUnits"], &parent["ReadingType"]].into_iter().find_map(Json::as_str);
    let named = ["kWh", "Joules", "Celsius", "Percent", "Volts", "Amps", "RPM"]
        .into_iter()
        .find(|unit| pointer.contains(unit));
    match stated.or(named).unwrap_or("W") {
        "W" | "Watts" | "Power" => Ok(None),
        "J" | "Joules" | "EnergyJoules" => Ok(Some(1.0)),
        "W.h" | "Wh" | "EnergyWh" => Ok(Some(3600.0)),
        "kW.h" | "kWh" | "EnergykWh" => Ok(Some(3.6e6)),
        _ => Err(format!("has neither watts nor energy at {pointer}")),
    }
}
