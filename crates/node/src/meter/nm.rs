//! Intel Node Manager.

use std::sync::Arc;

use sjoule_energy::{Fault, Part, Power, Reading, Sample, Value};

use super::{Hardware, Meter, Opened, not_zero, parts};
use crate::ipmi::nm::{self, Domain};
use crate::ipmi::{Bmc, Error, Target, sdr};

struct NodeManager {
    bmc: Arc<Bmc>,
    target: Target,
    details: Vec<(Domain, Part)>,
}

pub fn open(hardware: &Hardware) -> Opened {
    let bmc = hardware.working_bmc(&[])?;
    let (target, platform) = find(hardware)?;
    let (mut details, mut inside) = (Vec::new(), Power::ZERO);
    for (domain, part) in [(Domain::Cpu, Part::Cpu), (Domain::Memory, Part::Memory)] {
        if let Ok(power) = probe(&bmc, target, domain) {
            details.push((domain, part));
            inside += power;
        }
    }
    // Where it cannot read the power supplies, Node Manager gives a figure that is far too small.
    if !hardware.settings.names_meters() {
        let processors = inside.max(parts::processors(hardware).unwrap_or_default());
        if !parts::can_include(platform, processors) {
            let remedy = "if this lasts, leave nm out of EnergySource";
            return Err(parts::too_low("Node Manager's platform", platform, processors).with_remedy(remedy));
        }
    }
    Ok(Box::new(NodeManager { bmc, target, details }))
}

/// Where Node Manager is, and what it says that the platform uses.
fn find(Hardware { bmc, sdr_cache, .. }: &Hardware) -> Result<(Target, Power), Fault> {
    let announced = std::iter::once_with(|| {
        let records = sdr_cache.records(bmc, sdr::OEM).ok()?;
        records.iter().find_map(|record| nm::decode_discovery(record))
    });
    let unusual = announced.flatten().filter(|target| !nm::USUAL_TARGETS.contains(target));
    for target in nm::USUAL_TARGETS.into_iter().chain(unusual) {
        match probe(bmc, target, Domain::Platform) {
            Ok(power) => return Ok((target, power)),
            Err(error @ (Error::Code(0xC0) | Error::Length(_) | Error::Nonsense(_))) => {
                return Err(error.into());
            }
            // A request that is bridged to where no controller is fails in many ways.
            Err(_) => {}
        }
    }
    Err(Fault::unsupported("no Intel Node Manager answers behind the BMC"))
}

fn probe(bmc: &Bmc, target: Target, domain: Domain) -> Result<Power, Error> {
    bmc.probe(&nm::statistics_request(target, domain), |reply| match nm::decode_power(reply)? {
        Power::ZERO => Err(Error::Nonsense("0 W")),
        power => Ok(power),
    })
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
