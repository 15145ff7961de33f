//! Dell iDRAC.

use std::sync::Arc;

use sjoule_energy::{Fault, Reading, Value};

use super::{Hardware, Meter, Opened, not_zero};
use crate::ipmi::{Bmc, dell};

/// The watt-hours are read once in this many readings, and with the first reading after a failure.
const ODOMETER_EVERY: u32 = 30;

struct Dell {
    bmc: Arc<Bmc>,
    /// Good readings in a row.
    streak: u32,
}

pub fn open(hardware: &Hardware) -> Opened {
    let bmc = hardware.working_bmc(dell::MAKERS)?;
    bmc.probe(&dell::power_request(), dell::decode_power)?;
    Ok(Box::new(Dell { bmc, streak: 0 }))
}

impl Meter for Dell {
    fn read(&mut self) -> Result<Reading, Fault> {
        let streak = std::mem::take(&mut self.streak);
        let power = not_zero(dell::decode_power(&self.bmc.ask(&dell::power_request())?)?)?;
        self.streak = (streak + 1) % ODOMETER_EVERY;
        let odometer =
            (streak == 0).then(|| dell::decode_odometer(&self.bmc.ask(&dell::odometer_request()).ok()?).ok());
        Ok(Reading::whole_node(Value::Watts(power, odometer.flatten())))
    }
}
