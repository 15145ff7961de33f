//! Which sensors add up to the node. Names propose candidates, and the readings decide between them.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use sjoule_energy::{Fault, Power};

use super::names::{Meaning, Side, meaning};
use crate::ipmi::sdr::Sensor;
use crate::meter::parts::{can_include, too_low};

const MOST_LISTED: usize = 12;
const REMEDY: &str = "name the node's in EnergyIPMIPowerSensors, as in Node=16,19";

/// A sensor with its reading.
pub type Measured = (Sensor, Option<Power>);

/// In the order of preference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    ThisNode,
    Whole(Side),
    /// The sum of the power supplies, or an enclosure's figure. Other nodes may share these.
    Supplies,
    Unknown,
}

struct Candidate<'a> {
    kind: Kind,
    sensors: Vec<&'a Sensor>,
    power: Power,
}

/// `processors` and `gpus` measure those parts. That takes time, so they are called only if it matters.
pub fn choose(
    all: &[Measured],
    processors: impl FnOnce() -> Option<Power>,
    gpus: impl FnOnce() -> Option<Power>,
) -> Result<Vec<Sensor>, Fault> {
    let unclear = format!("it is unclear which power sensors are the whole node's; there are {}", list(all));
    let mut candidates = candidates(all);
    let is_named = candidates.iter().any(|candidate| candidate.kind != Kind::Unknown);
    // If no sensor is named like the node's, the BMC lacks the meter. Otherwise the readings are the problem, and
    // they may be better at the next try.
    let refusal =
        if is_named { Fault::failing(unclear) } else { Fault::unsupported(unclear) }.with_remedy(REMEDY);
    candidates.retain(|candidate| candidate.power > Power::ZERO);
    let Some(largest) = candidates.iter().map(|candidate| candidate.power).max() else {
        return Err(match is_named {
            true => {
                Fault::failing(format!("the node's power sensors have no reading; there are {}", list(all)))
                    .with_remedy("if this lasts, restart the BMC or choose another EnergySource")
            }
            false => refusal,
        });
    };

    let processors = processors();
    if let Some(processors) = processors.filter(|&processors| is_named && !can_include(largest, processors)) {
        let what = format!("the best of the power sensors ({})", list(all));
        return Err(too_low(&what, largest, processors).with_remedy(REMEDY));
    }
    // The node uses at least as much as any of its parts, and at least a tenth of what shared supplies draw.
    let parts =
        all.iter().filter(|(sensor, _)| meaning(sensor) == Meaning::Part).filter_map(|(_, power)| *power);
    let supplies = candidates.iter().filter(|other| other.kind == Kind::Supplies).map(|other| other.power);
    let least = parts.chain(processors).chain(supplies.map(|power| power.scaled(1, 8))).max();
    candidates.retain(|candidate| least.is_none_or(|least| can_include(candidate.power, least)));
    if !agree(&candidates) {
        let with_gpus = gpus().unwrap_or_default() + processors.unwrap_or_default();
        if candidates.iter().any(|candidate| can_include(candidate.power, with_gpus)) {
            candidates.retain(|candidate| can_include(candidate.power, with_gpus));
        }
    }

    let Some(best) = candidates.iter().min_by_key(|candidate| (candidate.kind, Reverse(candidate.power)))
    else {
        return Err(refusal);
    };
    let is_clear = match best.kind {
        Kind::ThisNode => true,
        Kind::Unknown => candidates.len() == 1 && (processors.is_some() || all.len() == 1),
        _ => candidates.iter().all(|other| is_about_as_large(best.power, other.power)),
    };
    if is_clear { Ok(best.sensors.iter().copied().cloned().collect()) } else { Err(refusal) }
}

/// A supply's output and input can differ by up to 30%, and so can readings of different age.
fn is_about_as_large(power: Power, other: Power) -> bool {
    power >= other.scaled(7, 10)
}

