//! The NVML calls that read and write a GPU's power limit. They run in the child.

use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

use super::protocol::{Failure, Limit, LimitCall};

/// `None` if the GPU of this index is not the one that is meant.
pub fn call(library: &Nvml, index: u32, call: LimitCall) -> Result<Option<Limit>, Failure> {
    let mut device = library.device_by_index(index)?;
    if device.minor_number()? != call.minor {
        return Ok(None);
    }
    let explain = |error| match error {
        NvmlError::NotSupported => Failure::new("this GPU does not take a limit", None),
        NvmlError::InvalidArg => Failure::new("the GPU refuses this value", None),
        other => other.into(),
    };
    // The enforced limit can be lower than this one, so it must never be saved.
    let limit = device.power_management_limit().map_err(explain)?;
    let least = device.power_management_limit_constraints().map_err(explain)?.min_limit;
    let is_default = device.power_management_limit_default().is_ok_and(|default| default == limit);
    let write = call.write.filter(|&(from, _)| from == limit).map(|(_, to)| {
        device.set_power_management_limit(to)?;
        device.power_management_limit()
    });
    Ok(Some(Limit { limit, least, is_default, read_back: write.transpose().map_err(explain)? }))
}
