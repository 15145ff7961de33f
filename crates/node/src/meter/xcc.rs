//! Lenovo XClarity Controller.

use std::sync::Arc;

use sjoule_energy::{Coverage, Fault, Part, Power, Reading, Sample, Value};

use super::{Hardware, Meter, Opened, not_zero};
use crate::ipmi::{Bmc, Error, xcc};

/// A node that gives watts is asked for its GPU tray again after this many readings. The tray may have been
/// switched off, or the BMC still starting.
const TRAY_EVERY: u32 = 60;

struct Xcc {
    bmc: Arc<Bmc>,
    /// Whether it is an SD650-N, whose GPUs only the tray's reading covers.
    gpu_tray: bool,
    /// The readings of watts since the tray was last asked for.
    readings: u32,
}

pub fn open(hardware: &Hardware) -> Opened {
    let bmc = hardware.working_bmc(xcc::MAKERS)?;
    let gpu_tray = !hardware.known_counter && has_gpu_tray(&bmc)?;
    if !hardware.known_counter && !gpu_tray {
        bmc.probe(&xcc::energy_request(), xcc::decode_energy)?;
    }
    Ok(Box::new(Xcc { bmc, gpu_tray, readings: 0 }))
}

fn has_gpu_tray(bmc: &Bmc) -> Result<bool, Error> {
    let with_gpus = |reply: &[u8]| match xcc::decode_tray(reply)?.gpus {
        Power::ZERO => Err(Error::Nonsense("no GPUs")),
        _ => Ok(true),
    };
    // Going on without an answer could leave the GPUs out.
    bmc.probe(&xcc::tray_request(), with_gpus)
        .or_else(|error| if error.is_reply() { Ok(false) } else { Err(error) })
}

impl Meter for Xcc {
    fn read(&mut self) -> Result<Reading, Fault> {
        if self.readings == TRAY_EVERY {
            self.readings = 0;
            let tray = self.bmc.ask(&xcc::tray_request()).and_then(|reply| xcc::decode_tray(&reply));
            self.gpu_tray = tray.is_ok_and(|tray| tray.gpus > Power::ZERO) && has_gpu_tray(&self.bmc)?;
        }
        if !self.gpu_tray {
            let value = xcc::decode_energy(&self.bmc.ask(&xcc::energy_request())?)?;
            if let Value::Watts(power, _) = value {
                not_zero(power)?;
                self.readings += 1;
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
