//! Checks for hardware that lacks a driver that we can read.

use std::path::Path;

use sjoule_energy::GpuPolicy;
use sjoule_node::config::Settings;
use sjoule_node::meter::is_on_bmc;
use sjoule_node::{gpu, ipmi};

use crate::findings::{Findings, Severity};

const IPMI_MODULES: [&str; 2] = ["ipmi_si", "ipmi_devintf"];
/// Where the firmware declares a BMC: SMBIOS type 38, or ACPI.
const SIGNS_OF_A_BMC: [&str; 2] = ["/sys/firmware/dmi/entries/38-0", "/sys/bus/acpi/devices/IPI0001:00"];

pub fn check_accelerators(settings: &Settings, findings: &mut Findings) {
    if settings.gpus == GpuPolicy::Ignore {
        return;
    }
    for found in gpu::unmetered(Path::new("/")) {
        findings.warning("accelerator", &found, found.remedy);
    }
}

/// Returns true if the IPMI driver is missing where there should be a BMC.
pub fn check_ipmi(settings: &Settings, findings: &mut Findings) -> bool {
    let order = settings.order();
    let is_expected =
        settings.expects_bmc || (settings.names_meters() && order.first().copied().is_some_and(is_on_bmc));
    let is_declared = SIGNS_OF_A_BMC.iter().any(|sign| Path::new(sign).exists());
    // A driver that is built in, or is not ipmi_si, shows only as its device.
    let has_device = settings.device.iter().any(|path| path.exists())
        || ipmi::USUAL_DEVICES.iter().any(|path| Path::new(path).exists());
    let missing: Vec<_> =
        IPMI_MODULES.into_iter().filter(|name| !Path::new("/sys/module").join(name).exists()).collect();
    if has_device || missing.is_empty() || !order.into_iter().any(is_on_bmc) || !(is_expected || is_declared)
    {
        return false;
    }
    findings.add(
        if is_expected { Severity::Error } else { Severity::Warning },
        "kernel-module",
        format_args!("the BMC cannot be read, because the kernel has not loaded {}", missing.join(" and ")),
        format_args!(
            "run `modprobe -a {}`, and name the same in /etc/modules-load.d/ipmi.conf",
            missing.join(" ")
        ),
    );
    true
}
