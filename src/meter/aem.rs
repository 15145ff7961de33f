//! IBM and Lenovo Active Energy Manager.

use std::sync::Arc;

use super::{Hardware, Meter, Opened};
use crate::energy::{Energy, Fault, Reading, Value};
use crate::ipmi::{Bmc, Error, aem};

struct Aem {
    bmc: Arc<Bmc>,
    id: [u8; 3],
    handle: u8,
    register: u8,
}

pub fn open(hardware: &Hardware) -> Opened {
    let bmc = hardware.greet_bmc(&[])?;
    let mut reason = Fault::unsupported("the BMC has no Active Energy Manager");
    for id in aem::IDS {
        let handle = match bmc.insist(&aem::find_request(id)).and_then(|reply| aem::decode_find(id, &reply)) {
            Ok(Some(handle)) => handle,
            Err(error) if !error.is_refusal() => return Err(error.into()),
            _ => continue,
        };
        for register in aem::REGISTERS {
            let meter = Aem { bmc: bmc.clone(), id, handle, register };
            match meter.energy() {
                Ok(_) => return Ok(Box::new(meter)),
                Err(error) if error.is_refusal() || matches!(error, Error::Nonsense(_)) => {
                    reason = error.into()
                }
                Err(error) => return Err(error.into()),
            }
        }
    }
    Err(reason)
}

impl Aem {
    fn energy(&self) -> Result<Energy, Error> {
        aem::decode_energy(self.id, &self.bmc.ask(&aem::read_request(self.id, self.handle, self.register))?)
    }
}

impl Meter for Aem {
    fn read(&mut self) -> Result<Reading, Fault> {
        Ok(Reading::whole_node(Value::counter(self.energy()?)))
    }
}