fn agree(candidates: &[Candidate<'_>]) -> bool {
    candidates.iter().all(|one| candidates.iter().all(|other| is_about_as_large(one.power, other.power)))
}

fn candidates(all: &[Measured]) -> Vec<Candidate<'_>> {
    let mut candidates = Vec::new();
    // The best sensor of each supply: one with a reading, and then its input.
    let mut supplies = BTreeMap::new();
    for (index, (sensor, power)) in all.iter().enumerate() {
        let power = power.unwrap_or_default();
        let is_twin = |(other, _): &&Measured| other.name == sensor.name;
        let kind = match meaning(sensor) {
            // Several sensors of one name belong to different supplies.
            Meaning::Supply(label, side) if label.is_some() || all.iter().filter(is_twin).count() > 1 => {
                let key = (label, all[..index].iter().filter(is_twin).count());
                let rank = (power == Power::ZERO, side);
                if supplies.get(&key).is_none_or(|(best, _, _)| rank < *best) {
                    supplies.insert(key, (rank, sensor, power));
                }
                continue;
            }
            // Without a number it is the only supply, or the total of all.
            Meaning::Supply(_, side) | Meaning::Whole(side) => Kind::Whole(side),
            Meaning::ThisNode => Kind::ThisNode,
            Meaning::Enclosure => Kind::Supplies,
            Meaning::Unknown => Kind::Unknown,
            Meaning::Part | Meaning::NoMeasurement => continue,
        };
        candidates.push(Candidate { kind, sensors: vec![sensor], power });
    }
    let mut supplies: Vec<_> = supplies.into_values().map(|(_, sensor, power)| (sensor, power)).collect();
    let sum = |supplies: &[(&Sensor, Power)]| supplies.iter().map(|&(_, power)| power).sum::<Power>();
    // Supplies share the load about equally. One that reads as much as two or more others is their total.
    let (all_of_them, loaded) =
        (sum(&supplies), supplies.iter().filter(|(_, power)| *power > Power::ZERO).count());
    if loaded > 2 {
        let is_half = |power| (all_of_them.scaled(47, 100)..=all_of_them.scaled(53, 100)).contains(&power);
        supplies.retain(|&(_, power)| !is_half(power));
    }
    if !supplies.is_empty() {
        let sensors = supplies.iter().map(|&(sensor, _)| sensor).collect();
        candidates.push(Candidate { kind: Kind::Supplies, sensors, power: sum(&supplies) });
    }
    candidates
}

fn list(all: &[Measured]) -> String {
    let describe = |(sensor, power): &Measured| {
        let reading = power.map_or("no reading".into(), |power| format!("{} W", power.whole()));
        format!("{} \"{}\" with {reading}", sensor.record_id, sensor.name)
    };
    let mut sorted: Vec<_> = all.iter().collect();
    sorted.sort_by_key(|(_, power)| Reverse(*power));
    let listed: Vec<_> = sorted.into_iter().take(MOST_LISTED).map(describe).collect();
    listed.join(", ") + if all.len() > MOST_LISTED { ", and more" } else { "" }
}

#[cfg(test)]
mod tests {
    use sjoule_energy::testing::watts;

    use super::*;
    use crate::ipmi::testing::sdr_record;

    const BOARD: u8 = 7;
    const SUPPLY: u8 = 10;

    /// The watts of the chosen sensors. A reading or a fast meter of 0 is none.
    fn chosen(sensors: &[(&str, u8, u64)], processors: u64, gpus: u64) -> Result<u64, Fault> {
        let some = |power| (power > 0).then(|| watts(power));
        let measure = |(id, &(name, entity, power))| {
            (Sensor::decode(&sdr_record(id, entity, name)).unwrap(), some(power))
        };
        let all: Vec<_> = (0..).zip(sensors).map(measure).collect();
        let chosen = choose(&all, || some(processors), || some(gpus))?;
        Ok(chosen.iter().map(|sensor| sensors[usize::from(sensor.record_id)].2).sum())
    }

