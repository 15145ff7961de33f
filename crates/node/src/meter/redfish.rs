//! The BMC's Redfish service.

use super::{Hardware, Meter, Opened};
use crate::energy::{Fault, Reading};
use crate::redfish::{Error, Service};

pub fn open(hardware: &Hardware) -> Opened {
    let Some(url) = &hardware.settings.redfish.url else {
        return Err(Fault::unsupported("EnergyRedfishURL is not set"));
    };
    let mut service = Service::new(url, &hardware.settings, hardware.root.clone(), hardware.redfish.clone())?;
    service.find()?;
    Ok(Box::new(service))
}

impl Meter for Service {
    fn read(&mut self) -> Result<Reading, Fault> {
        let figure = Service::read(self)?;
        Ok(Reading { window: figure.window, ..Reading::whole_node(figure.value) })
    }
}

/// The site has named this BMC, so whatever keeps it from being read is a failure and never an absence.
impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        let cause = error.to_string();
        if error.is_denied() { Self::denied(cause) } else { Self::failing(cause) }.with_remedy(error.remedy())
    }
}
