//! HPE Cray's power management counters.

use sjoule_energy::{Coverage, Energy, Fault, Part, Reading, Sample, Value};

use super::{Hardware, Meter, Opened};
use crate::sysfs::{self, Attribute};

struct Cray {
    node: Attribute,
    details: Vec<(String, Part, Attribute)>,
}

pub fn open(hardware: &Hardware) -> Opened {
    let folder = hardware.root.join("sys/cray/pm_counters");
    let node = Attribute::open(folder.join("energy"))?;
    let details = sysfs::names(&folder).into_iter().filter_map(|file| {
        let part = match file.strip_suffix("_energy")? {
            "cpu" => Part::Cpu,
            "memory" => Part::Memory,
            accelerator if accelerator.starts_with("accel") => Part::Gpu(accelerator.into()),
            _ => return None,
        };
        let counter = Attribute::new(folder.join(&file));
        Some((file, part, counter))
    });
    Ok(Box::new(Cray { node, details: details.collect() }))
}

fn joules(counter: &mut Attribute) -> Result<Value, Fault> {
    counter.number().map(|joules| Value::counter(Energy::from_whole(joules)))
}

impl Meter for Cray {
    /// `freshness` and `startup` are not needed: the ledger notices a counter that stands still or restarts.
    fn read(&mut self) -> Result<Reading, Fault> {
        let mut samples = vec![Sample::counted("node", Part::Whole, joules(&mut self.node))];
        samples.extend(
            self.details
                .iter_mut()
                .map(|(key, part, counter)| Sample::detail(&*key, part.clone(), joules(counter))),
        );
        Ok(Reading::new(Coverage::WholeNode, samples))
    }
}
