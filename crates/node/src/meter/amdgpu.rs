//! AMD GPUs. Each die of an MI250 is a GPU to Slurm, so each gets a meter with half of the card's figure.

use std::sync::Arc;

use sjoule_energy::{Attribution, Coverage, Fault, GpuDevice, Part, Power, Reading, Sample, Value};

use super::{Gpus, Hardware, Meter};
use crate::gpu::amd::{self, Sensor, kfd};
use crate::gpu::{Card, LimitFile, ProcessList};

struct AmdGpu {
    card: Card,
    device: Option<GpuDevice>,
    /// One for each die of its board. Only one of them has the board's figure.
    sensors: Vec<Sensor>,
    /// Which of those dies it is.
    die: usize,
    limit: Option<LimitFile>,
    processes: Option<Arc<ProcessList>>,
}

pub fn find(hardware: &Hardware) -> Result<Gpus, Fault> {
    let shares = hardware.settings.attribution == Attribution::Share;
    let processes = shares.then(|| Arc::new(kfd::processes(&hardware.root)));
    let mut gpus = Gpus::new();
    for dies in amd::boards(&hardware.root) {
        for (die, card) in dies.iter().enumerate() {
            let sensors = dies.iter().cloned().map(Sensor::new).collect();
            let (limit, processes) = (LimitFile::of_amd(&dies), processes.clone());
            let gpu = AmdGpu { card: card.clone(), device: None, sensors, die, limit, processes };
            gpus.push((card.name.clone(), Box::new(gpu)));
        }
    }
    if gpus.is_empty() {
        return Err(Fault::absent("hwmon has no AMD GPU with a meter of its own"));
    }
    Ok(gpus)
}

impl AmdGpu {
    /// The figure of the die that reports for the board. The other gives 0 W, or says that it has none.
    fn board_value(&mut self) -> Result<Value, Fault> {
        let nothing = Value::watts(Power::ZERO);
        let mut answers = Vec::new();
        for sensor in &mut self.sensors {
            match sensor.read() {
                Ok(value) if value != nothing => return Ok(value),
                answer => answers.push(answer),
            }
        }
        // The 0 W of one die must not hide that the other is broken.
        let is_broken =
            |answer: &&Result<Value, Fault>| answer.as_ref().is_err_and(|fault| !fault.is_absence());
        answers.iter().find(is_broken).or(answers.first()).cloned().unwrap_or(Ok(nothing))
    }
}

impl Meter for AmdGpu {
    fn read(&mut self) -> Result<Reading, Fault> {
        let dies = self.sensors.len() as i64;
        let value = match self.board_value()? {
            Value::Counter(counter) => Value::counter(counter.energy.scaled(1, dies)),
            Value::Watts(power, _) => Value::watts(power.scaled(1, dies)),
        };
        self.device = self.device.or_else(|| self.card.render_node());
        let sample = Sample::counted(&self.card.key, Part::Gpu(self.card.name.clone()), Ok(value));
        let is_awake = !self.sensors.iter_mut().any(Sensor::is_asleep);
        Ok(Reading {
            limit: self.limit.as_mut().filter(|_| is_awake).and_then(|file| file.read().ok()),
            busy: self.sensors[self.die].busy(),
            pids: self.processes.as_ref().map(|list| list.on(self.device)).unwrap_or_default(),
            warning: self.sensors.iter_mut().find_map(Sensor::take_warning),
            ..Reading::new(Coverage::Gpu(self.device), vec![sample])
        })
    }
}
