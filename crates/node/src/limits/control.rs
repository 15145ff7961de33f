//! Reads and writes the power limit of one GPU, of any maker.

use std::fs::File;
use std::sync::Arc;

use sjoule_energy::limits::{Answer, Seen, Write};
use sjoule_energy::{Fault, GpuDevice, Power};

use crate::gpu::LimitFile;
use crate::gpu::nvml::{self, Limit, LimitCall, Nvml};
use crate::meter::Hardware;
use crate::os;

/// From its first call until it is dropped, it keeps NVML open. Without persistence mode, a limit is lost otherwise.
pub struct Control {
    pub gpu: GpuDevice,
    nvml: Option<Arc<Nvml>>,
    /// NVML's index of the GPU, and the generation of the process that last answered.
    index: Option<u32>,
    generation: u64,
}

impl Control {
    pub fn new(gpu: GpuDevice) -> Self {
        Self { gpu, nvml: None, index: None, generation: 0 }
    }

    /// Asks the hardware. This may block for any time, so it is called only on a thread of its own.
    pub fn call(&mut self, hardware: &Hardware, write: Option<Write>) -> Result<Answer, String> {
        let call = if self.gpu.is_nvidia() { Self::call_nvml } else { Self::call_sysfs };
        os::catch_panic(|| call(self, hardware, write))?.map_err(|fault| fault.cause)
    }

    fn call_nvml(&mut self, hardware: &Hardware, write: Option<Write>) -> Result<Answer, Fault> {
        let milliwatts = |power: Power| u32::try_from(power.0 / 1000).unwrap_or(u32::MAX);
        let write = write.map(|Write { from, to }| (milliwatts(from), milliwatts(to)));
        let call = LimitCall { minor: self.gpu.0.into(), write };
        let nvml = self.nvml.get_or_insert_with(|| hardware.nvml.get()).clone();
        let index = self.index.take().map_or_else(|| self.find_index(&nvml, hardware), Ok)?;
        let answer = nvml.limit(index, call, hardware.settings.timeout);
        self.index = (!matches!(answer, Ok(None))).then_some(index);
        let Limit { limit, least, is_default, read_back } =
            answer?.ok_or_else(|| Fault::failing("the driver has renumbered its GPUs"))?;
        let is_new = std::mem::replace(&mut self.generation, nvml.generation()) != self.generation;
        let power = |milliwatts: u32| Power::from_milli(milliwatts.into());
        let (limit, least) = (power(limit), Some(power(least)));
        let seen = Seen { limit, least, can_be_lost: true, may_be_lost: is_new && is_default };
        Ok(Answer { seen, read_back: read_back.map(power) })
    }

    /// The index is often the minor number. That one is tried first, since any other GPU may be stuck.
    fn find_index(&self, nvml: &Nvml, hardware: &Hardware) -> Result<u32, Fault> {
        let minor = u32::from(self.gpu.0);
        let mut indices = Vec::from_iter(0..nvml.driver(nvml::START_TIMEOUT)?.gpus.min(nvml::MOST_GPUS));
        indices.sort_by_key(|&index| index != minor);
        let mut fault = Fault::absent("NVML has no GPU with this device file");
        for index in indices {
            match nvml.identify(index, hardware.settings.timeout) {
                Ok(gpu) if gpu.minor == Some(minor) => return Ok(index),
                Ok(_) => {}
                Err(error) => fault = error,
            }
        }
        Err(fault)
    }

    fn call_sysfs(&mut self, hardware: &Hardware, write: Option<Write>) -> Result<Answer, Fault> {
        let mut file = LimitFile::find(&hardware.root, self.gpu)
            .ok_or_else(|| Fault::absent("its driver offers no limit for this GPU alone"))?;
        // amdgpu refuses to read the limit of a GPU that sleeps, and opening its device wakes it.
        let _awake = File::open(hardware.root.join(format!("dev/dri/renderD{}", self.gpu.0)));
        let seen = Seen { limit: file.read()?, least: file.least(), ..Seen::default() };
        let write = write.filter(|write| write.from == seen.limit);
        let read_back = write.map(|write| file.write(write.to).and_then(|()| file.read())).transpose()?;
        Ok(Answer { seen, read_back })
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use sjoule_energy::limits::NO_LIMIT;
    use sjoule_energy::testing::watts;

    use super::*;
    use crate::gpu::fixture::Device;
    use crate::sysfs;

    fn change(
        root: &Path,
        gpu: u8,
        from: Power,
        to: Power,
    ) -> Result<(Power, Option<Power>, Option<Power>), String> {
        let hardware = Hardware { root: root.into(), ..Hardware::new(Default::default()) };
        let answer = Control::new(GpuDevice(gpu)).call(&hardware, Some(Write { from, to }))?;
        Ok((answer.seen.limit, answer.seen.least, answer.read_back))
    }

    #[test]
    fn an_mi250_has_one_limit_for_both_dies_and_it_is_written_only_over_the_expected_one() {
        let root = tempfile::tempdir().unwrap();
        let files = [("power1_average", "1"), ("power1_cap", "560000000"), ("power1_cap_min", "90000000")];
        Device::amd(root.path(), 0x10, 0x740C, 128).chip(0, "amdgpu", &[]);
        let chip = Device::amd(root.path(), 0x11, 0x740C, 129).chip(1, "amdgpu", &files);
        assert_eq!(change(root.path(), 128, watts(500), watts(300)), Ok((watts(560), Some(watts(90)), None)));
        assert_eq!(change(root.path(), 128, watts(560), watts(300)).unwrap().2, Some(watts(300)));
        assert_eq!(sysfs::number(chip.join("power1_cap")), Some(300_000_000));
    }

    #[test]
    fn an_intel_limit_that_was_off_is_switched_off_again_and_xe_may_have_only_the_packages() {
        let root = tempfile::tempdir().unwrap();
        let chip = Device::intel(root.path(), 0x20, 128).chip(0, "xe", &[("power2_max", "0")]);
        assert_eq!(change(root.path(), 128, NO_LIMIT, watts(150)), Ok((NO_LIMIT, None, Some(watts(150)))));
        assert_eq!(change(root.path(), 128, watts(150), NO_LIMIT).unwrap().2, Some(NO_LIMIT));
        assert_eq!(sysfs::number(chip.join("power2_max")), Some(0));
    }

    #[test]
    fn a_limit_that_covers_a_processor_or_cannot_be_put_back_is_not_touched() {
        let root = tempfile::tempdir().unwrap();
        let files = |cap| [("power1_input", "1"), ("power1_cap", cap)];
        Device::amd(root.path(), 0x10, 0x74A0, 128).chip(0, "amdgpu", &files("550000000"));
        Device::amd(root.path(), 0x20, 0x740F, 129).chip(1, "amdgpu", &files("0"));
        assert!(
            change(root.path(), 128, watts(550), watts(300))
                .unwrap_err()
                .contains("no limit for this GPU alone")
        );
        assert!(change(root.path(), 129, Power::ZERO, watts(300)).unwrap_err().contains("shows no limit"));
    }
}
