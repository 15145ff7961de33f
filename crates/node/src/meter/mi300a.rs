//! AMD's MI300A. Each socket has one figure for its CPU, its GPU and their memory, so it takes RAPL's place.

use sjoule_energy::{Coverage, Fault, Part, Reading, Sample, Value};

use super::{Hardware, Meter, Opened, not_zero};
use crate::gpu::amd::{self, Sensor};

struct Mi300a {
    /// With each one's PCI address.
    sockets: Vec<(String, Sensor)>,
}

pub fn open(hardware: &Hardware) -> Opened {
    let cards: Vec<_> = amd::cards(&hardware.root).into_iter().filter(amd::is_mi300a).collect();
    if cards.is_empty() {
        return Err(Fault::absent("amdgpu shows no MI300A"));
    }
    // Without one of the sockets, the total would look right but be too low.
    if let Some(card) = cards.iter().find(|card| !Sensor::exists_on(card)) {
        let cause = format!("amdgpu has not brought up the MI300A at {}", card.key);
        return Err(Fault::failing(cause).with_remedy("look for amdgpu in `dmesg`"));
    }
    let sockets = cards.into_iter().map(|card| (card.key.clone(), Sensor::new(card)));
    Ok(Box::new(Mi300a { sockets: sockets.collect() }))
}

impl Meter for Mi300a {
    fn read(&mut self) -> Result<Reading, Fault> {
        let samples = self.sockets.iter_mut().map(|(address, sensor)| {
            let value = sensor.read().and_then(|value| match value {
                Value::Watts(power, _) => not_zero(power).map(Value::watts),
                counter => Ok(counter),
            });
            Sample::counted(&*address, Part::Whole, value)
        });
        let reading = Reading::new(Coverage::Processors, samples.collect());
        Ok(Reading {
            warning: self.sockets.iter_mut().find_map(|(_, sensor)| sensor.take_warning()),
            ..reading
        })
    }
}
