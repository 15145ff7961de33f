//! The BMC's Redfish service.

use sjoule_energy::{Fault, Reading};

use super::{Hardware, Meter, Opened};
use crate::redfish::Service;

pub fn open(hardware: &Hardware) -> Opened {
    let Some(url) = &hardware.settings.redfish.url else {
        return Err(Fault::unsupported("EnergyRedfishURL is not set"));
    };
    Ok(Box::new(Service::open(url, &hardware.settings, &hardware.root, &hardware.redfish)?))
}

impl Meter for Service {
    fn read(&mut self) -> Result<Reading, Fault> {
        let figure = Service::read(self)?;
        Ok(Reading { window: figure.window, ..Reading::whole_node(figure.value) })
    }
}
