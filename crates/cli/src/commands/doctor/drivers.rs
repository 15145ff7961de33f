//! The check for accelerators that no meter reads.

use std::path::Path;

use super::finding::Findings;
use crate::config::Settings;
use crate::energy::GpuPolicy;
use crate::gpu;

pub fn check(settings: &Settings, findings: &mut Findings) {
    if settings.gpus == GpuPolicy::Ignore {
        return;
    }
    for found in gpu::unmetered(Path::new("/")) {
        findings.warning("accelerator", &found, found.remedy);
    }
}
