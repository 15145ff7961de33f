//! Reads sums of sensors: the node's, and one for each label of `EnergyIPMIPowerSensors`.

use sjoule_energy::{Fault, FaultKind, Part, Power, Sample, Value};

use super::names::{Meaning, meaning};
use crate::ipmi::repository::Repository;
use crate::ipmi::sdr::{FULL_SENSOR, Sensor};
use crate::ipmi::{Bmc, Error};
use crate::meter::not_zero;

const LIST_THEM: &str = "`ipmi-sensors` lists the record ids for EnergyIPMIPowerSensors";

/// Sums of sensors. One that is in several sums is read once.
#[derive(Default)]
pub struct Sensors {
    sensors: Vec<Sensor>,
    /// For each sum: the part that it measures, and its indices into `sensors`.
    sums: Vec<(Part, Vec<usize>)>,
    /// Why a label is left out.
    pub skipped: Option<String>,
}

impl Sensors {
    /// One sum, for the whole node.
    pub fn of_node(sensors: Vec<Sensor>) -> Self {
        Self { sums: vec![(Part::Whole, (0..sensors.len()).collect())], sensors, skipped: None }
    }

    /// A bad id in `node` is a fault, because the rest of the sum would bill too little. A label with a bad id is
    /// left out.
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
