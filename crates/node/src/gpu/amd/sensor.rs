//! The energy or power of one AMD GPU.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;
use parking_lot::Mutex;
use sjoule_energy::{Energy, Fault, Fraction, Power, Value};

use super::counter_check::{CounterCheck, Doubt, Trust};
use super::{MI100, metrics};
use crate::gpu::Card;
use crate::os;
use crate::sysfs::{Attribute, OptionalAttribute};

/// A new counter is tested for this long, so that a good one is used from the first reading.
const FIRST_TRIAL: Duration = Duration::from_millis(30);

/// A mean, then the present value. Either may be missing, or exist and fail.
const POWER_FILES: [&str; 2] = ["power1_average", "power1_input"];
/// Only some of AMD's own releases of the driver have it.
const ENERGY_FILE: &str = "energy1_input";

/// By each GPU's folder. They are static because a GPU's meter is dropped between jobs.
static CHECKS: Mutex<BTreeMap<PathBuf, Arc<Mutex<CounterCheck>>>> = Mutex::new(BTreeMap::new());

pub struct Sensor {
    card: Card,
    power: [OptionalAttribute; 2],
    energy: OptionalAttribute,
    metrics: Option<OptionalAttribute>,
    runtime_status: Attribute,
    busy_percent: OptionalAttribute,
    check: Arc<Mutex<CounterCheck>>,
    /// Why the counter is no longer used. `take_warning` clears it.
    doubt: Option<Doubt>,
}

impl Sensor {
    pub fn new(card: Card) -> Self {
        let is_reliable = card.model().is_none_or(|model| !MI100.contains(&model));
        Self {
            power: POWER_FILES.map(|file| OptionalAttribute::new(card.chip_file(file))),
            energy: OptionalAttribute::new(card.chip_file(ENERGY_FILE)),
            metrics: is_reliable.then(|| OptionalAttribute::new(card.device.join("gpu_metrics"))),
            runtime_status: Attribute::new(card.device.join("power/runtime_status")),
            busy_percent: OptionalAttribute::new(card.device.join("gpu_busy_percent")),
            check: CHECKS.lock().entry(card.device.clone()).or_default().clone(),
            doubt: None,
            card,
        }
    }

    /// Whether `card` has a file to read. This touches no GPU.
    pub fn exists_on(card: &Card) -> bool {
        POWER_FILES.iter().chain([&ENERGY_FILE]).any(|file| card.chip_file(file).exists())
    }

    /// The counter where it can be believed, and otherwise the watts. A GPU that sleeps draws 0 W.
    pub fn read(&mut self) -> Result<Value, Fault> {
        // The lock also keeps the two meters of an MI250 from reporting their figures out of order.
        let check = self.check.clone();
        let mut check = check.lock();
        let Some(watts) = self.watts().transpose() else {
            check.interrupt();
            return Ok(Value::watts(Power::ZERO));
        };
        let watts = match watts {
            Ok(watts) => watts,
            Err(fault) => return self.hwmon_counter().map(Value::counter).ok_or(fault),
        };
        let is_new = check.is_new();
        let mut counter = self.observe(&mut check, watts);
        if is_new && counter.is_some() {
            std::thread::sleep(FIRST_TRIAL);
            counter = self.observe(&mut check, watts);
        }
        Ok(counter.filter(|_| check.trust() == Trust::Trusted).map_or(Value::watts(watts), Value::counter))
    }

    /// For the log, once after the counter has been given up.
    pub fn take_warning(&mut self) -> Option<String> {
        self.doubt.take().map(|doubt| format!("its energy counter {doubt}, so its watts are used"))
    }

    /// `None` while the GPU sleeps. Older kernels would wake it for the read, and newer ones refuse.
    pub fn watts(&mut self) -> Result<Option<Power>, Fault> {
        if self.is_asleep() {
            return Ok(None);
        }
        let (mut is_zero, mut faults) = (false, Vec::new());
        for file in self.power.iter_mut().filter_map(OptionalAttribute::get) {
            match file.number() {
                Ok(0) => is_zero = true,
                Ok(micro) => return Ok(Some(Power::from_micro(micro))),
                Err(fault) => match file.last_error() {
                    // A GPU that is awake gives the same errors while it is being reset.
                    Some(Errno::EPERM | Errno::EBUSY)
                        if is_suspended(&mut self.runtime_status) != Some(false) =>
                    {
                        return Ok(None);
                    }
                    Some(Errno::ENOENT | Errno::EOPNOTSUPP | Errno::ENODATA) => {}
                    _ => faults.push(fault),
                },
            }
        }
        if is_zero {
            return Ok(Some(Power::ZERO));
        }
        // The files may be missing only for a reload of the driver, so look for all of them again.
        let has_moved = self.card.find_chip_again();
        *self = Self { doubt: self.doubt, ..Self::new(self.card.clone()) };
        if has_moved {
            return self.watts();
        }
        Err(faults.into_iter().next().unwrap_or_else(|| Fault::absent("amdgpu gives no power for this GPU")))
    }

    /// The counter as it is, whether or not it can be believed.
    pub fn counter(&mut self) -> Option<Energy> {
        // The counter is near the start of every layout.
        let mut table = [0; 512];
        let in_table =
            self.metrics.as_mut().and_then(|file| metrics::energy(file.get()?.bytes(&mut table).ok()?));
        in_table.or_else(|| self.hwmon_counter())
    }

    /// The part of the time in which the GPU computes. One that sleeps is not woken to ask.
    pub fn busy(&mut self) -> Option<Fraction> {
        if self.is_asleep() {
            return Some(Fraction::default());
        }
        Some(Fraction::new(self.busy_percent.get()?.number().ok()?, 100))
    }

    pub fn is_asleep(&mut self) -> bool {
        is_suspended(&mut self.runtime_status) == Some(true)
    }

    fn hwmon_counter(&mut self) -> Option<Energy> {
        self.energy.get()?.number().ok().filter(|&micro| micro > 0).map(Energy::from_micro)
    }

    fn observe(&mut self, check: &mut CounterCheck, watts: Power) -> Option<Energy> {
        let counter = self.counter()?;
        self.doubt = check.observe(os::now(), counter, watts).or(self.doubt);
        Some(counter)
    }
}

/// Whether the kernel has put the GPU to sleep, because nothing uses it. `None` if it does not say.
fn is_suspended(runtime_status: &mut Attribute) -> Option<bool> {
    Some(matches!(runtime_status.bytes(&mut [0; 16]).ok()?.trim_ascii(), b"suspended" | b"suspending"))
}
