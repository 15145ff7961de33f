//! AMD GPUs, through the hwmon files of the amdgpu driver.

use std::path::Path;

use super::sysfs::{self, Attribute};
use super::{Gpus, Hardware, Meter};
use crate::energy::{Coverage, Energy, Fault, GpuDevice, Part, Power, Reading, Sample, Value};

/// The PCI device id of the MI300A, an APU.
const MI300A: &str = "0x74a0";

struct AmdGpu {
    name: String,
    /// Its PCI address.
    id: String,
    device: Option<GpuDevice>,
    is_counter: bool,
    file: Attribute,
}

pub fn find(hardware: &Hardware) -> Result<Gpus, Fault> {
    let chips = sysfs::hwmon_chips(&hardware.root, "amdgpu")
        .into_iter()
        .enumerate()
        .filter(|(_, chip)| !is_apu(chip));
    let gpus = chips.filter_map(|(index, chip)| {
        let file = ["energy1_input", "power1_average", "power1_input"].into_iter().find(|file| {
            chip.join(file).exists()
                && (*file != "energy1_input" || Attribute::new(chip.join(file)).number().is_ok())
        })?;
        let (name, card) = (format!("amdgpu{index}"), chip.join("device"));
        let address = || {
            Some(card.canonicalize().ok()?.file_name()?.to_str()?.to_owned())
                .filter(|name| name.contains(':'))
        };
        let render = sysfs::names(&card.join("drm"))
            .iter()
            .find_map(|node| node.strip_prefix("renderD")?.parse().ok());
        let meter = AmdGpu {
            id: address().unwrap_or_else(|| name.clone()),
            name: name.clone(),
            device: render.map(GpuDevice),
            is_counter: file == "energy1_input",
            file: Attribute::new(chip.join(file)),
        };
        Some((name, Box::new(meter) as Box<dyn Meter>))
    });
    Some(gpus.collect::<Gpus>())
        .filter(|gpus| !gpus.is_empty())
        .ok_or_else(|| Fault::absent("hwmon has no AMD GPU with a meter of its own"))
}

/// An APU's figure covers its processor, which RAPL counts already. Only an APU has a northbridge rail.
fn is_apu(chip: &Path) -> bool {
    sysfs::text(chip.join("in1_label")).as_deref() == Some("vddnb")
        || sysfs::text(chip.join("device/device")).as_deref() == Some(MI300A)
}

impl Meter for AmdGpu {
    /// 0 W is a true reading here: the first die of an MI250 reports for both.
    fn read(&mut self) -> Result<Reading, Fault> {
        let micro = self.file.number()?;
        let value = if self.is_counter {
            Value::counter(Energy::from_micro(micro))
        } else {
            Value::watts(Power::from_micro(micro))
        };
        Ok(Reading::new(
            Coverage::Gpu(self.device),
            vec![Sample::counted(&self.id, Part::Gpu(self.name.clone()), Ok(value))],
        ))
    }
}
