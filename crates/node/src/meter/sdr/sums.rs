//! Power sensors of the BMC's sensor data repository: those that the site names, or those that are found.

mod choice;
mod names;

use std::sync::Arc;

use names::{Meaning, meaning};

use super::{Hardware, Meter, Opened, not_zero, parts};
use crate::config::{NodeSensors, PowerSensors};
use crate::energy::{Coverage, Fault, FaultKind, Part, Power, Reading, Sample, Value};
use crate::ipmi::sdr::{self, FULL_SENSOR, Repository, Sensor};
use crate::ipmi::{Bmc, Error};

/// More power sensors than any node has.
const MOST_SENSORS: usize = 128;
const LIST_THEM: &str = "`ipmi-sensors` lists the record ids for EnergyIPMIPowerSensors";

struct Sdr {
    bmc: Arc<Bmc>,
    sensors: Sensors,
}

pub fn open(hardware: &Hardware) -> Opened {
    let bmc = hardware.greet_bmc(&[])?;
    let sensors = match &hardware.settings.sensors {
        Some(PowerSensors { node: NodeSensors::Records(node), labels }) => {
            Sensors::look_up(&bmc, node, labels)?
        }
        _ => {
            let sensors = find(hardware, &bmc)?;
            Sensors { sums: vec![(Part::Whole, (0..sensors.len()).collect())], sensors, skipped: None }
        }
    };
    Ok(Box::new(Sdr { bmc, sensors }))
}

/// The sensors that add up to the node.
fn find(hardware: &Hardware, bmc: &Bmc) -> Result<Vec<Sensor>, Fault> {
    let records = sdr::records(bmc, FULL_SENSOR)?;
    let mut measured = Vec::new();
    for sensor in records.iter().filter_map(|record| Sensor::decode(record).ok()).take(MOST_SENSORS) {
        let power = usual_reading(bmc, &sensor)?;
        measured.push((sensor, power));
    }
    if measured.is_empty() {
        return Err(Fault::unsupported("the BMC has no sensor that reads watts"));
    }
    choice::choose(&measured, || parts::processors(hardware), || parts::gpus(hardware))
}

/// The median of three readings, or the first two if they are the same.
fn usual_reading(bmc: &Bmc, sensor: &Sensor) -> Result<Option<Power>, Error> {
    let read = || match bmc.insist(&sensor.request(), |reply| sensor.decode_reading(reply)) {
        Err(error) if error.is_reply() || sensor.request().target.bridge.is_some() => Ok(None),
        outcome => outcome,
    };
    let (first, second) = (read()?, read()?);
    if first == second {
        return Ok(first);
    }
    Ok(read()?.clamp(first.min(second), first.max(second)))
}

impl Meter for Sdr {
    fn read(&mut self) -> Result<Reading, Fault> {
        let reading = Reading::new(Coverage::WholeNode, self.sensors.read(&self.bmc)?);
        Ok(Reading { warning: self.sensors.skipped.clone(), ..reading })
    }

    fn requests(&self) -> u32 {
        self.sensors.count()
    }
}

/// Sums of sensors. One that is in several sums is read once.
#[derive(Default)]
pub struct Sensors {
    sensors: Vec<Sensor>,
    /// Each sum's place in the breakdown, and its indices into `sensors`.
    sums: Vec<(Part, Vec<usize>)>,
    /// Why a label is left out.
    skipped: Option<String>,
}

impl Sensors {
    /// A bad id among the `node`'s is a fault, because a part of the sum would under-bill. In a label it
    /// costs only that label.
    pub fn look_up(bmc: &Bmc, node: &[u16], labels: &[(String, Vec<u16>)]) -> Result<Self, Fault> {
        let mut found = Self::default();
        if node.is_empty() && labels.is_empty() {
            return Ok(found);
        }
        let mut repository = Repository::reserve(bmc)?;
        let labels = labels.iter().map(|(label, ids)| (Part::Label(label.clone()), &ids[..]));
        for (part, ids) in [(Part::Whole, node)].into_iter().chain(labels).filter(|(_, ids)| !ids.is_empty())
        {
            let indices: Result<Vec<_>, _> =
                ids.iter().map(|&id| found.index_of(id, &mut repository)).collect();
            match (indices, part.name()) {
                (Ok(indices), _) => found.sums.push((part, indices)),
                (Err(reason), Some(label)) if reason.is_absence() => {
                    found.skipped = Some(format!("{label} is left out: {reason}"))
                }
                (Err(fault), _) => return Err(fault.with_kind(FaultKind::Failing)),
            }
        }
        Ok(found)
    }

    fn index_of(&mut self, id: u16, repository: &mut Repository<'_>) -> Result<usize, Fault> {
        if let Some(index) = self.sensors.iter().position(|sensor| sensor.record_id == id) {
            return Ok(index);
        }
        let sensor = match repository.record(id, FULL_SENSOR) {
            Ok((Some(record), _)) => Sensor::decode(&record),
            Ok((None, _)) => Err("is not a full sensor record"),
            Err(error) if error.is_refusal() => Err("does not exist"),
            Err(error) => return Err(error.into()),
        };
        self.sensors.push(sensor.map_err(|reason| {
            Fault::unsupported(format!("SDR record {id} {reason}")).with_remedy(LIST_THEM)
        })?);
        Ok(self.sensors.len() - 1)
    }

    pub fn count(&self) -> u32 {
        self.sensors.len() as u32
    }

    pub fn read(&self, bmc: &Bmc) -> Result<Vec<Sample>, Fault> {
        let mut powers = Vec::new();
        for sensor in &self.sensors {
            powers.push(match bmc.ask(&sensor.request()).and_then(|reply| sensor.decode_reading(&reply)) {
                Ok(Some(power)) => Ok(power),
                // An empty bay, or a supply that was pulled: the others now carry its load.
                Ok(None) | Err(Error::Code(0xCB)) if matches!(meaning(sensor), Meaning::Supply(..)) => {
                    Ok(Power::ZERO)
                }
                Ok(None) => Err(Fault::failing(format!(
                    "SDR record {} (\"{}\") has no reading",
                    sensor.record_id, sensor.name
                ))),
                Err(error @ (Error::Code(_) | Error::Length(_) | Error::Nonsense(_) | Error::Unanswered)) => {
                    Err(Fault::from(error)
                        .with_kind(FaultKind::Failing)
                        .about(format!("SDR record {}", sensor.record_id)))
                }
                Err(error) => return Err(error.into()),
            });
        }
        let samples = self.sums.iter().map(|(part, indices)| {
            let sum: Result<Power, Fault> = indices.iter().map(|&index| powers[index].clone()).sum();
            Ok(match part.name() {
                None => Sample::counted("node", Part::Whole, Ok(Value::watts(not_zero(sum?)?))),
                Some(label) => Sample::detail(label, part.clone(), sum.map(Value::watts)),
            })
        });
        samples.collect()
    }
}
