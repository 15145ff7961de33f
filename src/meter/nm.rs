//! Intel Node Manager.

use std::sync::Arc;

use super::{Hardware, Meter, Opened, not_zero};
use crate::energy::{Fault, Part, Power, Reading, Sample, Value};
use crate::ipmi::nm::{self, Domain};
use crate::ipmi::sdr::{self, Repository};
use crate::ipmi::{Bmc, Error, Target};

struct NodeManager {
    bmc: Arc<Bmc>,
    target: Target,
    details: Vec<(Domain, Part)>,
}

pub fn open(hardware: &Hardware) -> Opened {
    let bmc = hardware.greet_bmc(&[])?;
    // A request bridged to where no controller is fails in many ways, so only an answer counts.
    let answers = |&target: &Target| {
        let reply = bmc.ask(&nm::statistics_request(target, Domain::Platform));
        matches!(reply, Ok(_) | Err(Error::Code(0xC0)))
    };
    let announced = || {
        let records = Repository::reserve(&bmc).and_then(|mut repository| repository.all(sdr::OEM)).ok()?;
        records.iter().find_map(|record| nm::decode_discovery(record)).filter(answers)
    };
    let target = nm::USUAL_TARGETS.into_iter().find(answers).or_else(announced);
    let target = target.ok_or_else(|| Fault::unsupported("no Intel Node Manager answers behind the BMC"))?;
    let mut meter = NodeManager { bmc, target, details: Vec::new() };
    let details = [(Domain::Cpu, Part::Cpu), (Domain::Memory, Part::Memory)].into_iter();
    meter.details = details.filter(|&(domain, _)| meter.power(domain).is_ok()).collect();
    Ok(Box::new(meter))
}

impl NodeManager {
    fn power(&self, domain: Domain) -> Result<Power, Fault> {
        not_zero(nm::decode_power(&self.bmc.ask(&nm::statistics_request(self.target, domain))?)?)
    }
}

impl Meter for NodeManager {
    fn read(&mut self) -> Result<Reading, Fault> {
        let mut reading = Reading::whole_node(Value::watts(self.power(Domain::Platform)?));
        for (domain, part) in &self.details {
            let value = self.power(*domain).map(Value::watts);
            reading.samples.push(Sample::detail(part.name().unwrap_or_default(), part.clone(), value));
        }
        Ok(reading)
    }

    fn requests(&self) -> u32 {
        1 + self.details.len() as u32
    }
}
