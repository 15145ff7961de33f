//! DCMI's power reading.

use std::sync::Arc;

use sjoule_energy::{Fault, Power, Reading, Value};

use super::sdr::Sensors;
use super::{Hardware, Meter, Opened, not_zero};
use crate::config::NodeSensors;
use crate::ipmi::{Bmc, Error, dcmi};

const SWITCHED_OFF: &str = "DCMI power reading is switched off in the BMC, or not wired up";

struct Dcmi {
    bmc: Arc<Bmc>,
    /// The averaging period, in enhanced mode.
    period: Option<u8>,
    labels: Sensors,
}

pub fn open(hardware: &Hardware) -> Opened {
    let bmc = hardware.working_bmc(&[])?;
    let sensors = hardware.settings.sensors.as_ref();
    let mut period = None;
    if sensors.is_some_and(|sensors| sensors.node == NodeSensors::DcmiEnhanced) {
        period = match bmc.probe(&dcmi::periods_request(), dcmi::decode_shortest_period) {
            Err(error) if !error.is_reply() => return Err(error.into()),
            // Some BMCs have the mode and list no periods. Zero means "now".
            listed => listed.ok().flatten().or(Some(0)),
        };
    }
    let switched_on = |reply: &[u8]| match dcmi::decode_power(reply)? {
        (Power::ZERO, false) => Err(Error::Nonsense(SWITCHED_OFF)),
        _ => Ok(()),
    };
    bmc.probe(&dcmi::power_request(period), switched_on).map_err(|error| match error {
        Error::Nonsense(SWITCHED_OFF) => Fault::unsupported(SWITCHED_OFF),
        error => error.into(),
    })?;
    let labels = Sensors::look_up(&bmc, &[], sensors.map_or(&[], |sensors| &sensors.labels))?;
    Ok(Box::new(Dcmi { bmc, period, labels }))
}

impl Meter for Dcmi {
    fn read(&mut self) -> Result<Reading, Fault> {
        let (power, measuring) = dcmi::decode_power(&self.bmc.ask(&dcmi::power_request(self.period))?)?;
        let mut reading = Reading::whole_node(Value::watts(not_zero(power)?));
        reading.samples.extend(self.labels.read(&self.bmc)?);
        if !measuring {
            reading.warning =
                Some("the BMC calls its power measurement inactive, but gives watts; using them".into());
        }
        Ok(reading)
    }

    fn requests(&self) -> u32 {
        1 + self.labels.count()
    }
}
