//! The NVML calls behind a GPU's meter. They run in the child.

use nvml_wrapper::{Device, Nvml};

use super::processes::{self, is_unsupported};
use super::protocol::{Failure, Figure, Measurement, Options};

/// A counter that has worked and then says "unsupported" gets this many tries before power takes over.
/// NVML says so when it is polled too fast.
const COUNTER_TRIES: u8 = 2;

/// GPUs that share a module with a Grace processor. A GH200's energy counter covers the whole module, and
/// the others' may. Their power is that of the GPU alone.
const MODULES: [&str; 3] = ["GH200", "GB200", "GB300"];

/// What is remembered of one GPU between measurements.
#[derive(Default)]
pub struct Gpu {
    uuid: String,
    minor: Option<u32>,
    is_module: bool,
    counter_tries_left: u8,
}

impl Gpu {
    /// The UUID is read each time, because an index can come to mean another GPU. Looking a GPU up by its UUID
    /// would touch the others.
    pub fn measure(&mut self, library: &Nvml, index: u32, options: Options) -> Result<Measurement, Failure> {
        let device = library.device_by_index(index)?;
        let uuid = device.uuid()?;
        if uuid != self.uuid {
            let name = match device.name() {
                Err(error) if is_unsupported(&error) => String::new(),
                name => name?,
            };
            let is_module = options.on_modules || MODULES.iter().any(|model| name.contains(model));
            *self = Self { uuid: uuid.clone(), is_module, ..Self::default() };
        }
        let figure = self.figure(&device)?;
        self.minor = self.minor.or_else(|| device.minor_number().ok());
        let busy_percent = device.utilization_rates().ok().map(|rates| rates.gpu);
        let limit_milliwatts = device.enforced_power_limit().ok();
        let pids = if options.list_processes { processes::on(&device) } else { Ok(Vec::new()) };
        let pids = pids.map_err(Failure::from);
        Ok(Measurement { uuid, minor: self.minor, figure, busy_percent, limit_milliwatts, pids })
    }

    fn figure(&mut self, device: &Device) -> Result<Figure, Failure> {
        match (!self.is_module).then(|| device.total_energy_consumption()) {
            Some(Ok(millijoules @ 1..)) => {
                self.counter_tries_left = COUNTER_TRIES;
                return Ok(Figure::Millijoules(millijoules));
            }
            Some(Err(error)) if !is_unsupported(&error) => return Err(error.into()),
            _ if self.counter_tries_left > 0 => {
                self.counter_tries_left -= 1;
                return Err(Failure::new("NVML gave no energy this time", None));
            }
            _ => {}
        }
        match device.power_usage() {
            Ok(0) => Err(Failure::new("NVML reads 0 W, so it measures nothing", None)),
            Ok(milliwatts) => Ok(Figure::Milliwatts(milliwatts)),
            Err(error) if is_unsupported(&error) => Ok(Figure::Unsupported),
            Err(error) => Err(error.into()),
        }
    }
}
