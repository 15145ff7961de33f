//! The accelerators that no meter reads.

use std::fmt;
use std::path::Path;

use super::pci::{self, Accelerator};
use super::{amd, intel, nvml};

/// Makers of accelerators, by their PCI vendor id.
const MAKERS: [(u32, &str); 8] = [
    (pci::NVIDIA, "NVIDIA"),
    (pci::AMD, "AMD"),
    (pci::INTEL, "Intel"),
    (0x10EE, "Xilinx"),
    (0x17CB, "Qualcomm"),
    (0x19E5, "Huawei"),
    (0x1DA3, "Habana"),
    (0x1E52, "Tenstorrent"),
];

#[derive(Clone, Debug, PartialEq)]
pub struct Unmetered {
    pub pci_address: String,
    /// Such as `Habana accelerator 1da3:1020`.
    pub model: String,
    pub cause: String,
    pub remedy: &'static str,
}

impl fmt::Display for Unmetered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { pci_address, model, cause, .. } = self;
        write!(
            f,
            "no meter reads the {model} at {pci_address}, because {cause}, so only a whole node's meter counts it"
        )
    }
}

/// Their energy is counted only by a meter of the whole node, and no job holds them. This touches no GPU,
/// so a GPU whose meter is failing is not listed.
pub fn unmetered(root: &Path) -> Vec<Unmetered> {
    let apus = amd::cards(root).into_iter().filter(amd::is_apu);
    let intel = intel::cards(root).into_iter().filter(|card| intel::Counter::of(card).is_some());
    let metered: Vec<_> =
        amd::boards(root).into_iter().flatten().chain(apus).chain(intel).map(|card| card.key).collect();
    let others = pci::accelerators(root).into_iter().filter(|found| !metered.contains(&found.address));
    others.filter_map(|found| explain(root, found)).collect()
}

fn explain(root: &Path, Accelerator { address, vendor, device }: Accelerator) -> Option<Unmetered> {
    const WHOLE_NODE: &str = "use a meter that covers the whole node, such as the BMC's";
    let is_known = [pci::NVIDIA, pci::AMD, pci::INTEL].contains(&vendor);
    let (cause, remedy) = match pci::link_name(&device.join("driver")).as_deref() {
        Some("nvidia") if nvml::has_device_files(&root.join("dev")) => return None,
        Some("nvidia") => {
            ("there is no /dev/nvidia*".into(), "start nvidia-persistenced, or run `nvidia-smi` once")
        }
        Some(driver @ ("amdgpu" | "i915" | "xe")) => {
            (format!("{driver} shows neither its energy nor its power"), "try a newer driver")
        }
        Some(driver) => (format!("sjoule cannot read its driver, {driver}"), WHOLE_NODE),
        None if is_known => ("no driver has taken it".into(), "load its driver"),
        None => ("sjoule has no meter for it".into(), WHOLE_NODE),
    };
    let maker =
        MAKERS.iter().find(|(id, _)| *id == vendor).map_or(String::new(), |(_, name)| format!("{name} "));
    let model =
        format!("{maker}accelerator {vendor:04x}:{:04x}", pci::id(&device, "device").unwrap_or_default());
    Some(Unmetered { pci_address: address, model, cause, remedy })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::fixture::Device;
    use crate::testing::put;

    #[test]
    fn accelerators_with_no_meter_are_named_and_nothing_else_is() {
        let root = tempfile::tempdir().unwrap();
        let add = |address, vendor, class| Device::add(root.path(), address, vendor, 0x1020, class);
        add("0000:00:02.0", pci::INTEL, 0x030000).driver("i915");
        add("0000:01:00.0", 0x1A03, 0x030000).driver("ast");
        add("0000:02:00.0", 0x15B3, 0x020700).driver("mlx5_core");
        add("0000:03:00.0", pci::NVIDIA, 0x068000).driver("nvidia-nvswitch");
        add("0000:10:00.0", pci::NVIDIA, 0x030200).driver("nvidia");
        add("0000:10:00.4", pci::NVIDIA, 0x030200).put("physfn", "");
        add("0000:11:00.0", pci::NVIDIA, 0x030200).driver("nouveau");
        add("0000:20:00.0", pci::AMD, 0x120000).chip(0, "amdgpu", &[("power1_input", "1")]);
        add("0000:21:00.0", pci::AMD, 0x030000).chip(1, "amdgpu", &[("in1_label", "vddnb")]);
        add("0000:22:00.0", pci::AMD, 0x038000);
        add("0000:30:00.0", pci::INTEL, 0x038000).chip(2, "xe", &[("energy1_input", "1")]);
        add("0000:31:00.0", pci::INTEL, 0x038000).driver("i915");
        add("0000:40:00.0", 0x1DA3, 0x120000).driver("habanalabs");
        assert_eq!(unmetered(root.path())[0].cause, "there is no /dev/nvidia*");

        put(root.path(), "dev/nvidia0", "");
        let named: Vec<_> = unmetered(root.path()).iter().map(|found| found.to_string()).collect();
        let expected = [
            "NVIDIA accelerator 10de:1020 at 0000:11:00.0, because sjoule cannot read its driver, nouveau",
            "AMD accelerator 1002:1020 at 0000:22:00.0, because no driver has taken it",
            "Intel accelerator 8086:1020 at 0000:31:00.0, because i915 shows neither its energy nor its power",
            "Habana accelerator 1da3:1020 at 0000:40:00.0, because sjoule cannot read its driver, habanalabs",
        ];
        assert_eq!(
            named,
            expected.map(|text| format!("no meter reads the {text}, so only a whole node's meter counts it"))
        );
    }
}
