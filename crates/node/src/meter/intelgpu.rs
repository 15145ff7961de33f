//! Intel's discrete GPUs. Those within a processor are a part of its RAPL package.

use std::sync::Arc;

use sjoule_energy::{Attribution, Coverage, Fault, GpuDevice, Part, Reading, Sample, Value};

use super::{Gpus, Hardware, Meter};
use crate::gpu::intel::{self, Counter};
use crate::gpu::{Card, LimitFile, ProcessList};

struct IntelGpu {
    card: Card,
    device: Option<GpuDevice>,
    counter: Counter,
    limit: Option<LimitFile>,
    processes: Option<Arc<ProcessList>>,
}

pub fn find(hardware: &Hardware) -> Result<Gpus, Fault> {
    let shares = hardware.settings.attribution == Attribution::Share;
    let processes = shares.then(|| Arc::new(intel::processes(&hardware.root)));
    let gpus = intel::cards(&hardware.root).into_iter().filter_map(|card| {
        let (name, counter) = (card.name.clone(), Counter::of(&card)?);
        let limit = LimitFile::of_intel(&card);
        let gpu = IntelGpu { card, device: None, counter, limit, processes: processes.clone() };
        Some((name, Box::new(gpu) as Box<dyn Meter>))
    });
    Some(gpus.collect::<Gpus>())
        .filter(|gpus| !gpus.is_empty())
        .ok_or_else(|| Fault::absent("hwmon has no Intel GPU with an energy counter"))
}

impl Meter for IntelGpu {
    fn read(&mut self) -> Result<Reading, Fault> {
        let value = Value::counter(self.counter.read()?);
        self.device = self.device.or_else(|| self.card.render_node());
        let sample = Sample::counted(&self.card.key, Part::Gpu(self.card.name.clone()), Ok(value));
        Ok(Reading {
            limit: self.limit.as_mut().and_then(|file| file.read().ok()),
            pids: self.processes.as_ref().map(|list| list.on(self.device)).unwrap_or_default(),
            ..Reading::new(Coverage::Gpu(self.device), vec![sample])
        })
    }
}
