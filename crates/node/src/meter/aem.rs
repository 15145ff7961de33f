//! IBM and Lenovo Active Energy Manager.

use std::sync::Arc;

use sjoule_energy::{Fault, Reading, Value};

use super::{Hardware, Meter, Opened};
use crate::ipmi::{Bmc, Error, aem};

struct Aem {
    bmc: Arc<Bmc>,
    id: [u8; 3],
    handle: u8,
    register: u8,
}

pub fn open(hardware: &Hardware) -> Opened {
    let bmc = hardware.working_bmc(&[])?;
    let mut reason = Fault::unsupported("the BMC has no Active Energy Manager");
    for id in aem::IDS {
        let find = |reply: &[u8]| aem::decode_find(id, reply)?.ok_or(Error::Nonsense("no instance"));
        let handle = match bmc.probe(&aem::find_request(id), find) {
            Ok(handle) => handle,
            Err(Error::Ignored) => break,
            Err(error) if error.is_reply() => continue,
            Err(error) => return Err(error.into()),
        };
        for register in aem::REGISTERS {
            match bmc.probe(&aem::read_request(id, handle, register), |reply| aem::decode_energy(id, reply)) {
                Ok(_) => return Ok(Box::new(Aem { bmc, id, handle, register })),
                Err(error) if error.is_reply() => reason = error.into(),
                Err(error) => return Err(error.into()),
            }
        }
    }
    Err(reason)
}

impl Meter for Aem {
    fn read(&mut self) -> Result<Reading, Fault> {
        let reply = self.bmc.ask(&aem::read_request(self.id, self.handle, self.register))?;
        Ok(Reading::whole_node(Value::counter(aem::decode_energy(self.id, &reply)?)))
    }
}
