//! A brief measurement of the processors and GPUs, against which a guess at the node's power is checked.

use std::time::Duration;

use super::{GPU_FAMILIES, Hardware, Meter, rapl};
use crate::energy::{Fault, Power, Value};
use crate::os;

/// Long enough for any kernel counter to move.
const SPAN: Duration = Duration::from_millis(200);

/// Whether `node` can include `part`. The margin is there because RAPL can read too high.
pub fn can_include(node: Power, part: Power) -> bool {
    node >= part.scaled(4, 5)
}

/// What RAPL shows. A node's meter that leaves out the GPUs is still of use, so only this can rule one out.
pub fn processors(hardware: &Hardware) -> Option<Power> {
    measure(rapl::open(hardware).into_iter().collect())
}

/// What the kernel's GPU meters show. NVML is too slow to start for this.
pub fn gpus(hardware: &Hardware) -> Option<Power> {
    let families = GPU_FAMILIES.iter().filter(|family| family.name != "nvidia");
    let gpus = families.filter_map(|family| (family.find)(hardware).ok()).flatten();
    measure(gpus.map(|(_, meter)| meter).collect())
}

/// It is a failure and not an absence, so that it is soon tried again: a BMC's watts lag behind a load
/// that has just begun.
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
    std::thread::sleep(SPAN);
    let (after, span) = (read(), os::now().since(began));
    let powers = after.iter().filter_map(|after| {
        match (&before.iter().find(|before| before.key == after.key)?.value, &after.value) {
            (Ok(Value::Counter(first)), Ok(Value::Counter(last))) if last.energy >= first.energy => {
                Some((last.energy - first.energy).per(span))
            }
            (_, Ok(Value::Watts(power, _))) => Some(*power),
            _ => None,
        }
    });
    Some(powers.sum()).filter(|&power| power > Power::ZERO)
}
