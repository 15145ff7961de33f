//! Measures the processors and GPUs for a moment, to check a sensor that claims to be the whole node's.

use std::time::Duration;

use sjoule_energy::{Fault, Power, Sample, Value};

use super::{GPU_FAMILIES, Hardware, Meter, rapl};
use crate::os;

/// Long enough for any kernel counter to move.
const MEASURING_TIME: Duration = Duration::from_millis(200);

/// Whether `node` can include `part`. The margin is there because RAPL can read too high.
pub fn can_include(node: Power, part: Power) -> bool {
    node >= part.scaled(4, 5)
}

/// What RAPL shows. Only this can rule out a node's meter, because one that leaves out the GPUs is still useful.
pub fn processors(hardware: &Hardware) -> Option<Power> {
    measure(rapl::open(hardware).into_iter().collect())
}

/// What the kernel's GPU meters show. NVML is too slow to start for this.
pub fn gpus(hardware: &Hardware) -> Option<Power> {
    let families = GPU_FAMILIES.iter().filter(|family| family.is_quick_to_find);
    let gpus = families.filter_map(|family| (family.find)(hardware).ok()).flatten();
    measure(gpus.map(|(_, meter)| meter).collect())
}

/// A BMC's watts lag behind a load that has just begun. So this is a failure, which is retried soon, and not an absence.
pub fn too_low(what: &str, node: Power, processors: Power) -> Fault {
    let (node, processors) = (node.whole(), processors.whole());
    Fault::failing(format!("{what} reads {node} W, but the processors alone use {processors} W"))
}

fn measure(mut meters: Vec<Box<dyn Meter>>) -> Option<Power> {
    let mut read = || {
        let readings = meters.iter_mut().filter_map(|meter| meter.read().ok());
        readings.flat_map(|reading| reading.samples).filter(|sample| sample.counted).collect::<Vec<_>>()
    };
    let (began, before) = (os::now(), read());
    if before.is_empty() {
        return None;
    }
    std::thread::sleep(MEASURING_TIME);
    let (after, span) = (read(), os::now().since(began));
    let powers = after.iter().filter_map(|after| {
        power_between(before.iter().find(|before| before.key == after.key)?, after, span)
    });
    Some(powers.sum()).filter(|&power| power > Power::ZERO)
}

/// A channel's power, from two samples that are `time` apart. `None` if one has failed, or the counter has wrapped.
pub fn power_between(earlier: &Sample, later: &Sample, time: Duration) -> Option<Power> {
    match (&earlier.value, &later.value) {
        (_, Ok(Value::Watts(power, _))) => Some(*power),
        (Ok(Value::Counter(earlier)), Ok(Value::Counter(later))) if later.energy >= earlier.energy => {
            Some((later.energy - earlier.energy).per(time))
        }
        _ => None,
    }
}
