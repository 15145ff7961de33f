//! Power sensors of the BMC's sensor data repository: those that the site names, or those that are found.

mod choice;
mod names;
mod sums;

use std::sync::Arc;

use sjoule_energy::{Coverage, Fault, Power, Reading};
pub use sums::Sensors;

use super::{Hardware, Meter, Opened, parts};
use crate::config::{NodeSensors, PowerSensors};
use crate::ipmi::sdr::{FULL_SENSOR, Sensor};
use crate::ipmi::{Bmc, Error};

/// More power sensors than any node has.
const MOST_SENSORS: usize = 128;

struct Sdr {
    bmc: Arc<Bmc>,
    sensors: Sensors,
}

pub fn open(hardware: &Hardware) -> Opened {
    let bmc = hardware.working_bmc(&[])?;
    let sensors = match &hardware.settings.sensors {
        Some(PowerSensors { node: NodeSensors::Records(node), labels }) => {
            Sensors::look_up(&bmc, node, labels)?
        }
        _ => Sensors::of_node(find(hardware, &bmc)?),
    };
    Ok(Box::new(Sdr { bmc, sensors }))
}

/// The sensors that add up to the node.
fn find(hardware: &Hardware, bmc: &Bmc) -> Result<Vec<Sensor>, Fault> {
    let records = hardware.sdr_cache.records(bmc, FULL_SENSOR)?;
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
    let read = || match bmc.ask_with_retries(&sensor.request(), |reply| sensor.decode_reading(reply)) {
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