    #[test]
    fn the_node_is_counted_once_whatever_the_names_and_their_order() {
        let nodes: &[&[_]] = &[
            &[("PS1_Power", SUPPLY, 400), ("PS2_Power", SUPPLY, 400), ("Total_Power", SUPPLY, 800)],
            &[("PSU1 Power", SUPPLY, 400), ("PSU2 Power", SUPPLY, 400), ("PSU Power", SUPPLY, 800)],
            &[("PS1 In", SUPPLY, 380), ("PS2 In", SUPPLY, 420), ("PS Gesamt", SUPPLY, 800)],
            &[("Total HDD Power", 4, 40), ("Total_Power", BOARD, 800)],
            &[("Total Foo Power", BOARD, 40), ("SYS_POWER", BOARD, 800)],
            &[("Sys Fan Pwr", BOARD, 40), ("Sys Power", BOARD, 800), ("CPU Power", BOARD, 300)],
            &[("PSU1_PIN", 0, 800), ("PSU1_POUT", 0, 740), ("PSU2_PIN", 0, 0), ("PSU2_POUT", 0, 0)],
            &[("PS1 Power In", SUPPLY, 360), ("PS2 Power", SUPPLY, 440), ("PS1 Power Out", SUPPLY, 330)],
            &[("PS1 Pin", SUPPLY, 400), ("PS1 Pin Avg", SUPPLY, 400), ("PS2 Pin", SUPPLY, 400)],
            &[("PS A Input", SUPPLY, 400), ("PS B Input", SUPPLY, 400), ("PS A Max", SUPPLY, 1600)],
            &[("Power", SUPPLY, 500), ("Power", SUPPLY, 300)],
            &[("Total Power Out", BOARD, 740), ("Total Power In", BOARD, 800)],
            &[("Power Cap", BOARD, 2000), ("Pwr Consumption", BOARD, 800)],
            &[("Sys Power", BOARD, 40), ("PS1 Input", SUPPLY, 400), ("PS2 Input", SUPPLY, 400)],
            &[("Sys Power", BOARD, 0), ("PS1 Input", SUPPLY, 400), ("PS2 Input", SUPPLY, 400)],
            &[("Node Power", BOARD, 800), ("PS1 Input", SUPPLY, 1600), ("Chassis Power", BOARD, 3200)],
            &[("Leistung", BOARD, 800)],
        ];
        for (sensors, processors) in nodes.iter().flat_map(|sensors| [(sensors, 0), (sensors, 300)]) {
            let reversed: Vec<_> = sensors.iter().copied().rev().collect();
            for sensors in [sensors, &reversed[..]] {
                assert_eq!(chosen(sensors, processors, 0), Ok(800), "{sensors:?}, {processors}");
            }
        }
    }

    #[test]
    fn the_processors_and_gpus_decide_where_the_names_are_unclear() {
        let host_or_shared = [("Sys Power", BOARD, 400), ("PS1 In", SUPPLY, 700), ("PS2 In", SUPPLY, 700)];
        assert_eq!(chosen(&host_or_shared, 250, 900), Ok(1400));
        let refusal = chosen(&host_or_shared, 250, 0).unwrap_err().to_string();
        assert!(refusal.contains("0 \"Sys Power\" with 400 W") && refusal.contains("PS2 In"), "{refusal}");
        let foreign = [("Alpha", BOARD, 40), ("Beta", BOARD, 800)];
        assert_eq!(chosen(&foreign, 300, 0), Ok(800));
        assert!(chosen(&foreign, 0, 0).unwrap_err().is_absence());
    }

    #[test]
    fn a_figure_below_one_of_its_parts_is_refused_and_soon_tried_again() {
        let refusal = chosen(&[("Sys Power", BOARD, 40)], 300, 0).unwrap_err();
        assert!(!refusal.is_absence() && refusal.cause.contains("processors alone use 300 W"), "{refusal}");
        assert!(chosen(&[("Sys Power", BOARD, 40), ("CPU Power", 3, 300)], 0, 0).is_err());
        assert_eq!(chosen(&[("Sys Power", BOARD, 400)], 300, 2000), Ok(400), "it may leave the GPUs out");
    }

    #[test]
    fn a_bmc_with_sensors_for_parts_alone_has_no_meter() {
        assert!(
            chosen(&[("CPU0 Power", 3, 300), ("Total_Mem_Power", BOARD, 40)], 300, 0)
                .unwrap_err()
                .is_absence()
        );
    }
}
