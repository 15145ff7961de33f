//! Lenovo XClarity Controller.

use std::sync::Arc;

use super::{Hardware, Meter, Opened, not_zero};
use crate::energy::{Coverage, Fault, Part, Power, Reading, Sample, Value};
use crate::ipmi::{Bmc, Error, xcc};

struct Xcc {
    bmc: Arc<Bmc>,
    /// Whether it is an SD650-N, whose GPUs only the tray's reading covers.
    gpu_tray: bool,
}

pub fn open(hardware: &Hardware) -> Opened {
    let bmc = hardware.greet_bmc(xcc::MAKERS)?;
    let gpu_tray = !hardware.known_counter
        && match bmc.insist(&xcc::tray_request()).and_then(|reply| xcc::decode_tray(&reply)) {
            Ok(tray) => tray.gpus > Power::ZERO,
            // Going on without an answer could leave the GPUs out for good.
            Err(error) if error.is_passing() || matches!(error, Error::Timeout(_) | Error::Driver(_)) => {
                return Err(error.into());
            }
            Err(_) => false,
        };
    Ok(Box::new(Xcc { bmc, gpu_tray }))
}

impl Meter for Xcc {
    fn read(&mut self) -> Result<Reading, Fault> {
        if !self.gpu_tray {
            let value = xcc::decode_energy(&self.bmc.ask(&xcc::energy_request())?)?;
            if let Value::Watts(power, _) = value {
                not_zero(power)?;
            }
            return Ok(Reading::whole_node(value));
        }
        let tray = xcc::decode_tray(&self.bmc.ask(&xcc::tray_request())?)?;
        let samples = vec![
            Sample::counted("node", Part::Whole, Ok(Value::watts(not_zero(tray.node)? + tray.gpus))),
            Sample::detail("gpus", Part::Gpu("gpus".into()), Ok(Value::watts(tray.gpus))),
        ];
        Ok(Reading::new(Coverage::WholeNode, samples))
    }
}
